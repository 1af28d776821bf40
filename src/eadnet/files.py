"""File system helpers: the directory walker, content digests and safe output paths."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from eadnet.errors import OptionError

# The files by which packages below `training` recognize and read a run directory.
RUN_REQUEST_NAME = "request.json"
RUN_RECIPE_NAME = "recipe.json"
RUN_MODEL_NAME = "model.safetensors"
RUN_LATEST_MODEL_NAME = "latest.safetensors"

_SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_LOCK_FILE_NAME = ".eadnet-lock"


@dataclass(frozen=True, slots=True)
class DirectoryListing:
    """The sorted entries of one directory, without hidden and system entries."""

    path: Path
    parts: tuple[str, ...]
    """The directory's path relative to the root of the walk. Empty for the root."""
    file_names: list[str] = field(default_factory=list)
    """Regular files and links, including broken links. FIFOs and devices are left out."""
    directory_names: list[str] = field(default_factory=list)
    """Remove a name from this list, in place, to keep the walk out of that directory."""
    error: str = ""
    """The operating system's message if the directory could not be listed."""

    @property
    def is_training_run(self) -> bool:
        return {RUN_REQUEST_NAME, RUN_RECIPE_NAME}.issubset(self.file_names)


def walk_directories(root: Path) -> Iterator[DirectoryListing]:
    """Yield the listing of `root` and of each directory below it, parents first.

    Links are followed, except those that lead to a directory that contains the link.
    """
    real_root = Path(os.path.realpath(root))
    stack: list[tuple[tuple[str, ...], Path, frozenset[Path]]]
    stack = [((), real_root, frozenset(real_root.parents))]
    while stack:
        parts, real_path, ancestors = stack.pop()
        listing = _list_directory(root.joinpath(*parts), parts)
        yield listing
        ancestors |= {real_path}
        for name in reversed(listing.directory_names):
            child = real_path / name
            real_child = Path(os.path.realpath(child)) if os.path.islink(child) else child  # noqa: PTH114
            if real_child not in ancestors:
                stack.append(((*parts, name), real_child, ancestors))


def _list_directory(path: Path, parts: tuple[str, ...]) -> DirectoryListing:
    file_names, directory_names = [], []
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    continue
                # DirEntry.is_dir raises for a link that loops, whereas os.path.isdir is false.
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                    directory_names.append(entry.name)
                elif entry.is_symlink() or entry.is_file():
                    file_names.append(entry.name)
    except OSError as error:
        return DirectoryListing(path, parts, error=str(error.strerror))
    return DirectoryListing(path, parts, sorted(file_names), sorted(directory_names))


def is_hidden(name: str) -> bool:
    """Return whether `name` belongs to the operating system or an editor, and not to the user."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def get_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a key that sorts the numbers in `name` by value, so that 9 precedes 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def compute_file_digest(path: str | os.PathLike[str]) -> int:
    """Return the first 64 bits of the file's SHA-256, as an unsigned integer.

    Model files store these digests, so the definition must not change.
    """
    import hashlib

    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while chunk := file.read(1 << 16):
            digest.update(chunk)
    return int.from_bytes(digest.digest()[:8])


def check_writable(directory: Path) -> None:
    """Raise OptionError if `directory` can be neither written to nor created."""
    candidates = (directory, *directory.absolute().parents)
    nearest = next(path for path in candidates if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise OptionError(f"{nearest}: not a directory that can be written to.")


def check_unused(path: Path, suffixes: tuple[str, ...] = ()) -> None:
    """Raise OptionError unless an output can be written to `path` without replacing anything.

    With `suffixes`, the output is a file whose name must end in one of them. Without, it is a
    directory, which may already exist if it is empty.
    """
    if suffixes and path.suffix.lower() not in suffixes:
        raise OptionError(f"{path}: its name must end in {' or '.join(suffixes)}.")
    if os.path.lexists(path) and (suffixes or not path.is_dir() or any(path.iterdir())):
        raise _make_exists_error(path)
    check_writable(path.parent if suffixes else path)


@contextmanager
def claim_directory(path: Path) -> Iterator[None]:
    """Create the output directory `path`, or take it if it is empty, for the block's sole use.

    Raises OptionError if it has entries, or if another process has claimed it.
    """
    check_unused(path)
    path.mkdir(parents=True, exist_ok=True)
    lock_path = path / _LOCK_FILE_NAME
    _create_exclusively(lock_path, path)
    try:
        if any(entry != lock_path for entry in path.iterdir()):
            raise _make_exists_error(path)
        yield
    finally:
        lock_path.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path, *, durable: bool = False, overwrite: bool = True) -> Iterator[Path]:
    """Yield a hidden temporary path beside `path`, and rename it to `path` if the block succeeds.

    Args:
        path: The file to write. The temporary path has the same suffix.
        durable: Flush the file to the disk first, so that a power cut keeps the old or new file.
        overwrite: If false, raise OptionError when `path` exists at the end of the block, so that
            one of two concurrent writers is refused and neither output is lost unnoticed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{os.urandom(6).hex()}{path.suffix}")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        if not overwrite:
            _create_exclusively(path, path)
        temporary_path.replace(path)
    except OSError as error:
        if error.filename == str(temporary_path):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def _create_exclusively(path: Path, output_path: Path) -> None:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise _make_exists_error(output_path) from None


def _make_exists_error(path: Path) -> OptionError:
    return OptionError(f"{path} already exists, and is never overwritten. Choose another name.")
