"""Export to ONNX."""

import os
from pathlib import Path

import numpy as np

from eadnet.backends.onnx_graph import Interface as Interface
from eadnet.backends.onnx_graph import build_onnx_graph
from eadnet.backends.onnx_network import NetworkWriter
from eadnet.backends.onnx_runtime import OnnxSession, make_batch
from eadnet.errors import OptionError
from eadnet.export.checking import MIN_AGREEMENT, ODD_SIZE_HW, check_export, measure_agreement
from eadnet.export.onnx_int8 import Int8NetworkWriter
from eadnet.files import atomic_write, check_unused
from eadnet.media.formats import check_pixel_count
from eadnet.media.samples import Pixels, Samples
from eadnet.model.exported import encode_metadata, get_license_notice
from eadnet.model.file import Model, ModelSource
from eadnet.segmenter import Segmenter, load, read_segmentation_model

_WRITER_TYPES = {"float32": NetworkWriter, "int8": Int8NetworkWriter}
_INT8_ERROR_FACTOR = 3
_INT8_ERROR_MARGIN = 2
"""An int8 graph may change FACTOR times as many labels as the int8 engine, plus MARGIN percent."""


def export_onnx(
    model: ModelSource,
    path: str | os.PathLike[str],
    interface: Interface | None = None,
    precision: str = "float32",
) -> float:
    """Write an ONNX file, after checking it in ONNX Runtime.

    Args:
        model: A bundled name, a model file, a run directory or a `Model`.
        path: The new file. Its name must end in ".onnx".
        interface: The graph's input and output.
        precision: "float32", or "int8" for a QDQ graph from the model's calibration.

    Returns:
        The percentage of the sample image's pixels with the float32 engine's label.
    """
    model, interface = read_segmentation_model(model), interface or Interface()
    check_unused(Path(path), (".onnx",))
    content = serialize_onnx(model, interface, precision)
    agreement = _check_graph(content, model, interface, precision)
    with atomic_write(Path(path), overwrite=False) as temporary_path:
        temporary_path.write_bytes(content)
    return agreement


def serialize_onnx(model: Model, interface: Interface, precision: str = "float32") -> bytes:
    """Return the contents of the ONNX file, unchecked."""
    if precision not in _WRITER_TYPES:
        raise OptionError(f"An ONNX file's precision must be float32 or int8, not {precision!r}.")
    if interface.fixed_hw:
        check_pixel_count(*interface.fixed_hw)
    proto = build_onnx_graph(model, interface, _WRITER_TYPES[precision])
    proto.doc_string = get_license_notice(model.provenance) or ""
    for key, value in encode_metadata(model).items():
        proto.metadata_props.add(key=key, value=value)
    return bytes(proto.SerializeToString())


def _check_graph(content: bytes, model: Model, interface: Interface, precision: str) -> float:
    reference = load(model, size="native", precision="float32")
    session = OnnxSession(content, reference.threads)

    def run(samples: Samples) -> Pixels:
        output: Pixels = session(image=make_batch(samples, model.bands, interface.float_input))[0]
        return output.argmax(axis=0).astype(np.uint8) if interface.logits else output

    size_hw = interface.fixed_hw or ODD_SIZE_HW
    if precision == "float32":
        return check_export(run, reference, size_hw, MIN_AGREEMENT)
    return check_export(run, reference, size_hw, _get_min_int8_agreement(model, reference, size_hw))


def _get_min_int8_agreement(model: Model, reference: Segmenter, size_hw: tuple[int, int]) -> float:
    """Return the agreement that an int8 graph needs.

    How many labels int8 changes depends on the model, most of all when the sample is unlike its
    training images. The limit is therefore relative to the int8 engine.
    """
    engine = load(model, size="native", precision="int8")
    engine_error = 100 - measure_agreement(
        lambda samples: engine(samples).labels, reference, size_hw
    )
    return 100 - _INT8_ERROR_FACTOR * engine_error - _INT8_ERROR_MARGIN
