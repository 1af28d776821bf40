"""One PyTorch module for each layer type of `eadnet.model.architecture`."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from eadnet.errors import OptionError
from eadnet.model.architecture import MAX_DILATION, NORM_EPSILON, get_branch_dilations


def resize(features: Tensor, size_hw: tuple[int, ...]) -> Tensor:
    """Resize (N, C, H, W) `features` to `size_hw`, bilinearly with half-pixel centers."""
    return functional.interpolate(features, size_hw, mode="bilinear", align_corners=False)


class Branch(nn.Sequential):
    """A 1x1 conv to an eighth of the channels, a 3x1 conv, PReLU and a 1x3 conv."""

    def __init__(self, channels: int, dilation_hw: tuple[int, int], *, dense: bool) -> None:
        super().__init__()
        reduced = channels // 8
        make_conv = partial(nn.Conv2d, reduced, reduced, groups=1 if dense else reduced)
        dilation_y, dilation_x = dilation_hw
        self.reduce = nn.Conv2d(channels, reduced, 1)
        self.vertical = make_conv((3, 1), padding=(dilation_y, 0), dilation=(dilation_y, 1))
        self.prelu = nn.PReLU(reduced)
        self.horizontal = make_conv((1, 3), padding=(0, dilation_x), dilation=(1, dilation_x))


class MMRFC(nn.Module):
    """The multi-scale, multi-shape receptive field block, from and to (N, channels, H, W).

    Args:
        channels: A positive multiple of 8.
        dilation: The base dilation of the depthwise branches, from 1 to 6.
        dropout: The probability of dropping a channel during training.
    """

    def __init__(self, channels: int, dilation: int, dropout: float = 0.03) -> None:
        super().__init__()
        if channels < 8 or channels % 8:
            raise OptionError(f"channels must be a positive multiple of 8, got {channels}.")
        if not 1 <= dilation <= MAX_DILATION:
            raise OptionError(f"dilation must be from 1 to {MAX_DILATION}, got {dilation}.")
        half = channels // 2
        self.dilation = dilation
        self.branches = nn.ModuleList(
            Branch(channels, dilation_hw, dense=index == 0)
            for index, dilation_hw in enumerate(get_branch_dilations(dilation))
        )
        self.depthwise = nn.Conv2d(half, half, 3, padding=1, groups=half)
        self.inner_norm = nn.BatchNorm2d(channels, NORM_EPSILON)
        self.conv = nn.Conv2d(channels, channels, 1)
        self.norm = nn.BatchNorm2d(channels, NORM_EPSILON)
        self.dropout = nn.Dropout2d(dropout)
        self.prelu = nn.PReLU(channels)

    def forward(self, features: Tensor) -> Tensor:
        merged = torch.cat([branch(features) for branch in self.branches], 1)
        widened = torch.cat([merged, self.depthwise(merged)], 1)
        mixed = self.norm(self.conv(self.inner_norm(widened)))
        output: Tensor = self.prelu(self.dropout(mixed) + features)
        return output


class _ActivatedLayer(nn.Module):
    """A layer that ends in BatchNorm and PReLU if `activated` is true."""

    def __init__(self, channels: int, activated: bool) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, NORM_EPSILON) if activated else nn.Identity()
        self.prelu = nn.PReLU(channels) if activated else nn.Identity()

    def activate(self, features: Tensor) -> Tensor:
        output: Tensor = self.prelu(self.norm(features))
        return output


class ConcatConv(_ActivatedLayer):
    """A stride-2 3x3 conv concatenated with a 2x2 max-pool of the input."""

    def __init__(self, input_channels: int, channels: int) -> None:
        super().__init__(channels, activated=True)
        self.conv = nn.Conv2d(input_channels, channels - input_channels, 3, stride=2, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        pooled = functional.max_pool2d(features, 2, ceil_mode=True)
        return self.activate(torch.cat([self.conv(features), pooled], 1))


class Depthwise(nn.Sequential):
    """A depthwise 3x3 conv."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, stride, padding=1, groups=channels)


class Pointwise(_ActivatedLayer):
    """A 1x1 conv of its concatenated inputs."""

    def __init__(self, input_channels: int, channels: int, activated: bool) -> None:
        super().__init__(channels, activated)
        self.conv = nn.Conv2d(input_channels, channels, 1)

    def forward(self, *sources: Tensor) -> Tensor:
        features = torch.cat(sources, 1) if len(sources) > 1 else sources[0]
        return self.activate(self.conv(features))


class Merge(_ActivatedLayer):
    """The sum of `fine` and the bilinearly upsampled `coarse`."""

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return self.activate(fine + resize(coarse, fine.shape[2:]))
