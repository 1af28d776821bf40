"""The checkpoint file: the tensors and counters from which a run resumes."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from eadnet.files import atomic_write
from eadnet.training.config import TrainingError

LOG_COLUMNS = "step", "epoch", "seconds", "rate", "loss", "val_miou"
"""The stored keys of a LogRecord, which are also log.csv's header and the TensorBoard tags."""


@dataclass
class LogRecord:
    """One row of a run's log. `loss` is the mean over the steps since the previous row."""

    step: int
    epoch: float
    seconds: float
    rate: float
    loss: float
    val_miou: float | None = None


@dataclass
class TrainState:
    """The part of a checkpoint that is not tensors."""

    data_fingerprint: int
    step: int = 0
    """The number of completed steps."""
    crop_count: int | None = 0
    """The number of crops in those steps. Format 1 did not store it."""
    progress: float = 0
    """The position in the schedule, from 0 to 1."""
    elapsed_seconds: float = 0
    curve_image_count: int | None = None
    """The number of val images behind each `val_miou`, which is fixed at the first one."""
    history: list[LogRecord] = field(default_factory=list)


def write_checkpoint(path: Path, state: TrainState, tensors: Mapping[str, Tensor]) -> None:
    """Write `state` and `tensors` atomically, with a checksum."""
    tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    state_json = json.dumps(_encode_state(state))
    metadata = {"position": state_json, "checksum": _compute_checksum(state_json, tensors)}
    with atomic_write(path, durable=True) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, metadata))


def load_checkpoint(path: Path, tensors: Mapping[str, Tensor]) -> TrainState:
    """Copy the stored tensors into `tensors`, in place, and return the stored state."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
            stored_tensors = {name: file.get_tensor(name) for name in tensors}
        if metadata["checksum"] != _compute_checksum(metadata["position"], stored_tensors):
            raise ValueError("its checksum does not match its contents")
        for name, tensor in tensors.items():
            tensor.detach().copy_(stored_tensors[name])
        return _decode_state(json.loads(metadata["position"]))
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise TrainingError(f"{path}: damaged, or from another run: {error}") from error


def encode_record(record: LogRecord) -> dict[str, float | None]:
    """Return the fields of `record` by their stored keys."""
    return {key: getattr(record, key) for key in LOG_COLUMNS}


def _encode_state(state: TrainState) -> dict[str, Any]:
    return {
        "data": state.data_fingerprint,
        "step": state.step,
        "crops": state.crop_count,
        "curve_images": state.curve_image_count,
        "progress": state.progress,
        "seconds": state.elapsed_seconds,
        "history": [encode_record(record) for record in state.history],
    }


def _decode_state(fields: dict[str, Any]) -> TrainState:
    return TrainState(
        data_fingerprint=fields["data"],
        step=fields["step"],
        crop_count=fields.get("crops"),
        curve_image_count=fields.get("curve_images"),
        progress=fields["progress"],
        elapsed_seconds=fields["seconds"],
        history=[LogRecord(*(row[key] for key in LOG_COLUMNS)) for row in fields["history"]],
    )


def _compute_checksum(state_json: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(state_json.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy().data, checksum)
    return str(checksum)
