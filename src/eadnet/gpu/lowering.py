"""Lowers a model to kernel calls with packed weights. Nothing here depends on the image's size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from eadnet.gpu.kernels import block as block_kernels
from eadnet.gpu.kernels import layers as layer_kernels
from eadnet.gpu.packing import (
    Activation,
    fold_offsets,
    pack_branch_vectors,
    pack_concat_conv,
    pack_matrices,
    pack_product,
    pack_taps,
    pad_array,
    pad_channels,
    round_to_half,
)
from eadnet.model import architecture as spec
from eadnet.model.file import Model
from eadnet.model.folding import Affine, Conv, Float64Array, LayerWeights

MAX_DOT_SIZE = 128
"""A larger weight matrix would not fit the 64 kB of shared memory of sm_75."""
_POOL_TAPS = 4, 5, 7, 8
"""The taps of a stride-2 3x3 conv that lie in the 2x2 max-pool's window."""

Arguments = dict[str, Any]

_NO_EPILOGUE: Arguments = {
    "slopes": None,
    "projection": None,
    "projection_bias": None,
    "projected": None,
    "PROJECTED": 0,
    "PROJECTED_GROUP": 0,
}


@dataclass(frozen=True)
class Op:
    """A kernel call. The planner replaces each Activation in `arguments` with a buffer."""

    layer_name: str
    kernel: Any
    level: int
    arguments: Arguments
    grid_depth: int = 1


@dataclass(frozen=True)
class Program:
    """The ops from `pixels`, which is the only uint8 Activation, to `logits`."""

    ops: list[Op]
    pixels: Activation
    logits: Activation


def lower_model(model: Model, device: torch.device) -> Program:
    """Return `model` as kernel calls, with its weights on `device`."""
    return _Lowering(model, device).build_program()


