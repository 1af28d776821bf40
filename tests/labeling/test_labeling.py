import json
from dataclasses import replace

import av
import numpy as np
import pytest
import tifffile
from dataset_helpers import run_cli
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

import eadnet
from eadnet.backends.base import Inference
from eadnet.datasets import open_dataset
from eadnet.files import compute_file_digest
from eadnet.labeling import label_sources
from eadnet.labeling.polygons import trace_polygons
from eadnet.labeling.selection import FrameSummary, select_frames
from eadnet.labeling.writers import FORMATS
from eadnet.media.images import read_bands
from eadnet.media.sample import SAMPLE_PATH
from eadnet.model.bands import Bands
from eadnet.model.file import read_model

for_each_format = pytest.mark.parametrize("format_name", FORMATS)


class RedChannelBackend:
    """A back end whose prediction is the image's red channel."""

    name, precision, is_engine = "red channel", "float32", False

    def run(self, image, working_hw, output_hw, bgr):
        return Inference(image[..., 0].copy(), None, None, None, None)


def make_segmenter(*names):
    model = read_model("camvid")
    model = replace(model, classes=(*names, *model.classes[len(names) :]))
    return eadnet.Segmenter(model, "native", 1, RedChannelBackend())


def read_class_names(directory):
    """Return, by image stem, the class name of each pixel."""
    dataset = open_dataset(directory)
    names = np.array([*dataset.classes, *["(ignored)"] * (256 - len(dataset.classes))])
    return {each.image_path.stem: names[each.read_labels()] for each in dataset.samples(["all"])}


def draw_rings(*class_indices):
    """Return concentric rings of `class_indices`, from the outside to the center."""
    y, x = np.mgrid[-100:100, -120:120]
    ring_indices = len(class_indices) - 1 - np.hypot(x, y) // (110 / len(class_indices))
    return np.array(class_indices, np.uint8)[ring_indices.clip(0).astype(int)]


@for_each_format
def test_real_predictions_are_read_back(format_name, tmp_path):
    segmenter = eadnet.load()
    result = label_sources(segmenter, [SAMPLE_PATH], tmp_path, format_name)
    expected = np.array(segmenter.classes)[segmenter(SAMPLE_PATH).labels]
    assert (read_class_names(tmp_path)["sample"] == expected).mean() >= 0.97
    assert result.image_paths[0].read_bytes() == SAMPLE_PATH.read_bytes()
    assert "background" not in open_dataset(tmp_path).classes


@for_each_format
def test_holes_and_special_names_are_kept(format_name, tmp_path):
    segmenter, labels = (
        make_segmenter("background", 'a <b> & "c"', "Straße"),
        draw_rings(0, 1, 0, 2, 1),
    )
    Image.fromarray(labels).save(tmp_path / "my ring #1.png")
    label_sources(segmenter, [tmp_path / "my ring #1.png"], tmp_path / "out", format_name)
    actual = read_class_names(tmp_path / "out")["my ring #1"]
    for index, name in enumerate(segmenter.classes[:3]):
        assert (actual[labels == index] == name).mean() > 0.95


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_cocos_own_reader_sees_the_hole(tmp_path):
    labels = draw_rings(0, 1, 0)
    Image.fromarray(labels).save(tmp_path / "ring.png")
    label_sources(make_segmenter("background"), [tmp_path / "ring.png"], tmp_path / "out", "coco")
    coco = COCO(tmp_path / "out/annotations.json")
    (annotation,) = coco.anns.values()
    assert (coco.annToMask(annotation) == labels).mean() > 0.99
    assert annotation["area"] == pytest.approx(labels.sum(), rel=0.03)


