"""The C API. Every test runs its models on the library of one export."""

import ctypes
import os
import subprocess
from dataclasses import replace
from pathlib import Path
from random import Random

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import needs
from random_models import make_random_model

import eadnet
from eadnet.engine.lowering import lower_model
from eadnet.engine.plan import make_plan
from eadnet.engine.structs import Header
from eadnet.engine.variants import VARIANTS, filter_variants
from eadnet.export import c_model, c_source
from eadnet.inputs import load_sample_for
from eadnet.media.sample import load_sample
from eadnet.model.architecture import IMAGE, ConcatConv, Pointwise
from eadnet.model.bands import Bands
from eadnet.model.file import read_model
from eadnet.model.geometry import TrainingScale
from eadnet.native import toolchain
from eadnet.native.system import System
from eadnet.native.threads import read_cgroup_quotas

pytestmark = pytest.mark.skipif(System.host() != System("linux", "x86_64"), reason="x86-64 Linux")

PROGRAMS_DIRECTORY = Path(__file__).with_name("c_programs")
API = {
    name.removeprefix("EADNET_"): value
    for name, value in Header(c_model.API_DIRECTORY / "eadnet.h").enumerators.items()
}


class Image(ctypes.Structure):
    _fields_ = (
        ("pixels", ctypes.c_void_p),
        ("width", ctypes.c_int),
        ("height", ctypes.c_int),
        ("stride", ctypes.c_ssize_t),
        ("format", ctypes.c_int),
        ("chroma", ctypes.c_void_p),
        ("chroma_stride", ctypes.c_ssize_t),
    )


class Outputs(ctypes.Structure):
    _fields_ = (("pointers_and_strides", ctypes.c_int64 * 6), ("class_index", ctypes.c_int))


class CSegmenter:
    """Calls libeadnet.so."""

    def __init__(self, directory, model_file):
        self.library, self.handle = ctypes.CDLL(directory / "libeadnet.so"), ctypes.c_void_p()
        size = ctypes.c_size_t(len(model_file))
        assert not self.library.eadnet_open_memory(ctypes.byref(self.handle), model_file, size, 2)

    def segment(self, array, pixel_format, size_hw=None, roi=None, class_index=1, **fields):
        """Return the status, and the labels, confidence and probability, whose rows have gaps."""
        height, width = size_hw or array.shape[:2]
        image = Image(
            array.ctypes.data, width, height, array.strides[0], API[pixel_format], **fields
        )
        shape = roi[:1:-1] if roi else (height, width)
        arrays = [np.zeros((shape[0], shape[1] + 3), dtype)[:, :-3] for dtype in "Bff"]
        words = [word for each in arrays for word in (each.ctypes.data, each.strides[0])]
        box = (ctypes.c_int * 4)(*roi) if roi else None
        outputs = Outputs(tuple(words), class_index)
        arguments = self.handle, ctypes.byref(image), box, ctypes.byref(outputs)
        return self.library.eadnet_segment_image(*arguments), arrays


def serialize_model(model, size, precision="float32"):
    variants = filter_variants(VARIANTS, model, precision)
    plans = [make_plan(variant, lower_model(model, variant)) for variant in variants]
    return c_model.serialize_model(model, size, plans)


def make_small_model(bands=Bands()):  # noqa: B008
    first_layer = ConcatConv("down", IMAGE, 16, bands.image_channels)
    return make_random_model((first_layer, Pointwise("classifier", ("down",), 5)), bands=bands)


def assert_equals_result(output, result):
    expected = [result.labels, result.confidence, result.probability(result.classes[1])]
    np.testing.assert_equal(output, (API["OK"], expected))


