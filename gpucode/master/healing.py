"""Keeping a source on the workers: placing it, and moving blocks as workers and speeds change.

Each layout has a key of its own. A successor shares with the current one whatever stays where it
is, so only the difference travels, and products use the current one until that has arrived.
"""

import math
from collections import Counter, defaultdict
from functools import partial
from time import perf_counter

from gpucode.errors import WorkerError, log
from gpucode.master.arranging import Arranger
from gpucode.master.errands import Errand, run_errands
from gpucode.master.layout import Layout, RowBlocks
from gpucode.master.loop import Master
from gpucode.master.placing import await_placing, still_loading
from gpucode.master.prepared import Routes
from gpucode.master.shipping import Shipper
from gpucode.master.summed_routes import SummedRoutes
from gpucode.protocol.arrangement import Arrangement
from gpucode.protocol.messages import Form
from gpucode.protocol.probation import Probation
from gpucode.protocol.shares import Speeds
from gpucode.sources.base import Source
from gpucode.sources.remote import Remote

_FIRST_RETRY, _LONGEST_RETRY, _LONGEST_BAR = 0.5, 60.0, 600.0
"""Seconds after a failure to load. Each further failure doubles the wait."""
_MOST_TRIES_AT_ONCE = 3
_USABLE_ROOM = 0.8
_SUMS: tuple[Form, ...] = ("transposed", "gram")


