"""Training on NVIDIA GPUs: Triton kernels for augmentation and the network, in a CUDA graph.

`backend` runs a step. `rendering` and `degradation` reimplement `eadnet.training.augmentation`, so
a new augmentation belongs in both packages. `network` calls the layers in `norm`, `branches`,
`depthwise` and `loss`, with the parameters that `tables` arranges.
"""

from eadnet.errors import OptionError
from eadnet.nn.devices import supports_triton
from eadnet.training.backend import BackendConfig

USE_CUDA_BACKEND = False
"""Whether a supported GPU uses this package even without `--cuda-graphs`."""


def can_use_cuda_backend(config: BackendConfig) -> bool:
    """Return whether `backend.CudaBackend` is selected. Unlike it, this does not import Triton."""
    device = config.context.device
    if config.cuda_graphs and device.type == "cuda" and not supports_triton(device):
        raise OptionError("--cuda-graphs needs Triton, a C compiler and compute capability 8.0.")
    return (USE_CUDA_BACKEND or config.cuda_graphs) and supports_triton(device)
