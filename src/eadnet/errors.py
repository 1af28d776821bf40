"""Errors that the user can fix. Each message is one line that names the cause."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class EadnetError(Exception):
    """The base class of every error that eadnet raises deliberately."""


class ImageError(EadnetError, ValueError):
    """An image, array or video cannot be used."""


class ModelError(EadnetError, ValueError):
    """A model file is missing, damaged or too new."""


class DataError(EadnetError, ValueError):
    """A labelled data set cannot be used as it is."""


class OptionError(EadnetError, ValueError):
    """An argument is invalid, or this machine does not support its value."""


class MissingExtraError(EadnetError, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a ModuleNotFoundError in the block to an error that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name == "onnxruntime" and sys.version_info >= (3, 15):
            raise MissingExtraError(
                f"onnxruntime is not installed, and eadnet's {extra!r} extra installs it only on "
                "Python 3.14, because it has no later build yet."
            ) from error
        raise MissingExtraError(
            f"{error.name} is not installed. Install eadnet's {extra!r} extra: "
            f'pip install ".[{extra}]" in a clone.'
        ) from error
