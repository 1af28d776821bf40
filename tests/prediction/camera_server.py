"""A 30 frames-a-second network camera on loopback, speaking MJPEG over HTTP and H.264 over RTSP."""

import base64
import io
import math
import re
import socketserver
import struct
import threading
import time
from contextlib import suppress
from itertools import count

import av
import numpy as np
from PIL import Image

FRAME_INTERVAL_S = 1 / 30
_BIT_COUNT = 16
_SDP = b"v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"


def draw_frame_number(number):
    """Return stripes that encode `number` in binary: red for 0 and green for 1."""
    bits = number >> np.arange(_BIT_COUNT) & 1
    return (np.eye(3, dtype=np.uint8)[bits] * 220)[None].repeat(64, 0).repeat(16, 1)


def decode_frame_number(labels):
    return int(labels[0, 8::16] @ (1 << np.arange(_BIT_COUNT)))


class CameraServer(socketserver.ThreadingTCPServer):
    """`send_times_s[n]` is frame n's time. Connections close after `disconnect_after` frames."""

    daemon_threads = True

    def __init__(
        self, login=None, disconnect_after=None, file=None, tls=None, garbage_after=math.inf
    ):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.login, self.disconnect_after, self.file = login, disconnect_after, file
        self.garbage_after = garbage_after
        self.host = f"127.0.0.1:{self.server_address[1]}"
        self.send_times_s, self.connection_count, self.is_running = [], 0, True
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def server_close(self):
        self.is_running = False
        self.shutdown()
        super().server_close()

    def corrupt(self, payload):
        """Return `payload`, or zeros of its length once `garbage_after` frames have been sent."""
        return bytes(len(payload)) if len(self.send_times_s) > self.garbage_after else payload

    def generate_frames(self):
        self.connection_count += 1
        due = time.monotonic()
        for _ in range(self.disconnect_after) if self.disconnect_after else count():
            due = max(due + FRAME_INTERVAL_S, time.monotonic())
            time.sleep(max(0, due - time.monotonic()))
            if not self.is_running:
                return
            self.send_times_s.append(time.monotonic())
            yield draw_frame_number(len(self.send_times_s) - 1)


class _RequestHandler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            while request := b"".join(iter(self._read_line, b"")):
                if not self._handle_request(request):
                    return

    def _read_line(self):
        return self.rfile.readline().removeprefix(b"\r\n")

    def _handle_request(self, request):
        method, sequence = request.split()[0], re.search(rb"CSeq: \d+\r\n", request)

        def reply(headers=b"", body=b"", status=b"200 OK"):
            start = (
                b"RTSP/1.0 %s\r\n%s" % (status, sequence[0])
                if sequence
                else b"HTTP/1.0 %s\r\n" % status
            )
            length = b"Content-Length: %d\r\n" % len(body) if body else b""
            self.wfile.write(start + headers + length + b"\r\n" + body)

        if self.server.login and base64.b64encode(self.server.login.encode()) not in request:
            reply(b'WWW-Authenticate: Basic realm="camera"\r\n', status=b"401 Unauthorized")
            return bool(sequence)
        if self.server.file:
            reply(body=self.server.file)
        elif method == b"GET":
            reply(b"Content-Type: multipart/x-mixed-replace; boundary=frame\r\n")
            self._send_mjpeg()
        else:
            transport = b"Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
            reply(transport, _SDP if method == b"DESCRIBE" else b"")
            if method != b"PLAY":
                return True
            self._send_rtp()
        return False

    def _send_mjpeg(self):
        for image in self.server.generate_frames():
            jpeg = io.BytesIO()
            Image.fromarray(image).save(jpeg, "JPEG")
            head = (
                b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % jpeg.tell()
            )
            self.wfile.write(head + self.server.corrupt(jpeg.getvalue()) + b"\r\n")

    def _send_rtp(self):
        encoder, sequence = av.CodecContext.create("libx264", "w"), count()
        encoder.width, encoder.height, encoder.pix_fmt = 16 * _BIT_COUNT, 64, "yuv420p"
        encoder.options, encoder.thread_count = {"tune": "zerolatency", "g": "30"}, 1
        for number, image in enumerate(self.server.generate_frames()):
            (packet,) = encoder.encode(av.VideoFrame.from_ndarray(image))
            units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
            for unit in units:
                kind = 96 + 128 * (unit is units[-1])
                rtp = struct.pack(">BBHII", 0x80, kind, next(sequence), 3000 * number, 1)
                rtp += unit[:1] + self.server.corrupt(unit[1:])
                self.wfile.write(struct.pack(">cBH", b"$", 0, len(rtp)) + rtp)
