import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from random_models import calibrate_model, make_noise_image, make_random_model

import eadnet
from eadnet.backends.pytorch import PyTorchBackend
from eadnet.media.sample import load_sample
from eadnet.native.threads import read_cgroup_quotas

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(scope="module")
def segmenter():
    return eadnet.load(size=96, threads=2)


@pytest.fixture(scope="module")
def image():
    return load_sample((151, 203))


@pytest.fixture(params=["engine", "onnxruntime"])
def any_segmenter(request, monkeypatch):
    if request.param == "engine":
        return eadnet.load(size=96, precision="float32", threads=2)
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr("eadnet.segmenter.load_engine_library", lambda: None)
    with pytest.warns(UserWarning, match="runs in ONNX Runtime"):
        return eadnet.load(size=96, threads=2)


def test_result_has_labels_masks_confidence_and_overlay(any_segmenter, image):
    result = any_segmenter(image)
    assert (result.labels.shape, result.labels.dtype) == (image.shape[:2], np.uint8)
    road = any_segmenter.classes.index("road")
    np.testing.assert_array_equal(result.mask("road"), result.labels == road)
    assert result.mask("road").any()
    assert (result.confidence.shape, result.confidence.dtype) == (image.shape[:2], np.float32)
    assert 1 / 11 <= result.confidence.min() < result.confidence.max() <= 1
    blended = (image.astype(int) + np.array(result.colours)[result.labels]) / 2
    assert abs(result.overlay() - blended).max() <= 0.5


def test_backends_agree_with_pytorch(any_segmenter, image):
    expected = PyTorchBackend(any_segmenter.model, "float32", "cpu").run(
        image, (96, 128), image.shape[:2], bgr=False
    )
    result = any_segmenter(image)
    assert (result.labels == expected.labels).mean() > 0.98
    assert abs(result.confidence - expected.confidence()).mean() < 0.01


@pytest.mark.parametrize("output_hw", [None, (75, 101)])
def test_backends_pad_equally_at_native_size(any_segmenter, image, output_hw):
    any_segmenter.size = "native"
    result = any_segmenter(image, output_hw=output_hw)
    expected = eadnet.load(size="native", device="cpu:0")(image, output_hw=output_hw)
    assert (result.labels == expected.labels).mean() > (0.98 if output_hw else 0.9999)
    assert abs(result.confidence - expected.confidence).mean() < (0.01 if output_hw else 1e-5)


@pytest.mark.parametrize("network", ["paper", "pyramid"])
@pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda", marks=needs_cuda)])
def test_pytorch_devices_agree_with_the_engine(network, device):
    model, image = make_random_model(network), make_noise_image((75, 90))
    result, expected = (
        eadnet.load(model, device=device)(image),
        eadnet.load(model, precision="float32")(image),
    )
    assert (result.labels == expected.labels).mean() > 0.99
    assert abs(result.confidence - expected.confidence).max() < (1e-4 if device != "cuda" else 0.02)


def test_result_stays_valid_after_later_calls(segmenter, image):
    first = segmenter(image)
    segmenter(make_noise_image((300, 200)))
    np.testing.assert_array_equal(first.confidence, segmenter(image).confidence)


def test_paths_bytes_and_pil_images_give_the_labels_of_the_array(segmenter, image, tmp_path):
    Image.fromarray(image).save(tmp_path / "a.png")
    path = tmp_path / "a.png"
    for source in (Image.fromarray(image), path, str(path), path.read_bytes()):
        np.testing.assert_array_equal(segmenter(source).labels, segmenter(image).labels)


