"""Cityscapes, as its two archives unpack, and other data that is exported in its layout."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from eadnet.datasets.classes.class_files import read_tool_classes
from eadnet.datasets.classes.class_list import IGNORED, ClassEntry, ClassList
from eadnet.datasets.dataset import IGNORE
from eadnet.datasets.files import File, FileTree, get_stem, parse_directory
from eadnet.datasets.index import AnnotatedImage, DatasetIndex, ImportContext
from eadnet.datasets.mask_files import MaskFile
from eadnet.datasets.problems import group_problems, make_error, make_warning
from eadnet.datasets.values import Values
from eadnet.errors import DataError
from eadnet.media.formats import IMAGE_SUFFIXES
from eadnet.model.colors import Color

LAYOUT = "Cityscapes"

LABELS = (
    *("unlabeled", "ego vehicle", "rectification border", "out of roi", "static", "dynamic"),
    *("ground", "road", "sidewalk", "parking", "rail track", "building", "wall", "fence"),
    *("guard rail", "bridge", "tunnel", "pole", "polegroup", "traffic light", "traffic sign"),
    *("vegetation", "terrain", "sky", "person", "rider", "car", "truck", "bus", "caravan"),
    *("trailer", "train", "motorcycle", "bicycle"),
)
"""Names by the id that the masks and the benchmark's server use."""

SCORED: dict[str, Color] = {
    "road": (128, 64, 128),
    "sidewalk": (244, 35, 232),
    "building": (70, 70, 70),
    "wall": (102, 102, 156),
    "fence": (190, 153, 153),
    "pole": (153, 153, 153),
    "traffic light": (250, 170, 30),
    "traffic sign": (220, 220, 0),
    "vegetation": (107, 142, 35),
    "terrain": (152, 251, 152),
    "sky": (70, 130, 180),
    "person": (220, 20, 60),
    "rider": (255, 0, 0),
    "car": (0, 0, 142),
    "truck": (0, 0, 70),
    "bus": (0, 60, 100),
    "train": (0, 80, 100),
    "motorcycle": (0, 0, 230),
    "bicycle": (119, 11, 32),
}

_IMAGE_TAG = "_leftImg8bit"
_ID_TAG, _TRAIN_ID_TAG = "_gtFine_labelIds", "_gtFine_labelTrainIds"
_OTHER_DOWNLOADS = {"train_extra", "demoVideo", "leftImg8bit_sequence"}
_OFFICIAL_NAME_PATTERN = rf".*[a-z]_\d+_\d+{_IMAGE_TAG}\.\w+"

_FrameKey = tuple[str | None, str, str]
"""A split, a frame's name and, if that name repeats, its directory's name."""


@dataclass(frozen=True, slots=True)
class _WithheldLabels:
    """The test labels are not published, so their void masks need not exist."""

    path: str

    @property
    def file(self) -> str:
        return self.path

    def read_values(self, size_hw: tuple[int, int]) -> Values:
        return np.full(size_hw, IGNORE, np.uint8)


def detect_format(context: ImportContext) -> bool:
    tree = context.tree
    if _find_frames(tree, _ID_TAG) or _find_frames(tree, _TRAIN_ID_TAG):
        return True
    has_directories = any({"leftImg8bit", "gtFine"}.intersection(d) for d in tree.directories)
    return has_directories and bool(_find_frames(tree, _IMAGE_TAG))


def read_index(context: ImportContext) -> DatasetIndex:
    tree = context.tree
    mask_tag = _ID_TAG if _find_frames(tree, _ID_TAG) else _TRAIN_ID_TAG
    tool_classes = read_tool_classes(tree)
    is_tool_list_custom = _has_custom_names(tool_classes)
    if is_tool_list_custom or _has_custom_names(context.user_classes):
        index = _pair_frames(tree, mask_tag, has_unlabeled_test=False)
        classes = tool_classes if is_tool_list_custom else ClassList()
        return replace(index, layout="Cityscapes layout, own classes", classes=classes)
    index = _pair_frames(tree, mask_tag, has_unlabeled_test=True)
    index = replace(index, classes=_make_standard_classes(mask_tag))
    first_image = next(iter(index.splits.values()))[0]
    if re.fullmatch(_OFFICIAL_NAME_PATTERN, first_image.image_file):
        license_name = "Cityscapes terms: non-commercial use"
        return replace(index, credit="Cityscapes (Cordts and others)", license=license_name)
    message = "The directories are named as Cityscapes', so its classes are assumed."
    warning = make_warning(f"{message} If yours differ, list them in classes.txt.")
    return replace(index, problems=[*index.problems, warning])


