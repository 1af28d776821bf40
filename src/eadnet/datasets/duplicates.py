"""Finding near copies and the frames of one video, from thumbnails and file names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eadnet.datasets.dataset import SPLIT_NAMES
from eadnet.datasets.files import get_stem
from eadnet.media.samples import Samples

Thumbnails = NDArray[np.uint8]
"""Gray images of (32, 32), or a stack of them."""
Pair = tuple[int, int]
Float32Array = NDArray[np.float32]

THUMBNAIL_SIDE = 32

# Distances are 1 - correlation. Rescaled, recompressed and brightened copies stay below 0.01.
_MAX_COPY_DISTANCE = 0.015
_MAX_NEIGHBOR_DISTANCE = 0.05
_MAX_STILL_VIDEO_DISTANCE = 0.1
_MAX_VIDEO_DISTANCE = 0.5
_MIN_CUT_DISTANCE = 0.3
_MIN_VIDEO_FRAME_COUNT = 6

_MAX_FEATURE_DISTANCE = 0.002
_FREQUENCY_COUNT = 6
_HASH_TABLE_COUNT, _HASH_BIT_COUNT, _HASH_WINDOW = 6, 30, 2
_CHUNK_SIZE = 2048
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # Those of Pillow's conversion to gray.

_NUMBER = re.compile("[0-9]+")
_SPLIT_WORD = re.compile("|".join(SPLIT_NAMES), re.IGNORECASE)
_VIDEO_SUFFIX = re.compile(r"[._](mp4|mov|avi|mkv|webm)[-_]", re.IGNORECASE)
_AUGMENTATION_PREFIX = re.compile(r"^(aug(mented)?|[hv]?flip(ped)?|rot(ated)?\d*|copy of)[-_ ]")
_AUGMENTATION_WORD = re.compile(
    r"(?<![a-z])(aug(ment[a-z]*)?|[hv]?flip(ped)?|rot(ated)?|crop(ped|s)?|copy)(?![a-z])",
    re.IGNORECASE,
)
_MAX_VERSION_COUNT = 16
"""A stem that more directories have is a generic name, and not that of one original."""
_LAST_WORD = re.compile(r"[-_. (]+[^-_. (]*$")


def make_thumbnail(samples: Samples) -> Thumbnails:
    """Return the (32, 32) thumbnail of (H, W, bands) samples of any dtype."""
    if samples.dtype == np.uint8:
        visible = samples[..., 0] if samples.shape[2] == 1 else samples[..., :3]
        return shrink_image(Image.fromarray(visible))
    step = max(1, min(samples.shape[:2]) // 512)
    bands = np.nan_to_num(samples[::step, ::step], nan=0, posinf=0, neginf=0).astype(np.float64)
    gray = bands[..., 0] if bands.shape[2] == 1 else bands[..., :3] @ _LUMA_WEIGHTS
    gray = (gray - gray.min()) * (255 / (np.ptp(gray) or 1))
    return shrink_image(Image.fromarray(gray.astype(np.uint8)))


def shrink_image(image: Image.Image) -> Thumbnails:
    gray = image if image.mode == "L" else image.convert("L")
    return np.asarray(gray.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX))


def find_similar(thumbnails: Thumbnails, references: Thumbnails) -> NDArray[np.bool_]:
    """Return which of (N, 32, 32) `thumbnails` resemble any of (M, 32, 32) `references`.

    That means a near copy, also flipped or turned, or a close frame of the same video.
    """
    reference_vectors = _normalize_images(_halve_size(references)).reshape(
        -1, THUMBNAIL_SIDE**2 // 4
    )
    is_similar = np.zeros(len(thumbnails), bool)
    for start in range(0, len(thumbnails), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        for oriented in _list_orientations(_normalize_images(_halve_size(thumbnails[chunk]))):
            correlations = oriented.reshape(len(oriented), -1) @ reference_vectors.T
            is_similar[chunk] |= (correlations >= 1 - _MAX_NEIGHBOR_DISTANCE).any(axis=1)
    return is_similar


class DisjointSets:
    """Union-find over the indices from 0 to `count`."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def find_root(self, index: int) -> int:
        parents = self._parents
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    def merge_pairs(self, pairs: Iterable[Pair]) -> None:
        for first, second in pairs:
            low, high = sorted((self.find_root(first), self.find_root(second)))
            self._parents[high] = low

    def list_roots(self) -> list[int]:
        return [self.find_root(index) for index in range(len(self._parents))]


