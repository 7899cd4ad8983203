"""Copies within host memory, on other threads, so that the caller's own keeps feeding the GPU."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

# One core copies several times slower than the bus does.
THREADS = min(8, os.cpu_count() or 1)
LEAST_BYTES_PER_THREAD = 2**20


class Copy:
    """A copy that is under way in `parts`. Without any, it is complete."""

    def __init__(self, parts: Sequence[Future[None]] = ()) -> None:
        self._parts = parts

    def done(self) -> bool:
        return all(part.done() for part in self._parts)

    def wait(self) -> None:
        for part in self._parts:
            part.result()


class Copier:
    def __init__(self, name: str) -> None:
        self._threads = ThreadPoolExecutor(THREADS, name)
        self._unfinished: set[Future[None]] = set()

    def start(
        self, destination: np.ndarray, source: np.ndarray, ready: Callable[[], None] | None = None
    ) -> Copy:
        """Begin a copy. `ready`, if given, blocks until the source may be read."""
        count = max(1, min(THREADS, len(source), destination.nbytes // LEAST_BYTES_PER_THREAD))
        if count == 1 and ready is None:
            np.copyto(destination, source)
            return Copy()

        def copy_part(k: int) -> None:
            if ready is not None:
                ready()
            rows = slice(len(source) * k // count, len(source) * (k + 1) // count)
            np.copyto(destination[rows], source[rows])

        parts = []
        for k in range(count):
            parts.append(self._threads.submit(copy_part, k))
            self._unfinished.add(parts[-1])
            parts[-1].add_done_callback(self._unfinished.discard)
        return Copy(parts)

    def finish(self) -> None:
        wait(self._unfinished.copy())

    def close(self) -> None:
        self._threads.shutdown()
