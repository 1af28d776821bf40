"""Loads a library of kernels, and selects the variants that this CPU can run."""

import ctypes
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

from eadnet.errors import EadnetError, OptionError
from eadnet.native.manifest import (
    IS_SOURCE_TREE,
    MANIFEST_PATH,
    NATIVE_DIRECTORY,
    LibraryManifest,
    Variant,
)
from eadnet.native.system import System

ISA_VARIABLE = "EADNET_ISA"
"""Names the best instruction set that kernels may use, to compare a CPU with older ones."""


def get_library_path(library: LibraryManifest, system: System) -> Path:
    """Return where the package keeps `library`: in the subpackage of the same name."""
    return Path(__file__).parents[1] / library.name / system.get_library_name(library.name)


def load_shared_library(path: Path) -> ctypes.CDLL:
    """Load a library. In a source tree, refuse one that was linked from other sources."""
    handle = ctypes.CDLL(str(path))
    if IS_SOURCE_TREE and _read_source_checksum(handle) != compute_source_checksum():
        raise EadnetError(f"{path} is out of date. Run `python -m eadnet.native.build`.")
    return handle


def compute_source_checksum() -> int:
    """Return the CRC-32 of the manifest and the C sources, which each library records."""
    paths = [MANIFEST_PATH, *sorted(NATIVE_DIRECTORY.rglob("*.[ch]"))]
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))


def find_supported_variants(handle: ctypes.CDLL, library: LibraryManifest) -> list[Variant]:
    """Return the variants of `library` that this CPU can run, fastest first."""
    variants = library.get_variants(System.host().machine)
    return [each for each in variants if handle.eadnet_cpu_supports(each.isa.name.encode())]


def apply_isa_limit(
    variants: Sequence[Variant], supported_variants: Sequence[Variant] | None = None
) -> list[Variant]:
    """Return the `variants` that EADNET_ISA allows.

    The variable must name the instruction set of one of `supported_variants`, which defaults to
    `variants`.
    """
    name = os.environ.get(ISA_VARIABLE)
    if not name:
        return list(variants)
    isas = {variant.isa.name: variant.isa for variant in supported_variants or variants}
    if name not in isas:
        raise OptionError(f"{ISA_VARIABLE} is {name!r}, but this CPU has {', '.join(isas)}.")
    return [variant for variant in variants if variant.isa.features <= isas[name].features]


def _read_source_checksum(handle: ctypes.CDLL) -> int | None:
    if not hasattr(handle, "eadnet_source_checksum"):
        return None
    return ctypes.c_uint32.in_dll(handle, "eadnet_source_checksum").value
