"""Sums over the blocks as rounds, and under the referee that takes a late round over."""

import numpy as np
import pytest
from helpers import random_matrix

from gpucode import codes
from gpucode.master.pace import Pace
from gpucode.master.summed import SummedProduct
from gpucode.protocol.messages import Done

A = random_matrix((240, 7))


@pytest.fixture
def refereed(monkeypatch):
    """For each sum under the referee, the round that it took over. All but the first try one."""
    runs, run = [], SummedProduct.run
    monkeypatch.setattr(SummedProduct, "run", lambda self: runs.append(self._begun) or run(self))
    monkeypatch.setattr(Pace, "favours_a_round", lambda self: self._on_time < np.inf)
    return runs


def multiply_until(cluster, is_enough):
    for exact in (False, True):
        op = cluster.operator(A, codes.replication(4, 3, 3), exact=exact)
        for view, matrix in ((op.T, A.T), (op.gram(), A.T @ A)):
            for seed in range(500):
                X = random_matrix((matrix.shape[1], 2), seed=seed)
                np.testing.assert_allclose(view @ X, matrix @ X, atol=1e-10)
                if is_enough():
                    break
            else:
                pytest.fail("no product took that route")


def test_rounds_need_no_referee(cluster, refereed, monkeypatch):
    def was_a_round():
        count = len(refereed)
        refereed.clear()
        return not count

    monkeypatch.setattr(Pace, "allowance", 60)
    multiply_until(cluster, was_a_round)


def test_a_late_answer_counts_once_beside_copies_of_its_blocks(cluster, refereed, monkeypatch):
    if cluster._master.transport.shares_memory:
        pytest.skip("one call on the master's own device has no deadline")
    take, held, overtaken = SummedProduct.take, {}, []

    def take_after_a_copy(self, worker, reply, now):
        if not (self._begun and isinstance(reply, Done)):
            return take(self, worker, reply, now)
        if worker == 0 and reply.subtasks == self._given.get(0):
            held[self] = reply
        else:
            take(self, worker, reply, now)
        if self in held and any(self._referee._known[:3]):
            overtaken.append(self)
            take(self, 0, held.pop(self), now)

    monkeypatch.setattr(SummedProduct, "take", take_after_a_copy)
    monkeypatch.setattr(Pace, "allowance", 0)
    multiply_until(cluster, lambda: overtaken and overtaken.pop())
