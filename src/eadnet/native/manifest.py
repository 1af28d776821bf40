"""Reads native/generated/manifest.json, which states what the kernels, C and Python agree on."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_PACKAGED_DIRECTORY = Path(__file__).with_name("sources")
IS_SOURCE_TREE = not _PACKAGED_DIRECTORY.exists()
NATIVE_DIRECTORY = Path(__file__).parents[3] / "native" if IS_SOURCE_TREE else _PACKAGED_DIRECTORY
"""The C sources and generated kernels: the repository's native/, or a wheel's copy of it."""

GENERATED_DIRECTORY = NATIVE_DIRECTORY / "generated"
MANIFEST_PATH = GENERATED_DIRECTORY / "manifest.json"


@dataclass(frozen=True)
class InstructionSet:
    """A set of CPU extensions. `name` is what `eadnet_cpu_supports` and EADNET_ISA accept."""

    name: str
    machine: str
    features: frozenset[str]


@dataclass(frozen=True)
class Variant:
    """An instruction set and a number format that every kernel of a library is compiled for.

    Types have NumPy's names, and "uint16" holds the bits of a bfloat16. Every int8 variant computes
    with activations from 0 to 255 and weights from -127 to 127, and gives identical results.

    Attributes:
        precision: "int8", "bfloat16" or "float32".
        activation: The type of activations.
        weight: The type of dense weights.
        depthwise: The type of depthwise weights, and of the values in a block's branches.
        group: The number of products that one instruction sums into a 32-bit lane.
        emulated: Whether the format only saves memory, and the arithmetic is float32.
        interleaved: Whether the second and third quarters of each panel's outputs are swapped.
    """

    name: str
    isa: InstructionSet
    precision: str
    activation: str
    weight: str
    depthwise: str
    group: int
    emulated: bool
    interleaved: bool

    @property
    def quantized(self) -> bool:
        return self.precision == "int8"


@dataclass(frozen=True)
class LibraryManifest:
    """A library's kernel names, in the order of its tables, and its variants, fastest first."""

    name: str
    kernels: tuple[str, ...]
    variants: tuple[Variant, ...]

    def get_variants(self, machine: str) -> tuple[Variant, ...]:
        return tuple(variant for variant in self.variants if variant.isa.machine == machine)


def _parse_library(name: str) -> LibraryManifest:
    fields = _MANIFEST["libraries"][name]
    variants = tuple(map(_parse_variant, fields["variants"]))
    return LibraryManifest(name, tuple(fields["kernels"]), variants)


def _parse_variant(fields: dict[str, Any]) -> Variant:
    return Variant(
        name=fields["name"],
        isa=InstructionSet(fields["isa"], fields["machine"], frozenset(fields["features"])),
        precision=fields["precision"],
        activation=fields["activation"],
        weight=fields["weight"],
        depthwise=fields["depthwise"],
        group=fields["group"],
        emulated=fields["emulated"],
        interleaved=fields["interleaved"],
    )


_MANIFEST = json.loads(MANIFEST_PATH.read_bytes())

SOURCE_HASH: str | None = _MANIFEST["source_hash"]
CONSTANTS: dict[str, int] = _MANIFEST["constants"]
"""Documented in kernels/eadnet_kernels/abi.py."""
EPILOGUE_FIELDS: dict[str, int] = _MANIFEST["epilogue_fields"]
ENGINE = _parse_library("engine")
TRAINING = _parse_library("training")
