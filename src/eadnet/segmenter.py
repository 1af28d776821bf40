"""`load` and `Segmenter`: the path from an image to a result, for every back end."""

import os
import warnings
from collections.abc import Sequence

import numpy as np

from eadnet.backends.base import Backend
from eadnet.backends.engine import EngineBackend, choose_variant
from eadnet.engine.library import load_engine_library
from eadnet.errors import ModelError, OptionError
from eadnet.inputs import load_samples, retain_samples
from eadnet.media.formats import check_pixel_count
from eadnet.media.images import ImageSource
from eadnet.media.samples import Samples
from eadnet.model import geometry
from eadnet.model.exported import ExportedModel
from eadnet.model.file import Model, ModelSource, is_onnx_file, locate_model, read_model
from eadnet.model.geometry import Box, ProcessedArea, Size, check_size
from eadnet.native.threads import get_cpu_count
from eadnet.result import Result as Result
from eadnet.result import ResultContext

PRECISIONS = ("auto", "float32", "float16", "bfloat16", "int8")
MAX_THREADS = 4096
MAX_SCALE_RATIO = 2
"""A segmenter warns about an image whose short side is over this many times that in training."""


class Segmenter:
    """A model that is ready to run. `load` makes one. Threads and forked children may share it.

    Attributes:
        model: The model, or its description if an ONNX file runs.
        classes: The class names, by index.
        colours: The RGB color of each class.
        size: The working size.
        threads: The number of threads that each call uses.
        precision: The number format that runs, which is never "auto".
        backend: A description of the back end, such as "engine (avx2)".
        is_engine: Whether the back end is the CPU engine.
    """

    def __init__(
        self,
        model: Model | ExportedModel,
        size: Size,
        threads: int,
        backend: Backend,
        fixed_hw: tuple[int, int] | None = None,
    ) -> None:
        """`fixed_hw` is the only working size that `backend` can run, if it has a static graph."""
        self.model = model
        self.classes = model.classes
        self.colours = model.colours
        self.size = size
        self.threads = threads
        self.precision = backend.precision
        self.backend = backend.name
        self.is_engine = backend.is_engine
        self._backend = backend
        self._stride = model.stride
        self._fixed_hw = fixed_hw

    def __repr__(self) -> str:
        return f"<Segmenter at size {self.size}, {self.precision} on {self.backend}>"

    def __call__(
        self,
        image: ImageSource,
        *,
        bgr: bool = False,
        output_hw: Sequence[int] | None = None,
        roi_xywh: Sequence[int] | None = None,
    ) -> Result:
        """Segment one image.

        Args:
            image: An (H, W) or (H, W, bands) array with any strides, a PIL image, a path, or an
                image file's bytes. A model of 16-bit or float bands takes raw samples.
            bgr: Whether an array has OpenCV's channel order, BGR or BGRA.
            output_hw: The frame's true (height, width), if it was shrunk while it was decoded.
                The labels have this size, and the result has no overlay.
            roi_xywh: A region of interest in the frame: left, top, width and height. It is
                segmented at the whole frame's scale, and the labels have its size.
        """
        bands = self.model.bands
        samples = load_samples(image, bands)
        is_bgr_input = bgr and isinstance(image, np.ndarray)  # Decoded files are always RGB.
        backend_swaps_bands = is_bgr_input and bands.is_rgb
        if is_bgr_input and not backend_swaps_bands and bands.count > 1:
            samples = samples[..., [2, 1, 0, 3][: bands.count]]
        frame_hw = _get_size(samples) if output_hw is None else _check_output_size(output_hw)
        self._warn_about_scale(frame_hw)

        roi = None if roi_xywh is None else _check_roi(roi_xywh, frame_hw)
        area = self._get_processed_area(_get_size(samples), frame_hw, roi)
        retained = retain_samples(samples[area.image], image, area.working_hw)
        inference = self._backend.run(
            retained.samples, area.working_hw, area.output_hw, backend_swaps_bands
        )
        context = ResultContext(
            classes=self.classes,
            colours=self.colours,
            bands=bands,
            thread_count=self.threads,
            retained=retained,
            bgr=is_bgr_input,
            padding_hw=geometry.get_output_padding(area.working_hw, area.output_hw, self._stride),
            roi_xywh=roi,
            crop=area.crop,
        )
        return Result(context, inference)

    def get_working_size(self, image_hw: tuple[int, int]) -> tuple[int, int]:
        """Return the (height, width) at which the network processes an image of `image_hw`."""
        if self._fixed_hw:
            return self._fixed_hw
        working_hw = geometry.get_working_size(image_hw, self.size, self.model.tile_side)
        if self.model.tile_side:  # Only then is the enlargement unbounded.
            check_pixel_count(*working_hw)
        return working_hw

    def _get_processed_area(
        self, image_hw: tuple[int, int], frame_hw: tuple[int, int], roi: Box | None
    ) -> ProcessedArea:
        working_hw = self.get_working_size(frame_hw)
        if self._fixed_hw and roi:  # A static graph can process only whole frames.
            x, y, width, height = roi
            crop = slice(y, y + height), slice(x, x + width)
            return ProcessedArea((slice(None), slice(None)), working_hw, frame_hw, crop)
        return geometry.get_processed_area(image_hw, working_hw, frame_hw, roi)

    def _warn_about_scale(self, frame_hw: tuple[int, int]) -> None:
        """Warn if the frame may be a map that the model knows only in small tiles."""
        scale = self.model.training_scale
        if not scale or min(frame_hw) <= MAX_SCALE_RATIO * scale.short_side:
            return
        # The texts do not depend on the frame, so Python shows each only once.
        if (
            self._fixed_hw
            and scale.is_tiled
            and min(frame_hw) > MAX_SCALE_RATIO * min(self._fixed_hw)
        ):
            warnings.warn(
                "An image is shrunk to the ONNX file's fixed frame, but the model was trained on "
                "tiles and needs their scale. Export it without --frame.",
                stacklevel=1,
            )
        elif not scale.is_tiled and self.size == self.model.size and self.size != "native":
            factor = self.size / scale.short_side
            advice = (
                "native" if factor == 1 else f"set to {factor:.3g} times the image's short side"
            )
            warnings.warn(
                f"An image is much larger than the training images, whose short side was "
                f"{scale.short_side}, and is shrunk to the working size {self.size}. That is right "
                "for the same view at a higher resolution. If it shows a larger area, as a map "
                f"does, keep the training scale with --size {advice}.",
                stacklevel=1,
            )


