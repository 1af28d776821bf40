"""Publishing results in the output directory, atomically and without overwriting anything.

A run holds the lock file `.lock-RUN` and names its temporary paths `.partial-RUN...`. A lock that
can be acquired therefore belongs to a run that was killed, and the next run cleans up after it.
"""

import errno
import filecmp
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from eadnet.errors import OptionError
from eadnet.files import check_writable
from eadnet.media.mp4 import trim_to_complete_fragments
from eadnet.prediction.locks import lock_file

SUBDIRECTORY_NAMES = {"labels": "labels", "overlay": "overlays", "confidence": "confidence"}
"""By the kind of result. A kind such as "labels_geotiff" goes where its first word does."""

_TEMPORARY_NAME = re.compile(r"\.partial-(?P<run_id>\w*)(?:-(?P<recording_name>.+)\.mp4)?")
_COMPARED_NAME_COUNT = 4
"""A result is compared with this many of the first and of the last results of its name."""


class OutputDirectory:
    """The output directory of one run. Threads may share it."""

    def __init__(self, root: Path, run_id: str, reserved_names: Iterable[str]) -> None:
        self._root = root
        self._temporary_prefix = f".partial-{run_id}"
        self._reserved_names = {name.casefold() for name in reserved_names}
        self._temporary_indices = count()

    @contextmanager
    def make_temporary_paths(
        self, suffixes: Mapping[str, str], recording_name: str | None = None
    ) -> Iterator[dict[str, Path]]:
        """Yield a hidden path for each kind in `suffixes`, and remove those left unpublished.

        If the process is killed, the next run publishes the overlay as `recording_name`.
        """
        stem = str(next(self._temporary_indices))
        paths = {}
        for kind, suffix in suffixes.items():
            if recording_name and kind == "overlay":
                name = f"{self._temporary_prefix}-{recording_name}{suffix}"
                paths[kind] = self._get_subdirectory(kind) / name
            else:
                paths[kind] = (
                    self._get_subdirectory(kind) / self._temporary_prefix / (stem + suffix)
                )
        try:
            for path in paths.values():
                path.parent.mkdir(parents=True, exist_ok=True)
            yield paths
        finally:
            for path in paths.values():
                _remove_path(path)

    def publish(self, name: str, temporary_paths: Mapping[str, Path]) -> dict[str, Path]:
        """Rename the paths to `name`, or to `name`-2 and so on if other results have that name.

        Identical results are left as they are, so repeating a command adds nothing.
        """
        for candidate in self._generate_candidate_names(name, temporary_paths):
            targets = self._get_targets(candidate, temporary_paths)
            with self._lock_name(candidate):
                existing = [kind for kind, target in targets.items() if os.path.lexists(target)]
                if all(_is_identical(temporary_paths[kind], targets[kind]) for kind in existing):
                    for kind in targets.keys() - existing:
                        targets[kind].parent.mkdir(parents=True, exist_ok=True)
                        temporary_paths[kind].rename(targets[kind])
                    return targets
        raise AssertionError("The candidate names are endless.")

    def clean_up_killed_runs(self) -> None:
        """Remove what killed runs left behind, and publish their live recordings."""
        lock_paths = [path for path in self._root.glob(".*") if _is_lock_name(path.name)]
        if not any([_remove_if_stale(path) for path in lock_paths]):  # noqa: C419
            return
        for kind in SUBDIRECTORY_NAMES:
            for path in list(self._get_subdirectory(kind).glob(".partial-*")):
                with suppress(OSError):  # Another user's files are not this run's concern.
                    self._clean_up_temporary_path(path)

    def remove_temporary_directories(self) -> None:
        for kind in SUBDIRECTORY_NAMES:
            _remove_path(self._get_subdirectory(kind) / self._temporary_prefix)

    @contextmanager
    def _lock_name(self, name: str) -> Iterator[None]:
        name_hash = zlib.crc32(os.fsencode(name.casefold()))
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_file(self._root / f".claim-{name_hash:08x}"))
            except OSError as error:
                # A full disk may refuse even an empty file, but a recording must still be kept.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
            yield

    def _clean_up_temporary_path(self, path: Path) -> None:
        match = _TEMPORARY_NAME.match(path.name)
        assert match
        with lock_file(self._root / f".lock-{match['run_id']}", wait=False) as is_stale:
            if not is_stale:
                return
            if path.suffix == ".mp4" and trim_to_complete_fragments(path):
                name = match["recording_name"] or "recording"
                target = self.publish(name, {"overlay": path})["overlay"]
                warnings.warn(f"Recovered the recording of a killed run: {target}", stacklevel=1)
            _remove_path(path)

    def _generate_candidate_names(self, name: str, paths: Mapping[str, Path]) -> Iterator[str]:
        """Yield `name` and its numbered forms, skipping the middle of a long series of them."""

        def is_taken(number: int) -> bool:
            targets = self._get_targets(f"{name}-{number}", paths).values()
            return is_reserved(number) or any(map(os.path.lexists, targets))

        def is_reserved(number: int) -> bool:
            return f"{name}-{number}".casefold() in self._reserved_names

        yield name
        first_numbers = range(2, _COMPARED_NAME_COUNT + 1)
        yield from (f"{name}-{number}" for number in first_numbers if not is_reserved(number))
        free_number = _find_free_number(is_taken, first_numbers.stop)
        last_numbers = count(max(first_numbers.stop, free_number - _COMPARED_NAME_COUNT))
        yield from (f"{name}-{number}" for number in last_numbers if not is_reserved(number))

    def _get_targets(self, name: str, paths: Mapping[str, Path]) -> dict[str, Path]:
        return {
            kind: self._get_subdirectory(kind) / (name + path.suffix)
            for kind, path in paths.items()
        }

    def _get_subdirectory(self, kind: str) -> Path:
        return self._root / SUBDIRECTORY_NAMES[kind.partition("_")[0]]