def test_a_polygon_has_few_vertices():
    (polygon,) = trace_polygons(draw_rings(0, 1), 0, on_edges=True)
    assert 8 <= len(polygon.outline) <= 64


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 2**32 - 1), st.booleans())
def test_any_labels_give_valid_polygons(height, width, seed, on_edges):
    labels = np.random.default_rng(seed).integers(0, 3, (height, width), np.uint8)
    polygons = trace_polygons(labels, None, on_edges=on_edges)
    assert [each.area for each in polygons] == sorted((p.area for p in polygons), reverse=True)
    for polygon in polygons:
        assert len(polygon.outline) >= 3
        assert (polygon.outline >= 0).all() and (polygon.outline <= (width, height)).all()


def make_summary(uncertainty, color):
    return FrameSummary(uncertainty, np.full(4, color, np.float32), np.ones(2, np.float32))


def test_each_kind_of_frame_is_picked_by_its_most_uncertain_copy():
    summaries = [make_summary(0.1, color) for color in [0] * 50 + [100] * 3 + [200] * 3]
    for index in 7, 51, 55:
        summaries[index] = summaries[index]._replace(uncertainty=0.3)
    assert select_frames(summaries, 3) == [7, 51, 55]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=20), st.integers(1, 25))
def test_the_requested_number_of_distinct_frames_is_picked(colors, count):
    selected = select_frames([make_summary(0.2, color) for color in colors], count)
    assert len(set(selected)) == min(count, len(colors))


def test_the_command_picks_video_frames_and_continues_after_a_bad_file(tmp_path):
    with av.open(tmp_path / "walk.mp4", "w") as container:
        stream = container.add_stream("libx264", 30)
        stream.cctx.width, stream.cctx.height = 64, 48
        for color in ["red"] * 5 + ["blue"] * 5:
            container.mux(
                stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 48), color)))
            )
        container.mux(stream.encode())
    (tmp_path / "bad.jpg").write_text("not an image")
    sources, out = (tmp_path / "bad.jpg", tmp_path / "walk.mp4"), tmp_path / "out"
    run = run_cli("label", *sources, "--out", out, "--pick", 2, "--size", 48, "--blank", "--json")
    result = json.loads(run.stdout)
    assert (run.returncode, len(result["errors"]), result["polygons"]) == (1, 1, 0)
    assert [int(path[-10:-4]) // 5 for path in result["images"]] == [0, 1]
    assert "never overwritten" in run_cli("label", sources[1], "--out", out).stderr


@pytest.mark.parametrize("name", ["directory", "stack.tif"])
def test_trained_frames_are_picked_last(name, tmp_path):
    frames = np.random.default_rng(0).integers(11, size=(6, 40, 48, 3), dtype="u1")
    tifffile.imwrite(tmp_path / "stack.tif", frames, photometric="rgb")
    (tmp_path / "directory").mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"directory/{index}.png")

    def pick_digests(count, trained_digests):
        model = read_model("camvid")
        provenance = replace(model.provenance, trained_digests=frozenset(trained_digests))
        model = replace(model, provenance=provenance)
        segmenter = eadnet.load(model, "native", threads=1)
        result = label_sources(segmenter, [tmp_path / name], tmp_path / str(count), pick=count)
        return set(map(compute_file_digest, result.image_paths))

    first = pick_digests(2, ())
    assert len(pick_digests(4, first) - first) == 4
    with pytest.warns(UserWarning, match="trained on 1 of the 5 picked frames"):
        assert len(pick_digests(5, first) & first) == 1


def test_pages_of_deep_samples_are_written_unchanged(tmp_path):
    pages = np.random.default_rng(0).integers(1 << 16, size=(2, 40, 48, 1), dtype="u2")
    tifffile.imwrite(tmp_path / "stack.tif", pages[..., 0], photometric="minisblack")
    model = replace(read_model("camvid"), bands=Bands("uint16", ((0, 65535),)))
    segmenter = eadnet.Segmenter(model, "native", 1, RedChannelBackend())
    result = label_sources(segmenter, [tmp_path / "stack.tif"], tmp_path / "out", blank=True)
    assert [path.name for path in result.image_paths] == ["stack_000000.tif", "stack_000001.tif"]
    assert np.array_equal([read_bands(path, 1) for path in result.image_paths], pages)
