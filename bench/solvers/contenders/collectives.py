"""Hand-written mpi4py: every rank holds a share of the rows and runs the solver."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
from algorithms import Vector
from mpi4py import MPI
from problems import SHARDS_PER_WORKER, Problem, read

from contenders.ranks import WORLD, Ranks
from contenders.row_blocks import Parts, RowBlocks, Step


class _Share(RowBlocks):
    def __init__(self, problem: Problem) -> None:
        shards, self._rows = problem.share(WORLD.rank)
        self._block, self._counts = read(shards), np.diff(problem.cuts[::SHARDS_PER_WORKER])
        WORLD.Barrier()

    def spread(self, u: Vector) -> Vector:
        return u[self._rows]

    def round(self, step: Step, x: Vector, u: Vector) -> Parts:
        rows, term = step(self._block, x, u)
        if len(term):
            WORLD.Allreduce(MPI.IN_PLACE, term)
        return rows, term

    def times(self, x: Vector) -> Vector:
        rows, whole = super().times(x), np.empty(self._counts.sum())
        WORLD.Allgatherv(rows, [whole, self._counts])
        return whole


class _Workers(Ranks):
    def place(self, problem: Problem) -> nullcontext[_Share]:
        return nullcontext(_Share(problem))


@contextmanager
def workers(_: None) -> Iterator[_Workers]:
    yield _Workers()
