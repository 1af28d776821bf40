"""`Model`, and its safetensors file format, which docs/architecture.md specifies."""

import json
import os
import shlex
import warnings
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from eadnet.errors import ModelError
from eadnet.files import RUN_LATEST_MODEL_NAME, RUN_MODEL_NAME, RUN_REQUEST_NAME, atomic_write
from eadnet.model.architecture import (
    Architecture,
    Block,
    ConcatConv,
    Depthwise,
    Layer,
    Merge,
    Pointwise,
    get_image_channels,
    replace_class_count,
)
from eadnet.model.bands import RGB_BANDS, Bands
from eadnet.model.colors import Color
from eadnet.model.geometry import Size, TrainingScale, check_size, get_stride
from eadnet.model.validation import check_architecture, check_classes
from eadnet.model.weights import get_weight_shapes

FORMAT_VERSION = 2
MAX_INT8_LOSS = 0.5
"""The largest mIoU loss, in points, at which precision "auto" selects int8."""
BUNDLED_DIRECTORY = Path(__file__).with_name("bundled")
BUNDLED = {"camvid": "camvid.safetensors", "camvid-paper": "camvid-paper.safetensors"}
"""The file names of the bundled models that have classes."""
BASE = "base"
"""The bundled pretrained start for training. It has no classes."""
_BUNDLED_FILES = {**BUNDLED, BASE: "base.safetensors"}

RENAMED_RECIPE_KEYS = {
    "flaws": "blur_prob",
    "compressed": "jpeg_prob",
    "pasting": "copy_paste_prob",
    "rare_crops": "rare_class_crop_prob",
    "adam_share": "adam_lr_ratio",
    "unweighting": "logit_adjustment",
    "hint_weight": "distillation_weight",
    "settle_steps": "bn_update_steps",
    "stretch": "aspect_jitter",
    "balanced": "balanced_loss",
    "residual_gain": "residual_scale_init",
}
"""The recipe keys in files that 0.4.0 and earlier wrote, and the current name of each."""

_RANGE_PREFIX = "range:"
_DIGESTS_KEY = "trained_digests"

Float32Array = NDArray[np.float32]


@dataclass(frozen=True)
class Provenance:
    """How a model was trained. `recipe` and `scores` contain JSON values only."""

    data: str = ""
    license: str = ""
    recipe: Mapping[str, Any] = field(default_factory=dict)
    scores: Mapping[str, Any] = field(default_factory=dict)
    trained_digests: frozenset[int] = field(default=frozenset(), repr=False)
    """The unsigned 64-bit `Sample.digest` of each image that the weights were trained on."""


@dataclass(frozen=True)
class Calibration:
    """The activation statistics for int8 inference."""

    ranges: Mapping[str, Float32Array]
    """For each activation name, its minimum and maximum per channel, (2, channels)."""
    miou_change: float | None
    """The int8 mIoU minus the float32 mIoU, in points, or None if it was not evaluated."""

    @property
    def trusted(self) -> bool:
        """Whether precision "auto" selects int8."""
        return self.miou_change is not None and self.miou_change >= -MAX_INT8_LOSS


@dataclass(frozen=True, eq=False)
class Model:
    """A trained network, with its classes and working size. The constructor validates it.

    A pretrained start has no classes and a classifier with no outputs, so it cannot segment.
    """

    network: str
    architecture: Architecture
    weights: Mapping[str, Float32Array] = field(repr=False)
    classes: tuple[str, ...]
    colours: tuple[Color, ...]
    size: Size
    provenance: Provenance = Provenance()
    calibration: Calibration | None = field(default=None, repr=False)
    bands: Bands = RGB_BANDS
    training_scale: TrainingScale | None = None

    def __post_init__(self) -> None:
        check_size(self.size)
        check_architecture(self.architecture, len(self.classes))
        check_classes(self.classes, self.colours)
        self._check_bands()
        self._check_weights()

    @property
    def tile_side(self) -> int | None:
        """The short side of the training tiles, or None if the model was not trained on tiles."""
        return self.training_scale.tile_side if self.training_scale else None

    @property
    def stride(self) -> int:
        """The number that the sides of the network's input must be multiples of."""
        return get_stride(self.architecture)

    def _check_bands(self) -> None:
        image_channels = get_image_channels(self.architecture)
        if image_channels != self.bands.image_channels:
            raise ModelError(
                f"The network reads {image_channels} channels, but the model has "
                f"{self.bands.count} bands."
            )

    def _check_weights(self) -> None:
        expected_shapes = get_weight_shapes(self.architecture)
        if missing_names := expected_shapes.keys() - self.weights.keys():
            raise ModelError(f"The weight {min(missing_names)!r} is missing.")
        for name, values in self.weights.items():
            if name not in expected_shapes:
                raise ModelError(f"The weight {name!r} is not part of the network.")
            if values.shape != expected_shapes[name]:
                raise ModelError(
                    f"The weight {name!r} must have shape {expected_shapes[name]}, "
                    f"got {values.shape}."
                )
            if not np.isfinite(values).all():
                raise ModelError(f"The weight {name!r} contains NaN or infinity.")
            if name.endswith(".running_var") and values.min() < 0:
                raise ModelError(f"The variance {name!r} is negative: {values.min()}.")


