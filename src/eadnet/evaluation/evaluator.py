"""Runs a segmenter on a split, and counts its pixels by true and predicted class."""

import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eadnet.datasets.dataset import (
    IGNORE,
    Dataset,
    Labels,
    Progress,
    Sample,
    normalize_class_name,
    relabel,
    select_splits,
)
from eadnet.errors import DataError
from eadnet.evaluation.metrics import (
    ConfusionMatrix,
    Scores,
    compute_confusion_matrix,
    compute_iou,
    compute_mean,
    compute_scores,
    count_overlap,
)
from eadnet.model.geometry import Size
from eadnet.parallel import map_ordered
from eadnet.segmenter import Segmenter, get_single_threaded

WORST_IMAGE_COUNT = 8
_MAX_DEVICE_THREADS = 4
_MAX_BATCH_SIZE = 64

PredictionWriter = Callable[[Sample, Labels], None]
"""A callback that receives each sample and its predicted labels, on any thread."""


@dataclass(frozen=True)
class Protocol:
    """What was scored, and how. Scores are at one scale, with no flipping, at the labels' size."""

    data: str
    layout: str
    split: str
    images: int
    network: str
    size: Size
    precision: str
    backend: str
    trained_images: int
    """The number of scored images that the model was trained on."""
    excluded_images: int
    """The number of images in the split that were not scored, because they were trained on."""


class ImageScore(NamedTuple):
    sample: Sample
    miou: float | None
    iou: tuple[float | None, ...]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A model's result on a split."""

    classes: tuple[str, ...]
    """The model's classes, followed by the data's other classes, which have no pixels."""
    matrix: ConfusionMatrix = field(repr=False)
    protocol: Protocol
    samples: tuple[Sample, ...] = field(repr=False)
    overlaps: NDArray[np.int64] = field(repr=False)
    """For each of `samples`, each class's intersection and union, (images, 2, classes)."""
    class_indices: bytes = field(repr=False)
    """For each class id of the data, its index in `classes`, or IGNORE."""

    @cached_property
    def scores(self) -> Scores:
        return compute_scores(self.matrix)

    def iterate_image_scores(self) -> Iterator[ImageScore]:
        """Yield each image's own scores, over the classes in its truth or its prediction."""
        for sample, overlap in zip(self.samples, self.overlaps, strict=True):
            iou = compute_iou(overlap)
            yield ImageScore(sample, compute_mean(iou), iou)

    def find_worst_images(self, count: int = WORST_IMAGE_COUNT) -> list[ImageScore]:
        """Return the `count` images with the lowest mIoU, lowest first."""
        scored = (score for score in self.iterate_image_scores() if score.miou is not None)
        return heapq.nsmallest(count, scored, key=lambda score: score.miou or 0)

    def read_truth(self, sample: Sample) -> Labels:
        """Return the labels of `sample` as indices into `classes`."""
        return relabel(sample.read_labels(), self.class_indices)

    def to_record(self) -> dict[str, Any]:
        """Return the scores that a model file stores."""
        iou = dict(zip(self.classes, self.scores.iou, strict=True))
        return {"miou": self.scores.miou, "iou": iou, "images": self.protocol.images}