VIEWS = {
    "crop": lambda a: a[7:-3, 5:-9],
    "every other": lambda a: a[::2, ::2],
    "upside down": lambda a: a[::-1],
    "mirrored": lambda a: a[:, ::-1],
    "swapped": lambda a: a[..., ::-1],
    "transposed": lambda a: a.transpose(1, 0, 2),
    "fortran": np.asfortranarray,
    "of rgba": lambda a: np.dstack([a, a[..., :1]])[..., :3],
    "one row repeated": lambda a: np.broadcast_to(a[100], a.shape),
    "gray": lambda a: np.broadcast_to(a[..., :1], a.shape),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("size", [96, "native"])
def test_strided_arrays_give_the_results_of_contiguous_ones(image, view, size):
    segmenter, strided = eadnet.load(size=size), view(image)
    result, expected = segmenter(strided), segmenter(strided.copy())
    np.testing.assert_array_equal(result.labels, expected.labels)
    np.testing.assert_array_equal(result.overlay(), expected.overlay())


def test_bgr_arrays_give_the_same_labels_and_a_bgr_overlay(any_segmenter, image):
    result, expected = any_segmenter(image[..., ::-1].copy(), bgr=True), any_segmenter(image)
    np.testing.assert_array_equal(result.labels, expected.labels)
    np.testing.assert_array_equal(result.overlay()[..., ::-1], expected.overlay())


@pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect")
@pytest.mark.parametrize("size", ["20", "'native'"])
def test_nothing_is_read_beyond_the_callers_array(size):
    program = f"""
import ctypes, mmap, numpy as np, eadnet
page, segmenter = mmap.PAGESIZE, eadnet.load(size={size})
memory = np.frombuffer(mmap.mmap(-1, 4 * page), np.uint8)
memory.flags.writeable = False  # A writable array would be copied.
for guard in (0, 3 * page):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), page, 0) == 0
for width in range(1, 70):
    for start in (page, 3 * page - 9 * width):
        segmenter(memory[start : start + 9 * width].reshape(3, width, 3), bgr=width % 2).overlay()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_several_threads_share_one_segmenter(any_segmenter):
    images = [make_noise_image((40 + 9 * index, 90), index) for index in range(12)]
    expected = [any_segmenter(image).confidence for image in images]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda image: any_segmenter(image).confidence, images * 2)
    np.testing.assert_equal(list(results), expected * 2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_segmenter_works_in_a_child_forked_during_a_call(any_segmenter, image):
    expected, stop = any_segmenter(image).labels, threading.Event()

    def segment_until_stopped():
        while not stop.is_set():
            any_segmenter(image)

    def check_labels():
        np.testing.assert_array_equal(any_segmenter(image).labels, expected)

    busy_thread = threading.Thread(target=segment_until_stopped)
    if any_segmenter.backend != "onnxruntime":  # A fork can copy its internal locks while held.
        busy_thread.start()
    children = [
        multiprocessing.get_context("fork").Process(target=check_labels, daemon=True) for _ in "abc"
    ]
    for process in children:
        process.start()
        process.join(120)
    stop.set()
    assert [process.exitcode for process in children] == [0, 0, 0]


@pytest.mark.parametrize(
    "invalid",
    [
        np.zeros(16, np.uint8),
        np.zeros((3, 8, 8), np.uint8),
        np.zeros((4, 4, 3), np.complex64),
        np.zeros((0, 4, 3), np.uint8),
        np.broadcast_to(np.uint8(0), (1, 2**21, 3)),
        None,
        "no such file.png",
    ],
    ids=lambda invalid: str(getattr(invalid, "shape", invalid)),
)
def test_invalid_images_raise_a_one_line_error(segmenter, invalid):
    with pytest.raises(eadnet.ImageError) as error:
        segmenter(invalid)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "option",
    [
        {"size": 0},
        {"size": "big"},
        {"precision": "half"},
        {"precision": "float16"},
        {"threads": 0},
        {"device": "cuda:99"},
        {"device": "gpu"},
    ],
    ids=str,
)
def test_invalid_options_are_named_in_the_error(option):
    with pytest.raises(eadnet.EadnetError, match=next(iter(option))):
        eadnet.load(**option)


def test_output_hw_sets_the_size_of_the_labels(segmenter, image):
    for size_hw in ((50, 60), [50, 60], np.array([50, 60])):
        assert segmenter(image, output_hw=size_hw).labels.shape == (50, 60)
    for invalid in (50, image.shape, (50.0, 60.0), (0, 5), (-4, -4)):
        with pytest.raises(eadnet.EadnetError):
            segmenter(image, output_hw=invalid)


def test_unknown_class_error_lists_the_classes(segmenter, image):
    with pytest.raises(eadnet.EadnetError, match="sidewalk"):
        segmenter(image).mask("pavement")


def test_auto_selects_int8_only_if_the_measured_loss_is_small():
    model = calibrate_model(make_random_model(), make_noise_image((16, 16)))

    def select_precision(change, precision="auto"):
        calibration = replace(model.calibration, miou_change=change)
        return eadnet.load(replace(model, calibration=calibration), precision=precision).precision

    assert [select_precision(change) == "int8" for change in (0.1, -0.5, -0.51, None)] == [
        1,
        1,
        0,
        0,
    ]
    assert select_precision(-3, "int8") == "int8"
    with pytest.raises(eadnet.EadnetError, match="eadnet quantize"):
        eadnet.load(make_random_model(), precision="int8")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000\n"}, []),
        ({"cpu.max": "150000 100000\n"}, [2]),
        ({"a/cpu.max": "400000 100000\n", "a/b/cpu.max": "50000 100000\n"}, [1, 4]),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, [3]),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_container_quotas_limit_the_threads(tmp_path, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": "0::/a/b\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_cgroup_quotas(tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="sets a thread's CPUs")
@pytest.mark.parametrize("cpu_count", [1, 2])
def test_threads_run_under_any_affinity_and_preserve_the_callers(cpu_count):
    def segment():
        os.sched_setaffinity(0, allowed)
        return eadnet.load(size=8, threads=4)(image).labels, os.sched_getaffinity(0)

    image, allowed = make_noise_image((30, 40)), set(sorted(os.sched_getaffinity(0))[:cpu_count])
    with ThreadPoolExecutor(1) as pool:
        labels, after = pool.submit(segment).result()
    assert after == allowed
    np.testing.assert_equal(labels, eadnet.load(size=8, threads=1)(image).labels)


@pytest.mark.parametrize("network", ["paper", "pyramid"])
@pytest.mark.parametrize("scale", [0.02, -0.02])
def test_bfloat16_preserves_a_small_signal_on_a_large_offset(network, scale):
    model, image = make_random_model(network), make_noise_image((37, 50)).repeat(4, 0).repeat(4, 1)
    weights = {name: array.copy() for name, array in model.weights.items()}
    weights["down2.norm.weight"][-3:], weights["down2.norm.bias"][-3:] = scale, 6.7
    weights["down4.norm.running_mean"][-3:], weights["down4.norm.running_var"][-3:] = 6.7, 1e-4
    model = replace(model, weights=weights)
    exact, rounded = (eadnet.load(model, precision=p)(image) for p in ("float32", "bfloat16"))
    assert abs(rounded.confidence - exact.confidence).mean() < 0.002
