"""The directory that a C export writes, and its example on each CPU."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from programs import needs
from random_models import calibrate_model, make_noise_image, make_random_model

import eadnet
from eadnet.export.c import export_c
from eadnet.media.sample import load_sample
from eadnet.native.system import System

pytestmark = pytest.mark.skipif(System.host() != System("linux", "x86_64"), reason="x86-64 Linux")

ARM_ROOT = "/usr/aarch64-linux-gnu"
SIZE = 64


def measure_agreement(command, tmp_path, size=(161, 117), precision="auto"):
    Image.fromarray(load_sample(size[::-1])).save(tmp_path / "in.ppm")
    subprocess.run([*command, tmp_path / "in.ppm", tmp_path / "out.pgm"], check=True)
    expected = eadnet.load("camvid", SIZE, precision)(tmp_path / "in.ppm").labels
    with Image.open(tmp_path / "out.pgm") as labels:
        return (np.asarray(labels) == expected).mean()


@pytest.mark.parametrize("size", [(161, 117), (1, 1), (64, 64), (30, 900), (700, 3), (5000, 70)])
def test_the_example_gives_predicts_labels(exported, tmp_path, size):
    assert measure_agreement([exported() / "example"], tmp_path, size) == 1


@pytest.mark.parametrize("name", ["camvid", "camvid-paper"])
def test_native_size_is_padded_as_in_python(tmp_path, name):
    assert export_c(name, tmp_path / "library", size="native") == 100


def test_the_example_is_small_and_needs_only_libc(exported):
    assert (exported() / "example").stat().st_size < 3_500_000
    listing = subprocess.check_output(["ldd", exported() / "example"], text=True)
    libraries = {line.split(".so")[0].strip() for line in listing.splitlines() if "=>" in line}
    assert libraries <= {"libc", "libpthread"}


@needs("cc")
def test_the_makefile_builds_it_again(exported, tmp_path):
    directory = shutil.copytree(exported(), tmp_path / "copy")
    subprocess.run(
        ["make", "-C", directory, "clean", "example", "CFLAGS=-Wall -Werror"], check=True
    )
    assert measure_agreement([directory / "example"], tmp_path) == 1


@needs("valgrind")
@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_it_is_clean_under_valgrind(exported, tmp_path, precision):
    valgrind = ["valgrind", "-q", "--error-exitcode=9", "--leak-check=full"]
    command = [*valgrind, exported(None, precision) / "example"]
    assert measure_agreement(command, tmp_path, precision=precision) >= 0.999


@needs("qemu-aarch64")
@pytest.mark.parametrize(
    ("cpu", "precision", "min_agreement"),
    [("cortex-a76", "int8", 1), ("cortex-a53", "int8", 1), ("cortex-a53", "float32", 0.999)],
)
def test_arm_gives_the_hosts_labels(exported, tmp_path, cpu, precision, min_agreement):
    """The Cortex-A76 has dot-product instructions, and the A53 does not."""
    command = [
        "qemu-aarch64",
        "-L",
        ARM_ROOT,
        "-cpu",
        cpu,
        exported("aarch64", precision) / "example",
    ]
    assert measure_agreement(command, tmp_path, precision=precision) >= min_agreement


@needs("qemu-x86_64")
@pytest.mark.parametrize("cpu", ["Haswell", "Opteron_G1"])
def test_older_x86_gives_the_hosts_labels(exported, tmp_path, cpu):
    command = ["qemu-x86_64", "-cpu", cpu, exported(None, "int8") / "example"]
    assert measure_agreement(command, tmp_path, precision="int8") == 1


USER_PROGRAM = r"""
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include "eadnet.h"
enum { W = 45, H = 31, STRIDE = 3 * W + 7 };
static uint8_t rgb[H][W][3], flipped_bgr[H][STRIDE], first[H][W], second[H][W + 5];
int main(void) {
    for (int y = 0; y < H; y++) for (int x = 0; x < W; x++) for (int c = 0; c < 3; c++)
        rgb[y][x][c] = flipped_bgr[H - 1 - y][3 * x + 2 - c] = x * y * (c + 1) + 50 * c;
    eadnet_segmenter *s;
    assert(eadnet_create(&s, -1) == EADNET_BAD_ARGUMENT && eadnet_create(&s, 3) == EADNET_OK);
    assert(!eadnet_segment(s, **rgb, W, H, 3 * W, EADNET_RGB, *first, W));
    assert(!eadnet_segment(s, flipped_bgr[H - 1], W, H, -STRIDE, EADNET_BGR, *second, W + 5));
    for (int y = 0; y < H; y++) assert(!memcmp(first[y], second[y], W) && !second[y][W]);
    assert(eadnet_segment(s, **rgb, W, H, W, EADNET_RGB, *first, W) == EADNET_BAD_ARGUMENT);
    assert(eadnet_segment(s, NULL, W, H, 3 * W, EADNET_RGB, *first, W) == EADNET_BAD_ARGUMENT);
    assert(eadnet_segment(s, **rgb, W, 1 << 30, 3 * W, EADNET_RGB, *first, W) == EADNET_TOO_LARGE);
    eadnet_destroy(s);
    for (int id = 0; id < eadnet_class_count; id++) printf("%s|", eadnet_class_names[id]);
}
"""


@needs("cc")
def test_strides_errors_and_class_names_in_a_users_program(tmp_path):
    names = ('"}; oops', "straße\\", "*/ ??/\n%s", "1")
    model = replace(
        calibrate_model(make_random_model("pyramid", 4), make_noise_image((40, 40))), classes=names
    )
    export_c(model, tmp_path / "c")
    (tmp_path / "c" / "example.c").write_text(USER_PROGRAM)
    subprocess.run(["make", "-B", "-C", tmp_path / "c"], check=True)
    assert subprocess.check_output([tmp_path / "c" / "example"]).decode() == "|".join([*names, ""])


def test_the_example_names_a_bad_file(exported, tmp_path):
    (tmp_path / "cut.ppm").write_bytes(b"P6\n# a comment\n4 4\n255\nabc")
    command = [exported() / "example", tmp_path / "cut.ppm", tmp_path / "out.pgm"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, "cut.ppm" in process.stderr) == (1, True)


def test_a_system_without_the_engine_gets_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr("eadnet.export.c.load_engine_library", lambda: None)
    with pytest.raises(eadnet.EadnetError, match="needs the engine"):
        export_c("camvid", tmp_path / "c", size=SIZE)


def test_a_non_commercial_model_carries_its_notice(exported):
    assert "non-commercial" in (exported() / "NOTICE").read_text()
    assert b"non-commercial" in (exported() / "weights.c").read_bytes()


def test_an_earlier_export_is_not_overwritten(exported):
    with pytest.raises(eadnet.EadnetError, match="already exists"):
        export_c("camvid", exported())