def encode_frame(rgb, pixel_format):
    """Return a buffer in `pixel_format`, and the RGB image that OpenCV decodes from it."""
    if pixel_format in ("NV12", "YUYV"):
        height, width, _ = rgb.shape
        shape = (height * 3 // 2, width) if pixel_format == "NV12" else (height, width, 2)
        buffer = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        return buffer, cv2.cvtColor(buffer, getattr(cv2, f"COLOR_YUV2RGB_{pixel_format}"))
    if pixel_format == "GRAY":
        return rgb[..., 1].copy(), rgb[..., [1, 1, 1]]
    order = ["RGBA".index(letter) % 3 for letter in pixel_format]
    return np.ascontiguousarray(rgb[..., order]), rgb


@st.composite
def draw_size_and_roi(draw):
    height, width = 2 * draw(st.integers(1, 150)), 2 * draw(st.integers(1, 300))
    x, y = draw(st.integers(0, width - 1)), draw(st.integers(0, height - 1))
    roi = x, y, draw(st.integers(1, width - x)), draw(st.integers(1, height - y))
    return (height, width), draw(st.sampled_from([roi, None]))


@pytest.mark.parametrize("pixel_format", ["RGB", "BGR", "RGBA", "BGRA", "GRAY", "NV12", "YUYV"])
@settings(max_examples=10)
@given(
    size_and_roi=draw_size_and_roi(),
    size=st.sampled_from(["native", 48, 200]),
    scale=st.sampled_from([None, TrainingScale(130, is_tiled=True)]),
)
def test_each_format_and_roi_gives_pythons_outputs(
    exported, pixel_format, size_and_roi, size, scale
):
    size_hw, roi = size_and_roi
    model = replace(make_small_model(), training_scale=scale)
    buffer, rgb = encode_frame(load_sample(size_hw), pixel_format)
    segmenter = CSegmenter(exported(), serialize_model(model, size))
    output = segmenter.segment(buffer, pixel_format, size_hw, roi)
    assert_equals_result(output, eadnet.load(model, size, "float32")(rgb, roi_xywh=roi))


def test_nv12_may_have_a_separate_chroma_plane(exported):
    buffer, _ = encode_frame(load_sample((40, 60)), "NV12")
    chroma = np.pad(buffer[40:], ((0, 0), (0, 4)))
    segmenter = CSegmenter(exported(), serialize_model(make_small_model(), 32))
    fields = {"chroma": chroma.ctypes.data, "chroma_stride": 64}
    actual = segmenter.segment(buffer[:40].copy(), "NV12", **fields)
    np.testing.assert_equal(actual, segmenter.segment(buffer, "NV12", (40, 60)))


@pytest.mark.parametrize(
    ("bands", "pixel_format"),
    [
        (Bands("uint16", ((7000, 9000),)), "BANDS"),
        (Bands("float32", ((0.5, 8),)), "BANDS"),
        (Bands("uint8", ((0, 255),) * 4), "BANDS"),
        (Bands("uint16", ((0, 900), (5, 1000), (0, 4000), (9, 500))), "BANDS"),
        (Bands("uint8", ((0, 100), (50, 200), (30, 255))), "BGR"),
    ],
)
def test_the_models_bands_are_applied(exported, bands, pixel_format):
    model, samples, roi = (
        make_small_model(bands),
        load_sample_for(bands, (90, 300)),
        (201, 3, 50, 7),
    )
    buffer = np.ascontiguousarray(samples[..., ::-1] if pixel_format == "BGR" else samples)
    segmenter = CSegmenter(exported(), serialize_model(model, 64))
    output = segmenter.segment(buffer, pixel_format, roi=roi)
    assert_equals_result(output, eadnet.load(model, 64, "float32")(samples, roi_xywh=roi))
    assert segmenter.segment(buffer, "NV12", (2, 2))[0] == API["WRONG_FORMAT"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"roi": (8, 0, 3, 2)},
        {"roi": (-1, 0, 3, 2)},
        {"roi": (2**31 - 1, 0, 3, 2)},
        {"class_index": 5},
        {"class_index": -1},
        {"pixel_format": "NV12", "size_hw": (3, 4)},
        {"pixel_format": "YUYV", "size_hw": (4, 3)},
        {"pixel_format": "RGBA"},
    ],
)
def test_invalid_arguments_are_refused(exported, arguments):
    segmenter = CSegmenter(exported(), serialize_model(make_small_model(), 16))
    status, _ = segmenter.segment(load_sample((10, 10)), **{"pixel_format": "RGB", **arguments})
    assert status == API["BAD_ARGUMENT"]


