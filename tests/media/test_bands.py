import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from eadnet import ImageError
from eadnet.media.images import load_bands, read_bands, read_image, read_oriented_size, read_pages
from eadnet.media.samples import reduce_to_8_bits

GDAL_NODATA_TAG = 42113


def make_samples(band_count, dtype="uint8", size_hw=(20, 24)):
    high = 250 if dtype == "uint8" else 4000
    return np.random.default_rng(0).uniform(1, high, (*size_hw, band_count)).astype(dtype)


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@given(
    band_count=st.sampled_from([1, 3, 4]),
    dtype=st.sampled_from(["uint8", "uint16", "float32"]),
    compression=st.sampled_from([None, "lzw", "zlib", "zstd"]),
    layout=st.sampled_from(["default", "contig", "separate", "imagej"]),
    byteorder=st.sampled_from("<>"),
)
def test_tiff_samples_round_trip(
    tmp_path_factory, band_count, dtype, compression, layout, byteorder
):
    path, expected = tmp_path_factory.getbasetemp() / "bands.tif", make_samples(band_count, dtype)
    stored = expected if layout in ("default", "contig") else np.moveaxis(expected, 2, 0)
    options = {"compression": compression, "byteorder": byteorder}
    if layout == "imagej":
        options |= {"imagej": True, "metadata": {"axes": "CYX" if band_count > 1 else "YX"}}
    elif layout != "default" and band_count > 1:
        options |= {"photometric": "minisblack", "planarconfig": layout}
    tifffile.imwrite(path, stored.squeeze(), **options)
    assert_identical(read_bands(path), expected)
    assert_identical(read_bands(path.read_bytes()), expected)
    assert read_oriented_size(path) == (20, 24)


@pytest.mark.parametrize("band_count", [1, 3, 4])
@pytest.mark.parametrize("codec", ["png", "jpeg2k"])
def test_16_bit_samples_keep_their_low_byte(band_count, codec):
    expected = make_samples(band_count, "uint16")
    encoded = getattr(imagecodecs, f"{codec}_encode")(expected.squeeze())
    assert_identical(read_bands(encoded), expected)


@pytest.mark.parametrize(("magic", "band_count"), [(b"P5", 1), (b"P6", 3)])
def test_16_bit_netpbm_samples_keep_their_low_byte(magic, band_count):
    expected = make_samples(band_count, "uint16")
    encoded = magic + b" 24 20 65535\n" + expected.astype(">u2").tobytes()
    assert_identical(read_bands(encoded), expected)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_fourth_band_is_kept_unless_it_is_true_alpha(tmp_path, suffix):
    path, samples = tmp_path / f"a.{suffix}", make_samples(4)
    Image.fromarray(samples).save(path)
    assert_identical(read_bands(path), samples)
    assert_identical(load_bands(Image.open(path)), samples)
    assert_identical(read_image(path), samples[..., :3])
    samples[:, :, 3] = [0] * 10 + [90, 180] + [255] * 12
    Image.fromarray(samples).save(path)
    assert_identical(read_bands(path), samples[..., :3])
    assert_identical(read_bands(path, band_count=4), samples)


@pytest.mark.parametrize("options", [{}, {"photometric": "minisblack", "planarconfig": "contig"}])
def test_five_bands_are_refused_with_their_count(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", make_samples(5), **options)
    for read in read_bands, read_oriented_size:
        with pytest.raises(ImageError, match=r"a\.tif: it has 5 bands"):
            read(tmp_path / "a.tif")


def test_band_count_converts_gray_and_refuses_other_mismatches():
    gray = make_samples(1)
    assert_identical(load_bands(Image.fromarray(gray[..., 0]), 3), gray.repeat(3, 2))
    assert_identical(load_bands(Image.fromarray(gray.repeat(3, 2)), 1), gray)
    for band_count in 1, 4:
        with pytest.raises(ImageError, match=f"3 bands, but the model takes {band_count}"):
            load_bands(Image.fromarray(make_samples(3)), band_count)


@pytest.mark.parametrize("dtype", ["int16", "float32", "float64"])
def test_nodata_becomes_nan(tmp_path, dtype):
    nodata_tag = (GDAL_NODATA_TAG, "s", 0, "-9999", True)
    tifffile.imwrite(tmp_path / "a.tif", np.array([[-9999, -5, 7]], dtype), extratags=[nodata_tag])
    assert_identical(read_bands(tmp_path / "a.tif"), np.float32([[[np.nan], [-5], [7]]]))


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("1", "group4"), ("P", "tiff_lzw"), ("YCbCr", "jpeg"), ("RGB", "jpeg"), ("LAB", "raw")],
)
def test_tiff_color_spaces_match_pillow(tmp_path, mode, compression):
    image = Image.fromarray(make_samples(3)).convert(mode)
    image.save(tmp_path / "a.tif", compression=compression)
    expected = np.asarray(Image.open(tmp_path / "a.tif").convert("RGB"), int)
    assert np.abs(read_image(tmp_path / "a.tif") - expected).max() <= 2


def test_tiff_in_which_zero_is_white_is_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.uint8([[0, 55]]), photometric="miniswhite")
    assert read_bands(tmp_path / "a.tif").ravel().tolist() == [255, 200]


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_every_page_is_read(tmp_path, suffix):
    first, *others = (Image.new("RGB", (24, 20), (value,) * 3) for value in (10, 20, 30))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=others, lossless=True)
    pages = read_pages(tmp_path / f"a.{suffix}", 3)
    assert [(index, samples[0, 0, 0]) for index, samples in pages] == [(0, 10), (1, 20), (2, 30)]


def test_tiff_stack_is_not_read_as_its_first_page(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.zeros((6, 20, 24), np.uint8))
    with pytest.raises(ImageError, match="6 pages"):
        read_bands(path)
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(ImageError, match="truncated"):
        list(read_pages(path))


def test_tiff_overviews_are_not_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(make_samples(3))
        writer.write(make_samples(3)[::2, ::2], subfiletype=1)
    assert [index for index, _ in read_pages(tmp_path / "a.tif")] == [None]


@pytest.mark.parametrize("orientation", [1, 6, 7])
def test_avif_over_pillows_limit_is_read_upright(tmp_path, monkeypatch, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(make_samples(1)[..., 0]).convert("RGB").save(tmp_path / "a.avif", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.avif")), int)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    assert np.abs(read_image(tmp_path / "a.avif") - expected).max() <= 2


@pytest.mark.parametrize("factor", [1, 4, 16, 64, 256, 257, 1 / 255, 1.0])
def test_deep_samples_reduce_at_the_depth_that_they_show(factor):
    expected = make_samples(3)
    deep = (expected.astype(float) * factor).astype("f4" if isinstance(factor, float) else "u2")
    assert_identical(reduce_to_8_bits(deep), expected)


@pytest.mark.parametrize(
    ("deep", "expected"),
    [
        (np.uint16([7650, 7670, 7750]), [0, 51, 255]),
        (np.float32([0.5, 2.5, 10.5, np.nan, np.inf]), [0, 51, 255, 0, 255]),
        (np.float32([-40, -20, 60]), [0, 51, 255]),
        (np.float32([np.nan]), [0]),
    ],
)
def test_narrow_or_unbounded_samples_are_stretched(deep, expected):
    assert reduce_to_8_bits(deep[None, :, None]).ravel().tolist() == expected


def test_stack_behind_a_single_page_is_refused(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", np.zeros((6, 20, 24), np.uint8), imagej=True, truncate=True
    )
    with pytest.raises(ImageError, match="stack"):
        list(read_pages(tmp_path / "a.tif"))
