"""gpucode with its default settings, under MPI or on Dask."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from algorithms import Matrix, Vector
from problems import Problem

import gpucode
from contenders import Workers

if TYPE_CHECKING:
    from distributed import Client

_TOTALS = ("products", "blocks", "decoded", "recomputed", "bytes_sent")


class _Operator(Matrix):
    def __init__(self, cluster: gpucode.Cluster, problem: Problem) -> None:
        self._cluster, self._before = cluster, _totals(cluster)
        is_tall = problem.shape[0] > problem.shape[1]
        self.operator = cluster.operator(problem.pattern, transpose=is_tall)
        self._gram = self.operator.gram()

    def times(self, x: Vector) -> Vector:
        return self.operator @ x

    def adjoint(self, u: Vector) -> Vector:
        return self.operator.T @ u

    def gram(self, x: Vector) -> Vector:
        return self._gram @ x

    def bidiagonal(self, x: Vector, u: Vector) -> tuple[Vector, Vector, float]:
        w = self.times(x) - u
        return w, self.adjoint(w), np.linalg.norm(w)

    def details(self) -> dict[str, Any]:
        totals = dict(zip(_TOTALS, (_totals(self._cluster) - self._before).tolist(), strict=True))
        return totals | {"code": str(self._cluster.report.code), "bytes": self.operator.nbytes}


def _totals(cluster: gpucode.Cluster) -> np.ndarray:
    return np.array([getattr(cluster.history, name) for name in _TOTALS])


class _Workers(Workers):
    def __init__(self, cluster: gpucode.Cluster) -> None:
        self._cluster, self.pids = cluster, [worker.pid for worker in cluster.workers]

    @contextmanager
    def place(self, problem: Problem) -> Iterator[_Operator]:
        placed = _Operator(self._cluster, problem)
        with placed.operator:
            yield placed


@contextmanager
def workers(client: "Client | None") -> Iterator[_Workers]:
    with gpucode.Cluster(client and len(client.nthreads()), "cpu", client=client) as cluster:
        yield _Workers(cluster)