def get_frame_name(path: str) -> str:
    """Return the file's name. Roboflow's copies of a frame have names that agree before `.rf.`."""
    return path.rpartition(os.sep)[2].partition(".rf.")[0]


def group_copies(paths: Sequence[str], thumbnails: Thumbnails) -> DisjointSets:
    """Group the images that are copies of each other. Blank images are not copies of anything."""
    groups = DisjointSets(len(paths))
    first_indices: dict[object, int] = {}
    features = _compute_features(thumbnails)
    detailed = np.flatnonzero(features.any(axis=1))
    groups.merge_pairs(
        (first_indices.setdefault(thumbnails[i].tobytes(), i), i) for i in detailed.tolist()
    )
    groups.merge_pairs(
        (first_indices.setdefault(get_frame_name(path), index), index)
        for index, path in enumerate(paths)
        if ".rf." in path
    )
    for first, second in _find_candidate_pairs(features, detailed):
        roots = np.array(groups.list_roots())
        is_new = roots[first] != roots[second]
        first, second = first[is_new], second[is_new]
        is_copy = _measure_copy_distances(thumbnails, first, second) <= _MAX_COPY_DISTANCE
        groups.merge_pairs(zip(first[is_copy].tolist(), second[is_copy].tolist(), strict=True))
    return groups


def _normalize_images(thumbnails: NDArray[np.uint8] | Float32Array) -> Float32Array:
    """Return each image with zero mean and unit length, or all zeros if it is blank."""
    centered = thumbnails.astype(np.float32)
    centered -= centered.mean(axis=(1, 2), keepdims=True)
    lengths = np.sqrt(np.einsum("nij,nij->n", centered, centered))
    is_blank = lengths < thumbnails.shape[1]  # The standard deviation is under one gray level.
    centered /= np.where(is_blank, np.float32(np.inf), lengths)[:, None, None]
    return centered


def _halve_size(thumbnails: Thumbnails) -> Float32Array:
    rows = thumbnails[:, ::2].astype(np.float32) + thumbnails[:, 1::2]
    return np.multiply(rows[..., ::2] + rows[..., 1::2], 0.25, dtype=np.float32)


def _list_orientations(images: Float32Array) -> Iterator[Float32Array]:
    for view in (images, images.swapaxes(1, 2)):
        yield from (view, view[:, ::-1], view[:, :, ::-1], view[:, ::-1, ::-1])


