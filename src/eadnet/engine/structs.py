"""Reads the constants and structs that Python shares with C from the C headers."""

import ctypes
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from eadnet.native.manifest import NATIVE_DIRECTORY

_FIELD_TYPES: dict[str, Any] = {
    "char": ctypes.c_char,
    "int32_t": ctypes.c_int32,
    "uint32_t": ctypes.c_uint32,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
    "void *": ctypes.c_void_p,
}


class Header:
    """A C header that declares one field at a time, and whose enumerators are decimal.

    Attributes:
        code: Its text without comments.
        enumerators: The value of each enumerator.
    """

    def __init__(self, path: Path) -> None:
        self.code = re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
        self.enumerators: dict[str, int] = {}
        for body in re.findall(r"enum \w* ?\{(.*?)\}", self.code, re.DOTALL):
            value = -1
            for name, literal in re.findall(r"(\w+)(?: = (\d+))?,", body):
                value = int(literal) if literal else value + 1
                self.enumerators[name] = value

    def parse_struct(self, name: str) -> Any:
        """Return the ctypes.Structure subclass for `struct name`."""
        (body,) = re.findall(rf"struct {name} \{{(.*?)\}}", self.code, re.DOTALL)
        declarations = re.findall(r"(void \*|\w+) ?(\w+)(?:\[(\w+)\])?;", body)
        fields = []
        for type_name, field_name, length in declarations:
            field_type = _FIELD_TYPES[type_name]
            if length:
                field_type *= self.enumerators.get(length) or int(length)
            fields.append((field_name, field_type))
        # Without slots, assigning to a misspelled field would succeed.
        return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


ABI_HEADER = Header(NATIVE_DIRECTORY / "engine" / "abi.h")
ENUMERATORS = ABI_HEADER.enumerators

PlanHeader = ABI_HEADER.parse_struct("plan_header")
TensorRecord = ABI_HEADER.parse_struct("tensor")
OpRecord = ABI_HEADER.parse_struct("op")
RowAccessRecord = ABI_HEADER.parse_struct("row_access")
if TYPE_CHECKING:
    RunArgs: TypeAlias = Any  # noqa: UP040 - it is also called
else:
    RunArgs = ABI_HEADER.parse_struct("run_args")
