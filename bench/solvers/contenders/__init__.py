"""The ways to run a solver. Each has a module here, whose `workers` starts or joins its workers."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import NamedTuple

from algorithms import Matrix
from problems import Problem


class Contender(NamedTuple):
    title: str
    module: str
    start: str
    """By "gpucode run", "dask", "mpiexec with a master", or "mpiexec" with workers alone."""
    needs: str
    placing: str


CONTENDERS = {
    "gpucode": Contender(
        "gpucode",
        "coded",
        "gpucode run",
        "mpi4py",
        "`cluster.operator(pattern)` under `gpucode run -n`, with default settings. Each worker "
        "reads its rows and those that it needs to cover for others. The call may return before "
        "the slowest have finished.",
    ),
    "mpi4py": Contender(
        "mpi4py",
        "collectives",
        "mpiexec",
        "mpi4py",
        "Each rank reads its own shards, and all meet at a barrier. An iteration is then one "
        "allgather or one allreduce.",
    ),
    "dask": Contender(
        "Dask",
        "dask_tasks",
        "dask",
        "distributed",
        "Each worker reads its own shards into one chunk, which stays in its memory. An iteration "
        "is then one graph, with one task for each chunk.",
    ),
    "pylops": Contender(
        "PyLops-MPI",
        "pylops_operators",
        "mpiexec",
        "pylops_mpi",
        "Each rank reads its own shards, and together they make an `MPIVStack`. CG is PyLops-MPI's "
        "own. It has no LSMR or PageRank, so those are the suite's, on its operator.",
    ),
    "copies": Contender(
        "Speculative copies",
        "speculative",
        "mpiexec with a master",
        "mpi4py",
        "Every worker reads all of A, and solving starts once more than half have done so. Idle "
        "workers then get the next shard, or a copy of one that is late.",
    ),
    "gpucode-dask": Contender(
        "gpucode on Dask",
        "coded",
        "dask",
        "distributed",
        "The same call as under MPI, in a `Cluster(client=client)`.",
    ),
}


class Workers(ABC):
    """What a module's `workers(client)` yields. Only jobs on Dask have a client."""

    leads = True
    """Whether this is the process that keeps the log."""
    pids: list[int]

    @abstractmethod
    def place(self, problem: Problem) -> AbstractContextManager[Matrix | None]:
        """None on a process that only serves."""
