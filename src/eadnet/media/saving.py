"""Writing labels and overlays to image files, atomically."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from eadnet.files import atomic_write
from eadnet.media.images import Pixels
from eadnet.media.samples import Samples
from eadnet.model.colors import Color

MAX_JPEG_SIDE = 65_500
"""The longest side that a JPEG can have."""

_PNG_GRAY, _PNG_PALETTE, _PNG_FILTER_UP = 0, 3, 2
_CHUNK_PIXELS = 1 << 22
_PREDICTION_MARKER = b"Software\0eadnet predict"


def write_labels(path: Path, labels: Pixels, colors: Sequence[Color] | None = None) -> None:
    """Write uint8 (H, W) values as an 8-bit PNG: with a palette if `colors` is given, else gray."""
    # Pillow's encoder holds the GIL while it compresses, which would stall the other threads.
    height, width = labels.shape
    color_type = _PNG_GRAY if colors is None else _PNG_PALETTE
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        file.write(_make_png_chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 8, color_type)))
        if colors is not None:  # Pad to 256 entries, because labels may hold 255.
            file.write(_make_png_chunk(b"PLTE", bytes(chain(*colors)).ljust(768, b"\0")))
            file.write(_make_png_chunk(b"tEXt", _PREDICTION_MARKER))
        file.writelines(_make_png_chunk(b"IDAT", data) for data in _compress_rows(labels) if data)
        file.write(_make_png_chunk(b"IEND", b""))


def is_prediction(path: Path) -> bool:
    """Return whether `write_labels` wrote this PNG with colors, as it does for predictions."""
    with path.open("rb") as file:
        return _PREDICTION_MARKER in file.read(1024)


def write_jpeg(path: Path, image: Image.Image) -> None:
    """Write an RGB image, downscaled only if a side exceeds `MAX_JPEG_SIDE`."""
    if max(image.size) > MAX_JPEG_SIDE:
        image = image.reduce(-(-max(image.size) // MAX_JPEG_SIDE))
    with atomic_write(path) as temporary_path:
        image.save(temporary_path, "JPEG", quality=88)


def write_frame(samples: Samples, stem_path: Path, *, overwrite: bool = True) -> Path:
    """Write 8-bit RGB as a high-quality JPEG, and other samples as a TIFF. Return the file's path.

    `stem_path` has no suffix yet.
    """
    is_rgb = samples.dtype == np.uint8 and samples.shape[2] == 3
    path = stem_path.with_name(stem_path.name + (".jpg" if is_rgb else ".tif"))
    with atomic_write(path, overwrite=overwrite) as temporary_path:
        if is_rgb:
            Image.fromarray(samples).save(temporary_path, quality=95, subsampling=0)
        else:
            import tifffile

            if samples.shape[2] == 1:
                tifffile.imwrite(temporary_path, samples[..., 0])
            else:
                tifffile.imwrite(
                    temporary_path, samples, photometric="minisblack", planarconfig="contig"
                )
    return path


def _compress_rows(labels: Pixels) -> Iterator[bytes]:
    """Yield the zlib stream. The Up filter leaves runs of zeros, so run-length coding suffices."""
    compressor = zlib.compressobj(1, memLevel=4, strategy=zlib.Z_RLE)
    row_count = max(1, _CHUNK_PIXELS // labels.shape[1])
    for top in range(0, len(labels), row_count):
        row_chunk = labels[top : top + row_count]
        rows = np.empty((len(row_chunk), 1 + row_chunk.shape[1]), np.uint8)
        rows[:, 0] = _PNG_FILTER_UP
        rows[0, 1:] = row_chunk[0] - labels[top - 1] if top else row_chunk[0]
        np.subtract(row_chunk[1:], row_chunk[:-1], out=rows[1:, 1:])
        yield compressor.compress(rows.data)
    yield compressor.flush()


def _make_png_chunk(name: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4)
