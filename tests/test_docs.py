"""Runs the examples in the README and the manual, and checks their links and tables.

Each page runs in its own directory, which contains the inputs that the examples name. Training is
shortened to one epoch. A command that needs a GPU, a camera, a server or a public data set is only
parsed, and commands other than `eadnet` are ignored.
"""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import typer
from PIL import Image

from eadnet.cli import make_app
from eadnet.media.scene import CLASSES, draw_scene

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IMAGE_NAMES = "photo.jpg", "map.tif", "trips/first.jpg"
VIDEO_NAMES = "drive.mp4", "drive.mov", "walk.mp4"
DATA_NAMES = "DATA", "my-export", "corridor"
RUN_NAMES = "runs/first", "runs/second", "runs/fields", "runs/corridor"
NEEDS_EXTERNAL_RESOURCE = re.compile(
    r"cuda|rtsp:|/dev/video|predict 0|cityscapes|camvid720|CAMVID|--unlabeled|--teacher|GpuEngine"
)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_command(arguments):
    assert not make_app()(arguments, standalone_mode=False)


def parse_command(arguments):
    group = typer.main.get_command(make_app())
    group.commands[arguments[0]].make_context(arguments[0], arguments[1:])


def write_video(path, images):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30)
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.fromarray(image))))
        container.mux(stream.encode())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    scenes = [draw_scene(seed, (48, 64)) for seed in range(8)]
    splits = ["train"] * 4 + ["val", "val", "test", "test"]
    for index, (scene, split) in enumerate(zip(scenes, splits, strict=True)):
        for kind, values in ("images", scene.image), ("masks", scene.labels):
            (root / "DATA" / split / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(root / f"DATA/{split}/{kind}/{index}.png")
    for name in "DATA/classes.txt", "merged.txt":
        (root / name).write_text("\n".join(CLASSES))
    for name in DATA_NAMES[1:]:
        shutil.copytree(root / "DATA", root / name)
    (root / "trips").mkdir()
    for name in IMAGE_NAMES:
        Image.fromarray(scenes[0].image).resize((1920, 1080)).save(root / name)
    for name in VIDEO_NAMES:
        write_video(root / name, [scene.image for scene in scenes[:3]])
    run_command(["train", str(root / "DATA"), "--out", str(root / RUN_NAMES[0]), "--epochs", "1"])
    for name in RUN_NAMES[1:]:
        shutil.copytree(root / RUN_NAMES[0], root / name)
    return root


def list_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_shell_block(code):
    for line in code.replace("\\\n", " ").splitlines():
        if not (match := re.search(r"(?:^|-m |/bin/)eadnet (.*)", line)):
            continue
        parse_command(shlex.split(match[1], comments=True))
        if NEEDS_EXTERNAL_RESOURCE.search(line) or not line.startswith("eadnet"):
            continue
        arguments = shlex.split(re.sub(r"--(minutes|epochs) \d+", "", match[1]), comments=True)
        if "--out" in arguments:
            output_index = arguments.index("--out") + 1
            if arguments[0] == "label":  # Nobody corrects these, so keep them out of the data.
                arguments[output_index] = "model-labelled"
            shutil.rmtree(arguments[output_index], ignore_errors=True)
        if arguments[0] == "train":
            arguments += ["--epochs", "2" if "--resume" in arguments else "1"]
        run_command(arguments)


def run_python_block(code, namespace):
    compile(code, "example", "exec")
    if NEEDS_EXTERNAL_RESOURCE.search(code):
        return
    if match := re.search(r'train\(request, "(.*?)"', code):
        shutil.rmtree(match[1], ignore_errors=True)
    exec(re.sub(r"minutes=\d+", "epochs=1", code), namespace)


@for_each_page
@pytest.mark.filterwarnings("ignore:An image is much larger")
def test_examples_run(page, inputs, tmp_path, monkeypatch):
    if "onnx" in "".join(code for _, code in list_code_blocks(page)):
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "example"))
    namespace = {"frame": np.array(Image.open("photo.jpg"))}
    for language, code in list_code_blocks(page):
        if language == "sh":
            run_shell_block(code)
        elif language == "python":
            run_python_block(code, namespace)


def list_anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text("utf-8")):
        file_name, _, anchor = link.partition("#")
        target = page.parent / file_name if file_name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


@for_each_page
def test_tables_equal_the_stored_results(page):
    fill_tables = runpy.run_path(str(ROOT / "benchmarks/tables.py"))["fill_tables"]
    text = page.read_text("utf-8")
    assert text == fill_tables(text), "Run python benchmarks/tables.py."
