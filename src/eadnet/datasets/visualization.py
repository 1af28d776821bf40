"""Thumbnails of images under their labels, and the contact sheet that shows a data set."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from eadnet.datasets.dataset import IGNORE, Dataset, Labels, Sample
from eadnet.errors import EadnetError
from eadnet.files import atomic_write, check_unused
from eadnet.media.drawing import blend
from eadnet.media.images import Pixels, read_image
from eadnet.media.legend import draw_legend
from eadnet.model.colors import Color

IGNORED_COLOR = (0, 0, 0)
SHEET_SUFFIXES = (".jpg", ".jpeg", ".png")

_OPACITY = 0.6
_COLUMN_COUNT, _ROW_COUNT = 6, 4
_CELL_HEIGHT, _CELL_WIDTH = 240, 300
_CAPTION_HEIGHT, _GAP = 18, 4
_CAPTION_NAME_LENGTH = 44
_SHEET_COLOR, _ERROR_COLOR = (24, 24, 28), (160, 0, 0)


def shrink(array: Pixels, box_hw: tuple[int, int]) -> Pixels:
    """Scale a uint8 (H, W, 3) image or (H, W) labels to fit in `box_hw`, keeping the aspect."""
    height, width = array.shape[:2]
    scale = min(box_hw[0] / height, box_hw[1] / width)
    size_wh = max(1, round(width * scale)), max(1, round(height * scale))
    method = Image.Resampling.NEAREST if array.ndim == 2 else Image.Resampling.BILINEAR
    return np.asarray(Image.fromarray(array).resize(size_wh, method))


def draw_labels(image: Pixels, labels: Labels, colors: Sequence[Color]) -> Image.Image:
    """Tint a uint8 (H, W, 3) image by its (H, W) labels, and darken the ignored pixels."""
    palette = [*colors, *[IGNORED_COLOR] * (IGNORE + 1 - len(colors))]
    return Image.fromarray(blend(image, labels, palette, _OPACITY))


def write_contact_sheet(dataset: Dataset, path: Path) -> None:
    """Write up to 24 images from all splits under their labels, with a legend."""
    check_unused(path, SHEET_SUFFIXES)
    cells = [_draw_cell(dataset, split, sample) for split, sample in _select_samples(dataset)]
    entries = [*zip(dataset.classes, dataset.colours, strict=True), ("(ignored)", IGNORED_COLOR)]
    legend = draw_legend(entries, (100_000, 1000)) or Image.new("RGB", (0, 0))
    column_width, row_height = _CELL_WIDTH + _GAP, max(cell.height for cell in cells) + _GAP
    legend_top = math.ceil(len(cells) / _COLUMN_COUNT) * row_height + _GAP
    size_wh = _COLUMN_COUNT * column_width + _GAP, legend_top + legend.height + _GAP
    sheet = Image.new("RGB", size_wh, _SHEET_COLOR)
    for index, cell in enumerate(cells):
        row, column = divmod(index, _COLUMN_COUNT)
        sheet.paste(cell, (_GAP + column * column_width, _GAP + row * row_height))
    sheet.paste(legend, (0, legend_top))
    with atomic_write(path, overwrite=False) as temporary_path:
        sheet.save(temporary_path, quality=90)


def _select_samples(dataset: Dataset) -> Iterator[tuple[str, Sample]]:
    """Yield evenly spaced samples: one row for each later split, and the rest for the first."""
    cell_count = _COLUMN_COUNT * (_ROW_COUNT - len(dataset.splits) + 1)
    for split, samples in dataset.splits.items():
        for index in np.linspace(0, len(samples) - 1, min(cell_count, len(samples))).round():
            yield split, samples[int(index)]
        cell_count = _COLUMN_COUNT


def _draw_cell(dataset: Dataset, split: str, sample: Sample) -> Image.Image:
    try:
        image = shrink(read_image(sample.image_file), (_CELL_HEIGHT, _CELL_WIDTH))
        labels = shrink(sample.read_labels(), (_CELL_HEIGHT, _CELL_WIDTH))
        thumbnail = draw_labels(image, labels, dataset.colours)
    except EadnetError:
        thumbnail = Image.new("RGB", (_CELL_WIDTH, _CAPTION_HEIGHT), _ERROR_COLOR)
        ImageDraw.Draw(thumbnail).text((2, 3), "cannot be read")
    cell = Image.new("RGB", (_CELL_WIDTH, thumbnail.height + _CAPTION_HEIGHT), _SHEET_COLOR)
    cell.paste(thumbnail, ((cell.width - thumbnail.width) // 2, _CAPTION_HEIGHT))
    name = os.path.relpath(sample.image_file, dataset.root)[-_CAPTION_NAME_LENGTH:]
    caption = f"{split}: {name}".encode("ascii", "replace").decode()
    ImageDraw.Draw(cell).text((2, 3), caption)
    return cell
