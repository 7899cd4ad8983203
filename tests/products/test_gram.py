import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import await_placing, dense, each_one_silent, patient_referee, random_matrix, silent
from scipy.sparse.linalg import cg

import gpucode
from gpucode.operator import Gram

KINDS = [np.asarray, scipy.sparse.csr_array]


def assert_is_gram_product(result, A, x):
    with np.errstate(all="ignore"):
        expected, result = dense(A.conj().T.astype(A.dtype) @ (A @ x)), dense(result)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        finite = np.isfinite(expected) & (expected.dtype.kind in "fc")
        np.testing.assert_array_equal(result[~finite], expected[~finite])
        bound = dense(abs(A).T @ (abs(A) @ abs(x))) * (2e-3 if result.dtype.char in "fF" else 1e-10)
        assert not finite.any() or (abs(result - expected)[finite] <= bound[finite]).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["f8", "c8"])
def test_one_product_whoever_is_silent(cluster, kind, dtype):
    A, X = kind(random_matrix((203, 9), dtype)), random_matrix((9, 6), dtype, seed=2)
    gram = cluster.operator(A, transpose=True).gram()
    await_placing(cluster)
    with patient_referee():
        for _ in range(3):  # Rounds.
            assert_is_gram_product(gram @ X[:, 0], A, X[:, 0])
            assert cluster.report.bytes_sent <= 8 * X[:, 0].nbytes  # Up to two orders each.
        for _ in each_one_silent(cluster):
            assert_is_gram_product(gram @ X, A, X)
    assert (cluster.history.products, cluster.history.recomputed) == (8, 0)
    assert_is_gram_product(gram.submit(X).result(), A, X)
    assert_is_gram_product(gram @ scipy.sparse.csr_array(X), A, X)
    cluster.stragglers = silent(4, 0, 1, 2)
    assert_is_gram_product(gram @ X, A, X)
    assert cluster.report.recomputed


@pytest.mark.parametrize("from_rows", [False, True])
def test_every_view_of_a_complex_matrix(cpu_cluster, from_rows):
    A = random_matrix((40, 7), "c16")
    given = gpucode.Rows(lambda start, stop: A[start:stop], A.shape, A.dtype) if from_rows else A
    op = cpu_cluster.operator(given)
    for view, B in ((op, A), (op.T, A.T), (op.H, A.conj().T), (op.H.T, A.conj())):
        x, gram = random_matrix(B.shape[1], "c16"), view.gram()
        assert gram.H is gram
        assert_is_gram_product(gram @ x, B, x)
        assert_is_gram_product(gram.submit(x).result(), B, x)
        assert_is_gram_product(gram.T @ x, B.conj(), x)
        assert_is_gram_product(x @ gram, B.conj(), x)
        assert_is_gram_product((view.H @ view) @ x, B, x)
        np.testing.assert_allclose((view.T @ view) @ x, B.T @ B @ x)


def test_products_of_an_operator_with_its_adjoint(cpu_cluster):
    A, y = random_matrix((40, 7)), random_matrix(40)
    op, other = cpu_cluster.operator(A), cpu_cluster.operator(2 * A)
    assert all(isinstance(made, Gram) for made in (op.T @ op, op.H * op, op.T.dot(op)))
    np.testing.assert_allclose((op.T @ other) @ A[0], 2 * A.T @ A @ A[0])
    fit, _ = cg(op.gram(), op.T @ y, rtol=1e-12)
    np.testing.assert_allclose(fit, np.linalg.lstsq(A, y)[0])
    assert_is_gram_product(op.gram() @ (1j * A[0]), A, 1j * A[0])
    gram = op.gram()
    op.close()
    with pytest.raises(gpucode.GpucodeError, match="closed"):
        gram @ A[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "largest"),
    [("?", 1), ("i1", 100), ("u2", 999), ("i8", 2**13), ("i8", 2**16), ("i8", 2**40), ("g", 9)],
)
def test_other_dtypes(cpu_cluster, kind, dtype, largest):
    values = np.random.default_rng(0).integers(0, largest, (91, 5), endpoint=True).astype(dtype)
    values[:, 1] = 0
    A, x = kind(values[1:]), values[:2].T
    assert_is_gram_product(cpu_cluster.operator(A).gram() @ x, A, x)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_values_that_are_not_finite(cluster, kind, value):
    A = np.kron(np.eye(3), np.ones((30, 2)))
    A[40, 2] = value
    gram, x = cluster.operator(kind(A)).gram(), np.arange(1.0, 7)
    for cluster.stragglers in (None, silent(4, 1)):
        assert_is_gram_product(gram @ x, kind(A), x)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (0, 4), (4, 0), (3, 20_000)])
def test_odd_shapes(cpu_cluster, kind, shape):
    A, x = kind(random_matrix(shape)), random_matrix(shape[1])
    assert_is_gram_product(cpu_cluster.operator(A).gram() @ x, A, x)


def test_the_same_bits_whoever_is_silent(cluster):
    A, x = random_matrix((400, 30), "f4"), random_matrix(30, "f4")
    gram = cluster.operator(A, exact=True).gram()
    results = [gram @ x for _ in each_one_silent(cluster)] + [gram @ x for _ in range(5)]
    assert len({result.tobytes() for result in results}) == 1


def test_labels(cpu_cluster):
    frame = pd.DataFrame(random_matrix((20, 3)), columns=list("abc"))
    gram, x = cpu_cluster.operator(frame).gram(), frame.iloc[0]
    assert_is_gram_product(gram @ x, frame.to_numpy(), x.to_numpy())
    with pytest.raises(ValueError, match="do not line up"):
        gram @ x[::-1]
