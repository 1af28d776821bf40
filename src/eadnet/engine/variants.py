"""Selects the variants of the inference kernels that serve a precision."""

from collections.abc import Sequence

from eadnet.errors import OptionError
from eadnet.model.file import Model
from eadnet.native.manifest import ENGINE, Variant

__all__ = ["VARIANTS", "Variant", "filter_variants", "get_machine_variants"]

VARIANTS = ENGINE.variants
"""Fastest first."""

get_machine_variants = ENGINE.get_variants


def filter_variants(variants: Sequence[Variant], model: Model, precision: str) -> list[Variant]:
    """Return the `variants` that serve `precision`, fastest first.

    float32 variants are the fallback for bfloat16. "auto" is int8 if the model's calibration is
    trusted, and otherwise bfloat16 where the CPU has instructions for it.
    """
    if precision == "int8" and model.calibration is None:
        raise OptionError("This model is not calibrated for int8. Run `eadnet quantize` on it.")
    is_int8_trusted = model.calibration is not None and model.calibration.trusted
    if precision == "int8" or (precision == "auto" and is_int8_trusted):
        return [variant for variant in variants if variant.quantized]
    float32_variants = [variant for variant in variants if variant.precision == "float32"]
    if precision == "float32":
        return float32_variants
    bfloat16_variants = [
        variant
        for variant in variants
        if variant.precision == "bfloat16" and not (variant.emulated and precision == "auto")
    ]
    return bfloat16_variants + float32_variants
