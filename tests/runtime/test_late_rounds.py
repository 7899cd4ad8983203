"""A round that one frozen worker makes late, and that the referee ends."""

import pytest
import scipy.sparse
from elastic import elastic_cluster
from helpers import assert_is_product, patient_referee, random_matrix

from gpucode import Rows
from gpucode.master.pace import Pace
from gpucode.protocol.messages import SMALL_RIGHT_BYTES, Done
from gpucode.transports.base import Round


class WithoutWorkerZero(Round):
    """The others answer, but no order goes to their threads, which so never get x."""

    def __init__(self, transport, plan, A):
        self.transport, self.plan, self.A, self.runs = transport, plan, A, 0

    def run(self, job, right, deadline):
        self.runs += 1
        self.transport.freeze(0)
        product = self.A @ right
        for part in self.plan.parts[1:]:
            done = Done(job, part.subtasks, product[slice(*part.rows)])
            self.transport._replies.put((part.worker, done))


@pytest.mark.parametrize("length", [200, SMALL_RIGHT_BYTES // 8 + 1])
def test_the_others_get_x_for_their_copies(length, monkeypatch):
    A, x, rounds = scipy.sparse.eye_array(40, length, format="csr"), random_matrix(length), []
    with elastic_cluster(4) as (cluster, transport), patient_referee():
        operator = cluster.operator(Rows(lambda a, b: A[a:b], A.shape, A.dtype))
        monkeypatch.setattr(Pace, "favours_a_round", lambda _: True)
        monkeypatch.setattr(Pace, "allowance", 0)

        def prepare(plan):
            rounds.append(WithoutWorkerZero(transport, plan, A))
            return rounds[-1]

        transport.prepare = prepare
        while not any(each.runs for each in rounds):
            assert_is_product(operator @ x, A, x)
        assert (cluster.report.late, cluster.report.recomputed) == ([0], 0)
