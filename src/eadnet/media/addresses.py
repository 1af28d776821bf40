"""Recognizing cameras and URLs, and displaying them without credentials."""

import re
from pathlib import Path

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+.-]+"
_PLAIN_URL = re.compile(
    rf"({_SCHEME})://(?:[^/?#]*@)?([\w.-]+|\[[\w:.%]+\])(:\d+)?(?:[/?#][^@]*)?", re.DOTALL
)


def is_camera(source: str) -> bool:
    """Return whether `source` is a camera's index or device path."""
    if source.isascii() and source.isdecimal():
        return not Path(source).exists()
    return source.startswith(("/dev/video", "/dev/v4l/"))


def is_url(source: str) -> bool:
    """Return whether `source` starts with a URL scheme."""
    return re.match(rf"\s*{_SCHEME}://", source) is not None


def may_contain_password(source: str) -> bool:
    """Return whether `source` resembles a URL, even a mistyped one, with a login or a query."""
    return re.search(r"..:.*@|[?&]\w+=", source, re.DOTALL) is not None


def get_public_address(url: str) -> tuple[str, str]:
    """Return the scheme and the host with its port: the only parts of `url` that are safe to show.

    Cameras also take passwords in the path and the query. The host is "hidden" if an "@" makes it
    ambiguous.
    """
    if match := _PLAIN_URL.fullmatch(url.strip()):
        return match[1], match[2] + (match[3] or "")
    return url.strip().partition(":")[0], "hidden"
