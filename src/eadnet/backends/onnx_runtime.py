"""Runs ONNX graphs in ONNX Runtime: exported files, and any model where the engine is not built."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eadnet.backends.base import Inference
from eadnet.backends.decoding import LogitDecoder
from eadnet.backends.onnx_graph import get_float_input_scale
from eadnet.errors import ModelError, require_extra
from eadnet.inputs import resize_pixels
from eadnet.media.samples import Samples
from eadnet.model.bands import Bands, scale_to_pixels, scale_to_samples
from eadnet.model.exported import ExportedModel, decode_metadata
from eadnet.model.file import Model
from eadnet.model.geometry import get_output_padding

with require_extra("onnx"):
    import onnx

_LOG_ERRORS_ONLY = 3


class OnnxSession:
    """Runs a graph with one output. It uses no CPU between calls, and works after a fork."""

    def __init__(self, graph: bytes, threads: int) -> None:
        self._graph = graph
        self._thread_count = threads
        self._sessions_by_pid = {os.getpid(): self._open_session()}

    def __call__(self, **inputs: NDArray[Any]) -> NDArray[Any]:
        pid = os.getpid()
        if pid not in self._sessions_by_pid:  # A forked child has none of the session's threads.
            self._sessions_by_pid[pid] = self._open_session()
        return np.asarray(self._sessions_by_pid[pid].run(None, inputs)[0])

    def _open_session(self) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        with require_extra("onnx"):
            import onnxruntime
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._thread_count
        options.log_severity_level = _LOG_ERRORS_ONLY
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(self._graph, options, ["CPUExecutionProvider"])


class OnnxRuntimeBackend:
    """Runs a graph from `build_onnx_graph` as far as its coarse logits.

    The graph's last Resize and ArgMax give labels at the working size. `LogitDecoder` does the
    same at the image's size, and also gives probabilities.
    """

    name = "onnxruntime"
    is_engine = False

    def __init__(
        self, proto: onnx.ModelProto, model: Model | ExportedModel, thread_count: int
    ) -> None:
        """Take ownership of `proto`, which is modified."""
        self._model = model
        is_quantized = any(node.op_type == "QuantizeLinear" for node in proto.graph.node)
        self.precision = "int8" if is_quantized else "float32"
        self.fixed_hw, self._is_float_input = _parse_input(proto.graph.input[0], model.bands)
        _truncate_at_coarse_logits(proto.graph)
        self._session = OnnxSession(proto.SerializeToString(), thread_count)

    def run(
        self, image: Samples, working_hw: tuple[int, int], output_hw: tuple[int, int], bgr: bool
    ) -> Inference:
        bands = self._model.bands
        samples = image[..., ::-1] if bgr else image
        if samples.shape[:2] != working_hw:
            pixels = resize_pixels(scale_to_pixels(samples, bands), working_hw)
            samples = scale_to_samples(pixels, bands)
        logits = self._session(image=make_batch(samples, bands, self._is_float_input))[0]
        padding_hw = get_output_padding(working_hw, output_hw, self._model.stride)
        return LogitDecoder(logits.transpose(1, 2, 0), output_hw, padding_hw).make_inference()


def open_onnx_file(path: Path, thread_count: int) -> tuple[ExportedModel, OnnxRuntimeBackend]:
    """Return the description and the back end of a file that `export_onnx` wrote."""
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
        metadata = {entry.key: entry.value for entry in proto.metadata_props}
        if "classes" not in metadata:
            raise ModelError("it has no eadnet metadata")
        model = decode_metadata(metadata)
        return model, OnnxRuntimeBackend(proto, model, thread_count)
    except OSError as error:
        raise ModelError(f"{path}: cannot be read: {error.strerror or error}") from error
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # The errors of Protobuf and ONNX Runtime share no other base class.
        raise ModelError(f"{path}: damaged, or not written by `eadnet export`: {error}") from error


def make_batch(samples: Samples, bands: Bands, is_float_input: bool) -> NDArray[Any]:
    """Return the graph's input for one image of raw samples, (H, W, bands)."""
    if is_float_input:
        return samples.transpose(2, 0, 1)[None] / np.float32(get_float_input_scale(bands))
    return samples[None]


def _parse_input(image: onnx.ValueInfoProto, bands: Bands) -> tuple[tuple[int, int] | None, bool]:
    """Return the `fixed_hw` and `float_input` of the interface that declared `image`."""
    # A dynamic dimension has the value 0.
    shape = [dimension.dim_value for dimension in image.type.tensor_type.shape.dim]
    is_float_input = shape[3] != bands.count
    height, width = shape[2:] if is_float_input else shape[1:3]
    return (height, width) if height and width else None, is_float_input


def _truncate_at_coarse_logits(graph: onnx.GraphProto) -> None:
    """Make the input of the last Resize the graph's output."""
    index = max(index for index, node in enumerate(graph.node) if node.op_type == "Resize")
    coarse_logits = graph.node[index].input[0]
    del graph.node[index:], graph.output[:]
    graph.output.append(
        onnx.helper.make_tensor_value_info(coarse_logits, onnx.TensorProto.FLOAT, None)
    )
