"""Compiles one kernel to an object file."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import halide as hl

from eadnet_kernels.targets import AVX512_VNNI, System, Variant

# The runners validate arguments and provide the allocator, so kernels need no Halide runtime.
BARE_FEATURES = ("no_runtime", "no_asserts", "no_bounds_query")
AVX_VNNI_ATTRIBUTE = '"target-features"="+avxvnni,+prefer-no-gather"'


class Builder(Protocol):
    """Records a kernel's signature while its generator runs."""

    @property
    def arguments(self) -> list[hl.Param | hl.ImageParam]: ...

    outputs: list[hl.Func]
    target_features: list[str]


@dataclass(frozen=True)
class Job:
    """One kernel of one variant, for one system. Its entry point is `<symbol>_argv`."""

    system: System
    variant: Variant
    symbol: str
    make_builder: Callable[[Variant], Builder]
    generator: Callable[..., object]


def compile_kernel(job: Job, object_path: Path) -> None:
    """Write the object file of `job`."""
    builder = job.make_builder(job.variant)
    job.generator(builder)
    features = job.variant.isa.features
    if "avxvnni" in features and getattr(builder, "has_matrix_product", False):
        _compile_for_avx_vnni(_lower(job, builder, AVX512_VNNI.features), object_path)
    else:
        _lower(job, builder, features).compile({hl.OutputFileType.object: str(object_path)})


def _lower(job: Job, builder: Builder, isa_features: tuple[str, ...]) -> hl.Module:
    features = [*isa_features, *BARE_FEATURES, *builder.target_features]
    target = hl.Target("-".join([job.system.halide_target, *features]))
    return hl.Pipeline(builder.outputs).compile_to_module(
        builder.arguments, job.symbol, target, hl.LinkageType.ExternalPlusMetadata
    )


def _compile_for_avx_vnni(module: hl.Module, object_path: Path) -> None:
    """Compile a module that was lowered for AVX-512 VNNI, with 256-bit vectors, for AVX-VNNI.

    Halide 21 selects `vpdpbusd` only for AVX-512 targets. LLVM has one intrinsic for both
    encodings, so this replaces the CPU in the LLVM IR, and compiles that with Zig's Clang.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.ll")
        module.compile({hl.OutputFileType.llvm_assembly: str(path)})
        code = re.sub(r'"(target|tune)-cpu"="\w+"', r'"\1-cpu"="haswell"', path.read_text())
        path.write_text(re.sub(r'"target-features"="[^"]*"', AVX_VNNI_ATTRIBUTE, code))
        triple = re.search(r'^target triple = "(.*)"', code, re.MULTILINE)[1]
        # Halide has already optimized the IR, so only generate code.
        flags = ["-target", triple, "-O3", "-Xclang", "-disable-llvm-passes", "-w", "-c"]
        # Without its flag, a COFF object would contain the time of compilation.
        flags += ["-mno-incremental-linker-compatible" if "windows" in triple else "-fPIC"]
        command = [sys.executable, "-m", "ziglang", "clang", *flags, path, "-o", object_path]
        subprocess.run(command, check=True)
