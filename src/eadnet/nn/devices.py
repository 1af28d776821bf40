"""PyTorch devices and their capabilities."""

import os
import shutil
from importlib.util import find_spec

import torch

from eadnet.errors import OptionError

MIN_TRITON_CAPABILITY = 8, 0
"""On older GPUs Triton uses no tensor cores, and the kernels take minutes to compile."""


def supports_triton(device: torch.device) -> bool:
    """Return whether the Triton kernels are usable on `device`."""
    if device.type != "cuda" or torch.version.hip or not find_spec("triton"):
        return False
    # Triton builds its launcher with the first of these C compilers.
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(has_compiler) and torch.cuda.get_device_capability(device) >= MIN_TRITON_CAPABILITY


def find_device(name: str) -> torch.device:
    """Return the device `name`, such as "cpu", "cuda:1" or "mps", or raise OptionError."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise OptionError(f"There is no device {name!r}. Try 'cpu' or 'cuda'.") from None
    if device.type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        is_available = accelerator is not None and accelerator.type == device.type
        if not is_available or (device.index or 0) >= torch.accelerator.device_count():
            raise OptionError(f"PyTorch {torch.__version__} finds no {name} device here.")
    return device
