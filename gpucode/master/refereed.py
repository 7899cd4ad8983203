"""One product under the referee: its events go in, and what the referee decides is carried out."""

from abc import ABC, abstractmethod
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucode.codes.decoding import Solution
from gpucode.compute.arrays import Matrix
from gpucode.compute.backend import Backend
from gpucode.compute.devices import CPU
from gpucode.errors import GpucodeError, WorkerError
from gpucode.master import signals
from gpucode.master.errands import Errand, Errands
from gpucode.master.layout import Layout
from gpucode.master.loop import Master
from gpucode.master.request import Request
from gpucode.protocol.messages import (
    Done,
    Failed,
    Loaded,
    Lost,
    Part,
    Reply,
    Run,
    Skip,
    new_number,
)
from gpucode.protocol.policy import choose_policy
from gpucode.protocol.quorum import LEAST_SECONDS_TO_LOSE
from gpucode.protocol.referee import Action, Assign, Finish, GiveUp, Recompute, Referee, Withdraw
from gpucode.protocol.schedule import Schedule
from gpucode.protocol.shares import pooled
from gpucode.report import Tally
from gpucode.sources.remote import Remote

_QUIET_SHARE, _LEAST_QUIET, _MOST_QUIET = 0.75, 0.5e-3, 10e-3
"""No product ends before the first lead does, so until then its results need not be reported."""


class Begun(NamedTuple):
    """A round that has missed its deadline. Its answers still come from the transport."""

    job: int
    at: float
    parts: list[Part]


