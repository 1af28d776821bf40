"""Step 5: give every image one split, and check that held-out images are really held out."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from eadnet.datasets import duplicates
from eadnet.datasets.dataset import SPLITS
from eadnet.datasets.duplicates import THUMBNAIL_SIDE, Thumbnails, get_frame_name
from eadnet.datasets.files import FileTree, get_stem, parse_directory, split_path
from eadnet.datasets.index import AnnotatedImage, Splits
from eadnet.datasets.problems import Problem, group_problems, make_warning
from eadnet.datasets.scan import ScannedImage, ScannedSplits
from eadnet.files import get_natural_sort_key

VALIDATION_FRACTION = 0.15

_MIN_VALIDATION_FRACTION = 0.05
"""Among a few videos, the hash may select none. Below this fraction, val takes the next one."""
_MAX_SAMPLE_DIRECTORY_SIZE = 4
"""A directory with at most this many images is named after its sample, as in `v17/0.png`."""
_MIN_VIDEO_FRAME_COUNT = 4
_MIN_NEIGHBOR_FRACTION = 0.1
"""Parts of one video that meet at a few frames, as in CamVid, are a sound split."""


def name_splits(splits: Splits) -> tuple[dict[str, Sequence[AnnotatedImage]], list[Problem]]:
    """Return the stated splits. Unassigned images are the training split, unless there is one."""
    named = {name: splits[name] for name in SPLITS if splits.get(name)}
    unassigned = splits.get(None, ())
    if unassigned and "train" not in named:
        return {"train": unassigned, **named}, []
    warning = make_warning("Images in none of the splits are left out")
    return named, group_problems(warning, (image.image_file for image in unassigned))


def assign_splits(
    splits: ScannedSplits, tree: FileTree, *, needs_val: bool, version: int
) -> tuple[ScannedSplits, list[Problem]]:
    """Check the stated `splits` and, with `needs_val`, move some training images to val.

    `version` is `DataOptions.split_version`.
    """
    problems = list(_check_leakage(splits))
    if needs_val and "train" in splits:
        scans = splits["train"]
        held_out, message = (
            _choose_val_version_1(scans) if version == 1 else _choose_val(scans, tree)
        )
        train = [scan for index, scan in enumerate(scans) if index not in held_out]
        splits = splits | {"train": train, "val": [scans[index] for index in sorted(held_out)]}
        problems.append(make_warning(_describe_val(len(held_out)) + message))
    return {name: splits[name] for name in SPLITS if splits.get(name)}, problems


def _describe_val(image_count: int) -> str:
    if not image_count:
        return "There is no validation split, and too few images to make one."
    return (
        f"There is no validation split, so val is {image_count:,} of the images, "
        "the same ones each time. `eval --split all` takes every image."
    )


def _stack_thumbnails(scans: Sequence[ScannedImage]) -> Thumbnails:
    content = b"".join(scan.thumbnail or bytes(THUMBNAIL_SIDE**2) for scan in scans)
    return np.frombuffer(content, np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)


def _check_leakage(splits: ScannedSplits) -> Iterator[Problem]:
    """Warn of held-out images that are copies of training images, or their video neighbors."""
    train_count = len(splits.get("train", ()))
    scans = [scan for name in SPLITS for scan in splits.get(name, ())]
    if not 0 < train_count < len(scans):
        return
    paths, thumbnails = [scan.image.image_file for scan in scans], _stack_thumbnails(scans)
    roots = duplicates.group_copies(paths, thumbnails).list_roots()
    copies = {index for index in range(train_count, len(scans)) if roots[index] < train_count}
    message = "Held-out images that are copies of a training frame, which inflates their scores"
    yield from group_problems(make_warning(message), (paths[index] for index in sorted(copies)))
    pairs = duplicates.find_video_neighbors(paths, thumbnails)
    neighbors = {max(pair) for pair in pairs if min(pair) < train_count <= max(pair)} - copies
    if len(neighbors) >= max(2, _MIN_NEIGHBOR_FRACTION * (len(scans) - train_count)):
        message = (
            "Held-out images next to a training frame of one video, which inflates their scores"
        )
        yield from group_problems(make_warning(message), (paths[i] for i in sorted(neighbors)))


def _hash_to_fraction(key: str) -> float:
    return int.from_bytes(hashlib.sha256(os.fsencode(key)).digest()[:6]) / 2**48


def _choose_val(scans: Sequence[ScannedImage], tree: FileTree) -> tuple[set[int], str]:
    """Return the indices of the validation images, and a remark for the user.

    Copies and frames of one video form a group. The name of a group's first image alone decides
    its split, so that adding or removing other groups does not move it. Val takes at most half of
    the images, and at least one group.
    """
    groups = sorted((_hash_to_fraction(key), group) for key, group in _group_images(scans, tree))
    held_out: set[int] = set()
    min_count = _MIN_VALIDATION_FRACTION * len(scans)
    for fraction, group in groups:
        fits = 2 * (len(held_out) + len(group)) <= len(scans)
        needs_video = len(held_out) < min_count and len(group) >= _MIN_VIDEO_FRAME_COUNT
        if fits and (fraction < VALIDATION_FRACTION or not held_out or needs_video):
            held_out.update(group)
    largest = max((group for _, group in groups), key=len)
    is_dominated = 2 * len(largest) > len(scans) and len(largest) > 1
    if not is_dominated or len(held_out) >= min_count:
        return held_out, ""
    largest.sort(key=lambda index: get_natural_sort_key(scans[index].image.image_file))
    held_out.update(largest[-max(1, round(VALIDATION_FRACTION * len(largest))) :])
    return held_out, (
        " Most images show one scene, so val is the end of that recording, and its score is higher "
        "than on new scenes. Label a second recording to measure those."
    )


def _group_images(scans: Sequence[ScannedImage], tree: FileTree) -> Iterator[tuple[str, list[int]]]:
    """Yield the key and the indices of each group of related images."""
    files = [tree.get_file(scan.image.image_file, scan.image.annotation.path) for scan in scans]
    paths = [os.sep.join((*directory, name)) for directory, name in files]  # noqa: PTH118
    thumbnails = _stack_thumbnails(scans)
    sets = duplicates.group_copies(paths, thumbnails)
    sets.merge_pairs(duplicates.find_derived_names(paths))
    neighbors = list(duplicates.find_video_neighbors(paths, thumbnails))
    sets.merge_pairs(neighbors)
    roots, groups = sets.list_roots(), defaultdict(list)
    for index, root in enumerate(roots):
        groups[root].append(index)
    link_counts = Counter(roots[index] for index, _ in neighbors)
    directory_sizes = Counter(directory for directory, _ in files)
    for root, group in groups.items():
        first = min(group, key=lambda index: _get_origin_sort_key(files[index][1], paths[index]))
        directory, name = files[first][0], get_frame_name(files[first][1])
        # These names repeat from directory to directory: image.jpg, v17/0.png, frame_000.png.
        is_generic = (
            not any(map(str.isdigit, get_stem(name)))
            or directory_sizes[directory] <= _MAX_SAMPLE_DIRECTORY_SIZE
            or link_counts[root] + 1 >= _MIN_VIDEO_FRAME_COUNT
        )
        yield (
            "/".join((*parse_directory(directory).group[-2:], name)) if is_generic else name,
            group,
        )


def _get_origin_sort_key(name: str, path: str) -> tuple[int, str, int, str]:
    """Sort originals before their copies, and early frames before later ones."""
    frame_name = get_frame_name(name)
    return len(frame_name), frame_name, path.count(os.sep), path


def _choose_val_version_1(scans: Sequence[ScannedImage]) -> tuple[set[int], str]:
    """Return release 0.4.0's validation images, by their paths below the common directory."""
    frames = [scan.image.image_file.partition(".rf.")[0] for scan in scans]
    common = os.path.commonpath([os.path.dirname(frame) for frame in frames])  # noqa: PTH120
    ranked = sorted(
        (_hash_to_fraction("/".join(split_path(frame.removeprefix(common)))), frame)
        for frame in set(frames)
    )
    count = sum(fraction < VALIDATION_FRACTION for fraction, _ in ranked)
    held_out = {frame for _, frame in ranked[: min(len(ranked) - 1, max(1, count))]}
    return {index for index, frame in enumerate(frames) if frame in held_out}, ""
