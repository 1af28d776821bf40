"""The programs in examples/."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import cv2
import numpy as np
import pytest
from programs import needs

import eadnet
from eadnet.media.sample import load_sample

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@needs("cmake")
@needs("c++")
def test_the_opencv_example_segments_a_video(exported, tmp_path):
    source_directory = EXAMPLES_DIRECTORY / "opencv"
    command = ["cmake", "-S", source_directory, "-B", tmp_path, f"-Deadnet_DIR={exported()}"]
    configuration = subprocess.run(command, capture_output=True, text=True)
    if "OpenCVConfig.cmake" in configuration.stderr:
        pytest.skip("needs libopencv-dev")
    assert configuration.returncode == 0, configuration.stderr
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    frame = load_sample((96, 128))[..., ::-1].copy()
    writer = cv2.VideoWriter(tmp_path / "in.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (128, 96))
    for _ in range(3):
        writer.write(frame)
    writer.release()

    paths = exported() / "model.eadnet", tmp_path / "in.avi", tmp_path / "out.avi"
    lines = subprocess.check_output([tmp_path / "segment_video", *paths], text=True).splitlines()
    result = eadnet.load("camvid", 64)(cv2.VideoCapture(tmp_path / "in.avi").read()[1], bgr=True)
    name, confidence = lines[0].split("\t")
    assert name == result.classes[np.bincount(result.labels.ravel()).argmax()]
    assert float(confidence) == pytest.approx(result.confidence.mean(), abs=0.02)
    assert len(lines) == cv2.VideoCapture(tmp_path / "out.avi").get(cv2.CAP_PROP_FRAME_COUNT) == 3


def test_the_ros_node_publishes_labels_through_a_mock_of_rclpy(monkeypatch):
    ros = MagicMock(Image=SimpleNamespace)
    ros.declare_parameter.return_value.value = "camvid"

    class Node:
        def __init__(self, name):
            pass

        def __getattr__(self, name):
            return getattr(ros, name)

    ros.Node = Node
    for name in ("rclpy", "rclpy.executors", "rclpy.node", "rclpy.qos", "sensor_msgs.msg"):
        monkeypatch.setitem(sys.modules, name, ros)
    runpy.run_path(EXAMPLES_DIRECTORY / "ros2" / "segmentation_node.py")["SegmentationNode"]()
    callback = ros.create_subscription.call_args.args[2]

    image = load_sample((48, 64))
    rows = np.pad(image[..., ::-1].reshape(48, -1), ((0, 0), (0, 5)))
    fields = {"height": 48, "width": 64, "step": 197, "is_bigendian": 0, "header": "stamp"}
    callback(SimpleNamespace(encoding="bayer_rggb8", data=rows.tobytes(), **fields))
    callback(SimpleNamespace(encoding="bgr8", data=rows.tobytes(), **fields))
    ((output,),) = [call.args for call in ros.create_publisher.return_value.publish.call_args_list]
    assert (output.header, output.encoding, output.step) == ("stamp", "mono8", 64)
    assert bytes(output.data) == eadnet.load()(image).labels.tobytes()
    assert "bayer_rggb8" in ros.get_logger().error.call_args.args[0]
