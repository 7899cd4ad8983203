"""Sharing the cores out, so that workers do not each start a BLAS thread for every core."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

import numpy as np

WORTH_THREADS = 1 << 21
"""Multiply-adds of a matrix times a vector."""

_lock = Lock()
_users = 0
_widths_before: list[int] = []


def usable_cores() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0))


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def allowed_threads() -> int:
    """As many as BLAS may use now."""
    return min((library.num_threads for library in _libraries()), default=1)


def _set_widths(widths: Iterable[int]) -> None:
    for library, width in zip(_libraries(), widths, strict=True):
        library.set_num_threads(width)
        # threadpoolctl 3.8 would from now on ignore what any other thread asks of OpenBLAS.
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread()


@contextmanager
def blas_threads(most: int) -> Iterator[None]:
    """Cap this process's BLAS threads. Overlapping uses restore the width when the last ends."""
    global _users, _widths_before
    with _lock:
        if not _users:
            _widths_before = [library.num_threads for library in _libraries()]
        _users += 1
        _set_widths(min(most, width) for width in _widths_before)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _set_widths(_widths_before)


def _start_afresh() -> None:
    """A forked child has none of the threads that were holding the cap."""
    global _lock, _users
    if _users:
        _set_widths(_widths_before)
    _lock, _users = Lock(), 0


os.register_at_fork(after_in_child=_start_afresh)


def threads_for(work: int) -> int:
    """At most as many as BLAS would have used."""
    return 1 if work < WORTH_THREADS else min(allowed_threads(), 2 * work // WORTH_THREADS)


def share_out(work: Callable[..., None], parts: Sequence[object], threads: int) -> None:
    if threads == 1 or len(parts) == 1:
        for part in parts:
            work(part)
        return
    with ThreadPoolExecutor(threads, initializer=np.seterr, initargs=("ignore",)) as pool:
        list(pool.map(work, parts))
