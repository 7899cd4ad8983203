"""The master's decisions about one product. No I/O and no clock: events go in, actions come out.

The rules:

1. Finish as soon as the results determine every block within the amplification limit.
2. Workers start on their *lead*, the plain blocks that they own. Where spare work costs others
   time, the rest is held back until the leads fall behind the pace that they had set.
3. A copy of a block that has arrived is skipped. The policy may put the most needed ones first.
4. A worker is *silent* once it has owed a result for longer than the patience, which follows
   the measured subtask times.
5. Recompute a block only if the workers that are neither silent nor lost cannot finish the job.
   Without safeguards there is no skipping, no patience and no recomputing.
"""

import math
from collections.abc import Iterable
from functools import cache, partial
from itertools import compress
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpucode.codes.decoding import SINGULAR, Solution
from gpucode.protocol.schedule import CODED, Schedule

PATIENCE_IN_SUBTASKS = 8
LEAST_PATIENCE = 0.25
"""Seconds. A busy operating system holds threads up for nearly this long."""
UNMEASURED_PATIENCE = 3.0
"""Seconds, before any result, and for a worker that is still taking in its blocks."""


class Policy(NamedTuple):
    limit: float = 100.0
    """The largest amplification that safeguards accept."""
    safeguards: bool = True
    hold_back: float | None = None
    """Seconds by which the leads must lag before the rest starts; None starts it unasked."""
    subtask_seconds: float | None = None
    """As measured on an earlier product of the same kind."""
    longest_subtask: float = 0.0
    """Seconds that a subtask of this size may well take, for the patience before any result."""
    reorders_copies: bool = False
    """Whether a worker starts with the copies that their owners would deliver last."""


class Assign(NamedTuple):
    worker: int
    subtasks: tuple[int, ...]


class Withdraw(NamedTuple):
    worker: int
    subtasks: tuple[int, ...]


class Recompute(NamedTuple):
    block: int


class Finish(NamedTuple):
    solutions: list[Solution]


class GiveUp(NamedTuple):
    """Without safeguards: nothing that can still arrive determines this block."""

    block: int


Action: TypeAlias = Assign | Withdraw | Recompute | Finish | GiveUp


@cache
def _assign_lead(worker: int, length: int) -> Assign:
    return Assign(worker, tuple(range(length)))


