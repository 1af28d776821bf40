"""Calibrates a model for int8."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from eadnet.datasets.dataset import Dataset, Progress, Sample, select_evenly
from eadnet.engine.calibration import find_ranges
from eadnet.engine.library import load_engine_library
from eadnet.errors import EadnetError, OptionError
from eadnet.evaluation import Evaluation, evaluate
from eadnet.inputs import load_samples, resize_pixels
from eadnet.media.samples import Pixels
from eadnet.model.bands import scale_to_pixels
from eadnet.model.file import Calibration, Model, ModelSource
from eadnet.model.geometry import get_working_size
from eadnet.native.threads import get_cpu_count
from eadnet.segmenter import load, read_segmentation_model

CALIBRATION_IMAGES = 32
MAX_CALIBRATION_SIDE = 768
"""Calibration keeps every activation in memory, so it sees a crop of at most this side."""


@dataclass(frozen=True)
class Quantization:
    """The calibrated model, and its evaluations on val, which are None without a val split."""

    model: Model
    float32: Evaluation | None
    int8: Evaluation | None


def quantize(
    model: ModelSource,
    dataset: Dataset,
    *,
    images: int = CALIBRATION_IMAGES,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Quantization:
    """Find the activations' int8 ranges on training images, and evaluate the result on val.

    Precision "auto" selects int8 for the new model only if it loses at most 0.5 mIoU on val.

    Args:
        model: A bundled name, a model file, a run directory or a `Model`.
        dataset: Labelled images with the model's classes.
        images: The number of training images to calibrate on, at least 1.
        threads: The thread count. The default is every CPU that is allowed.
        progress: Receives the (done, total) image counts of each evaluation.
    """
    library, model = load_engine_library(), read_segmentation_model(model)
    if library is None:
        raise EadnetError("int8 needs the compiled engine, which this installation lacks.")
    if images < 1:
        raise OptionError(f"images must be at least 1, not {images}.")
    samples = select_evenly(dataset.samples(["train"]), images)

    def evaluate_val(model: Model, precision: str) -> Evaluation:
        # Only the difference matters here, so images that were trained on are scored too.
        segmenter = load(model, None, precision, threads)
        return evaluate(segmenter, dataset, "val", progress=progress, trained_digests=())

    # This precedes the calibration, because it is what refuses data with other classes.
    float32 = evaluate_val(model, "float32") if "val" in dataset.splits else None
    crops = _read_calibration_crops(model, samples)
    ranges = find_ranges(library, model, crops, threads or get_cpu_count())
    # "int8_check" describes the comparison that the previous calibration had during training.
    recipe = {key: value for key, value in model.provenance.recipe.items() if key != "int8_check"}
    provenance = replace(model.provenance, recipe=recipe)
    model = replace(model, provenance=provenance, calibration=Calibration(ranges, miou_change=None))
    if float32 is None:
        return Quantization(model, None, None)

    int8 = evaluate_val(model, "int8")
    if float32.scores.miou is not None and int8.scores.miou is not None:
        miou_change = round(int8.scores.miou - float32.scores.miou, 3)
        model = replace(model, calibration=Calibration(ranges, miou_change))
    return Quantization(model, float32, int8)


def _read_calibration_crops(model: Model, samples: Iterable[Sample]) -> Iterator[Pixels]:
    """Yield a seeded crop, at the working size, of the image of each of `samples`."""
    generator = np.random.default_rng(0)
    for sample in samples:
        pixels = scale_to_pixels(load_samples(sample.image_path, model.bands), model.bands)
        height, width, _ = pixels.shape
        working_hw = get_working_size((height, width), model.size, model.tile_side)
        top, left = (
            generator.integers(max(side - MAX_CALIBRATION_SIDE, 0) + 1) for side in working_hw
        )
        resized = resize_pixels(pixels, working_hw)
        yield resized[top : top + MAX_CALIBRATION_SIDE, left : left + MAX_CALIBRATION_SIDE]
