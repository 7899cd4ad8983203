"""Rows that a product needs and no worker holds: a worker reads them, and multiplies them once."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import Matrix
from gpucode.compute.devices import CPU, finished_copy
from gpucode.compute.tiles import Span
from gpucode.errors import WorkerError
from gpucode.master.loop import Master
from gpucode.master.peer import Shipment
from gpucode.protocol.messages import (
    Done,
    Failed,
    Form,
    Loaded,
    Multiply,
    Parcel,
    Reply,
    Unread,
    new_number,
)
from gpucode.sources.remote import Remote
from gpucode.worker.store import multiply_once

_LEAST_PATIENCE, _READS_OF_PATIENCE = 0.5, 3
"""Before a second worker is asked too."""
_LEAST_PATIENCE_IN_A_PRODUCT = 2e-3


class Errand(NamedTuple):
    span: Span
    only: NDArray[np.intp] | None = None
    right: Matrix | None = None
    """Transposed. Without one, or a task, the rows are only to be seen."""
    form: Form = "plain"
    sparse_result: bool = False
    exact: bool = False
    task: Callable[[Matrix], Any] | None = None

    @property
    def kind(self) -> Hashable:
        """Equal for those of a source's products that take about as long."""
        return self.only is None, self.task is None, self.form

    def order(self, key: int, number: int, data: Parcel) -> Multiply:
        return Multiply(key, number, data, *self[2:])


class Errands:
    """A job. A worker has one errand at a time, and one that is slow is given to another too.

    A worker that is known to be late gets an errand only once the others are late too.
    What no worker can multiply, the master does itself. `deliver(number, result)` takes each
    result as it comes, in place of `results`. `in_product` means that a product waits for them, so
    that they are slow as soon as they take several times as long as the latest did.
    """

    def __init__(
        self,
        master: Master,
        source: Remote,
        deliver: Callable[[int, Any], None] | None = None,
        *,
        in_product: bool = False,
    ) -> None:
        self._in_product = in_product
        self._master, self._roster, self._source = master, master.roster, source
        self.key = new_number()
        self.numbers = (self.key,)
        self.results: dict[int, Matrix] = {}
        self._deliver = deliver or self.results.__setitem__
        self.avoided: Collection[int] = ()
        """Workers that are known to be late."""
        self._open: dict[int, Errand] = {}
        self._asked_at: dict[int, list[float]] = {}
        self._busy: dict[int, int] = {}
        self._busy_since: dict[int, float] = {}
        self._have_answered: set[int] = set()
        self._errors: dict[int, str] = {}

    def add(self, number: int, errand: Errand) -> None:
        if errand.right is not None:  # A late worker may read it after the caller has it back.
            errand = errand._replace(right=finished_copy(CPU.adopt(errand.right)))
        self._open[number], self._asked_at[number] = errand, []

    def run(self, errands: Sequence[Errand]) -> None:
        for number, errand in enumerate(errands):
            self.add(number, errand)
        try:
            self._master.run(self)
        finally:
            self.close()

    def cancel(self, number: int) -> None:
        self._open.pop(number, None)

    def close(self) -> None:
        if self._asked_at:
            self._roster.drop(self.key)

    def take(self, worker: int, reply: Reply, now: float) -> None:
        if worker in self._errors or (number := self._busy.get(worker)) is None:
            return
        match reply:
            case Done() if reply.results is not None and number in self._open:
                kind = self._open.pop(number).kind
                self._source.errand_seconds[kind] = now - self._busy_since[worker]
                self._deliver(number, reply.results)
            case Failed(error=error) | Loaded(error=str(error)):
                self._errors[worker] = error
                del self._busy[worker]
            case Loaded():
                self._have_answered.add(worker)
                self._open.pop(self._busy.pop(worker), None)

    def advance(self) -> float | None:
        if not self._open:
            return None
        roster, now, due = self._roster, perf_counter(), math.inf
        if error := roster.unreadable.get(self.key):
            raise error
        able = [worker for worker in roster.alive if worker not in self._errors]
        if not able:
            self._do_alone(next(iter(self._open)))
            return now
        late = set(filter(self._is_late, able))
        idle = [worker for worker in able if worker not in self._busy]
        idle.sort(key=lambda w: (w in late, roster.reads_out(w), w), reverse=True)
        at_work = {self._busy[worker] for worker in able if worker in self._busy}
        for number in sorted(self._open, key=at_work.__contains__):
            if not idle:
                break
            asked_at, patience = self._asked_at[number], self._patience(self._open[number])
            again_at = now
            if number in at_work:
                again_at = asked_at[-1] + patience * len(asked_at)
            elif idle[-1] in late and (on_time := set(able) - late):
                again_at = max(self._busy_since[worker] for worker in on_time) + patience
            if now >= again_at:
                asked_at.append(now)
                self._busy_since[idle[-1]] = now
                self._send(idle.pop(), number)
                again_at = now + patience
            due = min(due, again_at)
        return due

    def _is_late(self, worker: int) -> bool:
        roster = self._roster
        return worker not in self._have_answered and (
            worker in self.avoided or roster.is_behind(worker) or roster.owes_an_old_read(worker)
        )

    def _patience(self, errand: Errand) -> float:
        source = self._source
        if self._in_product:
            usual = source.errand_seconds.get(errand.kind, source.longest_read)
            return max(_LEAST_PATIENCE_IN_A_PRODUCT, _READS_OF_PATIENCE * usual)
        return max(_LEAST_PATIENCE, _READS_OF_PATIENCE * source.longest_read)

    def _send(self, worker: int, number: int) -> None:
        errand = self._open[number]
        rows = Unread(self._source.attach.key, errand.span, errand.only)
        order = errand.order(self.key, number, rows)
        self._busy[worker] = number
        self._roster.let_read(worker, self.key, self._source)
        self._roster.ship(worker, Shipment(self.key, iter([order]), background=False))

    def _do_alone(self, number: int) -> None:
        errand = self._open.pop(number)
        if errand.right is None and errand.task is None and self._errors:
            raise WorkerError(f"no worker can read the matrix: {self._errors.popitem()[1]}")
        order = errand.order(self.key, number, self._source.rows(*errand.span, errand.only))
        if order.has_result:
            self._deliver(number, multiply_once(order, self._master.transport.backend_beside(None)))


def run_errands(
    master: Master,
    source: Remote,
    errands: Sequence[Errand],
    avoided: Collection[int] = (),
    *,
    in_product: bool = False,
) -> list[Any]:
    """The results in order, on the host."""
    job = Errands(master, source, in_product=in_product)
    job.avoided = avoided
    job.run(errands)
    return [job.results[number] for number in sorted(job.results)]


def read_on_workers(
    master: Master,
    source: Remote,
    errands: Sequence[Errand],
    deliver: Callable[[int, Any], None] | None = None,
) -> None:
    """For a source that is not placed, and that the workers forget afterwards."""
    with master:
        try:
            master.turn(0)
            Errands(master, source, deliver).run(errands)
        finally:
            master.roster.drop(source.attach.key)