class Referee:
    """Report events with the `on_` methods, then call `decide`; call it again by `deadline`."""

    def __init__(
        self, schedule: Schedule, policy: Policy, now: float, empty_blocks: Iterable[int] = ()
    ) -> None:
        self.schedule = schedule
        self.deadline = now
        self.completed = [0] * schedule.workers
        self.subtask_seconds = policy.subtask_seconds
        self.loading: set[int] = set()
        """The workers that are still taking in blocks; the caller keeps it current."""

        self._policy = policy
        self._limit = policy.limit if policy.safeguards else SINGULAR
        self._start = now
        self._actions: list[Action] = []
        self._known = bytearray(schedule.block_count)
        self._known_flags = np.frombuffer(self._known, np.bool_)
        self._missing = [len(system.blocks) for system in schedule.systems]
        self._rows: list[list[int]] = [[] for _ in schedule.systems]
        self._short = len(schedule.systems)  # Systems with fewer rows than missing blocks.
        self._changed = set(range(len(schedule.systems)))
        self._solved: dict[int, Solution | None] = {}

        self._to_do = [set(range(count)) for count in schedule.counts]
        self._lead_left = list(schedule.leads)
        self._rest_assigned = [False] * schedule.workers
        self._heard = [now] * schedule.workers
        self._lost: set[int] = set()
        self._silent: set[int] = set()
        self._reachable = 0  # So many systems can be solved if nobody else falls silent.
        self._hope: tuple[NDArray[np.bool_], list[list[int]]] | None = None
        self._unfinished = schedule.workers
        self._received = 0
        self._pace = math.inf  # The fewest seconds per result at the end of any lead.
        self._review_at = now + LEAST_PATIENCE / 4
        self._skips = policy.safeguards and bool(schedule.copies)
        self._released = policy.hold_back is None or sum(schedule.leads) < schedule.block_count

        for block in empty_blocks:
            self.on_block(block)
        for worker, lead in enumerate(schedule.leads):
            if lead:
                self._actions.append(_assign_lead(worker, lead))
            if self._released:
                self._offer_rest(worker, now)

    def on_results(self, worker: int, subtasks: Iterable[int], now: float) -> None:
        """Repeated and reordered results do no harm."""
        self.on_sign_of_life(worker, now)
        if worker in self._silent:
            self._hope = None
        schedule, new = self.schedule, self._to_do[worker].intersection(subtasks)
        if not new:
            return
        self._strike_off(worker, new)
        blocks, lead = schedule.blocks[worker], schedule.leads[worker]
        for subtask in new:
            if subtask < lead:
                self._lead_left[worker] -= 1
            if blocks[subtask] != CODED:
                self.on_block(blocks[subtask])
            else:
                row = worker * schedule.subtasks + subtask
                system = schedule.system_of_row[row]
                self._rows[system].append(row)
                self._note_gain(system)

        self.completed[worker] += len(new)
        self._received += len(new)
        per_result = (now - self._start) / self._received
        # Counting the time of workers that have not reported yet removes the early ones' bias.
        self.subtask_seconds = per_result * (schedule.workers - len(self._lost) or 1)
        if not self._lead_left[worker]:
            self._pace = min(self._pace, per_result)
            self._offer_rest(worker, now)

    def on_block(self, block: int) -> None:
        """The master has this block, from a worker, by recomputing it, or because it is empty."""
        if not self._known[block]:
            self._known[block] = True
            system = self.schedule.system_of_block[block]
            self._missing[system] -= 1
            self._note_gain(system)
            if self._skips and self._released:
                self._skip_copies((block,))

    def on_sign_of_life(self, worker: int, now: float) -> None:
        self._heard[worker] = now

    def on_behind(self, worker: int, since: float) -> None:
        """The worker has not answered since a time before this product."""
        self._heard[worker] = since
        self._release(self._start)
        self._review_at = -math.inf

    def on_deadline_missed(self, now: float) -> None:
        """The leads have taken well over their usual time."""
        self._release(now)

    def on_lost(self, worker: int, now: float, first_subtask: int = 0) -> None:
        """The worker will deliver nothing from `first_subtask` on."""
        if not first_subtask:
            self._lost.add(worker)
        self._strike_off(worker, range(first_subtask, self.schedule.subtasks))
        self._reachable, self._hope = 0, None
        self._release(now)
        self._review_at = -math.inf

    @property
    def patience(self) -> float:
        if self.subtask_seconds is None:
            return max(UNMEASURED_PATIENCE, self._policy.longest_subtask)
        return max(LEAST_PATIENCE, PATIENCE_IN_SUBTASKS * self.subtask_seconds)

    @property
    def leads_are_complete(self) -> bool:
        return not any(self._lead_left)

    def late_workers(self) -> list[int]:
        """The workers that have not finished their own blocks."""
        return [worker for worker, left in enumerate(self._lead_left) if left]

    def is_busy(self, worker: int) -> bool:
        """Whether the worker may still hold subtasks that it was assigned."""
        return self._rest_assigned[worker] or self._lead_left[worker] > 0

    def decide(self, now: float) -> list[Action]:
        if not self._short and self._solve_all():
            return [Finish([solution for solution in self._solved.values() if solution])]
        if now >= self._release_time():
            self._release(now)
        if now >= self._review_at:
            self._review(now)
        self.deadline = min(self._review_at, self._release_time())
        actions, self._actions = self._actions, []
        return actions

    def _strike_off(self, worker: int, subtasks: Iterable[int]) -> None:
        to_do = self._to_do[worker]
        if to_do:
            to_do.difference_update(subtasks)
            if not to_do:
                self._unfinished -= 1
                if not self._unfinished:
                    self._review_at = -math.inf

    def _note_gain(self, system: int) -> None:
        self._changed.add(system)
        if len(self._rows[system]) == self._missing[system]:
            self._short -= 1

    def _skip_copies(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            for worker, subtask in self.schedule.copies.get(block, ()):
                if subtask in self._to_do[worker]:
                    self._strike_off(worker, (subtask,))
                    if self._rest_assigned[worker]:
                        self._actions.append(Withdraw(worker, (subtask,)))

    def _solve_all(self) -> bool:
        """Solve what has changed, starting with the systems that failed before."""
        if len(self._changed | self._solved.keys()) < len(self._missing):
            return False
        for index in sorted(self._changed, key=self._solved.__contains__):
            self._changed.remove(index)
            self._solved.pop(index, None)
            solution = None
            if self._missing[index]:
                system = self.schedule.systems[index]
                solution = system.solve(self._rows[index], self._known_flags, self._limit)
                if solution is None:
                    return False
            self._solved[index] = solution
        return True

    def _release_time(self) -> float:
        if self._released or self._policy.hold_back is None:
            return math.inf
        # Results come in bursts where workers take turns, so allow for half a round of them.
        expected = self._received + self.schedule.workers / 2
        return self._start + self._pace * expected + self._policy.hold_back

    def _release(self, now: float) -> None:
        if not self._released:
            self._released = True
            if self._skips:
                self._skip_copies(compress(range(len(self._known)), self._known))
            for worker in range(self.schedule.workers):
                self._offer_rest(worker, now)

    def _offer_rest(self, worker: int, now: float) -> None:
        # Most copies are known by the end of a lead, so waiting for it saves withdrawing them.
        too_early = not self._released or (self._skips and self._lead_left[worker])
        if too_early or self._rest_assigned[worker]:
            return
        lead = self.schedule.leads[worker]
        if rest := tuple(sorted(k for k in self._to_do[worker] if k >= lead)):
            if self._skips and self._policy.reorders_copies:
                rest = tuple(sorted(rest, key=partial(self._need_for, worker), reverse=True))
            self._rest_assigned[worker] = True
            self._actions.append(Assign(worker, rest))
            if not self._lead_left[worker]:
                self._heard[worker] = now

    def _need_for(self, worker: int, subtask: int) -> float:
        """When the block's owner would deliver it, as a multiple of the time so far."""
        found = self.schedule.owners.get(self.schedule.blocks[worker][subtask])
        if found is None or found[0] in self._lost:
            return math.inf
        owner, place = found
        return (place + 1) / (self.completed[owner] + 0.5)

    def _is_silent(self, worker: int, now: float) -> bool:
        patience = max(self.patience, UNMEASURED_PATIENCE if worker in self.loading else 0)
        return (
            self._policy.safeguards
            and self.is_busy(worker)
            and now > self._heard[worker] + patience
        )

    def _review(self, now: float) -> None:
        """Can those who still report finish the job? If not, name one block to make up for."""
        urgent = self._review_at == -math.inf
        self._review_at = now + min(self.patience, UNMEASURED_PATIENCE / 4) / 4
        owing = [worker for worker, to_do in enumerate(self._to_do) if to_do]
        silent = {worker for worker in owing if self._is_silent(worker, now)}
        if not silent <= self._silent:
            self._reachable = 0
        if silent != self._silent:
            self._silent, self._hope = silent, None
        if silent:
            self._release(now)
        elif not urgent:
            return
        block = self._unreachable_block(worker for worker in owing if worker not in silent)
        if block is not None:
            self._actions.append(Recompute(block) if self._policy.safeguards else GiveUp(block))
            self._review_at = -math.inf

    def _hope_for(self, reporting: Iterable[int]) -> tuple[NDArray[np.bool_], list[list[int]]]:
        """The blocks, and each system's rows, once these workers have done all that they owe."""
        schedule = self.schedule
        known = self._known_flags.copy()
        rows = [list(received) for received in self._rows]
        for worker in reporting:
            for subtask in self._to_do[worker]:
                if (block := schedule.blocks[worker][subtask]) != CODED:
                    known[block] = True
                else:
                    row = worker * schedule.subtasks + subtask
                    rows[schedule.system_of_row[row]].append(row)
        return known, rows

    def _unreachable_block(self, reporting: Iterable[int]) -> int | None:
        schedule = self.schedule
        known, rows = self._hope = self._hope or self._hope_for(reporting)
        known |= self._known_flags
        while self._reachable < len(schedule.systems):
            system, hoped = schedule.systems[self._reachable], rows[self._reachable]
            if not known[system.blocks].all() and not system.solve(hoped, known, self._limit):
                return system.least_determined(hoped, known)
            self._reachable += 1
        return None
