"""Writes model.eadnet, whose format native/api/model_file.h defines."""

import ctypes
import zlib
from collections.abc import Sequence

import numpy as np

from eadnet.engine.plan import DataSection, Plan
from eadnet.engine.runtime import get_channel_scaling, get_encoding
from eadnet.engine.structs import ABI_HEADER, Header
from eadnet.model.file import Model
from eadnet.model.geometry import Size, get_stride
from eadnet.native.manifest import MANIFEST_PATH, NATIVE_DIRECTORY

API_DIRECTORY = NATIVE_DIRECTORY / "api"

_FORMAT_HEADER = Header(API_DIRECTORY / "model_file.h")
ModelHeader = _FORMAT_HEADER.parse_struct("model_header")
ModelVariant = _FORMAT_HEADER.parse_struct("model_variant")


def compute_abi_checksum() -> int:
    """Return the number that a library and a model share if they are compatible."""
    declarations = "".join((ABI_HEADER.code + _FORMAT_HEADER.code).split())
    return zlib.crc32(MANIFEST_PATH.read_bytes() + declarations.encode())


def serialize_model(model: Model, size: Size, plans: Sequence[Plan]) -> bytes:
    """Return the file for `model` at the working size `size`. `plans` are fastest first."""
    section = DataSection(ctypes.sizeof(ModelHeader) + len(plans) * ctypes.sizeof(ModelVariant))
    band_offsets, band_gains = get_channel_scaling(model.bands)
    strings = b"".join(map(_encode_string, (model.provenance.license, *model.classes)))
    header = ModelHeader(
        magic=_FORMAT_HEADER.enumerators["MODEL_MAGIC"],
        abi_checksum=compute_abi_checksum(),
        short_side=0 if size == "native" else size,
        tile_side=model.tile_side or 0,
        stride=get_stride(model.architecture),
        band_count=model.bands.count,
        encoding=get_encoding(model.bands),
        band_offsets=band_offsets,
        band_gains=band_gains,
        class_count=len(model.classes),
        colors_offset=section.add(np.array(model.colours, np.uint8)),
        strings_offset=section.add(np.frombuffer(strings, np.uint8)),
        variant_count=len(plans),
    )
    variants = _add_plans(section, plans)
    return set_size_and_checksum(section.serialize(bytes(header) + variants).tobytes())


def set_size_and_checksum(data: bytes) -> bytes:
    """Return a model file's `data` with those two fields of its header filled in."""
    buffer = bytearray(data)
    header = ModelHeader.from_buffer(buffer)
    header.file_size = len(buffer)
    header.checksum = zlib.crc32(buffer[ModelHeader.file_size.offset :])
    return bytes(buffer)


def _add_plans(section: DataSection, plans: Sequence[Plan]) -> bytes:
    """Return the variants' records. Variants that pack their weights alike share one plan."""
    offsets: dict[bytes, int] = {}
    records = []
    for plan in plans:
        content = plan.data.tobytes()
        if content not in offsets:
            offsets[content] = section.add(plan.data)
        name = plan.variant.name.encode()
        records.append(
            ModelVariant(name=name, plan_offset=offsets[content], plan_size=len(content))
        )
    return b"".join(records)


def _encode_string(text: str) -> bytes:
    return text.replace("\0", "?").encode(errors="replace") + b"\0"
