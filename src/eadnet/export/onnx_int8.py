"""Writes a calibrated network as int8 ONNX nodes, in QDQ form.

Calibration gives each channel its own range, but runtimes quantize activations per tensor. The
graph therefore holds each activation divided by its channel's quantization step, and the steps
are folded into the adjacent weights. Every zero point is 0, as TensorRT requires.
"""

import numpy as np

from eadnet.backends.onnx_builder import GraphBuilder
from eadnet.backends.onnx_network import NetworkWriter
from eadnet.errors import ModelError
from eadnet.model import architecture as spec
from eadnet.model.file import Model
from eadnet.model.folding import Affine, Conv, Float64Array, LayerWeights

_INT8_MAX = 127
_BIAS_MAX = 2**29
"""Runtimes convert the bias to int32, in units of the weight scale."""
_MIN_STEP = 1e-6
_RESIDUAL_SCALE = 2
"""The range of a block's last conv is not calibrated. It is this many times the block's range."""


class Int8NetworkWriter(NetworkWriter):
    """Adds a network whose convs all read quantized activations and weights."""

    def __init__(self, graph: GraphBuilder, model: Model, input_hw: tuple[int, int] | None) -> None:
        super().__init__(graph, model, input_hw)
        self._layer_steps = self._compute_layer_steps()
        self._units: dict[str, Float64Array] = {}
        """For each quantized value, the per-channel factor from it to the float activation."""

    def add_network(self, image: str) -> str:
        units = np.ones(self.model.bands.image_channels)
        return super().add_network(self._add_qdq(image, units, scale=1 / spec.PIXEL_SCALE))

    def add_layer(self, layer: spec.Layer, sources: list[str]) -> str:
        weights = LayerWeights(self.model.weights, layer.name)
        if layer is self.model.architecture[-1]:
            units = np.ones(len(self.model.classes))
            return self._add_scaled_conv(self._add_int8_concat(sources), weights.get_conv(), units)
        steps = self._layer_steps[layer.name]
        match layer:
            case spec.Block():
                return self._add_int8_block(layer, weights, sources[0])
            case spec.ConcatConv():
                return self._add_int8_concat_conv(layer, weights, sources[0])
            case spec.Merge():
                return self._add_int8_merge(layer, weights, sources)
            case spec.Depthwise():
                return self._add_int8_conv(
                    sources[0], weights.get_conv(), steps, stride=layer.stride
                )
            case spec.Pointwise(activated=False):
                return self._add_int8_conv(
                    self._add_int8_concat(sources), weights.get_conv(), steps
                )
            case spec.Pointwise():
                conv = weights.get_conv().fold_output(weights.fold_norm())
                source = self._add_int8_concat(sources)
                return self._add_int8_conv(source, conv, steps, weights.get_slopes())

    def add_conv_weight(self, conv: Conv) -> str:
        scales = _compute_weight_scales(conv)
        integers = np.rint(conv.weight / scales[:, None, None, None])
        graph = self.graph
        parameters = graph.add_constant(scales), graph.add_constant(0 * scales, np.int8)
        return graph.add_node(
            "DequantizeLinear", graph.add_constant(integers, np.int8), *parameters, axis=0
        )

    def _add_int8_concat_conv(
        self, layer: spec.ConcatConv, weights: LayerWeights, source: str
    ) -> str:
        conv, pool_norm = weights.fold_concat_conv()
        conv_steps, pool_steps = np.split(self._layer_steps[layer.name], [len(conv.bias)])
        conv_slopes, pool_slopes = np.split(weights.get_slopes(), [len(conv.bias)])
        convolved = self._add_int8_conv(source, conv, conv_steps, conv_slopes, stride=2)
        scale = pool_norm.scale * self._units[source] / pool_steps
        pooled = self.add_max_pool(source, layer)
        pooled = self.add_affine(pooled, Affine(scale, pool_norm.bias / pool_steps))
        pooled = self._add_qdq(self.add_prelu(pooled, pool_slopes), pool_steps)
        return self._add_int8_concat([convolved, pooled])

    def _add_int8_merge(self, layer: spec.Merge, weights: LayerWeights, sources: list[str]) -> str:
        graph, steps = self.graph, self._layer_steps[layer.name]
        fine, coarse = sources
        gains = (weights.fold_norm().scale if layer.activated else 1) / steps
        upsampled = self.add_resize(coarse, fine, self._shapes[layer.name])
        addends = [
            graph.add_node("Mul", value, self.add_channel_constant(gains * self._units[source]))
            for value, source in ((fine, fine), (upsampled, coarse))
        ]
        total = graph.add_node("Add", *addends)
        if layer.activated:
            bias = self.add_channel_constant(weights.fold_norm().bias / steps)
            total = self.add_prelu(graph.add_node("Add", total, bias), weights.get_slopes())
        return self._add_qdq(total, steps)

    def _add_int8_block(self, block: spec.Block, weights: LayerWeights, source: str) -> str:
        merged_steps, depthwise_steps = np.split(self._get_steps(f"{block.name}.widened"), 2)
        branches = [
            self._add_int8_branch(block, weights, source, index, steps)
            for index, steps in enumerate(np.split(merged_steps, spec.BRANCH_COUNT))
        ]
        merged = self._add_int8_concat(branches)
        depthwise = self._add_int8_conv(merged, weights.get_conv("depthwise"), depthwise_steps)
        widened = self._add_int8_concat([merged, depthwise])
        steps = self._layer_steps[block.name]
        mixed = self._add_scaled_conv(widened, weights.fold_block_conv(), steps)
        # With both addends quantized, OpenVINO fuses the sum into the conv.
        total = self.graph.add_node("Add", self._add_qdq(mixed, steps, _RESIDUAL_SCALE), source)
        return self._add_qdq(self.add_prelu(total, weights.get_slopes()), steps)

    def _add_int8_branch(
        self, block: spec.Block, weights: LayerWeights, source: str, index: int, steps: Float64Array
    ) -> str:
        name = f"branches.{index}"
        reduce, vertical, horizontal = (
            weights.get_conv(f"{name}.{part}") for part in ("reduce", "vertical", "horizontal")
        )
        slopes = weights.get_slopes(f"{name}.prelu")
        reduced_range = np.split(self._get_range(f"{block.name}.reduced"), spec.BRANCH_COUNT, 1)[
            index
        ]
        if index == 0:
            vertical_range = self._get_range(f"{block.name}.vertical0")
        else:
            vertical_range = _bound_depthwise_output(reduced_range, vertical, slopes)
        row_dilation, column_dilation = spec.get_branch_dilations(block.dilation)[index]
        value = self._add_int8_conv(source, reduce, _compute_steps(reduced_range))
        value = self._add_int8_conv(
            value, vertical, _compute_steps(vertical_range), slopes, (row_dilation, 1)
        )
        return self._add_int8_conv(value, horizontal, steps, dilations=(1, column_dilation))

    def _add_int8_conv(
        self,
        source: str,
        conv: Conv,
        steps: Float64Array,
        slopes: Float64Array | None = None,
        dilations: tuple[int, int] = (1, 1),
        stride: int = 1,
    ) -> str:
        """Add a conv and an optional PReLU, and quantize the output with `steps`."""
        value = self._add_scaled_conv(source, conv, steps, dilations, stride)
        return self._add_qdq(value if slopes is None else self.add_prelu(value, slopes), steps)

    def _add_scaled_conv(
        self,
        source: str,
        conv: Conv,
        units: Float64Array,
        dilations: tuple[int, int] = (1, 1),
        stride: int = 1,
    ) -> str:
        """Add a conv of the quantized `source` whose output is the activation over `units`."""
        is_depthwise = conv.weight.shape[1] == 1
        source_units = self._units[source].reshape((-1, 1, 1, 1) if is_depthwise else (-1, 1, 1))
        scaled = Conv(conv.weight * source_units, conv.bias).fold_output(
            Affine(1 / units, 0 * units)
        )
        return self.add_conv(source, scaled, dilations, stride)

    def _add_int8_concat(self, parts: list[str]) -> str:
        value = self.add_concat(parts)
        self._units[value] = np.concatenate([self._units[part] for part in parts])
        return value

    def _add_qdq(self, value: str, units: Float64Array, scale: float = 1) -> str:
        """Round `value`, the activation over `units`, to int8 multiples of `scale`."""
        graph = self.graph
        parameters = graph.add_constant(scale), graph.add_constant(0, np.int8)
        quantized = graph.add_node("QuantizeLinear", value, *parameters)
        dequantized = graph.add_node("DequantizeLinear", quantized, *parameters)
        self._units[dequantized] = units
        return dequantized

    def _compute_layer_steps(self) -> dict[str, Float64Array]:
        """Return each hidden layer's steps. Layers that residual sums connect share theirs."""
        chain_starts: dict[str, str] = {}
        chain_steps: dict[str, Float64Array] = {}
        for layer in self.model.architecture[:-1]:
            start = chain_starts[layer.source] if isinstance(layer, spec.Block) else layer.name
            chain_starts[layer.name] = start
            chain_steps[start] = np.maximum(chain_steps.get(start, 0), self._get_steps(layer.name))
        return {name: chain_steps[start] for name, start in chain_starts.items()}

    def _get_steps(self, name: str) -> Float64Array:
        return _compute_steps(self._get_range(name))

    def _get_range(self, name: str) -> Float64Array:
        calibration = self.model.calibration
        if calibration is None or name not in calibration.ranges:
            raise ModelError("The model is not calibrated for int8. Run `eadnet quantize` on it.")
        return calibration.ranges[name].astype(np.float64)