@needs("c++")
@needs("pkg-config")
def test_one_cpp_program_opens_two_models(exported, tmp_path):
    second_path, program = tmp_path / "paper.eadnet", tmp_path / "two_models"
    second_path.write_bytes(serialize_model(read_model("camvid-paper"), 96, "int8"))
    environment = os.environ | {"PKG_CONFIG_PATH": exported(), "LD_LIBRARY_PATH": exported()}
    command = ["pkg-config", "--cflags", "--libs", "eadnet"]
    flags = subprocess.check_output(command, env=environment, text=True).split()
    source = PROGRAMS_DIRECTORY / "two_models.cpp"
    subprocess.run(["c++", "-Wall", "-Werror", source, *flags, "-o", program], check=True)

    image = load_sample((120, 200))
    command = [program, "200", "120", exported() / "model.eadnet", second_path]
    output = subprocess.check_output(command, input=image.tobytes(), env=environment)
    segmenters = eadnet.load("camvid", 64), eadnet.load("camvid-paper", 96, "int8")
    assert output == b"".join(segmenter(image).labels.tobytes() for segmenter in segmenters)


def damage_file(data, random, span):
    """Return `data` truncated, extended, or with up to four of its first `span` bytes changed."""
    if random.random() < 0.2:
        return random.choice([data[: random.randrange(len(data))], data + b"\0"])
    damaged = bytearray(data)
    for index in random.sample(range(span), random.randint(1, 4)):
        damaged[index] ^= random.choice([0x80, 0xFF, random.randrange(1, 256)])
    return bytes(damaged)


@needs("valgrind")
@needs("cc")
def test_damaged_models_are_refused_and_valgrind_finds_nothing(exported, tmp_path):
    data, random = serialize_model(make_small_model(), 16), Random(0)
    header_size = ctypes.sizeof(c_model.ModelHeader)
    damaged = [damage_file(data, random, span) for span in [header_size, len(data)] * 100]
    # With a valid checksum, the damage reaches the rest of the reader.
    resealed = [damage_file(data, random, 400).ljust(header_size, b"\0") for _ in range(600)]
    resealed = list(map(c_model.set_size_and_checksum, resealed))
    other_version = bytearray(data)
    c_model.ModelHeader.from_buffer(other_version).abi_checksum += 1
    contents = [c_model.set_size_and_checksum(other_version), b"", *damaged, *resealed]
    paths = [tmp_path / str(index) for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)

    inputs = PROGRAMS_DIRECTORY / "fuzz_model.c", exported() / "libeadnet.a"
    subprocess.run(
        ["cc", f"-I{exported()}", *inputs, "-pthread", "-o", tmp_path / "fuzz"], check=True
    )
    valgrind = ["valgrind", "-q", "--error-exitcode=9", "--leak-check=full", tmp_path / "fuzz"]
    command = [*valgrind, exported() / "model.eadnet", tmp_path / "missing", tmp_path, *paths]
    statuses = list(map(int, subprocess.check_output(command).split()[::2]))
    expected = ["OK", "CANNOT_READ", "CANNOT_READ", "INCOMPATIBLE_MODEL", *["BAD_MODEL"] * 201]
    assert statuses[: len(expected)] == [API[name] for name in expected]
    assert set(statuses[len(expected) :]) == {
        API["OK"],
        API["BAD_MODEL"],
        API["INCOMPATIBLE_MODEL"],
    }


def test_the_default_thread_count_follows_cpu_quotas_as_in_python(tmp_path):
    (tmp_path / "settings.h").write_text(c_source.format_settings())
    (tmp_path / "main.c").write_text(
        '#include "cpu_count.c"\nint main(void) { return eadnet_get_cpu_count(); }'
    )
    flags = '-DROOT_DIRECTORY="."', f"-I{tmp_path}", f"-I{c_model.API_DIRECTORY}"
    toolchain.compile_c(System.host(), *flags, tmp_path / "main.c", "-o", tmp_path / "main")
    cases = [
        {"a/b/cpu.max": "max 100000", "cpu/cpu.cfs_quota_us": "-1\n"},
        {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"},
        {"a/b/cpu.max": "150000 100000"},
        {"cpu.max": "100000 100000"},
        {"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"},
    ]
    for index, limits in enumerate(cases):
        root = tmp_path / str(index)
        files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
        for name, text in (files | {"proc/self/cgroup": "1:cpu:/c\n0::/a/b\n"}).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        expected = min([len(os.sched_getaffinity(0)), *read_cgroup_quotas(root)])
        assert subprocess.run([tmp_path / "main"], cwd=root).returncode == expected, limits