def _compute_features(thumbnails: Thumbnails) -> Float32Array:
    """Return unit vectors of low-frequency DCT magnitudes, which flips and turns do not change."""
    positions = (np.arange(THUMBNAIL_SIDE) + 0.5) * np.pi / THUMBNAIL_SIDE
    basis = np.cos(np.outer(np.arange(_FREQUENCY_COUNT), positions)).astype(np.float32)
    chunks = np.array_split(thumbnails, 1 + len(thumbnails) // _CHUNK_SIZE)
    magnitudes = np.abs(
        np.concatenate([basis @ _normalize_images(chunk) @ basis.T for chunk in chunks])
    )
    rows, columns = np.triu_indices(_FREQUENCY_COUNT)
    first, second = magnitudes[:, rows, columns], magnitudes[:, columns, rows]
    features: Float32Array = np.hstack([np.maximum(first, second), np.minimum(first, second)])
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-12
    return features


def _find_candidate_pairs(
    features: Float32Array, indices: NDArray[np.intp]
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield pairs of `indices` with close features: neighbors when sorted by a random hash.

    This is locality-sensitive hashing, which takes linear time instead of comparing all pairs.
    """
    if len(indices) < 2:
        return
    centered = features[indices] - features[indices].mean(axis=0)
    generator = np.random.default_rng(0)
    for _ in range(_HASH_TABLE_COUNT):
        planes = generator.standard_normal((features.shape[1], _HASH_BIT_COUNT), np.float32)
        hashes = (centered @ planes > 0) @ (1 << np.arange(_HASH_BIT_COUNT))
        order = indices[hashes.argsort(kind="stable")]
        offsets = range(1, _HASH_WINDOW + 1)
        first = np.concatenate([order[:-offset] for offset in offsets])
        second = np.concatenate([order[offset:] for offset in offsets])
        distances = 1 - np.einsum("nf,nf->n", features[first], features[second])
        yield first[distances <= _MAX_FEATURE_DISTANCE], second[distances <= _MAX_FEATURE_DISTANCE]


def _measure_copy_distances(
    thumbnails: Thumbnails, first: NDArray[np.intp], second: NDArray[np.intp]
) -> Float32Array:
    """Return each pair's distance in the best of the 8 orientations."""
    distances = np.ones(len(first), np.float32)
    for start in range(0, len(first), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        references = _normalize_images(thumbnails[first[chunk]])
        for oriented in _list_orientations(_normalize_images(thumbnails[second[chunk]])):
            correlations = np.einsum("nij,nij->n", references, oriented)
            distances[chunk] = np.minimum(distances[chunk], 1 - correlations)
    return distances


def find_derived_names(paths: Sequence[str]) -> Iterator[Pair]:
    """Yield each (original, derivative) by name: `7.png` with `7_crop2.png` or `aug/7.png`."""
    stems = [get_stem(get_frame_name(path)).lower() for path in paths]
    directories = [path.rpartition(os.sep)[0] for path in paths]
    by_stem: dict[str, list[int]] = defaultdict(list)
    by_location = {}
    for index, stem in enumerate(stems):
        by_stem[stem].append(index)
        by_location[directories[index], stem] = index
    for index, stem in enumerate(stems):
        is_augmented = _AUGMENTATION_WORD.search(paths[index])
        original = _AUGMENTATION_PREFIX.sub("", stem)
        while original:
            if (directories[index], original) in by_location and original != stem:
                yield by_location[directories[index], original], index
            elif is_augmented and 0 < len(by_stem.get(original, ())) <= _MAX_VERSION_COUNT:
                yield from ((other, index) for other in by_stem[original])
            original = _LAST_WORD.sub("", original) if _LAST_WORD.search(original) else ""


def find_video_neighbors(paths: Sequence[str], thumbnails: Thumbnails) -> Iterator[Pair]:
    """Yield the pairs of images that are consecutive frames of a video.

    Candidates are consecutive in a series: files of one directory, in any split, whose names differ
    only in numbers.
    """
    frame_names, series = list(map(get_frame_name, paths)), defaultdict(list)
    remove_split_words = cache(partial(_SPLIT_WORD.sub, ""))
    for index, path in enumerate(paths):
        directory = remove_split_words(path.rpartition(os.sep)[0])
        series[directory, _NUMBER.sub("0", frame_names[index])].append(index)
    for indices in series.values():
        if len(indices) > 1:
            indices.sort(key=lambda index: list(map(int, _NUMBER.findall(frame_names[index]))))
            names = [frame_names[index] for index in indices]
            links = _link_frames(names, _normalize_images(_halve_size(thumbnails[indices])))
            yield from (
                pair for pair, is_linked in zip(pairwise(indices), links, strict=True) if is_linked
            )


def _link_frames(names: list[str], images: Float32Array) -> list[bool]:
    """Return whether each image continues the one before it.

    A series is a video if its consecutive images are very close, or much closer than distant ones.
    A video is cut where the scene changes, unless its names identify it, as `clip7_001.png` does.
    """
    distances = 1 - np.einsum("nij,nij->n", images[:-1], images[1:])
    offset = len(images) // 2
    far_distance = np.median(1 - np.einsum("nij,nij->n", images[:-offset], images[offset:]))
    typical = float(np.median(distances))
    is_continuous = typical < min(_MAX_VIDEO_DISTANCE, 0.6 * float(far_distance))
    is_video = typical < _MAX_STILL_VIDEO_DISTANCE or (
        is_continuous and len(images) >= _MIN_VIDEO_FRAME_COUNT
    )
    prefixes = [re.sub(r"\d+\D*$", "", name.replace("mp4", "mov")) for name in names]
    max_distance = max(_MIN_CUT_DISTANCE, 4 * typical + 0.1)
    links: list[bool] = []
    for distance, (prefix, next_prefix) in zip(distances.tolist(), pairwise(prefixes), strict=True):
        if prefix == next_prefix and _VIDEO_SUFFIX.search(prefix):
            links.append(True)
        elif prefix == next_prefix and is_video:
            # One blurred or occluded frame is not a scene of its own.
            is_near_cut = not all(links[-2:]) or not 2 <= len(links) < len(distances) - 2
            is_named_recording = bool(_NUMBER.search(prefix))
            links.append(distance < max_distance or is_near_cut or is_named_recording)
        else:
            links.append(distance < _MAX_NEIGHBOR_DISTANCE)
    return links
