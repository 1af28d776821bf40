"""The entry points through which a run uses a teacher."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from eadnet.media.sources import Source
from eadnet.training.config import Request
from eadnet.training.distributed import DistributedContext
from eadnet.training.preparation import RunSetup
from eadnet.training.run_directory import RunDirectory
from eadnet.training.status import StageCallback
from eadnet.training.teacher.backbone import Backbone, choose_default_teacher, locate_teacher
from eadnet.training.teacher.cache import TeacherCache
from eadnet.training.teacher.frames import find_unlabeled_sources
from eadnet.training.teacher.pipeline import TeacherPipeline


@dataclass(frozen=True)
class TeacherInputs:
    """The teacher's weights and the unlabeled files."""

    name: str
    """What the model file calls the teacher."""
    directory: Path
    sources: list[Source]


def find_teacher_inputs(
    request: Request, run: RunDirectory, context: DistributedContext
) -> TeacherInputs | None:
    """Return None if this process has no teacher to run. It fails before the data is checked."""
    is_cached = TeacherCache(run.teacher_directory).index_path.exists()
    if not (request.teacher or request.unlabeled) or is_cached or context.rank != 0:
        return None
    sources = find_unlabeled_sources(request.unlabeled) if request.unlabeled else []
    name = os.fspath(request.teacher or choose_default_teacher(context.device))
    directory = locate_teacher(name)
    return TeacherInputs(
        Path(name).resolve().name if Path(name).is_dir() else name, directory, sources
    )


def add_teacher_outputs(
    setup: RunSetup,
    inputs: TeacherInputs | None,
    run: RunDirectory,
    context: DistributedContext,
    report_stage: StageCallback,
) -> RunSetup:
    """Run the teacher on `inputs`, if any, and return `setup` with the cached outputs."""
    if not (setup.request.teacher or setup.request.unlabeled):
        return setup
    cache = TeacherCache(run.teacher_directory)
    if inputs:
        backbone = Backbone(inputs.directory, context.device)
        TeacherPipeline(backbone, setup, inputs.sources, cache, context, report_stage).run(
            inputs.name
        )
    context.broadcast(0)  # The other processes wait here for rank 0.
    outputs, model = cache.read_outputs(), setup.initial_model
    digests = model.provenance.trained_digests | outputs.source_digests - {0}
    model = replace(model, provenance=replace(model.provenance, trained_digests=digests))
    return replace(setup, initial_model=model, teacher=outputs)
