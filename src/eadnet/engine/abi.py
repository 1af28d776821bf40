"""The manifest's constants for the planner. kernels/eadnet_kernels/abi.py documents each one."""

import math
from enum import IntEnum

from eadnet.native.manifest import CONSTANTS, ENGINE, EPILOGUE_FIELDS

PANEL = CONSTANTS["PANEL"]
OVERRUN = CONSTANTS["OVERRUN"]
MAX_RUN = CONSTANTS["MAX_RUN"]
UPSAMPLE_CLASS_GROUP = CONSTANTS["UPSAMPLE_CLASS_GROUP"]
DEPTHWISE_ROW_BYTES = CONSTANTS["DEPTHWISE_ROW_BYTES"]
DEPTHWISE_SHIFT = CONSTANTS["DEPTHWISE_SHIFT"]

KERNELS = ENGINE.kernels
"""A plan refers to a kernel by its index here."""


class EpilogueField(IntEnum):
    """The rows of an op's tables, which have one column for each output channel."""

    BIAS = EPILOGUE_FIELDS["BIAS"]
    ADDEND_SCALE = EPILOGUE_FIELDS["ADDEND_SCALE"]
    SCALE = EPILOGUE_FIELDS["SCALE"]
    NEGATIVE_SCALE = EPILOGUE_FIELDS["NEGATIVE_SCALE"]
    ZERO_POINT = EPILOGUE_FIELDS["ZERO_POINT"]
    TAPS = EPILOGUE_FIELDS["TAPS"]


def count_summed_groups(depth: int) -> int:
    """Return how many groups of four, in a run of `depth` weights, are summed in 16 bits.

    int8 weights must be scaled so that those sums cannot overflow.
    """
    return math.gcd(depth // 4, CONSTANTS["MAX_SUMMED_GROUPS"])
