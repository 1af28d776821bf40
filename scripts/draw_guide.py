"""Redraws the two images of docs/own-data.md, by running `label` on drawn scenes."""

import json
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

import eadnet
from eadnet.labeling import label_sources
from eadnet.media.sample import SAMPLE_PATH
from eadnet.media.scene import draw_scene

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
THUMBNAIL_WH = 160, 120
SCENE_COUNT, FRAMES_PER_SCENE = 3, 4


def draw_picked_frames(segmenter: eadnet.Segmenter, directory: Path) -> Image.Image:
    """Return a grid of frames from three short pans, with the three picked frames outlined."""
    paths = []
    for seed in range(SCENE_COUNT):
        scene = draw_scene(seed, (360, 540)).image
        for index in range(FRAMES_PER_SCENE):
            paths.append(directory / f"{seed}-{index}.png")
            Image.fromarray(scene[:, 20 * index :][:, :480]).save(paths[-1])
    result = label_sources(segmenter, paths, directory / "picked", pick=SCENE_COUNT, blank=True)
    picked_names = {path.name for path in result.image_paths}
    width, height = THUMBNAIL_WH
    grid = Image.new("RGB", (6 * width, 2 * height))
    for index, path in enumerate(paths):
        thumbnail = Image.open(path).resize(THUMBNAIL_WH)
        if path.name in picked_names:
            ImageDraw.Draw(thumbnail).rectangle((0, 0, width - 1, height - 1), None, "yellow", 5)
        grid.paste(thumbnail, (index % 6 * width, index // 6 * height))
    return grid


def draw_polygons(segmenter: eadnet.Segmenter, directory: Path) -> Image.Image:
    """Return the sample with the polygons of its LabelMe file."""
    (path,) = label_sources(segmenter, [SAMPLE_PATH], directory / "polygons").image_paths
    image = Image.open(path)
    draw = ImageDraw.Draw(image)
    for shape in json.loads(path.with_suffix(".json").read_text("utf-8"))["shapes"]:
        color = segmenter.colours[segmenter.classes.index(shape["label"])]
        points = [tuple(point) for point in shape["points"]]
        draw.line([*points, points[0]], color, 3)
        for point in points:
            draw.circle(point, 3, "white")
    return image.resize((720, 540))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, draw_image in ("picked", draw_picked_frames), ("polygons", draw_polygons):
            image = draw_image(eadnet.load(), Path(temporary_directory))
            image.save(DOCS_DIRECTORY / f"{name}.jpg", quality=80, optimize=True)