class Upkeep:
    """Use it inside the master's session. It has no `routes` until there has been a worker."""

    def __init__(
        self, master: Master, source: Source, arranger: Arranger, *, exact: bool, heals: bool
    ) -> None:
        self._master, self._roster = master, master.roster
        self.source, self._arranger, self._exact, self._heals = source, arranger, exact, heals
        self.first_code = arranger.first_code
        self.routes: Routes | None = None
        self.routes_by_form: dict[Form, Routes] = {}
        self.blocks = RowBlocks(source, arranger.first_code.blocks[0])
        self._both_ways = False
        self._successor: Layout | None = None
        self._retry = _retries()
        self._barred: defaultdict[int, Probation] = defaultdict(partial(_retries, _LONGEST_BAR))
        self._failed_before: set[int] = set()
        self._wear: dict[int, int] = {}
        self._successors_wear: dict[int, int] = {}
        members = (self._wanted(perf_counter()) if heals else ()) or arranger.first_workers
        try:
            if members:
                self._place(self._arrange(members), members)
        except BaseException:
            self.close()
            raise

    @property
    def nbytes(self) -> int:
        if self.routes is None:
            return 0
        layout = self.routes.layout
        return layout.nbytes + self._roster.extra_bytes(layout.members, layout.left.key)

    def place_both_ways(self) -> None:
        """Add the plain copies that sums over the blocks need, and wait for them."""
        if self._both_ways:
            return
        self._discard_successor()
        self._both_ways = True
        try:
            if self.routes:
                layout = self.routes.layout
                self._place(self._arranger.for_sums(layout.arrangement), layout.members)
        except BaseException:
            self._discard_successor()
            self._both_ways = "gram" in self.routes_by_form
            raise

    def heal(self, now: float) -> None:
        """Between products."""
        if self.routes and not self._heals:
            return
        wanted, layout = self._wanted(now), self.routes.layout if self.routes else None
        if successor := self._successor:
            is_whole = layout and not self._roster.failed_to_load(layout.left.key)
            if layout and is_whole and wanted == layout.members != successor.members:
                self._discard_successor()
            else:
                self._follow(successor, now)
        elif wanted and self._retry.is_over(now) and self._needs_a_change(wanted):
            try:
                self._begin(self._arrange(wanted), wanted, background=True)
            except MemoryError:
                self._retry.begin(now)

    def close(self) -> None:
        self._discard_successor()
        self._discard_layout()
        if isinstance(self.source, Remote):
            self._roster.drop(self.source.attach.key)

    def _wanted(self, now: float) -> tuple[int, ...]:
        """The workers that should hold the matrix."""
        roster, members = self._roster, self.routes.layout.member_of if self.routes else {}
        admitted = set(roster.admitted(now))
        barred = {worker for worker, wait in self._barred.items() if not wait.is_over(now)}
        wanted = [w for w in roster.alive if (w in members or w in admitted) and w not in barred]
        wanted.sort(key=lambda worker: worker not in members)
        blocks = len(self.blocks.heights)
        return tuple(sorted(wanted and self._arranger.members_among(tuple(wanted), blocks)))

    def _needs_a_change(self, wanted: tuple[int, ...]) -> bool:
        if self.routes is None:
            return True
        layout = self.routes.layout
        if wanted != layout.members or self._roster.failed_to_load(layout.left.key):
            return True
        if self._arranger.is_given:
            return False
        paces = self.routes.speeds.lasting(layout.schedule.leads, lambda: self._limits(wanted))
        if paces:
            self._arranger.paces = dict(zip(wanted, paces, strict=True))
        return paces is not None

    def _arrange(self, members: tuple[int, ...]) -> Arrangement:
        held = None
        if self.routes:
            layout = self.routes.layout
            held = dict(zip(layout.members, layout.arrangement.holdings, strict=True))
        blocks, limits = len(self.blocks.heights), self._limits(members)
        return self._arranger.arrange(members, blocks, held, limits, both_ways=self._both_ways)

    def _limits(self, members: tuple[int, ...]) -> list[float]:
        """The most blocks that each has the memory to own."""
        if self.routes is None:
            return [math.inf] * len(members)
        layout, roster = self.routes.layout, self._roster
        block_bytes = max(1, layout.nbytes / len(self.blocks.heights))  # With its share of cover.
        sharing = Counter(map(roster.hardware, members))
        limits = []
        for worker in members:
            room, member = roster.room(worker), layout.member_of.get(worker)
            owned = 0 if member is None else layout.schedule.leads[member]
            spare = math.inf if room is None else room / sharing[roster.hardware(worker)]
            limits.append(owned + _USABLE_ROOM * spare / block_bytes)
        return limits

    def _holds_all(self, worker: int) -> bool:
        """Of its part in the current layout."""
        if self.routes is None or worker not in self.routes.layout.member_of:
            return False
        key, roster = self.blocks.key, self._roster
        return not (roster.has_failed(worker, key) or roster.is_loading(worker, key))

    def _begin(
        self, arrangement: Arrangement, members: tuple[int, ...], *, background: bool
    ) -> int:
        """Ship a successor. Returns the rows that its members will take in."""
        master, source = self._master, self.source
        current = self.routes.layout if self.routes else None
        keeps_blocks = arrangement.code.blocks[0] == len(self.blocks.heights)
        earlier = [current if keeps_blocks and self._holds_all(w) else None for w in members]
        narrow = [
            old.columns[old.member_of[worker]] is not None if old else master.transport.narrows
            for worker, old in zip(members, earlier, strict=True)
        ]
        layout = Layout(
            source,
            arrangement,
            members,
            narrow=narrow,
            resident=True,
            exact=self._exact,
            both_ways=self._both_ways,
            subtasks_as_planned=self._arranger.first_code.subtasks,
        )
        if master.transport.shares_memory:
            needed = self._bytes_to_add(layout, current if keeps_blocks else None)
            master.backend.require(needed, "placing the operator")
        self._successor, shipper = layout, Shipper(master, layout.left, background=background)
        total, self._successors_wear = 0, {}
        for worker, old in zip(members, earlier, strict=True):
            wear = self._wear.get(worker, 0)
            rows, self._successors_wear[worker] = shipper.ship_holding(layout, worker, old, wear)
            total += rows
        return total

    def _bytes_to_add(self, layout: Layout, current: Layout | None) -> int:
        """On the master's device, where workers use a dense matrix's plain blocks in place."""
        source, is_beside = self.source, self.source.lies_on(self._master.backend)
        if is_beside and not source.sparse:
            return layout.bytes_in_dense_mixes - (current.bytes_in_dense_mixes if current else 0)
        return layout.nbytes - (current.nbytes if current else source.nbytes * is_beside)

    def _place(self, arrangement: Arrangement, members: tuple[int, ...]) -> None:
        left_out: list[int] = []
        for tries_left in reversed(range(_MOST_TRIES_AT_ONCE)):
            rows = self._begin(arrangement, members, background=False)
            assert self._successor
            errors = await_placing(self._master, self._successor, rows)
            # To switch would spoil what these hold now, so the others take their blocks first.
            if not (failed := list(filter(self._holds_all, errors))):
                break
            self._discard_successor()
            members = tuple(w for w in members if w not in errors and w in self._roster.alive)
            if not (tries_left and members and self._heals):
                raise WorkerError(
                    f"worker {failed[0]} could not take in more blocks:\n{errors[failed[0]]}"
                )
            arrangement, left_out = self._arrange(members), [*left_out, *errors]
        for worker in left_out:
            self._barred[worker].begin(perf_counter())
        self._switch()
        if isinstance(source := self.source, Remote):
            # Rows that nobody can read should show now, and not in some later product.
            spans = map(self.blocks.span, range(len(self.blocks.heights)))
            unseen = [Errand(s) for s in spans if not source.ledger.is_seen[slice(*s)].all()]
            assert self.routes
            late = still_loading(self._roster, self.routes.layout)
            run_errands(self._master, source, unseen, {*errors, *late})

    def _follow(self, successor: Layout, now: float) -> None:
        if failed := self._roster.failed_to_load(successor.left.key):
            # The current layout still works, which a new one with a hole in it might not.
            members = set(filter(self._holds_all, failed))
            again_at = now + self._retry.begin(now) if members else now
            for worker in failed:
                if worker not in members or worker in self._failed_before:
                    self._barred[worker].begin(again_at)
            self._failed_before |= members
            self._discard_successor()
        elif not still_loading(self._roster, successor):
            is_rebalanced = self.routes and self.routes.layout.members == successor.members
            is_rebalanced = is_rebalanced and all(map(self._holds_all, successor.members))
            self._switch()
            self._retry, self._failed_before = _retries(), set()
            what = "a {} × {} operator".format(*self.source.shape)
            if is_rebalanced:
                shares = " ".join(map(str, successor.schedule.leads))
                log.warning("%s follows its workers' speeds, with %s blocks", what, shares)
            else:
                log.warning("%s is healed, on %d workers", what, len(successor.members))

    def _switch(self) -> None:
        assert self._successor
        self._discard_layout()
        layout, speeds = self._successor, Speeds()
        self.routes, self.blocks = Routes(self._master, layout, speeds), layout.left
        self.routes_by_form = {"plain": self.routes}
        for form in _SUMS if layout.is_both_ways else ():
            self.routes_by_form[form] = SummedRoutes(self._master, layout, speeds, form)
        self._successor, self._wear = None, self._successors_wear

    def _discard_layout(self) -> None:
        for routes in self.routes_by_form.values():
            routes.close()
        if self.routes:
            self._roster.drop(self.blocks.key, for_good=True)

    def _discard_successor(self) -> None:
        if self._successor:
            self._roster.drop(self._successor.left.key, for_good=True)
        self._successor = None


def _retries(longest: float = _LONGEST_RETRY) -> Probation:
    return Probation(_FIRST_RETRY, longest, first_is_free=False)
