"""Preparing a run's inputs: its samples, its resolved recipe and its initial model."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from eadnet.datasets.dataset import IGNORE, Dataset, Sample, select_evenly, select_splits
from eadnet.errors import DataError
from eadnet.model.file import Model, read_model, write_model
from eadnet.training.config import Recipe, Request, TrainingError
from eadnet.training.defaults import adapt_to_initial_score, resolve_recipe
from eadnet.training.distillation import TeacherOutputs, open_feature_file
from eadnet.training.distributed import DistributedContext
from eadnet.training.initialization import (
    build_initial_model,
    build_provenance,
    count_known_classes,
    read_init_model,
)
from eadnet.training.linear_probe import initialize_classifier
from eadnet.training.run_directory import RunDirectory
from eadnet.training.run_format import JsonObject, SampleId, encode_recipe, get_sample_id
from eadnet.training.validation import Validator, limit_val_samples

INITIAL_SCORE_IMAGE_COUNT = 16


@dataclass(frozen=True)
class RunSetup:
    """The inputs of a run, which stay constant while it trains."""

    request: Request
    recipe: Recipe
    """`request.recipe` with every default filled in."""
    dataset: Dataset
    samples: tuple[Sample, ...]
    """The labeled samples to train on."""
    val_samples: tuple[Sample, ...]
    """The held-out samples of the final score. There may be none."""
    class_pixels: tuple[int, ...]
    """The pixel count of each class in `samples`."""
    initial_model: Model
    teacher: TeacherOutputs | None = None

    def describe_settings(self) -> JsonObject:
        """Return the run's settings, as the model's provenance records them."""
        request, budget = self.request, self.request.budget
        record = {**self.initial_model.provenance.recipe, **encode_recipe(self.recipe)}
        record |= {"minutes": budget.minutes} if budget.minutes else {"epochs": budget.epochs}
        record |= {"splits": request.splits, "seed": request.seed}
        if self.teacher:
            record["teacher"] = self.teacher.teacher_name
            record["model_labelled_frames"] = len(self.teacher.samples)
        return record

    def compute_data_fingerprint(self) -> int:
        """Return a checksum of the class names, the file names and the label counts."""
        file_names = [sample.image_path.name for sample in self.samples]
        return zlib.crc32(ascii((self.dataset.classes, file_names, self.class_pixels)).encode())


def prepare_run(
    request: Request,
    run: RunDirectory,
    context: DistributedContext,
    open_dataset: Callable[..., Dataset],
    is_prepared: bool,
) -> RunSetup:
    """Open the data. Read the other inputs from `run` if `is_prepared`, or create them there."""
    init = None if is_prepared else read_init_model(request)
    splits = [*request.splits, "val"]
    dataset = open_dataset(
        request.data, request.options, splits=splits, threads=context.thread_count
    )
    if not any(dataset.statistics(request.splits).class_pixels):
        raise DataError(f"{request.data}: no pixel of {', '.join(request.splits)} has a label.")
    if is_prepared:
        setup = _read_setup(request, run, dataset)
    else:
        setup = _create_setup(request, dataset, init, context)
        if context.rank == 0:
            write_model(setup.initial_model, run.initial_model_path)
            run.write_recipe(setup.recipe)
            run.write_frames(setup.samples, setup.val_samples)
    assert setup.recipe.batch
    if setup.recipe.batch % context.world_size:
        raise TrainingError(
            f"A batch of {setup.recipe.batch} cannot be split among {context.world_size} processes."
        )
    if path := request.stored_teacher_features:
        return replace(setup, teacher=open_feature_file(path, setup.samples))
    return setup


def make_data_changed_error(request: Request, run: RunDirectory) -> TrainingError:
    return TrainingError(
        f"{request.data}: its images, labels or classes have changed since {run.path} began. "
        "Restore them, or start a new run."
    )


def _create_setup(
    request: Request, dataset: Dataset, init: Model | None, context: DistributedContext
) -> RunSetup:
    samples = dataset.samples(request.splits)
    provenance = build_provenance(dataset, samples, init)
    val_samples = _select_val_samples(request, dataset, provenance.trained_digests)
    recipe = resolve_recipe(
        request.recipe,
        dataset,
        request.splits,
        init,
        on_accelerator=context.device.type != "cpu",
        world_size=context.world_size,
    )
    model = build_initial_model(request, recipe, dataset, init)
    class_pixels = dataset.statistics(request.splits).class_pixels
    known_class_count = count_known_classes(init, dataset)
    if init and not known_class_count:
        model = initialize_classifier(model, samples, recipe, class_pixels, request.seed)
    elif known_class_count == len(dataset.classes):
        validator = Validator(dataset, samples, val_samples, context)
        train_subset = select_evenly(samples, INITIAL_SCORE_IMAGE_COUNT)
        train_miou = validator.evaluate(model, train_subset).scores.miou
        recipe = adapt_to_initial_score(recipe, request.recipe, train_miou or 0)
        if val_samples:
            val_miou = validator.evaluate(model, val_samples).scores.miou
            provenance = replace(provenance, recipe={**provenance.recipe, "initial_miou": val_miou})
    model = replace(model, provenance=provenance)
    return RunSetup(request, recipe, dataset, samples, val_samples, class_pixels, model)


def _select_val_samples(
    request: Request, dataset: Dataset, trained_digests: frozenset[int]
) -> tuple[Sample, ...]:
    if "val" in select_splits(request.splits, dataset.splits):
        return ()
    samples = dataset.splits.get("val", ())
    held_out = [sample for sample in samples if sample.digest not in trained_digests]
    if excluded_count := len(samples) - len(held_out):
        warnings.warn(
            f"{excluded_count:,} of the {len(samples):,} val images are not scored, because this "
            "run or its starting model trains on the same files.",
            stacklevel=1,
        )
    return limit_val_samples(dataset, held_out)


def _read_setup(request: Request, run: RunDirectory, dataset: Dataset) -> RunSetup:
    """Use the run's recorded samples, even if the data has since gained others or been resplit."""
    recipe, model = run.read_recipe(), read_model(run.initial_model_path)
    if dataset.classes != model.classes:
        raise make_data_changed_error(request, run)
    recipe = replace(recipe, batch=request.recipe.batch or recipe.batch)
    samples = dataset.samples(request.splits)
    class_pixels = dataset.statistics(request.splits).class_pixels
    if (frames := run.read_frames()) is None:
        digests = frozenset(sample.digest for sample in samples)
        model = replace(model, provenance=replace(model.provenance, trained_digests=digests))
        val_samples = _select_val_samples(request, dataset, digests)
        return RunSetup(request, recipe, dataset, samples, val_samples, class_pixels, model)
    train_ids, val_ids = frames
    if train_ids != list(map(get_sample_id, samples)):
        samples = _find_samples(dataset, train_ids)
        if len(samples) < len(train_ids):
            raise make_data_changed_error(request, run)
        class_pixels = _count_class_pixels(samples, len(dataset.classes))
    val_samples = _find_samples(dataset, val_ids)
    return RunSetup(request, recipe, dataset, samples, val_samples, class_pixels, model)


def _find_samples(dataset: Dataset, sample_ids: Sequence[SampleId]) -> tuple[Sample, ...]:
    """Return the samples that still exist, in the order of `sample_ids`."""
    candidates = defaultdict(list)
    for sample in reversed(dataset.samples(["all"])):
        candidates[get_sample_id(sample)].append(sample)
    return tuple(candidates[each].pop() for each in sample_ids if candidates[each])


def _count_class_pixels(samples: Sequence[Sample], class_count: int) -> tuple[int, ...]:
    counts = np.zeros(IGNORE + 1, np.int64)
    for sample in samples:
        counts += np.bincount(sample.read_labels().ravel(), minlength=len(counts))
    return tuple(counts[:class_count].tolist())
