"""Measures what `--unlabeled` gains when only ten images have labels.

    python benchmarks/few_labels.py corridors aerial cracks --out runs/few-labels

Each data set needs a train and a val split. Ten evenly spaced images of train keep their labels,
and the teacher gets the others. Runs use one thread. Repeat the command to resume them.
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

from tables import add_result_options, report_result

import eadnet
from eadnet.datasets import open_dataset
from eadnet.datasets.dataset import select_evenly
from eadnet.evaluation import evaluate
from eadnet.media.saving import write_labels
from eadnet.training.trainer import Budget, Request, train_or_resume

LABELED_IMAGE_COUNT = 10
HEADER = "Data", "Without a teacher", "With `--unlabeled`", "Frames that the teacher labelled"


def write_subset(data: Path, subset_directory: Path) -> list[Path]:
    """Write the labeled images and val as a data set. Return the other images of train."""
    dataset = open_dataset(data, splits=["train", "val"], threads=1)
    labeled = select_evenly(dataset.splits["train"], LABELED_IMAGE_COUNT)
    for split, samples in (("train", labeled), ("val", dataset.splits["val"])):
        images, masks = (subset_directory / split / name for name in ("images", "masks"))
        images.mkdir(parents=True, exist_ok=True)
        masks.mkdir(exist_ok=True)
        for sample in samples:
            shutil.copy(sample.image_path, images)
            write_labels(masks / f"{sample.image_path.stem}.png", sample.read_labels())
    (subset_directory / "classes.txt").write_text("\n".join(dataset.classes), "utf-8")
    return [sample.image_path for sample in dataset.splits["train"] if sample not in labeled]


def train_and_score(request: Request, run_directory: Path) -> tuple[float, int]:
    """Return the mIoU on val, and the number of frames that the teacher labeled."""
    model = train_or_resume(request, run_directory).model
    segmenter = eadnet.load(model, precision="float32", threads=1)
    miou = evaluate(segmenter, open_dataset(request.data, threads=1), "val").scores.miou
    return round(miou, 1), model.provenance.recipe.get("model_labelled_frames", 0)


def measure_dataset(data: Path, output_directory: Path, minutes: float) -> tuple[object, ...]:
    unlabeled = write_subset(data, output_directory / "data")
    request = Request(output_directory / "data", Budget(minutes), threads=1)
    plain_miou, _ = train_and_score(request, output_directory / "labels")
    teacher_miou, frame_count = train_and_score(
        replace(request, unlabeled=unlabeled), output_directory / "teacher"
    )
    return data.name.capitalize(), plain_miou, teacher_miou, frame_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True, help="the parent of the run directories")
    parser.add_argument("--minutes", type=float, default=10, help="for each run")
    add_result_options(parser)
    args = parser.parse_args()
    rows = [measure_dataset(data, args.out / data.name, args.minutes) for data in args.data]
    report_result(args, HEADER, rows)


if __name__ == "__main__":
    main()
