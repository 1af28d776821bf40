import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eadnet.model.geometry import MAX_ASPECT, get_processed_area, get_working_size

sides = st.integers(1, 30_000)


@pytest.mark.parametrize(
    ("image_hw", "expected"),
    [((1080, 1920), (640, 1136)), ((4000, 3000), (848, 640)), ((1, 1), (640, 640))],
)
def test_short_side_is_resized_to_the_working_size(image_hw, expected):
    assert get_working_size(image_hw, 640) == expected


@settings(max_examples=300)
@given(sides, sides, st.integers(1, 2000))
def test_upscaled_area_is_bounded_for_any_aspect_ratio(height, width, size):
    working_hw = get_working_size((height, width), size)
    assert all(side >= 16 and side % 16 == 0 for side in working_hw)
    unrounded = [side - (15.5 if side == 16 else 8.5) for side in working_hw]
    assert unrounded[0] * unrounded[1] <= max(height * width, MAX_ASPECT * size**2)


def test_a_tiled_model_keeps_the_scale_of_its_tiles():
    assert get_working_size((256, 256), 128, tile_side=256) == (128, 128)
    assert get_working_size((2048, 4096), 128, tile_side=256) == (1024, 2048)


@settings(max_examples=200)
@given(st.tuples(sides, sides), st.sampled_from(["native", 32, 720]), st.data())
def test_processed_area_contains_the_roi(frame_hw, size, data):
    y, x = (data.draw(st.integers(0, side - 1)) for side in frame_hw)
    height, width = (data.draw(st.integers(1, n)) for n in (frame_hw[0] - y, frame_hw[1] - x))
    working_hw = get_working_size(frame_hw, size)
    area = get_processed_area(frame_hw, working_hw, frame_hw, (x, y, width, height))
    for axis, (start, length) in enumerate([(y, height), (x, width)]):
        window, crop = range(frame_hw[axis])[area.image[axis]], area.crop[axis]
        assert window[crop] == range(start, start + length)
        assert len(window) == area.output_hw[axis]
        if size == "native":
            assert area.working_hw[axis] == len(window)
        else:
            assert area.working_hw[axis] % 16 == 0
