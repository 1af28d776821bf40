"""Selecting a bounded number of evenly spaced unlabeled frames, and copying them into the run."""

import itertools
import math
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from eadnet.datasets.dataset import Sample, select_evenly
from eadnet.datasets.duplicates import find_similar, make_thumbnail
from eadnet.errors import DataError, ImageError
from eadnet.files import compute_file_digest
from eadnet.media.frames import read_source
from eadnet.media.images import read_bands
from eadnet.media.samples import Samples, reduce_to_8_bits
from eadnet.media.saving import write_frame
from eadnet.media.sources import Source, find_sources
from eadnet.model.file import Model
from eadnet.model.geometry import get_working_scale
from eadnet.parallel import map_ordered

MIN_VIDEO_FRAMES = 4
"""The number of frames that are read from a video even after its deadline."""
MAX_WORKING_SIDE = 1536
"""A frame with a longer side at the working size, such as a map, is cut into smaller frames."""
MAX_VIDEO_FRAME_BYTES = 200_000
"""A high estimate of a compressed frame's size, which gives a lower bound on a video's length."""


class Frame(NamedTuple):
    """A selected frame's copy in the run, and the digest of its source image, or 0 for a video."""

    path: Path
    source_digest: int


def find_unlabeled_sources(locations: Sequence[str | os.PathLike[str]]) -> list[Source]:
    """Return the image and video files in `locations`. Raise DataError if one is unusable."""
    sources = find_sources(locations)
    for source in sources:
        if source.kind == "invalid":
            raise DataError(f"--unlabeled {source.error}")
        if source.kind == "stream":
            raise DataError(f"--unlabeled {source.display_name}: record it to a file first.")
        if not os.access(source.location, os.R_OK):
            raise DataError(f"--unlabeled {source.display_name}: does not exist or is unreadable.")
    return sources


def order_progressively[Item](items: Sequence[Item]) -> list[Item]:
    """Reorder `items` by their bit-reversed index, so that every prefix is about evenly spaced."""
    indices = sorted(range(len(items)), key=lambda index: f"{index:032b}"[::-1])
    return [items[index] for index in indices]


