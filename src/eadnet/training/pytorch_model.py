"""The training forward pass on the modules of `eadnet.nn`, for any device."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from eadnet.nn import EADNet
from eadnet.training.loss import compute_class_sums
from eadnet.training.optimizer import has_fast_bfloat16
from eadnet.training.parameters import FlatParameterModel


class PyTorchModel(FlatParameterModel):
    """On CUDA it uses bfloat16 if the device has it."""

    def __init__(self, network: EADNet, device: torch.device) -> None:
        super().__init__(network, device)
        self._use_bfloat16 = device.type == "cuda" and has_fast_bfloat16(device)

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        images = images.contiguous(memory_format=torch.channels_last)
        views = self.layout.get_views(self.flat_parameters)
        parameters = {f"network.{name}": view for name, view in views.items()}
        with (
            torch.autocast("cuda", torch.bfloat16, cache_enabled=False)
            if self._use_bfloat16
            else nullcontext()
        ):
            *auxiliary_outputs, logits = torch.func.functional_call(
                _Heads(self.network), parameters, images, tie_weights=False
            )
        return compute_class_sums(logits, labels), *auxiliary_outputs


class _Heads(nn.Module):
    """Exposes `compute_heads` as `forward`, which is the only method that functional_call runs."""

    def __init__(self, network: EADNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.network.compute_heads(images)