def evaluate(
    segmenter: Segmenter,
    dataset: Dataset,
    split: str,
    *,
    shard: tuple[int, int] = (0, 1),
    progress: Progress | None = None,
    save: PredictionWriter | None = None,
    trained_digests: Collection[int] | None = None,
) -> Evaluation:
    """Score `segmenter` on a split, with one image on each of its threads.

    Args:
        segmenter: Its classes are matched to the data's by name.
        dataset: The labeled images.
        split: "train", "val", "test" or "all". In "val" and "test", images that the model was
            trained on are not scored.
        shard: (rank, process count). The matrices of all ranks add up to that of one process.
        progress: Receives the number of scored images and the total.
        save: Receives each sample and its predicted labels.
        trained_digests: The `Sample.digest` of each image that counts as trained on. The default
            is what the model records.
    """
    if trained_digests is None:
        trained_digests = segmenter.model.provenance.trained_digests
    samples = _select_samples(dataset, split, trained_digests)
    excluded_count = len(dataset.samples([split])) - len(samples)
    samples = samples[shard[0] :: shard[1]]
    classes, class_indices = _match_classes(segmenter.classes, dataset, split)
    counter = _PixelCounter(get_single_threaded(segmenter), len(classes), class_indices, save)

    thread_count = segmenter.threads
    if not segmenter.is_engine:
        thread_count = min(thread_count, _MAX_DEVICE_THREADS)
    batch_size = max(1, min(_MAX_BATCH_SIZE, len(samples) // (32 * thread_count)))
    matrix = np.zeros((len(classes), len(classes)), np.int64)
    overlaps = np.zeros((len(samples), 2, len(classes)), np.int64)
    done_count = 0
    batches = batched(samples, batch_size)
    for batch_matrix, batch_overlaps in map_ordered(counter.count_batch, batches, thread_count):
        matrix += batch_matrix
        overlaps[done_count : done_count + len(batch_overlaps)] = batch_overlaps
        done_count += len(batch_overlaps)
        if progress:
            progress(done_count, len(samples))

    protocol = Protocol(
        data=str(dataset.root),
        layout=dataset.layout,
        split=split,
        images=len(samples),
        network=segmenter.model.network,
        size=segmenter.size,
        precision=segmenter.precision,
        backend=segmenter.backend,
        trained_images=sum(sample.digest in trained_digests for sample in samples),
        excluded_images=excluded_count,
    )
    return Evaluation(classes, matrix, protocol, samples, overlaps, class_indices)


class _PixelCounter(NamedTuple):
    segmenter: Segmenter
    class_count: int
    class_indices: bytes
    save: PredictionWriter | None

    def count_batch(
        self, samples: Sequence[Sample]
    ) -> tuple[ConfusionMatrix, list[NDArray[np.int64]]]:
        """Return the confusion matrix of `samples`, and each sample's `count_overlap`."""
        total = np.zeros((self.class_count, self.class_count), np.int64)
        overlaps = []
        model_class_count = len(self.segmenter.classes)
        for sample in samples:
            predicted = self.segmenter(sample.image_file).labels
            truth = relabel(sample.read_labels(), self.class_indices)
            matrix = np.zeros_like(total)
            matrix[:model_class_count, :model_class_count] = compute_confusion_matrix(
                truth, predicted, model_class_count
            )
            total += matrix
            overlaps.append(count_overlap(matrix))
            if self.save:
                self.save(sample, predicted)
        return total, overlaps


def _select_samples(
    dataset: Dataset, split: str, trained_digests: Collection[int]
) -> tuple[Sample, ...]:
    """Return the samples of `split`. A held-out split loses those that were trained on."""
    samples = dataset.samples([split])
    if split == "all" or "train" in select_splits([split], dataset.splits):
        return samples
    held_out = tuple(sample for sample in samples if sample.digest not in trained_digests)
    if samples and not held_out:
        raise DataError(
            f"The model was trained on all {len(samples):,} images of split {split}, so they "
            "cannot be scored as held out. Choose another --split, or 'all' to include them."
        )
    return held_out


def _match_classes(
    model_classes: Sequence[str], dataset: Dataset, split: str
) -> tuple[tuple[str, ...], bytes]:
    """Return `Evaluation.classes` and `Evaluation.class_indices`. Classes are matched by name."""
    index_by_name = {normalize_class_name(name): index for index, name in enumerate(model_classes)}
    indices = [index_by_name.get(normalize_class_name(name), IGNORE) for name in dataset.classes]
    classes, unknown_names = list(model_classes), []
    for name, index in zip(dataset.classes, indices, strict=True):
        if index == IGNORE:
            unknown_names.append(name)
        else:
            classes[index] = name

    missing_names = unknown_names
    if unknown_names and dataset.counted:
        pixel_counts = dataset.statistics([split]).class_pixels
        missing_names = [n for n in unknown_names if pixel_counts[dataset.classes.index(n)]]
    if missing_names:
        raise DataError(
            f"The data has classes that the model lacks: {', '.join(missing_names)}. "
            f"The model has: {', '.join(model_classes)}. "
            "Choose another --model, or rename them in classes.txt or a --classes file."
        )
    return (*classes, *unknown_names), bytes(indices)
