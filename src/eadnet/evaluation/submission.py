"""Writes predictions in the format of the Cityscapes scorer and server."""

from collections.abc import Sequence
from pathlib import Path

from eadnet.datasets.dataset import Dataset, Labels, Sample, normalize_class_name, relabel
from eadnet.datasets.formats import cityscapes
from eadnet.errors import OptionError
from eadnet.evaluation.evaluator import PredictionWriter
from eadnet.files import check_unused
from eadnet.media.saving import write_labels


def make_submission_writer(
    output_directory: Path, dataset: Dataset, model_classes: Sequence[str]
) -> PredictionWriter:
    """Return a `save` callback for `evaluate`, which writes gray PNGs of Cityscapes' label ids."""
    check_unused(output_directory)
    if dataset.layout != cityscapes.LAYOUT:
        raise OptionError(
            f"A submission is for Cityscapes, and this is {dataset.layout}. "
            "`eadnet predict` writes labels for any images."
        )
    names = list(map(normalize_class_name, model_classes))
    if unknown_names := [name for name in names if name not in cityscapes.LABELS]:
        raise OptionError(
            f"The model has classes that Cityscapes lacks: {', '.join(unknown_names)}."
        )
    label_ids = bytes(map(cityscapes.LABELS.index, names))

    def write_prediction(sample: Sample, predicted: Labels) -> None:
        path = output_directory / f"{sample.image_path.stem}.png"
        write_labels(path, relabel(predicted, label_ids))

    return write_prediction
