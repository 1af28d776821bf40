"""The band count, dtype and ranges that training takes from a data set."""

import numpy as np
import pytest
import tifffile
from dataset_helpers import make_image, save, stripes, write_mask_dataset

from eadnet.datasets import open_dataset
from eadnet.errors import DataError
from eadnet.model.bands import Bands


def write_images(root, images):
    for index, image in enumerate(images):
        save(root / f"masks/{index}.png", stripes(0, 1))
        (root / "images").mkdir(exist_ok=True)
        photometric = "rgb" if image.ndim == 3 else "minisblack"
        tifffile.imwrite(root / f"images/{index}.tif", image, photometric=photometric)
    return root


def make_band(seed, low, high, dtype):
    return np.random.default_rng(seed).uniform(low, high, (40, 60)).astype(dtype)


def test_8_bit_gray_and_rgb_have_the_default_bands(tmp_path):
    save(write_mask_dataset(tmp_path, *[stripes(0, 1)] * 3) / "images/0.png", stripes(9, 99))
    assert open_dataset(tmp_path).statistics(["all"]).bands == Bands()


@pytest.mark.parametrize(
    ("dtype", "low", "high", "fill"), [("uint16", 7700, 7900, 0), ("float32", 0.5, 4.5, -9999)]
)
def test_ranges_come_from_train_and_exclude_outliers_and_fill(tmp_path, dtype, low, high, fill):
    images = [make_band(seed, low, high, dtype) for seed in range(4)]
    images[0][0, 0], images[1][:9] = 60000, fill
    write_images(tmp_path / "train", images)
    write_images(tmp_path / "val", [make_band(9, 20000, 30000, dtype)])
    bands = open_dataset(tmp_path).statistics(["train"]).bands
    ((actual_low, actual_high),) = bands.ranges
    assert bands.dtype == dtype
    assert actual_low <= low and actual_high >= high
    assert actual_high - actual_low < 1.2 * (high - low)


def test_fourth_band_is_kept_even_where_it_looks_like_alpha(tmp_path):
    bands = [make_band(0, 9, 200, "uint8"), make_band(1, 9, 200, "uint8"), stripes(255)]
    write_images(tmp_path, [np.dstack([make_image(i), band]) for i, band in enumerate(bands)])
    assert open_dataset(tmp_path).statistics(["all"]).bands.count == 4


def test_mixed_sample_types_are_refused(tmp_path):
    write_images(tmp_path, [*(make_band(seed, 0, 999, "uint16") for seed in (0, 1)), make_image(2)])
    with pytest.raises(DataError, match=r"1 bands of uint16.*3 bands of uint8.*2\.tif"):
        open_dataset(tmp_path)
