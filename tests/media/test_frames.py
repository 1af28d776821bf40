import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from prediction.video_helpers import write_image, write_video

from eadnet import ImageError
from eadnet.media.frames import read_frames
from eadnet.media.sources import find_sources


def test_frames_of_images_and_videos_are_named(tmp_path):
    write_image(tmp_path / "trip/photo.png")
    write_video(tmp_path / "drive.mp4")
    frames = list(read_frames([tmp_path], video_step=20))
    assert [(frame.name, frame.path.name, frame.index) for frame in frames] == [
        ("drive_000000", "drive.mp4", 0),
        ("drive_000020", "drive.mp4", 20),
        ("trip/photo", "photo.png", None),
    ]
    assert {frame.samples.shape for frame in frames} == {(48, 64, 3)}


def test_live_source_is_refused():
    with pytest.raises(ImageError, match="a file is needed"):
        next(read_frames(["rtsp://127.0.0.1/live"]))


def test_images_do_not_import_pyav(tmp_path):
    code = "import sys; from eadnet.media.frames import read_frames as read;"
    code += "assert len(list(read(sys.argv[1:]))) == 1 and 'av' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, write_image(tmp_path / "a.png")], check=True)


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("images/train/a.png", "masks/train/a.png"),
        ("img_dir/a.jpg", "ann_dir/a_weeds.png"),
        ("val/a.png", "valannot/a.png"),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png"),
        ("leftImg8bit/c/a_leftImg8bit.png", "gtFine/c/a_gtFine_labelIds.png"),
        ("701_StillsRaw_full/a.png", "LabeledApproved_full/a_L.png"),
        ("imgs/7_img.png", "gts/7_gt.png"),
        ("image_2/a.png", "semantic/a.png"),
        ("train/a.jpg", "train/a_mask.png"),
        ("a.jpg", "a.png"),
        ("masks/images/a.png", "masks/labels/a.png"),
    ],
)
def test_masks_of_labeled_directory_are_skipped(tmp_path, image_name, mask_name):
    image_path, mask_path = write_image(tmp_path / image_name), write_image(tmp_path / mask_name)
    Image.fromarray(np.eye(8, dtype=np.uint8)).save(mask_path)
    with pytest.warns(UserWarning, match="masks of other images"):
        assert [Path(source.location) for source in find_sources([tmp_path])] == [image_path]
    assert [Path(source.location) for source in find_sources([mask_path])] == [mask_path]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names",
    [
        ("masks/a.png", "gloves/b.png"),
        ("a_L.png", "a_R.png"),
        ("site/overlays/a.jpg",),
        ("left/a.png", "right/a.png"),
        ("a.jpg", "a.png"),
        ("anna/a.png", "segway/a.png", "other/a.png"),
    ],
)
def test_images_are_not_mistaken_for_masks(tmp_path, names):
    paths = {write_image(tmp_path / name) for name in names}
    assert {Path(source.location) for source in find_sources([tmp_path])} == paths
