"""Folds BatchNorm into the adjacent convs, for inference."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eadnet.model.architecture import NORM_EPSILON

Float64Array = NDArray[np.float64]


class Affine(NamedTuple):
    """The per-channel function `scale * value + bias`."""

    scale: Float64Array
    bias: Float64Array


class Conv(NamedTuple):
    """A conv. `weight` is (outputs, inputs or 1, height, width), and `bias` is (outputs,)."""

    weight: Float64Array
    bias: Float64Array

    def fold_output(self, affine: Affine) -> Conv:
        """Return the conv that equals this conv followed by `affine`."""
        weight = self.weight * affine.scale[:, None, None, None]
        return Conv(weight, self.bias * affine.scale + affine.bias)

    def fold_input(self, affine: Affine) -> Conv:
        """Return the conv that equals `affine` followed by this dense conv.

        The result must be padded with the value that `affine` maps to zero.
        """
        weight = self.weight * affine.scale[:, None, None]
        return Conv(weight, self.bias + self.weight.sum((2, 3)) @ affine.bias)


class LayerWeights:
    """One layer's weights, converted to float64 so that folding adds no rounding error."""

    def __init__(self, weights: Mapping[str, NDArray[np.float32]], layer_name: str) -> None:
        self._weights = weights
        self._layer_name = layer_name

    def get_conv(self, name: str = "conv") -> Conv:
        return Conv(self._get_array(f"{name}.weight"), self._get_array(f"{name}.bias"))

    def get_slopes(self, name: str = "prelu") -> Float64Array:
        """Return a PReLU's negative slope for each channel."""
        return self._get_array(f"{name}.weight")

    def fold_norm(self, name: str = "norm") -> Affine:
        """Return the function that a BatchNorm computes with its running statistics."""
        deviation = np.sqrt(self._get_array(f"{name}.running_var") + NORM_EPSILON)
        scale = self._get_array(f"{name}.weight") / deviation
        bias = self._get_array(f"{name}.bias") - scale * self._get_array(f"{name}.running_mean")
        return Affine(scale, bias)

    def fold_concat_conv(self) -> tuple[Conv, Affine]:
        """Return a ConcatConv's conv with BatchNorm folded in, and the pooled channels' Affine."""
        conv = self.get_conv()
        scale, bias = self.fold_norm()
        split = len(conv.bias)
        folded = conv.fold_output(Affine(scale[:split], bias[:split]))
        return folded, Affine(scale[split:], bias[split:])

    def fold_block_conv(self) -> Conv:
        """Return a block's last 1x1 conv, with the BatchNorms before and after it folded in."""
        conv = self.get_conv().fold_input(self.fold_norm("inner_norm"))
        return conv.fold_output(self.fold_norm())

    def _get_array(self, name: str) -> Float64Array:
        return self._weights[f"{self._layer_name}.{name}"].astype(np.float64)
