"""The one ordered, bounded parallel map over threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable


def map_ordered[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], thread_count: int
) -> Generator[Output, None, None]:
    """Yield `function(item)` for each item in order, computed on `thread_count` threads.

    At most two items per thread are in progress or buffered, so memory does not grow with the
    input. Closing the generator cancels the items that have not started.
    """
    if thread_count == 1:
        yield from map(function, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    executor = ThreadPoolExecutor(thread_count)
    futures = deque[Future[Output]]()
    try:
        # Executor.map has no `buffersize` in Python 3.12, which PyTorch's GPU containers ship.
        for item in items:
            if len(futures) == 2 * thread_count:
                yield futures.popleft().result()
            futures.append(executor.submit(function, item))
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
