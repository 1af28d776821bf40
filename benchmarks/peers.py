"""The peer runtimes, each configured for its lowest latency from pixels to labels."""

import os
import sys
import tempfile
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

# These peers report their use unless told not to.
sys.modules["openvino_telemetry"] = None
os.environ.update(ORT_DISABLE_TELEMETRY="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
IS_LIMITED_TO_AVX2 = os.environ.get("EADNET_ISA") == "avx2"
if IS_LIMITED_TO_AVX2:  # OpenVINO follows this. ONNX Runtime has no such setting.
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())

YOLO = "YOLO26n-sem"

Runner = Callable[[np.ndarray], np.ndarray]
"""uint8 (H, W, 3) to uint8 (H, W)."""


def make_pytorch_runner(network, precision: str, device: str = "cpu") -> Runner:
    """Eager and channels-last, for a network that gives logits of the image's size."""
    import torch

    dtype = getattr(torch, precision)
    network = network.to(device, dtype, memory_format=torch.channels_last)

    @torch.inference_mode()
    def run(image: np.ndarray) -> np.ndarray:
        pixels = torch.from_numpy(image).to(device)[None].permute(0, 3, 1, 2).to(dtype) / 255
        return network(pixels)[0].argmax(0).byte().cpu().numpy()

    return run


def make_onnx_runtime_runner(graph: Path, size_hw: tuple[int, int], thread_count: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in zip(("batch", "height", "width"), (1, *size_hw), strict=True):
        options.add_free_dimension_override_by_name(name, value)
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda image: session.run(None, {"image": image[None]})[0][0]


def list_native_precisions() -> list[str]:
    """Return the precisions that this CPU runs without emulation."""
    import openvino as ov

    bfloat16 = "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return ["float32", *["bfloat16"] * (bfloat16 and not IS_LIMITED_TO_AVX2), "int8"]


def make_openvino_runner(
    graph: Path,
    size_hw: tuple[int, int],
    thread_count: int,
    precision: str,
    *,
    has_head: bool = True,
) -> Runner:
    """Compiled for one size. Without `has_head`, it stops at the coarse logits."""
    import openvino as ov

    core = ov.Core()
    model = core.read_model(_quantize_graph(graph) if precision == "int8" else graph)
    if not has_head:
        resize = [op for op in model.get_ordered_ops() if op.get_type_name() == "Interpolate"][-1]
        model = ov.Model([resize.input_value(0)], model.get_parameters())
    model.reshape([1, *size_hw, 3])
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": thread_count}
    config["ENABLE_CPU_PINNING"] = False  # pinning would outlast the call, and bind the next runner
    if precision != "int8" or IS_LIMITED_TO_AVX2:  # or int8 would fall back on bfloat16
        config["INFERENCE_PRECISION_HINT"] = "bf16" if precision == "bfloat16" else "f32"
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda image: request.infer(image[None], share_inputs=True, share_outputs=True)[0][0]


def export_eadnet_graph(model: str, cache_directory: Path) -> Path:
    """Write the network as an ONNX file for any size, without the export's padding nodes."""
    from eadnet.backends.onnx_builder import GraphBuilder
    from eadnet.backends.onnx_graph import Interface, add_image_input
    from eadnet.backends.onnx_network import NetworkWriter
    from eadnet.model.architecture import Shape
    from eadnet.model.file import read_model

    loaded_model, graph, size = read_model(model), GraphBuilder(), Interface().dimensions
    image, writer = (
        add_image_input(graph, loaded_model.bands, Interface()),
        NetworkWriter(graph, loaded_model, None),
    )
    logits = writer.add_resize(
        writer.add_network(image), image, Shape(len(loaded_model.classes), 0)
    )
    graph.add_cast(graph.add_node("ArgMax", logits, axis=1, keepdims=0), np.uint8)
    path = (
        cache_directory
        / f"{loaded_model.network}-{zlib.crc32(repr(loaded_model.architecture).encode()):08x}.onnx"
    )
    path.write_bytes(graph.build("labels", np.uint8, size).SerializeToString())
    return path


def build_yolo_network(class_count: int):
    """Return an untrained, fused YOLO26n-sem that gives logits of the image's size."""
    import torch
    from ultralytics.nn.tasks import SemanticSegmentationModel

    network = SemanticSegmentationModel("yolo26n-sem.yaml", nc=class_count, verbose=False)
    for norm in (module for module in network.modules() if hasattr(module, "running_mean")):
        norm.momentum = 1.0  # Without real statistics, activations become denormal.
    network.train()(torch.rand(2, 3, 256, 256))
    network = network.eval().fuse(verbose=False)
    network.model[-1].export = True
    return network


def export_yolo_graph(class_count: int, cache_directory: Path) -> Path:
    """Write YOLO26n-sem with the head of its own ONNX export. Sides must be multiples of 32."""
    path = cache_directory / f"yolo26n-sem-{class_count}.onnx"
    if path.exists():
        return path
    import torch

    network = build_yolo_network(class_count)
    network.model[-1].format = "onnx"
    network.register_forward_pre_hook(lambda _, inputs: inputs[0].permute(0, 3, 1, 2).float() / 255)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (torch.zeros(1, 256, 320, 3, dtype=torch.uint8),),
            path,
            input_names=["image"],
            dynamic_axes={"image": {1: "height", 2: "width"}},
            opset_version=17,
            dynamo=False,
        )
    return path


def _quantize_graph(graph: Path) -> Path:
    """Quantize with NNCF. The result is only timed, so it is calibrated on noise."""
    path = graph.with_suffix(".int8.xml")
    if not path.exists():
        import nncf
        import openvino as ov

        frames = np.random.default_rng(0).integers(0, 256, (2, 1, 256, 320, 3), np.uint8)
        model = ov.Core().read_model(graph)
        model = nncf.quantize(model, nncf.Dataset(list(frames)), subset_size=len(frames))
        ov.save_model(model, path, compress_to_fp16=False)
    return path