class Refereed(ABC):
    """Make and run it inside the master's session. Subclasses own the operands and the result.

    `subtask_seconds` are as measured on an earlier product of this width.
    """

    def __init__(
        self,
        master: Master,
        layout: Layout,
        schedule: Schedule,
        request: Request,
        width: int,
        subtask_seconds: float | None,
        begun: Begun | None = None,
    ) -> None:
        self._master, self._roster, self._layout = master, master.roster, layout
        self._request, self._report, self._begun = request, request.report, begun
        self._schedule, self._members, self._width = schedule, layout.members, width
        self._job = begun.job if begun else new_number()
        self._given = {part.worker: part.subtasks for part in begun.parts} if begun else {}
        self._left = layout.left
        source = self._left.source
        self._errands = (
            Errands(master, source, in_product=True) if isinstance(source, Remote) else None
        )
        self.numbers = [
            self._job,
            self._left.key,
            *(self._errands.numbers if self._errands else ()),
        ]
        self._large_operands = [self._left.key]
        """The keys of those that a worker gets extra time to take in."""
        self._errors: dict[int, str] = {}
        self._unheeded: set[int] = set()
        self._encode_seconds = [0.0] * len(self._members)
        self._lead_seconds = [0.0] * len(self._members)
        self._solutions: list[Solution] | None = None
        self._has_news = False
        self.subtask_seconds = subtask_seconds
        self.paces: NDArray[np.float64] | None = None
        """Each member's seconds for a block, if this product has shown them."""
        lead_seconds = (subtask_seconds or 0) * schedule.block_count / schedule.workers
        self._quiet_seconds = min(max(_QUIET_SHARE * lead_seconds, _LEAST_QUIET), _MOST_QUIET)
        self._draw_delays()

    @abstractmethod
    def run(self) -> Matrix: ...

    @abstractmethod
    def _supply(self, member: int, run: Run, stage: slice) -> Run:
        """Send what these subtasks need, and fill in the order's right side and its target."""

    @abstractmethod
    def _add(self, member: int, done: Done) -> None: ...

    @abstractmethod
    def _compute_here(self, block: int) -> None:
        """From rows that the master holds."""

    @abstractmethod
    def _errand_for(self, block: int) -> Errand: ...

    @abstractmethod
    def _put(self, block: int, result: Matrix) -> None:
        """An errand's."""

    @abstractmethod
    def _release_operands(self) -> None: ...

    @abstractmethod
    def _empty_blocks(self) -> list[int]: ...

    def _draw_delays(self) -> None:
        model, roster = self._request.stragglers, self._roster
        self._pauses = self._slowdowns = None
        if model is not None:
            # A healed layout may have other subtasks than the one that the model was made for.
            expected = self._layout.subtasks_as_planned
            pauses, slowdowns = model.draw(len(roster.seats), expected)
            steps = np.minimum(np.arange(self._schedule.subtasks), expected - 1)
            seats = list(map(roster.seat, self._members))
            self._pauses, self._slowdowns = pauses[seats][:, steps], slowdowns[seats]

    def _collect_results(self, limit: float) -> list[Solution]:
        """Until they determine the product, amplifying rounding by no more than `limit`."""
        if not self._begun:
            self._request.stopwatch.switch("compute")
        self._referee = referee = self._new_referee(limit)
        if self._begun:
            referee.on_deadline_missed(perf_counter())
        try:
            self._master.run(self)
        finally:
            self._end_job()
        for block, result in self._errands.results.items() if self._errands else ():
            self._put(block, result)
        self._learn_from(referee)
        assert self._solutions is not None
        return self._solutions

    def _working(self) -> AbstractContextManager[object]:
        return nullcontext() if self._request.in_background else self._master.transport.working()

    def _end_job(self) -> None:
        roster = self._roster
        for member, worker in enumerate(self._members):
            roster.end_job(
                worker,
                self._job,
                busy=self._referee.is_busy(member),
                patience=self._referee.patience,
            )
        if self._errands:
            self._errands.close()
        self._release_operands()

    def _let_go(self, *, is_right_borrowed: bool) -> None:
        """Of a one-off product's left operand, and of any memory that was only lent to us."""
        is_borrowed = is_right_borrowed
        if not self._layout.is_resident:
            self._roster.drop(self._left.key)
            is_borrowed |= self._left.source.is_borrowed
        if is_borrowed and self._master.transport.shares_memory:
            # The caller may unmap it once we return. Waiting for a subtask costs less than a copy.
            self._master.await_rest(self._members)

    def _new_referee(self, limit: float) -> Referee:
        roster, layout, source, now = self._roster, self._layout, self._left.source, perf_counter()
        entries = source.nbytes / source.dtype.itemsize
        policy = choose_policy(
            limit,
            safeguards=self._request.safeguards,
            resident=layout.is_resident,
            injected_delays=self._pauses is not None,
            on_gpu=self._master.backend is not CPU,
            subtask_work=entries * self._width / self._schedule.block_count,
            taking_turns=len(self._members) if roster.share_hardware(self._members) else 1,
            subtask_seconds=self.subtask_seconds,
            reorders_copies=layout.is_both_ways,
        )
        began = self._begun.at if self._begun else now
        referee = Referee(self._schedule, policy, began, empty_blocks=self._empty_blocks())

        for member, worker in enumerate(self._members):
            if roster.why_lost(worker) is not None:
                referee.on_lost(member, now)
            elif self._errands and roster.has_failed(worker, self._left.key):
                self._unheeded.add(member)  # It may hold other rows than the others saw.
                referee.on_lost(member, now)
            elif (since := roster.overdue_since(worker)) is not None:
                referee.on_behind(member, since)
        if self._pauses is not None and not self._request.safeguards:
            for member, subtask in np.argwhere(np.isinf(self._pauses)).tolist():
                referee.on_lost(member, now, subtask)
        return referee

    def advance(self) -> float | None:
        while self._has_news and self._request.progress:
            self._has_news = False
            signals.call_unheld(
                self._request.progress, self._completed().as_list(), self._schedule.block_count
            )
            self._master.turn(0)  # However long that took, it was not the workers' silence.
        referee, now = self._referee, perf_counter()
        if self._solutions is None:
            if now >= referee.deadline:
                self._check_on_members(now)
            for action in referee.decide(now):
                self._carry_out(action)
        errands_due = self._errands.advance() if self._errands else None
        if self._solutions is not None:
            return errands_due
        return referee.deadline if errands_due is None else min(referee.deadline, errands_due)

    def _check_on_members(self, now: float) -> None:
        roster, referee = self._roster, self._referee
        referee.loading = set()
        readers = [w for w in self._members if roster.reads_out(w)] if self._errands else []
        for worker in self._layout.member_of.keys() & {*roster.owing, *readers}:
            if any(roster.is_loading(worker, key) for key in self._large_operands):
                referee.loading.add(self._layout.member_of[worker])
            if roster.is_compiling(worker):
                referee.on_sign_of_life(self._layout.member_of[worker], now)
        if not self._request.safeguards:
            for worker in self._layout.member_of.keys() - roster.alive:
                referee.on_lost(self._layout.member_of[worker], now)

    def _carry_out(self, action: Action) -> None:
        match action:
            case Assign(member, subtasks):
                self._assign(member, subtasks)
            case Withdraw(member, subtasks):
                self._roster.instruct(self._members[member], Skip(self._job, subtasks))
            case Finish(solutions):
                self._solutions = solutions
            case Recompute(block):
                self._recompute(block)
                self._referee.on_block(block)
                self._report.recomputed += 1
            case GiveUp(block):
                raise GpucodeError(
                    f"the product can never finish: the workers that still answer cannot recover "
                    f"block {block} with {self._layout.code!r}, and safeguards=False forbids "
                    f"recomputing it. Subtasks received: {self._completed().as_list()}"
                    + "".join(f"\n{error}" for error in list(self._errors.values())[:1])
                )

    def _recompute(self, block: int) -> None:
        """The block counts as known from now on, and the product waits for it."""
        if self._errands:
            self._errands.avoided = [self._members[m] for m in self._referee.late_workers()]
            self._errands.add(block, self._errand_for(block))
        else:
            self._request.stopwatch.switch("recompute")
            self._compute_here(block)
            self._request.stopwatch.switch("compute")

    def _spare_device(self) -> Backend:
        """Where the master computes: beside the worker that has been quickest in this product."""
        alive, overdue, completed = (
            self._roster.alive,
            self._roster.overdue_since,
            Counter(self._completed().counts),
        )
        quickest = max(alive, key=lambda w: (completed[w], overdue(w) is None), default=None)
        # Without a result there is no sign that its device works, but only it has the same bits.
        if quickest is not None and not completed[quickest] and not self._layout.is_exact:
            quickest = None
        return self._master.transport.backend_beside(quickest)

    def _assign(self, member: int, subtasks: tuple[int, ...]) -> None:
        schedule, worker = self._schedule, self._members[member]
        if member in self._unheeded:
            return
        lead = schedule.leads[member]
        is_lead = subtasks[0] < lead
        stage = slice(0, lead) if is_lead else slice(lead, None)
        if given := self._given.get(worker):
            self._roster.note_in_job(worker)
            if not (subtasks := tuple(k for k in subtasks if k not in given)):
                return
        pauses, slowdown = None, 1.0
        if self._pauses is not None and self._slowdowns is not None:
            slowdown = float(self._slowdowns[member])
            if self._pauses[member].any():
                pauses = self._pauses[member, stage].tolist()
        run = Run(
            self._job,
            subtasks,
            self._left.key,
            schedule.left[member].factors,
            -1,
            (),
            pauses,
            slowdown,
            exact=self._layout.is_exact,
            quiet_seconds=self._quiet_seconds if is_lead else 0.0,
        )
        self._roster.instruct(worker, self._supply(member, run, stage))

    def take(self, worker: int, reply: Reply, now: float) -> None:
        if self._errands and reply[:1] == self._errands.numbers:
            self._errands.take(worker, reply, now)
            return
        if (member := self._layout.member_of.get(worker)) is None or member in self._unheeded:
            return
        match reply:
            case Done():
                self._add(member, reply)
                if reply.subtasks[-1] < self._schedule.leads[member]:
                    self._lead_seconds[member] = reply.seconds / (reply.subtasks[-1] + 1)
                if self._errands:
                    for subtask in reply.subtasks:
                        self._errands.cancel(self._schedule.blocks[member][subtask])
                self._referee.on_results(member, reply.subtasks, now)
                since_start = now - self._request.stopwatch.began
                self._report.arrivals.append((worker, reply.subtasks, since_start))
                self._has_news = True
            case Loaded():
                self._encode_seconds[member] += reply.encode_seconds
                self._referee.on_sign_of_life(member, now)
            case Failed():
                self._errors[member] = reply.error
                self._unheeded.add(member)
                if len(self._errors) == len(self._members):
                    raise WorkerError.of_every_worker(reply.error)
                self._referee.on_lost(member, now)
            case Lost():
                self._referee.on_lost(member, now)

    def _completed(self) -> Tally:
        counts = dict(zip(self._members, self._referee.completed, strict=True))
        return Tally(len(self._roster), counts)

    def _learn_from(self, referee: Referee) -> None:
        self._report.completed, self._report.members = self._completed(), self._members
        self._report.encode_seconds = max(self._encode_seconds)
        self._report.late = [self._members[member] for member in referee.late_workers()]
        self.subtask_seconds = referee.subtask_seconds
        self._roster.seconds_to_lose = max(LEAST_SECONDS_TO_LOSE, referee.patience)
        if self._layout.is_resident and not self._begun:
            self.paces = self._paces()

    def _paces(self) -> NDArray[np.float64] | None:
        roster, members = self._roster, self._members
        if self._errors or not set(members) <= set(roster.alive):
            return None
        is_injected = self._pauses is not None  # Such delays stand for devices of their own.
        hardware = list(map(roster.hardware, members))
        if not is_injected and len(set(hardware)) == 1:
            return None
        # Without a result, a worker takes at least as long for a block as this product took.
        seconds = perf_counter() - self._request.stopwatch.began
        paces = np.array([pace or seconds for pace in self._lead_seconds])
        return paces if is_injected else pooled(paces, hardware)
