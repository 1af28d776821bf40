import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import av
import pytest
from prediction.video_helpers import read_frames, run_command, write_image

from eadnet import OptionError
from eadnet.media.camera_mode import CameraMode
from eadnet.media.video.cameras import get_open_arguments


@pytest.fixture(scope="module")
def stub_library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    library = tmp_path_factory.mktemp("v4l2") / "stub.so"
    source = Path(__file__).with_name("v4l2_stub.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@pytest.fixture
def record_camera(stub_library, tmp_path):
    """Run `predict` on the stub. Return its exit status, last JSON line and recorded frames."""

    def record(*arguments, **settings):
        environment = os.environ | {"LD_PRELOAD": str(stub_library)} | settings
        run = run_command(
            "/dev/video77", "--json", "--size", 64, *arguments, cwd=tmp_path, env=environment
        )
        assert run.returncode >= 0, f"killed by signal {-run.returncode}"
        summary = json.loads(run.stdout.splitlines()[-1])
        frames = read_frames(tmp_path / summary["overlay"]) if "overlay" in summary else []
        assert len(frames) == summary.get("frames", 0)
        return run.returncode, summary, frames

    return record


def test_unplugged_camera_ends_with_its_recording(record_camera):
    status, summary, frames = record_camera("--reconnect", 0, UNPLUGGED="40")
    assert status == 1
    assert "the stream was lost" in summary["error"]
    assert frames


def test_camera_survives_damaged_frames_and_replugging(record_camera):
    status, summary, frames = record_camera(
        "--seconds", 1.2, DAMAGED="5", UNPLUGGED="25", REPLUGGED="1"
    )
    assert (status, summary["error"]) == (0, None)
    assert frames[-1].time > 0.7


def test_mjpeg_is_the_default_mode(record_camera, tmp_path):
    jpeg_path = write_image(tmp_path / "frame.jpg", size_hw=(480, 640))
    _, _, frames = record_camera("--seconds", 0.001, "--opacity", 0, JPEG_FILE=str(jpeg_path))
    assert frames[0].to_ndarray(format="rgb24")[10, 10].tolist() == pytest.approx(
        (200, 40, 40), abs=6
    )


def test_camera_mode_selects_size_and_refuses_unsupported_size(record_camera):
    _, _, frames = record_camera("--seconds", 0.001, "--camera-mode", "320x240@30:YUYV")
    assert (frames[0].width, frames[0].height) == (320, 240)
    status, summary, _ = record_camera("--camera-mode", "800x600:yuyv422")
    assert status == 1
    assert "800x600:yuyv422. The nearest size is 640x480" in summary["error"]


@pytest.mark.parametrize("text", ["640x480", "@7.5", "gray16le", "1280x720@30:mjpeg", "@60:nv12"])
def test_camera_mode_round_trips(text):
    assert str(CameraMode.parse(text)) == text


@pytest.mark.parametrize("text", ["", "640", "0x0", "640x480@", "640x480mjpeg"])
def test_invalid_camera_mode_is_refused(text):
    with pytest.raises(OptionError, match="WIDTHxHEIGHT"):
        CameraMode.parse(text)


@pytest.mark.parametrize(
    ("platform", "expected"),
    [("win32", ("video=Rear", "dshow")), ("darwin", ("1", "avfoundation"))],
)
def test_open_arguments_on_other_platforms(monkeypatch, platform, expected):
    devices = [("Microphone", ["audio"]), ("Front", ["video"]), ("Rear", ["video"])]
    devices = [SimpleNamespace(name=name, media_types=types) for name, types in devices]
    monkeypatch.setattr(av, "enumerate_input_devices", lambda format_name: devices)
    monkeypatch.setattr("eadnet.media.video.cameras.sys", SimpleNamespace(platform=platform))
    name, input_format, options = get_open_arguments("1", CameraMode((720, 1280), 25))
    assert (name, input_format) == expected
    assert (options["video_size"], options["framerate"]) == ("1280x720", "25")
