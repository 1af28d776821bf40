"""A ROS 2 node that publishes the labels of each camera image.

    python3 segmentation_node.py --ros-args -p model:=runs/first -r image:=/camera/image_raw

It subscribes to `image`, and publishes `labels`: a mono8 image of class indices, with the input's
header. It has been tested only with mocks of rclpy and sensor_msgs, never in ROS 2 itself.
"""

import array
from typing import Any

import numpy as np
import rclpy
from numpy.typing import NDArray
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Image

import eadnet

ENCODINGS = {
    "rgb8": ("u1", 3),
    "bgr8": ("u1", 3),
    "rgba8": ("u1", 4),
    "bgra8": ("u1", 4),
    "mono8": ("u1", 1),
    "mono16": ("u2", 1),
    "16UC1": ("u2", 1),
    "32FC1": ("f4", 1),
}
"""The NumPy type and the band count of each supported `Image.encoding`."""


def decode_image(message: Image) -> NDArray[Any]:
    """Return a message's samples, (height, width, bands), in native byte order."""
    type_code, band_count = ENCODINGS[message.encoding]
    dtype = np.dtype((">" if message.is_bigendian else "<") + type_code)
    shape = message.height, message.width, band_count
    strides = message.step, band_count * dtype.itemsize, dtype.itemsize
    return np.ndarray(shape, dtype, message.data, strides=strides).astype(type_code, copy=False)


class SegmentationNode(Node):
    def __init__(self) -> None:
        super().__init__("eadnet")
        self._segmenter = eadnet.load(self.declare_parameter("model", "camvid").value)
        self._publisher = self.create_publisher(Image, "labels", 1)
        # A depth of 1 drops older frames when the camera is faster than the model.
        qos = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
        self.create_subscription(Image, "image", self._publish_labels, qos)
        self.get_logger().info(f"Classes: {dict(enumerate(self._segmenter.classes))}")

    def _publish_labels(self, message: Image) -> None:
        if message.encoding not in ENCODINGS:
            text = f"The encoding {message.encoding!r} is not one of {', '.join(ENCODINGS)}."
            self.get_logger().error(text, throttle_duration_sec=5)
            return
        is_bgr = message.encoding.startswith("bgr")
        labels = self._segmenter(decode_image(message), bgr=is_bgr).labels
        output = Image(header=message.header, encoding="mono8")
        output.height, output.width, output.step = message.height, message.width, message.width
        output.data = array.array("B", labels.tobytes())
        self._publisher.publish(output)


def main() -> None:
    rclpy.init()
    try:
        rclpy.spin(SegmentationNode())
    except KeyboardInterrupt, ExternalShutdownException:
        pass
    finally:
        rclpy.try_shutdown()


if __name__ == "__main__":
    main()
