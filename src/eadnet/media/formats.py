"""Image file formats, size limits, and opening a file with Pillow.

Pillow's `Image.MAX_IMAGE_PIXELS` is process-wide and lower than maps and slides need.
`open_image` therefore calls Pillow's format plugins directly and applies `MAX_PIXELS` instead.
"""

import io
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO

from PIL import ExifTags, Image

from eadnet.errors import EadnetError, ImageError

MAX_PIXELS = 2_000_000_000
"""The largest pixel count that is read: about 44,000 pixels square."""

MAX_SIDE = 2**20

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".jp2", ".gif", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg"}
    | {".wmv", ".flv", ".3gp", ".ogv", ".mxf", ".y4m", ".h264", ".264", ".h265", ".hevc", ".mjpeg"}
)

ImageFile = str | os.PathLike[str] | bytes | bytearray | memoryview
"""The path of an image file, or its encoded content."""

# Pillow's plugin for each format. Each is imported when it is tried, so common ones come first.
_PLUGINS = {
    "JPEG": "JpegImagePlugin",
    "PNG": "PngImagePlugin",
    "TIFF": "TiffImagePlugin",
    "BMP": "BmpImagePlugin",
    "PPM": "PpmImagePlugin",
    "WEBP": "WebPImagePlugin",
    "JPEG2000": "Jpeg2KImagePlugin",
    "GIF": "GifImagePlugin",
    "AVIF": "AvifImagePlugin",
}
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PILLOW_LIMIT_LOCK = threading.Lock()


@contextmanager
def open_image(source: ImageFile) -> Iterator[Image.Image]:
    """Yield the image in `source`, not yet decoded. Any failure in the block is an ImageError."""
    with open_binary(source) as file:
        yield parse_header(file)


@contextmanager
def open_binary(source: ImageFile) -> Iterator[IO[bytes]]:
    """Yield `source` as a binary file. Any failure in the block is an ImageError that names it."""
    if isinstance(source, bytes | bytearray | memoryview):
        with wrap_decode_errors("The encoded image"):
            yield io.BytesIO(source)
    else:
        with wrap_decode_errors(os.fspath(source)), Path(source).open("rb") as file:
            yield file


@contextmanager
def wrap_decode_errors(display_name: str) -> Iterator[None]:
    """Convert any exception in the block to an ImageError that starts with `display_name`."""
    try:
        yield
    except MemoryError as error:
        raise ImageError(f"{display_name}: there is not enough memory to decode it.") from error
    except Exception as error:  # Decoders raise every built-in type for a damaged file.
        if isinstance(error, EadnetError):
            cause = str(error)
        else:
            cause = getattr(error, "strerror", None) or f"damaged or truncated ({error})"
        raise ImageError(f"{display_name}: {cause.rstrip('.')}.") from error


def check_pixel_count(height: int, width: int) -> None:
    """Raise ImageError if an image is empty or exceeds `MAX_PIXELS` or `MAX_SIDE`."""
    if min(height, width) < 1:
        raise ImageError(f"The image is empty ({width}x{height}).")
    if height * width > MAX_PIXELS:
        raise ImageError(f"{width}x{height} exceeds the limit of {MAX_PIXELS:,} pixels.")
    if max(height, width) > MAX_SIDE:
        raise ImageError(f"{width}x{height} exceeds the limit of {MAX_SIDE:,} pixels per side.")


def is_tiff(file: IO[bytes]) -> bool:
    """Return whether `file` starts with a TIFF or BigTIFF signature, and rewind it."""
    signature = file.read(4)
    file.seek(0)
    return signature in _TIFF_SIGNATURES


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, 1 to 8, that remains to be applied. Decodes nothing."""
    if image.format == "TIFF":  # Pillow's TIFF plugin applies it while decoding.
        return 1
    try:
        # Call the base class's method: the PNG plugin's override decodes the image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # Viewers also ignore damaged EXIF.
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def parse_header(file: IO[bytes]) -> Image.Image:
    """Return the image in `file`, not yet decoded, after checking its size."""
    plugin = _find_plugin(file.read(16))
    file.seek(0)
    try:
        image = plugin(file, "")
    except Image.DecompressionBombError:
        file.seek(0)
        image = _parse_without_pillow_limit(plugin, file)
    check_pixel_count(image.height, image.width)
    if image.format == "PNG" and (exif := _read_png_exif(file)):
        image.info["exif"] = exif
    return image


def _find_plugin(prefix: bytes) -> Callable[[IO[bytes], str], Image.Image]:
    for format_name, module_name in _PLUGINS.items():
        import_module(f"PIL.{module_name}")
        plugin, accepts = Image.OPEN[format_name]
        if accepts and accepts(prefix) is True:
            return plugin
    raise ImageError(f"not an image in a format that eadnet reads ({', '.join(_PLUGINS)})")


def _parse_without_pillow_limit(
    plugin: Callable[[IO[bytes], str], Image.Image], file: IO[bytes]
) -> Image.Image:
    """The WebP and GIF plugins apply Pillow's limit to the header, so unset it for that call."""
    with _PILLOW_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return plugin(file, "")
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _read_png_exif(file: IO[bytes]) -> bytes | None:
    """ImageMagick writes the eXIf chunk after the pixels, where Pillow finds it only on decode."""
    file.seek(8)
    while len(header := file.read(8)) == 8 and header[4:] != b"IEND":
        length = int.from_bytes(header[:4])
        if header[4:] == b"eXIf":
            return file.read(length)
        file.seek(length + 4, os.SEEK_CUR)
    return None
