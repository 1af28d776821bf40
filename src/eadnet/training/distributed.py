"""Communication between the processes that `torchrun` starts. One process needs none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn

from eadnet.native.threads import get_cpu_count
from eadnet.nn.devices import find_device


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and resources. Rank 0 tracks the budget and writes the files."""

    rank: int
    world_size: int
    device: torch.device
    thread_count: int

    @property
    def shard(self) -> tuple[int, int]:
        return self.rank, self.world_size

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over all processes, detached from autograd."""
        total = tensor.detach().clone()
        if self.world_size > 1:
            distributed.all_reduce(total)
        return total

    def broadcast(self, value: float) -> float:
        """Return rank 0's `value`."""
        if self.world_size == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64)
        distributed.broadcast(tensor, 0)
        return tensor.item()

    def wrap_data_parallel(self, module: nn.Module) -> nn.Module:
        """Return a module whose gradients are averaged over all processes."""
        return module if self.world_size == 1 else nn.parallel.DistributedDataParallel(module)


@contextmanager
def init_distributed(device_name: str, thread_count: int | None) -> Iterator[DistributedContext]:
    """Join the process group. PyTorch's thread count and random state are restored on exit."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = _select_device(device_name)
    owns_process_group = world_size > 1 and not distributed.is_initialized()
    if owns_process_group:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    rank = distributed.get_rank() if world_size > 1 else 0
    thread_count = thread_count or max(1, get_cpu_count() // local_world_size)
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield DistributedContext(rank, world_size, device, thread_count)
    finally:
        torch.set_num_threads(previous_thread_count)
        if owns_process_group:
            distributed.destroy_process_group()


def _select_device(name: str) -> torch.device:
    if name == "cuda":
        name += f":{os.environ.get('LOCAL_RANK', 0)}"
    device = find_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device
