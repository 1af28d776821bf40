"""Writing a data set's labels as PNG files of class ids."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from eadnet.datasets.dataset import Dataset, Progress, Sample
from eadnet.datasets.files import get_stem
from eadnet.datasets.processes import map_files
from eadnet.files import claim_directory
from eadnet.media.saving import write_labels


def write_dataset_labels(
    dataset: Dataset,
    output_directory: Path,
    thread_count: int | None = None,
    progress: Progress | None = None,
) -> None:
    """Write one gray PNG of class ids for each image, in a tree that mirrors the images' tree."""
    samples = dataset.samples(["all"])
    paths = [output_directory / name for name in _choose_file_names(samples)]
    tasks = list(zip(samples, paths, strict=True))
    with claim_directory(output_directory):
        for _ in map_files(_write_sample_labels, tasks, thread_count, progress):
            pass


def _choose_file_names(samples: Sequence[Sample]) -> list[str]:
    """Images that share a stem keep their suffix, as in `a.jpg.png`."""
    common_directory = os.path.commonpath({s.image_path.absolute().parent for s in samples})
    names = [os.path.relpath(sample.image_file, common_directory) for sample in samples]
    stem_counts = Counter(get_stem(name).casefold() for name in names)
    return [
        f"{name if stem_counts[get_stem(name).casefold()] > 1 else get_stem(name)}.png"
        for name in names
    ]


def _write_sample_labels(task: tuple[Sample, Path]) -> None:
    sample, path = task
    write_labels(path, sample.read_labels())
