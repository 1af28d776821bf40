"""The CPU kernel that assembles a crop, compared with the PyTorch operators."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eadnet.training.augmentation import fused, geometric
from eadnet.training.data import LoadedSample
from eadnet.training.library import load_library

pytestmark = pytest.mark.skipif(not load_library(), reason="the kernels are not built")


def draw_sample(rng, channels):
    height, width = rng.integers(1, 90, 2)
    return LoadedSample(
        image=torch.from_numpy(rng.integers(256, size=(height, width, channels), dtype=np.uint8)),
        labels=torch.from_numpy(rng.choice(np.uint8([0, 1, 2, 255]), (height, width))),
        working_scale=1,
        class_locations={},
        teacher_features=torch.from_numpy(rng.random((5, 7, 4), np.float32)),
    )


@settings(max_examples=100)
@given(st.integers(0, 2**32), st.sampled_from([3, 4]), st.sampled_from([8, 32, 40, 48]))
def test_fused_crop_and_paste_match_pytorch(seed, channels, side):
    rng = np.random.default_rng(seed)
    sample, source = draw_sample(rng, channels), draw_sample(rng, channels)
    flips = (rng.random(2) < 0.5).tolist()
    params = geometric.CropParams(side, rng.uniform(0.4, 2.5, 2), rng.random(2), *flips)
    is_pasted = rng.random(256) < 0.5
    crops = (geometric.crop_sample(each, params, torch.clone) for each in (sample, source))
    expected = geometric.copy_paste(*crops, is_pasted)
    crop = fused.crop_sample(sample, params, torch.clone)
    actual = fused.paste_sample(crop, source, params, torch.clone, is_pasted)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)
