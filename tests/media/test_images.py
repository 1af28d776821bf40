import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from eadnet import ImageError
from eadnet.inputs import load_samples
from eadnet.media import images, saving
from eadnet.media.drawing import blend
from eadnet.media.formats import MAX_PIXELS, open_image
from eadnet.media.images import read_image, read_oriented_size
from eadnet.media.saving import write_labels
from eadnet.model.bands import RGB_BANDS


def make_noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max + 1, shape, dtype)


def make_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def make_png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def get_error_message(source):
    with pytest.raises(ImageError) as caught:
        load_samples(source, RGB_BANDS)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, monkeypatch, orientation, suffix):
    monkeypatch.setattr(images, "_CHUNK_PIXELS", 1)
    path = tmp_path / f"rotated.{suffix}"
    Image.fromarray(make_noise(37, 21, 3)).save(path, exif=make_exif(orientation))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    assert (
        read_oriented_size(path)
        == expected.shape[:2]
        == ((21, 37) if orientation > 4 else (37, 21))
    )
    assert np.array_equal(read_image(path), expected)
    assert np.array_equal(load_samples(Image.open(path), RGB_BANDS), expected)


def test_png_exif_after_pixel_data_affects_oriented_size(tmp_path):
    path = tmp_path / "late.png"
    Image.fromarray(make_noise(4, 6, 3)).save(path)
    data = path.read_bytes()
    path.write_bytes(data[:-12] + make_png_chunk(b"eXIf", make_exif(6).tobytes()[6:]) + data[-12:])
    assert read_oriented_size(path) == read_image(path).shape[:2] == (6, 4)


def test_damaged_exif_is_ignored(tmp_path):
    Image.fromarray(make_noise(4, 6, 3)).save(tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    assert np.array_equal(read_image(tmp_path / "a.png"), make_noise(4, 6, 3))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "suffix"),
    [(mode, "png") for mode in ("1", "L", "LA", "P", "RGBA")]
    + [("CMYK", "jpg"), ("CMYK", "tif"), ("LA", "tif"), ("RGBA", "tif"), ("RGB", "bmp")]
    + [("RGB", "ppm"), ("P", "gif"), ("RGB", "jp2"), ("RGB", "avif")],
)
def test_every_mode_converts_to_rgb(tmp_path, mode, suffix):
    color = (255, 255, 255) if mode in ("1", "L", "LA") else (204, 51, 0)
    Image.new("RGB", (5, 3), color).convert(mode).save(tmp_path / f"a.{suffix}")
    image = read_image(tmp_path / f"a.{suffix}")
    assert image.shape == (3, 5, 3)
    assert np.abs(image - np.array(color)).max() <= 3


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, suffix):
    Image.fromarray(np.array([[0, 257, 32896, 65535]], np.uint16)).save(tmp_path / f"a.{suffix}")
    assert read_image(tmp_path / f"a.{suffix}")[0].tolist() == [[v] * 3 for v in (0, 1, 128, 255)]


@pytest.mark.parametrize(("bands", "photometric"), [(2, 1), (5, 2), (13, 1)])
def test_unsupported_band_count_is_refused(tmp_path, bands, photometric):
    tags = {256: 1, 257: 1, 258: 8, 262: photometric, 273: 8, 277: bands, 279: bands}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 24) + bytes(16) + struct.pack("<H", len(tags))
    (tmp_path / "a.tif").write_bytes(header + entries + bytes(4))
    assert f"{bands} bands" in get_error_message(tmp_path / "a.tif")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "gif", "avif"])
def test_pillows_limit_is_neither_applied_nor_changed(tmp_path, monkeypatch, suffix):
    Image.new("RGB", (1600, 1000)).save(tmp_path / f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 600_000)
    monkeypatch.setattr(images, "_CHUNK_PIXELS", 100_000)
    assert read_image(tmp_path / f"a.{suffix}").shape == (1000, 1600, 3)
    assert Image.MAX_IMAGE_PIXELS == 600_000
    with pytest.raises(Image.DecompressionBombError):
        Image.open(tmp_path / f"a.{suffix}")
    with open_image(tmp_path / f"a.{suffix}"), ThreadPoolExecutor() as other_thread:
        error = other_thread.submit(Image.open, tmp_path / f"a.{suffix}").exception()
    assert isinstance(error, Image.DecompressionBombError)


def test_image_over_pixel_limit_is_refused_from_its_header(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 50000 50000 255 ")
    assert f"{MAX_PIXELS:,}" in get_error_message(tmp_path / "a.ppm")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "bmp"])
@given(fraction=st.floats(0, 0.95))
def test_truncated_file_error_has_its_path(tmp_path_factory, suffix, fraction):
    path = tmp_path_factory.getbasetemp() / f"truncated.{suffix}"
    Image.fromarray(make_noise(40, 40, 3)).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    assert get_error_message(path).startswith(str(path))


def test_missing_or_non_image_file_error_has_its_path(tmp_path):
    (tmp_path / "notes.jpg").write_text("not an image")
    assert "notes.jpg: not an image" in get_error_message(tmp_path / "notes.jpg")
    assert "gone.png: No such file" in get_error_message(tmp_path / "gone.png")
    assert str(tmp_path) in get_error_message(tmp_path)


@pytest.mark.parametrize(
    "array",
    [make_noise(4), make_noise(4, 4, 2), make_noise(1, 4, 4, 3), make_noise(0, 4, 3), None, []],
)
def test_invalid_arrays_are_refused(array):
    assert "image" in get_error_message(array)


def test_read_only_strided_arrays_are_not_copied():
    view = make_noise(8, 8, 4)[::2, ::-1, 2::-1]
    view.flags.writeable = False
    assert np.shares_memory(load_samples(view, RGB_BANDS), view)


def test_labels_keep_their_ids_under_a_short_palette(tmp_path):
    labels = np.array([[0, 1, 255]], np.uint8)
    write_labels(tmp_path / "a.png", labels, [(1, 2, 3), (4, 5, 6)])
    with Image.open(tmp_path / "a.png") as saved:
        assert (saved.mode, saved.getpalette()[:6]) == ("P", [1, 2, 3, 4, 5, 6])
        assert np.array_equal(saved, labels)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 500))
def test_label_png_round_trips(tmp_path_factory, height, width, chunk_pixels):
    path, labels = tmp_path_factory.getbasetemp() / "labels.png", make_noise(width, height).T
    with mock.patch.object(saving, "_CHUNK_PIXELS", chunk_pixels):
        write_labels(path, labels)
    Image.open(path).verify()
    assert np.array_equal(Image.open(path), labels)


@given(st.integers(1, 300), st.integers(1, 300), st.floats(0, 1))
def test_blend_is_the_rounded_weighted_mean(height, width, opacity):
    image, labels, colors = (
        make_noise(height, width, 3),
        make_noise(height, width),
        make_noise(256, 3),
    )
    weight = round(opacity * 256)
    expected = (image.astype(int) * (256 - weight) + colors[labels].astype(int) * weight + 128) >> 8
    assert np.array_equal(blend(image, labels, colors.tolist(), opacity), expected)
    assert np.array_equal(blend(image[..., 0], labels, colors[:, 0], opacity), expected[..., 0])
