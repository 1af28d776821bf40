"""Feature distillation: an auxiliary head learns to predict a teacher's features.

The features carry more information than the labels, such as which part of a car a pixel shows,
which reduces overfitting on small data sets. The finished model has no auxiliary head.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from safetensors import SafetensorError, safe_open

from eadnet.datasets.dataset import Sample
from eadnet.errors import DataError
from eadnet.model.architecture import Pointwise, infer_shapes
from eadnet.model.file import Float32Array, Model
from eadnet.nn import EADNet

HEAD_NAME = "distillation_head"
FEATURE_CHANNELS = 64
FEATURE_STRIDE = 8


FeatureReader = Callable[[Sample], Float32Array]
"""Returns (rows, columns, FEATURE_CHANNELS) on a grid that spans the sample's whole image."""


@dataclass(frozen=True)
class TeacherOutputs:
    """What a teacher contributes to a run."""

    teacher_name: str
    read_features: FeatureReader | None
    """None if the run has no feature distillation."""
    samples: tuple[Sample, ...] = ()
    """The unlabeled frames, with the teacher's labels."""
    source_digests: frozenset[int] = frozenset()
    """The digests of the image files that `samples` were copied from."""
    miou: float = 1
    """The teacher's score on the labeled images, in [0, 1], as `calibrate_head` defines it."""


def open_feature_file(path: str, samples: Iterable[Sample]) -> TeacherOutputs:
    """Open the features of `samples` in a file that a run of format 1 was given as --hints."""
    try:
        file = cast(Any, safe_open(path, "numpy"))
    except (OSError, SafetensorError) as error:
        raise DataError(f"{path}: cannot be read as teacher features: {error}") from error
    keys = {sample.image_file: _compute_key(sample) for sample in samples}
    stored_keys = set(file.keys())
    for image_file, key in keys.items():
        if key not in stored_keys or file.get_slice(key).get_shape()[2:] != [FEATURE_CHANNELS]:
            raise DataError(f"{path}: has no teacher features for {image_file}.")
    return TeacherOutputs(
        (file.metadata() or {}).get("teacher", "unknown"),
        lambda sample: np.array(file.get_tensor(keys[sample.image_file]), np.float32),
    )


def add_distillation_head(model: Model) -> EADNet:
    """Return the network of `model` with a zero-initialized 1x1 conv as a second head.

    The head reads the last of the widest layers at FEATURE_STRIDE.
    """
    *hidden_layers, classifier = model.architecture
    shapes = infer_shapes(model.architecture)
    candidates = [
        layer.name for layer in hidden_layers if 2 ** shapes[layer.name].level == FEATURE_STRIDE
    ]
    source = max(reversed(candidates), key=lambda name: shapes[name].channels)
    head = Pointwise(HEAD_NAME, (source,), FEATURE_CHANNELS)
    network = EADNet(len(model.classes), (*hidden_layers, head, classifier))
    network.set_weights(model.weights)
    for parameter in network.get_submodule(HEAD_NAME).parameters():
        parameter.detach().zero_()
    return network


def _compute_key(sample: Sample) -> str:
    """Hash the file's contents, so that a moved image keeps its features and an edited one not."""
    return hashlib.sha256(sample.image_path.read_bytes()).hexdigest()
