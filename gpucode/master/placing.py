"""Waiting until most workers have their blocks. Stragglers get theirs later."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import TYPE_CHECKING

from gpucode.errors import WorkerError, log
from gpucode.launch.environment import errors_go_to_a_terminal
from gpucode.master.layout import Layout
from gpucode.master.loop import Master
from gpucode.master.roster import Roster
from gpucode.master.shipping import load_decoding
from gpucode.protocol.messages import Loaded, Reply
from gpucode.protocol.quorum import LEAST_SECONDS_TO_LOSE, Quorum

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BEFORE_THE_BAR, _SECONDS_BETWEEN_FRAMES = 0.5, 0.1
_SECONDS_BEFORE_LOADING = 0.02
"""Of silence. Workers are then loading their own kernels, or reading slowly."""


def await_placing(master: Master, layout: Layout, rows: int) -> dict[int, str]:
    """The workers are taking in so many `rows` in all. Returns the errors of those that failed."""
    with ExitStack() as cleanup:
        is_shown = log.isEnabledFor(logging.WARNING) and errors_go_to_a_terminal()
        bar = _Bar(layout.left.source.shape, rows, cleanup) if is_shown else None
        master.run(placing := _Placing(master.roster, layout, bar))
    return placing.errors


def still_loading(roster: Roster, layout: Layout) -> list[int]:
    """The live workers that do not have all of it yet."""
    return [w for w in roster.alive if roster.is_loading(w, layout.left.key)]


class _Placing:
    def __init__(self, roster: Roster, layout: Layout, bar: "_Bar | None") -> None:
        self._roster, self._layout, self._bar = roster, layout, bar
        self.numbers = (layout.left.key,)
        self.errors: dict[int, str] = {}
        # Reading takes as long as it takes. The roster finds out who is no longer at it.
        stall = math.inf if layout.left.source.is_remote else LEAST_SECONDS_TO_LOSE
        self._quorum = Quorum(len(layout.members), stall)
        self._has_progressed = True
        self._rows = 0
        self._heard_at = perf_counter()
        self._has_kernels = not (layout.left.source.is_remote and layout.schedule.has_mixes)

    def take(self, worker: int, reply: Reply, now: float) -> None:
        if isinstance(reply, Loaded):
            self._has_progressed = True
            self._rows, self._heard_at = self._rows + reply.rows, now
            if reply.error:
                self.errors[worker] = reply.error

    def advance(self) -> float | None:
        due = self._await_quorum()
        if due is None or self._has_kernels or self._quorum.is_half_done:
            return due
        if perf_counter() < (load_at := self._heard_at + _SECONDS_BEFORE_LOADING):
            return min(due, load_at)
        load_decoding(self._layout.left.source.dtype)  # Or the first late worker would cost that.
        self._has_kernels = True
        return due

    def _await_quorum(self) -> float | None:
        roster, members = self._roster, self._layout.members
        if self._bar:
            self._bar.show(self._rows)
        if error := roster.unreadable.get(self._layout.left.key):
            raise error
        if len(self.errors) == len(members):
            raise WorkerError.of_every_worker(self.errors.popitem()[1])
        loading = still_loading(roster, self._layout)
        if any(map(roster.is_compiling, loading)):
            self._has_progressed = True
            return math.inf
        if self._has_progressed:
            self._quorum.note_progress(len(members) - len(loading))
        self._has_progressed, left = False, self._quorum.seconds_left()
        if not left or all(map(roster.is_behind, loading)):
            return None
        return perf_counter() + left


class _Bar:
    """It appears only if placing takes a while, and leaves no trace."""

    def __init__(self, shape: tuple[int, int], total: int, cleanup: ExitStack) -> None:
        self._title = f"placing {shape[0]:,} × {shape[1]:,}"
        self._total, self._cleanup = total, cleanup
        self._progress: Progress | None = None
        self._frame_at = perf_counter() + _SECONDS_BEFORE_THE_BAR

    def show(self, done: int) -> None:
        if (now := perf_counter()) >= self._frame_at:
            self._frame_at = now + _SECONDS_BETWEEN_FRAMES
            self._progress = self._progress or self._cleanup.enter_context(self._open())
            self._progress.update(self._progress.task_ids[0], completed=done, refresh=True)

    @contextmanager
    def _open(self) -> Iterator["Progress"]:
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True, force_terminal=True)
        with Progress(
            console=console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as progress:
            progress.add_task(self._title, total=self._total)
            yield progress
