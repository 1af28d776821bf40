"""A run's history as a CSV file, TensorBoard events and a plot."""

import csv
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

from eadnet.files import atomic_write
from eadnet.training.checkpoint import LOG_COLUMNS, LogRecord, encode_record

_TENSORBOARD_TAGS = "loss", "rate", "val_miou"
_PLOT_PANELS = ("loss", "Training loss", "-"), ("val_miou", "Validation mIoU (%)", "o-")


class LogWriter:
    """Writes the logs of the run in `directory`.

    The checkpoint holds the whole history, so a log file that cannot be written, such as one that
    a spreadsheet has open on Windows, causes only a warning. The next call writes it again.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._last_steps = dict.fromkeys(_TENSORBOARD_TAGS, 0)
        self._failed_names: set[str] = set()
        self._event_writer: SummaryWriter | None = None

    def write_history(self, history: Sequence[LogRecord]) -> None:
        """Replace log.csv, and append the new records to the TensorBoard events."""
        with self._warn_on_failure("log.csv") as path:
            _write_csv(path, history)
        with self._warn_on_failure("tensorboard") as path:
            self._write_events(path, history)

    def write_plot(self, history: Sequence[LogRecord]) -> None:
        """Replace curves.png."""
        with self._warn_on_failure("curves.png") as path, atomic_write(path) as temporary_path:
            _draw_curves(history).savefig(temporary_path)

    def close(self) -> None:
        if self._event_writer:
            with self._warn_on_failure("tensorboard"):
                self._event_writer.close()

    def _write_events(self, path: Path, history: Sequence[LogRecord]) -> None:
        if self._event_writer is None:
            # A resumed run writes its whole history again, so purge the earlier events.
            self._event_writer = SummaryWriter(str(path), purge_step=0)
        for record in history:
            for tag in _TENSORBOARD_TAGS:
                value = getattr(record, tag)
                if value is not None and record.step > self._last_steps[tag]:
                    self._event_writer.add_scalar(tag, value, record.step)
                    self._last_steps[tag] = record.step
        self._event_writer.flush()

    @contextmanager
    def _warn_on_failure(self, name: str) -> Iterator[Path]:
        path = self._directory / name
        try:
            yield path
        except OSError as error:
            if name not in self._failed_names:
                self._failed_names.add(name)
                reason = error.strerror or error
                warnings.warn(f"{path}: not updated: {reason}. Training continues.", stacklevel=1)


def _write_csv(path: Path, history: Sequence[LogRecord]) -> None:
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.DictWriter(file, LOG_COLUMNS)
        writer.writeheader()
        writer.writerows(map(encode_record, history))


def _draw_curves(history: Sequence[LogRecord]) -> Figure:
    figure = Figure((9, 3.5))
    figure.subplots_adjust(0.07, 0.14, 0.98, 0.9)
    for axes, (column, title, style) in zip(figure.subplots(1, 2), _PLOT_PANELS, strict=True):
        records = [record for record in history if getattr(record, column) is not None]
        epochs = [record.epoch for record in records]
        axes.plot(epochs, [getattr(record, column) for record in records], style)
        axes.set(title=title, xlabel="Epoch")
        axes.grid(alpha=0.3)
    return figure
