"""What the engines whose workers have processes of their own, MPI and Dask, have in common."""

from collections.abc import Iterable
from typing import NamedTuple

from gpucode.compute.backend import Backend
from gpucode.compute.devices import CPU
from gpucode.protocol.messages import LONGEST_ROUND_BYTES, Part, RoundPlan
from gpucode.transports.embedded.host import Embedded
from gpucode.worker.round_work import RoundWork

START_SECONDS = 20.0
"""How long a new cluster waits without word from any of its workers."""
LACKS_ITS_BLOCKS = "the worker does not hold its blocks"


class Prepare(NamedTuple):
    """The plan of a round, with this worker's part alone. `Drop(number)` ends it."""

    number: int
    plan: RoundPlan

    @classmethod
    def of(cls, number: int, plan: RoundPlan, part: Part) -> "Prepare":
        """The master narrows x, and the worker is number 0 in its own process."""
        terms, width = plan.right_shape
        shape = (terms if part.columns is None else len(part.columns), width)
        own = part._replace(worker=0, columns=None)
        return cls(number, plan._replace(parts=[own], right_shape=shape, whole=None))

    def work_on(self, local: Embedded) -> RoundWork | None:
        return local.work_for(self.plan, self.plan.parts)


def suits_a_round(plan: RoundPlan, masters_device: Backend) -> bool:
    """A round goes through the host, which for a master with a GPU is a detour."""
    return plan.vector_bytes <= LONGEST_ROUND_BYTES if masters_device is CPU else plan.is_small


def share_of_cores(cores: frozenset[int], neighbours: Iterable[frozenset[int]]) -> int:
    """The BLAS threads for a process, given the cores of each worker on its host."""
    sharing = sum(not cores.isdisjoint(theirs) for theirs in neighbours)
    return max(1, len(cores) // max(1, sharing))
