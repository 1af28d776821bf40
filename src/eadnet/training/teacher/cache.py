"""RUN/teacher: the selected unlabeled frames, their model labels, and the teacher's features.

Every file is written atomically, and index.json is written last, so an interrupted run reuses
what is complete.
"""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from eadnet.datasets.dataset import IGNORE, Labels, Sample
from eadnet.files import atomic_write
from eadnet.model.file import Float32Array
from eadnet.training.distillation import TeacherOutputs
from eadnet.training.run_directory import wrap_decode_errors, write_json


class TeacherCache:
    """The files in `directory`. Labels and features are named by their image's digest."""

    def __init__(self, directory: Path) -> None:
        self.frame_directory = directory / "frames"
        self.head_path = directory / "head.safetensors"
        self.index_path = directory / "index.json"
        self._directory = directory

    def has_features(self, digest: int) -> bool:
        return self._get_features_path(digest).exists()

    def read_features(self, sample: Sample) -> Float32Array:
        return np.array(np.load(self._get_features_path(sample.digest)), np.float32)

    def write_features(self, digest: int, features: Float32Array) -> None:
        with atomic_write(self._get_features_path(digest)) as temporary_path:
            np.save(temporary_path, features.astype(np.float16))

    def has_labels(self, digest: int) -> bool:
        return self._get_labels_path(digest).exists()

    def write_labels(self, digest: int, labels: Labels) -> None:
        with atomic_write(self._get_labels_path(digest)) as temporary_path:
            Image.fromarray(labels).save(temporary_path, compress_level=1)

    def write_index(
        self,
        teacher_name: str,
        frames: Sequence[tuple[Path, int, int]],
        has_features: bool,
        miou: float = 1,
    ) -> None:
        """Mark the cache as complete. Each of `frames` is (path, digest, source file's digest)."""
        entries = [
            {
                "name": path.name,
                "digest": f"{digest:016x}",
                "source_digest": f"{source_digest:016x}",
                "classes": np.setdiff1d(self._read_labels(digest), IGNORE).tolist(),
            }
            for path, digest, source_digest in frames
        ]
        fields = {
            "teacher": teacher_name,
            "features": has_features,
            "miou": miou,
            "frames": entries,
        }
        write_json(self.index_path, fields)

    def read_outputs(self) -> TeacherOutputs:
        with wrap_decode_errors(self.index_path):
            fields = json.loads(self.index_path.read_bytes())
            frames = fields["frames"]
            return TeacherOutputs(
                teacher_name=fields["teacher"],
                read_features=self.read_features if fields["features"] else None,
                samples=tuple(
                    self._make_sample(frame["name"], int(frame["digest"], 16), frame["classes"])
                    for frame in frames
                ),
                source_digests=frozenset(int(frame["source_digest"], 16) for frame in frames),
                miou=fields["miou"],
            )

    def _make_sample(self, name: str, digest: int, class_ids: list[int]) -> Sample:
        read_labels = partial(self._read_labels, digest)
        return Sample(str(self.frame_directory / name), read_labels, bytes(class_ids), digest)

    def _read_labels(self, digest: int) -> Labels:
        with Image.open(self._get_labels_path(digest)) as image:
            return np.asarray(image)

    def _get_features_path(self, digest: int) -> Path:
        return self._directory / "features" / f"{digest:016x}.npy"

    def _get_labels_path(self, digest: int) -> Path:
        return self._directory / "model-labels" / f"{digest:016x}.png"
