"""Matrices that the workers read or compute themselves."""

import os

import numpy as np
import pytest
import scipy.sparse
from helpers import (
    assert_is_product,
    dense,
    each_one_silent,
    patient_referee,
    random_matrix,
    silent,
)

import gpucode
from gpucode import GpucodeError, Rows, codes
from gpucode.launch.environment import launched_ranks


def rows_of(matrix, dtype=None):
    return Rows(lambda start, stop: matrix[start:stop], matrix.shape, dtype or matrix.dtype)


def sparse_matrix(shape, dtype="f8", seed=0):
    values = random_matrix(shape, dtype, seed)
    return scipy.sparse.csr_array(values * (np.random.default_rng(seed).random(shape) < 0.1))


def save_shards(folder, matrix, heights):
    for index, (start, stop) in enumerate(zip([0, *heights], [*heights, None], strict=True)):
        if scipy.sparse.issparse(matrix):
            scipy.sparse.save_npz(folder / f"part-{index}.npz", matrix[start:stop])
        else:
            np.save(folder / f"part-{index}.npy", matrix[start:stop])
    return str(folder / "part-*")


@pytest.mark.parametrize(
    ("make", "dtype", "exact"),
    [
        (random_matrix, "f8", None),
        (random_matrix, "c8", True),
        (sparse_matrix, "f4", None),
        (sparse_matrix, "c16", False),
    ],
)
@patient_referee()
def test_both_ways_whoever_is_silent(cluster, tmp_path, make, dtype, exact):
    A = make((93, 17), dtype)
    x, y = random_matrix(17, dtype, 1), random_matrix((93, 2), dtype, 2)
    given = rows_of(A) if dtype[0] == "f" else save_shards(tmp_path, A, [1, 1, 50])
    operator = cluster.operator(given, exact=exact)
    assert (operator.shape, operator.dtype) == (A.shape, A.dtype)
    for cluster.stragglers in (None, None, None, silent(4, 2)):
        assert_is_product(operator @ x, A, x)
        assert cluster.report.recomputed == 0
        assert_is_product(operator.H @ y, A.conj().T, y)
        assert cluster.report.recomputed == 0


def test_what_the_code_cannot_recover_is_read_again_by_a_worker(cluster):
    A, master = random_matrix((50, 9)), os.getpid() if launched_ranks() > 1 else None

    def rows(start, stop):
        assert os.getpid() != master
        return A[start:stop]

    A[3, 4], A[5] = np.nan, A[5] * 1e-200  # Rows that no mix can hold.
    operator = cluster.operator(Rows(rows, A.shape, "f8"), transpose=True)
    cluster.stragglers = silent(4, 0)
    with patient_referee():
        assert_is_product(operator @ A[1], A, A[1])
    assert cluster.report.repaired >= 2
    cluster.stragglers = silent(4, 0, 1, 3)
    for matrix, product in ((A, operator), (A.T, operator.T)):
        assert_is_product(product @ matrix[1], matrix, matrix[1])
        assert cluster.report.recomputed > 0


def test_sums_have_the_same_bits_whoever_is_silent(cpu_cluster):
    A, y = sparse_matrix((400, 30)), random_matrix(400)
    operator = cpu_cluster.operator(rows_of(A))
    results = [operator.T @ y for _ in each_one_silent(cpu_cluster)]
    results += [operator.T @ y for _ in range(30)]  # Some of them as rounds.
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize("make", [random_matrix, sparse_matrix])
@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (0, 4), (4, 0)])
def test_few_rows(cpu_cluster, make, shape):
    A = make(shape)
    operator = cpu_cluster.operator(rows_of(A))
    for matrix, product in ((A, operator), (A.T, operator.T)):
        right = np.ones(matrix.shape[1])
        assert_is_product(product @ right, matrix, right)


@pytest.mark.parametrize("make", [random_matrix, sparse_matrix])
def test_right_operands_of_other_kinds(cpu_cluster, make):
    A = (make((60, 20)) * 9).astype("i4")
    operator = cpu_cluster.operator(rows_of(A))
    for matrix, product in ((A, operator), (A.T, operator.T)):
        shape = (matrix.shape[1], 3)
        whole = (random_matrix(shape) * 9).astype("i8")
        rights = whole, whole << 55, whole.astype("g"), random_matrix(shape, "c8")
        for right in (*rights, sparse_matrix(shape)):
            assert_is_product(result := product @ right, matrix, right)
            assert scipy.sparse.issparse(result) == scipy.sparse.issparse(matrix @ right)


