"""What the baselines under MPI share."""

import os

from mpi4py import MPI

from contenders import Workers

WORLD = MPI.COMM_WORLD


class Ranks(Workers):
    def __init__(self) -> None:
        self.leads, self.pids = WORLD.rank == 0, WORLD.allgather(os.getpid())
