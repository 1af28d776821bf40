"""Hashes the generators' source. It needs no Halide, so eadnet's tests can call it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent
PROJECT_PATH = PACKAGE_DIRECTORY.with_name("pyproject.toml")


def hash_all_sources() -> str:
    """Return the hash that the manifest records."""
    return hash_files([PROJECT_PATH, *PACKAGE_DIRECTORY.rglob("*.py")])


def hash_files(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of the text files `paths`, independent of order and line endings."""
    texts = sorted(path.read_text(encoding="utf-8") for path in paths)
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()
