"""Writes a model's layers as float32 ONNX nodes, from its weights and without PyTorch."""

from collections.abc import Sequence

from eadnet.backends.onnx_builder import GraphBuilder
from eadnet.model import architecture as spec
from eadnet.model.file import Model
from eadnet.model.folding import Affine, Conv, Float64Array, LayerWeights
from eadnet.model.geometry import SIZE_MULTIPLE


class NetworkWriter:
    """Adds a network to a graph. Values are NCHW, and are passed by name."""

    def __init__(self, graph: GraphBuilder, model: Model, input_hw: tuple[int, int] | None) -> None:
        """`input_hw` is the padded size of one image for a static graph, or None for any size."""
        self.graph = graph
        self.model = model
        self._input_hw = input_hw
        self._shapes = spec.infer_shapes(model.architecture)

    def add_network(self, image: str) -> str:
        """Add every layer, from the normalized `image` to the coarse logits."""
        values = {spec.IMAGE: image}
        for layer in self.model.architecture:
            sources = [values[name] for name in spec.get_sources(layer)]
            values[layer.name] = self.add_layer(layer, sources)
        return values[self.model.architecture[-1].name]

    def add_layer(self, layer: spec.Layer, sources: list[str]) -> str:
        weights = LayerWeights(self.model.weights, layer.name)
        match layer:
            case spec.Block():
                return self._add_block(layer, weights, sources[0])
            case spec.ConcatConv():
                conv, pool_norm = weights.fold_concat_conv()
                pooled = self.add_affine(self.add_max_pool(sources[0], layer), pool_norm)
                convolved = self.add_conv(sources[0], conv, stride=2)
                return self.add_prelu(self.add_concat([convolved, pooled]), weights.get_slopes())
            case spec.Depthwise():
                return self.add_conv(sources[0], weights.get_conv(), stride=layer.stride)
            case spec.Pointwise(activated=False):
                return self.add_conv(self.add_concat(sources), weights.get_conv())
            case spec.Pointwise():
                conv = weights.get_conv().fold_output(weights.fold_norm())
                convolved = self.add_conv(self.add_concat(sources), conv)
                return self.add_prelu(convolved, weights.get_slopes())
            case spec.Merge():
                fine, coarse = sources
                upsampled = self.add_resize(coarse, fine, self._shapes[layer.name])
                total = self.graph.add_node("Add", fine, upsampled)
                if not layer.activated:
                    return total
                normalized = self.add_affine(total, weights.fold_norm())
                return self.add_prelu(normalized, weights.get_slopes())

    def _add_block(self, block: spec.Block, weights: LayerWeights, source: str) -> str:
        branches = []
        for index, (vertical, horizontal) in enumerate(spec.get_branch_dilations(block.dilation)):
            name = f"branches.{index}"
            value = self.add_conv(source, weights.get_conv(f"{name}.reduce"))
            value = self.add_conv(value, weights.get_conv(f"{name}.vertical"), (vertical, 1))
            value = self.add_prelu(value, weights.get_slopes(f"{name}.prelu"))
            value = self.add_conv(value, weights.get_conv(f"{name}.horizontal"), (1, horizontal))
            branches.append(value)
        merged = self.add_concat(branches)
        widened = self.add_concat([merged, self.add_conv(merged, weights.get_conv("depthwise"))])
        mixed = self.add_conv(widened, weights.fold_block_conv())
        return self.add_prelu(self.graph.add_node("Add", mixed, source), weights.get_slopes())

    def add_conv(
        self, source: str, conv: Conv, dilations: tuple[int, int] = (1, 1), stride: int = 1
    ) -> str:
        output_channels, group_channels, *kernel_hw = conv.weight.shape
        pads = [side // 2 * dilation for side, dilation in zip(kernel_hw, dilations, strict=True)]
        return self.graph.add_node(
            "Conv",
            source,
            self.add_conv_weight(conv),
            self.graph.add_constant(conv.bias),
            kernel_shape=kernel_hw,
            dilations=dilations,
            strides=(stride, stride),
            pads=pads * 2,
            group=output_channels if group_channels == 1 else 1,
        )

    def add_conv_weight(self, conv: Conv) -> str:
        return self.graph.add_constant(conv.weight)

    def add_max_pool(self, source: str, layer: spec.ConcatConv) -> str:
        # The input is padded to a multiple of SIZE_MULTIPLE, so only deeper levels have odd sides.
        # They get explicit padding, because some compilers do not support ceil_mode.
        padding = int(1 << self._shapes[layer.name].level > SIZE_MULTIPLE)
        return self.graph.add_node(
            "MaxPool", source, kernel_shape=(2, 2), strides=(2, 2), pads=(0, 0, padding, padding)
        )

    def add_resize(self, source: str, like: str, shape: spec.Shape) -> str:
        """Resize `source` bilinearly to the size of `like`. `shape` describes the result."""
        graph = self.graph
        if self._input_hw:
            size_hw = spec.get_feature_size(self._input_hw, shape.level)
            sizes = graph.add_integers(1, shape.channels, *size_hw)
        else:
            parts = graph.add_dimensions(source, 0, 2), graph.add_dimensions(like, 2, 4)
            sizes = graph.add_node("Concat", *parts, axis=0)
        # half_pixel is the default, but OpenCV 4 loads the node only if it is stated.
        return graph.add_node(
            "Resize",
            source,
            "",
            "",
            sizes,
            mode="linear",
            coordinate_transformation_mode="half_pixel",
        )

    def add_affine(self, source: str, affine: Affine) -> str:
        scaled = self.graph.add_node("Mul", source, self.add_channel_constant(affine.scale))
        return self.graph.add_node("Add", scaled, self.add_channel_constant(affine.bias))

    def add_prelu(self, source: str, slopes: Float64Array) -> str:
        return self.graph.add_node("PRelu", source, self.add_channel_constant(slopes))

    def add_concat(self, parts: Sequence[str]) -> str:
        return self.graph.add_node("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]

    def add_channel_constant(self, values: Float64Array) -> str:
        return self.graph.add_constant(values[:, None, None])
