"""Compiles the GPU engine's kernels for CUDA architectures, which needs no GPU."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from eadnet.gpu.planner import COMPILER_OPTIONS

POINTER_TYPES = {
    torch.uint8: "*u8",
    torch.uint16: "*u16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
}


def get_specialization(launch):
    """Return what Triton compiles a launch for: (kernel, signature, constants, warp count)."""
    signature, constants = {}, {}
    for parameter in launch.kernel.params:
        name, value = parameter.name, launch.arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[name], constants[name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[name] = POINTER_TYPES[value.dtype]
        elif isinstance(value, float):
            signature[name] = "fp32"
        else:
            assert parameter.do_not_specialize, f"{name} would cause a compilation for each size"
            signature[name] = "i32"
    warp_count = launch.arguments.get("num_warps", 4)
    return launch.kernel, tuple(signature.items()), tuple(constants.items()), warp_count


def compile_specialization(specialization, capability):
    kernel, signature, constants, warp_count = specialization
    alignments = {
        (index,): [["tt.divisibility", 16]]
        for index, (_, type_name) in enumerate(signature)
        if type_name.startswith("*")
    }
    source = ASTSource(kernel, dict(signature), dict(constants), alignments)
    return triton.compile(
        source, GPUTarget("cuda", capability, 32), {"num_warps": warp_count, **COMPILER_OPTIONS}
    )
