"""Photometric augmentation: simulating other cameras and other lighting."""

import io
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from torch import Tensor


class Degradation(NamedTuple):
    """Lens and encoder artifacts, which apply to a sample's own pixels before resizing."""

    blur_radius: float | None = None
    """The standard deviation of a Gaussian blur."""
    unsharp_mask: tuple[float, int] | None = None
    """The radius and percentage of a sharpening filter."""
    jpeg_quality: int | None = None


class SkyTint(NamedTuple):
    """A blue gradient for the sky, which is overexposed to white in many data sets."""

    class_id: int
    attenuation_rgb: NDArray[np.float64]
    top_strength: float
    """The multiplier of `attenuation_rgb` in the top row. It is 0.1 in the bottom row."""


class ColorJitter(NamedTuple):
    """Changes to a crop's values, in the order of their application.

    Only the noise applies to a fourth band, which may be a measurement such as depth.
    """

    sky_tint: SkyTint | None
    color_matrix: NDArray[np.float64]
    """(3, 3): saturation, white balance and exposure, as `row_vector @ color_matrix`."""
    tone: float
    """The weight of x**2 against x. The parabola approximates a gamma curve at a lower cost."""
    noise_amplitude: float | None
    """The width of the uniform noise distribution."""
    is_gray: bool = False
    """Whether the three channels repeat one band, and so get the same noise."""


def apply_degradation(pixels: Tensor, degradation: Degradation) -> Tensor:
    """Return uint8 `pixels`, (H, W, 3 or 4), with `degradation` applied."""
    if not any(degradation):
        return pixels
    mode = "RGB" if pixels.shape[2] == 3 else "CMYK"  # Four channels, none of them alpha.
    image = Image.frombytes(mode, (pixels.shape[1], len(pixels)), pixels.cpu().numpy().tobytes())
    if degradation.blur_radius:
        image = image.filter(ImageFilter.GaussianBlur(degradation.blur_radius))
    if degradation.unsharp_mask:
        image = image.filter(ImageFilter.UnsharpMask(*degradation.unsharp_mask))
    if degradation.jpeg_quality:
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=degradation.jpeg_quality)
        image = Image.open(encoded)
    return torch.from_numpy(np.array(image)).to(pixels.device)


def apply_color_jitter(image: Tensor, labels: Tensor, jitter: ColorJitter) -> Tensor:
    """Return `image`, float32 (3 or 4, H, W) in [0, 1], with `jitter` applied.

    The noise comes from PyTorch's global generator.
    """
    colors = _transform_colors(image[:3], labels, jitter)
    image = colors if len(image) == 3 else torch.cat([colors, image[3:]])
    if jitter.noise_amplitude is not None:
        noise = torch.rand_like(image[:1] if jitter.is_gray else image).sub_(0.5)
        image.add_(noise, alpha=jitter.noise_amplitude).clamp_(0, 1)
    return image


def _transform_colors(image: Tensor, labels: Tensor, jitter: ColorJitter) -> Tensor:
    if jitter.sky_tint:
        image = _apply_sky_tint(image, labels, jitter.sky_tint)
    matrix = image.new_tensor(jitter.color_matrix.T)
    image = (matrix @ image.flatten(1)).view_as(image).clamp_(0, 1)
    return image.lerp_(image * image, jitter.tone)


def _apply_sky_tint(image: Tensor, labels: Tensor, tint: SkyTint) -> Tensor:
    attenuation = image.new_tensor(tint.attenuation_rgb)[:, None, None]
    row_strengths = torch.linspace(tint.top_strength, 0.1, len(labels), device=image.device)
    # The factor of the red channel leaves a sky that is already blue almost unchanged.
    strengths = (labels == tint.class_id) * row_strengths[:, None] * image[0]
    return image.addcmul(image * attenuation, strengths, value=-1)
