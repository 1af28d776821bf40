"""The constants that the kernels, the C runners and the Python planner must agree on.

The manifest and kernels.h are written from this module.
"""

import math
from enum import IntEnum

PANEL = 16
"""A packed matrix has the layout [outputs / PANEL, depth / group, PANEL, group]."""

OVERRUN = 16
"""Inference kernels have no tail loops, so they may write this many pixels past a row's end."""

LEAD_BYTES = 256
"""An input row's buffer starts this many bytes before pixel 0, so that taps can read left of it."""

MAX_RUN = 64
"""The largest number of pixels that the kernels in inference/head.py process at a time."""

UPSAMPLE_CLASS_GROUP = 4
"""`upsample_width` rounds the class count up to a multiple of this."""

DEPTHWISE_ROW_BYTES = 64
"""Each plane's row of a depthwise table is repeated to this length, to fill the widest vector."""

DEPTHWISE_SHIFT = 7
"""An 8-bit activation is shifted left by this many bits before a depthwise conv."""

MAX_SUMMED_GROUPS = 4
"""The largest number of four-weight groups whose products are summed in 16 bits."""

MAX_SOURCES = 3
"""The number of input rows of a pointwise kernel."""

CHANNEL_GROUP = 16
"""Training kernels process this many channels at a time, which is one cache line of float32."""

CONSTANTS = {
    "PANEL": PANEL,
    "OVERRUN": OVERRUN,
    "LEAD_BYTES": LEAD_BYTES,
    "MAX_RUN": MAX_RUN,
    "UPSAMPLE_CLASS_GROUP": UPSAMPLE_CLASS_GROUP,
    "DEPTHWISE_ROW_BYTES": DEPTHWISE_ROW_BYTES,
    "DEPTHWISE_SHIFT": DEPTHWISE_SHIFT,
    "MAX_SUMMED_GROUPS": MAX_SUMMED_GROUPS,
    "MAX_SOURCES": MAX_SOURCES,
    "CHANNEL_GROUP": CHANNEL_GROUP,
}

IMAGE_CHANNEL_COUNTS = (3, 4)
BLOCK_WIDTHS = (64, 128)
CONCAT_CONV_WIDTHS = ((3, 16), (4, 16), (16, 64), (64, 128))
"""The (input, output) channel counts that have a kernel."""

INTEGER_ARGUMENTS = (
    "y",
    "width",
    "height",
    "source_width",
    "source_height",
    "source_pitch",
    "bgr",
    "padding",
)
"""An inference kernel's scalar arguments are the float32 `fraction`, these, and the constants."""

CONSTANT_ARGUMENT_COUNT = 4


class EpilogueField(IntEnum):
    """The rows of an op's tables, which have one column for each output channel.

    accumulator = BIAS + ADDEND_SCALE * (a residual or pooled value) + the conv's products
    output = accumulator * (NEGATIVE_SCALE if accumulator < 0 else SCALE) + ZERO_POINT
    """

    BIAS = 0
    ADDEND_SCALE = 1
    SCALE = 2
    NEGATIVE_SCALE = 3
    ZERO_POINT = 4
    TAPS = 5
    """This row and those after it hold depthwise weights."""


def count_summed_groups(depth: int) -> int:
    """Return how many groups of four, in a run of `depth` weights, are summed in 16 bits."""
    return math.gcd(depth // 4, MAX_SUMMED_GROUPS)
