import json
import shutil
import signal
import subprocess
import threading
import time
import traceback
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prediction.camera_server import FRAME_INTERVAL_S, CameraServer, decode_frame_number
from prediction.video_helpers import (
    COMMAND,
    collect_outcomes,
    list_files,
    read_frames,
    read_timestamps,
    run_command,
    write_video,
)

from eadnet import ImageError
from eadnet.media.sources import find_sources
from eadnet.media.video import live_reader, opening
from eadnet.prediction import predict, stream

SCHEMES = pytest.mark.parametrize("scheme", ["http", "rtsp"])


@pytest.fixture(autouse=True)
def _shorten_retries(monkeypatch):
    monkeypatch.setattr(live_reader, "_RETRY_INTERVAL_S", 0.05)


@SCHEMES
def test_live_source_yields_newest_frame_and_counts_drops(make_segmenter, scheme):
    inference_s, latencies_s, received = 0.11, [], []
    with CameraServer() as camera:
        frames = stream(make_segmenter(inference_s), f"{scheme}://{camera.host}/live")
        with closing(frames):
            for frame in islice(frames, 20):
                number = decode_frame_number(frame.result.labels)
                latencies_s.append(time.monotonic() - camera.send_times_s[number] - inference_s)
                received.append((number, frame.index + frame.dropped))
    assert all(number == counted for number, counted in received)
    assert frame.dropped > 30
    assert np.median(latencies_s[:10]) < 2 * FRAME_INTERVAL_S
    assert np.median(latencies_s[10:]) < 2 * FRAME_INTERVAL_S
    assert not any("_run" in thread.name for thread in threading.enumerate())


@SCHEMES
def test_a_lost_stream_reconnects_into_the_same_recording(segmenter, tmp_path, scheme):
    with CameraServer(disconnect_after=12) as camera:
        url = f"{scheme}://{camera.host}/live"
        with closing(stream(segmenter, url)) as frames:
            assert any(decode_frame_number(frame.result.labels) > 15 for frame in frames)
        (outcome,) = collect_outcomes(segmenter, url, tmp_path, seconds=1)
    times = read_timestamps(outcome.files["overlay"])
    assert (len(times), outcome.error) == (outcome.frames, None)
    assert camera.connection_count >= 4
    assert times == sorted(set(times))


def test_a_stream_that_stays_lost_keeps_its_recording(segmenter, tmp_path):
    with CameraServer(disconnect_after=10) as camera:
        (outcome,) = collect_outcomes(segmenter, f"http://{camera.host}/", tmp_path, reconnect_s=0)
    assert "the stream was lost" in outcome.error
    assert outcome.frames + outcome.dropped == 10
    assert len(read_frames(outcome.files["overlay"])) == outcome.frames


def test_seconds_limit_applies_while_stream_is_lost(segmenter, tmp_path):
    with CameraServer() as camera:
        threading.Timer(0.5, setattr, [camera, "is_running", False]).start()
        (outcome,) = collect_outcomes(segmenter, f"http://{camera.host}/", tmp_path, seconds=0.8)
    assert outcome.error is None
    assert 0 < len(read_frames(outcome.files["overlay"])) == outcome.frames


def test_unfinished_recording_is_playable(segmenter, tmp_path):
    def copy_temporary_file(frame):
        if frame.index == 40:
            shutil.copy(*tmp_path.glob("overlays/.partial-*.mp4"), tmp_path / "killed.mp4")
            raise KeyboardInterrupt

    with CameraServer() as camera, pytest.raises(KeyboardInterrupt):
        predict(segmenter, f"http://{camera.host}/", tmp_path, on_frame=copy_temporary_file)
    assert len(read_frames(tmp_path / "killed.mp4")) >= 15


def test_remote_file_yields_every_frame_and_ends(make_segmenter, tmp_path):
    video = write_video(tmp_path / "a.mp4", movflags="faststart").read_bytes()
    with CameraServer(file=video) as server:
        frames = list(stream(make_segmenter(0.01), f"http://{server.host}/a.mp4"))
    assert (len(frames), frames[-1].dropped) == (30, 0)


