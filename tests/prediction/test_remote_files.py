import threading
import time
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from prediction.video_helpers import write_video

from eadnet import ImageError
from eadnet.media.video import opening
from eadnet.prediction import stream

TIMES_S = [Fraction(index, 30) for index in range(90)]


@contextmanager
def serve_directory(directory, send_length=False, tls_context=None, duration_s=0):
    """Serve each file over `duration_s`, without ranges. Yield the host and the requests."""
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            content = (directory / self.path[1:]).read_bytes()
            self.send_response(200)
            if send_length:
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            with suppress(OSError):
                for chunk in np.array_split(np.frombuffer(content, np.uint8), 30):
                    self.wfile.write(chunk)
                    time.sleep(duration_s / 30)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", requested_paths
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov", "frag_duration": "200000"}),
        ("a.mkv", {}),
        ("a.ts", {}),
        ("a.avi", {}),
    ],
)
def test_file_without_content_length_yields_every_frame_once(segmenter, tmp_path, name, options):
    write_video(tmp_path / name, TIMES_S, **options)
    with serve_directory(tmp_path) as (host, requested_paths):
        frames = list(stream(segmenter, f"http://{host}/{name}", reconnect_s=0))
    assert (len(frames), frames[-1].dropped, len(requested_paths)) == (90, 0, 1)


def test_fragmented_mp4_that_arrives_in_real_time_is_live(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "_RATE_PROBE_S", 0.2)
    write_video(tmp_path / "a.mp4", TIMES_S, movflags="frag_every_frame+empty_moov")
    with (
        serve_directory(tmp_path, duration_s=3) as (host, _),
        closing(opening.open_url(f"http://{host}/a.mp4")) as connection,
    ):
        assert not opening.is_finite(connection)


@pytest.mark.parametrize("send_length", [False, True])
def test_mp4_with_index_last_is_read_from_server_that_cannot_seek(segmenter, tmp_path, send_length):
    path = write_video(tmp_path / "a.mov", TIMES_S, codec="rawvideo", pixel_format="rgb24")
    assert path.stat().st_size > 500_000  # Larger than FFmpeg's read buffer.
    with serve_directory(tmp_path, send_length) as (host, _):
        assert len(list(stream(segmenter, f"http://{host}/a.mov", reconnect_s=0))) == 90


@pytest.mark.parametrize("segment_type", ["mpegts", "fmp4"])
def test_hls_segments_use_ssl_cert_file(segmenter, tmp_path, monkeypatch, tls, segment_type):
    def set_gop_size(video):
        video.codec_context.gop_size = 30

    options = {"hls_time": "1", "hls_playlist_type": "vod", "hls_segment_type": segment_type}
    write_video(tmp_path / "a.m3u8", TIMES_S, configure_stream=set_gop_size, **options)
    context, certificate_path = tls
    with serve_directory(tmp_path, True, context) as (host, _):
        with pytest.raises(ImageError, match="SSL_CERT_FILE"):
            next(stream(segmenter, f"https://{host}/a.m3u8"))
        monkeypatch.setenv("SSL_CERT_FILE", certificate_path)
        assert len(list(stream(segmenter, f"https://{host}/a.m3u8"))) == 90
