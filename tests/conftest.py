import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# ONNX Runtime and OpenVINO report their use unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
# The test processes share the cores, so PyTorch's idle threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile(
    "eadnet",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("eadnet")


@pytest.fixture(scope="session")
def shared_data():
    """The directory beside the checkout that holds camvid/ and indoor/."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the real data sets in ../shared/data")
    return directory
