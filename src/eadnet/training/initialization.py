"""The model before a run's first step, and its provenance."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from eadnet.datasets.dataset import Dataset, Sample, normalize_class_name
from eadnet.model import architecture as spec
from eadnet.model.bands import Bands
from eadnet.model.file import (
    BASE,
    Float32Array,
    Model,
    Provenance,
    encode_provenance,
    read_model,
)
from eadnet.model.geometry import TrainingScale
from eadnet.nn import MMRFC, EADNet
from eadnet.training.config import NO_INIT, Recipe, Request
from eadnet.training.defaults import DEFAULT_NETWORK, get_image_side

UNKNOWN_LICENSE = "not stated"

Weights = dict[str, Float32Array]


def read_init_model(request: Request) -> Model | None:
    """Return the model that `request` starts from, or None for random weights."""
    if request.init is None:
        return read_model(BASE) if request.recipe.network in (None, DEFAULT_NETWORK) else None
    return None if request.init == NO_INIT else read_model(request.init)


def build_initial_model(
    request: Request, recipe: Recipe, dataset: Dataset, init: Model | None
) -> Model:
    """Return seeded random weights, or those of `init` adapted to the classes and the bands."""
    assert recipe.network and recipe.size and recipe.crop
    class_count = len(dataset.classes)
    bands = _choose_bands(dataset.statistics(request.splits).bands, init)
    if init:
        architecture = _adapt_architecture(init.architecture, class_count, bands)
    else:
        architecture = spec.build_architecture(recipe.network, class_count, bands.image_channels)
    weights = _draw_weights(architecture, class_count, recipe, request.seed)
    if init:
        weights = _transfer_weights(init, weights, dataset.classes)
    if not count_known_classes(init, dataset):
        _zero_distant_taps(weights, architecture, recipe.crop // 2)
    return Model(
        network=recipe.network,
        architecture=architecture,
        weights=weights,
        classes=dataset.classes,
        colours=dataset.colours,
        size=recipe.size,
        bands=bands,
        training_scale=TrainingScale(get_image_side(dataset, request.splits), bool(recipe.tiled)),
    )


def count_known_classes(init: Model | None, dataset: Dataset) -> int:
    """Return how many classes of `dataset` `init` can already predict."""
    known_names = set(map(normalize_class_name, init.classes if init else ()))
    return sum(normalize_class_name(name) in known_names for name in dataset.classes)


def build_provenance(dataset: Dataset, samples: Iterable[Sample], init: Model | None) -> Provenance:
    """Return the data, license and image digests of training `init` on `samples`."""
    data = dataset.credit or dataset.root.resolve().name
    license = dataset.license or UNKNOWN_LICENSE
    digests = frozenset(sample.digest for sample in samples if sample.digest)
    if init is None:
        return Provenance(data, license, trained_digests=digests)
    inherited = init.provenance
    if (inherited.data, inherited.license) != (data, license):
        data += f"; fine-tuned from a model trained on: {inherited.data or 'unknown data'}"
        license += f"; of the starting model: {inherited.license or UNKNOWN_LICENSE}"
    record = {"init": encode_provenance(inherited)}
    return Provenance(data, license, record, trained_digests=digests | inherited.trained_digests)


def _choose_bands(data_bands: Bands, init: Model | None) -> Bands:
    """Keep the ranges of a model that was trained on the same kind of samples."""
    if init and (init.bands.dtype, init.bands.count) == (data_bands.dtype, data_bands.count):
        pairs = zip(init.bands.ranges, data_bands.ranges, strict=True)
        if all(_is_similar_range(*pair) for pair in pairs):
            return init.bands
    return data_bands


def _is_similar_range(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Return whether both limits of `second` are within 10% of `first`'s width of its limits."""
    tolerance = 0.1 * (first[1] - first[0])
    return all(abs(a - b) <= tolerance for a, b in zip(first, second, strict=True))


def _adapt_architecture(
    architecture: spec.Architecture, class_count: int, bands: Bands
) -> spec.Architecture:
    first_layer, *other_layers = spec.replace_class_count(architecture, class_count)
    if isinstance(first_layer, spec.ConcatConv):
        first_layer = replace(first_layer, image_channels=bands.image_channels)
    return first_layer, *other_layers


def _draw_weights(
    architecture: spec.Architecture, class_count: int, recipe: Recipe, seed: int
) -> Weights:
    torch.manual_seed(seed)
    network = EADNet(class_count, architecture)
    for module in network.modules():
        if isinstance(module, MMRFC):
            torch.nn.init.constant_(module.norm.weight, recipe.residual_scale_init)
    return network.get_weights()


def _zero_distant_taps(weights: Weights, architecture: spec.Architecture, distance: int) -> None:
    """Zero the outer taps of each dilated conv that reads `distance` or more pixels away.

    On a crop of twice `distance`, such a tap mostly reads padding, so training hardly changes its
    initial value. On a larger image it reads features, and that value would corrupt the labels.
    """
    shapes = spec.infer_shapes(architecture)
    for block in (layer for layer in architecture if isinstance(layer, spec.Block)):
        for index, dilation_hw in enumerate(spec.get_branch_dilations(block.dilation)[1:], 1):
            for conv, dilation in zip(("vertical", "horizontal"), dilation_hw, strict=True):
                if dilation << shapes[block.name].level >= distance:
                    kernels = weights[f"{block.name}.branches.{index}.{conv}.weight"]
                    kernels.reshape(-1, 3, copy=False)[:, ::2] = 0


def _transfer_weights(init: Model, weights: Weights, classes: tuple[str, ...]) -> Weights:
    """Overwrite the random `weights` with all that `init` has, and return them.

    Classifier rows are matched by class name. If the band count differs, the first conv differs by
    one input and one output channel, and the common part is copied.
    """
    init_rows = {normalize_class_name(name): row for row, name in enumerate(init.classes)}
    classifier_prefix = f"{init.architecture[-1].name}."
    for name, source in init.weights.items():
        if name.startswith(classifier_prefix):
            for row, class_name in enumerate(map(normalize_class_name, classes)):
                if class_name in init_rows:
                    weights[name][row] = source[init_rows[class_name]]
        else:
            common_part = tuple(map(slice, map(min, source.shape, weights[name].shape)))
            weights[name][common_part] = source[common_part]
    return weights
