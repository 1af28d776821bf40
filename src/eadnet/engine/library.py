"""Calls the compiled runner through ctypes."""

import ctypes
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from eadnet.engine.graph import Binding
from eadnet.engine.plan import Bytes, Plan
from eadnet.engine.structs import RunArgs
from eadnet.native.loader import find_supported_variants, get_library_path, load_shared_library
from eadnet.native.manifest import ENGINE
from eadnet.native.system import System


class Library:
    """The functions of native/engine/runner.h. They release the GIL and keep no state.

    Attributes:
        variants: The variants that this CPU can run, fastest first.
    """

    def __init__(self, path: Path) -> None:
        self._handle = handle = load_shared_library(path)
        pointer = ctypes.c_void_p
        handle.eadnet_get_workspace_bytes.argtypes = (pointer, pointer)
        handle.eadnet_get_workspace_bytes.restype = ctypes.c_int64
        handle.eadnet_run.argtypes = (pointer, pointer, pointer, pointer)
        handle.eadnet_locate_tensor.argtypes = (pointer, ctypes.c_int32, pointer, pointer)
        self.variants = find_supported_variants(handle, ENGINE)

    def get_strip_rows(self, args: RunArgs) -> int:
        """Return 0, unless the working size is so large that strips should be streamed."""
        return int(self._handle.eadnet_get_strip_rows(ctypes.byref(args)))

    def is_enlarged(self, args: RunArgs) -> bool:
        """Return whether probabilities are computed at the working size, and then resized."""
        return bool(self._handle.eadnet_is_enlarged(ctypes.byref(args)))

    def get_workspace_bytes(self, plan: Plan, args: RunArgs) -> int:
        plan_address = plan.data.ctypes.data
        return int(self._handle.eadnet_get_workspace_bytes(plan_address, ctypes.byref(args)))

    def run(self, plan: Plan, args: RunArgs, workspace: Bytes) -> None:
        kernels = self._handle[f"eadnet_{plan.variant.name}"]
        plan_address = plan.data.ctypes.data
        self._handle.eadnet_run(kernels, plan_address, ctypes.byref(args), workspace.ctypes.data)

    def locate_tensor(self, workspace: Bytes, tensor_index: int) -> tuple[int, int]:
        """After a run, return a whole tensor's byte offset and the pitch of a plane's row."""
        offset, pitch = ctypes.c_int64(), ctypes.c_int64()
        self._handle.eadnet_locate_tensor(
            workspace.ctypes.data, tensor_index, ctypes.byref(offset), ctypes.byref(pitch)
        )
        return offset.value, pitch.value


def bind_arrays(args: RunArgs, arrays: Mapping[Binding, NDArray[Any]]) -> RunArgs:
    """Return a copy of `args` that points at `arrays`. The caller must keep them alive."""
    bound_args = RunArgs.from_buffer_copy(args)
    for binding, array in arrays.items():
        bound_args.buffers[binding] = array.ctypes.data
        bound_args.pitches[binding] = array.strides[0]
    return bound_args


@cache
def load_engine_library() -> Library | None:
    """Return the library that was built with this package, or None if there is none."""
    path = get_library_path(ENGINE, System.host())
    return Library(path) if path.exists() else None
