"""The data set types that every format is read into."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eadnet.datasets.bands import BandSummary, combine_bands
from eadnet.errors import DataError
from eadnet.model.bands import Bands
from eadnet.model.colors import Color

IGNORE = 255
"""The label of a pixel that is neither trained on nor scored."""

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "val"),
    **dict.fromkeys(("testing", "test"), "test"),
}
"""The split that each accepted spelling stands for."""

Labels = NDArray[np.uint8]
Progress = Callable[[int, int | None], None]
"""A callback that receives the number of finished images and the total."""


@dataclass(frozen=True)
class DataOptions:
    """Options that resolve a directory that can be read in more than one way."""

    layout: str | None = None
    """A key of `formats.FORMATS`. By default the format is detected."""
    classes: str | os.PathLike[str] | None = None
    """The file that names, merges and ignores classes. The default is DATA/classes.txt."""
    images: str | None = None
    """The name of the directories that hold the images."""
    masks: str | None = None
    """The name of the directories that hold the masks, or the prefix of label files' names."""
    split_version: int = 2
    """1 selects release 0.4.0's automatic validation split, which its runs were trained with."""


@dataclass(frozen=True, slots=True)
class Sample:
    """One labeled image. The image and its labels are read on demand."""

    image_file: str
    read_labels: Callable[[], Labels]
    """Returns uint8 (H, W) class ids or IGNORE, at the size of the upright image."""
    class_ids: bytes = b""
    """The class ids that occur in the labels, in ascending order."""
    digest: int = 0
    """`eadnet.files.compute_file_digest` of the image file: an unsigned 64-bit integer."""

    @property
    def image_path(self) -> Path:
        return Path(self.image_file)


@dataclass(frozen=True)
class Statistics:
    """Counts over all images of one or more splits."""

    class_pixels: tuple[int, ...]
    """The pixel count of each class, by class id."""
    ignored_pixels: int
    sizes_hw: Mapping[tuple[int, int], int]
    """The number of images of each upright (height, width)."""
    band_summaries: Mapping[BandSummary, int] = field(default_factory=dict, repr=False)
    """The number of images with each sample format and range."""

    @property
    def bands(self) -> Bands:
        """The band count, dtype and ranges for a model that is trained on these images."""
        return combine_bands(self.band_summaries)


@dataclass(frozen=True)
class Dataset:
    """Labeled images by split ("train", "val", "test"), with the classes in order of id."""

    root: Path
    layout: str
    classes: tuple[str, ...]
    colours: tuple[Color, ...]
    splits: Mapping[str, tuple[Sample, ...]] = field(repr=False)
    credit: str = ""
    """The name and authors of the data, if its format or its files state them."""
    license: str = ""
    counted: Mapping[str, Statistics] = field(default_factory=dict, repr=False)
    """The statistics of each split that was checked."""

    def samples(self, splits: Iterable[str]) -> tuple[Sample, ...]:
        """Return the samples of `splits`, in order. See `select_splits` for the names."""
        names = select_splits(splits, self.splits)
        return tuple(sample for name in names for sample in self.splits[name])

    def statistics(self, splits: Iterable[str]) -> Statistics:
        """Return the statistics of `splits` alone, so that held-out data cannot affect training."""
        parts = [self.counted[name] for name in select_splits(splits, self.counted)]
        return Statistics(
            tuple(map(sum, zip(*(part.class_pixels for part in parts), strict=True))),
            sum(part.ignored_pixels for part in parts),
            sum((Counter(part.sizes_hw) for part in parts), Counter()),
            sum((Counter(part.band_summaries) for part in parts), Counter()),
        )


def select_splits(names: Iterable[str], available: Iterable[str]) -> list[str]:
    """Return the `available` splits that `names` refer to. "valid" is "val"; "all" is each one."""
    available = list(available)
    selected = []
    for name in names:
        split = SPLIT_NAMES.get(name.strip().lower(), name)
        if split not in (*available, "all"):
            raise DataError(f"There is no split {name!r}. Splits: {', '.join(available)}.")
        selected += available if split == "all" else [split]
    return list(dict.fromkeys(selected))


def select_evenly[Item](items: Sequence[Item], count: int) -> tuple[Item, ...]:
    """Return at most `count` evenly spaced items."""
    count = min(count, len(items))
    return tuple(items[index * len(items) // count] for index in range(count))


def normalize_class_name(name: str) -> str:
    """Return a key that ignores letter case, Unicode composition and repeated whitespace."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def relabel(labels: Labels, ids: bytes) -> Labels:
    """Return a new array of `ids[label]` for each label, or IGNORE past the end of `ids`."""
    table = ids.ljust(256, bytes([IGNORE]))
    translated = bytearray(np.ascontiguousarray(labels).data).translate(table)
    return np.frombuffer(translated, np.uint8).reshape(labels.shape)
