"""Finds the range of each activation that int8 stores, by running the float32 engine."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from eadnet.engine.block_lowering import get_widened_name
from eadnet.engine.graph import Binding, Role, Tensor
from eadnet.engine.library import Library
from eadnet.engine.plan import Bytes
from eadnet.engine.runtime import Session, SizeHW, ensure_contiguous_rows
from eadnet.model.architecture import Block, get_feature_size
from eadnet.model.file import Float32Array, Model
from eadnet.model.folding import Conv, LayerWeights


def find_ranges(
    library: Library, model: Model, images: Iterable[NDArray[np.uint8]], threads: int
) -> dict[str, Float32Array]:
    """Return each activation's minimum and maximum, (2, channels), by range name.

    Args:
        library: The engine.
        model: The model to run.
        images: The network's pixels at the working size, (H, W, model.bands.image_channels).
        threads: The thread count.
    """
    observer = Observer(library, model, threads)
    extremes: dict[str, list[Float32Array]] = {}
    for image in images:
        for name, values in observer.iterate_activations(image):
            extremes.setdefault(name, []).extend([values.min(0).min(0), values.max(0).max(0)])
    return {name: np.stack([np.min(rows, 0), np.max(rows, 0)]) for name, rows in extremes.items()}


class Observer:
    """Runs a model without fusion, so that every activation can be read."""

    def __init__(self, library: Library, model: Model, thread_count: int) -> None:
        variant = next(each for each in library.variants if each.precision == "float32")
        self._session = Session(library, model, variant, thread_count, fused=False)
        self._library = library
        self._block_convs = {
            layer.name: LayerWeights(model.weights, layer.name).get_conv("depthwise")
            for layer in model.architecture
            if isinstance(layer, Block)
        }

    def iterate_activations(self, image: NDArray[np.uint8]) -> Iterator[tuple[str, Float32Array]]:
        """Yield each range's name and values, (H, W, channels), valid until the next call."""
        size_hw = image.shape[0], image.shape[1]
        args = self._session.make_args(size_hw, size_hw, size_hw)
        args.strip_rows = 0
        workspace = self._session.run(args, {Binding.IMAGE: ensure_contiguous_rows(image)})

        for tensor in self._session.plan.tensors:
            if tensor.has_range:
                yield tensor.name, self._read_tensor(tensor, workspace, args.working_hw)
            if tensor.role == Role.LAYER_OUTPUT and tensor.name in self._block_convs:
                sources = dict.fromkeys(read.tensor for read in tensor.reads)
                branches = [
                    self._read_tensor(source, workspace, args.working_hw)
                    for source in sources
                    if source.role == Role.BLOCK_INTERMEDIATE
                ]
                widened = _widen(np.concatenate(branches, 2), self._block_convs[tensor.name])
                yield get_widened_name(tensor.name), widened

    def _read_tensor(self, tensor: Tensor, workspace: Bytes, working_hw: SizeHW) -> Float32Array:
        index = self._session.plan.tensors.index(tensor)
        offset, pitch = self._library.locate_tensor(workspace, index)
        height, width = get_feature_size(working_hw, tensor.level)
        shape = height, width, tensor.plane_count, tensor.channels // tensor.plane_count
        strides = pitch * tensor.plane_count, tensor.pixel_bytes, pitch, 4
        planes: Float32Array = np.ndarray(shape, np.float32, workspace.data, offset, strides)
        values = planes.reshape(height, width, -1)
        return values if tensor.offset is None else values + tensor.offset.astype(np.float32)


def _widen(branches: Float32Array, conv: Conv) -> Float32Array:
    """Return `branches` concatenated with their depthwise 3x3, which the engine never stores."""
    height, width, _ = branches.shape
    padded = np.pad(branches, ((1, 1), (1, 1), (0, 0)))
    weight = conv.weight.astype(np.float32)
    accumulator = np.broadcast_to(conv.bias, branches.shape).astype(np.float32)
    for dy, dx in np.ndindex(3, 3):
        accumulator += padded[dy : dy + height, dx : dx + width] * weight[:, 0, dy, dx].copy()
    return np.concatenate([branches, accumulator], 2)
