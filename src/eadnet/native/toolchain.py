"""Compiles C and links it with the generated kernels, using the Zig toolchain from PyPI."""

import subprocess
import sys
import tarfile
from collections.abc import Container, Sequence
from pathlib import Path

from eadnet.native.manifest import GENERATED_DIRECTORY, NATIVE_DIRECTORY, LibraryManifest, Variant
from eadnet.native.system import System

CPU_SOURCE = NATIVE_DIRECTORY / "cpu.c"
INCLUDE_DIRECTORIES = (NATIVE_DIRECTORY, GENERATED_DIRECTORY, NATIVE_DIRECTORY / "engine")


def run_zig(*arguments: str | Path) -> None:
    """Run a Zig subcommand, such as `cc` or `ar`."""
    subprocess.run([sys.executable, "-m", "ziglang", *map(str, arguments)], check=True)


def compile_c(system: System, *arguments: str | Path) -> None:
    """Run the C compiler for the baseline CPU of `system`."""
    flags = ["-O2", "-g0", "-fvisibility=hidden", "-ffp-contract=off"]
    flags += [f"-I{directory}" for directory in INCLUDE_DIRECTORIES]
    if system.os == "linux" and "-c" not in arguments:
        # compiler-rt is unused, and building it would take most of a first link's time.
        flags += ["-rtlib=none", "-Wl,--no-undefined"]
    run_zig("cc", "-target", system.zig_target, "-mcpu=baseline", *flags, *arguments)


def extract_objects(
    archive_name: str, system: System, variants: Sequence[Variant], output_directory: Path
) -> list[Path]:
    """Extract the object files of `variants` from a generated archive, and return their paths.

    `archive_name` is a library's name. Each file is named VARIANT_KERNEL.o.
    """
    prefixes = tuple(f"{variant.name}_" for variant in variants)
    with tarfile.open(GENERATED_DIRECTORY / system.name / f"{archive_name}.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith(prefixes)]
        archive.extractall(output_directory, members, filter="data")
    return [output_directory / member.name for member in members]


def format_kernel_table(
    library: LibraryManifest, variant: Variant, used_kernels: Container[str] | None = None
) -> str:
    """Return C that defines `const eadnet_kernel eadnet_VARIANT[]`, in the manifest's order.

    Kernels that are not in `used_kernels` are NULL, so that the linker can omit them.
    """
    symbols = {
        index: f"{variant.name}_{kernel}_argv"
        for index, kernel in enumerate(library.kernels)
        if used_kernels is None or kernel in used_kernels
    }
    declarations = "".join(f"int {symbol}(void **);\n" for symbol in symbols.values())
    entries = ", ".join(f"[{index}] = {symbol}" for index, symbol in symbols.items())
    table = f"const eadnet_kernel eadnet_{variant.name}[{len(library.kernels)}] = {{{entries}}};"
    return f'#include "cpu.h"\n#include "halide.h"\n{declarations}EADNET_EXPORT {table}\n'
