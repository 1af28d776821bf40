"""Loads the compiled training kernels, and runs them on PyTorch's OpenMP threads."""

from __future__ import annotations

import ctypes
import sys
from array import array
from functools import cache

from eadnet.native import loader
from eadnet.native.manifest import CONSTANTS, ENGINE, TRAINING, Variant
from eadnet.native.system import System

CHANNEL_GROUP = CONSTANTS["CHANNEL_GROUP"]
"""The kernels process this many channels at a time."""


class OpenMP(ctypes.Structure):
    """`struct openmp` of native/training/runner.c: GCC's entry point, or Intel's, or neither."""

    _fields_ = (("gomp_parallel", ctypes.c_void_p), ("kmpc_fork_call", ctypes.c_void_p))


@cache
def load_library() -> ctypes.CDLL | None:
    """Return the library, or None in a source tree where it has not been linked."""
    path = loader.get_library_path(TRAINING, System.host())
    if not path.exists():
        return None
    library = loader.load_shared_library(path)
    library.eadnet_run_pass.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(OpenMP)
    library.eadnet_run_pass.restype = None
    return library


def list_instruction_sets() -> list[str]:
    """Return the instruction sets that this CPU has and EADNET_ISA allows, fastest first."""
    if load_library() is None:
        return []
    variants = _find_supported_variants(TRAINING.name)
    # EADNET_ISA may name an instruction set that only the inference kernels use.
    allowed = loader.apply_isa_limit(variants, _find_supported_variants(ENGINE.name))
    return [variant.isa.name for variant in allowed]


def has_fast_bfloat16_kernels() -> bool:
    """Return whether the bfloat16 product kernels have twice the float32 peak on this CPU.

    They do on AMD's CPUs, which alone have SSE4a. Intel's `vdpbf16ps` is no faster than float32.
    """
    import torch

    if list_instruction_sets()[:1] != ["avx512"]:
        return False
    is_amd = bool(torch.cpu.get_capabilities().get("sse4a"))
    allowed = loader.apply_isa_limit(_find_supported_variants(ENGINE.name))
    return is_amd and any(variant.isa.name == "avx512_bf16" for variant in allowed)


def get_branch_kernel_name(channels: int, dense: bool, vertical: bool) -> str:
    """Return the name of the forward kernel of a 3x1 or 1x3 conv in a block's branch."""
    kind = "dense" if dense else "depthwise"
    return f"{kind}_{'vertical' if vertical else 'horizontal'}_{channels}"


def get_kernel_address(name: str, instruction_set: str) -> int:
    """Return the function pointer of the kernel `name`, for one of `list_instruction_sets()`."""
    variant = next(each for each in TRAINING.variants if each.isa.name == instruction_set)
    table_type = ctypes.c_size_t * len(TRAINING.kernels)
    table = table_type.in_dll(_require_library(), f"eadnet_{variant.name}")
    return int(table[TRAINING.kernels.index(name)])


def run_pass(words: array[int]) -> None:
    """Run the pass that the int64 `words` encode, as native/training/runner.c describes."""
    _require_library().eadnet_run_pass(*words.buffer_info(), find_openmp())


@cache
def find_openmp() -> OpenMP:
    """Return PyTorch's OpenMP runtime. A second thread pool would compete with its spin-waits."""
    import torch

    # dlsym also searches a library's dependencies, but GetProcAddress does not. On Windows,
    # PyTorch has loaded Intel's runtime, so its base name finds it.
    try:
        runtime = ctypes.CDLL("libiomp5md.dll" if sys.platform == "win32" else torch._C.__file__)
    except OSError:
        return OpenMP()
    functions = (getattr(runtime, name, 0) for name in ("GOMP_parallel", "__kmpc_fork_call"))
    return OpenMP(*(ctypes.cast(function, ctypes.c_void_p) for function in functions))


@cache
def _find_supported_variants(library_name: str) -> list[Variant]:
    """The result is cached because a virtual machine traps each `cpuid` instruction."""
    manifest = TRAINING if library_name == TRAINING.name else ENGINE
    return loader.find_supported_variants(_require_library(), manifest)


def _require_library() -> ctypes.CDLL:
    library = load_library()
    assert library is not None, "The training kernels are not linked."
    return library
