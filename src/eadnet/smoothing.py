"""Temporal smoothing, which keeps labels from flickering between a video's frames."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eadnet.errors import OptionError
from eadnet.media.samples import Pixels
from eadnet.model.file import Float32Array
from eadnet.result import Result

DEFAULT_STRENGTH = 0.75
_ERROR_SCALE = 16.0
"""The mean gray-level error after warping at which the history's weight falls to 1/e."""
_ERROR_WINDOW = 3, 3
_MIN_MEAN_MATCH = 0.7
"""A frame that matches less well follows a cut. Consecutive frames of a drive score over 0.9."""
_MIN_FLOW_SIDE = 48
"""OpenCV's optical flow needs room for its patches and pyramid."""
_REMAP_CHANNELS = 4


class _History(NamedTuple):
    gray: Pixels
    logits: Float32Array


class TemporalSmoother:
    """Averages each frame's logits with those of earlier frames. Use one for each video.

    The earlier logits follow the scene's motion by optical flow. They are discarded wherever the
    warped frame does not match the new one, and entirely after a cut, so labels do not lag.
    """

    def __init__(self, strength: float = DEFAULT_STRENGTH) -> None:
        """`strength`, in [0, 1), is the weight of the earlier frames where the motion is known."""
        import cv2

        if not 0 <= strength < 1:
            raise OptionError(f"strength must be at least 0 and less than 1, not {strength}.")
        self._strength = strength
        self._history: _History | None = None
        self._optical_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._optical_flow.setFinestScale(0)

    def smooth(self, result: Result) -> Result:
        """Return the smoothed result of the next frame. A change of size starts a new average."""
        logits = np.ascontiguousarray(result.inference.logits())
        current = _History(_resize_to_gray(result.context.pixels, logits.shape), logits)
        previous, self._history = self._history, current
        if previous is None or previous.logits.shape != logits.shape:
            return result
        self._history = _History(current.gray, self._blend(previous, current))
        return Result(result.context, result.inference.decode(self._history.logits))

    def _blend(self, previous: _History, current: _History) -> Float32Array:
        import cv2

        positions = self._find_previous_positions(previous.gray, current.gray)
        warped_gray = cv2.remap(
            previous.gray.astype(np.float32),
            positions,
            None,
            cv2.INTER_LINEAR,
            borderMode=cv2.BORDER_REPLICATE,
        )
        error = cv2.blur(np.abs(warped_gray - current.gray), _ERROR_WINDOW)
        match = np.exp(-np.square(error / _ERROR_SCALE))
        if match.mean() < _MIN_MEAN_MATCH:
            return current.logits
        blended = _warp_logits(previous.logits, positions)
        blended -= current.logits
        blended *= self._strength * match[..., None]
        blended += current.logits
        return blended

    def _find_previous_positions(self, previous_gray: Pixels, gray: Pixels) -> Float32Array:
        """Return the (x, y) in the previous frame of each pixel of `gray`, (height, width, 2)."""
        height, width = gray.shape
        padding = [(0, max(0, _MIN_FLOW_SIDE - side)) for side in gray.shape]
        padded = [np.pad(frame, padding, "edge") for frame in (gray, previous_gray)]
        flow: NDArray[Any] = self._optical_flow.calc(padded[0], padded[1], None)  # type: ignore[call-overload]
        positions = np.ascontiguousarray(flow[:height, :width])
        positions[..., 0] += np.arange(width)
        positions[..., 1] += np.arange(height)[:, None]
        return positions


def _resize_to_gray(pixels: Pixels, logits_shape: tuple[int, ...]) -> Pixels:
    import cv2

    # Green approximates luminance in both channel orders.
    green = cv2.extractChannel(pixels, 1)
    size_wh = logits_shape[1], logits_shape[0]
    return np.asarray(cv2.resize(green, size_wh, interpolation=cv2.INTER_AREA), np.uint8)


def _warp_logits(logits: Float32Array, positions: Float32Array) -> Float32Array:
    """Resample `logits` at `positions`. Bilinear warps would blur thin objects away over time."""
    import cv2

    warped = np.empty_like(logits)
    for start in range(0, logits.shape[2], _REMAP_CHANNELS):
        channels = slice(start, start + _REMAP_CHANNELS)
        part = cv2.remap(
            logits[..., channels], positions, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
        )
        warped[..., channels] = np.atleast_3d(part)
    return warped
