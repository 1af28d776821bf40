"""Expanding paths, URLs and camera indices into sources, each with a name for its results."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Literal

from eadnet.errors import OptionError
from eadnet.files import get_natural_sort_key, walk_directories
from eadnet.media.addresses import get_public_address, is_camera, is_url, may_contain_password
from eadnet.media.formats import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from eadnet.media.label_files import find_masks, find_result_directories

# HEIC cannot be decoded, but is listed so that a phone's photos are reported and not skipped.
_LISTED_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".heic", ".heif"}
_MODEL_SUFFIXES = ".safetensors", ".onnx"

Location = str | int | os.PathLike[str]
"""A file, a directory, a URL, or a camera's device path or index."""


@dataclass(frozen=True, slots=True, repr=False)
class Source:
    """One image file, video file, camera or URL."""

    kind: Literal["image", "video", "stream", "invalid"]
    location: str
    """What to open. It may contain a password, so messages use `display_name`."""
    display_name: str
    output_name: str = ""
    """The relative path of its results, with forward slashes and without a suffix."""
    error: str = ""
    """Why an invalid source cannot be read."""


def find_sources(
    locations: Iterable[Location], excluded_directories: Collection[Path] = ()
) -> list[Source]:
    """Return the sources in `locations`, in order and without duplicates.

    Directories are searched recursively, in natural order, without the masks of a labeled data
    set, eadnet's own results and runs, and `excluded_directories`. What `locations` names is always
    read, but a model file or a run directory there raises OptionError.
    """
    texts = [str(item) if isinstance(item, int) else os.fspath(item) for item in locations]
    directories = {text for text in texts if text and os.path.isdir(text)}  # noqa: PTH112
    excluded = {os.path.realpath(directory) for directory in excluded_directories}
    unique_sources: dict[str, Source] = {}
    for text in texts:
        if text in directories:
            prefix = PurePath(Path(text).resolve().name if len(directories) > 1 else "")
            sources = _find_in_directory(Path(text), prefix, excluded)
        else:
            sources = [_parse_location(text)]
        for source in sources:
            unique_sources.setdefault(_get_absolute_path(source), source)
    return _disambiguate_names(list(unique_sources.values()))


def _get_absolute_path(source: Source) -> str:
    return str(Path(source.location).absolute())


def _parse_location(text: str) -> Source:
    if is_url(text):
        scheme, host = get_public_address(text)
        output_name = re.sub(r"[^\w.]+", "-", f"{scheme}-{host}").strip("-")
        return Source("stream", text, f"{scheme}://{host}", output_name)
    if is_camera(text):
        output_name = f"camera-{text}" if text.isdecimal() else Path(text).name
        return Source("stream", text, f"camera {text}", output_name)
    if may_contain_password(text) and not os.path.lexists(text):
        cause = "it is neither a file nor a URL such as rtsp://user:password@host/path"
        return replace(_make_invalid_source("A source", cause), location=text)
    if text.lower().endswith(_MODEL_SUFFIXES):
        raise _make_model_error(text)
    return _make_file_source(Path(text), PurePath())


def _make_model_error(location: str | Path) -> OptionError:
    return OptionError(f"{location} is a model, not a source of images. Did you mean --model?")


def _make_file_source(path: Path, prefix: PurePath) -> Source:
    kind: Literal["video", "image"] = "video" if path.suffix.lower() in VIDEO_SUFFIXES else "image"
    output_name = prefix / (path.stem.strip(".") or "_")
    return Source(kind, str(path), str(path), output_name.as_posix())


def _make_invalid_source(location: str, cause: str) -> Source:
    return Source("invalid", location, location, error=f"{location}: {cause}.")


def _find_in_directory(root: Path, prefix: PurePath, excluded: Collection[str]) -> list[Source]:
    entries = sorted(_list_sources(root, prefix, excluded), key=lambda entry: entry[0])
    sources = [source for _, source in entries]
    image_paths = [Path(source.location) for source in sources if source.kind == "image"]
    if masks := find_masks(image_paths, root):
        warnings.warn(
            f"{root}: {len(masks)} files, such as {min(masks).relative_to(root)}, are the masks "
            "of other images and are skipped. To read them as images, name them as sources.",
            stacklevel=1,
        )
        sources = [source for source in sources if Path(source.location) not in masks]
    return sources or [_make_invalid_source(str(root), "the directory has no images or videos")]


def _list_sources(
    root: Path, prefix: PurePath, excluded: Collection[str]
) -> Iterator[tuple[list[tuple[str, str]], Source]]:
    """Yield a sort key and a source for each media file and unreadable directory below `root`."""
    for listing in walk_directories(root):
        directory_key = list(map(get_natural_sort_key, listing.parts))
        if listing.error:
            yield directory_key, _make_invalid_source(str(listing.path), listing.error)
        if listing.is_training_run:
            if not listing.parts:
                raise _make_model_error(root)
            listing.directory_names.clear()
            continue
        result_names = find_result_directories(listing)
        listing.directory_names[:] = [
            name
            for name in listing.directory_names
            if name not in result_names and os.path.realpath(listing.path / name) not in excluded
        ]
        directory_prefix = prefix.joinpath(*listing.parts)
        for name in listing.file_names:
            path = listing.path / name
            if path.suffix.lower() in _LISTED_SUFFIXES:
                sort_key = [*directory_key, get_natural_sort_key(name)]
                yield sort_key, _make_file_source(path, directory_prefix)


def _disambiguate_names(sources: list[Source]) -> list[Source]:
    """Rename files with one output name after the differing part of their paths: a-jpg, a-png."""
    indices_by_name = defaultdict(list)
    for index, source in enumerate(sources):
        if source.kind in ("image", "video"):
            indices_by_name[source.kind, source.output_name.casefold()].append(index)
    renamed = list(sources)
    for duplicates in (indices for indices in indices_by_name.values() if len(indices) > 1):
        paths = [os.path.splitdrive(_get_absolute_path(sources[index]))[1] for index in duplicates]
        common_length = len(os.path.commonpath(paths))
        for index, path in zip(duplicates, paths, strict=True):
            stem = re.sub(r"[/\\:.]+", "-", path[common_length:]).strip("-")
            output_name = PurePath(sources[index].output_name).with_name(stem).as_posix()
            renamed[index] = replace(sources[index], output_name=output_name)
    return renamed
