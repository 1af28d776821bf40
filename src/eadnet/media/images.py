"""Reading images as upright arrays: raw bands, or 8-bit RGB."""

import os
from collections.abc import Callable, Generator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eadnet.errors import ImageError
from eadnet.media.formats import (
    ImageFile,
    check_pixel_count,
    get_orientation,
    is_tiff,
    open_binary,
    parse_header,
    wrap_decode_errors,
)
from eadnet.media.samples import (
    TRANSPOSED_ORIENTATIONS,
    apply_orientation,
    normalize_dtype,
    reduce_to_8_bits,
    select_bands,
)
from eadnet.media.samples import Pixels as Pixels
from eadnet.media.samples import Samples as Samples

ImageSource = Samples | Image.Image | ImageFile

_CHUNK_PIXELS = 1 << 21
"""Pixels are converted this many at a time, so that a large image is not copied whole."""

_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ROW_REVERSING_ORIENTATIONS = (3, 4, 6, 7)
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_PNG_BIT_DEPTH_OFFSET = 24


def read_bands(source: ImageFile, band_count: int | None = None) -> Samples:
    """Return the upright raw samples of an image file, (H, W, bands), with 1, 3 or 4 bands.

    The dtype is uint8 or uint16 if the file has that type, and otherwise float32, in which
    nodata is NaN. Palette and CMYK images become RGB.

    source: a path, or the encoded bytes. A TIFF with several pages of one size is refused.
    band_count: 1, 3 or 4 to get exactly that many bands (see `match_band_count`). With None, a
        true alpha is dropped and any other fourth band is kept (see `is_true_alpha`).
    """
    with open_binary(source) as file:
        if not is_tiff(file):
            return _decode_bands(parse_header(file), file, band_count)
        from eadnet.media.tiff import open_tiff

        with open_tiff(file) as pages:
            if any(page.size_hw == pages[0].size_hw for page in pages[1:]):
                raise ImageError(
                    f"it has {len(pages)} pages, but one image is expected here. `eadnet predict` "
                    "and `stream` read every page. Otherwise save each page as its own file"
                )
            return np.ascontiguousarray(pages[0].read_bands(band_count))


def read_pages(
    source: ImageFile, band_count: int | None = None
) -> Generator[tuple[int | None, Samples], None, None]:
    """Yield (page index, samples) for each TIFF page or animation frame, as `read_bands` reads it.

    The page index starts at 0, and is None if the file holds a single image.
    """
    with open_binary(source) as file:
        if is_tiff(file):
            from eadnet.media.tiff import open_tiff

            with open_tiff(file) as pages:
                for index, page in enumerate(pages):
                    page_index = index if len(pages) > 1 else None
                    yield page_index, np.ascontiguousarray(page.read_bands(band_count))
            return
        image = parse_header(file)
        if image.format not in _ANIMATED_FORMATS or not getattr(image, "is_animated", False):
            yield None, _decode_bands(image, file, band_count)
            return
        for index in range(getattr(image, "n_frames", 1)):
            image.seek(index)
            yield index, _convert_pillow_image(image, band_count)


def read_image(source: ImageFile) -> Pixels:
    """Return the upright image in a file as uint8 (H, W, 3) RGB. See `reduce_to_8_bits`."""
    return reduce_to_8_bits(read_bands(source, 3))


def read_oriented_size(source: ImageFile) -> tuple[int, int]:
    """Return the (height, width) that `read_bands` would give, from the file's header alone."""
    with open_binary(source) as file:
        if not is_tiff(file):
            return get_oriented_size(parse_header(file))
        from eadnet.media.tiff import open_tiff

        with open_tiff(file) as pages:
            pages[0].check_header()
            return pages[0].size_hw


def load_bands(source: Image.Image | ImageFile, band_count: int | None = None) -> Samples:
    """Return what `read_bands` does, for a PIL image as well as for a path or encoded bytes."""
    if isinstance(source, Image.Image):
        with wrap_decode_errors(str(getattr(source, "filename", "") or "The PIL image")):
            check_pixel_count(source.height, source.width)
            return _convert_pillow_image(source, band_count)
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        return read_bands(source, band_count)
    raise ImageError(
        "An image must be an array, a PIL image, a path or encoded bytes, "
        f"not {type(source).__name__}."
    )


