"""Ultralytics: a data.yaml, with a text file of polygons or a mask for each image."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from eadnet.datasets.classes.class_files import USER_FILE_NAME, read_tool_classes
from eadnet.datasets.classes.class_list import IGNORED, ClassEntry, ClassList
from eadnet.datasets.dataset import SPLITS
from eadnet.datasets.files import (
    FileTree,
    get_stem,
    get_suffix,
    list_tree,
    parse_directory,
    read_text,
    wrap_parse_errors,
)
from eadnet.datasets.formats.raster import Points, draw_outlined_polygon, parse_points
from eadnet.datasets.formats.shapes import SPECIAL_SHAPE_NAMES, SingleImageFile, make_shape_classes
from eadnet.datasets.formats.ultralytics_yaml import DataYaml, read_data_yaml
from eadnet.datasets.image_index import normalize_file_name, remove_upload_prefix
from eadnet.datasets.index import AnnotatedImage, Annotation, DatasetIndex, ImportContext
from eadnet.datasets.mask_files import MaskFile
from eadnet.datasets.problems import Problem, group_problems, make_error, make_warning
from eadnet.datasets.values import BOX, Values
from eadnet.errors import DataError
from eadnet.files import walk_directories
from eadnet.media.formats import IMAGE_SUFFIXES

YAML_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True, slots=True)
class _PolygonFile(SingleImageFile):
    """A class and a polygon on each line. Smaller polygons go on top."""

    exists: bool = True
    """If false, `path` is that of the image, which is all background."""

    def read_values(self, size_hw: tuple[int, int]) -> Values:
        canvas = Image.new("I", size_hw[::-1])
        draw, polygons = ImageDraw.Draw(canvas), []
        for number, line in enumerate(read_text(self.path).split("\n") if self.exists else (), 1):
            if line.strip():
                with wrap_parse_errors(f"{self.path}, line {number}", "YOLO labels"):
                    value, points = self._parse_line(line, size_hw)
                if len(points) == 2:
                    center, extent = points
                    draw.rectangle((*center - extent / 2, *center + extent / 2), BOX)
                else:
                    polygons.append((points, value))
        for points, value in sorted(polygons, key=lambda pair: -_compute_area(pair[0])):
            draw_outlined_polygon(canvas, points, value)
        return np.asarray(canvas)

    def _parse_line(self, line: str, size_hw: tuple[int, int]) -> tuple[int, Points]:
        class_number, *numbers = map(float, line.split())
        if class_number not in self.values:
            raise ValueError(f"there is no class {class_number:g} among the names")
        if len(numbers) < 4 or len(numbers) % 2:
            raise ValueError(f"{len(numbers)} numbers are not the corners of a polygon")
        fractions = np.array(numbers).reshape(-1, 2)
        has_negative_extent = len(fractions) == 2 and fractions[1].min() < 0
        if has_negative_extent or not (np.abs(fractions - 0.5) < 1).all():
            raise ValueError("coordinates must be fractions of the image's size, from 0 to 1")
        points = (fractions * size_hw[::-1]).round(1)  # Files keep only a few digits.
        return self.values[int(class_number)], parse_points(points, size_hw)


def _compute_area(points: Points) -> float:
    x, y = points.T
    return abs(float(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2


def detect_format(context: ImportContext) -> bool:
    files = [(directory, name.lower()) for directory, name in context.tree.find_files({".txt"})]
    has_labels = any("labels" in directory and name != USER_FILE_NAME for directory, name in files)
    has_class_list = any(name == USER_FILE_NAME for _, name in files)
    return (has_labels and has_class_list) or bool(find_yaml_files(context.tree))


def find_yaml_files(tree: FileTree) -> list[Path]:
    paths = (Path(tree.get_path(*file)) for file in tree.find_files(YAML_SUFFIXES))
    return list(filter(_is_data_yaml, paths))


def _is_data_yaml(path: Path) -> bool:
    """Decide by the keys alone, so that a damaged file is found and its error reported."""
    with wrap_parse_errors(str(path), "YAML"):
        content = path.read_bytes().replace(b"\0", b"").lower()
    keys = set(re.findall(rb"\b(\w+)[\"' ]*:", content))
    has_splits = bool(keys & {b"train", b"val", b"valid", b"test"})
    return has_splits and (b"names" in keys or path.stem.lower() == "data")


def _read_config(context: ImportContext) -> DataYaml:
    """Read the YAML file, or make its equivalent from classes.txt and the `images` directories."""
    tree = context.tree
    paths = [context.yaml_file] if context.yaml_file else find_yaml_files(tree)
    if len(paths) > 1:
        raise DataError(f"{paths[0]} and {paths[1]} both describe the data. Give one as DATA.")
    if paths:
        return read_data_yaml(paths[0])
    entries = context.user_classes.entries or read_tool_classes(tree, [USER_FILE_NAME]).entries
    if not entries:
        raise DataError(f"{tree.root}: it has no data.yaml or {USER_FILE_NAME} to name classes.")
    splits = defaultdict(list)
    for directory, name in tree.find_files(IMAGE_SUFFIXES):
        if "images" in directory:
            splits[parse_directory(directory).split or "train"].append("/".join((*directory, name)))
    names = {entry.value or 0: entry.name for entry in entries}
    return DataYaml(tree.root / USER_FILE_NAME, names, splits)


def read_index(context: ImportContext) -> DatasetIndex:
    config = _read_config(context)
    lister = _ImageLister(config)
    split_by_image = lister.list_images()
    masks_directory = context.options.masks or config.masks_directory
    # Ultralytics uses a directory named masks even if the YAML file does not mention it.
    finder = _LabelFinder(split_by_image, masks_directory or "masks", IMAGE_SUFFIXES)
    has_masks = bool(masks_directory or finder.label_files)
    if not has_masks:
        finder = _LabelFinder(split_by_image, "labels", {".txt"})
    if split_by_image and not finder.label_files:
        directory = finder.get_label_directory(min(split_by_image))
        raise DataError(f"{config.path}: no image has labels. Looked in {directory} and the like.")
    index = _pair_labels(config, split_by_image, finder.label_files, has_masks)
    problems = [*lister.problems, *index.problems]
    if not lister.has_lists:  # A list may leave images out on purpose.
        problems += group_problems(make_error("Label files that have no image"), finder.orphans)
    return replace(
        index,
        problems=problems,
        credit=config.credit,
        license=config.license,
        used_files=[str(config.path), *lister.list_files],
        has_final_splits=config.path.name != USER_FILE_NAME,
    )


def _pair_labels(
    config: DataYaml, split_by_image: dict[str, str], label_files: dict[str, str], has_masks: bool
) -> DatasetIndex:
    labeled_splits = {split_by_image[image] for image in label_files}
    values = {number: value for value, number in enumerate(config.names, 1)}
    splits: dict[str | None, list[AnnotatedImage]] = defaultdict(list)
    empty, unlabeled = [], []
    for image, split in split_by_image.items():
        annotation: Annotation
        if path := label_files.get(image):
            annotation = MaskFile(path) if has_masks else _PolygonFile(path, values)
        elif has_masks or split not in labeled_splits:
            unlabeled.append(image)
            continue
        else:
            annotation = _PolygonFile(image, values, exists=False)
            empty.append(image)
        splits[split].append(AnnotatedImage(image, annotation))
    problems = group_problems(make_warning("Images that have no labels are left out"), unlabeled)
    warning = make_warning("Images with no label file, which means all background")
    problems += group_problems(warning, empty)
    if has_masks:
        return DatasetIndex("Ultralytics masks", splits, _make_mask_classes(config), problems)
    names = {values[number]: name for number, name in config.names.items()}
    classes = make_shape_classes(names, str(config.path))
    shape_names = SPECIAL_SHAPE_NAMES | {value: str(number) for number, value in values.items()}
    return DatasetIndex("Ultralytics polygons", splits, classes, problems, shape_names=shape_names)


class _ImageLister:
    """Resolves the directories, images and list files that a YAML file names."""

    def __init__(self, config: DataYaml) -> None:
        self.problems: list[Problem] = []
        self.list_files: list[str] = []
        self.has_lists = False
        self._config = config
        self._guesses: dict[Path, str] = {}
        self._stored_paths: dict[Path, str] = {}

    def list_images(self) -> dict[str, str]:
        """Return each image's split. One that is in two splits stays in the first."""
        config, repeated = self._config, []
        entries: dict[str, tuple[str, str]] = {}
        for split in SPLITS:
            for stored_path in config.splits.get(split, ()):
                for image in self._list_entry(stored_path, split):
                    _, first_split = entries.setdefault(os.path.abspath(image), (image, split))  # noqa: PTH100
                    repeated += [image] * (first_split != split)
        if entries and not config.stated_root.is_dir():
            message = f"{config.path}: its path {config.base_path} does not exist"
            self.problems.append(make_warning(f"{message}, so the data beside the file is read."))
        for message, files in (
            ("Images in two splits are kept in the first", repeated),
            ("Paths that do not exist, for which a namesake is read", self._guesses.values()),
        ):
            self.problems += group_problems(make_warning(message), files)
        return dict(entries.values())

    def _list_entry(self, stored_path: str, split: str) -> Iterator[str]:
        path = self._locate(stored_path, None)
        if path is None:
            # Roboflow lists these three directories even if a split is empty.
            is_optional = split == "test" or stored_path == "../valid/images"
            message = f"{self._config.path}: its {split} path {stored_path} is missing."
            self.problems.append(make_warning(message) if is_optional else make_error(message))
        elif path.is_dir():
            tree = list_tree(path)
            yield from (tree.get_path(*file) for file in tree.find_files(IMAGE_SUFFIXES))
        elif get_suffix(path.name) in IMAGE_SUFFIXES:
            self.has_lists |= self._config.path.name != USER_FILE_NAME
            yield str(path)
        else:
            yield from self._read_list(path)

    def _read_list(self, path: Path) -> Iterator[str]:
        self.has_lists = True
        self.list_files.append(str(path))
        for line in filter(None, map(str.strip, read_text(path).split("\n"))):
            if image := self._locate(line, path.parent):
                yield str(image)
            else:
                self.problems.append(make_error(f"{path}: its image {line} is missing."))

    def _locate(self, stored_path: str, list_directory: Path | None) -> Path | None:
        """A guess is refused if another stored path leads to the same file, as from two sites."""
        path = self._config.locate(stored_path, list_directory)
        is_guess = path is None
        path = path or self._config.guess_location(stored_path)
        if path is None:
            return None
        is_first = self._stored_paths.setdefault(path, stored_path) == stored_path
        if not is_first and (is_guess or path in self._guesses):
            raise DataError(
                f"{self._config.path}: both {self._stored_paths[path]} and {stored_path} would be "
                f"read as {path}, because one of them does not exist. Correct the paths."
            )
        if is_guess and not stored_path.startswith("data/"):  # CVAT adds this prefix.
            self._guesses[path] = f"{stored_path} as {path}"
        return path