def load(
    model: ModelSource = "camvid",
    size: Size | None = None,
    precision: str = "auto",
    threads: int | None = None,
    device: str = "cpu",
) -> Segmenter:
    """Return a segmenter for `model`.

    Args:
        model: A bundled name ("camvid", "camvid-paper"), a model file, a run directory, or an
            ONNX file that eadnet exported.
        size: The short side to which images are resized, or "native". The default is the model's.
        precision: "float32", "bfloat16", "int8", "float16" on a GPU, or "auto" for the fastest
            that the device and the model support. `Segmenter.precision` is the one that runs.
        threads: The thread count for each call. The default is every CPU that is allowed.
        device: "cpu" for the engine, or a PyTorch device such as "cuda".
    """
    check_precision(precision)
    thread_count = get_cpu_count() if threads is None else _check_thread_count(threads)
    if is_onnx_file(model):
        return _load_onnx_file(model, size, precision, thread_count, device)
    loaded_model = read_segmentation_model(model)
    size = loaded_model.size if size is None else check_size(size)
    backend = _open_backend(loaded_model, precision, thread_count, device)
    return Segmenter(loaded_model, size, thread_count, backend)


def get_single_threaded(segmenter: Segmenter) -> Segmenter:
    """Return a segmenter for worker threads to share, each of which processes a whole image.

    That gives the engine its highest throughput, because no thread waits for another.
    """
    if segmenter.threads == 1 or not segmenter.is_engine:
        return segmenter
    assert isinstance(segmenter.model, Model)
    return load(segmenter.model, segmenter.size, segmenter.precision, threads=1)