def to_oriented_array(
    image: Image.Image, convert: Callable[[Image.Image], NDArray[Any]] = np.asarray
) -> NDArray[Any]:
    """Return the upright values of a decoded image. `convert` makes an array of each row chunk."""
    orientation = get_orientation(image)
    width, height = image.size
    pixel = convert(image.crop((0, 0, 1, 1)))
    oriented = np.empty(get_oriented_size(image) + pixel.shape[2:], pixel.dtype)
    # Image.crop applies Pillow's pixel limit to its result.
    row_count = max(1, min(_CHUNK_PIXELS, Image.MAX_IMAGE_PIXELS or _CHUNK_PIXELS) // width)
    for top in range(0, height, row_count):
        bottom = min(top + row_count, height)
        row_chunk = image if row_count >= height else image.crop((0, top, width, bottom))
        if orientation in _TRANSPOSES:
            row_chunk = row_chunk.transpose(_TRANSPOSES[orientation])
        start = height - bottom if orientation in _ROW_REVERSING_ORIENTATIONS else top
        span = slice(start, start + bottom - top)
        index = (slice(None), span) if orientation in TRANSPOSED_ORIENTATIONS else span
        oriented[index] = convert(row_chunk)
    return oriented


def get_oriented_size(image: Image.Image) -> tuple[int, int]:
    """Return the upright (height, width) of an opened image."""
    is_transposed = get_orientation(image) in TRANSPOSED_ORIENTATIONS
    return image.size if is_transposed else (image.height, image.width)


def _decode_bands(image: Image.Image, file: IO[bytes], band_count: int | None) -> Samples:
    """Decode `image`, which was parsed from `file`, and close it to free Pillow's copy."""
    stored = _decode_beyond_pillow(image, file)
    if stored is None:
        samples = _convert_pillow_image(image, band_count)
    else:
        stored = np.atleast_3d(normalize_dtype(stored))
        selected = select_bands(stored, stored.shape[2] in (2, 4), band_count)
        samples = np.ascontiguousarray(apply_orientation(selected, get_orientation(image)))
    image.close()
    return samples


def _decode_beyond_pillow(image: Image.Image, file: IO[bytes]) -> Samples | None:
    """Decode the files that Pillow would truncate to 8 bits or refuse. Return None for others."""
    is_multiband = image.mode in ("RGB", "RGBA", "LA")
    if image.format == "PNG" and is_multiband:
        file.seek(_PNG_BIT_DEPTH_OFFSET)
        return _decode_with_imagecodecs("png", file) if file.read(1)[0] == 16 else None
    if image.format == "JPEG2000" and is_multiband:
        return _decode_with_imagecodecs("jpeg2k", file)
    if image.format == "PPM" and is_multiband:
        return _decode_16_bit_ppm(image, file)
    limit = Image.MAX_IMAGE_PIXELS
    if image.format == "AVIF" and limit and image.width * image.height > limit // 2:
        return reduce_to_8_bits(_decode_with_imagecodecs("avif", file))
    return None


def _decode_with_imagecodecs(codec_name: str, file: IO[bytes]) -> Samples:
    import imagecodecs

    file.seek(0)
    return np.asarray(getattr(imagecodecs, f"{codec_name}_decode")(file.read()))


def _decode_16_bit_ppm(image: Any, file: IO[bytes]) -> Samples | None:
    decoder_name, _, offset, arguments = image.tile[0]
    if decoder_name != "ppm" or arguments[-1] <= 255:  # The last argument is the maximum value.
        return None
    file.seek(offset)
    data = file.read(6 * image.height * image.width)
    return np.frombuffer(data, ">u2").reshape(image.height, image.width, 3)


def _convert_pillow_image(image: Image.Image, band_count: int | None) -> Samples:
    image.load()
    mode = _choose_mode(image, band_count)

    def convert(row_chunk: Image.Image) -> Samples:
        if row_chunk.mode in ("P", "PA"):  # Pillow warns if palette alpha is dropped in one step.
            row_chunk = row_chunk.convert("RGBA")
        values = np.asarray(row_chunk if row_chunk.mode == mode else row_chunk.convert(mode))
        # Pillow widens 16-bit PGM to int32.
        return values.astype(np.uint16) if mode == "I" and image.format == "PPM" else values

    samples = normalize_dtype(np.atleast_3d(to_oriented_array(image, convert)))
    return np.ascontiguousarray(select_bands(samples, mode == "RGBA", band_count))


def _choose_mode(image: Image.Image, band_count: int | None) -> str:
    """Return the Pillow mode that holds the bands of `image` that can be needed."""
    if image.mode.startswith(("I", "F")):
        return image.mode
    if image.mode in ("1", "L", "LA") and band_count != 3:
        return "L"
    return "RGBA" if image.mode == "RGBA" and band_count in (None, 4) else "RGB"
