"""File locks that the operating system releases when their process dies, even by SIGKILL."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CONTENDED_ERRORS = (errno.EAGAIN, errno.EACCES, errno.EDEADLK)


@contextmanager
def lock_file(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Create and lock `path` for the block, then remove it. Yield whether the lock is held.

    The lock excludes other threads as well as other processes. It is not held if it is taken and
    `wait` is false, or if the file system has no locks.
    """
    while True:
        with path.open("ab") as file:
            is_held = _acquire(file.fileno(), wait)
            if is_held and not _is_still_linked(file.fileno(), path):
                continue  # The previous holder removed the file while this one waited.
            try:
                yield is_held
            finally:
                if sys.platform == "win32":  # Windows cannot remove an open file.
                    file.close()
                if is_held or wait:
                    with suppress(OSError):
                        path.unlink()
            return


def _acquire(descriptor: int, wait: bool) -> bool:
    while True:
        try:
            _lock_descriptor(descriptor, wait)
        except OSError as error:
            if wait and error.errno in _CONTENDED_ERRORS:  # Windows waits only ten seconds.
                continue
            return False
        return True


def _lock_descriptor(descriptor: int, wait: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _is_still_linked(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
