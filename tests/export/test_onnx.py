import json
from dataclasses import replace

import numpy as np
import pytest
from random_models import (
    calibrate_model,
    compute_reference_logits,
    make_noise_image,
    make_random_model,
)

pytest.importorskip("onnxruntime")

import cv2
import onnx

import eadnet
from eadnet.backends.onnx_runtime import OnnxSession, make_batch
from eadnet.export.onnx import Interface, export_onnx, serialize_onnx
from eadnet.inputs import load_sample_for, resize_pixels
from eadnet.media.sample import load_sample
from eadnet.model.architecture import NETWORKS
from eadnet.model.bands import Bands, scale_to_pixels
from eadnet.model.exported import get_license_notice
from eadnet.model.file import BUNDLED, Provenance, read_model
from eadnet.model.geometry import TrainingScale

SENSOR_BANDS = {
    "thermal": Bands("uint16", ((7000, 9000),)),
    "depth": Bands("float32", ((0.5, 6),)),
    "near infrared": Bands("uint8", ((0, 255),) * 4),
    "12-bit RGB": Bands("uint16", ((0, 4095), (100, 3000), (0, 2000))),
}


def open_in_openvino(path):
    openvino = pytest.importorskip("openvino")
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda image: model(image)[0]


def open_in_onnx_runtime(path):
    return OnnxSession(path.read_bytes(), threads=1)


each_runtime = pytest.mark.parametrize("open_runtime", [open_in_onnx_runtime, open_in_openvino])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("name", BUNDLED)
@each_runtime
def test_runtimes_agree_with_the_engine(path, name, open_runtime):
    export_onnx(name, path)
    run, engine = open_runtime(path), eadnet.load(name, "native", "float32")
    for size_hw in [(320, 240), (333, 197), (1, 1), (17, 2)]:
        image = load_sample(size_hw)
        batch = np.stack([image, image[:, ::-1]])
        labels = run(image=batch)
        assert labels.dtype == np.uint8
        assert (labels == [engine(frame).labels for frame in batch]).mean() >= 0.999


@pytest.mark.parametrize("name", BUNDLED)
@each_runtime
def test_int8_graph_agrees_with_the_float32_engine(path, name, open_runtime):
    export_onnx(name, path, precision="int8")
    image = load_sample((240, 320))
    expected = eadnet.load(name, "native", "float32")(image).labels
    assert (open_runtime(path)(image=image[None])[0] == expected).mean() > 0.95


def test_int8_needs_calibration(path):
    with pytest.raises(eadnet.ModelError, match="eadnet quantize"):
        export_onnx(make_random_model(), path, precision="int8")


def test_file_has_valid_nodes_and_metadata(path):
    model = make_random_model(size=200)
    export_onnx(model, path)
    proto = onnx.load(path)
    onnx.checker.check_model(proto, full_check=True)
    assert [proto.graph.input[0].name, proto.graph.output[0].name] == ["image", "labels"]
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert (metadata["classes"], metadata["size"]) == (list(model.classes), 200)
    assert metadata["colours"] == [list(color) for color in model.colours]
    assert (metadata["notice"], proto.doc_string) == (None, "")


