"""Vectors that wait for the same matrix, which go to the workers as one block of columns."""

import math
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from gpucode.compute.arrays import Matrix, device_name, is_sparse
from gpucode.compute.devices import (
    as_the_caller,
    backend_holding,
    finished_copy,
    settle_beside,
)
from gpucode.compute.forks import ForkBarrier
from gpucode.errors import log
from gpucode.master import signals
from gpucode.master.multiplier import Multiplier
from gpucode.master.views import View

_MOST_COLUMNS, _MOST_BYTES = 256, 1 << 28
_SHARE_FOR_GATHERING, _LEAST_GATHERING, _MOST_GATHERING = 1 / 8, 200e-6, 5e-3
"""How long a gap between vectors may be, by the time that the last block took."""
_MOST_GAPS = 8


_fork_barrier = ForkBarrier()
"""Made after the workers' own, so that a block can still end while a fork waits for it."""


class _Future(Future):
    """A handler that raised inside `Future`'s own waiting could leave it locked for our thread."""

    def __init__(self, batcher: "Batcher") -> None:
        super().__init__()
        self._batcher = batcher

    def result(self, timeout: float | None = None) -> Any:
        if not (self._batcher.is_in_the_way or signals.come_here()):
            return super().result(timeout)
        with signals.Held():
            self.wait(timeout)
            return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with signals.Held():
            self.wait(timeout)
            return super().exception(0)

    def wait(self, timeout: float | None = None) -> None:
        end = math.inf if timeout is None else perf_counter() + timeout
        with signals.Held():
            if self._batcher.is_in_the_way and not self.done():
                self._batcher.serve_until(self)
            while not self.done() and (left := end - perf_counter()) > 0:
                with suppress(TimeoutError, CancelledError):
                    super().exception(min(left, signals.LONGEST_WAIT))
                signals.deliver()


class _Waiting(NamedTuple):
    kind: Hashable
    """Equal for those that may share a block."""
    matrix: View
    columns: Matrix
    deliver: Callable[[Matrix], Any] | None
    callers_stream: AbstractContextManager[object]
    future: _Future


