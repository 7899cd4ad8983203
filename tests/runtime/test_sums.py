"""Sums and scans over the row blocks: their memory, and workers that are slow, frozen or dead."""

import heapq

import numpy as np
import pytest
import scipy.sparse
from elastic import await_members, elastic_cluster
from helpers import assert_is_product, patient_referee, random_matrix, silent

import gpucode
from gpucode import codes
from gpucode.compute.arrays import size_in_bytes
from gpucode.compute.devices import CPU
from gpucode.compute.terms import Term
from gpucode.protocol.amending import with_plain_copies
from gpucode.protocol.arrangement import Arrangement, arrangement_of
from gpucode.protocol.referee import Assign, Finish, Policy, Referee, Withdraw

DENSE = random_matrix((4000, 20))


@pytest.mark.parametrize(
    ("A", "code", "most"),
    [
        (DENSE, None, 2.4),
        (DENSE, codes.default(10), 2.4),
        (scipy.sparse.csr_array(DENSE * (DENSE > 1)), None, 2.1),
    ],
)
def test_memory_of_a_tall_operator_that_is_used_both_ways(A, code, most):
    with gpucode.Cluster(workers=10, device="cpu") as cluster:
        operator = cluster.operator(A, code)
        assert_is_product(operator.H @ DENSE[:, 0], A.T, DENSE[:, 0])
        assert_is_product(operator @ DENSE[0], A, DENSE[0])
        operator.gram() @ DENSE[0]
        assert operator.nbytes <= most * size_in_bytes(A)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@patient_referee()
def test_copies_are_healed_from_the_snapshot(kind):
    with elastic_cluster(5) as (cluster, transport):
        operator = cluster.operator(kind(DENSE))

        def multiply():
            assert_is_product(operator.T @ DENSE[:, 0], DENSE.T, DENSE[:, 0])
            np.testing.assert_allclose(operator.gram() @ DENSE[0], DENSE.T @ (DENSE @ DENSE[0]))
            assert_is_product(operator @ DENSE[0], DENSE, DENSE[0])

        multiply()
        transport.kill(1)
        await_members(cluster, multiply, [0, 2, 3, 4])
        for worker in (0, 2, 3, 4):
            cluster.stragglers = silent(5, worker)
            multiply()
        assert cluster.history.recomputed == 0


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_source_is_scanned_without_one_of_the_workers(fault):
    source = gpucode.Rows(lambda start, stop: DENSE[start:stop], DENSE.shape, "f8")
    with elastic_cluster(4) as (cluster, transport):
        operator = cluster.operator(source)
        getattr(transport, fault)(0)
        np.testing.assert_array_equal(operator[5:3000], DENSE[5:3000])
        np.testing.assert_array_equal(operator.diagonal(), DENSE.diagonal())
        np.testing.assert_allclose(operator.gram().diagonal(), (DENSE**2).sum(axis=0))


def time_of_a_sum(seconds):
    """With the default code's copies, and so many seconds for a subtask on each worker."""
    coded = arrangement_of(codes.default(10))
    holdings = with_plain_copies(coded.holdings, [10] * 10)
    _, schedule = Arrangement(coded.code, coded.schedule, holdings).summed
    referee, now = Referee(schedule, Policy(reorders_copies=True), 0.0), 0.0
    queues, running = [[] for _ in seconds], []
    while True:
        for action in referee.decide(now):
            if isinstance(action, Finish):
                return now
            if isinstance(action, Assign):
                queues[action.worker] += action.subtasks
            elif isinstance(action, Withdraw):
                queues[action.worker] = [
                    k for k in queues[action.worker] if k not in action.subtasks
                ]
        for worker, queue in enumerate(queues):
            if queue and all(worker != busy for _, busy, _ in running):
                heapq.heappush(running, (now + seconds[worker], worker, queue.pop(0)))
        now, worker, subtask = heapq.heappop(running)
        referee.on_results(worker, (subtask,), now)


@pytest.mark.parametrize("slow", range(10))
def test_one_slow_worker_of_ten_costs_hardly_more_than_its_share(slow):
    seconds = np.random.default_rng(slow).uniform(1e-3, 1.02e-3, 10)
    seconds[slow] *= 5
    ideal = np.sort(np.outer(seconds, np.arange(1, 21)), axis=None)[99]
    assert time_of_a_sum(seconds) <= 1.02 * ideal


def test_nbytes_counts_the_transposed_copies_that_a_device_makes(monkeypatch):
    A = scipy.sparse.csr_array(np.eye(80, 60))
    source = gpucode.Rows(lambda start, stop: A[start:stop], A.shape, A.dtype)
    with gpucode.Cluster(workers=1, device="cpu") as cluster:
        without = cluster.operator(source, transpose=True).nbytes
        monkeypatch.setattr(type(CPU), "term", lambda self, block: Term(block, block.copy()))
        assert cluster.operator(source, transpose=True).nbytes == 2 * without