ModelSource = str | os.PathLike[str] | Model
"""A bundled model's name, a model file, a run directory, or a model in memory."""


def remove_classes(model: Model) -> Model:
    """Return `model` as a pretrained start: with no classes, classifier rows or calibration."""
    classifier_prefix = f"{model.architecture[-1].name}."
    weights = {
        name: values[:0] if name.startswith(classifier_prefix) else values
        for name, values in model.weights.items()
    }
    architecture = replace_class_count(model.architecture, 0)
    return replace(
        model, architecture=architecture, weights=weights, classes=(), colours=(), calibration=None
    )


def is_bundled(source: object) -> bool:
    """Return whether `source` is the name of a bundled model, including BASE."""
    return isinstance(source, str) and source in _BUNDLED_FILES


def is_onnx_file(source: ModelSource) -> bool:
    """Return whether `source` names an exported ONNX file."""
    if isinstance(source, Model):
        return False
    return Path(source).suffix.lower() == ".onnx" and not Path(source).is_dir()


def read_model(source: ModelSource) -> Model:
    """Read and validate a model. Raise ModelError if it is missing, damaged or too new."""
    if isinstance(source, Model):
        return source
    path = locate_model(source)
    if is_onnx_file(source):
        raise ModelError(
            f"{path}: an ONNX file can only be run, by predict, eval and bench. Give the model "
            "that it was exported from."
        )
    if path.suffix == ".eadnet":
        raise ModelError(
            f"{path}: only the C library reads this file. Give the model that it was exported from."
        )
    try:
        path.open("rb").close()  # safetensors reports every OSError as a missing file.
        with safetensors.safe_open(path, "numpy") as file:
            header = (file.metadata() or {}).get("eadnet")
            if header is None:
                raise ModelError("it has no eadnet metadata")
            metadata = json.loads(header)
            if metadata["format"] <= FORMAT_VERSION:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                return _decode_model(metadata, arrays)
    except OSError as error:
        raise ModelError(f"{path}: cannot be read: {error.strerror or error}") from error
    except RecursionError as error:
        raise ModelError(f"{path}: damaged: its metadata is nested too deeply.") from error
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError) as error:
        raise ModelError(f"{path}: damaged, or not an eadnet model: {error}") from error
    raise ModelError(
        f"{path}: has format version {metadata['format']}, but this eadnet reads up to "
        f"{FORMAT_VERSION}. Upgrade eadnet."
    )


def write_model(model: Model, path: str | os.PathLike[str], *, overwrite: bool = True) -> None:
    """Write `model` to `path` atomically. Without `overwrite`, an existing file is an error."""
    if duplicates := [name for name, count in Counter(model.classes).items() if count > 1]:
        raise ModelError(f"Class names must be unique, but {duplicates[0]!r} is repeated.")
    arrays: dict[str, NDArray[Any]] = dict(model.weights)
    metadata = {
        "format": FORMAT_VERSION,
        "network": model.network,
        "structure": [_encode_layer(layer) for layer in model.architecture],
        "classes": model.classes,
        "colours": model.colours,
        "size": model.size,
        "bands": encode_bands(model.bands),
        "training_scale": encode_training_scale(model.training_scale),
        "provenance": encode_provenance(model.provenance),
    }
    if model.calibration:
        metadata["int8"] = {"miou_change": model.calibration.miou_change}
        for name, activation_range in model.calibration.ranges.items():
            arrays[_RANGE_PREFIX + name] = activation_range
    arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
    arrays[_DIGESTS_KEY] = np.array(sorted(model.provenance.trained_digests), np.uint64)
    try:
        metadata["checksum"] = _compute_checksum(metadata, arrays)
    except (RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"The model's provenance cannot be stored as JSON: {error}") from error
    content = safetensors.numpy.save(arrays, {"eadnet": json.dumps(metadata)})
    with atomic_write(Path(path), durable=True, overwrite=overwrite) as temporary_path:
        temporary_path.write_bytes(content)


def locate_model(source: str | os.PathLike[str]) -> Path:
    """Return the model file for a bundled name, a path or a run directory."""
    if is_bundled(source):
        return BUNDLED_DIRECTORY / _BUNDLED_FILES[str(source)]
    path = Path(source)
    if path.is_dir():
        path /= RUN_MODEL_NAME
        if not path.exists() and path.with_name(RUN_REQUEST_NAME).exists():
            command = shlex.join(["eadnet", "train", "--resume", str(source)])
            advice = f"Continue it with: {command}"
            path = path.with_name(RUN_LATEST_MODEL_NAME)
            if not path.exists():
                raise ModelError(f"{source}: the run is unfinished. {advice}")
            problem = "the run is unfinished, so this uses its latest weights, without int8"
            warnings.warn(f"{source}: {problem}. {advice}", stacklevel=1)
    if not path.is_file():
        raise ModelError(f"{path}: no such model file. Bundled models: {', '.join(BUNDLED)}.")
    return path


