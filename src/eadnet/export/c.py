"""Exports a model and the C library that runs it: the engine's own kernels and runner."""

import ctypes
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from eadnet.backends.engine import EngineBackend, choose_variant
from eadnet.engine.library import load_engine_library
from eadnet.engine.lowering import lower_model
from eadnet.engine.plan import Plan, make_plan
from eadnet.engine.structs import Header
from eadnet.engine.variants import VARIANTS, filter_variants, get_machine_variants
from eadnet.errors import EadnetError, OptionError, require_extra
from eadnet.export import c_source
from eadnet.export.c_model import API_DIRECTORY, serialize_model
from eadnet.export.checking import check_export
from eadnet.files import check_unused, claim_directory
from eadnet.media.samples import Pixels, Samples
from eadnet.model.file import Model, ModelSource
from eadnet.model.geometry import Size, check_size
from eadnet.native import toolchain
from eadnet.native.manifest import ENGINE, NATIVE_DIRECTORY
from eadnet.native.system import System
from eadnet.native.threads import get_cpu_count
from eadnet.segmenter import Segmenter, check_precision, read_segmentation_model

with require_extra("c"):
    import ziglang  # noqa: F401 - it is run as a program

TARGETS = {"x86-64": System("linux", "x86_64"), "aarch64": System("linux", "aarch64")}
MODEL_FILE_NAME = "model.eadnet"


def export_c(
    model: ModelSource,
    output_directory: str | os.PathLike[str],
    *,
    target: str | None = None,
    size: Size | None = None,
    precision: str = "auto",
) -> float:
    """Write a new directory with the C library, the model, build files and an example.

    Args:
        model: A bundled name, a model file, a run directory or a Model.
        output_directory: It must be empty or not exist.
        target: "x86-64" or "aarch64" Linux. The default is this machine.
        size: The working size. The default is the model's.
        precision: "float32", "bfloat16", "int8" or "auto".

    Returns:
        The percentage of the sample's pixels on which the library, built for this machine, gives
        the labels of `eadnet.load`.
    """
    output_directory = Path(output_directory).resolve()
    system = _parse_target(target)
    check_unused(output_directory)
    model = read_segmentation_model(model)
    reference = _load_reference(model, size, precision)
    variants = filter_variants(VARIANTS, model, precision)
    plans = [make_plan(variant, lower_model(model, variant)) for variant in variants]

    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory.parent, prefix=".partial-") as name:
        library_paths = {
            each: build_libraries(each, Path(name, each.name)) for each in {system, System.host()}
        }
        staging_directory = library_paths[system].parent
        _write_model_files(model, reference.size, plans, system, staging_directory)
        model_path = staging_directory / MODEL_FILE_NAME
        segment = partial(_segment_with_library, library_paths[System.host()], model_path)
        agreement = check_export(segment, reference)
        with claim_directory(output_directory):
            for path in staging_directory.iterdir():
                path.rename(output_directory / path.name)
    return agreement


def build_libraries(system: System, output_directory: Path) -> Path:
    """Write the files that are the same for every model, and return the shared library's path."""
    shutil.copytree(API_DIRECTORY / "template", output_directory, copy_function=shutil.copyfile)
    output_directory.chmod(0o755)  # copytree copies the mode of a read-only installation.
    shutil.copyfile(API_DIRECTORY / "eadnet.h", output_directory / "eadnet.h")
    (output_directory / "eadnet.pc").write_text(c_source.PKG_CONFIG)
    shared_path = output_directory / system.get_library_name("eadnet")
    with tempfile.TemporaryDirectory() as name:
        objects = _compile_objects(system, Path(name))
        toolchain.run_zig("ar", "rcs", output_directory / "libeadnet.a", *objects)
        flags = [f"-Wl,-soname,{shared_path.name}"] if system.os == "linux" else []
        toolchain.compile_c(system, "-shared", "-s", *flags, *objects, "-o", shared_path)
    return shared_path


def _parse_target(target: str | None) -> System:
    system = TARGETS.get(target.replace("_", "-")) if target else System.host()
    if system is None:
        raise OptionError(f"There is no target {target!r}. Choose from {', '.join(TARGETS)}.")
    return system


def _load_reference(model: Model, size: Size | None, precision: str) -> Segmenter:
    """Return the segmenter that the export must agree with."""
    check_precision(precision)
    if precision == "float16":
        raise OptionError("The C library has no float16. Choose float32, bfloat16 or int8.")
    library, thread_count = load_engine_library(), get_cpu_count()
    if library is None:
        raise OptionError(f"The C export needs the engine, which {System.host().name} lacks.")
    variant = choose_variant(library, model, precision)
    backend = EngineBackend(library, model, variant, thread_count)
    return Segmenter(model, check_size(model.size if size is None else size), thread_count, backend)


def _compile_objects(system: System, directory: Path) -> list[Path]:
    """Return the library's object files: every variant's kernels, the runner and the API."""
    variants = get_machine_variants(system.machine)
    objects = toolchain.extract_objects(ENGINE.name, system, variants, directory)
    (directory / "settings.h").write_text(c_source.format_settings())
    (directory / "variants.c").write_text(c_source.format_variant_table(variants))
    sources = [toolchain.CPU_SOURCE, directory / "variants.c"]
    sources += sorted([*API_DIRECTORY.glob("*.c"), *(NATIVE_DIRECTORY / "engine").glob("*.c")])
    flags = ["-c", "-fPIC", "-fno-math-errno", f"-I{directory}", f"-I{API_DIRECTORY}"]
    for source in sources:
        objects.append(directory / f"{source.stem}.o")
        toolchain.compile_c(system, *flags, source, "-o", objects[-1])
    return objects


def _write_model_files(
    model: Model, size: Size, plans: list[Plan], system: System, directory: Path
) -> None:
    """Write model.eadnet for every machine, and weights.c and the example for `system`."""
    (directory / MODEL_FILE_NAME).write_bytes(serialize_model(model, size, plans))
    if notice := c_source.get_notice(model):
        (directory / "NOTICE").write_text(notice + "\n", encoding="utf-8", errors="replace")
    target_plans = [plan for plan in plans if plan.variant.isa.machine == system.machine]
    weights = c_source.format_weights(model, serialize_model(model, size, target_plans))
    (directory / "weights.c").write_text(weights)
    inputs = [directory / name for name in ("example.c", "weights.c", "libeadnet.a")]
    toolchain.compile_c(system, "-s", *inputs, "-o", directory / "example")


def _segment_with_library(library_path: Path, model_path: Path, samples: Samples) -> Pixels:
    """Return the labels that the exported library gives for raw samples, (H, W, bands)."""
    library, segmenter = ctypes.CDLL(str(library_path)), ctypes.c_void_p()
    library.eadnet_status_text.restype = ctypes.c_char_p
    samples = np.ascontiguousarray(samples)
    height, width, _ = samples.shape
    labels = np.empty((height, width), np.uint8)
    pixel_format = Header(API_DIRECTORY / "eadnet.h").enumerators["EADNET_BANDS"]
    image = samples.ctypes, width, height, ctypes.c_ssize_t(samples.strides[0]), pixel_format

    status = library.eadnet_open(ctypes.byref(segmenter), os.fsencode(model_path), 0)
    if not status:
        status = library.eadnet_segment(segmenter, *image, labels.ctypes, ctypes.c_ssize_t(width))
    library.eadnet_destroy(segmenter)
    if status:
        raise EadnetError(f"The export failed: {library.eadnet_status_text(status).decode()}.")
    return labels
