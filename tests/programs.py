"""A marker for tests that call other programs."""

import shutil

import pytest


def needs(program):
    """Return a marker that skips the test unless `program` is on the PATH."""
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")