def encode_bands(bands: Bands) -> dict[str, Any]:
    """Return `bands` as the JSON object that model files store."""
    return {"dtype": bands.dtype, "ranges": [list(limits) for limits in bands.ranges]}


def decode_bands(fields: Mapping[str, Any] | None) -> Bands:
    """Invert `encode_bands`. Format 1 has no such object, and always reads 8-bit RGB."""
    return Bands(fields["dtype"], fields["ranges"]) if fields else RGB_BANDS


def encode_training_scale(scale: TrainingScale | None) -> dict[str, Any] | None:
    """Return `scale` as the JSON value that model files store."""
    return {"short_side": scale.short_side, "tiled": scale.is_tiled} if scale else None


def decode_training_scale(fields: Mapping[str, Any] | None) -> TrainingScale | None:
    """Invert `encode_training_scale`."""
    return TrainingScale(fields["short_side"], fields["tiled"]) if fields else None


def encode_provenance(provenance: Provenance) -> dict[str, Any]:
    """Return `provenance` as the JSON object that model files store. The digests are an array."""
    return {
        "data": provenance.data,
        "licence": provenance.license,
        "recipe": dict(provenance.recipe),
        "scores": dict(provenance.scores),
    }


def _decode_provenance(fields: dict[str, Any], trained_digests: frozenset[int]) -> Provenance:
    recipe = _rename_recipe_keys(fields["recipe"])
    return Provenance(fields["data"], fields["licence"], recipe, fields["scores"], trained_digests)


def _rename_recipe_keys(recipe: dict[str, Any]) -> dict[str, Any]:
    """Apply RENAMED_RECIPE_KEYS to `recipe` and to the recipes of the models it started from."""
    renamed = {RENAMED_RECIPE_KEYS.get(key, key): value for key, value in dict(recipe).items()}
    match renamed:
        case {"init": {"recipe": dict(initial_recipe)} as initial}:
            renamed["init"] = {**initial, "recipe": _rename_recipe_keys(initial_recipe)}
    return renamed


def _decode_model(metadata: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Model:
    if metadata.pop("checksum") != _compute_checksum(metadata, arrays):
        raise ModelError("its checksum does not match its contents")
    ranges = {
        name.removeprefix(_RANGE_PREFIX): arrays.pop(name)
        for name in list(arrays)
        if name.startswith(_RANGE_PREFIX)
    }
    trained_digests = frozenset(arrays.pop(_DIGESTS_KEY, np.empty(0)).tolist())
    int8 = metadata.get("int8")
    return Model(
        network=metadata["network"],
        architecture=tuple(map(_decode_layer, metadata["structure"])),
        weights=arrays,
        classes=tuple(metadata["classes"]),
        colours=tuple(tuple(color) for color in metadata["colours"]),
        size=metadata["size"],
        provenance=_decode_provenance(metadata["provenance"], trained_digests),
        calibration=None if int8 is None else Calibration(ranges, int8["miou_change"]),
        bands=decode_bands(metadata.get("bands")),
        training_scale=decode_training_scale(metadata.get("training_scale")),
    )


def _encode_layer(layer: Layer) -> dict[str, Any]:
    match layer:
        case ConcatConv(name, source, channels, image_channels):
            widths = {"channels": channels, "image_channels": image_channels}
            return {"type": "ConcatConv", "name": name, "source": source, **widths}
        case Block(name, source, dilation):
            return {"type": "Block", "name": name, "source": source, "dilation": dilation}
        case Depthwise(name, source, stride):
            return {"type": "Depthwise", "name": name, "source": source, "stride": stride}
        case Pointwise(name, sources, channels, activated):
            fields = {"sources": sources, "channels": channels, "activated": activated}
            return {"type": "Pointwise", "name": name, **fields}
        case Merge(name, source, coarse, activated):
            fields = {"source": source, "coarse": coarse, "activated": activated}
            return {"type": "Merge", "name": name, **fields}


def _decode_layer(fields: dict[str, Any]) -> Layer:
    name = fields["name"]
    match fields["type"]:
        case "ConcatConv":
            image_channels = fields.get("image_channels", 3)  # Format 1 has no such field.
            return ConcatConv(name, fields["source"], fields["channels"], image_channels)
        case "Block":
            return Block(name, fields["source"], fields["dilation"])
        case "Depthwise":
            return Depthwise(name, fields["source"], fields["stride"])
        case "Pointwise":
            sources = tuple(fields["sources"])
            return Pointwise(name, sources, fields["channels"], fields["activated"])
        case "Merge":
            return Merge(name, fields["source"], fields["coarse"], fields["activated"])
        case unknown_type:
            raise ModelError(f"Layer {name!r}: unknown type {unknown_type!r}.")


def _compute_checksum(metadata: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> int:
    """Return a CRC-32 of the metadata and the arrays. safetensors has no integrity check."""
    checksum = zlib.crc32(json.dumps(metadata).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(arrays[name].data, checksum)
    return checksum
