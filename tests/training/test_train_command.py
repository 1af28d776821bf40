"""`eadnet train` in subprocesses."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import typer.testing

import eadnet
from eadnet.cli import make_app
from eadnet.datasets import open_dataset
from eadnet.evaluation import evaluate
from eadnet.model.file import read_model
from eadnet.training.trainer import Budget, Request, resume, train

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
EPOCHS = 15
ARGUMENTS = ("--epochs", str(EPOCHS), "--threads", "1", "--init", "none")


@pytest.fixture(scope="module")
def single_process_run(boxes, tmp_path_factory):
    return train(
        Request(boxes, Budget(epochs=EPOCHS), init="none", threads=1),
        tmp_path_factory.mktemp("single_process_run"),
    )


def run_until_signal(signal_number, *arguments):
    """Run the command, send the signal after three progress lines, and return (stderr, status)."""
    command = [sys.executable, "-m", "eadnet", "train", *map(str, arguments)]
    restore_sigint = partial(
        signal.signal, signal.SIGINT, signal.SIG_DFL
    )  # Background jobs ignore it.
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
    ) as process:
        lines = (line for line in process.stderr if " left" in line)
        for _ in range(3):
            next(lines)
        process.send_signal(signal_number)
        return process.stderr.read(), process.wait()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_killed_then_interrupted_then_resumed(single_process_run, boxes, tmp_path):
    assert (
        run_until_signal(signal.SIGKILL, boxes, "--out", tmp_path, *ARGUMENTS)[1] == -signal.SIGKILL
    )
    stderr, status = run_until_signal(signal.SIGINT, "--resume", tmp_path)
    assert status == 130 and f"--resume {tmp_path}" in stderr and "Traceback" not in stderr
    for name, array in resume(tmp_path).model.weights.items():
        assert np.array_equal(array, single_process_run.model.weights[name]), name


def test_two_processes_match_one(single_process_run, boxes, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1"]
    command = [*torchrun, "-m", "eadnet", "train", boxes, "--out", tmp_path, *ARGUMENTS, "--json"]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    record = read_model(tmp_path).provenance.recipe
    assert (record["processes"], record["batch"], result["steps"]) == (2, 4, 4 * EPOCHS)
    assert result["val"]["miou"] == pytest.approx(single_process_run.evaluation.scores.miou, abs=3)
    # The two ranks' confusion matrices must sum to exactly that of one process.
    expected = evaluate(eadnet.load(tmp_path, precision="float32"), open_dataset(boxes), "val")
    assert list(result["val"]["iou"].values()) == list(expected.scores.iou)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give DATA and --out"),
        ("data", "Give --out RUN"),
        ("data --out run", "data: no such directory"),
        ("data --out run --minutes 1 --epochs 1", "not both"),
        ("data --out run --minutes 0", "more than zero"),
        ("data --out run --minutes nan", "more than zero"),
        ("data --out run --seed -1", "seed"),
        ("data --out run --crop 8", "32 to 4096"),
        ("data --out run --batch 0", "1 to 4096"),
        ("data --out run --rate inf", "learning rate"),
        ("data --out run --splits ,", "at least one split"),
        ("data --out run --recipe best", "default, paper"),
        ("data --out run --recipe paper --init camvid", "from scratch"),
        ("data --out run --rotation 181", "0 to 180"),
        ("--resume run --seed 3", "Leave out --seed"),
        ("--resume run", "no run to resume"),
    ],
)
def test_invalid_options_give_a_one_line_error(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = typer.testing.CliRunner().invoke(make_app(), ["train", *arguments.split()]).exception
    assert isinstance(error, eadnet.EadnetError) and message in str(error)
    assert "\n" not in str(error) and not list(tmp_path.iterdir())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_check_script_passes(boxes):
    subprocess.run([sys.executable, SCRIPTS / "check_cuda.py", boxes], check=True)


def test_train_bundled_script_runs_without_compiled_kernels(boxes, tmp_path):
    """Without compiled kernels, and without the packages that a GPU container may lack."""
    compiled = shutil.ignore_patterns("lib*.so", "*.dylib", "*.dll", "bundled")
    shutil.copytree(Path(eadnet.__file__).parent, tmp_path / "src/eadnet", ignore=compiled)
    shutil.copytree(SCRIPTS, tmp_path / "scripts")
    shutil.copytree(SCRIPTS.with_name("native"), tmp_path / "native")
    for name in ("av", "pycocotools", "onnxruntime"):
        (tmp_path / f"src/{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
    for name in ("camvid", "camvid-paper"):
        command = [sys.executable, tmp_path / "scripts/train_bundled.py", boxes, name]
        command += ["--out", tmp_path, "--minutes", "0.01", "--size", "32"]
        assert "Wrote" in subprocess.check_output(command, text=True, env=environment)
    models = [read_model(tmp_path / name) for name in ("camvid", "camvid-paper")]
    assert [(m.network, m.calibration) for m in models] == [("pyramid", None), ("paper", None)]
