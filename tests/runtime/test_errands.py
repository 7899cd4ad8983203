"""Rows that a worker reads for one product, while another worker is frozen."""

import math

import numpy as np
import pytest
import scipy.linalg
from elastic import elastic_cluster
from helpers import assert_is_product, patient_referee, random_matrix

from gpucode import Rows, codes
from gpucode.master.errands import Errands
from gpucode.protocol.accuracy import level_bound, measure, measure_clipped
from gpucode.protocol.messages import Multiply
from gpucode.sources.origins.memory_map import Raw

ROWS, COLUMNS = 240, 1 << 13


@pytest.fixture
def matrix():
    """No mix can hold every tenth row, so each decoded block needs repairs."""
    A = random_matrix((ROWS, 30))
    A[::10] *= 1e-200
    return A


def errands_of_a_product(A, source, frozen, monkeypatch):
    """Who got each. No errand is given twice, so one that waits for a frozen worker hangs."""
    x, asked = random_matrix(A.shape[1]), []
    with elastic_cluster(4) as (cluster, transport), patient_referee():
        operator, send = cluster.operator(source, codes.default(4, 6)), transport.send

        def note(worker, order):
            if isinstance(order, Multiply):
                assert worker != frozen
                asked.append(worker)
            send(worker, order)

        monkeypatch.setattr(Errands, "_patience", lambda *_: math.inf)
        transport.send = note
        transport.freeze(frozen)
        assert_is_product(operator @ x, A, x)
        assert cluster.report.repaired >= ROWS // 40
    return asked


@pytest.mark.parametrize("frozen", [0, 3])
def test_a_late_worker_gets_no_errand_though_they_outnumber_the_others(matrix, frozen, monkeypatch):
    source = Rows(lambda start, stop: matrix[start:stop], matrix.shape, matrix.dtype)
    assert len(errands_of_a_product(matrix, source, frozen, monkeypatch)) > 4


def test_a_repair_reads_only_its_rows_of_a_file_in_one_errand(tmp_path, monkeypatch):
    A = random_matrix((ROWS, COLUMNS))
    A[:60:10] *= 1e-200
    np.save(tmp_path / "part-0.npy", A)
    heights, read = [], Raw.read
    monkeypatch.setattr(Raw, "read", lambda self, a, b: heights.append(b - a) or read(self, a, b))
    assert len(errands_of_a_product(A, str(tmp_path / "part-*"), 0, monkeypatch)) == 1
    assert heights.count(1) >= 6


def test_a_late_worker_is_asked_when_the_others_are_slower_still(matrix):
    """Worker 0 misses the product, and the others freeze as soon as they get an errand."""
    source = Rows(lambda start, stop: matrix[start:stop], matrix.shape, matrix.dtype)
    x = random_matrix(matrix.shape[1])
    with elastic_cluster(4) as (cluster, transport), patient_referee():
        operator, send = cluster.operator(source, codes.default(4, 6)), transport.send

        def swap_roles(worker, order):
            if isinstance(order, Multiply):
                transport.send = send
                transport.thaw(0)
                for other in 1, 2, 3:
                    transport.freeze(other)
            send(worker, order)

        transport.send = swap_roles
        transport.freeze(0)
        assert_is_product(operator @ x, matrix, x)
        assert all(worker.alive for worker in cluster.workers)


def decaying(size):
    return scipy.linalg.toeplitz(1 / np.arange(1, size + 1))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_the_level_bound_holds(dtype):
    random = np.random.default_rng(0)
    A, B = (random_matrix((size, 64), dtype, size) for size in (64, 40))
    A[:32] *= decaying(64)[:32]
    A[5], B[0], B[1], A[6] = 0, 0, 1, 1
    B[20:] *= random.random((20, 64)) ** 8
    A[40:] *= random.random((24, 64)) < 0.2
    bound = level_bound([measure(A), measure_clipped(A)], B)
    exact = abs(A.astype("c16")) @ abs(B.astype("c16")).T
    assert (bound <= exact * (1 + 1e-6)).all()
    assert np.median(bound[6:32, 2:20] / exact[6:32, 2:20]) > 0.1


def test_rows_with_dominant_entries_soon_need_no_repairs():
    """Each entry of the product is zero, so its size says nothing of its accuracy."""
    x = random_matrix(2000)
    A = decaying(2000)[:240] * np.sign(random_matrix((240, 2000)))
    A -= np.outer(A @ x, x) / (x @ x)
    with elastic_cluster(4) as (cluster, transport), patient_referee():
        operator = cluster.operator(
            Rows(lambda a, b: A[a:b], A.shape, A.dtype), codes.default(4, 6, 2)
        )
        transport.freeze(0)
        repaired = []
        for _ in range(5):
            assert_is_product(operator @ x, A, x)
            repaired.append(cluster.report.repaired)
        assert cluster.report.decoded
        assert repaired[0] > 10
        assert repaired[-1] == 0
