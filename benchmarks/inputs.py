"""Photos, a video and a data set for the benchmark, made once from the drawn street."""

from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from PIL import Image

from eadnet.files import atomic_write
from eadnet.media.sample import SAMPLE_PATH
from eadnet.media.scene import CLASSES, draw_scene


def render_frames(size_wh: tuple[int, int], count: int) -> Iterator[Image.Image]:
    """Yield a zoom into the sample, with noise so that codecs work as hard as on real video."""
    sample, (width, height) = Image.open(SAMPLE_PATH), size_wh
    noise = np.random.default_rng(0).normal(0, 2.5, (height + 64, width, 1)).astype(np.int16)
    for index in range(count):
        half_width = sample.width / 2 / 1.005 ** (index % 100)
        half_height, x, y = half_width * height / width, sample.width / 2, sample.height / 2
        view = sample.resize(
            size_wh, box=(x - half_width, y - half_height, x + half_width, y + half_height)
        )
        noisy = np.asarray(view) + noise[index * 37 % 64 :][:height]
        yield Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def write_photos(cache: Path, size_wh: tuple[int, int], count: int) -> list[Path]:
    """Write `count` JPEG files into their own directory."""
    directory = cache / "photos-{}x{}-{}".format(*size_wh, count)
    paths = [directory / f"{index}.jpg" for index in range(count)]
    if not paths[-1].exists():
        for path, image in zip(paths, render_frames(size_wh, count), strict=True):
            with atomic_write(path) as temporary_path:
                image.save(temporary_path, quality=92)
    return paths


def write_video(cache: Path, count: int) -> Path:
    """Write 1080p H.264 at 30 frames and 10 megabits a second, with B-frames and CABAC."""
    path = cache / f"drive-{count}.mp4"
    if not path.exists():
        with atomic_write(path) as temporary_path, av.open(temporary_path, "w") as file:
            stream = file.add_stream("libx264", 30, {"preset": "veryfast"})
            stream.cctx.width, stream.cctx.height, stream.cctx.bit_rate = 1920, 1080, 10_000_000
            for image in render_frames((1920, 1080), count):
                file.mux(stream.encode(av.VideoFrame.from_image(image)))
            file.mux(stream.encode())
    return path


def write_dataset(cache: Path, count: int) -> list[tuple[Path, Path]]:
    """Write 480x360 images and their masks, as PNGs in images/ and masks/."""
    root = cache / f"labelled-{count}"
    pairs = [(root / f"images/{n}.png", root / f"masks/{n}.png") for n in range(count)]
    if not (root / "classes.txt").exists():
        scene = draw_scene(0, (360, 480 + count))
        for left, pair in enumerate(pairs):
            for path, pixels in zip(pair, (scene.image, scene.labels), strict=True):
                with atomic_write(path) as temporary_path:
                    Image.fromarray(pixels[:, left : left + 480]).save(temporary_path)
        (root / "classes.txt").write_text("\n".join(CLASSES))
    return pairs
