"""Extracting zip archives and embedded images to temporary directories.

The directories last until the process exits, since samples are read on demand.
"""

import atexit
import shutil
import tempfile
import zipfile
import zlib
from functools import cache
from pathlib import Path

from eadnet.datasets.files import parse_directory, split_path
from eadnet.errors import DataError
from eadnet.files import is_hidden

MAX_COMPRESSION_RATIO = 200
"""An archive may expand by this factor. Real data sets stay far below it."""

_UNCHECKED_BYTES = 1 << 28
_UTF8_FLAG = 0x800


def make_temporary_directory() -> Path:
    path = tempfile.mkdtemp(prefix="eadnet-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)


def extract_archive(archive: Path) -> tuple[Path, Path]:
    """Extract a zip file. Return the directory that stands for it, and the data set's root.

    They differ if the archive wraps everything in one directory.
    """
    status = archive.stat()
    directory = _extract_once(archive, archive.absolute(), status.st_size, status.st_mtime_ns)
    entries = list(directory.iterdir())
    if len(entries) == 1 and entries[0].is_dir():
        info = parse_directory((entries[0].name,))
        if not info.split and not info.role:
            return directory, entries[0]
    return directory, directory


@cache
def _extract_once(archive: Path, *cache_key: object) -> Path:
    try:
        with zipfile.ZipFile(archive) as zip_file:
            members = _list_members(archive, zip_file)
            _check_extracted_size(archive, sum(member.file_size for member in members.values()))
            directory = make_temporary_directory()
            for parts, member in members.items():
                path = directory.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                with zip_file.open(member) as source, path.open("xb") as destination:
                    shutil.copyfileobj(source, destination)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, UnicodeError) as cause:
        raise DataError(f"{archive}: cannot extract it: {cause}.") from cause
    return directory


def _list_members(
    archive: Path, zip_file: zipfile.ZipFile
) -> dict[tuple[str, ...], zipfile.ZipInfo]:
    """Return the visible files by path, after checking that each stays inside the archive."""
    members: dict[tuple[str, ...], zipfile.ZipInfo] = {}
    for member in zip_file.infolist():
        name = _get_member_name(member)
        parts = split_path(name)
        if name.endswith("/") or not parts:
            continue
        if name.startswith("/") or ".." in parts or any(part[1:2] == ":" for part in parts):
            raise DataError(f"{archive}: the path {name!r} leads outside the archive.")
        if member.flag_bits & 1:
            raise DataError(f"{archive}: it is encrypted. Extract it first.")
        if not any(map(is_hidden, parts)) and members.setdefault(parts, member) is not member:
            raise DataError(f"{archive}: it holds {name!r} twice.")
    return members


def _get_member_name(member: zipfile.ZipInfo) -> str:
    """Zip tools on Linux and macOS store UTF-8 names without setting the flag that says so."""
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:
        name = member.orig_filename.encode("cp437").decode("utf-8", "surrogateescape")
    return name.replace("\\", "/")


def _check_extracted_size(archive: Path, byte_count: int) -> None:
    """zipfile never writes more than a member's declared size, so the sum is a true bound."""
    if byte_count > max(_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * archive.stat().st_size):
        raise DataError(
            f"{archive}: it expands to {byte_count:,} bytes, over {MAX_COMPRESSION_RATIO} times "
            "its size. If that is expected, extract it first."
        )
    if byte_count > shutil.disk_usage(tempfile.gettempdir()).free:
        raise DataError(
            f"{archive}: it expands to {byte_count:,} bytes, which do not fit in "
            f"{tempfile.gettempdir()}. Extract it first, or set TMPDIR."
        )
