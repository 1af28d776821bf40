"""What the formats that store named shapes, and not masks, have in common."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from eadnet.datasets.classes.class_files import read_tool_classes
from eadnet.datasets.classes.class_list import (
    BACKGROUND,
    IGNORED,
    ClassEntry,
    ClassList,
    get_class_key,
    merge_class_lists,
    parse_class_name,
)
from eadnet.datasets.dataset import normalize_class_name
from eadnet.datasets.files import File, parse_directory, read_json, wrap_parse_errors
from eadnet.datasets.formats.label_files import UNKNOWN_JSON
from eadnet.datasets.formats.raster import Canvas
from eadnet.datasets.image_index import ImageIndex
from eadnet.datasets.index import (
    AnnotatedImage,
    Annotation,
    DatasetIndex,
    ImportContext,
    check_label_size,
)
from eadnet.datasets.problems import Problem, group_problems, make_error, make_warning
from eadnet.datasets.values import BOX, Values
from eadnet.errors import DataError
from eadnet.media.formats import IMAGE_SUFFIXES

SPECIAL_SHAPE_NAMES = {0: "no shape", BOX: "box"}


@dataclass(frozen=True, slots=True)
class SingleImageFile:
    """The base of an annotation that has a file of its own, which is parsed on demand."""

    path: str
    values: Mapping[Any, int] = field(repr=False)
    """The painted value of each class, by the name or number that the file uses."""

    @property
    def file(self) -> str:
        return self.path


@dataclass(frozen=True, slots=True)
class MultiImageEntry:
    """The base of an annotation that is one of many in its file. Subclasses draw the shapes."""

    FORMAT_NAME: ClassVar[str]

    path: str
    image_name: str
    size_hw: tuple[int, int] | None
    """The image's size according to the file."""
    shapes_json: str
    """A list of shapes. As text it takes a tenth of the memory."""

    @property
    def file(self) -> str:
        return f"{self.path} ({self.image_name})"

    def read_values(self, size_hw: tuple[int, int]) -> Values:
        check_label_size(self.file, self.size_hw or size_hw, size_hw)
        canvas = Canvas(size_hw)
        with wrap_parse_errors(self.file, self.FORMAT_NAME):
            self.draw_shapes(canvas, json.loads(self.shapes_json))
        return canvas.get_values()

    def draw_shapes(self, canvas: Canvas, shapes: list[Any]) -> None:
        raise NotImplementedError


def make_shape_classes(names: Mapping[int, str], origin: str) -> ClassList:
    """Return the classes for `names` by painted value. Value 0 is the background."""
    entries = [ClassEntry(BACKGROUND, 0)]
    for value, name in names.items():
        entries.append(ClassEntry(BACKGROUND if get_class_key(name) == BACKGROUND else name, value))
    return ClassList([*entries, ClassEntry(IGNORED, BOX)], origin)


def select_label_files(context: ImportContext, format_name: str) -> list[File]:
    """Return the files of a format. `--masks` gives the start of their names."""
    prefix = context.options.masks or ""
    files = [file for file in context.label_files[format_name] if file[1].startswith(prefix)]
    if not files:
        raise DataError(f"{context.tree.root}: it holds no {format_name} file named {prefix}*.")
    return files


