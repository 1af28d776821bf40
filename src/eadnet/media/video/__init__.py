"""Video files, cameras and streams, through PyAV."""

from eadnet.errors import require_extra

with require_extra("video"):
    import av  # noqa: F401