class Batcher:
    """Its thread runs only while something waits, and Python lets it finish before exiting."""

    def __init__(self, multiplier: Multiplier) -> None:
        self._multiplier, self._master = multiplier, multiplier.master
        self._waiting: list[_Waiting] = []
        self._running: list[_Waiting] = []
        self._outcomes: deque[Callable[[], None]] = deque()
        self._multiplying = _fork_barrier.new_lock()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._gap = _LEAST_GATHERING
        self._expected = 0
        """So many callers are likely to come back, as they have just had their results."""

    @property
    def _is_worth_joining(self) -> bool:
        master = self._master
        return (
            (master.is_multiplying or self._expected > 1 or bool(self._waiting))
            and master.allows_threads
            and not self.is_in_the_way
        )

    @property
    def is_in_the_way(self) -> bool:
        """Whether this thread would wait for ours in vain, as in a callback or after a fork."""
        master = self._master
        return (
            master.is_held_here or master.is_inherited or threading.current_thread() is self._thread
        )

    def multiply(self, matrix: View, right: Matrix) -> Matrix:
        """A vector that would have to wait its turn shares a block with others."""
        if right.shape[1] > 1 or matrix.is_exact or not self._is_worth_joining:
            return matrix.multiply(right)
        future = self.submit(matrix, right, None)
        try:
            return future.result()
        except BaseException:
            with signals.Held():
                future.cancel()
            raise

    def submit(
        self,
        matrix: View,
        right: Matrix,
        deliver: Callable[[Matrix], Any] | None,
    ) -> Future:
        """A future of what `deliver` makes of the product. None is for a caller that waits."""
        self._master.check_process()
        self._multiplier.check_open()
        right = finished_copy(right)  # The caller may change it as soon as we return.
        is_alone = matrix.is_exact or is_sparse(right)
        kind = object() if is_alone else (matrix, right.dtype, device_name(right))
        waiting = _Waiting(kind, matrix, right, deliver, as_the_caller(right), _Future(self))
        allows_threads = self._master.allows_threads
        with signals.Held(), self._changed:
            if self._thread is None and allows_threads:
                thread = threading.Thread(target=self._serve, name="gpucode batcher", daemon=False)
                thread.start()
                self._thread = thread
            self._waiting.append(waiting)
            if len(self._waiting) == self._expected:
                self._changed.notify()
        if not allows_threads:
            self.serve_until(waiting.future)
        return waiting.future

    def finish(self) -> None:
        """Wait for what has been submitted so far."""
        if not self._master.is_inherited:
            with signals.Held(), self._changed:
                futures = [each.future for each in (*self._running, *self._waiting)]
            for future in futures:
                future.wait()

    def serve_until(self, future: Future) -> None:
        """On this thread, in place of ours."""
        self._master.check_process()
        self._hand_out()
        while self._waiting and not future.done():
            self._serve_a_block()

    def _serve(self) -> None:
        settle_beside(self._master.backend)
        while True:
            with self._master:
                pass  # Whatever comes during another thread's product can still join.
            with self._changed:
                self._gather()
                if not self._waiting:
                    self._thread, self._expected, self._running = None, 0, []
                    return
            self._serve_a_block()

    def _serve_a_block(self) -> None:
        # Taken inside the session, so that whoever holds that finds all else still waiting.
        with self._master, self._multiplying:
            block = [
                each for each in self._take_block() if each.future.set_running_or_notify_cancel()
            ]
            if block:
                self._multiply_block(block)
        self._hand_out()

    def _hand_out(self) -> None:
        """Outside the session if possible, as the futures' callbacks may take any time."""
        while True:
            try:
                settle = self._outcomes.popleft()
            except IndexError:
                return
            try:
                settle()
            except BaseException:
                if threading.current_thread() is not self._thread:
                    raise
                log.exception("a callback of a submitted product raised")

    def _take_block(self) -> list[_Waiting]:
        with self._changed:
            block: list[_Waiting] = []
            others: list[_Waiting] = []
            if not self._waiting:
                return block
            first = self._waiting[0]
            most = _MOST_BYTES // (max(first.matrix.shape) * first.columns.dtype.itemsize or 1)
            room = min(_MOST_COLUMNS, most)
            for each in self._waiting:
                fits = each is first or (each.kind == first.kind and each.columns.shape[1] <= room)
                (block if fits else others).append(each)
                room -= each.columns.shape[1] * fits
            self._running, self._waiting = block, others
            return block

    def _gather(self) -> None:
        """Wait while more keep coming: a wider block costs far less than a second one."""
        end, count = perf_counter() + _MOST_GAPS * self._gap, -1
        while count < len(self._waiting) < _MOST_COLUMNS and perf_counter() < end:
            count = len(self._waiting)
            if count < max(1, self._expected):
                self._changed.wait(self._gap)
            elif self._waiting[-1].deliver:  # That caller did not wait, and may submit more.
                self._changed.wait(_LEAST_GATHERING)

    def _multiply_block(self, block: list[_Waiting]) -> None:
        began = perf_counter()
        try:
            product = block[0].matrix.multiply(_side_by_side(block), in_background=True)
            backend_holding(product).synchronize()
        except Exception as error:
            if len(block) == 1:
                self._outcomes.append(partial(block[0].future.set_exception, error))
            else:
                for each in block:  # So that the error reaches only whoever caused it.
                    self._multiply_block([each])
            return
        gap = _SHARE_FOR_GATHERING * (perf_counter() - began)
        self._gap = min(max(gap, _LEAST_GATHERING), _MOST_GATHERING)
        self._expected, start = len(block) + len(self._waiting), 0
        for each in block:
            part = slice(start, start := start + each.columns.shape[1])
            try:
                result = _deliver(each, product, part)
            except Exception as error:
                self._outcomes.append(partial(each.future.set_exception, error))
            else:
                self._outcomes.append(partial(each.future.set_result, result))


def _side_by_side(block: list[_Waiting]) -> Matrix:
    if len(block) == 1:
        return block[0].columns
    home = backend_holding(block[0].columns)
    with home.active():
        rows = home.xp.concatenate([each.columns.T for each in block])
    home.synchronize()
    return rows.T


def _deliver(waiting: _Waiting, product: Matrix, part: slice) -> Any:
    """A copy, in memory that belongs to the caller's stream and keeps no other result alive."""
    with waiting.callers_stream:
        own = finished_copy(product if part == slice(0, product.shape[1]) else product[:, part])
        return waiting.deliver(own) if waiting.deliver else own
