"""Selects the back end for a PyTorch device."""

import warnings

from eadnet.backends.base import Backend
from eadnet.backends.pytorch import PyTorchBackend
from eadnet.model.file import Model
from eadnet.nn.devices import find_device, supports_triton

USE_GPU_ENGINE = False
"""Whether float16 on a CUDA device runs on the fused Triton kernels instead of PyTorch."""


def open_device_backend(model: Model, precision: str, device: str) -> Backend:
    """Return the fastest back end that gives correct results for `model` on `device`."""
    if USE_GPU_ENGINE and precision in ("auto", "float16") and supports_triton(find_device(device)):
        try:
            return _open_gpu_backend(model, device)
        # Triton raises many types, for example for missing Python headers or a read-only cache.
        except Exception as error:
            warnings.warn(
                f"The model runs in PyTorch, which is slower, because the GPU engine failed: "
                f"{type(error).__name__}: {error}",
                stacklevel=4,
            )
    return PyTorchBackend(model, precision, device)


def _open_gpu_backend(model: Model, device: str) -> Backend:
    from eadnet.backends.gpu import GpuBackend, check_backend

    backend = GpuBackend(model, device)
    check_backend(backend, model)
    return backend
