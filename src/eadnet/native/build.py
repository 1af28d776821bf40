"""Links the shared libraries. `python -m eadnet.native.build` relinks those of a source tree."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from eadnet.native import toolchain
from eadnet.native.loader import compute_source_checksum, get_library_path
from eadnet.native.manifest import ENGINE, NATIVE_DIRECTORY, TRAINING, LibraryManifest, Variant
from eadnet.native.system import System

LIBRARIES = (ENGINE, TRAINING)


def build_in_place() -> None:
    """Link this system's libraries into the package's directory."""
    for library in LIBRARIES:
        build_library(library, System.host(), get_library_path(library, System.host()))


def build_library(library: LibraryManifest, system: System, output_path: Path) -> Path:
    """Link every variant that `library` has for `system`, and return `output_path`."""
    variants = library.get_variants(system.machine)
    return link_library(library, system, library.name, variants, output_path)


def link_library(
    library: LibraryManifest,
    system: System,
    archive_name: str,
    variants: Sequence[Variant],
    output_path: Path,
) -> Path:
    """Link the C files in native/LIBRARY with `variants` from the archive `archive_name`."""
    with tempfile.TemporaryDirectory(dir=output_path.parent, prefix=".build-") as name:
        directory = Path(name)
        objects = toolchain.extract_objects(archive_name, system, variants, directory)
        tables_path = directory / "tables.c"
        tables_path.write_text(_format_tables(library, variants))
        sources = [toolchain.CPU_SOURCE, *sorted((NATIVE_DIRECTORY / library.name).glob("*.c"))]
        linked_path = directory / output_path.name
        flags = "-shared", "-s", "-o", linked_path
        toolchain.compile_c(system, *flags, *sources, tables_path, *objects)
        # Replace rather than overwrite, because a running program may have the old file mapped.
        return linked_path.replace(output_path)


def _format_tables(library: LibraryManifest, variants: Sequence[Variant]) -> str:
    tables = "".join(toolchain.format_kernel_table(library, variant) for variant in variants)
    checksum = compute_source_checksum()
    return f"{tables}EADNET_EXPORT const uint32_t eadnet_source_checksum = {checksum}u;\n"


if __name__ == "__main__":
    build_in_place()
