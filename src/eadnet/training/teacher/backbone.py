"""The frozen DINOv2 network, loaded through transformers."""

import math
import warnings
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional

from eadnet.errors import require_extra
from eadnet.training.config import TrainingError
from eadnet.training.optimizer import has_fast_bfloat16

SMALL_TEACHER, BASE_TEACHER = "facebook/dinov2-small", "facebook/dinov2-base"
LAYER_DEPTHS = 0.75, 1
"""The transformer layers whose outputs are concatenated, as fractions of the network's depth.
With few labels, a head that also reads earlier layers generalizes worse."""
LAYER_COUNT = len(LAYER_DEPTHS)
MAX_WINDOW_PATCHES = {"cpu": 40, "cuda": 64}
"""The longest side of one forward pass, since attention's cost is quadratic in the patches."""
CONNECT_TIMEOUT_SECONDS = 10
MMAP_THRESHOLD_BYTES = 31 << 20
"""Freeing a block of up to 32 MiB raises glibc's mmap threshold to its size. Below that threshold,
the activations reuse heap memory, which saves 50,000 page faults and 15% of the time per frame."""

_MODEL_TYPES = "dinov2", "dinov2_with_registers"
_FILES = "config.json", "model.safetensors"
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Backbone:
    """The DINOv2 in `directory`, on `device`."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        with require_extra("teacher"):
            import transformers

        transformers.utils.logging.disable_progress_bar()
        self.device = device
        self.device_type = "cuda" if device.type == "cuda" else "cpu"
        """The key of the limits that depend on the device."""
        self.dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
        try:
            config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
            if config.model_type not in _MODEL_TYPES:
                raise ValueError(f"its model_type is {config.model_type!r}")
            network = transformers.AutoModel.from_pretrained(
                directory, dtype=self.dtype, use_safetensors=True
            )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            cause = str(error).partition("\n")[0]
            raise TrainingError(f"{directory}: cannot be loaded as a DINOv2: {cause}") from error
        self._network = network.to(device)
        torch.empty(MMAP_THRESHOLD_BYTES, dtype=torch.uint8)
        statistics = torch.tensor([_IMAGENET_MEAN, _IMAGENET_STD], device=device)
        self._mean, self._std = statistics[..., None, None]
        self._patch_side: int = config.patch_size
        self.width: int = config.hidden_size
        self._layers = [math.ceil(config.num_hidden_layers * depth) for depth in LAYER_DEPTHS]

    def extract_features(self, image: Tensor, grid_hw: tuple[int, int]) -> Tensor:
        """Return (*grid_hw, LAYER_COUNT * width) for a float `image`, (3 or 4, H, W) in [0, 1].

        The last layer's channels come last. A fourth band is not used.
        """
        return self.extract_batch_features(image[None], grid_hw)[0]

    @torch.no_grad()
    def extract_batch_features(self, images: Tensor, grid_hw: tuple[int, int]) -> Tensor:
        """Return `extract_features` of each of `images`, stacked."""
        size_hw = [side * self._patch_side for side in grid_hw]
        images = images[:, :3].to(self.device)
        images = functional.interpolate(images, size_hw, mode="bilinear", antialias=True)
        images = ((images - self._mean) / self._std).to(self.dtype)
        rows = [
            torch.cat([self._run_window(window) for window in self._split(strip, 3)], 2)
            for strip in self._split(images, 2)
        ]
        return torch.cat(rows, 1)

    def _split(self, image: Tensor, dim: int) -> tuple[Tensor, ...]:
        patch_count = image.shape[dim] // self._patch_side
        window_count = math.ceil(patch_count / MAX_WINDOW_PATCHES[self.device_type])
        return torch.split(image, math.ceil(patch_count / window_count) * self._patch_side, dim)

    def _run_window(self, images: Tensor) -> Tensor:
        rows, columns = (side // self._patch_side for side in images.shape[2:])
        hidden_states = self._network(images, output_hidden_states=True).hidden_states
        # The class token and any register tokens come before the patches.
        layers = [hidden_states[index][:, -rows * columns :] for index in self._layers]
        features = torch.cat(list(map(self._network.layernorm, layers)), 2)
        return features.reshape(len(images), rows, columns, -1)


def choose_default_teacher(device: torch.device) -> str:
    """Return the larger teacher on a device that can run it within a budget of minutes."""
    return BASE_TEACHER if device.type == "cuda" or has_fast_bfloat16(device) else SMALL_TEACHER


def locate_teacher(name: str) -> Path:
    """Return the directory of a teacher. `name` is a directory or a Hugging Face repository.

    A repository that is not in the Hugging Face cache is downloaded, after a warning.
    """
    if Path(name).is_dir():
        return Path(name)
    with require_extra("teacher"):
        import huggingface_hub as hub

    try:
        cached_files = [hub.try_to_load_from_cache(name, file) for file in _FILES]
        if all(isinstance(file, str) for file in cached_files):
            return Path(str(cached_files[0])).parent
        # Unlike a download, this request is not retried, so it fails at once without a network.
        url = hub.hf_hub_url(name, _FILES[1])
        size = hub.get_hf_file_metadata(url, timeout=CONNECT_TIMEOUT_SECONDS).size or 0
        message = f"Downloading the teacher {name} ({size / 1e6:.0f} MB) from Hugging Face."
        warnings.warn(message, stacklevel=1)
        paths = [hub.hf_hub_download(name, file) for file in _FILES]
        return Path(paths[0]).parent
    except Exception as error:  # The HTTP client's exceptions have no common base with the hub's.
        raise TrainingError(
            f"The teacher {name} is not a directory, is not cached, and cannot be downloaded "
            f"({type(error).__name__}). Connect to the internet, or give --teacher a directory "
            f"that has {' and '.join(_FILES)}."
        ) from error
