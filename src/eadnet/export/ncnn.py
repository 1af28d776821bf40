"""Export to ncnn, through its makers' converter, pnnx."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from eadnet.backends.onnx_runtime import make_batch
from eadnet.errors import EadnetError, OptionError, require_extra
from eadnet.export.checking import check_export
from eadnet.export.onnx import Interface, serialize_onnx
from eadnet.files import check_unused, claim_directory
from eadnet.media.samples import Pixels, Samples
from eadnet.model.exported import describe_model
from eadnet.model.file import Model, ModelSource
from eadnet.segmenter import load, read_segmentation_model

with require_extra("ncnn"):
    import ncnn
    import pnnx

_FILE_NAMES = "model.ncnn.param", "model.ncnn.bin"
_CONVERTER_PATH = Path(pnnx.__file__).with_name("pnnx.exe" if sys.platform == "win32" else "pnnx")


def export_ncnn(
    model: ModelSource, directory: str | os.PathLike[str], frame_hw: tuple[int, int]
) -> float:
    """Write an ncnn model and `model.json`, which describes it, after checking it in ncnn.

    The blob `in0` is float32 (bands, H, W) in [0, 1], and `out0` is logits, (classes, H, W).

    Args:
        model: A bundled name, a model file, a run directory or a `Model`, with 8-bit bands.
        directory: A new or empty directory.
        frame_hw: The (height, width) of the images that the network takes.

    Returns:
        The percentage of the sample image's pixels with the float32 engine's label.
    """
    model, directory = read_segmentation_model(model), Path(directory)
    if not model.bands.is_identity:
        raise OptionError(
            f"ncnn export needs 8-bit bands, but the model has {model.bands.dtype} bands with "
            "their own ranges. Use --format onnx or --format c."
        )
    check_unused(directory)
    with tempfile.TemporaryDirectory() as temporary_name:
        build_directory = Path(temporary_name)
        _convert(model, frame_hw, build_directory)
        agreement = _check_network(model, frame_hw, build_directory)
        description = json.dumps({**describe_model(model), "frame_hw": frame_hw})
        with claim_directory(directory):
            for name in _FILE_NAMES:
                shutil.copyfile(build_directory / name, directory / name)
            (directory / "model.json").write_text(description + "\n", encoding="utf-8")
    return agreement


def _convert(model: Model, frame_hw: tuple[int, int], build_directory: Path) -> None:
    interface = Interface(frame_hw, float_input=True, logits=True)
    (build_directory / "model.onnx").write_bytes(serialize_onnx(model, interface))
    command = [str(_CONVERTER_PATH), "model.onnx", "fp16=0"]
    process = subprocess.run(command, cwd=build_directory, capture_output=True, errors="replace")
    if process.returncode:
        raise EadnetError(f"pnnx failed with status {process.returncode}: {process.stderr[-300:]}")


def _check_network(model: Model, frame_hw: tuple[int, int], build_directory: Path) -> float:
    network = ncnn.Net()
    options = network.opt
    options.use_vulkan_compute = options.use_bf16_storage = False
    options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = False
    param_path, weights_path = (str(build_directory / name) for name in _FILE_NAMES)
    if network.load_param(param_path) or network.load_model(weights_path):
        raise EadnetError("ncnn cannot load the network that pnnx wrote, so it was not kept.")

    def run(samples: Samples) -> Pixels:
        image = np.ascontiguousarray(make_batch(samples, model.bands, is_float_input=True)[0])
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image).clone())
            _, logits = extractor.extract("out0")
            return np.array(logits).argmax(axis=0).astype(np.uint8)

    return check_export(run, load(model, size="native", precision="float32"), frame_hw)
