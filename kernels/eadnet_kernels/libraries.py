"""The libraries of kernels, and the jobs that compile each of them."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from eadnet_kernels import targets
from eadnet_kernels.compiler import Builder, Job
from eadnet_kernels.inference import block, head, layers, resize
from eadnet_kernels.inference.builder import InferenceBuilder
from eadnet_kernels.targets import System, Variant
from eadnet_kernels.training import (
    branch,
    concat_conv,
    depthwise,
    gemm,
    loss,
    newton_schulz,
    norm,
    resampling,
)
from eadnet_kernels.training.builder import TrainingBuilder


@dataclass(frozen=True)
class Library:
    """The kernels of one shared library. Each of `modules` lists its own in `GENERATORS`."""

    name: str
    make_builder: Callable[[Variant], Builder]
    modules: tuple[ModuleType, ...]
    variants: tuple[Variant, ...]

    @property
    def kernel_names(self) -> list[str]:
        return [name for module in self.modules for name in module.GENERATORS]

    def list_jobs(self, system: System, module: ModuleType, variant: Variant) -> list[Job]:
        """Return a job for each kernel that `module` defines."""
        return [
            Job(system, variant, f"{variant.name}_{name}", self.make_builder, generator)
            for name, generator in module.GENERATORS.items()
        ]


_INFERENCE_MODULES = (resize, layers, block, head)
_TRAINING_MODULES = (norm, loss, gemm, depthwise, concat_conv, branch, newton_schulz, resampling)

ENGINE = Library("engine", InferenceBuilder, _INFERENCE_MODULES, targets.INFERENCE_VARIANTS)
TRAINING = Library("training", TrainingBuilder, _TRAINING_MODULES, targets.TRAINING_VARIANTS)
STAND_INS = Library("stand_ins", InferenceBuilder, _INFERENCE_MODULES, targets.STAND_IN_VARIANTS)


def list_libraries(system: System) -> list[tuple[Library, list[Variant]]]:
    """Return each library of `system`, with the variants that it contains there."""
    libraries = [
        (library, [each for each in library.variants if each.isa.machine == system.machine])
        for library in (ENGINE, TRAINING)
    ]
    if system == targets.LINUX_X86_64:
        libraries.append((STAND_INS, list(STAND_INS.variants)))
    return libraries
