"""Worker processes for passes over many small files, on which threads would contend for the GIL.

`multiprocessing` does not fit here. Its fork method is unsafe once any thread runs, and its other
methods import the caller's main module, which would run an unguarded script again.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from eadnet.datasets.dataset import Progress
from eadnet.errors import DataError
from eadnet.native.threads import get_cpu_count
from eadnet.parallel import map_ordered

MIN_ITEM_COUNT_FOR_PROCESSES = 2000
"""With fewer items, starting the interpreters takes longer than the processes save."""

_MAX_BATCH_SIZE = 64


def map_files[Item, Output](
    function: Callable[[Item], Output],
    items: Sequence[Item],
    thread_count: int | None = None,
    progress: Progress | None = None,
) -> Iterator[Output]:
    """Yield `function(item)` for each item in order. All three must be picklable."""
    thread_count = thread_count or get_cpu_count()
    batch_size = max(1, min(_MAX_BATCH_SIZE, len(items) // (32 * thread_count)))
    batches = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
    uses_processes = thread_count > 1 and len(items) >= MIN_ITEM_COUNT_FOR_PROCESSES
    thread_state, done_count = threading.local(), 0

    def run_batch(batch: Sequence[Item]) -> list[Output]:
        if not uses_processes:
            return list(map(function, batch))
        if not hasattr(thread_state, "worker"):
            thread_state.worker = workers.enter_context(closing(_Worker()))
        outputs: list[Output] = thread_state.worker.run_batch(function, batch)
        return outputs

    with ExitStack() as workers, closing(map_ordered(run_batch, batches, thread_count)) as results:
        for outputs in results:
            yield from outputs
            done_count += len(outputs)
            if progress:
                progress(done_count, len(items))


class _Worker:
    """A new interpreter that runs `serve_batches`. It exits when its parent's pipe closes."""

    def __init__(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve_batches()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Only the parent handles Ctrl-C.
        )

    def run_batch(self, function: Callable[[Any], Any], batch: Sequence[Any]) -> Any:
        try:
            pickle.dump((function, batch), self._process.stdin)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError) as cause:
            message = "A worker process was killed. If memory ran out, use fewer --threads."
            raise DataError(message) from cause
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


def serve_batches() -> None:
    """Answer each pickled (function, batch) on stdin with its outputs or its exception."""
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, batch = pickle.load(sys.stdin.buffer)
            reply: object
            try:
                reply = list(map(function, batch))
            except Exception as error:
                reply = error
            pickle.dump(reply, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # A normal exit would flush stdout again, and report the broken pipe.
