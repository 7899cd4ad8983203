"""The two routes of a resident product, and the choice between them.

A *round* is one order and one answer for each worker, planned beforehand. If it misses its
deadline, the same product goes on under the referee, with the answers that have come. While a late
worker stays silent, rounds leave it out, and the others' answers include what makes up for it.
"""

from functools import partial
from time import perf_counter

from gpucode.codes import Code
from gpucode.codes.decoding import Solution
from gpucode.compute.arrays import Array, Matrix, is_sparse
from gpucode.compute.devices import CPU, backend_holding
from gpucode.master.assembly import Assembly
from gpucode.master.conclusion import conclude, noise_model
from gpucode.master.layout import Layout, RowBlocks
from gpucode.master.loop import Master
from gpucode.master.pace import Pace
from gpucode.master.product import Product
from gpucode.master.refereed import Begun, Refereed
from gpucode.master.request import Request
from gpucode.master.shipping import within_reach
from gpucode.protocol.cover import cover
from gpucode.protocol.messages import Done, Form, Part, RoundPlan, new_number
from gpucode.protocol.schedule import Schedule
from gpucode.protocol.shares import Speeds
from gpucode.report import Tally
from gpucode.sources.base import span_indices
from gpucode.sources.memory import InMemory
from gpucode.transports.base import Round

_MOST_KINDS_KEPT = 16
_NOBODY: frozenset[int] = frozenset()


class Prepared:
    def __init__(
        self,
        round_: Round,
        parts: list[Part],
        solutions: list[Solution],
        order: Array | None,
    ) -> None:
        self.order = order
        """Where each row, or each term, of the product is among the results; None if in order."""
        self.round, self.parts, self.solutions = round_, parts, solutions
        self.completed = {part.worker: len(part.subtasks) for part in parts}


