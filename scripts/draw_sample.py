"""Redraw the bundled sample, or the README's image of it.

python scripts/draw_sample.py sample     # src/eadnet/media/sample.jpg
python scripts/draw_sample.py readme     # docs/sample.jpg: the sample beside its overlay
"""

import argparse
from pathlib import Path

from PIL import Image

import eadnet
from eadnet.media.sample import SAMPLE_PATH, SAMPLE_SEED
from eadnet.media.scene import draw_scene
from eadnet.prediction import get_class_fractions
from eadnet.prediction.images import draw_overlay


def draw_sample() -> None:
    large = Image.fromarray(draw_scene(SAMPLE_SEED, (2160, 2880)).image)
    large.resize((960, 720), Image.Resampling.LANCZOS).save(SAMPLE_PATH, quality=88, optimize=True)


def draw_readme_image() -> None:
    sample, result = Image.open(SAMPLE_PATH), eadnet.load()(SAMPLE_PATH)
    image = Image.new("RGB", (2 * sample.width, sample.height))
    image.paste(sample)
    image.paste(draw_overlay(result, get_class_fractions(result), 0.5), (sample.width, 0))
    image.save(Path(__file__).parents[1] / "docs" / "sample.jpg", quality=82, optimize=True)


if __name__ == "__main__":
    commands = {"sample": draw_sample, "readme": draw_readme_image}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("image", choices=commands)
    commands[parser.parse_args().image]()
