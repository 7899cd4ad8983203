"""Dynamic scheduling with speculative copies, in mpi4py. Every worker holds all of A."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

import numpy as np
from algorithms import Vector
from mpi4py import MPI
from problems import Problem, read

from contenders.ranks import WORLD, Ranks
from contenders.row_blocks import STEPS, Parts, RowBlocks, Step, combine
from gpucode.transports.base import Backoff, rest

_LATE = 1.5
"""A task is copied once it has taken so many times the median of the recent ones."""
_END = -1


class _Task(NamedTuple):
    round: int
    block: int
    began: float
    requests: list[MPI.Request]
    """The last receives the reply: the number of rows, the rows, and the term."""


def _wait(is_done: Callable[[], object]) -> None:
    """Polls as gpucode's ranks do, since to spin would starve the ranks that share the core."""
    backoff = Backoff()
    while not is_done():
        rest(backoff.interval())


def _serve(problem: Problem) -> None:
    blocks = [read([shard]) for shard in problem.shards]
    order, x = np.empty(3 + problem.shape[0]), np.empty(problem.shape[1])
    reply, status = np.zeros(1), MPI.Status()
    while True:
        _wait(WORLD.Isend(reply, 0).Test)
        request = WORLD.Irecv(order, 0)
        _wait(lambda request=request: request.Test(status))
        step, block, x_follows = map(int, order[:3])
        if step == _END:
            return
        if x_follows:
            _wait(WORLD.Irecv(x, 0).Test)
        rows, term = STEPS[step](blocks[block], x, order[3 : status.Get_count(MPI.DOUBLE)])
        reply = np.concatenate([[len(rows)], rows, term])


class _Scheduler(RowBlocks):
    def __init__(self, problem: Problem) -> None:
        self._cuts, self._round, self._durations = problem.cuts, 0, deque([1.0], maxlen=25)
        self._replies = {rank: np.empty(2 + sum(problem.shape)) for rank in range(1, WORLD.size)}
        self._idle: deque[int] = deque()
        self._busy = {
            rank: _Task(0, 0, 0.0, [WORLD.Irecv(reply, rank)])
            for rank, reply in self._replies.items()
        }
        _wait(lambda: self._collect({}) or len(self._idle) > len(self._busy))

    def round(self, step: Step, x: Vector, u: Vector) -> Parts:
        self._round += 1
        blocks, results, have_x = range(len(self._cuts) - 1), {}, set()
        fresh, started, x = deque(blocks), {}, x.copy()  # A slow link may send it much later.

        def hand_out() -> bool:
            late = time.monotonic() - _LATE * median(self._durations) if not fresh else 0
            waiting = fresh or deque(b for b in blocks if b not in results and started[b] < late)
            was_sent = False
            while self._idle and waiting:
                rank, block = self._idle.popleft(), waiting.popleft()
                head = STEPS.index(step), block, rank not in have_x
                order = np.concatenate([head, u[self._cuts[block] : self._cuts[block + 1]]])
                requests = [WORLD.Isend(order, rank)]
                if rank not in have_x:
                    requests.append(WORLD.Isend(x, rank))
                requests.append(WORLD.Irecv(self._replies[rank], rank))
                have_x.add(rank)
                started[block], was_sent = time.monotonic(), True
                self._busy[rank] = _Task(self._round, block, started[block], requests)
            return was_sent

        while len(results) < len(blocks):
            _wait(lambda: hand_out() or self._collect(results))
        return combine([results[block] for block in blocks])

    def _collect(self, results: dict[int, Parts]) -> int:
        """Takes in the replies that have come, and counts those of this round."""
        before, status = len(results), MPI.Status()
        for rank, task in list(self._busy.items()):
            try:
                if not task.requests[-1].Test(status):
                    continue
                MPI.Request.Waitall(task.requests)
            except MPI.Exception:  # The worker has died. Its block is copied like any late one.
                del self._busy[rank]
                continue
            del self._busy[rank]
            self._idle.append(rank)
            if task.round == self._round > 0:
                reply = self._replies[rank][: status.Get_count(MPI.DOUBLE)].copy()
                rows, term = reply[1 : 1 + int(reply[0])], reply[1 + int(reply[0]) :]
                results[task.block] = rows, term
                self._durations.append(time.monotonic() - task.began)
        return len(results) - before

    def close(self) -> None:
        _wait(lambda: self._collect({}) == 0 and not self._busy)
        for rank in self._idle:
            WORLD.Send(np.array([_END, 0, 0], float), rank)


class _Workers(Ranks):
    def __init__(self) -> None:
        super().__init__()
        del self.pids[0]

    @contextmanager
    def place(self, problem: Problem) -> Iterator[_Scheduler | None]:
        if not self.leads:
            yield _serve(problem)
            return
        scheduler = _Scheduler(problem)
        yield scheduler
        scheduler.close()


@contextmanager
def workers(_: None) -> Iterator[_Workers]:
    yield _Workers()
