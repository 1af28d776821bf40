"""Errors and warnings about a data set."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

_MAX_NAMED_FILE_COUNT = 3


@dataclass(frozen=True, slots=True)
class Problem:
    """An error stops training and scoring. A warning does not."""

    severity: Literal["error", "warning"]
    message: str
    files: tuple[str, ...] = ()
    """The files that have the problem, unless `message` names the only one."""

    @property
    def summary(self) -> str:
        """The message of `group_problems` without its count of files."""
        return self.message.rpartition(" (")[0] or self.message

    def __str__(self) -> str:
        if not self.files:
            return self.message
        named = ", ".join(self.files[:_MAX_NAMED_FILE_COUNT])
        unnamed_count = len(self.files) - _MAX_NAMED_FILE_COUNT
        suffix = f" and {unnamed_count:,} more" if unnamed_count > 0 else ""
        return f"{self.message} {named}{suffix}"


def make_error(message: object) -> Problem:
    return Problem("error", str(message))


def make_warning(message: object) -> Problem:
    return Problem("warning", str(message))


def group_problems(problem: Problem, files: Iterable[str]) -> list[Problem]:
    """Return `problem` once for all of `files`, or an empty list if there are none."""
    paths = tuple(files)
    message = f"{problem.message} ({len(paths):,}):"
    return [Problem(problem.severity, message, paths)] if paths else []