def _has_custom_names(classes: ClassList) -> bool:
    """Return whether `classes` lacks any of Cityscapes' classes, in any spelling."""

    def simplify(name: str) -> str:
        return re.sub("[^a-z]", "", name.lower())

    names = {simplify(entry.name) for entry in classes.entries}
    return bool(names) and not names.issuperset(map(simplify, SCORED))


def _make_standard_classes(mask_tag: str) -> ClassList:
    names = LABELS if mask_tag == _ID_TAG else SCORED
    entries = [
        ClassEntry(name, value, SCORED[name])
        if name in SCORED
        else ClassEntry(IGNORED, value, original_name=name)
        for value, name in enumerate(names)
    ]
    return ClassList(entries, LAYOUT)


def _pair_frames(tree: FileTree, mask_tag: str, *, has_unlabeled_test: bool) -> DatasetIndex:
    images, masks = _find_frames(tree, _IMAGE_TAG), _find_frames(tree, mask_tag)
    splits: dict[str | None, list[AnnotatedImage]] = defaultdict(list)
    unlabeled = []
    for key, file in images.items():
        path, split = tree.get_path(*file), key[0]
        if key in masks:
            splits[split].append(AnnotatedImage(path, MaskFile(tree.get_path(*masks.pop(key)))))
        elif split == "test" and has_unlabeled_test:
            splits[split].append(AnnotatedImage(path, _WithheldLabels(path)))
        else:
            unlabeled.append(path)
    if not splits or (unlabeled and list(splits) == ["test"]):
        raise DataError(
            f"{tree.root}: Cityscapes needs *{_IMAGE_TAG}.png and *{_ID_TAG}.png or "
            f"*{_TRAIN_ID_TAG}.png. Give a directory that holds both leftImg8bit and gtFine, at "
            "any depth."
        )
    orphans = (tree.get_path(*file) for key, file in masks.items() if key[0] in splits)
    problems = group_problems(make_error("Images that have no mask"), unlabeled)
    problems += group_problems(make_error("Masks that have no image"), orphans)
    return DatasetIndex(
        LAYOUT,
        splits,
        ClassList(),
        problems,
        has_unlabeled_test=has_unlabeled_test,
        skip_reasons=_explain_other_files(tree, mask_tag),
    )


def _explain_other_files(tree: FileTree, mask_tag: str) -> dict[str, str]:
    reason = f"Cityscapes is read from the finely labeled images and *{mask_tag}.png"
    return {
        tree.get_path(directory, name): reason
        for directory, name in tree.find_files(IMAGE_SUFFIXES)
        if re.search("_gtFine_|_gtCoarse_", name) or _OTHER_DOWNLOADS.intersection(directory)
    }


def _find_frames(tree: FileTree, tag: str) -> dict[_FrameKey, File]:
    """Return the files of the finely labeled set whose stems end with `tag`."""
    files_by_frame = defaultdict(list)
    for directory, name in tree.find_files(IMAGE_SUFFIXES):
        stem = get_stem(name)
        if stem.endswith(tag) and not _OTHER_DOWNLOADS.intersection(directory):
            split = parse_directory(directory).split
            files_by_frame[split, stem.removesuffix(tag)].append((directory, name))
    frames = {}
    for (split, frame), files in files_by_frame.items():
        # A copy elsewhere, such as an earlier submission, yields to the one in the usual directory.
        files = [file for file in files if tag.split("_")[1] in file[0]] or files
        for directory, name in files:
            qualifier = directory[-1] if len(files) > 1 and directory else ""
            frames[split, frame, qualifier] = directory, name
    return frames
