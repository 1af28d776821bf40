"""The training forward pass on the Triton kernels, with cuBLAS and cuDNN for the dense convs."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from eadnet.gpu.packing import pad_channels
from eadnet.model import architecture as spec
from eadnet.model.geometry import SIZE_MULTIPLE
from eadnet.nn import EADNet
from eadnet.nn.layers import resize
from eadnet.training.cuda.branches import apply_branch_convs
from eadnet.training.cuda.depthwise import apply_depthwise
from eadnet.training.cuda.loss import compute_fused_class_sums
from eadnet.training.cuda.norm import apply_norm
from eadnet.training.cuda.tables import IMAGE_CHANNELS, TableLayout, Tables
from eadnet.training.parameters import FlatParameterModel


def is_supported(architecture: spec.Architecture) -> bool:
    """Return whether hidden widths are powers of two, and crops divide by the logits' stride."""
    shapes, heads = spec.infer_shapes(architecture), spec.find_heads(architecture)
    widths = [shapes[layer.name].channels for layer in architecture if layer.name not in heads]
    logit_stride = 1 << shapes[architecture[-1].name].level
    return logit_stride <= SIZE_MULTIPLE and all(width == pad_channels(width) for width in widths)


class TritonModel(FlatParameterModel):
    """Activations are (N, H, W, C) tensors of `dtype`. Parameters and sums are float32."""

    def __init__(self, network: EADNet, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(network, device)
        self._dtype = dtype
        self._architecture = network.architecture
        self._shapes = spec.infer_shapes(network.architecture)
        self._table_layout = TableLayout(network.architecture, self.layout, device)
        self._dilations = {
            dilation: torch.tensor(spec.get_branch_dilations(dilation))
            .T.contiguous()
            .to(device, torch.int32)
            for dilation in range(1, spec.MAX_DILATION + 1)
        }

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        tables = self._table_layout.get_tables(self.flat_parameters)
        outputs = {spec.IMAGE: self._normalize_images(images)}
        for layer in self._architecture:
            sources = [outputs[name] for name in spec.get_sources(layer)]
            outputs[layer.name] = self._run_layer(layer, tables.get(layer.name, {}), *sources)
        *auxiliary_names, classifier = spec.find_heads(self._architecture)
        class_count = self._shapes[classifier].channels
        auxiliary_outputs = (
            _to_nchw(outputs[name])[:, : self._shapes[name].channels] for name in auxiliary_names
        )
        return compute_fused_class_sums(
            outputs[classifier], labels, class_count
        ), *auxiliary_outputs

    def _normalize_images(self, images: Tensor) -> Tensor:
        normalized = (images * 255 - spec.PIXEL_CENTER) / spec.PIXEL_SCALE
        padding = 0, IMAGE_CHANNELS - images.shape[1]
        return functional.pad(_to_nhwc(normalized.to(self._dtype)), padding)

    def _run_layer(self, layer: spec.Layer, tables: Tables, *sources: Tensor) -> Tensor:
        match layer:
            case spec.Block():
                return self._run_block(layer, tables, *sources)
            case spec.Depthwise():
                return apply_depthwise(sources[0], tables["taps"], layer.stride)
            case spec.ConcatConv():
                features = self._run_concat_conv(layer, tables, *sources)
            case spec.Pointwise():
                features = torch.cat(sources, 3) if len(sources) > 1 else sources[0]
                features = functional.linear(features, *self._get_conv(tables))
            case spec.Merge():
                fine, coarse = sources
                features = fine + _to_nhwc(resize(_to_nchw(coarse), fine.shape[1:3]))
        if "norm" not in tables:
            return features
        return apply_norm(features, tables["norm"], getattr(self.network, layer.name).norm)

    def _run_concat_conv(self, layer: spec.ConcatConv, tables: Tables, source: Tensor) -> Tensor:
        """The conv has zero outputs in the pooled channels, so addition concatenates."""
        weight, bias = self._get_conv(tables)
        convolved = functional.conv2d(_to_nchw(source), _to_nchw(weight), bias, stride=2, padding=1)
        pooled_count = self._shapes[layer.source].channels
        pooled = _to_nhwc(functional.max_pool2d(_to_nchw(source), 2, ceil_mode=True))
        # A negative padding removes the image's padded channel.
        padding = layer.channels - pooled_count, pooled_count - source.shape[3]
        return _to_nhwc(convolved) + functional.pad(pooled, padding)

    def _run_block(self, layer: spec.Block, tables: Tables, source: Tensor) -> Tensor:
        block, dilations = getattr(self.network, layer.name), self._dilations[layer.dilation]
        weight, bias = (tables[name].to(self._dtype) for name in ("reduce_weight", "reduce_bias"))
        reduced = functional.linear(source, weight, bias)
        merged = apply_branch_convs(reduced, tables["vertical"], tables["horizontal"], dilations)
        widened = torch.cat([merged, apply_depthwise(merged, tables["taps"], 1)], 3)
        normalized = apply_norm(widened, tables["inner_norm"], block.inner_norm)
        mixed = functional.linear(normalized, *self._get_conv(tables))
        ones = tables["norm"].new_ones((len(source), source.shape[3]))
        dropout_mask = functional.dropout(ones, block.dropout.p)
        return apply_norm(mixed, tables["norm"], block.norm, dropout_mask, source.contiguous())

    def _get_conv(self, tables: Tables) -> tuple[Tensor, Tensor]:
        """The gradient of a bias before BatchNorm is zero, so it is not computed."""
        bias = tables["bias"].detach() if "norm" in tables else tables["bias"]
        return tables["weight"].to(self._dtype), bias.to(self._dtype)


def _to_nchw(features: Tensor) -> Tensor:
    return features.permute(0, 3, 1, 2)


def _to_nhwc(features: Tensor) -> Tensor:
    return features.permute(0, 2, 3, 1)
