"""One-off products with a long inner axis and a small result, which are cut along that axis."""

import numpy as np
import pytest
from helpers import (
    assert_is_product,
    each_one_silent,
    patient_referee,
    random_matrix,
    silent,
    sparse_matrix,
)

from gpucode import codes
from gpucode.sources.memory import InMemory

X, S = random_matrix((4099, 5)), sparse_matrix((4099, 5))
CASES = {
    "X.T @ X": (X.T, X),
    "X.T @ y": (X.T, X[:, 0]),
    "by rows": (X.T.astype("f4", order="C"), np.asfortranarray(X, "f4")),
    "vectors": (X[:, 0], X[:, 1]),
    "complex": (X.T * 1j, X[:, :2]),
    "integers": ((100 * X.T).astype("i2"), (100 * X).astype("i2")),
    "sparse": (S.T, S),
    "sparse left": (S.T, X),
    "sparse right": (X.T, S),
}


@pytest.mark.parametrize("case", CASES)
def test_whoever_is_silent(cluster, case):
    A, B = CASES[case]
    with patient_referee():
        for _ in each_one_silent(cluster):
            assert_is_product(cluster.matmul(A, B), A, B)
            if cluster.stragglers:  # Otherwise workers that share a GPU make one call.
                assert cluster.report.code.name == "replication"
    assert cluster.history.recomputed == 0


def test_each_part_of_the_operands_goes_to_two_workers_at_most(cpu_cluster):
    tall = random_matrix((200_000, 4))
    for cpu_cluster.stragglers in (None, silent(4, 1), silent(4, 0, 1, 2)):
        assert_is_product(cpu_cluster.matmul(tall.T, tall), tall.T, tall)
        assert cpu_cluster.report.bytes_sent <= 2 * 2 * tall.nbytes


def test_workers_that_share_memory_use_the_operands_in_place(cpu_cluster, monkeypatch):
    if not cpu_cluster._master.transport.shares_memory:
        pytest.skip("the workers have memory of their own")
    monkeypatch.setattr(InMemory, "for_sending", None)
    tall = random_matrix((200_000, 4))
    with patient_referee():
        assert_is_product(cpu_cluster.matmul(tall.T, tall), tall.T, tall)


def test_a_given_code_still_cuts_the_rows(cpu_cluster):
    assert_is_product(cpu_cluster.matmul(X.T, X[:, 0], codes.default(4, 1)), X.T, X[:, 0])
    assert cpu_cluster.report.code.name == "default"
