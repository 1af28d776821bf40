"""Telling a labeled directory's masks, and eadnet's own results, from the images to segment."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from eadnet.errors import ImageError
from eadnet.files import DirectoryListing
from eadnet.media.images import read_bands
from eadnet.media.saving import is_prediction

RESULT_DIRECTORY_NAMES = ("labels", "overlays", "confidence")

_MASK_WORDS = (
    "mask|label|labelid|labeltrainid|annotation|annot|ann|gt|gtfine|gtcoarse|groundtruth|seg|"
    "segmentation|segmentationclass|segmentationobject|semantic|trimap|target|labeledapproved"
)
_IMAGE_WORDS = "image|img|jpegimage|leftimg8bit|rgb|sat|photo|frame"
_MASK_DIRECTORY = re.compile(
    rf"(?:^|[\W\d_]|train|val|test)(?:{_MASK_WORDS})s?(?:png|raw|aug|visualization)?(?![a-z])"
)
_IMAGE_DIRECTORY = re.compile(rf"(?:^|[\W\d_])(?:{_IMAGE_WORDS})s?(?![a-z])")
_MASK_TAG = re.compile(
    rf"[-_. ]gt(?:fine|coarse)_\w+$|[-_. ](?:(?:{_MASK_WORDS})s?|[lmp])$|^(?:{_MASK_WORDS})s?[-_ ]?"
)
_IMAGE_TAG = re.compile(rf"[-_. ](?:{_IMAGE_WORDS})$|^(?:{_IMAGE_WORDS})[-_ ]?")
_LAST_TOKEN = re.compile(r"[-_. ][^-_. ]+$")
_MAX_MASK_VALUE_COUNT = 32


def find_result_directories(listing: DirectoryListing) -> list[str]:
    """Return the names of the subdirectories in `listing` that `eadnet predict` wrote."""
    names = [name for name in listing.directory_names if name in RESULT_DIRECTORY_NAMES]
    # The results for videos can be overlays alone.
    if listing.parts and listing.directory_names == ["overlays"]:
        paths = filter(Path.is_file, (listing.path / "overlays").rglob("[!.]*"))
        return names if all(path.suffix == ".mp4" for path in paths) else []
    return names if "labels" in names and _contains_predictions(listing.path / "labels") else []


def find_masks(paths: Sequence[Path], root: Path) -> set[Path]:
    """Return those of the image files `paths`, all below `root`, that label another of them.

    A name alone never makes a file a mask: it must also pair with an image by its stem.
    """
    by_directory: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        by_directory[path.parent].append(path)
    mask_directories = {path for path in by_directory if _is_mask_directory(path.relative_to(root))}
    image_keys = _get_image_keys([path for path in paths if path.parent not in mask_directories])
    masks: set[Path] = set()
    for directory, files in by_directory.items():
        if directory in mask_directories and any(_get_mask_keys(f) & image_keys for f in files):
            masks.update(files)
        else:
            masks.update(_find_tagged_masks(files, image_keys), _find_masks_beside_jpegs(files))
    return masks


def _contains_predictions(directory: Path) -> bool:
    try:
        first = next(filter(Path.is_file, directory.rglob("*.png")), None)
        return first is not None and is_prediction(first)
    except OSError:
        return False


def _is_mask_directory(relative_path: Path) -> bool:
    """The innermost directory whose name refers to masks or to images decides."""
    for name in reversed(relative_path.parts):
        if _MASK_DIRECTORY.search(name.lower()):
            return True
        if _IMAGE_DIRECTORY.search(name.lower()):
            return False
    return False


def _get_image_keys(paths: Sequence[Path]) -> set[str]:
    stems = {path.stem.lower() for path in paths}
    return stems | {_IMAGE_TAG.sub("", stem) for stem in stems}


def _get_mask_keys(path: Path) -> set[str]:
    stem = path.stem.lower()
    return {stem, _MASK_TAG.sub("", stem), _LAST_TOKEN.sub("", stem)}


def _find_tagged_masks(files: Sequence[Path], image_keys: set[str]) -> list[Path]:
    """Return the files such as `a_mask.png` for which an image such as `a.jpg` exists."""
    keys = {path: _MASK_TAG.sub("", path.stem.lower()) for path in files}
    tagged = {path: key for path, key in keys.items() if key != path.stem.lower()}
    if not tagged:
        return []
    sibling_keys = _get_image_keys(files)
    return [path for path, key in tagged.items() if key in image_keys or key in sibling_keys]


def _find_masks_beside_jpegs(files: Sequence[Path]) -> list[Path]:
    """Return the PNGs such as `a.png` or `a_weeds.png` beside `a.jpg`, if they hold class ids."""
    jpeg_stems = {path.stem.lower() for path in files if path.suffix.lower() in (".jpg", ".jpeg")}
    if not jpeg_stems:
        return []
    pngs = [path for path in files if path.suffix.lower() == ".png"]
    return [path for path in pngs if _get_mask_keys(path) & jpeg_stems and _has_class_ids(path)]


def _has_class_ids(path: Path) -> bool:
    try:
        values = read_bands(path)
    except ImageError:
        return False
    return values.shape[2] == 1 and len(np.unique(values[::4, ::4])) <= _MAX_MASK_VALUE_COUNT
