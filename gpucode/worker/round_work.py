"""One device's blocks of a round, multiplied in as few calls as the device allows."""

import traceback
from collections.abc import Iterator, Sequence

from gpucode.compute.arrays import Array
from gpucode.compute.backend import LARGEST_GROUP, Backend, Batch, Group
from gpucode.compute.devices import CPU
from gpucode.compute.pending import Pending
from gpucode.compute.terms import Left

MOST_QUEUED = 2
"""Library calls cannot be cancelled, and two keep a GPU busy."""


class RoundWork:
    """For right operands of one shape. The results are stacked in the order of the blocks.

    With `adds_up`, the blocks are terms and the result is their sum.
    """

    def __init__(
        self, backend: Backend, blocks: Sequence[Left], *, exact: bool, adds_up: bool = False
    ) -> None:
        self.backend = backend
        self._stacked_rows = sum(block.shape[0] for block in blocks)
        self.rows = blocks[0].shape[0] if adds_up else self._stacked_rows
        self._adds_up = self.rows < self._stacked_rows
        self._blocks = [block for block in blocks if block.shape[0]]
        self._exact = exact
        self._calls: list[tuple[Group, slice]] = []
        self._batches: list[Batch] = []
        self._is_cancelled = False
        self._steps: Iterator[None] = iter(())
        self.result: Array | None = None
        self.error: str | None = None

    def multiply(self, right: Array, out: Array) -> None:
        """Set `out` to the blocks times `right.T`, and wait for it."""
        backend = self.backend
        stack = out
        if self._adds_up:
            stack = backend.empty((self._stacked_rows, right.shape[0]), right.dtype)
        in_use = [
            backend.start(group, right, stack[rows]) for group, rows in self._calls_for(right)
        ]
        if self._adds_up:
            with backend.active():
                stack.reshape(-1, *out.shape).sum(axis=0, out=out)
        backend.synchronize()
        del in_use

    def begin(self, right: Array) -> None:
        """The same on a GPU, without ever waiting: call `step` until it returns True."""
        self.result, self.error, self._is_cancelled = None, None, False
        self._steps = self._multiply_in_steps(right)

    def step(self) -> bool:
        """Once it is over there is a `result` on the host, or an `error`, unless cancelled."""
        try:
            return next(self._steps, True) or False
        except Exception:
            self.error = traceback.format_exc()
            self.abandon()
            return True

    def abandon(self) -> None:
        """Its memory is freed once the device has let go of it."""
        self.cancel()
        self.backend.release([Pending((self._steps, self._batches))])
        self._steps, self._batches = iter(()), []

    def _multiply_in_steps(self, right: Array) -> Iterator[None]:
        backend = self.backend
        if not backend.holds(right):
            copying = backend.start_copy(right, backend.name)
            while not copying.is_over():
                yield
            right = copying.result
        while not backend.trimming.is_over():
            yield
        out = backend.empty((self._stacked_rows, right.shape[0]), right.dtype)
        for group, rows in self._calls_for(right):
            if not self._is_cancelled:
                self._batches.append(backend.submit(group, right, out[rows]))
            yield from self._await_all_but(MOST_QUEUED - 1)
        yield from self._await_all_but(0)
        if self._is_cancelled:
            return
        copying = backend.start_copy(out, "cpu")
        while not copying.is_over():
            yield
        self.result = copying.result
        if self._adds_up:  # On the host, since loading a kernel for it would wait.
            with CPU.active():
                self.result = self.result.reshape(-1, self.rows, right.shape[0]).sum(axis=0)

    def cancel(self) -> None:
        self._is_cancelled = True
        for batch in self._batches:
            batch.cancel()

    def _await_all_but(self, count: int) -> Iterator[None]:
        while len(self._batches) > count:
            batch = self._batches[0]
            if batch.finished() == batch.count or (self._is_cancelled and batch.is_over()):
                self._batches.pop(0)
            else:
                yield

    def _calls_for(self, right: Array) -> list[tuple[Group, slice]]:
        if not self._calls:
            # A CPU runs a group only while it is stepped, and gains nothing from one.
            most = LARGEST_GROUP if self.backend.is_asynchronous else 1
            calls, blocks, top = [], self._blocks, 0
            while blocks:
                group = self.backend.group(blocks[:most], right, exact=self._exact)
                calls.append((group, slice(top, top := top + group.row_bounds[-1])))
                blocks = blocks[len(group.lefts) :]
            self._calls = calls
        return self._calls
