"""The keys of a run's request.json, recipe.json and frames.json, and their migration."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from eadnet.datasets.dataset import DataOptions, Sample
from eadnet.model.file import RENAMED_RECIPE_KEYS, is_bundled
from eadnet.training.config import NO_INIT, Budget, Phase, Recipe, Request

FORMAT_VERSION = 2
"""The version of the whole run directory, which request.json states."""

JsonObject = dict[str, Any]
SampleId = tuple[str, int]
"""An image's file name and the digest of its contents."""

_RECIPE_KEYS = (
    "network",
    "size",
    "crop",
    "batch",
    "tiled",
    "optimiser",
    "rate",
    "adam_lr_ratio",
    "weight_decay",
    "warm_up_steps",
    "residual_scale_init",
    "balanced_loss",
    "logit_adjustment",
    "match_areas",
    "distillation_weight",
    "aspect_jitter",
    "flip",
    "vertical_flip",
    "rotation",
    "rare_class_crop_prob",
    "copy_paste_prob",
    "camera_jitter",
    "blur_prob",
    "jpeg_prob",
    "bn_update_steps",
)
"""The stored keys of a recipe's scalar fields. Changing one requires a new FORMAT_VERSION."""
_PHASE_KEYS = "until", "zoom", "crop", "jitter"


def encode_recipe(recipe: Recipe) -> JsonObject:
    """Return `recipe` as the JSON object that run directories and model files store."""
    scalars = {key: getattr(recipe, key) for key in _RECIPE_KEYS}
    phases = [{key: getattr(phase, key) for key in _PHASE_KEYS} for phase in recipe.phases]
    return scalars | {"scales": list(recipe.scales), "phases": phases}


def decode_recipe(fields: JsonObject) -> Recipe:
    """Invert `encode_recipe`."""
    scalars = {key: fields[key] for key in _RECIPE_KEYS}
    phases = (Phase(**{key: phase[key] for key in _PHASE_KEYS}) for phase in fields["phases"])
    return Recipe(**scalars, scales=tuple(fields["scales"]), phases=tuple(phases))


def encode_request(request: Request) -> JsonObject:
    """Return `request` with absolute paths, so that the run can resume from any directory."""
    options, teacher = request.options, request.teacher and os.fspath(request.teacher)
    is_named_init = request.init == NO_INIT or is_bundled(request.init)
    return {
        "format": FORMAT_VERSION,
        "data": _encode_path(request.data),
        "budget": {"minutes": request.budget.minutes, "epochs": request.budget.epochs},
        "recipe": encode_recipe(request.recipe),
        "splits": list(request.splits),
        "init": request.init if is_named_init else _encode_path(request.init),
        "seed": request.seed,
        "options": {
            "layout": options.layout,
            "classes": _encode_path(options.classes),
            "images": options.images,
            "masks": options.masks,
            "split_version": options.split_version,
        },
        "device": request.device,
        "threads": request.threads,
        "cuda_graphs": request.cuda_graphs,
        "unlabeled": list(map(_encode_path, request.unlabeled)),
        "teacher": _encode_path(teacher) if teacher and Path(teacher).is_dir() else teacher,
        "teacher_features": _encode_path(request.stored_teacher_features),
    }


def decode_request(fields: JsonObject) -> Request:
    """Invert `encode_request`."""
    budget, options = fields["budget"], fields["options"]
    return Request(
        data=fields["data"],
        budget=Budget(budget["minutes"], budget["epochs"]),
        recipe=decode_recipe(fields["recipe"]),
        splits=tuple(fields["splits"]),
        init=fields["init"],
        seed=fields["seed"],
        options=DataOptions(
            layout=options["layout"],
            classes=options["classes"],
            images=options["images"],
            masks=options["masks"],
            split_version=options["split_version"],
        ),
        device=fields["device"],
        threads=fields["threads"],
        cuda_graphs=fields["cuda_graphs"],
        unlabeled=tuple(fields["unlabeled"]),
        teacher=fields["teacher"],
        stored_teacher_features=fields["teacher_features"],
    )


def get_sample_id(sample: Sample) -> SampleId:
    return sample.image_path.name, sample.digest


def encode_samples(samples: Iterable[Sample]) -> list[JsonObject]:
    """Return the entries of frames.json. Digests are hexadecimal, since JSON readers round ints."""
    ids = map(get_sample_id, samples)
    return [{"name": name, "digest": f"{digest:016x}"} for name, digest in ids]


def decode_sample_ids(entries: Iterable[JsonObject]) -> list[SampleId]:
    return [(entry["name"], int(entry["digest"], 16)) for entry in entries]


def migrate_format_1(fields: JsonObject) -> JsonObject:
    """Convert the contents of a request.json or recipe.json from releases up to 0.4.0."""
    if "recipe" in fields:
        return fields | {
            "format": 2,
            "recipe": migrate_format_1(fields["recipe"]),
            "init": fields["init"] or NO_INIT,
            "options": fields["options"] | {"split_version": 1},
            "unlabeled": [],
            "teacher": None,
            "teacher_features": fields.get("hints"),
        }
    recipe = {RENAMED_RECIPE_KEYS.get(key, key): value for key, value in fields.items()}
    recipe.setdefault("blur_prob", 0.15)  # 0.1.0 had no such key.
    if recipe.get("jpeg_prob") is None:
        recipe["jpeg_prob"] = recipe["blur_prob"]
    return recipe | {"tiled": False, "match_areas": False, "vertical_flip": False, "rotation": 0}


def _encode_path(path: str | os.PathLike[str] | None) -> str | None:
    return None if path is None else str(Path(path).absolute())
