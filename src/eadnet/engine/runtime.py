"""Runs one model on the engine."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eadnet.engine.abi import OVERRUN
from eadnet.engine.graph import Binding
from eadnet.engine.library import Library, bind_arrays
from eadnet.engine.lowering import lower_model
from eadnet.engine.plan import Bytes, allocate_aligned, make_plan
from eadnet.engine.structs import ENUMERATORS, RunArgs
from eadnet.engine.variants import Variant
from eadnet.model.architecture import get_feature_size
from eadnet.model.bands import Bands
from eadnet.model.file import Float32Array, Model
from eadnet.model.geometry import get_padding, get_stride

SizeHW = tuple[int, int]


class Session:
    """A model's plan and workspaces. Threads may share it, since each run takes its own workspace.

    Args:
        fused: False keeps every activation in the workspace, for calibration.
    """

    def __init__(
        self,
        library: Library,
        model: Model,
        variant: Variant,
        thread_count: int,
        *,
        fused: bool = True,
    ) -> None:
        self.plan = make_plan(variant, lower_model(model, variant), fused=fused)
        self._library = library
        self._thread_count = thread_count
        self._stride = get_stride(model.architecture)
        self._logits = next(each for each in self.plan.tensors if each.binding == Binding.LOGITS)
        self._idle_workspaces: list[Bytes] = []

    def make_args(self, image_hw: SizeHW, working_hw: SizeHW, output_hw: SizeHW) -> RunArgs:
        """Return the arguments for packed 8-bit pixels. `working_hw` has no padding yet."""
        padding_hw = get_padding(working_hw, self._stride)
        args = RunArgs(
            image_hw=image_hw,
            working_hw=(working_hw[0] + padding_hw[0], working_hw[1] + padding_hw[1]),
            output_hw=output_hw,
            padding_hw=padding_hw,
            thread_count=self._thread_count,
        )
        args.strip_rows = self._library.get_strip_rows(args)
        return args

    def get_softmax_size(self, args: RunArgs) -> SizeHW | None:
        """Return the size at which the softmax is evaluated, if that is not the output's."""
        height, width = args.working_hw
        return (height, width) if self._library.is_enlarged(args) else None

    def allocate_logits(self, args: RunArgs) -> Float32Array:
        """Return a buffer for the coarse logits, (height, width + OVERRUN, padded class count)."""
        height, width = get_feature_size(args.working_hw, self._logits.level)
        memory = allocate_aligned(height * (width + OVERRUN) * self._logits.pixel_bytes)
        return memory.view(np.float32).reshape(height, width + OVERRUN, -1)

    def run(self, args: RunArgs, arrays: Mapping[Binding, NDArray[Any]]) -> Bytes:
        """Compute the outputs among `arrays`, from the image or else from the logits.

        Returns:
            The workspace, whose contents are valid until the next run.
        """
        args = bind_arrays(args, arrays)
        workspace = self._take_workspace(self._library.get_workspace_bytes(self.plan, args))
        self._library.run(self.plan, args, workspace)
        if not args.strip_rows:
            self._idle_workspaces.append(workspace)
        return workspace

    def _take_workspace(self, byte_count: int) -> Bytes:
        try:
            # pop is atomic, so there is no lock that a fork could copy while it is held.
            workspace = self._idle_workspaces.pop()
        except IndexError:
            return allocate_aligned(byte_count)
        if len(workspace) >= byte_count:
            return workspace
        del workspace  # Free it before allocating the larger one.
        return allocate_aligned(byte_count)


def set_image_format(args: RunArgs, samples: NDArray[Any], bands: Bands) -> NDArray[Any]:
    """Describe `samples` in `args`, so that the runner converts each row as it reads it.

    Args:
        args: The arguments to modify.
        samples: (H, W, bands.count) of `bands.dtype`, with any strides.
        bands: The model's bands.

    Returns:
        The array to bind: `samples`, or a copy if the runner cannot follow its strides.
    """
    samples_per_pixel = _get_samples_per_pixel(samples)
    if samples_per_pixel is None or samples.dtype != bands.dtype:
        samples = np.array(samples, bands.dtype, order="C")
        samples_per_pixel = bands.count
    is_direct = bands.is_identity and samples_per_pixel == bands.image_channels
    args.samples_per_pixel = samples_per_pixel
    args.encoding = ENUMERATORS["ENCODING_DIRECT"]
    if not is_direct:
        args.encoding = get_encoding(bands)
        args.band_offsets, args.band_gains = get_channel_scaling(bands)
    return samples


def get_encoding(bands: Bands) -> int:
    """Return the `enum encoding` that converts samples of `bands` to pixels."""
    return ENUMERATORS["ENCODING_" + ("PIXELS" if bands.is_identity else bands.dtype.upper())]


def get_channel_scaling(bands: Bands) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the offset and the gain for each of the network's input channels."""
    repeat_count = bands.image_channels // bands.count
    return tuple(bands.offsets.tolist() * repeat_count), tuple(bands.gains.tolist() * repeat_count)


def ensure_contiguous_rows(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return `image` if each of its rows is contiguous, with any pitch, or else a copy."""
    is_usable = image[0].flags.c_contiguous and _has_32_bit_pitch(image)
    return image if is_usable else np.ascontiguousarray(image)


def _get_samples_per_pixel(samples: NDArray[Any]) -> int | None:
    """Return the distance between pixels, in samples, or None if the runner needs a copy."""
    if not (samples.flags.aligned and _has_32_bit_pitch(samples)):
        return None
    band_count = samples.shape[2]
    if samples[0].flags.c_contiguous:
        return int(band_count)
    strides = tuple(stride / samples.itemsize for stride in samples.strides[1:])
    if band_count == 3 and strides in ((4, 1), (1, 0)):  # A view of RGBA, or broadcast gray.
        return int(strides[0])
    return None


def _has_32_bit_pitch(image: NDArray[Any]) -> bool:
    return abs(image.strides[0]) < 2**31
