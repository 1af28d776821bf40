"""`ExportedModel`, and the metadata that describes a model inside an ONNX file."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from eadnet.model import file
from eadnet.model.bands import Bands
from eadnet.model.colors import Color
from eadnet.model.file import Model, Provenance
from eadnet.model.geometry import SIZE_MULTIPLE, Size, TrainingScale, check_size
from eadnet.model.validation import check_classes

_NON_COMMERCIAL = re.compile(r"\bnc\b|non[- ]?commercial")
_NEGATION = re.compile(r".*\b(no|none|not)\b.*non[- ]?commercial")
"""Matches a clause such as "no source has non-commercial terms"."""


@dataclass(frozen=True)
class ExportedModel:
    """An exported model's description. Its attributes mean the same as those of `Model`.

    It has no architecture or weights, since the file holds them as a graph.
    """

    network: str
    classes: tuple[str, ...]
    colours: tuple[Color, ...]
    size: Size
    provenance: Provenance
    bands: Bands
    training_scale: TrainingScale | None
    stride: int

    def __post_init__(self) -> None:
        check_size(self.size)
        check_classes(self.classes, self.colours)

    @property
    def tile_side(self) -> int | None:
        return self.training_scale.tile_side if self.training_scale else None


def describe_model(model: Model) -> dict[str, Any]:
    """Return the JSON values that describe `model` in an export."""
    provenance = model.provenance
    return {
        "classes": model.classes,
        "colours": model.colours,
        "size": model.size,
        "data": provenance.data,
        "licence": provenance.license,
        "notice": get_license_notice(provenance),
        "network": model.network,
        "stride": model.stride,
        "bands": file.encode_bands(model.bands),
        "training_scale": file.encode_training_scale(model.training_scale),
        "trained_splits": provenance.recipe.get("splits", []),
        "trained_digests": [f"{digest:016x}" for digest in sorted(provenance.trained_digests)],
    }


def encode_metadata(model: Model) -> dict[str, str]:
    """Return `describe_model` as ONNX metadata, in which each value is JSON text."""
    return {key: json.dumps(value) for key, value in describe_model(model).items()}


def decode_metadata(metadata: Mapping[str, str]) -> ExportedModel:
    """Invert `encode_metadata`. Files from 0.4.0 have only the first five keys."""

    def read(key: str, default: object) -> Any:
        return json.loads(metadata[key]) if key in metadata else default

    provenance = Provenance(
        data=read("data", ""),
        license=read("licence", ""),
        recipe={"splits": read("trained_splits", [])},
        trained_digests=frozenset(int(digest, 16) for digest in read("trained_digests", [])),
    )
    return ExportedModel(
        network=read("network", "unknown"),
        classes=tuple(json.loads(metadata["classes"])),
        colours=tuple(map(tuple, json.loads(metadata["colours"]))),
        size=json.loads(metadata["size"]),
        provenance=provenance,
        bands=file.decode_bands(read("bands", None)),
        training_scale=file.decode_training_scale(read("training_scale", None)),
        stride=read("stride", SIZE_MULTIPLE),
    )


def get_license_notice(provenance: Provenance) -> str | None:
    """Return the notice that an export must carry, or None unless its terms are non-commercial."""
    clauses = re.split(r"[.;]\s", provenance.license.lower())
    if not any(_NON_COMMERCIAL.search(c) and not _NEGATION.match(c) for c in clauses):
        return None
    return (
        f"These weights are for non-commercial use only. Licence: {provenance.license}. "
        f"Training data: {provenance.data or 'not stated'}."
    )
