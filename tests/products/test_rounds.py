"""Resident products in which nobody is late, and those that a round starts but does not end."""

import numpy as np
import pytest
import scipy.sparse
from helpers import assert_is_product, random_matrix, silent

from gpucode import codes
from gpucode.master.pace import Pace
from gpucode.master.product import Product

BANDED = scipy.sparse.diags_array([1.0, -2, 3], offsets=[-1, 0, 1], shape=(90, 90), format="csr")
CASES = {
    "vector": (random_matrix((90, 50)), (50,), None),
    "columns": (random_matrix((90, 50), "f4"), (50, 7), codes.default(4, 3)),
    "complex": (random_matrix((90, 50), "c16"), (50, 2), None),
    "integers": (np.arange(4500).reshape(90, 50), (50,), None),
    "fewer rows than blocks": (random_matrix((3, 50)), (50,), codes.default(4, 2)),
    "exact": (random_matrix((90, 50)), (50, 5), codes.replication(4, 10, 10)),
    "sparse": (BANDED, (90,), None),
    "sparse columns": (BANDED, (90, 20), codes.replication(4, 2, 2)),
}


@pytest.fixture
def refereed(monkeypatch):
    """The products that went under the referee. After the first, each tries a round."""
    runs, run = [], Product.run
    monkeypatch.setattr(Product, "run", lambda self: runs.append(self._begun) or run(self))
    monkeypatch.setattr(Pace, "favours_a_round", lambda self: self._on_time < np.inf)
    return runs


def right_operands(A, shape):
    for seed in range(200):
        x = (100 * random_matrix(shape, np.promote_types(A.dtype, "f4"), seed)).astype(A.dtype)
        yield np.asfortranarray(x) if seed % 2 else x


@pytest.mark.parametrize("case", CASES)
def test_a_round_gives_the_product_without_the_referee(cluster, refereed, monkeypatch, case):
    monkeypatch.setattr(Pace, "allowance", 60)
    A, shape, code = CASES[case]
    operator, results = cluster.operator(A, code, exact=case == "exact" or None), []
    for x in right_operands(A, shape):
        results.append((operator @ x, x))
        if len(results) >= len(refereed) + 3 and not cluster.report.late:
            break
    assert len(results) >= len(refereed) + 3
    for y, x in results:
        assert_is_product(y, A, x)
    assert min(cluster.report.completed) == cluster.report.code.u
    assert cluster.history.products == len(results)
    if case in ("exact", "sparse"):
        cluster.stragglers = silent(4, 2)
        assert (operator @ x).tobytes() == y.tobytes()


def test_the_referee_takes_over_a_round_that_misses_its_deadline(cluster, refereed, monkeypatch):
    if cluster._master.transport.shares_memory:
        pytest.skip("one call on the master's own device has no deadline")
    monkeypatch.setattr(Pace, "allowance", 0)
    for case, (A, shape, code) in CASES.items():
        operator = cluster.operator(A, code)
        refereed.clear()
        for x in right_operands(A, shape):
            assert_is_product(operator @ x, A, x)
            if sum(map(bool, refereed)) == 3:
                break
        assert any(refereed), f"no round was late: {case}"


def test_long_vectors_go_as_rounds(cpu_cluster, refereed, monkeypatch):
    monkeypatch.setattr(Pace, "allowance", 60)
    A = scipy.sparse.diags_array([1.0, -2], offsets=[0, 1], shape=(150_000, 150_000), format="csr")
    operator = cpu_cluster.operator(A)
    for count, x in enumerate(right_operands(A, A.shape[1]), 1):
        assert_is_product(operator @ x, A, x)
        if count == len(refereed) + 2:
            return
    pytest.fail("there were no rounds")


def test_operators_and_widths_take_turns(cluster, refereed):
    A = random_matrix((40, 30))
    operator = cluster.operator(A)
    for step in range(36):
        x, y = random_matrix((30, 1 + step // 3), seed=step), random_matrix(40, seed=step)
        assert_is_product(operator @ x, A, x)
        assert_is_product(operator.T @ y, A.T, y)