class ShapeIndexBuilder:
    """Collects the classes, images and problems of label files into a DatasetIndex."""

    def __init__(self, context: ImportContext, layout: str) -> None:
        self.values: dict[str, int] = {}
        """The painted value of each class name. Annotations share this mapping."""
        self.problems: list[Problem] = []
        self.files_with_lines: dict[str, None] = {}
        self._context, self._tree, self._layout = context, context.tree, layout
        self._splits: dict[str | None, list[AnnotatedImage]] = defaultdict(list)
        self._annotation_files: dict[str, str] = {}
        self._label_files: list[File] = []
        self._unlisted_names: set[str] = set()
        self._images = ImageIndex()
        for file in self._tree.find_files(IMAGE_SUFFIXES):
            self._images.add_image(file)

    @contextmanager
    def read_file(self, file: File) -> Iterator[str]:
        """Yield the path of a label file. A failure to parse it becomes one of `problems`."""
        self._label_files.append(file)
        path = self._tree.get_path(*file)
        try:
            with wrap_parse_errors(path, self._layout):
                yield path
        except _DuplicateLabelsError:
            raise
        except DataError as cause:
            self.problems.append(make_error(cause))

    def add_class(self, name: object, *, is_listed: bool = False) -> int:
        """Return the value for `name`. Listed classes keep their order, and the rest are sorted."""
        name = parse_class_name(name)
        if name not in self.values and not is_listed:
            self._unlisted_names.add(name)
        return self.values.setdefault(name, len(self.values) + 1)

    def find_images(self, stored_path: str, file: File, split: str | None = None) -> list[str]:
        """Return the paths of up to two images that `stored_path` in `file` could refer to."""
        split = split or parse_directory(file[0]).split
        candidates = self._images.find_candidates(stored_path, file, split)
        return [self._tree.get_path(*image) for image in candidates[:2]]

    def add_image(
        self, stored_path: str, file: File, annotation: Annotation, split: str | None = None
    ) -> None:
        """Pair `annotation` with the image at `stored_path`, as the label file `file` stores it."""
        paths = self.find_images(stored_path, file, split)
        if len(paths) == 1:
            self.add_pair(AnnotatedImage(paths[0], annotation), file, split)
        else:
            cause = f"could be {' or '.join(paths)}" if paths else "is missing"
            self.problems.append(make_error(f"{annotation.path}: its image {stored_path} {cause}."))

    def add_pair(self, image: AnnotatedImage, file: File, split: str | None = None) -> None:
        if first_file := self._annotation_files.get(image.image_file):
            raise _DuplicateLabelsError(
                f"{image.image_file} is labeled twice, in {first_file} and in "
                f"{image.annotation.file}. To choose among files, give the start of their names "
                "with --masks."
            )
        self._annotation_files[image.image_file] = image.annotation.file
        self._splits[split or parse_directory(file[0]).split].append(image)

    def build_index(self, extra_files: Iterable[str] = ()) -> DatasetIndex:
        """Return the index. `extra_files` were read too, such as a tool's list of classes."""
        listed_names = [name for name in self.values if name not in self._unlisted_names]
        unlisted_names = sorted(self._unlisted_names, key=_get_sort_key)
        names = {self.values[name]: name for name in listed_names + unlisted_names}
        classes = make_shape_classes(names, f"the {self._layout} files")
        used_files = [*(self._tree.get_path(*file) for file in self._label_files), *extra_files]
        if not listed_names and not self._context.user_classes.origin:
            tool_classes = read_tool_classes(self._tree, ("labels.txt", "class_names.txt"))
            classes = merge_class_lists(classes, tool_classes, is_shapes=True)
            used_files += tool_classes.files
        return DatasetIndex(
            self._layout,
            self._splits,
            classes,
            [*self.problems, *self._check_unknown_json(), *self._list_warnings()],
            shape_names=SPECIAL_SHAPE_NAMES | names,
            used_files=used_files,
        )

    def _check_unknown_json(self) -> Iterator[Problem]:
        """A label file may be too damaged to show its format."""
        directories = {directory for directory, _ in self._label_files}
        for file in self._context.label_files[UNKNOWN_JSON]:
            if file[0] in directories or re.search("annot|instances|coco", file[1].lower()):
                try:
                    read_json(self._tree.get_path(*file))
                except DataError as cause:
                    yield make_error(cause)

    def _list_warnings(self) -> Iterator[Problem]:
        spelling_counts = Counter(map(normalize_class_name, self.values))
        if merged := [n for n in self.values if spelling_counts[normalize_class_name(n)] > 1]:
            yield make_warning(f"Labels that differ only in case are merged: {sorted(merged)}.")
        warning = make_warning("Files with points or lines, which have no area")
        yield from group_problems(warning, self.files_with_lines)


class _DuplicateLabelsError(DataError):
    """Stops reading at once, since every image of the second file would repeat it."""


def _get_sort_key(name: str) -> tuple[str, str]:
    """Sort alphabetically, with the lower-case spelling of a name first."""
    return normalize_class_name(name), name.swapcase()
