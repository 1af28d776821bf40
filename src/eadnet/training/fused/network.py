"""A whole network as one autograd function of its flat parameters."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eadnet.model import architecture as spec
from eadnet.nn import EADNet
from eadnet.training.fused import layers
from eadnet.training.fused.block import record_block
from eadnet.training.fused.loss import compute_class_sums
from eadnet.training.fused.norm import record_norm_activation
from eadnet.training.fused.tape import RecordBackward, Tape, WeightScope
from eadnet.training.library import has_fast_bfloat16_kernels
from eadnet.training.parameters import FlatParameterModel, ParameterLayout


class FusedNetwork:
    """`network.compute_heads` in training mode, for images of `shape`, (N, C, H, W).

    It reads its parameters from `flat` and updates the running statistics of `network`. Each call
    overwrites the activations of the previous call, so run the backward pass in between.
    With `use_bfloat16`, the blocks' 1x1 convs multiply in bfloat16 and accumulate in float32.
    """

    def __init__(
        self,
        network: EADNet,
        layout: ParameterLayout,
        flat: Tensor,
        shape: torch.Size,
        use_bfloat16: bool = False,
    ) -> None:
        self.shape = shape
        self._flat = flat
        self._grad_flat = torch.zeros_like(flat.detach())
        values = layout.get_views(flat.detach()) | dict(network.named_buffers())
        weights = WeightScope(values, layout.get_views(self._grad_flat))
        tape = Tape(use_bfloat16)
        self._image = tape.allocate(shape[0], *shape[2:], shape[1])
        outputs, backwards = _record_forward(tape, weights, network, self._image)
        self._forward_operations = tape.pop_operations()

        head_names = spec.find_heads(network.architecture)
        shapes = spec.infer_shapes(network.architecture)
        self._heads = [
            layers.view_as_nchw(outputs[name][..., : shapes[name].channels]) for name in head_names
        ]
        gradients = {name: torch.zeros_like(outputs[name]) for name in head_names}
        self._padded_grad_heads = [layers.view_as_nchw(padded) for padded in gradients.values()]
        _record_backward(tape, backwards, gradients)
        self._backward_operations = tape.pop_operations()

    def __call__(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(_Function.apply(self._flat, self, images))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the heads' outputs for float32 `images` in [0, 1], outside autograd."""
        for plane, destination in zip(images.unbind(1), self._image.unbind(3), strict=True):
            torch.mul(plane, 255 / spec.PIXEL_SCALE, out=destination)
        self._image.sub_(spec.PIXEL_CENTER / spec.PIXEL_SCALE)
        for operation in self._forward_operations:
            operation()
        return tuple(head.detach() for head in self._heads)

    def backward(self, grad_heads: tuple[Tensor, ...]) -> Tensor:
        """Return the gradient of the flat parameters."""
        for padded, gradient in zip(self._padded_grad_heads, grad_heads, strict=True):
            padded.zero_()  # Later passes reuse this buffer, including its padding.
            padded[:, : gradient.shape[1]].copy_(gradient)
        for operation in self._backward_operations:
            operation()
        return self._grad_flat.clone()


class FusedModel(FlatParameterModel):
    """Runs the fused kernels, and records a new FusedNetwork when the batch's shape changes."""

    _fused_network: FusedNetwork | None = None

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        if self._fused_network is None or self._fused_network.shape != images.shape:
            self._fused_network = None  # Free the old buffers before allocating the new ones.
            self._fused_network = FusedNetwork(
                self.network,
                self.layout,
                self.flat_parameters,
                images.shape,
                has_fast_bfloat16_kernels(),
            )
        *auxiliary_outputs, logits = self._fused_network(images)
        return compute_class_sums(logits, labels), *auxiliary_outputs


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, flat: Tensor, network: FusedNetwork, images: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.network = network
        return network.forward(images)

    @staticmethod
    def backward(ctx: Any, *grad_heads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.network.backward(grad_heads), None, None


def _record_forward(
    tape: Tape, weights: WeightScope, network: EADNet, image: Tensor
) -> tuple[dict[str, Tensor], dict[spec.Layer, RecordBackward]]:
    outputs, backwards = {spec.IMAGE: image}, {}
    for layer in network.architecture:
        sources = [outputs[name] for name in spec.get_sources(layer)]
        outputs[layer.name], backwards[layer] = _record_layer(
            tape, weights.get_child(layer.name), network, layer, sources
        )
    return outputs, backwards


def _record_layer(
    tape: Tape, weights: WeightScope, network: EADNet, layer: spec.Layer, sources: list[Tensor]
) -> tuple[Tensor, RecordBackward]:
    match layer:
        case spec.Block():
            dropout_prob = getattr(network, layer.name).dropout.p
            return record_block(tape, weights, sources[0], layer.dilation, dropout_prob)
        case spec.Depthwise():
            return layers.record_depthwise(tape, weights, sources[0], layer.stride)
        case spec.ConcatConv():
            recorded = layers.record_concat_conv(
                tape, weights, sources[0], needs_source_gradient=layer.source != spec.IMAGE
            )
            return record_norm_activation(tape, weights, *recorded)
        case spec.Pointwise():
            recorded = layers.record_pointwise(tape, weights, sources)
        case spec.Merge():
            recorded = layers.record_merge(tape, *sources)
    return record_norm_activation(tape, weights, *recorded) if layer.activated else recorded


def _record_backward(
    tape: Tape, backwards: Mapping[spec.Layer, RecordBackward], gradients: dict[str, Tensor]
) -> None:
    """Propagate the heads' `gradients`, summing those of a layer that has several consumers."""
    for layer in reversed(list(backwards)):
        grad_sources = backwards[layer](gradients.pop(layer.name))
        for name, grad_source in zip(spec.get_sources(layer), grad_sources, strict=False):
            if name in gradients:
                tape.add_operation(partial(gradients[name].add_, grad_source))
                tape.release(grad_source)
            else:
                gradients[name] = grad_source
