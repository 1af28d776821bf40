"""Semantic segmentation at camera rate on ordinary CPUs and edge boards."""

from importlib import import_module
from typing import TYPE_CHECKING

from eadnet.errors import DataError, EadnetError, ImageError, ModelError, OptionError

if TYPE_CHECKING:
    from eadnet.regions import Region
    from eadnet.result import Result
    from eadnet.segmenter import Segmenter, load

__version__ = "0.5.0"
__all__ = [
    "DataError",
    "EadnetError",
    "ImageError",
    "ModelError",
    "OptionError",
    "Region",
    "Result",
    "Segmenter",
    "load",
]


_LAZY_MODULES = {
    "Region": "regions",
    "Result": "result",
    "Segmenter": "segmenter",
    "load": "segmenter",
}
"""These are imported on first use, because the build and `eadnet --help` run without NumPy."""


def __getattr__(name: str) -> object:
    if name in _LAZY_MODULES:
        return getattr(import_module(f"eadnet.{_LAZY_MODULES[name]}"), name)
    raise AttributeError(f"module 'eadnet' has no attribute {name!r}")
