"""The source files that a C export generates."""

from collections.abc import Sequence
from itertools import batched

import numpy as np

from eadnet import __version__
from eadnet.engine.variants import Variant
from eadnet.export.c_model import compute_abi_checksum
from eadnet.media.formats import MAX_PIXELS, MAX_SIDE
from eadnet.model.exported import get_license_notice
from eadnet.model.file import Model
from eadnet.model.geometry import MAX_ASPECT, ROI_MARGIN, SIZE_MULTIPLE
from eadnet.native.manifest import ENGINE
from eadnet.native.toolchain import format_kernel_table

_WORDS_PER_LINE = 8
_UNESCAPED_PUNCTUATION = frozenset(b" ,.-_:()")

PKG_CONFIG = f"""\
Name: eadnet
Description: Semantic segmentation on CPUs
Version: {__version__}
Cflags: -I${{pcfiledir}}
Libs: -L${{pcfiledir}} -leadnet
Libs.private: -pthread
"""


def format_weights(model: Model, model_file: bytes) -> str:
    """Return weights.c, which compiles `model_file` into a program and defines eadnet_create."""
    names = ", ".join(map(_format_string, model.classes))
    colors = ", ".join(f"{{{red:d}, {green:d}, {blue:d}}}" for red, green, blue in model.colours)
    words = np.frombuffer(model_file + bytes(-len(model_file) % 8), "<u8").tolist()
    rows = batched((f"{word:#x}," for word in words), _WORDS_PER_LINE)
    lines = [
        '#include "eadnet.h"',
        f"const char eadnet_model_notice[] = {_format_string(get_notice(model) or '')};",
        f"const char eadnet_model_data[] = {_format_string(model.provenance.data)};",
        f"const char eadnet_model_licence[] = {_format_string(model.provenance.license)};",
        f"const int eadnet_class_count = {len(model.classes)};",
        f"const char *const eadnet_class_names[] = {{{names}}};",
        f"const uint8_t eadnet_class_colours[][3] = {{{colors}}};",
        "static const uint64_t model_file[] = {",
        *map("".join, rows),
        "};",
        "enum eadnet_status eadnet_create(eadnet_segmenter **segmenter, int threads) {",
        f"    return eadnet_open_memory(segmenter, model_file, {len(model_file)}, threads);",
        "}",
    ]
    return "\n".join(lines) + "\n"


def get_notice(model: Model) -> str | None:
    """Return the text that must accompany the weights, or None if they state no terms."""
    terms = model.provenance.license
    return get_license_notice(model.provenance) or (f"Licence: {terms}" if terms else None)


def format_settings() -> str:
    """Return settings.h, which gives the library the constants that Python defines."""
    constants = {
        "ABI_CHECKSUM": compute_abi_checksum(),
        "MAX_ASPECT": MAX_ASPECT,
        "SIZE_MULTIPLE": SIZE_MULTIPLE,
        "ROI_MARGIN": ROI_MARGIN,
        "MAX_SIDE": MAX_SIDE,
        "MAX_PIXELS": MAX_PIXELS,
    }
    return "".join(f"#define {name} {value}LL\n" for name, value in constants.items())


def format_variant_table(variants: Sequence[Variant]) -> str:
    """Return C that defines `eadnet_kernel_variants`."""

    tables = "".join(format_kernel_table(ENGINE, variant) for variant in variants)
    rows = "".join(
        f'{{"{each.name}", "{each.isa.name}", eadnet_{each.name}}}, ' for each in variants
    )
    table = f"const struct kernel_variant eadnet_kernel_variants[] = {{{rows}{{0}}}};"
    return f'#include "segmenter.h"\n{tables}{table}\n'


def _format_string(text: str) -> str:
    """Return a C string literal in which every character that could act as code is escaped."""
    characters = (
        chr(byte) if byte in _UNESCAPED_PUNCTUATION or bytes([byte]).isalnum() else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(characters)}"'