@pytest.mark.parametrize("network", NETWORKS)
def test_static_float_graph_gives_the_pytorch_logits(path, network):
    model, image = make_random_model(network), make_noise_image((37, 50))
    export_onnx(model, path, Interface((37, 50), float_input=True, logits=True))
    logits = open_in_onnx_runtime(path)(image=image.transpose(2, 0, 1)[None] / np.float32(255))
    np.testing.assert_allclose(
        logits[0].transpose(1, 2, 0), compute_reference_logits(model, image), atol=1e-4
    )
    assert "Shape" not in {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_static_graph_follows_the_documented_rules_of_tensorrt(precision):
    proto = onnx.load_from_string(
        serialize_onnx(read_model("camvid"), Interface((64, 96)), precision)
    )
    onnx.checker.check_model(proto, full_check=True)
    graph = onnx.shape_inference.infer_shapes(proto, strict_mode=True).graph
    types = {value.name: value.type.tensor_type for value in graph.value_info}
    assert all(dim.dim_value for value in types.values() for dim in value.shape.dim)
    assert all(value.elem_type != onnx.TensorProto.UINT8 for value in types.values())
    assert graph.node[0].op_type == graph.node[-1].op_type == "Cast"
    assert types[graph.node[-1].input[0]].elem_type == onnx.TensorProto.FLOAT
    assert not {"Shape", "Pad", "Slice", "Identity"} & {node.op_type for node in graph.node}

    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [
        constants[node.input[2]] for node in graph.node if node.op_type.endswith("Linear")
    ]
    assert bool(zero_points) == (precision == "int8")
    assert all(values.dtype == np.int8 and not values.any() for values in zero_points)


def test_static_graph_runs_in_opencv(path):
    export_onnx("camvid", path, Interface((64, 96), float_input=True, logits=True))
    image, network = load_sample((64, 96)), cv2.dnn.readNetFromONNX(str(path))
    network.setInput(cv2.dnn.blobFromImage(image, 1 / 255))
    expected = eadnet.load("camvid", "native", "float32")(image).labels
    assert (network.forward()[0].argmax(axis=0) == expected).mean() >= 0.999
    for node in onnx.load(path).graph.node:
        if node.op_type == "Resize":  # OpenCV 4 needs the default to be stated.
            assert b"half_pixel" in [attribute.s for attribute in node.attribute]


@pytest.mark.parametrize("bands", SENSOR_BANDS.values(), ids=SENSOR_BANDS)
@pytest.mark.parametrize("float_input", [False, True])
def test_graph_applies_the_band_ranges(bands, float_input):
    model = make_random_model("pyramid", bands=bands)
    high = 1.1 * max(high for _, high in bands.ranges) if bands.dtype != "uint8" else 255
    samples = np.random.default_rng(0).uniform(0, high, (21, 30, bands.count)).astype(bands.dtype)
    if bands.dtype == "float32":
        samples[0, :3, 0] = np.nan, np.inf, -np.inf
    session = OnnxSession(serialize_onnx(model, Interface(None, float_input, logits=True)), 1)
    logits = session(image=make_batch(samples, bands, float_input))[0].transpose(1, 2, 0)
    expected = compute_reference_logits(model, scale_to_pixels(samples, bands))
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_incorrect_export_is_not_written(tmp_path, path, monkeypatch, precision):
    target = "eadnet.backends.onnx_network.NetworkWriter.add_prelu"
    monkeypatch.setattr(target, lambda _, source, slopes: source)
    with pytest.raises(eadnet.EadnetError, match="was not written"):
        export_onnx("camvid", path, precision=precision)
    assert not list(tmp_path.iterdir())


def test_concurrent_export_to_the_same_name_is_refused(path, monkeypatch):
    monkeypatch.setattr("eadnet.export.onnx._check_graph", lambda *_: path.write_bytes(b"first"))
    with pytest.raises(eadnet.OptionError, match="already exists"):
        export_onnx(make_random_model(), path)
    assert path.read_bytes() == b"first"


def test_non_commercial_model_carries_its_notice():
    proto = onnx.load_from_string(serialize_onnx(read_model("camvid"), Interface()))
    assert all(part in proto.doc_string for part in ("non-commercial", "CC BY-NC 4.0", "CamVid"))


@pytest.mark.parametrize(
    ("terms", "is_non_commercial"),
    [
        ("Cityscapes terms: non-commercial use", True),
        ("not stated; of the starting model: CC BY-NC 4.0", True),
        (
            "not stated; of the starting model: Apache-2.0; no source has non-commercial terms",
            False,
        ),
        (read_model("base").provenance.license, False),
        ("Licence of Acme Inc", False),
    ],
)
def test_notice_depends_on_the_license(terms, is_non_commercial):
    assert bool(get_license_notice(Provenance(license=terms))) == is_non_commercial


@pytest.mark.parametrize(
    "interface",
    [Interface(), Interface((96, 128), float_input=True), Interface((100, 133), logits=True)],
    ids=["dynamic", "static", "padded"],
)
def test_exported_file_loads_as_a_segmenter(path, interface):
    provenance = Provenance("own", "MIT", trained_digests=frozenset({3, 2**63}))
    model = replace(read_model("camvid"), size=96, provenance=provenance)
    export_onnx(model, path, interface)
    segmenter, image = eadnet.load(path), load_sample((150, 200))
    actual, expected = segmenter(image), eadnet.load(model, precision="float32")(image)
    assert (segmenter.backend, segmenter.classes) == ("onnxruntime", model.classes)
    assert segmenter.model.provenance.trained_digests == provenance.trained_digests
    is_same_size = interface.fixed_hw != (100, 133)
    assert (actual.labels == expected.labels).mean() > (0.99 if is_same_size else 0.8)
    assert abs(actual.confidence - expected.confidence).mean() < (0.01 if is_same_size else 0.15)
    assert segmenter(image, roi_xywh=(5, 70, 60, 40)).labels.shape == (40, 60)


def test_exported_file_keeps_bands_tiles_and_precision(path):
    bands = SENSOR_BANDS["thermal"]
    samples = load_sample_for(bands, (96, 128))
    model = make_random_model("pyramid", size=16, bands=bands)
    model = replace(model, training_scale=TrainingScale(32, is_tiled=True))
    model = calibrate_model(model, resize_pixels(scale_to_pixels(samples, bands), (48, 64)))
    export_onnx(model, path, precision="int8")
    segmenter = eadnet.load(path)
    assert (segmenter.precision, segmenter.get_working_size((96, 128))) == ("int8", (48, 64))
    expected = eadnet.load(model, precision="float32")(samples)
    assert abs(segmenter(samples).confidence - expected.confidence).mean() < 0.02


def test_options_that_an_exported_file_cannot_follow_are_rejected(path):
    export_onnx(make_random_model(), path, Interface((32, 48)))
    for option in ({"size": 64}, {"precision": "int8"}, {"device": "cuda"}):
        with pytest.raises(eadnet.OptionError, match=next(iter(option))):
            eadnet.load(path, **option)
    with pytest.raises(eadnet.ModelError, match="exported from"):
        read_model(path)


def test_damaged_and_foreign_onnx_files_are_model_errors(path):
    content = serialize_onnx(make_random_model(), Interface())
    without_metadata, without_node = onnx.load_from_string(content), onnx.load_from_string(content)
    del without_metadata.metadata_props[:], without_node.graph.node[20]
    protos = without_metadata, without_node
    for damaged in (b"", content[:5000], *(proto.SerializeToString() for proto in protos)):
        path.write_bytes(damaged)
        with pytest.raises(eadnet.ModelError, match="damaged"):
            eadnet.load(path)
