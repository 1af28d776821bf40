import dataclasses
import shutil
import ssl
import subprocess
import time

import numpy as np
import pytest

from eadnet import Segmenter
from eadnet.backends.base import Inference
from eadnet.backends.decoding import LogitDecoder
from eadnet.model.file import read_model


class BrightestChannelBackend:
    """A back end with a known result: class 0, 1 or 2 where red, green or blue is brightest."""

    name, precision, is_engine = "test", "float32", False

    def __init__(self, delay_s):
        self._delay_s = delay_s

    def run(self, image, working_hw, output_hw, bgr):
        time.sleep(self._delay_s)
        labels = image.argmax(2).astype(np.uint8)
        return Inference(
            labels,
            confidence=lambda: image.max(2).astype(np.float32) / 255,
            probability=lambda class_index: (labels == class_index).astype(np.float32),
            logits=lambda: image.astype(np.float32),
            decode=lambda logits: LogitDecoder(logits, output_hw, (0, 0)).make_inference(),
        )


@pytest.fixture(scope="session")
def make_segmenter():
    model = read_model("camvid")
    others = [f"other {index}" for index in range(3, len(model.classes))]
    colors = ((250, 250, 0), (0, 200, 250), (250, 120, 0), *model.colours[3:])
    model = dataclasses.replace(model, classes=("red", "green", "blue", *others), colours=colors)

    def make(delay_s=0.0, threads=2, **model_fields):
        backend = BrightestChannelBackend(delay_s)
        return Segmenter(dataclasses.replace(model, **model_fields), "native", threads, backend)

    return make


@pytest.fixture(scope="session")
def segmenter(make_segmenter):
    return make_segmenter()


@pytest.fixture(autouse=True)
def _disable_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """A server's SSLContext for 127.0.0.1, and the path of its self-signed certificate."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    directory = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key"
    request += " -out certificate -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split()], cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "certificate", directory / "key")
    return context, str(directory / "certificate")
