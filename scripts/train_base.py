"""Trains `base`, the bundled pretrained start, on unlabeled photos.

    python scripts/train_base.py PHOTOS --out runs/base --minutes 120

The network predicts DINOv2's features at 1/8 scale. So that its decoder is trained too, it also
predicts k-means clusters of those features as classes. The budget does not include the extraction
of the features. Repeat the command to resume it. Once the features exist, it can also be resumed
under `torchrun`, with one process for each core.
"""

import argparse
import itertools
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from rich.progress import track
from torch import Tensor
from torch.nn import functional

from eadnet.datasets.dataset import select_evenly
from eadnet.files import compute_file_digest
from eadnet.inputs import resize_pixels
from eadnet.media.images import read_image, read_oriented_size
from eadnet.media.sources import find_sources
from eadnet.model.file import Provenance, remove_classes, write_model
from eadnet.native.threads import get_cpu_count
from eadnet.parallel import map_ordered
from eadnet.training import data
from eadnet.training.run_directory import RunDirectory
from eadnet.training.teacher.backbone import Backbone, choose_default_teacher, locate_teacher
from eadnet.training.teacher.cache import TeacherCache
from eadnet.training.teacher.head import fit_projection
from eadnet.training.trainer import Budget, Phase, Recipe, Request, is_leader, resume

PATCH_SIDE = 14
EXTRACTION_BATCH_SIZE = 32
CLUSTER_COUNT = 32
K_MEANS_ITERATIONS = 30
FITTING_IMAGE_COUNT = 512
VECTOR_STRIDE = 3
"""The projection and the clusters are fitted on every nth patch of FITTING_IMAGE_COUNT photos."""
VAL_STRIDE = 500
CACHE_BYTES = 8 << 30
"""Holds every decoded photo. Decoding a batch would take about as long as training on it."""


class DeviceSettings(NamedTuple):
    grid_side: int
    """The number of the teacher's patches along each side of a photo."""
    crop: int
    batch: int


DEVICE_SETTINGS = {"cpu": DeviceSettings(20, 176, 8), "cuda": DeviceSettings(30, 288, 32)}
PHASE_CYCLE = Phase(zoom=1.35, crop=1.8), Phase(), Phase(zoom=1.15, crop=1.45)
"""Small crops are cheap, but a network that sees only those fails on larger inputs, because its
dilated convs have read nothing but padding. So these phases repeat for most of the run."""
CYCLE_START_PROGRESS = 0.28
CYCLE_COUNT = 16
PHASE_ENDS = np.linspace(CYCLE_START_PROGRESS, 1, CYCLE_COUNT * len(PHASE_CYCLE) + 1).round(3)
RECIPE = Recipe(
    size=320,
    rate=0.008,
    weight_decay=0.02,
    balanced_loss=False,
    match_areas=False,
    distillation_weight=12,
    scales=(0.55, 1.4),
    rare_class_crop_prob=0,
    copy_paste_prob=0,
    blur_prob=0,
    jpeg_prob=0,
    camera_jitter=0.7,
    phases=tuple(
        replace(phase, until=end)
        for phase, end in zip(
            (Phase(), *PHASE_CYCLE * CYCLE_COUNT), PHASE_ENDS.tolist(), strict=True
        )
    ),
)
CREDIT = (
    "{count:,} unlabelled photos from Open Images, COCO, Caltech-101 and other public sets "
    "(see eadnet's NOTICE)"
)
LICENSE = "Apache-2.0; no source has non-commercial terms"


def extract_features(backbone: Backbone, paths: Sequence[Path]) -> Iterator[Tensor]:
    """Yield batches of the teacher's last layer, (N, grid_side, grid_side, width)."""
    grid_side = DEVICE_SETTINGS[backbone.device.type].grid_side
    size_hw = grid_side * PATCH_SIDE, grid_side * PATCH_SIDE
    images = map_ordered(lambda p: resize_pixels(read_image(p), size_hw), paths, get_cpu_count())
    while batch := list(itertools.islice(images, EXTRACTION_BATCH_SIZE)):
        planes = torch.tensor(np.stack(batch), device=backbone.device).permute(0, 3, 1, 2) / 255
        features = backbone.extract_batch_features(planes, (grid_side, grid_side))
        yield features[..., -backbone.width :].float()


