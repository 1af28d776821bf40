"""A model's properties as JSON values, for `eadnet info`."""

from typing import Any

from eadnet.model.file import (
    Model,
    ModelSource,
    encode_bands,
    encode_provenance,
    encode_training_scale,
    read_model,
)
from eadnet.model.geometry import Size, get_working_size
from eadnet.model.weights import count_macs, count_parameters

REFERENCE_HW = 1024, 2048


def summarise(model: ModelSource, size: Size | None = None) -> dict[str, Any]:
    """Return a model's network, cost, classes, bands, int8 calibration and provenance.

    Args:
        model: A bundled name, a model file, a run directory or a `Model`.
        size: The working size for `gmac`. The default is the model's own.

    Returns:
        JSON values. `gmac` is for a 2048x1024 image at the working size, and `gmac_native` for
        the same image without resizing.
    """
    model = read_model(model)
    size = size or model.size
    working_hw = get_working_size(REFERENCE_HW, size, model.tile_side)
    return {
        "network": model.network,
        "parameters": count_parameters(model.architecture),
        "size": size,
        "gmac": round(count_macs(model.architecture, working_hw) / 1e9, 2),
        "gmac_native": round(count_macs(model.architecture, REFERENCE_HW) / 1e9, 2),
        "classes": list(model.classes),
        "colours": [list(color) for color in model.colours],
        "bands": encode_bands(model.bands),
        "training_scale": encode_training_scale(model.training_scale),
        "int8": _summarize_int8(model),
        **encode_provenance(model.provenance),
    }


def _summarize_int8(model: Model) -> dict[str, Any] | None:
    if model.calibration is None:
        return None
    return {
        "miou_change": model.calibration.miou_change,
        "auto": model.calibration.trusted,
        "check": model.provenance.recipe.get("int8_check"),
    }
