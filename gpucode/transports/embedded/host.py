"""What the two ways of hosting workers in this process have in common."""

import os
import socket
from abc import abstractmethod
from collections.abc import Sequence, Sized

from gpucode.compute.arrays import Array
from gpucode.compute.backend import Backend
from gpucode.compute.terms import Left, Term
from gpucode.protocol.messages import Hello, Part, RoundPlan
from gpucode.transports.base import Round, Transport
from gpucode.worker.round_work import RoundWork
from gpucode.worker.steps import Worker
from gpucode.worker.store import in_form


def hello_from(backend: Backend) -> Hello:
    host = socket.gethostname()
    return Hello(host, os.getpid(), backend.name, f"{host}/{backend.hardware()}")


class Embedded(Transport):
    is_embedded = True
    _replies: Sized

    @property
    def has_replies(self) -> bool:
        """Whether `receive` has any to return."""
        return bool(self._replies)

    @abstractmethod
    def _worker(self, worker: int) -> Worker | None: ...

    @abstractmethod
    def _backend_for_rounds(self, worker: int) -> Backend:
        """On that worker's device."""

    def work_for(self, plan: RoundPlan, parts: Sequence[Part]) -> RoundWork | None:
        """Of workers on one device. None if one of them lacks its blocks."""
        backend = self._backend_for_rounds(parts[0].worker)
        if self.shares_memory and plan.whole is not None and backend.holds(plan.whole):
            return RoundWork(backend, [in_form(plan.whole, plan.form, backend)], exact=False)
        blocks: list[Left] = []
        for part in parts:
            if (worker := self._worker(part.worker)) is None:
                return None
            if (own := _lefts(worker, plan, part)) is None:
                return None
            blocks += own
        return RoundWork(backend, blocks, exact=plan.exact, adds_up=plan.adds_up)

    def prepare(self, plan: RoundPlan) -> Round | None:
        work = self.work_for(plan, plan.parts)
        return None if work is None else _InPlace(self.backend, work)


def _lefts(worker: Worker, plan: RoundPlan, part: Part) -> Sequence[Left] | None:
    if plan.form == "plain":
        return worker.factors(plan.key, part.factors)
    terms = worker.terms(plan.key, part.factors)
    return list(map(Term.over, terms, part.spans)) if terms and part.spans else terms


class _InPlace(Round):
    """All workers share the master's device, so one call stands for them all."""

    def __init__(self, backend: Backend, work: RoundWork) -> None:
        self._backend, self._work = backend, work

    def run(self, job: int, right: Array, deadline: float) -> Array:
        product = self._backend.empty((self._work.rows, right.shape[1]), right.dtype)
        self._backend.synchronize()  # The workers' stream does not wait for the caller's.
        self._work.multiply(right.T, product)
        return product
