"""Transposed products of a matrix that the master holds, as sums over its row blocks."""

import numpy as np
import pytest
import scipy.sparse
from helpers import (
    Sliced,
    assert_is_product,
    await_placing,
    each_one_silent,
    patient_referee,
    random_matrix,
    silent,
    sparse_matrix,
)

import gpucode
from gpucode import codes
from gpucode.sources.storage import Spooled


@pytest.mark.parametrize("make", [random_matrix, sparse_matrix])
@pytest.mark.parametrize("dtype", ["f8", "c8"])
def test_whoever_is_silent(cluster, make, dtype):
    A, Y = make((203, 9), dtype), random_matrix((203, 3), dtype, seed=2)
    operator = cluster.operator(A, transpose=True)
    # A GPU keeps the transpose of each short sparse block too.
    sparse_bytes = 20 * A.size * (1 if cluster.workers[0].device == "cpu" else 2)
    assert operator.nbytes <= 2.1 * (A.nbytes if make is random_matrix else sparse_bytes)
    for _ in range(3):  # Rounds.
        assert_is_product(operator.H @ Y[:, 0], A.conj().T, Y[:, 0])
    with patient_referee():
        for _ in each_one_silent(cluster):
            assert_is_product(operator.T @ Y, A.T, Y)
            assert cluster.report.recomputed == 0
            assert_is_product(operator @ Y[:9], A, Y[:9])
            assert cluster.report.recomputed == 0
    assert_is_product(operator.H.submit(Y).result(), A.conj().T, Y)


@pytest.mark.parametrize("make", [random_matrix, sparse_matrix])
def test_what_nobody_delivers_is_recomputed_with_the_same_bits(cluster, make):
    A, y = make((203, 9), "f4"), random_matrix(203, "f4")
    operator = cluster.operator(A, exact=True)
    results = [operator.T @ y for _ in range(3)]
    cluster.stragglers = silent(4, 0, 1, 3)
    assert_is_product(operator.T @ y, A.T, y)
    assert cluster.report.recomputed > 0
    assert {result.tobytes() for result in results} == {(operator.T @ y).tobytes()}


@pytest.mark.parametrize("make", [random_matrix, sparse_matrix])
def test_sparse_right_operands(cluster, make):
    A, Y = make((203, 9)), sparse_matrix((203, 5))
    operator = cluster.operator(A)
    for cluster.stragglers in (None, silent(4, 1)):
        product = operator.T @ Y
        assert scipy.sparse.issparse(product) == scipy.sparse.issparse(A)
        assert_is_product(product, A.T, Y)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    ("dtype", "largest"), [("?", 1), ("i1", 100), ("i8", 1000), ("i8", 2**40), ("g", 9)]
)
def test_other_dtypes(cpu_cluster, kind, dtype, largest):
    values = np.random.default_rng(0).integers(0, largest, (90, 6), endpoint=True).astype(dtype)
    A, y = kind(values[:, :5]), values[:, 5]
    assert_is_product(cpu_cluster.operator(A).T @ y, A.T, y)


@pytest.mark.parametrize(
    "code", [codes.uncoded(4, 3), codes.static(4, 5, 3, 1), codes.replication(4, 2, 1)], ids=str
)
@pytest.mark.parametrize("safeguards", [True, False])
def test_given_codes(code, safeguards):
    A, y = random_matrix((203, 9)), random_matrix(203)
    with gpucode.Cluster(workers=4, device="cpu", safeguards=safeguards) as cluster:
        operator = cluster.operator(A, code)
        assert_is_product(operator.T @ y, A.T, y)
        # Without safeguards, a scheme runs as it was given.
        assert cluster.report.code.name == ("replication" if safeguards else code.name)
        assert_is_product(operator @ A[0], A, A[0])
        assert cluster.report.code.name == code.name


def test_without_safeguards_copies_stand_in_for_a_silent_worker():
    A, y = random_matrix((203, 9)), random_matrix(203)
    with gpucode.Cluster(workers=4, device="cpu", safeguards=False) as cluster:
        operator = cluster.operator(A)
        for _ in each_one_silent(cluster):
            assert_is_product(operator.T @ y, A.T, y)


def test_a_tall_file_is_not_transposed(cpu_cluster, monkeypatch):
    monkeypatch.delattr(Spooled, "T")
    A, y = random_matrix((203, 9)), random_matrix(203)
    operator = cpu_cluster.operator(Sliced(A))
    for cpu_cluster.stragglers in (None, silent(4, 2), silent(4, 0, 1, 2)):
        assert_is_product(operator.T @ y, A.T, y)


@pytest.mark.parametrize("shape", [(60, 60), (9, 203)])
def test_square_and_wide_matrices_get_a_transposed_layout(cpu_cluster, shape):
    A, y = random_matrix(shape), random_matrix(shape[0])
    operator = cpu_cluster.operator(Sliced(A))
    cpu_cluster.stragglers = silent(4, 2)
    with patient_referee():
        assert_is_product(operator.T @ y, A.T, y)
    assert cpu_cluster.report.decoded


def test_a_banded_matrix_whose_columns_were_narrowed(cpu_cluster):
    A = scipy.sparse.block_diag([random_matrix((20, 2), seed=k) for k in range(40)], "csr")
    operator, x, y = cpu_cluster.operator(A), random_matrix(80), random_matrix(800)
    for _ in each_one_silent(cpu_cluster):
        assert_is_product(operator @ x, A, x)
        assert_is_product(operator.T @ y, A.T, y)


@pytest.mark.parametrize("rows", [2000, 600_000])
def test_a_worker_gets_only_its_rows_of_y(cpu_cluster, rows):
    A, y = random_matrix((rows, 2)), random_matrix(rows)
    operator = cpu_cluster.operator(A, transpose=True)
    await_placing(cpu_cluster)
    for cpu_cluster.stragglers in (None, silent(4, 1)):
        with patient_referee():
            assert_is_product(operator.T @ y, A.T, y)
        assert cpu_cluster.report.bytes_sent <= 2.1 * y.nbytes