@pytest.mark.parametrize(
    "code", [codes.uncoded(4, 2), codes.static(4, 3, 2, 0.8), codes.lt(4, 3, 3)], ids=repr
)
def test_a_code_that_is_given_runs_as_it_is(cpu_cluster, code):
    A = random_matrix((70, 8))
    operator = cpu_cluster.operator(rows_of(A), code)
    assert_is_product(operator.T @ A[:, 0], A.T, A[:, 0])
    assert_is_product(operator @ A[0], A, A[0])
    assert cpu_cluster.report.code == code.by_rows()


def test_a_function_may_use_its_array_again(cpu_cluster):
    A, local = random_matrix((80, 5)), {}

    def rows(start, stop):
        import threading

        buffer = local.setdefault(threading.get_ident(), np.empty_like(A))[: stop - start]
        buffer[...] = A[start:stop]
        return buffer

    operator = cpu_cluster.operator(Rows(rows, A.shape, "f8"), exact=True)
    assert_is_product(operator @ A[0], A, A[0])


@pytest.mark.gpu
def test_a_function_may_compute_on_its_workers_gpu():
    A = random_matrix((50, 12), "f4")

    def rows(start, stop):
        import cupy

        return cupy.asarray(A[start:stop]) * 2

    with gpucode.Cluster(workers=4, device="gpu") as cluster:
        operator = cluster.operator(Rows(rows, A.shape, "f4"))
        cluster.stragglers = silent(4, 1)
        assert_is_product(operator @ A[0], 2 * A, A[0])
        assert_is_product(operator.T @ A[:, 0], 2 * A.T, A[:, 0])


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("make", [random_matrix, sparse_matrix])
def test_readers_may_round_differently(cpu_cluster, make, dtype):
    A = make((80, 300), dtype)

    def rows(start, stop):
        error = np.random.default_rng().integers(-3, 4, (stop - start, 300)) * np.finfo(dtype).eps
        return A[start:stop] * (1 + error).astype(dtype)

    operator = cpu_cluster.operator(Rows(rows, A.shape, dtype), exact=False)
    x = random_matrix(300, dtype)
    for _ in each_one_silent(cpu_cluster):
        assert_is_product(operator @ x, A, x)


def _random(start, stop):
    return np.random.default_rng().random((stop - start, 6))


def _one_entry_wavers(start, stop):
    rows = np.ones((80, 6))
    rows[41, 2] += 1e-7 * np.random.default_rng().random()
    return rows[start:stop]


def _raises_late(start, stop):
    return np.ones((stop - start, 6)) * (1 / (stop < 70))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_random, r"Rows\(_random\) differ by more than rounding, in rows \d+ to \d+"),
        (_one_entry_wavers, "in row 41"),
        (_raises_late, r"rows \d+ to \d+ of Rows\(_raises_late\) raised ZeroDivisionError"),
        (lambda a, b: np.ones((b - a, 7)), r"shape \(1, 6\), but has \(1, 7\)"),
        (lambda a, b: np.ones((1, 6)), r"shape \(2, 6\), but has \(1, 6\)"),
        (lambda a, b: np.ones((b - a, 6), complex), "complex128, which .* float64 cannot hold"),
        (lambda a, b: None, "its type is NoneType"),
    ],
)
def test_a_bad_function_names_the_cause(cpu_cluster, function, message):
    # By value, since other ranks cannot import this module.
    copy = type(function)(function.__code__, {"np": np, "__name__": "__main__"})
    with pytest.raises(GpucodeError, match=message):
        cpu_cluster.operator(Rows(copy, (80, 6), "f8"))
    A = random_matrix((30, 6))
    assert_is_product(cpu_cluster.operator(rows_of(A)) @ A[0], A, A[0])


def test_a_changed_shard_is_named_with_its_rows(cpu_cluster, tmp_path):
    A = sparse_matrix((200, 40))
    operator = cpu_cluster.operator(save_shards(tmp_path, A, [70, 150]))
    changed = A[70:150].copy()
    changed.data[changed.indptr[30] : changed.indptr[31]] *= -1
    scipy.sparse.save_npz(tmp_path / "part-1.npz", changed)
    assert_is_product(operator @ dense(A)[0], A, dense(A)[0])
    cpu_cluster.stragglers = silent(4, 0, 1, 2, 3)
    with pytest.raises(GpucodeError, match=r"part-1\.npz has changed"):
        operator @ dense(A)[0]
