"""An operator's rows and diagonals, and the claim that it is Hermitian."""

import os

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import Sliced, assert_is_product, dense, random_matrix, silent, sparse_matrix

import gpucode
from gpucode.launch.environment import launched_ranks

MASTER = os.getpid() if launched_ranks() > 1 else None


def rows_of(A, master=MASTER):
    def rows(start, stop):
        assert os.getpid() != master
        return A[start:stop]

    return gpucode.Rows(rows, A.shape, A.dtype)


GIVEN = {
    "dense": (np.asarray, lambda A: A),
    "sparse": (scipy.sparse.csr_array, lambda A: A),
    "spooled": (np.asarray, Sliced),
    "dense source": (np.asarray, rows_of),
    "sparse source": (scipy.sparse.csr_array, rows_of),
}
each_kind = pytest.mark.parametrize(("kind", "give"), GIVEN.values(), ids=GIVEN)


def assert_same(result, expected):
    assert scipy.sparse.issparse(result) == scipy.sparse.issparse(expected)
    np.testing.assert_array_equal(dense(result), dense(expected), strict=True)


@each_kind
def test_rows_and_diagonals(cluster, kind, give):
    A = kind(sparse_matrix((11, 6), "c8", density=0.7).toarray())
    op = cluster.operator(give(A))
    for view, matrix in ((op, A), (op.H, kind(A.conj().T))):
        for rows in (*np.s_[2:5, :, -4:, 4:2, 1:99:3, ::-2], 3, np.int64(-1)):
            assert_same(view[rows], matrix[rows])
        for k in (0, 2, -3, -8, 20):
            assert_same(view.diagonal(k), dense(matrix).diagonal(k))
        squares = view.gram().diagonal()
        assert squares.dtype == A.dtype
        np.testing.assert_allclose(squares, (abs(dense(matrix)) ** 2).sum(axis=0), rtol=1e-6)


@each_kind
@pytest.mark.parametrize("dtype", ["?", "i1", "i8", "f8"])
def test_values_are_exact_and_the_callers_own(cpu_cluster, kind, give, dtype):
    values = np.random.default_rng(0).integers(-(2**62), 2**62, (9, 4)).astype(dtype)
    if dtype == "f8":
        values[1, 1], values[2, 3] = np.nan, np.inf
    op = cpu_cluster.operator(give(A := kind(values)))
    rows = op[:]
    (rows.data if scipy.sparse.issparse(rows) else rows)[:] = 0
    assert_same(op[:], A)
    assert_same(op.T[1:3], A.T[1:3])
    assert_same(op.diagonal(), values.diagonal())
    if dtype != "f8":
        assert_same(op.gram().diagonal(), (values.T @ values).diagonal())


@pytest.mark.gpu
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_matrix_and_vectors_that_lie_on_a_gpu(is_sparse):
    import cupy
    import cupyx.scipy.sparse

    half, y = sparse_matrix((9, 9)), random_matrix(4500)
    A, tall = half + half.T, sparse_matrix((4500, 5))
    upload = cupyx.scipy.sparse.csr_matrix if is_sparse else cupy.asarray
    if not is_sparse:
        A, tall = A.toarray(), tall.toarray()
    with gpucode.Cluster(workers=4, device="gpu") as cluster:
        assert_same(cluster.operator(upload(A), hermitian=True).diagonal(), A.diagonal())
        op = cluster.operator(upload(tall))
        assert_same(op[7:1:-2], tall[7:1:-2])
        assert_same(op.T[1:3], tall.T[1:3])
        np.testing.assert_allclose(op.gram().diagonal(), (tall.T @ tall).diagonal())
        for cluster.stragglers in (None, None, silent(4, 0, 1, 2)):
            for product in (
                op.T @ cupy.asarray(y),
                cluster.matmul(upload(tall).T, cupy.asarray(y)),
            ):
                assert isinstance(product, cupy.ndarray)
                assert_is_product(product, tall.T, y)


def test_an_operator_is_not_a_sequence(cpu_cluster):
    op = cpu_cluster.operator(random_matrix((5, 3)))
    for key in ((0, 1), [1, 2], np.arange(2), 1.0, True, None, ..., slice(0.5, 2)):
        with pytest.raises(TypeError, match="a row number or a slice of rows"):
            op[key]
    with pytest.raises(IndexError, match="row 5 is out of range"):
        op[5]
    assert not np.iterable(op)
    assert not pd.api.types.is_list_like(op)
    assert np.array([op, op]).shape == pd.Series([op, op]).shape == (2,)
    assert_is_product(scipy.sparse.eye_array(5) @ op, np.eye(5), op[:])
    for use in (cpu_cluster.operator, lambda A: cpu_cluster.matmul(A, np.ones(3))):
        with pytest.raises(TypeError, match="LinearOperator has no entries"):
            use(op)
    op.close()
    for use in (lambda: op[0], op.diagonal):
        with pytest.raises(gpucode.GpucodeError, match="closed"):
            use()


