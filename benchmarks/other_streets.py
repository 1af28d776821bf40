"""Scores street models on IDD Lite, whose frames are from India and have seven coarse classes.

python benchmarks/other_streets.py idd20k_lite [--models camvid FILE] [--split val]
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import eadnet
from eadnet.cli.output import print_table
from eadnet.datasets.dataset import IGNORE
from eadnet.evaluation.metrics import Scores, compute_confusion_matrix, compute_scores
from eadnet.model.file import BUNDLED

CAMVID_CLASSES_BY_IDD_CLASS = {
    "drivable": ("road",),
    "not drivable": ("sidewalk",),
    "living": ("pedestrian", "bicyclist"),
    "vehicle": ("car",),
    "roadside object": ("pole", "sign", "fence"),
    "far object": ("building", "tree"),
    "sky": ("sky",),
}
"""In the order of IDD Lite's ids."""


def score_model(model: str, root: Path, split: str) -> Scores:
    segmenter = eadnet.load(model, precision="float32")
    groups = CAMVID_CLASSES_BY_IDD_CLASS.values()
    id_by_name = {name: index for index, names in enumerate(groups) for name in names}
    idd_ids = np.array([id_by_name[name] for name in segmenter.classes], np.uint8)
    matrix = np.zeros((len(groups), len(groups)), np.int64)
    for path in root.glob(f"leftImg8bit/{split}/*/*_image.jpg"):
        mask_name = path.name.replace("_image.jpg", "_label.png")
        truth = np.array(Image.open(root / "gtFine" / split / path.parent.name / mask_name))
        truth[truth >= len(groups)] = IGNORE
        matrix += compute_confusion_matrix(truth, idd_ids[segmenter(path).labels], len(groups))
    return compute_scores(matrix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=list(BUNDLED))
    parser.add_argument("--split", default="val")
    options = parser.parse_args()
    rows = []
    for model in options.models:
        scores = score_model(model, options.data, options.split)
        rows.append((model, *(f"{score:.1f}" for score in (scores.miou, *scores.iou))))
    print_table(rows, ("IoU in float32", "mean", *CAMVID_CLASSES_BY_IDD_CLASS))


if __name__ == "__main__":
    main()
