"""The GPU engine: fused Triton kernels from raw samples to labels, replayed as one CUDA graph."""

from eadnet.errors import require_extra

with require_extra("train"):
    from eadnet.gpu.engine import BatchResult, GpuEngine

__all__ = ["BatchResult", "GpuEngine"]
