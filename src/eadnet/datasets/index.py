"""The interface of a format reader: it receives an ImportContext and returns a DatasetIndex."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from eadnet.datasets.classes.class_list import ClassList
from eadnet.datasets.dataset import DataOptions
from eadnet.datasets.files import File, FileTree
from eadnet.datasets.problems import Problem
from eadnet.datasets.values import Values
from eadnet.errors import DataError


@dataclass(frozen=True)
class ImportContext:
    """The files to read, and the user's options."""

    tree: FileTree
    options: DataOptions
    user_classes: ClassList
    """The content of classes.txt or of `options.classes`. It is empty if there is neither."""
    label_files: Mapping[str, list[File]]
    """The JSON and XML files of each format. The list is empty for any other key."""
    yaml_file: Path | None = None
    """The Ultralytics YAML file, if the user gave one instead of a directory."""
    thread_count: int | None = None


class Annotation(Protocol):
    """The labels of one image, as its tool stored them. Implementations must be picklable."""

    @property
    def path(self) -> str:
        """The label file's path."""

    @property
    def file(self) -> str:
        """`path` for messages, with the image's name if the file labels several images."""

    def read_values(self, size_hw: tuple[int, int]) -> Values:
        """Return the (H, W) values for an upright image of `size_hw`."""


@dataclass(frozen=True, slots=True)
class AnnotatedImage:
    image_file: str
    annotation: Annotation

    def read_values(self, size_hw: tuple[int, int]) -> Values:
        values = self.annotation.read_values(size_hw)
        check_label_size(self.annotation.file, (values.shape[0], values.shape[1]), size_hw)
        return values


def check_label_size(file: str, labels_hw: tuple[int, int], image_hw: tuple[int, int]) -> None:
    """Raise DataError unless the sizes are equal. Labels are never resized to fit."""
    labels_hw = int(labels_hw[0]), int(labels_hw[1])  # Some scripts write numbers as text.
    if labels_hw != image_hw:
        hint = " Were they drawn without the image's EXIF rotation?"
        raise DataError(
            f"{file}: the labels' size is {labels_hw[1]}x{labels_hw[0]}, but the upright image's "
            f"is {image_hw[1]}x{image_hw[0]}.{hint if labels_hw == image_hw[::-1] else ''}"
        )


Splits = Mapping[str | None, Sequence[AnnotatedImage]]
"""Images by split. The key None holds those that the files assign to no split."""


@dataclass(frozen=True)
class DatasetIndex:
    """The images, annotations and classes of a data set. No image has been opened yet."""

    layout: str
    splits: Splits
    classes: ClassList
    problems: Sequence[Problem] = ()
    credit: str = ""
    license: str = ""
    shape_names: Mapping[int, str] = field(default_factory=dict)
    """For formats that store shapes: the files' own id or name for each painted value."""
    has_unlabeled_test: bool = False
    """Whether this is a benchmark that withholds the labels of its test split."""
    has_final_splits: bool = False
    """Whether the format states the splits, so that list files and names do not apply."""
    used_files: Sequence[str] = ()
    """The files that were read, other than images and annotations."""
    skip_reasons: Mapping[str, str] = field(default_factory=dict)
    """Why each of these files is not read, where that needs no warning."""