def _compute_steps(activation_range: Float64Array) -> Float64Array:
    """Return the symmetric step of each channel, from its (2, channels) minimum and maximum."""
    return np.asarray(np.maximum(abs(activation_range).max(axis=0) / _INT8_MAX, _MIN_STEP))


def _bound_depthwise_output(
    input_range: Float64Array, conv: Conv, slopes: Float64Array
) -> Float64Array:
    """Return the worst-case range of a depthwise conv and PReLU, which is not calibrated."""
    low, high = input_range
    padded_range = np.stack([np.minimum(low, 0), np.maximum(high, 0)])
    products = conv.weight.reshape(len(slopes), -1) * padded_range[..., None]
    bounds = np.stack([products.min(axis=0), products.max(axis=0)]).sum(axis=2) + conv.bias
    return np.where(bounds < 0, bounds * slopes, bounds)


def _compute_weight_scales(conv: Conv) -> Float64Array:
    """Return each output channel's weight scale.

    x86 CPUs without VNNI add the products of two adjacent input channels in 16 bits, with
    saturation. Full-range weights overflow there, so the sum of each pair is limited as well.
    """
    weight = conv.weight
    limits = abs(weight).max(axis=(1, 2, 3))
    input_channels = weight.shape[1]
    if input_channels % 2 == 0:
        limits = np.maximum(limits, abs(weight[:, ::2] + weight[:, 1::2]).max(axis=(1, 2, 3)))
    elif input_channels > 1:
        limits *= 2  # A pair can span two taps.
    scales = np.maximum(limits / _INT8_MAX, abs(conv.bias) / _BIAS_MAX)
    return np.where(scales > 0, scales, 1)
