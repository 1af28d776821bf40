"""One self-contained HTML page: scores, confusion matrix, threshold curves and worst images."""

import base64
import io
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from eadnet.datasets.dataset import IGNORE
from eadnet.datasets.visualization import draw_labels, shrink
from eadnet.evaluation import output
from eadnet.evaluation.comparison import Comparison
from eadnet.evaluation.curves import compute_curves
from eadnet.evaluation.evaluator import Evaluation, ImageScore
from eadnet.files import atomic_write, check_unused
from eadnet.segmenter import Segmenter

_THUMBNAIL_HW = (480, 480)
_ERROR_COLOR = (255, 40, 40)


def write_report(comparison: Comparison, segmenter: Segmenter, path: Path) -> None:
    """Write the report of the last model in `comparison`, after the table of all its models.

    `segmenter` is that last model. It runs again for the curves and the worst images.
    """
    check_unused(path, (".html",))
    *_, (model_name, evaluation) = comparison.evaluations.items()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["score"] = output.format_score
    template = files("eadnet.evaluation").joinpath("report.html").read_text("utf-8")
    page = environment.from_string(template).render(
        model_name=model_name,
        split=evaluation.protocol.split,
        heading=output.describe_scores(evaluation),
        protocol=output.describe_protocol(evaluation),
        provenance=segmenter.model.provenance,
        comparison_rows=output.list_comparison_rows(comparison) if comparison.differences else [],
        interval_note=output.INTERVAL_NOTE,
        rows=output.list_class_rows(evaluation),
        colors=["#" + bytes(color).hex() for color in segmenter.colours],
        scored=[index for index, iou in enumerate(evaluation.scores.iou) if iou is not None],
        matrix=evaluation.matrix.tolist(),
        curves=compute_curves(evaluation, segmenter),
        examples=[
            _render_example(evaluation, segmenter, score)
            for score in evaluation.find_worst_images()
        ],
    )
    with atomic_write(path, overwrite=False) as temporary_path:
        temporary_path.write_text(page, "utf-8", "backslashreplace")


def _render_example(
    evaluation: Evaluation, segmenter: Segmenter, score: ImageScore
) -> dict[str, Any]:
    result = segmenter(score.sample.image_file)
    image = shrink(result.image, _THUMBNAIL_HW)
    truth = shrink(evaluation.read_truth(score.sample), _THUMBNAIL_HW)
    predicted = shrink(result.labels, _THUMBNAIL_HW)
    errors = np.array(Image.fromarray(image // 2 + 64).convert("L").convert("RGB"))
    errors[truth != predicted] = _ERROR_COLOR
    errors[truth == IGNORE] = 0
    thumbnails = {
        "Image": Image.fromarray(image),
        "Truth": draw_labels(image, truth, segmenter.colours),
        "Prediction": draw_labels(image, predicted, segmenter.colours),
        "Errors": Image.fromarray(errors),
    }
    urls = {caption: _encode_data_url(thumbnail) for caption, thumbnail in thumbnails.items()}
    return {"name": score.sample.image_file, "miou": score.miou, "urls": urls}


def _encode_data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
