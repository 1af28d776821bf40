"""The memory layouts of the activations and weights that the Triton kernels read."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from eadnet.model.folding import Affine, Conv, Float64Array, LayerWeights

MIN_DOT_SIZE = 16


@dataclass(frozen=True, eq=False)
class Activation:
    """A float16 buffer in the layout that `eadnet.gpu.kernels` describes."""

    level: int
    channels: int
    """The channel count, padded with zeros to a power of two."""
    group: int
    offsets: Float64Array
    """Each channel is stored less its offset, so that float16 resolves a nearly constant one."""


def pad_channels(count: int) -> int:
    return max(MIN_DOT_SIZE, 1 << (count - 1).bit_length())


def pad_array(array: ArrayLike, *shape: int) -> Float64Array:
    """Append zeros to the last axes of `array`, up to `shape`."""
    sizes = np.shape(array)
    padded_sizes = sizes[: -len(shape)] + shape
    return np.pad(array, [(0, new - old) for new, old in zip(padded_sizes, sizes, strict=True)])


def pack_matrices(conv: Conv) -> Float64Array:
    """Return a conv's weight as (taps, inputs, outputs)."""
    return conv.weight.reshape(*conv.weight.shape[:2], -1).T


def pack_taps(conv: Conv) -> Float64Array:
    """Return a depthwise conv as one row per tap, then the bias."""
    return np.vstack([pack_matrices(conv)[:, 0], conv.bias])


def fold_offsets(conv: Conv, offsets: Float64Array) -> Conv:
    return conv.fold_input(Affine(np.ones_like(offsets), offsets))


def round_to_half(values: Float64Array) -> Float64Array:
    """Offsets must be exact in float16, because their negation is the padding value."""
    return values.astype(np.float16).astype(np.float64)


def pack_concat_conv(conv: Conv, pool: Affine) -> tuple[Float64Array, Float64Array, Affine]:
    """Return the conv's 9 matrices, the matrix that appends the max-pool, and the final Affine."""
    affine = Affine(np.append(np.ones_like(conv.bias), pool.scale), np.append(conv.bias, pool.bias))
    selection = np.eye(len(pool.bias), len(affine.bias), len(conv.bias))
    return pad_array(pack_matrices(conv), len(affine.bias)), selection, affine


def pack_product(conv: Conv, sources: list[Activation]) -> tuple[Float64Array, Float64Array]:
    """Return the padded (inputs, outputs) matrix and the bias of a 1x1 conv of `sources`."""
    conv = fold_offsets(conv, np.concatenate([source.offsets for source in sources]))
    channels = pad_channels(len(conv.bias))
    ends = np.cumsum([len(source.offsets) for source in sources])
    parts = zip(np.split(pack_matrices(conv)[0], ends[:-1]), sources, strict=True)
    matrix = np.vstack([pad_array(part, source.channels, channels) for part, source in parts])
    return matrix, pad_array(conv.bias, channels)


def pack_branch_vectors(weights: LayerWeights, index: int) -> Float64Array:
    """Return a branch's rows of the `vectors` argument of `compute_branches`."""
    vertical = weights.get_conv(f"branches.{index}.vertical")
    horizontal = weights.get_conv(f"branches.{index}.horizontal")
    slopes = weights.get_slopes(f"branches.{index}.prelu")
    taps = [pack_taps(vertical)[:3], pack_taps(horizontal)[:3]]  # Unused in the dense branch.
    return np.vstack([vertical.bias, slopes, horizontal.bias, *taps])
