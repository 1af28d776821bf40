"""The directory that holds a run. Every file in it is written atomically."""

import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eadnet.datasets.dataset import DataOptions, Sample
from eadnet.errors import EadnetError, require_extra
from eadnet.files import (
    RUN_LATEST_MODEL_NAME,
    RUN_MODEL_NAME,
    RUN_RECIPE_NAME,
    RUN_REQUEST_NAME,
    atomic_write,
)
from eadnet.training.config import Recipe, Request, TrainingError
from eadnet.training.run_format import (
    FORMAT_VERSION,
    JsonObject,
    SampleId,
    decode_recipe,
    decode_request,
    decode_sample_ids,
    encode_recipe,
    encode_request,
    encode_samples,
    migrate_format_1,
)

_LOCK_NAME = ".lock"
_TEMPORARY_PATTERN = ".partial-*"


class RunDirectory:
    """The paths of a run's files, and the readers and writers of its JSON files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.request_path = path / RUN_REQUEST_NAME
        self.recipe_path = path / RUN_RECIPE_NAME
        self.frames_path = path / "frames.json"
        self.teacher_directory = path / "teacher"
        self.initial_model_path = path / "start.safetensors"
        self.checkpoint_path = path / "checkpoint.safetensors"
        self.latest_model_path = path / RUN_LATEST_MODEL_NAME
        """The model at the last checkpoint, which exists while the run is unfinished."""
        self.model_path = path / RUN_MODEL_NAME
        """The finished model, which is written last."""

    @contextmanager
    def create(self, request: Request) -> Iterator[None]:
        """Create and lock the directory. If the run fails before its first checkpoint, remove it.

        `request` is written before any slow work, so that an interrupted run can always resume.
        """
        existed = self.path.exists()
        self._check_unused()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with self.lock():
                self._check_unused()  # Another process may have started before the lock was held.
                with self._remove_files_on_early_failure():
                    self.write_request(request)
                    yield
        finally:
            if not existed and not self.request_path.exists():
                with suppress(OSError):
                    (self.path / _LOCK_NAME).unlink(missing_ok=True)
                    self.path.rmdir()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other processes. The operating system releases the lock if this one dies."""
        with require_extra("train"):
            import filelock

        try:
            lock = filelock.FileLock(self.path / _LOCK_NAME).acquire(blocking=False)
        except filelock.Timeout:
            raise TrainingError(f"{self.path}: another process is training there.") from None
        with lock:
            for temporary_path in self.path.glob(_TEMPORARY_PATTERN):
                temporary_path.unlink()
            yield

    def read_request(self) -> Request:
        """Return what the run was started with."""
        if not self.request_path.is_file():
            raise TrainingError(
                f"{self.path}: no run to resume: it has no {self.request_path.name}."
            )
        with wrap_decode_errors(self.request_path):
            return decode_request(self._read_json(self.request_path))

    def write_request(self, request: Request) -> None:
        write_json(self.request_path, encode_request(request))

    def read_frames(self) -> tuple[list[SampleId], list[SampleId]] | None:
        """Return the training images and the val images, or None for a run of format 1."""
        if not self.frames_path.exists():
            return None
        with wrap_decode_errors(self.frames_path):
            fields = self._read_json(self.frames_path)
            return decode_sample_ids(fields["train"]), decode_sample_ids(fields["val"])

    def write_frames(self, train: Iterable[Sample], val: Iterable[Sample]) -> None:
        splits = {"train": encode_samples(train), "val": encode_samples(val)}
        write_json(self.frames_path, {"format": FORMAT_VERSION} | splits)

    def archive_model(self) -> None:
        """Rename the finished model to the first free model-N.safetensors, to train on."""
        paths = (self.path / f"model-{number}.safetensors" for number in itertools.count(1))
        self.model_path.rename(next(path for path in paths if not path.exists()))

    def read_recipe(self) -> Recipe:
        """Return the recipe with every default filled in."""
        with wrap_decode_errors(self.recipe_path):
            return decode_recipe(self._read_json(self.recipe_path))

    def write_recipe(self, recipe: Recipe) -> None:
        write_json(self.recipe_path, {"format": FORMAT_VERSION} | encode_recipe(recipe))

    def _read_json(self, path: Path) -> JsonObject:
        fields: JsonObject = dict(json.loads(path.read_bytes()))
        version = fields.get("format", 1)  # In format 1, recipe.json had no such key.
        if version > FORMAT_VERSION:
            raise TrainingError(
                f"{self.path}: has run format {version}, but this eadnet reads up to "
                f"{FORMAT_VERSION}. Upgrade eadnet."
            )
        return migrate_format_1(fields) if version == 1 else fields

    def _check_unused(self) -> None:
        if self.request_path.exists():
            raise TrainingError(
                f"{self.path}: already holds a run. Choose another --out, or continue it with "
                "--resume."
            )
        entries = self.path.iterdir() if self.path.is_dir() else ()
        if self.path.is_file() or not all(map(_is_temporary, entries)):
            raise TrainingError(f"{self.path}: is not an empty directory. Choose another --out.")

    @contextmanager
    def _remove_files_on_early_failure(self) -> Iterator[None]:
        try:
            yield
        except (EadnetError, OSError):
            if not self.checkpoint_path.exists():
                shutil.rmtree(self.teacher_directory, ignore_errors=True)
                paths = self.initial_model_path, self.recipe_path, self.frames_path
                for path in (*paths, self.request_path):
                    path.unlink(missing_ok=True)
            raise


def read_data_options(
    model: str | os.PathLike[str], data: str | os.PathLike[str]
) -> DataOptions | None:
    """Return the options with which the run of `model` read `data`. This does not import PyTorch.

    `model` is a run directory or a model file in one. Return None if it is neither, or if the run
    was trained on other data.
    """
    path = Path(model)
    run = RunDirectory(path.parent if path.is_file() else path)
    if not run.request_path.is_file():
        return None
    request = run.read_request()
    return request.options if Path(request.data).resolve() == Path(data).resolve() else None


def _is_temporary(path: Path) -> bool:
    return path.name == _LOCK_NAME or path.match(_TEMPORARY_PATTERN)


def write_json(path: Path, fields: JsonObject) -> None:
    """Write a run's JSON file atomically and durably."""
    with atomic_write(path, durable=True) as temporary_path:
        temporary_path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


@contextmanager
def wrap_decode_errors(path: Path) -> Iterator[None]:
    """Turn the errors of parsing the run's file at `path` into a TrainingError."""
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        raise TrainingError(f"{path}: damaged, or from another version: {error}") from error
