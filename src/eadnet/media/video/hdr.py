"""Converting HDR video (PQ or HLG, as ITU-R BT.2100 defines them) to the SDR that models know.

FFmpeg's scaler can do this too, but takes seconds to build its table in each thread.
"""

from functools import cache

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc
from numpy.typing import NDArray

from eadnet.media.samples import Pixels

HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
"""PQ and HLG."""

_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_SDR_GAMMA = 2.4  # ITU-R BT.1886
_KNEE = 0.8
"""Light above this fraction of reference white is compressed, so that highlights keep detail."""

_BT2020_LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_TABLE_SIZE = 1 << 16
_CHUNK_PIXELS = 1 << 14


def convert_to_sdr(signal: NDArray[np.uint16], transfer: int, primaries: int) -> Pixels:
    """Return full-range 16-bit (H, W, 3) RGB `signal` as uint8 RGB with BT.709 primaries."""
    pixels = np.empty(signal.shape, np.uint8)
    row_count = max(1, _CHUNK_PIXELS // signal.shape[1])
    for top in range(0, len(signal), row_count):
        row_chunk = signal[top : top + row_count]
        light = _get_decoding_table(transfer).take(row_chunk.reshape(-1, 3))
        if transfer == ColorTrc.ARIB_STD_B67:
            gain = (light @ _BT2020_LUMINANCE) ** (_HLG_SYSTEM_GAMMA - 1)
            light *= gain[:, None] * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS)
        if primaries != ColorPrimaries.BT709:
            light = light @ _BT2020_TO_BT709.T
        pixels[top : top + row_count] = _encode_sdr(light).reshape(row_chunk.shape)
    return pixels


@cache
def _get_decoding_table(transfer: int) -> NDArray[np.float32]:
    """Return each signal's light: relative to reference white for PQ, scene light for HLG."""
    signal = np.linspace(0, 1, _TABLE_SIZE)
    if transfer == ColorTrc.ARIB_STD_B67:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, highlights).astype(np.float32)
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    nits = 10_000 * ratio ** (1 / 0.1593017578125)
    return np.asarray(nits / _REFERENCE_WHITE_NITS, np.float32)


def _encode_sdr(light: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return code values plus 0.5, for truncation to uint8."""
    excess = np.maximum(light - _KNEE, 0)
    compressed = light.clip(1e-9, _KNEE) + excess / (1 + excess / (1 - _KNEE))
    return np.asarray(255 * compressed ** (1 / _SDR_GAMMA) + 0.5, np.float32)