class _Lowering:
    def __init__(self, model: Model, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._shapes = spec.infer_shapes(model.architecture)
        channels = self._shapes[spec.IMAGE].channels
        self._outputs = {spec.IMAGE: Activation(0, channels, channels, np.zeros(channels))}
        self._projected: dict[str, Activation] = {}
        """The result of each layer's first 1x1 conv, if its source's epilogue has computed it."""
        self._ops: list[Op] = []

    def build_program(self) -> Program:
        for layer in self._model.architecture:
            weights = LayerWeights(self._model.weights, layer.name)
            match layer:
                case spec.ConcatConv(source=spec.IMAGE):
                    self._lower_stem(layer, weights)
                case spec.ConcatConv():
                    self._lower_concat_conv(layer, weights)
                case spec.Block():
                    self._lower_block(layer, weights)
                case spec.Depthwise():
                    self._lower_depthwise(layer, weights)
                case spec.Pointwise():
                    self._lower_pointwise(layer, weights)
                case spec.Merge():
                    self._lower_merge(layer, weights)
        logits = self._outputs[self._model.architecture[-1].name]
        return Program(self._ops, self._outputs[spec.IMAGE], logits)

    def _lower_stem(self, layer: spec.ConcatConv, weights: LayerWeights) -> None:
        source, (conv, pool) = self._outputs[spec.IMAGE], weights.fold_concat_conv()
        matrices, selection, affine = pack_concat_conv(conv, pool)
        matrices = np.stack([matrices] * len(_POOL_TAPS))
        matrices[range(len(_POOL_TAPS)), _POOL_TAPS] += selection
        patch_size = pad_channels(9 * source.channels)
        matrices = matrices.reshape(len(_POOL_TAPS), -1, layer.channels)

        # PReLU never changes a pooled channel that is positive for all pixels.
        is_positive = pool.bias > abs(pool.scale) * spec.PIXEL_CENTER / spec.PIXEL_SCALE
        offsets = round_to_half(np.append(np.zeros_like(conv.bias), pool.bias * is_positive))
        slopes = np.where(offsets, 1, weights.get_slopes())
        arguments = {
            "source": source,
            "weight": self._upload_half(pad_array(matrices, patch_size, layer.channels)),
            "affine": self._upload([affine.scale, affine.bias - offsets]),
            "INPUTS": source.channels,
            "PATCH": patch_size,
            "TILE": 128,
        }
        self._add_layer(layer, layer_kernels.compute_stem, arguments, slopes, offsets)

    def _lower_concat_conv(self, layer: spec.ConcatConv, weights: LayerWeights) -> None:
        source, (conv, pool) = self._outputs[layer.source], weights.fold_concat_conv()
        pool = Affine(pool.scale, pool.bias + pool.scale * source.offsets)
        matrices, selection, affine = pack_concat_conv(fold_offsets(conv, source.offsets), pool)
        arguments = {
            "source": source,
            "padding": self._upload_padding(source),
            "weight": self._upload_half([*matrices, selection]),
            "affine": self._upload(affine),
            "INPUTS": source.channels,
            "TILE": 128,
            "num_warps": layer.channels // 16,
        }
        self._add_layer(layer, layer_kernels.compute_concat_conv, arguments, weights.get_slopes())

    def _lower_block(self, layer: spec.Block, weights: LayerWeights) -> None:
        if layer.name not in self._projected:
            self._projected[layer.name] = self._make_projected(layer)
            arguments = self._pack_pointwise(layer, self._get_projection(layer))
            arguments |= _NO_EPILOGUE | {"output": self._projected[layer.name]}
            self._add_pointwise(layer, arguments, self._projected[layer.name])
        conv = weights.fold_block_conv()
        arguments = {
            "source": self._outputs[layer.source],
            "merged": self._add_branches(layer, weights),
            "taps": self._upload(pack_taps(weights.get_conv("depthwise"))),
            "weight": self._upload_half(pack_matrices(conv)),
            "bias": self._upload(conv.bias),
            "TILE": 64,
        }
        self._add_layer(layer, block_kernels.compute_mix, arguments, weights.get_slopes())

    def _add_branches(self, layer: spec.Block, weights: LayerWeights) -> Activation:
        reduced, merged = self._projected[layer.name], self._make_projected(layer)
        group, padded = reduced.group, pad_channels(reduced.group)
        vectors = [pack_branch_vectors(weights, index) for index in range(spec.BRANCH_COUNT)]
        vertical = pack_matrices(weights.get_conv("branches.0.vertical"))
        horizontal = pack_matrices(weights.get_conv("branches.0.horizontal"))
        arguments = {
            "reduced": reduced,
            "merged": merged,
            "vertical": self._upload_half(pad_array(vertical, 4, group, padded)),
            "horizontal": self._upload_half(pad_array(horizontal, padded, padded)),
            "vectors": self._upload(pad_array(vectors, padded)),
            "dilations": self._upload(spec.get_branch_dilations(layer.dilation), np.int32),
            "GROUP": group,
            "PADDED": padded,
            "TILE": 2048 // group,
        }
        kernel = block_kernels.compute_branches
        self._ops.append(Op(layer.name, kernel, merged.level, arguments, spec.BRANCH_COUNT))
        return merged

    def _lower_depthwise(self, layer: spec.Depthwise, weights: LayerWeights) -> None:
        source, taps = self._outputs[layer.source], pack_taps(weights.get_conv())
        taps[-1] += taps[:-1].sum(0) * source.offsets
        offsets = round_to_half(np.where(source.offsets, taps[-1], 0))
        taps[-1] -= offsets
        arguments = {
            "source": source,
            "padding": self._upload_padding(source),
            "taps": self._upload(pad_array(taps, source.channels)),
            "STRIDE": layer.stride,
            "TILE": 4096 // layer.stride // source.channels,
        }
        self._add_layer(layer, layer_kernels.compute_depthwise, arguments, None, offsets)

    def _lower_pointwise(self, layer: spec.Pointwise, weights: LayerWeights) -> None:
        if layer.name in self._projected:
            self._outputs[layer.name] = self._projected[layer.name]
            return
        conv, slopes = weights.get_conv(), None
        if layer.activated:
            conv, slopes = conv.fold_output(weights.fold_norm()), weights.get_slopes()
        arguments = self._pack_pointwise(layer, conv) | self._plan_epilogue(layer, slopes)
        self._add_pointwise(layer, arguments, self._outputs[layer.name])

    def _pack_pointwise(self, layer: spec.Layer, conv: Conv) -> Arguments:
        sources = [self._outputs[name] for name in spec.get_sources(layer)]
        matrix, bias = pack_product(conv, sources)
        panel_size = min(len(bias), MAX_DOT_SIZE)
        panels = matrix.reshape(len(matrix), -1, panel_size).swapaxes(0, 1)
        first, second, third = [*sources, None, None][:3]
        return {
            "first": first,
            "second": second,
            "third": third,
            "FIRST": sources[0].channels,
            "SECOND": second.channels if second else 0,
            "THIRD": third.channels if third else 0,
            "weight": self._upload_half(panels),
            "bias": self._upload(bias),
            "PANEL": panel_size,
            "TILE": 64,
        }

    def _add_pointwise(self, layer: spec.Layer, arguments: Arguments, output: Activation) -> None:
        arguments = arguments | {"CHANNELS": output.channels, "GROUP": output.group}
        kernel, panel_count = layer_kernels.compute_pointwise, output.channels // arguments["PANEL"]
        self._ops.append(Op(layer.name, kernel, output.level, arguments, panel_count))

    def _lower_merge(self, layer: spec.Merge, weights: LayerWeights) -> None:
        fine, coarse = self._outputs[layer.source], self._outputs[layer.coarse]
        offsets = fine.offsets + coarse.offsets
        affine, slopes = Affine(np.ones_like(offsets), np.zeros_like(offsets)), None
        if layer.activated:
            affine, slopes = weights.fold_norm(), weights.get_slopes()
        vectors = [affine.scale, affine.bias + affine.scale * offsets]
        arguments = {
            "fine": fine,
            "source": coarse,
            "affine": self._upload(pad_array(vectors, fine.channels)),
            "TILE": min(64, 8192 // fine.channels),
        }
        self._add_layer(layer, layer_kernels.compute_merge, arguments, slopes)

    def _add_layer(
        self,
        layer: spec.Layer,
        kernel: Any,
        arguments: Arguments,
        slopes: Float64Array | None,
        offsets: Float64Array | None = None,
    ) -> None:
        arguments = arguments | self._plan_epilogue(layer, slopes, offsets)
        output = self._outputs[layer.name]
        arguments["CHANNELS"] = output.channels
        self._ops.append(Op(layer.name, kernel, output.level, arguments))

    def _plan_epilogue(
        self, layer: spec.Layer, slopes: Float64Array | None, offsets: Float64Array | None = None
    ) -> Arguments:
        """Create the layer's output, and return the arguments of `run_epilogue`."""
        output = self._outputs[layer.name] = self._make_output(layer, offsets)
        arguments = _NO_EPILOGUE | {"output": output}
        if slopes is not None:
            arguments["slopes"] = self._upload(pad_array(slopes, output.channels))
        readers = [r for r in self._model.architecture if layer.name in spec.get_sources(r)]
        reader = next(filter(self._is_projection, readers), None)
        if reader is None or output.channels > MAX_DOT_SIZE:
            return arguments
        if readers == [reader] and isinstance(reader, spec.Pointwise):
            arguments["output"] = None
        projected = self._projected[reader.name] = self._make_projected(reader)
        matrix, bias = pack_product(self._get_projection(reader), [output])
        return arguments | {
            "projection": self._upload_half(matrix),
            "projection_bias": self._upload(bias),
            "projected": projected,
            "PROJECTED": projected.channels,
            "PROJECTED_GROUP": projected.group,
        }

    @staticmethod
    def _is_projection(layer: spec.Layer) -> bool:
        """Whether `layer` starts with a 1x1 conv that its source's epilogue can compute."""
        if isinstance(layer, spec.Pointwise):
            is_small = layer.channels <= MAX_DOT_SIZE
            return is_small and len(layer.sources) == 1 and not layer.activated
        return isinstance(layer, spec.Block)

    def _get_projection(self, layer: spec.Layer) -> Conv:
        """Return a Pointwise's conv, or a block's reductions as one conv."""
        weights = LayerWeights(self._model.weights, layer.name)
        if isinstance(layer, spec.Pointwise):
            return weights.get_conv()
        convs = [weights.get_conv(f"branches.{index}.reduce") for index in range(spec.BRANCH_COUNT)]
        return Conv(*map(np.concatenate, zip(*convs, strict=True)))

    def _make_projected(self, layer: spec.Layer) -> Activation:
        if isinstance(layer, spec.Pointwise):
            return self._make_output(layer, None)
        channels, level = self._shapes[layer.name]
        half = channels // 2
        return Activation(level, half, half // spec.BRANCH_COUNT, np.zeros(half))

    def _make_output(self, layer: spec.Layer, offsets: Float64Array | None) -> Activation:
        channels, level = self._shapes[layer.name]
        padded = pad_channels(channels)
        group = 1 if layer is self._model.architecture[-1] else padded
        return Activation(level, padded, group, np.zeros(channels) if offsets is None else offsets)

    def _upload_padding(self, source: Activation) -> torch.Tensor | None:
        """Return the stored value that represents zero, or None if that is zero."""
        if not source.offsets.any():
            return None
        return self._upload_half(pad_array(-source.offsets, source.channels))

    def _upload_half(self, array: ArrayLike) -> torch.Tensor:
        return self._upload(array, np.float16)

    def _upload(self, array: ArrayLike, dtype: type[np.generic] = np.float32) -> torch.Tensor:
        return torch.from_numpy(np.array(array, dtype, order="C")).to(self._device)
