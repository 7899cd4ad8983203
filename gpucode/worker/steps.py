"""A worker: keeps its blocks, runs its subtasks in order, and reports each as it ends.

It never waits, not even for its own device. Whoever drives it passes orders to `receive` and calls
`step` when it is due, so the same logic runs on a thread, in the master's loop and under MPI.
"""

import traceback
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from time import perf_counter
from weakref import WeakValueDictionary

import numpy as np

from gpucode.compute import profiling
from gpucode.compute.arrays import Array, Matrix
from gpucode.compute.backend import LARGEST_GROUP, Backend, Batch, Group
from gpucode.compute.pending import Pending
from gpucode.compute.terms import Left, Term
from gpucode.protocol.messages import (
    Attach,
    Blocks,
    Done,
    Drop,
    Failed,
    Keep,
    Lost,
    Multiply,
    Order,
    Ping,
    Pong,
    Reply,
    Run,
    Skip,
    Slab,
    Stop,
    Stopped,
    Survey,
    Unreceived,
)
from gpucode.worker.intake import IDLE, NOW, Intake
from gpucode.worker.outbox import Outbox
from gpucode.worker.round_work import MOST_QUEUED
from gpucode.worker.store import Copies

_NOTHING = np.empty(0)

# After a run's quiet time. A GPU ends small subtasks faster than the master takes in messages.
_SECONDS_BETWEEN_REPORTS = 0.5e-3


@dataclass(slots=True)
class _Assignment:
    run: Run
    to_start: tuple[int, ...]
    started: int = 0
    pause_end: float | None = None
    began: float = 0.0


@dataclass(slots=True)
class _Started:
    run: Run
    subtasks: tuple[int, ...]
    row_bounds: list[int]
    batch: Batch
    began: float
    run_began: float
    quiet_until: float
    ranges: profiling.SubtaskRanges | None
    reported: int = 0
    report_at: float | None = None


class _BrokenOperandError(Exception):
    """Carries the traceback of the load that failed."""


