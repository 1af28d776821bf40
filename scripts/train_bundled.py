"""Trains a street model on the train and val splits of CamVid at 960x720.

    python scripts/train_bundled.py CAMVID camvid-paper --out runs --minutes 10 --device cuda

docs/model-card.md has the command of each released model. Repeat a command to resume it.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from eadnet.datasets import Dataset, open_dataset
from eadnet.training.trainer import (
    RECIPES,
    Budget,
    Phase,
    Recipe,
    Request,
    Status,
    is_leader,
    train_or_resume,
)

CAMVID_RECIPE = Recipe(
    network="pyramid",
    rate=0.01,
    scales=(0.7, 1.6),
    copy_paste_prob=0.6,
    blur_prob=0.35,
    jpeg_prob=0.35,
    phases=(Phase(0.88), Phase(1, crop=1.375, jitter=0.5)),
    bn_update_steps=100,
)
"""Stronger augmentation than the default recipe, which suits runs of a few minutes."""
MODEL_RECIPES = {
    "camvid": CAMVID_RECIPE,
    "camvid-paper": Recipe(network="paper", copy_paste_prob=0.6, bn_update_steps=100),
    "paper-recipe": RECIPES["paper"],
}
VAL_STRIDE = 3
"""Val has 15 frames a second, and train has one, so only every nth frame of val is used."""
REPORT_INTERVAL_SECONDS = 15


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("model", choices=MODEL_RECIPES)
    parser.add_argument("--out", type=Path, required=True, help="gets a run named as the model")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--epochs", type=int, help="in place of --minutes")
    parser.add_argument("--init", default="none", help="the model to start from")
    parser.add_argument("--small-form", type=Path, help="the 480x360 form, to train on both")
    parser.add_argument("--unlabeled", type=Path, action="append", default=[])
    parser.add_argument("--teacher", help="a DINOv2, in place of the device's default")
    parser.add_argument("--size", type=int, default=720, help="the working size")
    parser.add_argument("--crop", type=int)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--rate", type=float, help="the peak learning rate")
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def make_request(args: argparse.Namespace) -> Request:
    recipe = MODEL_RECIPES[args.model]
    rate = args.rate or recipe.rate
    return Request(
        args.data,
        Budget(args.minutes, args.epochs),
        replace(recipe, size=args.size, crop=args.crop, batch=args.batch, rate=rate),
        splits=("train", "val"),
        init=args.init,
        device=args.device,
        cuda_graphs=args.device.startswith("cuda"),
        unlabeled=args.unlabeled,
        teacher=args.teacher,
    )


def open_subsampled_dataset(*arguments: object, **options: object) -> Dataset:
    dataset = open_dataset(*arguments, **options)
    return replace(dataset, splits={**dataset.splits, "val": dataset.splits["val"][::VAL_STRIDE]})


def main() -> None:
    args, next_report_time = parse_arguments(), 0.0

    def open_forms(data: Path, *arguments: object, **options: object) -> Dataset:
        """Append the samples of `args.small_form`. The statistics remain those of `data`."""
        dataset = open_subsampled_dataset(data, *arguments, **options)
        if not args.small_form:
            return dataset
        added = open_subsampled_dataset(args.small_form, *arguments, **options).splits
        splits = {name: samples + added.get(name, ()) for name, samples in dataset.splits.items()}
        return replace(dataset, splits=splits)

    def print_status(status: Status) -> None:
        nonlocal next_report_time
        if time.monotonic() >= next_report_time and is_leader():
            print(f"{status.progress:4.0%} step {status.step}, loss {status.loss:.3f}", flush=True)
            next_report_time = time.monotonic() + REPORT_INTERVAL_SECONDS

    run_directory = args.out / args.model
    result = train_or_resume(
        make_request(args), run_directory, report=print_status, opener=open_forms
    )
    if is_leader():
        print(f"Wrote {result.path}")


if __name__ == "__main__":
    main()
