"""The commands that work on a model: info, bench, quantize and export."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from random_models import make_noise_image, make_random_model

import eadnet
from eadnet import errors, quantization
from eadnet.cli import COMMANDS
from eadnet.cli.machine import describe_machine
from eadnet.datasets import open_dataset
from eadnet.model.file import Provenance, locate_model, read_model, write_model
from eadnet.model.geometry import TrainingScale

needs_onnx_runtime = pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs ONNX Runtime")


def run_cli(*arguments, status=0):
    command = [sys.executable, "-m", "eadnet", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == status, process.stderr
    return process


@pytest.fixture
def directory(tmp_path):
    """An uncalibrated model, and a data set that it has labelled itself."""
    model = replace(make_random_model("pyramid", 3), classes=("a", "[red]b", "c"))
    write_model(model, tmp_path / "model.safetensors")
    for index, split in enumerate(["train"] * 4 + ["val"] * 2):
        image = make_noise_image((48, 64), index)
        for kind, pixels in ("images", image), ("masks", eadnet.load(model)(image).labels):
            (tmp_path / "data" / split / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "data" / split / kind / f"{index}.png")
    (tmp_path / "data" / "classes.txt").write_text("\n".join(model.classes))
    return tmp_path


def test_help_lists_every_command():
    assert all(command in run_cli("--help").stdout for command in COMMANDS)
    assert run_cli("--version").stdout.strip() == eadnet.__version__


@pytest.mark.parametrize("arguments", [(), ("train",)])
def test_help_shows_no_value_for_a_flag(arguments):
    text = run_cli(*arguments, "--help").stdout
    assert "--help" in text
    assert "bool" not in text


def test_model_of_the_c_library_gets_its_own_error(tmp_path):
    (path := tmp_path / "model.eadnet").write_bytes(b"EADN")
    with pytest.raises(eadnet.ModelError, match="only the C library reads"):
        eadnet.load(path)


def test_info_shows_cost_classes_and_provenance():
    summary = json.loads(run_cli("info", "--model", "camvid-paper", "--json").stdout)
    assert (summary["parameters"], summary["gmac_native"]) == (345_735, 15.84)
    assert summary["classes"][3] == "road"
    text = run_cli("info").stdout
    assert all(part in text for part in ("CC BY-NC 4.0", "on 233 images", "on train and val"))


def test_bench_reports_sizes_and_latency():
    result = json.loads(
        run_cli("bench", "--frame=64x48", "--size=32", "--seconds=0", "--json").stdout
    )
    (frame,) = result["frames"]
    assert (frame["image_hw"], frame["working_hw"]) == ([48, 64], [32, 48])
    assert frame["fps"] == pytest.approx(1000 / frame["median_ms"])


def test_bench_report_is_markdown_without_the_models_directory(tmp_path):
    path = tmp_path / "a[b].safetensors"
    path.write_bytes(locate_model("camvid").read_bytes())
    options = "--frame=64x48", "--size=32", "--seconds=0", "--threads=1", "--report"
    setup, latencies = run_cli("bench", "--model", path, *options).stdout.split("\n\n")
    rows = dict(line[2:-2].split(" | ") for line in setup.splitlines())
    assert (rows["model"], rows["threads"]) == (r"a\[b\].safetensors", "1")
    assert rows["backend"] == eadnet.load(path).backend
    assert f"eadnet {eadnet.__version__}" in rows["versions"]
    assert latencies.splitlines()[2].startswith("| 64x48 | 48x32 | ")


def test_machine_description_names_an_arm_board_and_its_cores(tmp_path):
    (tmp_path / "proc/device-tree").mkdir(parents=True)
    (tmp_path / "proc/device-tree/model").write_text("Some Board Rev 1.0\0")
    cores = [("0x41", "0xd05")] * 2 + [("0x41", "0xd0b"), ("0x51", "0x801")]
    entry = "CPU implementer\t: {}\nCPU variant\t: 0x4\nCPU part\t: {}\n\n"
    (tmp_path / "proc/cpuinfo").write_text("".join(entry.format(*core) for core in cores))
    rows = describe_machine(tmp_path)
    assert rows["board"] == "Some Board Rev 1.0"
    assert rows["CPU"] == "Cortex-A55, Cortex-A76, implementer 0x51 part 0x801"


def test_quantize_reports_and_stores_the_change(directory):
    command = ["quantize", directory / "data", "--model", directory, "--out"]
    report = json.loads(run_cli(*command, directory / "int8.safetensors", "--json").stdout)
    change = report["int8"]["miou"] - report["float32"]["miou"]
    assert report["float32"]["miou"] > 99
    assert report["miou_change"] == pytest.approx(change, abs=1e-3)
    assert report["auto"] == (eadnet.load(directory / "int8.safetensors").precision == "int8")
    np.testing.assert_equal(
        *(read_model(p).weights for p in (directory, directory / "int8.safetensors"))
    )

    assert "already exists" in run_cli(*command, directory / "int8.safetensors", status=1).stderr
    assert "[red]b" in run_cli("info", directory).stdout
    assert "mIoU" in run_cli(*command, directory / "model.safetensors").stdout
    assert read_model(directory).calibration


def test_quantize_at_another_size_drops_the_old_scores(directory):
    model = replace(read_model(directory), provenance=Provenance(scores={"val": {"miou": 1}}))
    write_model(model, directory / "model.safetensors")
    run_cli("quantize", directory / "data", "--model", directory, "--out", directory, "--size", 24)
    assert (read_model(directory).size, read_model(directory).provenance.scores) == (24, {})


def test_closed_pipe_prints_no_traceback_and_loses_no_file(directory):
    reader, writer = os.pipe()
    os.close(reader)
    for name, buffering in ("a.csv", ""), ("b.csv", "1"):
        arguments = ["eval", directory / "data", "--model", directory, "--csv", directory / name]
        process = subprocess.run(
            [sys.executable, "-m", "eadnet", *arguments],
            stdout=writer,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": buffering},
        )
        assert (b"BrokenPipe" in process.stderr, (directory / name).exists()) == (False, True)


@pytest.mark.skipif(sys.platform != "linux", reason="uses a shell and /dev/full")
@pytest.mark.parametrize(("redirection", "status"), [(">&-", 0), (">/dev/full", 1)])
def test_unusable_stdout_prints_no_traceback(redirection, status):
    command = ["sh", "-c", f'"$0" -m eadnet info {redirection}', sys.executable]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (status, status)


def test_predictions_and_runs_inside_a_dataset_are_not_labels(directory):
    def read_report():
        # "directories" also lists each directory that was skipped.
        return json.loads(run_cli("data", data, "--json").stdout) | {"directories": None}

    data = directory / "data"
    before = read_report()
    run_cli(
        "predict", data / "val/images", "--model", directory, "--out", data / "val", "--confidence"
    )
    run_cli(
        "predict", data / "val/images", "--model", directory, "--out", data / "new", "--no-overlays"
    )
    (data / "run/tensorboard").mkdir(parents=True)
    for name in ("request.json", "recipe.json", "curves.png"):
        (data / "run" / name).touch()
    assert read_report() == before
    assert "--resume" in run_cli("info", data / "run", status=1).stderr


def test_a_run_is_not_a_source_of_images(directory):
    run, out = directory / "data/val/images/run", directory / "out"
    run.mkdir()
    for name in ("request.json", "recipe.json", "curves.png"):
        (run / name).touch()
    assert "--model" in run_cli("predict", run, run.parent, "--out", out, status=1).stderr
    assert not out.exists()
    run_cli("predict", run.parent, "--out", out, "--model", directory)
    assert sorted(path.name for path in (out / "labels").iterdir()) == ["4.png", "5.png"]


def test_quantize_refuses_other_classes_before_it_calibrates(directory, monkeypatch):
    monkeypatch.delattr(quantization, "find_ranges")
    with pytest.raises(errors.DataError, match="classes that the model lacks"):
        quantization.quantize("camvid", open_dataset(directory / "data"))


def test_bench_does_not_warn_about_the_scale_of_its_own_frame(directory):
    model = replace(read_model(directory), size=32, training_scale=TrainingScale(32, False))
    write_model(model, directory / "model.safetensors")
    assert not run_cli("bench", "--model", directory, "--seconds", 0).stderr


def test_symlink_loop_does_not_stop_a_directory(directory):
    (directory / "data/val/images/loop.png").symlink_to("loop.png")
    process = run_cli(
        "predict", directory / "data/val/images", "--out", directory / "out", status=1
    )
    assert ("loop.png" in process.stderr, len(list((directory / "out/labels").iterdir()))) == (
        True,
        2,
    )


@needs_onnx_runtime
@pytest.mark.parametrize(
    ("size", "frame", "advised_frame"),
    [
        (640, "1920x1080", "1136x640"),
        (640, "848x480", None),
        (720, "1920x1080", "1280x720"),
        (720, "2560x1440", "1280x720"),
        (720, "1136x640", None),
    ],
)
def test_onnx_frame_far_from_the_working_size_gets_a_warning(tmp_path, size, frame, advised_frame):
    model, out = tmp_path / "model.safetensors", tmp_path / "a.onnx"
    write_model(replace(read_model("camvid"), size=size), model)
    result = run_cli("export", "--format=onnx", "--model", model, "--out", out, "--frame", frame)
    assert f"resize frames to {frame}" in result.stdout
    assert (
        f"works at {advised_frame}" in result.stderr
        if advised_frame
        else "works at" not in result.stderr
    )


@needs_onnx_runtime
def test_onnx_export_is_checked_and_never_overwritten(tmp_path):
    result = run_cli(
        "export", "--format", "onnx", "--out", tmp_path / "a.onnx", "--frame=96x64", "--json"
    )
    assert json.loads(result.stdout)["agreement"] >= 99.9
    assert [path.name for path in tmp_path.iterdir()] == ["a.onnx"]
    assert "non-commercial" in result.stderr
    assert (
        "exists"
        in run_cli("export", "--format=onnx", "--out", tmp_path / "a.onnx", status=1).stderr
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["info", "--model", "{}/truncated"], "damaged"),
        (["predict", "--model", "{}/none", "--out", "{}"], "no such model"),
        (["bench", "--size", "huge"], "size must be"),
        (["bench", "--frame", "640"], "WIDTHxHEIGHT"),
        (["bench", "--frame", "900000x900000"], "limit"),
        (["export", "--format", "onnx", "--out", "{}/truncated"], ".onnx"),
        (["export", "--format", "onnx", "--out", "{}/a.onnx", "--precision", "bfloat16"], "int8"),
        (["predict", "--model", "base", "--out", "{}"], "no classes"),
        (["predict", "{}/model.safetensors", "--out", "{}"], "Did you mean --model"),
        (["train", "{}", "--out", "{}/run", "--model", "camvid"], "--init"),
        (["info", "--model", "camvid", "--model=camvid-paper"], "one --model"),
        (["export", "--format", "onnx", "--out", "{}/truncated/a.onnx"], "written to"),
        (["export", "--format", "c", "--out", "{}/c", "--target", "riscv"], "aarch64"),
    ],
)
def test_invalid_arguments_print_one_line(tmp_path, arguments, cause):
    (tmp_path / "truncated").write_bytes(locate_model("camvid").read_bytes()[:50_000])
    process = run_cli(*(argument.format(tmp_path) for argument in arguments), status=1)
    assert (process.stdout, process.stderr.count("\n"), cause in process.stderr) == ("", 1, True)


def test_a_photo_of_90_megapixels_gets_no_warning_from_pillow(tmp_path):
    Image.new("L", (9500, 9500)).save(path := tmp_path / "photo.jpg")
    options = "--roi", "0,0,64,64", "--no-overlays", "--out", tmp_path / "out"
    assert not run_cli("predict", path, *options).stderr


def test_predict_refuses_an_image_name_as_its_output_directory(tmp_path):
    run = run_cli("predict", "--out", tmp_path / "result.png", status=1)
    assert "is a directory" in run.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("minor", "advice"), [(14, "pip install"), (15, "only on Python 3.14")])
def test_missing_onnx_runtime_names_the_cause(minor, advice, monkeypatch):
    monkeypatch.setattr(errors, "sys", SimpleNamespace(version_info=(3, minor)))
    with pytest.raises(errors.MissingExtraError, match=advice), errors.require_extra("onnx"):
        raise ModuleNotFoundError(name="onnxruntime")