def fit_centroids(vectors: Tensor) -> Tensor:
    """Return (CLUSTER_COUNT, channels) unit vectors, by spherical k-means."""
    vectors = functional.normalize(vectors, dim=1)
    centroids = vectors[torch.randperm(len(vectors))[:CLUSTER_COUNT]]
    for _ in range(K_MEANS_ITERATIONS):
        membership = functional.one_hot((vectors @ centroids.T).argmax(1), CLUSTER_COUNT)
        centroids = functional.normalize(membership.float().T @ vectors, dim=1)
    return centroids


def write_targets(backbone: Backbone, paths: list[Path], root: Path, cache: TeacherCache) -> None:
    """Write a data set of the photos and their clusters to `root`, and the features to `cache`."""
    batches = extract_features(backbone, select_evenly(paths, FITTING_IMAGE_COUNT))
    vectors = torch.cat([batch.flatten(0, 2)[::VECTOR_STRIDE].clone() for batch in batches])
    mean, matrix = fit_projection(vectors)
    centroids = fit_centroids((vectors - mean) @ matrix).cpu().numpy()

    def write_photo(entry: tuple[int, np.ndarray]) -> None:
        index, features = entry
        path, split = paths[index], "train" if index % VAL_STRIDE else "val"
        scores = torch.from_numpy(features @ centroids.T).permute(2, 0, 1)[None]
        scores = functional.interpolate(scores, scale_factor=4, mode="bilinear")
        mask = Image.fromarray(scores[0].numpy().argmax(0).astype(np.uint8))
        mask = mask.resize(read_oriented_size(path)[::-1], Image.Resampling.NEAREST)
        mask.save(root / f"{split}/masks/{index}.png")
        shutil.copyfile(path, root / f"{split}/images/{index}{path.suffix}")
        cache.write_features(compute_file_digest(path), features)

    for split, name in itertools.product(("train", "val"), ("images", "masks")):
        (root / split / name).mkdir(parents=True, exist_ok=True)
    batches = (((batch - mean) @ matrix).cpu() for batch in extract_features(backbone, paths))
    entries = enumerate(grid for batch in batches for grid in batch.numpy())
    list(track(map_ordered(write_photo, entries, get_cpu_count()), "Extracting", len(paths)))
    names = (f"cluster {index}\n" for index in range(CLUSTER_COUNT))
    (root / "classes.txt").write_text("".join(names), "utf-8")


def prepare_run(args: argparse.Namespace, paths: list[Path], run: RunDirectory) -> None:
    """Write a run that has its teacher's features and no steps yet."""
    device = torch.device(args.device)
    teacher, settings = args.teacher or choose_default_teacher(device), DEVICE_SETTINGS[device.type]
    request = Request(
        args.out / "data",
        Budget(args.minutes, args.epochs),
        replace(RECIPE, crop=settings.crop, batch=settings.batch),
        init=args.init,
        device=args.device,
        cuda_graphs=device.type == "cuda",
        teacher=teacher,
    )
    torch.manual_seed(0)
    cache = TeacherCache(run.teacher_directory)
    write_targets(Backbone(locate_teacher(teacher), device), paths, Path(request.data), cache)
    cache.write_index(teacher, [], has_features=True)
    run.write_request(request)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True, help="gets base.safetensors")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--epochs", type=int, help="in place of --minutes")
    parser.add_argument("--init", default="none", help="an earlier base, to train it further")
    parser.add_argument("--teacher", help="a DINOv2, in place of the device's default")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    paths = [Path(source.location) for source in find_sources(args.photos)]
    run = RunDirectory(args.out / "run")
    if not run.request_path.exists():
        prepare_run(args, paths, run)
    data.CACHE_BYTES = CACHE_BYTES
    model = remove_classes(resume(run.path).model)
    provenance = Provenance(CREDIT.format(count=len(paths)), LICENSE, model.provenance.recipe)
    if is_leader():
        write_model(replace(model, provenance=provenance), args.out / "base.safetensors")


if __name__ == "__main__":
    main()