@each_kind
def test_a_hermitian_operator_places_nothing_more(cluster, kind, give):
    half, x = sparse_matrix((30, 30), "c16").toarray(), random_matrix(30, "c16")
    A = kind(half + half.conj().T)
    op = cluster.operator(give(A), hermitian=True)
    placed = op.nbytes
    for cluster.stragglers in (None, silent(4, 1)):
        assert_is_product(op.H @ x, A, x)
        assert_is_product(op.T @ x, A.T, x)
        assert_is_product(op.T.H.submit(x).result(), A.conj(), x)
        np.testing.assert_allclose(op.gram() @ x, A @ (A @ x))
        np.testing.assert_allclose(op.T.gram() @ x, A.T @ (A.T @ x))
    assert_same(op.T[2:4], A.T[2:4])
    assert_same(op.T.diagonal(1), dense(A).T.diagonal(1))
    assert op.nbytes == placed
    assert cluster.operator(give(A), hermitian=True, transpose=True).nbytes == placed
    with pytest.raises(ValueError, match="differs from the conjugate of column"):
        cluster.operator(give(kind(half + half.T)), hermitian=True)


def kernel(size, dtype):
    """Its two triangles round differently."""
    points = random_matrix((size, 3), dtype)
    squares = (points**2).sum(axis=1)
    A = np.exp(-(squares[:, None] - 2 * points @ points.T + squares) / 4)
    assert (A != A.T).any()
    return A


@pytest.mark.parametrize(("dtype", "error"), [("f8", 1e-8), ("f4", 0.02)])
def test_rounding_is_allowed_but_one_wrong_entry_is_not(cpu_cluster, dtype, error):
    A = kernel(1200, dtype)
    cpu_cluster.operator(A, hermitian=True)
    A[700, 1100] += error
    with pytest.raises(ValueError, match="row 700 of A differs"):
        cpu_cluster.operator(A, hermitian=True)


@each_kind
def test_badly_scaled_rows_and_entries_that_are_not_finite(cpu_cluster, kind, give):
    scales = np.logspace(-120, 120, 12)
    A = scales[:, None] * kernel(12, "f8") * scales
    A[2, 5] = A[5, 2] = A[7, 7] = np.nan
    A[3, 9] = A[9, 3] = np.inf
    cpu_cluster.operator(give(kind(A)), hermitian=True)
    for place, value in (((2, 5), 1), ((3, 9), -np.inf), ((2, 11), 2 * A[2, 11])):
        wrong = A.copy()
        wrong[place] = value
        with pytest.raises(ValueError, match="hermitian=True, but row"):
            cpu_cluster.operator(give(kind(wrong)), hermitian=True)


def test_integers_must_be_exactly_symmetric_and_any_matrix_square(cpu_cluster):
    A = np.full((20, 20), 2**60)
    cpu_cluster.operator(A, hermitian=True)
    cpu_cluster.operator(A[:0, :0], hermitian=True)
    A[3, 4] += 1
    with pytest.raises(ValueError, match="row 3 of A differs"):
        cpu_cluster.operator(A, hermitian=True)
    with pytest.raises(ValueError, match=r"square matrix, but A has shape \(20, 5\)"):
        cpu_cluster.operator(A[:, :5], hermitian=True)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(("dtype", "diagonal"), [("f4", 1e4), ("f8", 1e14), ("c16", 1e14)])
def test_a_large_diagonal_does_not_hide_a_false_claim(cluster, kind, dtype, diagonal):
    with pytest.raises(ValueError, match="by more than rounding"):
        cluster.operator(kind(np.array([[diagonal, 0.5], [0, diagonal]], dtype)), hermitian=True)


def test_scans_add_integer_duplicates_exactly(cpu_cluster):
    large = scipy.sparse.csr_array(([2**53, 1, 1], [0, 0, 1], [0, 2, 3]))
    assert cpu_cluster.operator(large).gram().diagonal(0).tolist() == [2**54 + 1, 1]
    wrapping = scipy.sparse.csr_array((np.int8([100, 100, -56]), [1, 1, 0], [0, 2, 3]))
    with pytest.raises(ValueError, match="hermitian=True"):
        cpu_cluster.operator(wrapping, hermitian=True)


def test_a_gram_operator_says_what_it_cannot_do(cpu_cluster):
    gram = cpu_cluster.operator(np.ones((5, 3))).gram()
    with pytest.raises(ValueError, match="main diagonal"):
        gram.diagonal(1)
    for identity in (np.eye(3), scipy.sparse.eye_array(3)):
        with pytest.raises(TypeError, match="aslinearoperator"):
            gram + identity
