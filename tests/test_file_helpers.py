"""The directory walker and the safe output paths."""

import os

import pytest

from eadnet.errors import OptionError
from eadnet.files import (
    atomic_write,
    check_unused,
    check_writable,
    claim_directory,
    compute_file_digest,
    walk_directories,
)


def test_walker_follows_links_but_no_cycle(tmp_path):
    (tmp_path / "a/.hidden").mkdir(parents=True)
    (tmp_path / "a/file").touch()
    os.mkfifo(tmp_path / "a/fifo")
    for name, target in {"a/up": "..", "b": "a", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(target)
    actual = [(listing.parts, listing.file_names) for listing in walk_directories(tmp_path)]
    assert actual == [((), ["loop"]), (("a",), ["file"]), (("b",), ["file"])]


def test_digest_is_the_start_of_sha256(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    assert compute_file_digest(tmp_path / "file") == 0xBA7816BF8F01CFEA


@pytest.mark.parametrize("check", [check_unused, check_writable])
@pytest.mark.parametrize("name", ["loop", "loop/out"])
def test_looping_link_is_refused_as_output(tmp_path, check, name):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OptionError, match="loop"):
        check(tmp_path / name)


def test_second_of_two_concurrent_file_writers_is_refused(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(OptionError, match="already exists"):  # noqa: SIM117
        with atomic_write(path, overwrite=False) as slow_path:
            slow_path.write_text("slow")
            with atomic_write(path, overwrite=False) as fast_path:
                fast_path.write_text("fast")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["fast"]


def test_second_of_two_concurrent_directory_writers_is_refused(tmp_path):
    with claim_directory(tmp_path / "out"):  # noqa: SIM117
        with pytest.raises(OptionError, match="already exists"), claim_directory(tmp_path / "out"):
            pass
    assert not any((tmp_path / "out").iterdir())
