"""Scores the bundled models on CamVid's test split, under camera changes and at each working size.

    python benchmarks/accuracy.py CAMVID [--plot docs/accuracy.png]

It reports on finished models. Choose nothing by it: scripts/ablate.py has a split for that.
"""

import argparse
import io
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image, ImageFilter

import eadnet
from eadnet.cli.output import print_table
from eadnet.datasets import Dataset, open_dataset
from eadnet.evaluation import evaluate
from eadnet.latency import measure_latency
from eadnet.model.file import BUNDLED

SIZES = 270, 360, 450, 540, 640, 720
FRAME_HW = 360, 480

Change = Callable[[Image.Image], Image.Image]


def make_gain_change(red: float, green: float, blue: float) -> Change:
    table = [min(255, round(value * gain)) for gain in (red, green, blue) for value in range(256)]
    return lambda image: image.point(table)


def compress_jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


CHANGES: dict[str, Change] = {
    "unchanged": lambda image: image,
    "values x 0.7": make_gain_change(0.7, 0.7, 0.7),
    "values x 1.3": make_gain_change(1.3, 1.3, 1.3),
    "red +10%, blue -10%": make_gain_change(1.1, 1, 0.9),
    "red -10%, blue +10%": make_gain_change(0.9, 1, 1.1),
    "Gaussian blur of 0.8 pixels": lambda image: image.filter(ImageFilter.GaussianBlur(0.8)),
    "unsharp mask of 1 pixel, 100%": lambda image: image.filter(ImageFilter.UnsharpMask(1, 100)),
    **{
        f"JPEG quality {quality}": partial(compress_jpeg, quality=quality)
        for quality in (90, 75, 50)
    },
}


def score_changed_images(change: Change, dataset: Dataset, models: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        samples = []
        for index, sample in enumerate(dataset.splits["test"]):
            change(Image.open(sample.image_file)).save(path := f"{directory}/{index}.ppm")
            samples.append(replace(sample, image_file=path))
        changed = replace(dataset, splits={"test": tuple(samples)})
        segmenters = (eadnet.load(model, precision="float32") for model in models)
        return [f"{evaluate(s, changed, 'test').scores.miou:.1f}" for s in segmenters]


def measure_curve(model: str, dataset: Dataset) -> list[tuple[float, float]]:
    """Return the int8 latency in milliseconds and the mIoU at each of SIZES."""
    segmenters = (eadnet.load(model, size, "int8") for size in SIZES)
    return [
        (measure_latency(s, FRAME_HW).median_ms, evaluate(s, dataset, "test").scores.miou)
        for s in segmenters
    ]


def plot_curves(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    figure = Figure((6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for model, points in curves.items():
        (line,) = axes.plot(*zip(*points, strict=True), marker="o", label=Path(model).name)
        for size, point in zip(SIZES, points, strict=True):
            style = {"textcoords": "offset points", "fontsize": 8, "color": line.get_color()}
            axes.annotate(str(size), point, (4, -11), **style)
    axes.margins(0.1)
    axes.set(xlabel="Milliseconds a 480x360 frame, in int8", ylabel="CamVid test mIoU", xlim=0)
    axes.grid(alpha=0.3)
    axes.legend(title="Points are working sizes", loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=list(BUNDLED))
    parser.add_argument("--plot", type=Path, help="draw accuracy against latency here")
    options = parser.parse_args()
    dataset, models = open_dataset(options.data, splits=["test"]), options.models

    rows = [
        (name, *score_changed_images(change, dataset, models)) for name, change in CHANGES.items()
    ]
    print_table(rows, ("mIoU in float32", *models))
    curves = {model: measure_curve(model, dataset) for model in models}
    cells = ([f"{miou:.1f} in {ms:.1f} ms" for ms, miou in points] for points in curves.values())
    print_table(zip(SIZES, *cells, strict=True), ("int8 at size", *models))
    if options.plot:
        plot_curves(curves, options.plot)


if __name__ == "__main__":
    main()