def read_segmentation_model(source: ModelSource) -> Model:
    """Read a model as `read_model` does, and raise ModelError if it has no classes."""
    model = read_model(source)
    if not model.classes:
        name = "This model" if isinstance(source, Model) else repr(os.fspath(source))
        raise ModelError(
            f"{name} is a pretrained start with no classes, so it cannot segment. Train it on "
            "labelled images with `eadnet train DATA`, or use the model 'camvid' for street scenes."
        )
    return model


def check_precision(precision: str) -> None:
    """Raise OptionError unless `precision` is one of PRECISIONS."""
    if precision not in PRECISIONS:
        raise OptionError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")


def _open_backend(model: Model, precision: str, thread_count: int, device: str) -> Backend:
    if device != "cpu":
        from eadnet.backends.devices import open_device_backend

        return open_device_backend(model, precision, device)
    if precision == "float16":
        raise OptionError("precision 'float16' needs a GPU, such as device='cuda'.")
    if library := load_engine_library():
        variant = choose_variant(library, model, precision)
        return EngineBackend(library, model, variant, thread_count)

    warnings.warn(
        "eadnet was installed without its compiled engine, so the model runs in ONNX Runtime, "
        "in float32 and several times slower. Installing eadnet with pip builds the engine.",
        stacklevel=3,
    )
    from eadnet.backends.onnx_graph import Interface, build_onnx_graph
    from eadnet.backends.onnx_runtime import OnnxRuntimeBackend

    return OnnxRuntimeBackend(build_onnx_graph(model, Interface()), model, thread_count)


def _load_onnx_file(
    source: ModelSource, size: Size | None, precision: str, thread_count: int, device: str
) -> Segmenter:
    assert not isinstance(source, Model)
    path = locate_model(source)
    if device != "cpu":
        raise OptionError(f"An ONNX file runs with device 'cpu', not {device!r}.")
    from eadnet.backends.onnx_runtime import open_onnx_file

    model, backend = open_onnx_file(path, thread_count)
    if precision not in ("auto", backend.precision):
        raise OptionError(f"{path} has the precision {backend.precision}, not {precision}.")
    if fixed_hw := backend.fixed_hw:
        if size not in (None, min(fixed_hw)):
            raise OptionError(f"{path} has the fixed size {fixed_hw[1]}x{fixed_hw[0]}, not {size}.")
        size = min(fixed_hw)
    size = model.size if size is None else check_size(size)
    return Segmenter(model, size, thread_count, backend, fixed_hw)


def _get_size(samples: Samples) -> tuple[int, int]:
    return samples.shape[0], samples.shape[1]


def _check_thread_count(threads: int) -> int:
    if not isinstance(threads, int | np.integer) or not 1 <= threads <= MAX_THREADS:
        raise OptionError(f"threads must be from 1 to {MAX_THREADS}, not {threads!r}.")
    return int(threads)


def _check_output_size(output_hw: Sequence[int]) -> tuple[int, int]:
    height, width = _check_integers(output_hw, "output_hw", ("height", "width"))
    check_pixel_count(height, width)
    return height, width


def _check_roi(roi_xywh: Sequence[int], frame_hw: tuple[int, int]) -> Box:
    x, y, width, height = _check_integers(roi_xywh, "roi_xywh", ("x", "y", "width", "height"))
    if not (0 <= x < x + width <= frame_hw[1] and 0 <= y < y + height <= frame_hw[0]):
        raise OptionError(
            f"The region of interest (x={x}, y={y}, width={width}, height={height}) must have a "
            f"positive size and lie inside the {frame_hw[1]}x{frame_hw[0]} image."
        )
    return x, y, width, height


def _check_integers(values: Sequence[int], parameter: str, names: Sequence[str]) -> list[int]:
    is_sized = isinstance(values, Sequence) or np.ndim(values) == 1
    if not (
        is_sized
        and len(values) == len(names)
        and all(isinstance(v, int | np.integer) for v in values)
    ):
        raise OptionError(f"{parameter} must be the integers ({', '.join(names)}), not {values!r}.")
    return [int(value) for value in values]
