"""The networks as plain PyTorch modules: the reference that every kernel is tested against."""

from eadnet.errors import require_extra

with require_extra("train"):
    from eadnet.nn.layers import MMRFC
    from eadnet.nn.network import EADNet, load, save

__all__ = ["MMRFC", "EADNet", "load", "save"]