class Routes:
    """Of one layout's products. Use it inside the master's session."""

    _form: Form = "plain"
    _adds_up = False

    def __init__(self, master: Master, layout: Layout, speeds: Speeds) -> None:
        self._master, self.layout, self.speeds = master, layout, speeds
        self._code, self._schedule = self._code_and_schedule()
        self._paces: dict[tuple[int, bool], Pace] = {}
        """By the width, and whether anyone is absent."""
        self._prepared: dict[tuple[int, frozenset[int]], Prepared | None] = {}
        """By the width, and who is absent. None where there can be no round."""
        self._subtask_seconds: dict[int, float | None] = {}
        self._late = self._late_once = _NOBODY
        schedule = self._schedule
        self._has_rounds = sum(schedule.leads) == schedule.block_count
        self._is_uncoded = sum(schedule.counts) == schedule.block_count

    def multiply(self, right: Matrix, request: Request) -> Matrix:
        # Without safeguards a scheme runs as published, and so starts its coded work unasked.
        may_wait = request.safeguards or self._is_uncoded
        if (
            not (self._has_rounds and may_wait)
            or request.stragglers is not None
            or is_sparse(right)
        ):
            return self._under_the_referee(right, request)
        absent = self._absent()
        pace = self._paces.get(kind := (right.shape[1], bool(absent))) or self._new_pace(kind)
        began = perf_counter()
        prepared = self._ready_round(right, request, absent, pace)
        if prepared is None:
            product = self._under_the_referee(right, request)
        else:
            product = self._by_round(prepared, right, request, pace.allowance, absent)
        pace.note(perf_counter() - began, by_round=prepared is not None)
        return product

    def close(self) -> None:
        while self._prepared:
            self._forget_the_oldest()

    def _code_and_schedule(self) -> tuple[Code, Schedule]:
        return self.layout.code, self.layout.schedule

    def _new_product(
        self, right: Matrix, request: Request, subtask_seconds: float | None, begun: Begun | None
    ) -> Refereed:
        return Product(self._master, self.layout, right, request, subtask_seconds, begun)

    def _by_round(
        self,
        prepared: Prepared,
        right: Array,
        request: Request,
        allowance: float,
        absent: frozenset[int],
    ) -> Matrix:
        job, report, began = new_number(), request.report, perf_counter()
        request.stopwatch.switch("compute")
        results = prepared.round.run(job, within_reach(self._master, right), began + allowance)
        report.bytes_sent += prepared.round.bytes_sent
        if results is None:
            return self._under_the_referee(right, request, Begun(job, began, prepared.parts))
        report.code, report.members = self._code, self.layout.members
        report.completed = Tally(len(self._master.roster), prepared.completed)
        seconds = perf_counter() - began
        report.arrivals = [(part.worker, part.subtasks, seconds) for part in prepared.parts]
        if absent:
            report.late = sorted(absent)
        return self._from_results(job, prepared, results, right, request)

    def _from_results(
        self, job: int, prepared: Prepared, results: Array, right: Array, request: Request
    ) -> Matrix:
        """Any absent worker's blocks are made up for from the coded results of the others."""
        if not request.report.late:
            return results if prepared.order is None else _reordered(results, prepared.order)
        layout, transport = self.layout, self._master.transport
        source = InMemory(within_reach(self._master, right).T)
        assembly = Assembly(self._master, layout.schedule, layout.left, RowBlocks(source, 1))
        for part in prepared.parts:
            done = Done(job, part.subtasks, results[slice(*part.rows)])
            assembly.add(layout.member_of[part.worker], done)
        accuracy = noise_model(layout, source, integers=request.integers)
        spare = partial(transport.backend_beside, prepared.parts[0].worker)
        return conclude(
            assembly, prepared.solutions, accuracy, request, spare, leads_are_complete=False
        )

    def _under_the_referee(
        self, right: Matrix, request: Request, begun: Begun | None = None
    ) -> Matrix:
        measured, width = self._subtask_seconds, right.shape[1]
        product = self._new_product(right, request, measured.get(width), begun)
        result = product.run()
        if len(measured) > _MOST_KINDS_KEPT:
            measured.clear()
        measured[width], late = product.subtask_seconds, frozenset(request.report.late)
        if product.paces is not None:
            self.speeds.note(product.paces, perf_counter())
        # Under the referee, someone is often late by mere chance.
        self._late, self._late_once = late if begun else late & self._late_once, late
        return result

    def _absent(self) -> frozenset[int]:
        """The members that are lost, or were late and have not been heard of since."""
        roster, members = self._master.roster, self.layout.members
        if self._late:
            self._late &= roster.owing
        if roster.alive == members:
            return self._late
        return self._late | (frozenset(members).difference(roster.alive))

    def _new_pace(self, kind: tuple[int, bool]) -> Pace:
        if len(self._paces) == _MOST_KINDS_KEPT:
            del self._paces[next(iter(self._paces))]
        pace = self._paces[kind] = Pace()
        return pace

    def _forget_the_oldest(self) -> None:
        if prepared := self._prepared.pop(next(iter(self._prepared))):
            prepared.round.close()

    def _ready_round(
        self, right: Array, request: Request, absent: frozenset[int], pace: Pace
    ) -> Prepared | None:
        """None if this product should start under the referee."""
        transport, roster = self._master.transport, self._master.roster
        if not (transport.rounds_always_win or pace.favours_a_round()):
            return None
        if absent and (transport.shares_memory or not request.safeguards):
            return None
        if roster.owing and not roster.keep_up(self.layout.member_of.keys() - absent):
            return None
        if (kind := (right.shape[1], absent)) not in self._prepared:
            key, present = self.layout.left.key, self.layout.member_of.keys() - absent
            if roster.failed_to_load(key) or any(roster.is_loading(w, key) for w in present):
                return None
            if len(self._prepared) == _MOST_KINDS_KEPT:
                self._forget_the_oldest()
            self._prepared[kind] = self._prepare(right, request, absent)
        prepared = self._prepared[kind]
        return prepared if prepared and prepared.round.is_ready() else None

    def _prepare(self, right: Array, request: Request, absent: frozenset[int]) -> Prepared | None:
        layout, schedule = self.layout, self._schedule
        limit = noise_model(layout, InMemory(right.T), integers=request.integers).limit
        chosen = cover(schedule, {layout.member_of[worker] for worker in absent}, limit)
        if chosen is None:
            return None
        parts = [
            Part(
                layout.members[m], ks, tuple(schedule.left[m].factors[k] for k in ks), (0, 0), None
            )
            for m, ks in chosen.subtasks.items()
        ]
        parts.sort(key=lambda part: part.factors)  # The leads in the order of their rows.
        parts, order = self._planned(parts, is_anyone_absent=bool(absent))
        key, exact, whole = layout.left.key, layout.is_exact, self._whole()
        plan = RoundPlan(
            key, parts, right.shape, right.dtype, exact, whole, self._form, self._adds_up
        )
        order = order if whole is None else None
        round_ = self._master.transport.prepare(plan)
        return None if round_ is None else Prepared(round_, parts, chosen.solutions, order)

    def _whole(self) -> Matrix | None:
        master, source = self._master, self.layout.left.source
        is_beside = master.transport.shares_memory and source.lies_on(master.backend)
        if is_beside and not (source.sparse or self.layout.is_exact):
            return source.rows(0, source.shape[0])
        return None

    def _planned(
        self, parts: list[Part], *, is_anyone_absent: bool
    ) -> tuple[list[Part], Array | None]:
        """The parts with their rows and columns, and the results' order."""
        layout, top = self.layout, 0
        for index, part in enumerate(parts):
            rows = top, (top := top + sum(map(layout.left.height, part.factors)))
            columns = layout.columns[layout.member_of[part.worker]]
            parts[index] = part._replace(
                rows=rows, columns=None if columns is None else CPU.adopt(columns)
            )
        blocks = [block for part in parts for block in part.factors]
        if is_anyone_absent or blocks == sorted(blocks):
            return parts, None
        return parts, span_indices(list(map(layout.left.span, blocks))).argsort()


def _reordered(results: Array, order: Array) -> Array:
    with (home := backend_holding(results)).active():
        return results[home.xp.asarray(order)]
