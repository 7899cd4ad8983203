"""A worker: keeps its blocks, runs its subtasks in order, and reports each as it ends.

It never waits. Whoever drives it passes orders to `receive` and calls `step` when it is due, so
the same logic runs on a thread, in the master's polling loop and under MPI.
"""

import math
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from gpucode.compute.arrays import Array, Matrix
from gpucode.compute.backend import LARGEST_GROUP, Backend, Batch, Group
from gpucode.runtime import profiling
from gpucode.runtime.messages import (
    Blocks,
    Done,
    Drop,
    Failed,
    Load,
    Loaded,
    Order,
    Reply,
    Run,
    Skip,
    Slab,
    Stop,
    Stopped,
    Unreceived,
)
from gpucode.runtime.store import Store

NOW, IDLE = 0.0, math.inf

# Library calls cannot be cancelled, and two keep a GPU busy.
_MOST_QUEUED = 2
# After a run's quiet time. A GPU ends small subtasks faster than the master takes in messages.
_SECONDS_BETWEEN_REPORTS = 0.5e-3


@dataclass(slots=True)
class _Assignment:
    run: Run
    to_start: tuple[int, ...]
    right: Matrix | None = None
    started: int = 0
    pause_end: float | None = None


@dataclass(slots=True)
class _Started:
    run: Run
    subtasks: tuple[int, ...]
    row_bounds: list[int]
    batch: Batch
    began: float
    quiet_until: float
    ranges: profiling.SubtaskRanges | None
    reported: int = 0
    report_at: float | None = None


class _BrokenOperandError(Exception):
    """Carries the traceback of the load that failed."""


class Worker:
    def __init__(self, index: int, backend: Backend, send: Callable[[Reply], None]) -> None:
        self._name = f"worker {index}"
        self._backend = backend
        self._send = send
        self._stores: defaultdict[int, Store] = defaultdict(lambda: Store(backend))
        self._slabs: deque[Slab] = deque()
        self._job = -1
        self._trim_due = False
        self._assignments: deque[_Assignment] = deque()
        self._running: deque[_Started] = deque()
        self._cancelled: list[Batch] = []

    def receive(self, order: Order) -> None:
        match order:
            case Run():
                self._job = order.job
                self._assignments.append(_Assignment(order, order.subtasks))
            case Stop():
                self._abandon_job()
                self._send(Stopped(order.job))
            case Skip():
                self._skip(order.subtasks)
            case Blocks():
                self._load(order)
            case Slab():
                self._slabs.append(order)
            case Unreceived(is_load=True):
                self._stores[order.number].error = order.error
                self._send(Loaded(order.number, error=order.error))
            case Unreceived():
                self._abandon_job()
                self._send(Failed(order.number, order.error))
            case Drop():
                self._stores.pop(order.key, None)
                for slab in [slab for slab in self._slabs if slab.key == order.key]:
                    self._send(Loaded(slab.key))
                self._slabs = deque(slab for slab in self._slabs if slab.key != order.key)
                self._trim_due |= order.for_good

    def step(self) -> float:
        """Do one piece of work. Returns the `perf_counter` time at which the next is due."""
        try:
            if self._cancelled:
                self._cancelled = [batch for batch in self._cancelled if not batch.is_over()]
            if self._trim_due and not self._cancelled:
                self._trim_due = False
                self._backend.trim()
            if self._running:
                self._running[0].batch.advance()
                self._report()
            due = self._start_next() if self._assignments else IDLE
            if self._running:
                due = min(due, self._running[0].report_at or NOW)
        except Exception as error:
            broken = isinstance(error, _BrokenOperandError)
            self._abandon_job()
            self._send(Failed(self._job, str(error) if broken else traceback.format_exc()))
            return NOW
        if due != NOW and self._slabs:
            # Encoding fills the time in which no subtask can run.
            self._load(self._slabs.popleft())
            return NOW
        return NOW if self._cancelled else due

    def close(self) -> None:
        """Stop, and wait until the device has let go of our memory."""
        self._abandon_job()
        self._backend.synchronize()
        self._cancelled.clear()
        self._stores.clear()

    def _load(self, load: Load) -> None:
        store, began = self._stores[load.key], perf_counter()
        try:
            if isinstance(load, Blocks):
                store.keep(load)
            elif store.error is None:
                with profiling.phase("encode"):
                    store.encode(load)
        except Exception:
            store.error = traceback.format_exc()
        seconds = perf_counter() - began if isinstance(load, Slab) else 0.0
        self._send(Loaded(load.key, seconds, store.error))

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
            self._cancelled.append(started.batch)

    def _start_next(self) -> float:
        assignment = self._assignments[0]
        run = assignment.run
        paced = run.pauses is not None or run.slowdown != 1
        runs_ahead = self._backend.is_asynchronous and not paced
        if len(self._running) + len(self._cancelled) >= (_MOST_QUEUED if runs_ahead else 1):
            return IDLE
        first = assignment.to_start[0]
        left = self._factor(run.left, run.left_factors[first])
        right = self._right_factor(assignment, first)
        if left is None or right is None:
            return IDLE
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
        batch = self._backend.start(group, right, out)
        started = _Started(
            run, subtasks, group.row_bounds, batch, began, began + run.quiet_seconds, ranges
        )
        self._running.append(started)
        self._report()
        return NOW

    def _group(self, run: Run, offered: tuple[int, ...], right: Matrix) -> Group:
        """The first of these subtasks, and those after it that can start in the same call."""
        store, first = self._stores[run.left], offered[0]
        purpose = (offered, type(right), right.shape)
        remembered = store.groups.get(first)
        if remembered and remembered[0] == purpose:
            return remembered[1]
        lefts = []
        for subtask in offered:
            left = store.factors.get(run.left_factors[subtask])
            if left is None or run.right_factors[subtask] != run.right_factors[first]:
                break
            lefts.append(left)
        group = self._backend.group(lefts, right, exact=run.exact)
        if len(lefts) == len(offered):
            store.groups[first] = (purpose, group)
        return group

    def _factor(self, key: int, factor: int) -> Matrix | None:
        store = self._stores.get(key)
        if store is None:
            return None
        matrix = store.factors.get(factor)
        if matrix is None and store.error:
            raise _BrokenOperandError(store.error)
        return matrix

    def _right_factor(self, assignment: _Assignment, subtask: int) -> Matrix | None:
        run = assignment.run
        if isinstance(run.right, int):
            return self._factor(run.right, run.right_factors[subtask])
        if assignment.right is None:
            assignment.right = self._backend.adopt(run.right)
        return assignment.right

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
            self._send(Done(run.job, started.subtasks[first:last], results))
            if not is_whole:
                return
            self._running.popleft()