@pytest.mark.parametrize(
    ("scheme", "stop"), [("http", signal.SIGINT), ("rtsp", signal.SIGTERM), ("http", signal.SIGHUP)]
)
def test_stopped_recording_is_playable_and_contains_no_password(tmp_path, scheme, stop):
    with CameraServer(login="admin:s3cr@t") as camera:
        url = f"{scheme}://admin:s3cr%40t@{camera.host}/s3cr?pwd=s3cr"
        process = subprocess.Popen(
            [*COMMAND, url, "--json", "--size", "native"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=tmp_path,
            preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL),
        )
        with process:
            output = b"".join(islice(process.stdout, 6))
            process.send_signal(stop)
            process.send_signal(stop)  # A second signal must not corrupt the recording.
            output += process.stdout.read()
    *frames, summary = map(json.loads, output.splitlines())
    assert process.returncode == 130
    assert frames[0]["source"] == f"{scheme}://{camera.host}"
    assert list_files(tmp_path) == [summary["overlay"]]
    assert len(read_frames(tmp_path / summary["overlay"])) == summary["frames"] >= 5
    assert b"s3cr" not in output + (tmp_path / summary["overlay"]).read_bytes()


@SCHEMES
def test_a_refused_login_is_one_line_without_the_password(segmenter, tmp_path, scheme):
    with CameraServer(login="admin:other") as camera:
        url = f"{scheme}://admin:s3cret@{camera.host}/"
        run = run_command(url, cwd=tmp_path)
        with pytest.raises(ImageError, match="401") as caught:
            next(stream(segmenter, url))
    assert (run.returncode, run.stderr) == (1, f"error: {caught.value}\n")
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@given(
    st.sampled_from(
        [
            "rtsp://admin:{}@camera:554/live",
            "rtsp:/admin:{}@camera/live",
            "admin:{}@camera/live",
            " http://camera/video?user=admin&pwd={}",
            "camera/video?user=admin&pwd={}",
            "rtsp://camera/user=admin_password={}_channel=1",
        ]
    ),
    st.text("@:/?#&% \n", max_size=3),
)
def test_no_part_of_a_password_is_shown(template, symbols):
    (source,) = find_sources([template.format(f"zzz{symbols}zzz")])
    assert "zzz" not in f"{source.display_name} {source.output_name} {source.error} {source!r}"


def test_a_certificate_must_be_trusted(segmenter, tls, monkeypatch):
    context, certificate_path = tls
    with CameraServer(tls=context) as camera:
        with pytest.raises(ImageError, match="certificate"):
            next(stream(segmenter, f"https://{camera.host}/"))
        monkeypatch.setenv("SSL_CERT_FILE", certificate_path)
        with closing(stream(segmenter, f"https://{camera.host}/")) as frames:
            assert next(frames).image.shape == (64, 256, 3)


def test_missing_camera_error_has_its_index(segmenter):
    with pytest.raises(ImageError, match="camera 9999"):
        next(stream(segmenter, 9999))


@SCHEMES
def test_stream_that_turns_to_garbage_is_lost(segmenter, tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(opening, "READ_TIMEOUT_S", 0.3)
    with CameraServer(garbage_after=10) as camera:
        url = f"{scheme}://{camera.host}/"
        (outcome,) = collect_outcomes(segmenter, url, tmp_path, reconnect_s=0)
    assert "the stream was lost" in outcome.error
    assert 0 < len(read_frames(outcome.files["overlay"])) == outcome.frames <= 10


def test_recording_of_killed_process_is_recovered_by_next_run(segmenter, tmp_path):
    with CameraServer() as camera:
        command = [*COMMAND, f"http://{camera.host}/", "--json", "--size", "native"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path) as process:
            next(line for line in process.stdout if json.loads(line)["time_s"] > 1.2)
            process.kill()
    with pytest.warns(UserWarning, match="Recovered"):
        predict(segmenter, [], tmp_path / "out")
    (recording,) = list_files(tmp_path / "out")
    assert recording == f"overlays/http-{camera.host.replace(':', '-')}.mp4"
    assert read_timestamps(tmp_path / "out" / recording)[-1] > 0.3
