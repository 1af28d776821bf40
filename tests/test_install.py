"""The package as users get it: installed outside the checkout, with no compiler on the PATH."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import ziglang
from PIL import Image
from programs import needs

import eadnet
from eadnet.media.sample import SAMPLE_PATH
from eadnet.native.system import System

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(System.host() != System("linux", "x86_64"), reason="x86-64 Linux")


def build_wheel(output_directory, machine, *, from_sdist=False):
    command = [sys.executable, "-m", "build", "--no-isolation", "-o", output_directory, ROOT]
    command += [] if from_sdist else ["--wheel"]
    subprocess.run(command, check=True, env=os.environ | {"EADNET_MACHINE": machine})
    (wheel,) = output_directory.glob("*.whl")
    return wheel


def install_package(directory, requirement):
    """Install into a new virtual environment, and return a function that runs its programs."""
    bin_directory = directory / "env/bin"
    subprocess.run([sys.executable, "-m", "venv", directory / "env"], check=True)
    (bin_directory / "git").symlink_to(shutil.which("git"))

    def run(program, *arguments):
        environment = os.environ | {"PATH": str(bin_directory), "PYTHONPATH": ""}
        command = [bin_directory / program, *arguments]
        return subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True
        )

    process = run("pip", "install", "--no-compile", requirement)
    assert process.returncode == 0, process.stderr
    return run


def list_project_files():
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return [name for name in names if (ROOT / name).exists()]


def commit_working_tree(repository):
    for name in list_project_files():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        subprocess.run(["git", *arguments], cwd=repository, check=True, capture_output=True)


def compute_agreement(directory, precision):
    """Return the fraction of the written labels that equal those of this process."""
    expected = eadnet.load(precision=precision)(SAMPLE_PATH).labels
    with Image.open(directory / "out/labels/sample.png") as labels:
        return (np.asarray(labels) == expected).mean()


@needs("git")
def test_an_install_from_a_git_url_runs_the_engine_and_exports_c(tmp_path):
    commit_working_tree(tmp_path / "clone")
    run = install_package(tmp_path, f"git+file://{tmp_path}/clone")
    packages = json.loads(run("pip", "list", "--format=json").stdout)
    assert not {each["name"] for each in packages} & {"torch", "halide", "ziglang", "onnxruntime"}
    assert run("eadnet", "predict").stderr == ""
    assert compute_agreement(tmp_path, "auto") == 1
    for extra, arguments in {"onnx": ["onnx", "--out=a.onnx"], "c": ["c", "--out=c"]}.items():
        assert f"{extra!r} extra" in run("eadnet", "export", "--format", *arguments).stderr
    assert "'train' extra" in run("eadnet", "predict", "--device=cuda").stderr

    # Linking this environment's Zig saves installing it again.
    (site_packages,) = tmp_path.glob("env/lib/*/site-packages")
    (site_packages / "ziglang").symlink_to(Path(ziglang.__file__).parent)
    process = run("eadnet", "export", "--format=c", "--out=c")
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "c/libeadnet.a").exists()


@needs("git")
def test_an_install_without_kernels_uses_onnx_runtime_and_warns(tmp_path):
    pytest.importorskip("onnxruntime")
    run = install_package(tmp_path, build_wheel(tmp_path, "none"))
    assert "runs in ONNX Runtime" in run("eadnet", "predict").stderr
    assert compute_agreement(tmp_path, "float32") > 0.998


@needs("git")
@pytest.mark.parametrize(
    ("machine", "elf_machine", "from_sdist"), [("x86_64", 62, True), ("aarch64", 183, False)]
)
def test_a_wheel_has_its_machines_libraries_and_all_data(
    tmp_path, machine, elf_machine, from_sdist
):
    wheel = build_wheel(tmp_path, machine, from_sdist=from_sdist)
    assert wheel.name.endswith(f"py3-none-manylinux_2_28_{machine}.whl")
    with zipfile.ZipFile(wheel) as archive:
        for library in ("engine/libengine.so", "training/libtraining.so"):
            assert archive.read(f"eadnet/{library}")[18] == elf_machine
        actual_names = set(archive.namelist())
    expected_names = {
        name.removeprefix("src/") if name.startswith("src/") else get_packaged_name(name)
        for name in list_project_files()
        if name.startswith(("src/", "native/")) and "stand_ins" not in name
    }
    assert expected_names <= actual_names


def get_packaged_name(native_name):
    return native_name.replace("native/", "eadnet/native/sources/", 1)