class Worker:
    """Workers on one device are given the same `copies`, so that nothing is uploaded twice."""

    def __init__(
        self,
        index: int,
        backend: Backend,
        send: Callable[[Reply], None],
        copies: Copies | None = None,
    ) -> None:
        self._name = f"worker {index}"
        self._backend = backend
        self._send = send
        self._outbox = Outbox(send)
        self._copies = copies = WeakValueDictionary() if copies is None else copies
        self._intake = Intake(self._name, backend, send, self._outbox, copies)
        self._stores = self._intake.stores
        self._job = -1
        self._right: Pending[Matrix] | None = None
        """The copy of the small operand that came with the job."""
        self._right_name: Hashable = None
        self._trim_due = self._is_lost = False
        self._assignments: deque[_Assignment] = deque()
        self._running: deque[_Started] = deque()
        self._abandoned: list[Pending] = []

    def receive(self, order: Order) -> None:
        if self._is_lost:
            return
        match order:
            case Run():
                if order.job != self._job:
                    self._job, self._right = order.job, None
                self._assignments.append(_Assignment(order, order.subtasks))
            case Stop():
                self._abandon_job()
                self._outbox.add_after(
                    Stopped(order.job), [*self._abandoned, self._backend.trimming]
                )
            case Skip():
                self._skip(order.subtasks)
            case Attach():
                self._intake.attach(order)
            case Blocks() | Slab() | Keep() | Multiply() | Survey():
                self._intake.receive(order)
            case Unreceived() if self._give_up_if_failed():
                pass
            case Unreceived(is_load=True):
                self._intake.refuse(order.number, order.error)
            case Unreceived():
                self._abandon_job()
                self._send(Failed(order.number, order.error))
            case Drop():
                self._intake.drop(order.key)
                self._trim_due |= order.for_good
            case Ping() if not self._give_up_if_failed():
                self._outbox.add_after(
                    Pong(), [self._backend.start_copy(_NOTHING, self._backend.name)]
                )

    def factors(self, key: int, factors: Sequence[int]) -> list[Matrix] | None:
        """None unless it holds them all. Any thread may ask."""
        store = self._stores.get(key)
        if store is None or not all(factor in store.factors for factor in factors):
            return None
        return store.joined(factors)

    def terms(self, key: int, blocks: Sequence[int]) -> list[Term] | None:
        """As `factors`."""
        store = self._stores.get(key)
        if store is None or not all(block in store.terms for block in blocks):
            return None
        return [store.terms[block] for block in blocks]

    def step(self) -> float:
        """Do one piece of work. Returns the `perf_counter` time at which the next is due."""
        try:
            if self._outbox:
                self._outbox.send_ready()
            if self._abandoned:
                self._abandoned = [work for work in self._abandoned if not work.is_over()]
            if self._trim_due and not self._abandoned:
                self._trim_due = False
                self._backend.trim()
            if self._running:
                self._running[0].batch.advance()
                self._report()
            due = self._start_next() if self._assignments else IDLE
            if self._running:
                due = min(due, self._running[0].report_at or NOW)
        except Exception as error:
            self._abandon_job()
            if not self._give_up_if_failed():
                broken = isinstance(error, _BrokenOperandError)
                self._send(Failed(self._job, str(error) if broken else traceback.format_exc()))
            return NOW
        if due != NOW and self._intake:
            # Encoding fills the time in which no subtask can run.
            due = min(due, self._intake.step())
        return NOW if self._abandoned or self._outbox else due

    def close(self) -> None:
        """Stop. Our memory is freed once the device has let go of it."""
        self._abandon_job()
        self._intake.close()
        self._outbox.clear()
        abandoned, self._abandoned = self._abandoned, []
        if abandoned:
            self._backend.release(abandoned)
        if self._trim_due:
            self._trim_due = False
            self._backend.trim()

    def _give_up_if_failed(self) -> bool:
        try:
            self._backend.check()
        except RuntimeError as error:
            self._is_lost = True
            self.close()
            self._send(Lost(str(error)))
        return self._is_lost

    def _skip(self, subtasks: tuple[int, ...]) -> None:
        for assignment in list(self._assignments):
            if assignment.to_start[0] in subtasks:
                assignment.pause_end = None
            assignment.to_start = tuple(k for k in assignment.to_start if k not in subtasks)
        self._assignments = deque(each for each in self._assignments if each.to_start)

    def _abandon_job(self) -> None:
        self._assignments.clear()
        while self._running:
            started = self._running.popleft()
            started.batch.cancel()
            if started.ranges:
                started.ranges.close()
            self._abandoned.append(started.batch)
        self._abandoned += self._outbox.withdraw_results()
        if self._right:
            self._abandoned.append(self._right)
            self._right = None

    def _start_next(self) -> float:
        assignment = self._assignments[0]
        run = assignment.run
        paced = run.pauses is not None or run.slowdown != 1
        runs_ahead = self._backend.is_asynchronous and not paced
        queued = len(self._running)
        if self._abandoned:
            queued += sum(isinstance(work, Batch) for work in self._abandoned)
        if queued >= (MOST_QUEUED if runs_ahead else 1):
            return IDLE
        if not self._backend.trimming.is_over():
            return NOW
        first = assignment.to_start[0]
        left = self._factor(run.left, run.left_factors[first])
        if isinstance(run.right, int):
            right = self._factor(run.right, run.right_factors[first])
        elif (right := self._on_device(run, run.right)) is None:
            return NOW
        if left is None or right is None:
            return IDLE
        assignment.began = assignment.began or perf_counter()
        if run.pauses is not None:
            if assignment.pause_end is None:
                assignment.pause_end = perf_counter() + run.pauses[assignment.started]
            if perf_counter() < assignment.pause_end:
                return assignment.pause_end
            assignment.pause_end = None

        # What has started cannot be skipped, so a group has to save calls or messages.
        in_groups = runs_ahead or (run.quiet_seconds and not paced)
        offered = assignment.to_start[: LARGEST_GROUP if in_groups else 1]
        group = self._group(run, offered, right)
        subtasks = offered[: len(group.lefts)]
        assignment.to_start = assignment.to_start[len(subtasks) :]
        assignment.started += len(subtasks)
        if not assignment.to_start:
            self._assignments.popleft()

        out = self._space_for_results(run, first, group.row_bounds[-1], right)
        began, ranges = perf_counter(), profiling.subtask_ranges(self._name, subtasks)
        batch = self._backend.submit(group, right, out)
        started = _Started(
            run,
            subtasks,
            group.row_bounds,
            batch,
            began,
            assignment.began,
            began + run.quiet_seconds,
            ranges,
        )
        self._running.append(started)
        self._report()
        return NOW

    def _group(self, run: Run, offered: tuple[int, ...], right: Matrix) -> Group:
        """The first of these subtasks, and those after it that can start in the same call."""
        store, first = self._stores[run.left], offered[0]
        purpose = (offered, type(right), right.shape, run.spans)
        remembered = store.groups.get((first, run.form))
        if remembered and remembered[0] == purpose:
            return remembered[1]
        lefts: list[Left] = []
        held, factors = store.factors if run.form == "plain" else store.terms, run.left_factors
        for subtask in offered:
            left = held.get(factors[subtask])
            if left is None or run.right_factors[subtask] != run.right_factors[first]:
                break
            if run.target and factors[subtask] != factors[first] + len(lefts):
                offered = offered[: len(lefts)]  # Its place is not below theirs.
                break
            if run.spans:
                left = store.terms[factors[subtask]].over(run.spans[subtask])
            lefts.append(left)
        group = self._backend.group(lefts, right, exact=run.exact)
        if len(lefts) == len(offered):
            store.groups[first, run.form] = (purpose, group)
        return group

    def _factor(self, key: int, factor: int) -> Matrix | None:
        store = self._stores.get(key)
        if store is None:
            return None
        matrix = store.factors.get(factor)
        if matrix is None and store.error:
            raise _BrokenOperandError(store.error)
        return matrix

    def _on_device(self, run: Run, right: Matrix) -> Matrix | None:
        """The operand that came with a `Run`; None while it is being copied."""
        backend = self._backend
        if backend.holds(right):
            return right
        name = (run.job, self._name, run.subtasks) if run.spans else run.job
        if self._right is None or name != self._right_name:
            self._abandoned += [self._right] if self._right else []
            self._right = self._copies.get(name) or backend.start_copy(right, backend.name)
            self._copies[name], self._right_name = self._right, name
        return self._right.result if self._right.is_over() else None

    def _space_for_results(self, run: Run, first: int, height: int, right: Matrix) -> Array | None:
        if run.sparse_result:
            return None
        if run.target is None:
            return self._backend.empty((height, right.shape[0]), right.dtype)
        top = run.target.row_bounds[run.left_factors[first]]
        left = run.target.column_bounds[run.right_factors[first]]
        return run.target.array[top : top + height, left : left + right.shape[0]]

    def _report(self) -> None:
        while self._running:
            started = self._running[0]
            run, first, last = started.run, started.reported, started.batch.finished()
            if last == first:
                return
            now, is_whole = perf_counter(), last == len(started.subtasks)
            if run.slowdown != 1:
                if started.report_at is None:
                    started.report_at = started.began + run.slowdown * (now - started.began)
                if now < started.report_at:
                    return
            if started.ranges:
                started.ranges.advance_to(last)
            if not is_whole and now < started.quiet_until:
                return
            results = None if run.target else started.batch.result
            if results is not None and last - first < len(started.subtasks):
                results = results[started.row_bounds[first] : started.row_bounds[last]]
            started.reported = last
            if run.quiet_seconds:
                started.quiet_until = now + _SECONDS_BETWEEN_REPORTS
            done = Done(run.job, started.subtasks[first:last], results, now - started.run_began)
            if results is None or run.results_to in (None, self._backend.name):
                self._send(done)
            else:
                self._outbox.add_results(done, self._backend.start_copy(results, run.results_to))
            if not is_whole:
                return
            self._running.popleft()