@contextmanager
def open_output_directory(root: Path, reserved_names: Iterable[str]) -> Iterator[OutputDirectory]:
    """Create `root` if necessary, and yield it for one run.

    `reserved_names` are the output names of all the run's sources. Numbering skips them.
    """
    if root.is_file():
        raise OptionError(f"{root} is a file, but the output must be a directory.")
    check_writable(root)
    root.mkdir(parents=True, exist_ok=True)
    run_id = os.urandom(6).hex()
    directory = OutputDirectory(root, run_id, reserved_names)
    directory.clean_up_killed_runs()
    with lock_file(root / f".lock-{run_id}"):
        try:
            yield directory
        finally:
            directory.remove_temporary_directories()


def _find_free_number(is_taken: Callable[[int], bool], start: int) -> int:
    """Return a free number that is `start` or follows a taken one, in logarithmic time."""
    taken, free = start - 1, start
    while is_taken(free):
        taken, free = free, 2 * free
    while free - taken > 1:
        middle = (taken + free) // 2
        taken, free = (middle, free) if is_taken(middle) else (taken, middle)
    return free


def _is_lock_name(name: str) -> bool:
    return re.fullmatch(r"\.(lock|claim)-[0-9a-f]{8,12}", name) is not None


def _remove_if_stale(lock_path: Path) -> bool:
    with suppress(OSError), lock_file(lock_path, wait=False) as is_stale:
        return is_stale
    return False


def _remove_path(path: Path) -> None:
    with suppress(OSError):  # A failure here must not hide the error that caused the cleanup.
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


def _is_identical(new: Path, existing: Path) -> bool:
    if new.is_dir() and existing.is_dir():
        names = {path.name for directory in (new, existing) for path in directory.iterdir()}
        return all(_is_identical(new / name, existing / name) for name in names)
    return new.is_file() and existing.is_file() and filecmp.cmp(new, existing, shallow=False)
