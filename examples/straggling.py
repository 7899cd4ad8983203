"""Shared by several examples: runs a solver with one slow worker, first uncoded and then coded."""

import time

import numpy as np

import gpucode
from gpucode import codes
from gpucode.stragglers import Delays

U = 5  # Blocks per worker.


def with_and_without_coding(A, solve):
    """Prints the two times of `solve(operator)`, and returns its coded result."""
    with gpucode.Cluster() as cluster:
        n = len(cluster.workers)
        # A subtask takes 1 ms, but 5 ms on the last worker.
        cluster.stragglers = Delays(np.where(np.arange(n)[:, None] == n - 1, 0.005, 0.001))
        # Mixes of sparse blocks are denser than the blocks, so those get plain copies.
        coded = codes.default(n, U) if isinstance(A, np.ndarray) else codes.replication(n, U, U)
        for name, code in (("uncoded", codes.uncoded(n, U)), ("coded", coded)):
            with cluster.operator(A, code, transpose=True) as operator:
                began = time.perf_counter()
                result = solve(operator)
                print(f"{name:>8}: {time.perf_counter() - began:.2f} s on {n} workers")
    return result
