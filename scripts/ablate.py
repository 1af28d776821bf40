"""Trains on CamVid with one part of the recipe or of `pyramid` changed at a time, and scores each.

    python scripts/ablate.py CAMVID --out runs/ablation [--teacher NAME] [NAME ...]

The test split is never read. Val is one daylight sequence, so three segments of train, one of them
at dusk, are held out and scored with it. Every run starts from random weights.
Finished runs are kept, and stopped ones resume.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import eadnet
from eadnet.cli.output import print_table
from eadnet.datasets import Dataset, open_dataset
from eadnet.evaluation import evaluate
from eadnet.model.architecture import NETWORKS, Architecture, Pointwise, build_pyramid
from eadnet.training.trainer import RECIPES, Budget, Phase, Recipe, Request, train_or_resume

DUSK, DAYLIGHT = range(42, 62), (range(138, 163), range(230, 255))
"""Indices in train. The frame next to each end of a range is dropped."""
VAL_STEP = 4
"""Val has 15 frames a second, where train has one."""

DEFAULT = Recipe()
VARIANTS = {
    "default": DEFAULT,
    "adam": replace(DEFAULT, optimiser="adam", rate=0.004),
    "plain-loss": replace(DEFAULT, balanced_loss=False, logit_adjustment=0),
    "no-rare-crops": replace(DEFAULT, rare_class_crop_prob=0, copy_paste_prob=0),
    "no-pasting": replace(DEFAULT, copy_paste_prob=0),
    "no-camera": replace(DEFAULT, camera_jitter=0),
    "no-phases": replace(DEFAULT, phases=(Phase(),)),
    "size-540": replace(DEFAULT, size=540, crop=320),
    "no-decoder": replace(DEFAULT, network="no-decoder"),
    "no-sixteenth": replace(DEFAULT, network="no-sixteenth"),
    "paper-network": replace(DEFAULT, network="paper"),
    "paper-recipe": RECIPES["paper"],
}


def build_without_decoder(class_count: int) -> Architecture:
    """Return `pyramid` with the classifier on its last block, at 1/8 scale."""
    dropped = {"lateral", "narrow", "up4", "smooth", "classifier"}
    kept = (layer for layer in build_pyramid(class_count) if layer.name not in dropped)
    return *kept, Pointwise("classifier", ("refine",), class_count)


def build_without_sixteenth(class_count: int) -> Architecture:
    """Return `pyramid` without its layers at 1/16 scale."""
    layers = {layer.name: layer for layer in build_pyramid(class_count)}
    layers["refine"] = replace(layers["refine"], source="block8_2")
    return tuple(layer for name, layer in layers.items() if "16" not in name and name != "up8")


def hold_out_segments(dataset: Dataset) -> Dataset:
    frames, segments = dataset.splits["train"], (DUSK, *DAYLIGHT)
    excluded = {index + step for segment in segments for index in segment for step in (-1, 0, 1)}
    held_out = [frames[index] for segment in segments for index in segment]
    splits = {
        "train": tuple(frame for index, frame in enumerate(frames) if index not in excluded),
        "val": (*held_out, *dataset.splits["val"][::VAL_STEP]),
        "dusk": tuple(held_out[: len(DUSK)]),
    }
    return replace(dataset, splits=splits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(VARIANTS), help=", ".join(VARIANTS))
    parser.add_argument("--out", type=Path, required=True, help="the parent of the run directories")
    parser.add_argument("--minutes", type=float, default=2, help="for each run, on one core")
    parser.add_argument("--teacher")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    NETWORKS.update({"no-decoder": build_without_decoder, "no-sixteenth": build_without_sixteenth})
    dataset = hold_out_segments(open_dataset(options.data, splits=["train", "val"]))

    rows, budget = [], Budget(minutes=options.minutes)
    for name in options.names:
        run, opener = options.out / name, lambda *_, **__: dataset
        request = Request(
            options.data,
            budget,
            VARIANTS[name],
            init="none",
            seed=options.seed,
            threads=1,
            teacher=options.teacher,
        )
        result = train_or_resume(request, run, opener=opener)
        segmenter = eadnet.load(result.model, precision="float32", threads=1)
        scores = (evaluate(segmenter, dataset, split).scores.miou for split in ("val", "dusk"))
        steps = result.model.provenance.recipe["steps"]
        rows.append((name, steps, *(f"{score:.1f}" for score in scores)))
    print_table(rows, ("run", "steps", "held out", "dusk alone"))


if __name__ == "__main__":
    main()
