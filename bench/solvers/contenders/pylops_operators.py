"""PyLops-MPI: its operators and distributed arrays, and its own conjugate gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
from algorithms import TOLERANCE, Matrix, Note, Vector
from problems import RIDGE, Problem, read
from pylops import MatrixMult
from pylops_mpi import DistributedArray, MPILinearOperator, MPIVStack, Partition
from pylops_mpi.optimization.cls_basic import CG

from contenders.ranks import WORLD, Ranks


def _everywhere(x: Vector) -> DistributedArray:
    """The safe partition would broadcast on every assignment what all ranks have already."""
    return DistributedArray(len(x), partition=Partition.UNSAFE_BROADCAST, local_array=x)


class _Square(MPILinearOperator):
    """`MPIVStack` takes a whole vector and gives a scattered one, but CG needs both alike."""

    def __init__(self, times: Callable[[Vector], Vector], size: int) -> None:
        super().__init__(shape=(size, size), dtype=np.float64)
        self._times = times

    def _matvec(self, x: DistributedArray) -> DistributedArray:
        return _everywhere(self._times(x.asarray()))


class _Stack(Matrix):
    def __init__(self, problem: Problem) -> None:
        shards, self._rows = problem.share(WORLD.rank)
        self._stack = MPIVStack([MatrixMult(read(shards))])

    def spread(self, u: Vector) -> Vector:
        return u[self._rows]

    def _scattered(self, u: Vector) -> DistributedArray:
        stack = self._stack
        return DistributedArray(stack.shape[0], local_shapes=stack.local_shapes_n, local_array=u)

    def times(self, x: Vector) -> Vector:
        return self._stack.matvec(_everywhere(x)).asarray()

    def adjoint(self, u: Vector) -> Vector:
        return self._stack.rmatvec(self._scattered(u)).asarray()

    def gram(self, x: Vector) -> Vector:
        return self._stack.rmatvec(self._stack.matvec(_everywhere(x))).asarray()

    def bidiagonal(self, x: Vector, u: Vector) -> tuple[Vector, Vector, float]:
        w = self._stack.matvec(_everywhere(x))
        w[:] -= u
        return w.local_array, self._stack.rmatvec(w).asarray(), float(w.norm())

    def cg(self, b: Vector, note: Note) -> Vector:
        return _solve(self.times, b, note)

    def ridge(self, b: Vector, note: Note) -> Vector:
        return _solve(lambda x: self.gram(x) + RIDGE * x, self.adjoint(self.spread(b)), note)


def _solve(times: Callable[[Vector], Vector], b: Vector, note: Note) -> Vector:
    solver, first = CG(_Square(times, len(b))), np.linalg.norm(b)
    solver.callback = lambda _: note(solver.cost[-1] / first)
    start, tolerance = _everywhere(np.zeros_like(b)), (TOLERANCE * first) ** 2
    return solver.solve(_everywhere(b), start, niter=10**6, tol=tolerance)[0].asarray()


class _Workers(Ranks):
    def place(self, problem: Problem) -> nullcontext[_Stack]:
        return nullcontext(_Stack(problem))


@contextmanager
def workers(_: None) -> Iterator[_Workers]:
    yield _Workers()