class _LabelFinder:
    """Finds each image's label file, in the directory that mirrors its last `images` directory."""

    def __init__(self, images: Iterable[str], directory_name: str, suffixes: Collection[str]):
        self.label_files: dict[str, str] = {}
        self.orphans: list[str] = []
        self._directory_name, self._suffixes = directory_name, suffixes
        images_by_directory = defaultdict(list)
        for image in images:
            images_by_directory[self.get_label_directory(image)].append(image)
        for directory, directory_images in images_by_directory.items():
            self._match_directory(directory, directory_images)

    def get_label_directory(self, image: str) -> str:
        """Without an `images` directory, text files lie beside the images."""
        parts = list(Path(image).parts[:-1])
        if "images" in parts:
            parts[-1 - parts[::-1].index("images")] = self._directory_name
        elif ".txt" not in self._suffixes:
            parts.append(self._directory_name)
        return str(Path(*parts))

    def _match_directory(self, directory: str, images: list[str]) -> None:
        names = next(walk_directories(Path(directory))).file_names
        names = [
            n for n in names if get_suffix(n) in self._suffixes and n.lower() != USER_FILE_NAME
        ]
        by_stem = {get_stem(name): name for name in names}
        if len(by_stem) < len(names):
            name = next(name for name in names if by_stem[get_stem(name)] != name)
            other_name = by_stem[get_stem(name)]
            raise DataError(f"{directory}: {name} and {other_name} label one image. Remove one.")
        stems = {image: get_stem(image.rpartition(os.sep)[2]) for image in images}
        exact_stems = set(stems.values())
        by_key = {_normalize_stem(s): name for s, name in by_stem.items() if s not in exact_stems}
        unused = dict.fromkeys(names)
        for image, stem in stems.items():
            if matched := by_stem.get(stem) or by_key.pop(_normalize_stem(stem), None):
                self.label_files[image] = f"{directory}{os.sep}{matched}"
                unused.pop(matched, None)
        self.orphans += [f"{directory}{os.sep}{name}" for name in unused]


def _normalize_stem(stem: str) -> str:
    return remove_upload_prefix(normalize_file_name(stem))


def _make_mask_classes(config: DataYaml) -> ClassList:
    mapping, entries = config.label_mapping, []
    for number, name in config.names.items():
        entries += [ClassEntry(name, value) for value in mapping if mapping[value] == number]
        entries.append(ClassEntry(name, None if number in mapping else number))
    for value, target in mapping.items():
        if target is None:
            entries.append(ClassEntry(IGNORED, value))
        elif target not in config.names:
            raise DataError(f"{config.path}: label_mapping leads to class {target}, with no name.")
    return ClassList(entries, config.path)
