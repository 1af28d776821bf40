"""The network as a PyTorch module, and its conversion from and to model files."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from eadnet.errors import OptionError
from eadnet.model import architecture as spec
from eadnet.model.bands import Bands
from eadnet.model.colors import make_distinct_colors
from eadnet.model.file import Float32Array, Model, ModelSource, Provenance, read_model, write_model
from eadnet.model.geometry import Size, check_size, get_padding, get_stride
from eadnet.model.weights import get_weight_shapes
from eadnet.nn import layers


class EADNet(nn.Module):
    """Maps float RGB images in [0, 1], (N, 3, H, W), to logits (N, classes, H, W), at any size.

    Each layer is a child module with the layer's name. A model of other bands takes the output
    of `eadnet.model.bands.scale_to_pixels`, divided by 255.

    Args:
        classes: The number of classes.
        network: "paper", "pyramid" or an architecture.
        image_channels: 3 or 4. It applies only if `network` is a name.
    """

    def __init__(
        self, classes: int, network: str | spec.Architecture = "paper", image_channels: int = 3
    ) -> None:
        super().__init__()
        if isinstance(network, str):
            network = spec.build_architecture(network, classes, image_channels)
        self.architecture = network
        self.source_model: Model | None = None
        """The model that `load` read. `save` takes its defaults and its license from it."""
        self._stride = get_stride(self.architecture)
        shapes = spec.infer_shapes(self.architecture)
        for layer in self.architecture:
            self.add_module(layer.name, _build_module(layer, shapes))

    def forward(self, image: Tensor) -> Tensor:
        padded = self.pad_to_stride(image)
        logits = layers.resize(self.coarse_logits(padded), padded.shape[2:])
        logits = logits[..., : image.shape[2], : image.shape[3]]
        return logits.flatten(2).view_as(logits)  # Copies only if the crop left gaps.

    def pad_to_stride(self, image: Tensor) -> Tensor:
        """Repeat the last row and column until the sides are multiples of the network's stride."""
        bottom, right = get_padding(image.shape[2:], self._stride)
        return functional.pad(image, (0, right, 0, bottom), "replicate")

    def coarse_logits(self, image: Tensor) -> Tensor:
        """Return the logits at the classifier's resolution, before upsampling."""
        return self.compute_heads(image)[-1]

    def compute_heads(self, image: Tensor) -> list[Tensor]:
        """Return the output of each layer that no other reads. The last is the coarse logits."""
        live = {spec.IMAGE: (image * 255 - spec.PIXEL_CENTER) / spec.PIXEL_SCALE}
        last_reader = {
            name: layer for layer in self.architecture for name in spec.get_sources(layer)
        }
        for layer in self.architecture:
            sources = [live[name] for name in spec.get_sources(layer)]
            live = {name: live[name] for name in live if last_reader.get(name) is not layer}
            live[layer.name] = getattr(self, layer.name)(*sources)
        return list(live.values())

    def get_weights(self) -> dict[str, Float32Array]:
        """Return a copy of the arrays that a model file stores."""
        state = self.state_dict()
        return {
            name: np.array(state[name].float().cpu().numpy(), order="C")
            for name in get_weight_shapes(self.architecture)
        }

    def set_weights(self, weights: Mapping[str, Float32Array]) -> None:
        """Copy `weights` into the state dict. Entries that it omits are unchanged."""
        state = {name: torch.tensor(array) for name, array in weights.items()}
        self.load_state_dict(self.state_dict() | state)


def load(model: ModelSource = "camvid", classes: int | None = None) -> EADNet:
    """Return a trained network, in evaluation mode.

    Args:
        model: A bundled name, a model file, a run directory or a `Model`.
        classes: The class count of a new, untrained classifier, for fine-tuning. It is required
            for a pretrained start such as "base", which has no classifier.
    """
    model = read_model(model)
    architecture, weights = model.architecture, model.weights
    class_count = len(model.classes) if classes is None else classes
    if class_count < 1:
        raise OptionError("The model needs a classifier: pass a positive class count as `classes`.")
    if classes is not None:
        architecture = spec.replace_class_count(architecture, classes)
        prefix = f"{architecture[-1].name}."
        weights = {name: array for name, array in weights.items() if not name.startswith(prefix)}
    with torch.random.fork_rng(devices=[]):  # Initialization must not advance the caller's RNG.
        network = EADNet(class_count, architecture)
    network.set_weights(weights)
    network.source_model = model
    return network.eval()


def save(
    network: EADNet,
    path: str | os.PathLike[str],
    classes: Sequence[str] | None = None,
    size: Size | None = None,
    bands: Bands | None = None,
) -> None:
    """Write `network` as a model file, which `eadnet.load` and every command accept.

    The file has no int8 calibration; `eadnet quantize` adds one. A network from `load` keeps its
    model's license.

    Args:
        network: A network on any device, in any float dtype. It is not modified.
        path: The file to write. An existing file is replaced.
        classes: The name of each output channel. Optional for a network from `load`.
        size: The short side of the images that the network was trained on, in pixels, or "native"
            for no resizing. The default is that of the loaded model, or else "native".
        bands: The samples that the inputs 0 and 1 stand for, in each band. The default is that of
            the loaded model, or else 8 bits.
    """
    if not hasattr(network, "architecture"):
        raise OptionError(
            f"network must be an EADNet, got {type(network).__name__}. "
            "For DistributedDataParallel, pass its `module`."
        )
    source = network.source_model
    if classes is None and source and source.architecture == network.architecture:
        classes = source.classes
    if classes is None or isinstance(classes, str):
        raise OptionError(f"classes must be a list of class names, got {classes!r}.")
    model = Model(
        network=_find_network_name(network.architecture),
        architecture=network.architecture,
        weights=network.get_weights(),
        classes=tuple(classes),
        colours=make_distinct_colors(len(classes)),
        size="native",
        bands=Bands(ranges=((0, 255),) * spec.get_image_channels(network.architecture)),
    )
    if source:
        model = _inherit_metadata(model, source)
    if size is not None:
        model = replace(model, size=check_size(size), training_scale=None)
    if bands is not None:
        model = replace(model, bands=bands)
    write_model(model, path)


def _inherit_metadata(model: Model, source: Model) -> Model:
    """Copy what still holds after fine-tuning, which excludes the scores and the calibration."""
    provenance = source.provenance
    return replace(
        model,
        colours=source.colours if model.classes == source.classes else model.colours,
        size=source.size,
        bands=source.bands,
        training_scale=source.training_scale,
        provenance=Provenance(
            license=provenance.license, trained_digests=provenance.trained_digests
        ),
    )


def _find_network_name(architecture: spec.Architecture) -> str:
    """Return the key of NETWORKS that builds `architecture`, or "custom"."""
    class_count = spec.infer_shapes(architecture)[architecture[-1].name].channels
    image_channels = spec.get_image_channels(architecture)
    for name in spec.NETWORKS:
        if spec.build_architecture(name, class_count, image_channels) == architecture:
            return name
    return "custom"


def _build_module(layer: spec.Layer, shapes: dict[str, spec.Shape]) -> nn.Module:
    channels = shapes[layer.name].channels
    input_channels = sum(shapes[source].channels for source in spec.get_sources(layer))
    match layer:
        case spec.ConcatConv():
            return layers.ConcatConv(input_channels, channels)
        case spec.Block():
            return layers.MMRFC(channels, layer.dilation)
        case spec.Depthwise():
            return layers.Depthwise(channels, layer.stride)
        case spec.Pointwise():
            return layers.Pointwise(input_channels, channels, layer.activated)
        case spec.Merge():
            return layers.Merge(channels, layer.activated)