class FrameSelector:
    """Copies frames to `directory`, scaled for `model`, unless they resemble a held-out image."""

    def __init__(
        self,
        model: Model,
        directory: Path,
        labeled: Sequence[Sample],
        held_out: Sequence[Sample],
        max_scale: float,
        thread_count: int,
    ) -> None:
        self._model = model
        self._directory = directory
        self._max_scale = max_scale
        self._labeled_digests = {sample.digest for sample in labeled}
        thumbnails = map_ordered(self._read_thumbnail, held_out, thread_count)
        self._held_out_thumbnails = np.array(list(thumbnails))
        self._excluded_count = 0
        self._problems: list[str] = []

    def select_frames(self, sources: Sequence[Source], count: int, timeout: float) -> list[Frame]:
        """Return about `count` frames at most, reading for about `timeout` seconds at most."""
        images = [source for source in sources if source.kind == "image"]
        videos = [source for source in sources if source.kind == "video"]
        image_count = min(len(images), (count + 1) // 2) if videos else count
        image_timeout = timeout * image_count / count
        frames = self._select_from_sources(images, image_count, image_timeout, "image")
        frames += self._select_from_sources(
            videos, count - len(frames), timeout - image_timeout if images else timeout, "video"
        )
        self._warn_about_exclusions()
        return frames

    def _select_from_sources(
        self, sources: Sequence[Source], count: int, timeout: float, prefix: str
    ) -> list[Frame]:
        """Visit the sources in progressive order, and return their frames in the original one."""
        selected = select_evenly(sources, count)
        deadline, remaining_count = time.monotonic() + timeout, count
        frames_by_source: list[list[Frame]] = [[] for _ in selected]
        for visited_count, index in enumerate(order_progressively(range(len(selected)))):
            source, now = selected[index], time.monotonic()
            if now > deadline and remaining_count < count:
                break
            unvisited_count = len(selected) - visited_count
            quota = max(1, remaining_count // unvisited_count)
            source_deadline = now + (deadline - now) / unvisited_count
            frames = self._select_from_source(source, quota, source_deadline, f"{prefix}{index}")
            frames_by_source[index] = frames
            remaining_count -= len(frames)
        return list(itertools.chain.from_iterable(frames_by_source))

    def _select_from_source(
        self, source: Source, quota: int, deadline: float, prefix: str
    ) -> list[Frame]:
        """Keep every `stride`th frame, and double the stride whenever twice `quota` are kept."""
        digest = compute_file_digest(Path(source.location)) if source.kind == "image" else 0
        if digest and digest in self._labeled_digests:
            return []
        paths: dict[int, Path] = {}
        stride = 1
        for index, samples in enumerate(self._read_source(source, quota)):
            if index % stride == 0 and not self._exclude_if_held_out(samples):
                paths[index] = self._write_frame(samples, f"{prefix}-{index}")
            if len(paths) > 2 * quota:
                stride *= 2
                for dropped_index in [each for each in paths if each % stride]:
                    paths.pop(dropped_index).unlink()
            if (
                source.kind == "video"
                and len(paths) >= min(quota, MIN_VIDEO_FRAMES)
                and time.monotonic() > deadline
            ):
                self._problems.append(f"{source.display_name}: no time to read it to its end.")
                break
        kept_paths = select_evenly(list(paths.values()), quota)
        for path in set(paths.values()).difference(kept_paths):
            path.unlink()
        return [Frame(path, digest) for path in kept_paths]

    def _read_source(self, source: Source, quota: int) -> Iterator[Samples]:
        try:
            min_frame_count = Path(source.location).stat().st_size // MAX_VIDEO_FRAME_BYTES
            video_step = max(1, min_frame_count // quota)
            for _, samples in read_source(source, self._model.bands.count, video_step):
                yield from self._split_large_frame(samples)
        except ImageError as error:
            self._problems.append(str(error))

    def _get_working_scale(self, samples: Samples) -> float:
        size_hw = samples.shape[0], samples.shape[1]
        return get_working_scale(size_hw, self._model.size, self._model.tile_side)

    def _has_fixed_scale(self) -> bool:
        """Return whether the working scale is independent of an image's size."""
        return self._model.size == "native" or self._model.tile_side is not None

    def _split_large_frame(self, samples: Samples) -> Iterator[Samples]:
        if not self._has_fixed_scale():
            return iter([samples])
        max_side = MAX_WORKING_SIDE / self._get_working_scale(samples)
        row_count, column_count = (math.ceil(side / max_side) for side in samples.shape[:2])
        strips = np.array_split(samples, row_count)
        return itertools.chain(*(np.array_split(strip, column_count, 1) for strip in strips))

    def _read_thumbnail(self, sample: Sample) -> Samples:
        return make_thumbnail(read_bands(sample.image_path, self._model.bands.count))

    def _exclude_if_held_out(self, samples: Samples) -> bool:
        if not len(self._held_out_thumbnails):
            return False
        is_similar = bool(find_similar(make_thumbnail(samples)[None], self._held_out_thumbnails)[0])
        self._excluded_count += is_similar
        return is_similar

    def _write_frame(self, samples: Samples, stem: str) -> Path:
        """Write `samples`, no larger than the crops need."""
        import cv2

        is_rgb = self._model.bands.is_rgb
        samples = np.ascontiguousarray(reduce_to_8_bits(samples) if is_rgb else samples)
        factor = self._get_working_scale(samples) * self._max_scale
        if factor < 1 and not self._has_fixed_scale():
            size_wh = [max(1, round(side * factor)) for side in samples.shape[1::-1]]
            samples = np.atleast_3d(cv2.resize(samples, size_wh, interpolation=cv2.INTER_AREA))
        return write_frame(samples, self._directory / stem)

    def _warn_about_exclusions(self) -> None:
        if self._excluded_count:
            warnings.warn(
                f"{self._excluded_count:,} unlabelled frames are left out, because they are near "
                "copies of val or test images.",
                stacklevel=1,
            )
        if self._problems:
            warnings.warn(
                f"{len(self._problems):,} unlabelled files were not read completely. The first is "
                f"{self._problems[0]}",
                stacklevel=1,
            )
