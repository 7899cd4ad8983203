import os

import numpy as np
import pytest
import scipy.sparse
from helpers import assert_is_product, each_one_silent, random_matrix, silent
from scipy.sparse import linalg

import gpucode
from gpucode import codes
from gpucode.stragglers import Model

A, x = random_matrix((70, 50)), random_matrix(50, seed=1)


class MovingStraggler(Model):
    def __init__(self):
        self._random = np.random.default_rng(0)

    def pauses(self, workers, subtasks):
        return silent(workers, self._random.integers(workers)).pauses(workers, subtasks)


def test_products_use_a_snapshot(cluster):
    changing = A.copy()
    operator = cluster.operator(changing)
    changing[:] = np.nan
    for _ in each_one_silent(cluster):
        assert_is_product(operator @ x, A, x)
        assert_is_product(operator.T @ A[:, 0], A.T, A[:, 0])


@pytest.mark.parametrize("dtype", ["f8", "c8"])
def test_transposes_and_blocks(cluster, dtype):
    matrix, Y = random_matrix((70, 50), dtype), random_matrix((70, 3), "c8", seed=2)
    operator = cluster.operator(matrix)
    for _ in each_one_silent(cluster):
        assert_is_product(operator.T @ Y, matrix.T, Y)
        assert_is_product(operator.H @ Y, matrix.conj().T, Y)
        assert_is_product(operator.H.T @ x, matrix.conj(), x)
        assert_is_product(operator.rmatvec(Y[:, 0]), matrix.conj().T, Y[:, 0])
        assert_is_product(Y.T @ operator, Y.T, matrix)
        assert_is_product(Y[:, 0] @ operator, Y[:, 0], matrix)
    assert cluster.history.products == 5 * 6
    assert_is_product((2 * operator) @ x, 2 * matrix, x)


def test_nbytes_and_close(cluster):
    matrix = random_matrix((80, 50))
    operator = cluster.operator(matrix, codes.static(4, 5, 2, 0.9))
    assert operator.nbytes == matrix.nbytes * 7 // 5
    assert cluster.operator(matrix, exact=True).nbytes == 2 * matrix.nbytes
    assert cluster.operator(matrix, exact=True, transpose=True).nbytes == 2 * matrix.nbytes
    assert cluster.operator(matrix.T, exact=True, transpose=True).nbytes == 4 * matrix.nbytes
    operator.close()
    assert operator.nbytes == 0
    with pytest.raises(gpucode.GpucodeError, match="closed"):
        operator @ x
    other = cluster.operator(matrix)
    cluster.close()
    for use in (lambda: other @ x, lambda: cluster.matmul(A, x)):
        with pytest.raises(gpucode.GpucodeError, match="closed"):
            use()


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("width", [1, 3, 5, 20])
def test_exact_gives_the_same_bits_whoever_straggles(cluster, kind, width):
    matrix, vector = random_matrix((300, 1001), "f4"), random_matrix((1001, width), "f4")
    operator = cluster.operator(kind(matrix), exact=True)
    results = [operator @ vector for _ in each_one_silent(cluster)]
    cluster.stragglers = silent(4, 0, 1, 2)
    results.append(operator @ vector)
    assert cluster.report.recomputed
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_one_operator_takes_any_columns_in_turn(cluster, kind):
    operator = cluster.operator(kind(A), codes.default(4, 5))
    for seed, width in enumerate([1, 2, 20, 2, 4, 5, 20, 16, 1]):
        columns = np.asarray(random_matrix((A.shape[1], width), seed=seed), order="CF"[seed % 2])
        assert_is_product(operator @ columns, A, columns)
        assert_is_product((operator @ scipy.sparse.csr_array(columns)), A, columns)


def test_bad_operators_are_refused(cluster):
    with pytest.raises(ValueError, match="plain copies"):
        cluster.operator(A, codes.global_mds(4, 2, 1), exact=True)
    with pytest.raises(ValueError, match=r"needs a matrix.*\(50,\)"):
        cluster.operator(x)
    with pytest.raises(ValueError, match="do not match"):
        cluster.operator(A) @ np.ones(3)


def spd(size, dtype):
    basis, _ = np.linalg.qr(random_matrix((size, size)))
    grading = np.logspace(0, 2, size)
    matrix = (basis * np.linspace(1, 10, size) ** 2) @ basis.T
    return (matrix * grading * grading[:, None]).astype(dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-4), ("f8", 1e-10)])
@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("solver", [linalg.cg, linalg.gmres])
def test_preconditioned_solvers_reach_the_plain_residual(cluster, solver, kind, dtype, tolerance):
    matrix = spd(60, dtype)
    b, jacobi = matrix @ np.ones(60, dtype), np.diag(1 / matrix.diagonal())
    operator, cluster.stragglers = cluster.operator(kind(matrix)), MovingStraggler()
    solution, status = solver(operator, b, rtol=tolerance, M=jacobi)
    assert (status, solution.dtype) == (0, dtype)
    assert np.linalg.norm(matrix @ solution - b) <= 2 * tolerance * np.linalg.norm(b)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-3), ("f8", 1e-8)])
def test_least_squares_and_spectra(cluster, dtype, tolerance):
    tall = (random_matrix((90, 40)) * np.linspace(1, 4, 40)).astype(dtype)
    b, gram = random_matrix(90, dtype), tall.T @ tall
    operator, symmetric = cluster.operator(tall), cluster.operator(gram)
    cluster.stragglers = MovingStraggler()
    singular = np.linalg.svdvals(tall)[2::-1]
    start = random_matrix((40, 3), dtype)

    fit = linalg.lsqr(operator, b, atol=tolerance / 1e3, btol=0)[0]
    np.testing.assert_allclose(fit, np.linalg.lstsq(tall, b)[0], atol=tolerance)
    values = linalg.svds(operator, k=3, v0=start[:, 0], return_singular_vectors=False)
    np.testing.assert_allclose(np.sort(values), singular, rtol=tolerance)
    values = linalg.eigsh(symmetric, k=3, v0=start[:, 0], return_eigenvectors=False)
    np.testing.assert_allclose(np.sort(values), singular**2, rtol=tolerance)
    values, _ = linalg.lobpcg(symmetric, start, tol=1e3 * tolerance, maxiter=200)
    np.testing.assert_allclose(np.sort(values), singular**2, rtol=tolerance)
    assert cluster.history.late.total() > 0.8 * cluster.history.products


def test_personalised_pagerank_stays_non_negative_in_single_precision(cluster):
    links = np.eye(150, k=1) + np.eye(150, k=-1)
    walk, restart = (links / links.sum(axis=0)).astype("f4"), np.eye(150, dtype="f4")[0]
    operator, cluster.stragglers = cluster.operator(walk), MovingStraggler()
    rank = plain = restart
    for _ in range(30):
        rank, plain = (
            0.85 * (m @ v) + 0.15 * restart for m, v in ((operator, rank), (walk, plain))
        )
        np.testing.assert_array_equal(np.sign(rank), np.sign(plain))
    np.testing.assert_allclose(rank, plain, rtol=1e-3)


@pytest.mark.parametrize(
    "matrix", [A, np.asfortranarray(A), A.astype(">f4"), (A * 2**50).astype("i8")]
)
def test_a_file_on_disk(cluster, tmp_path, matrix):
    np.save(tmp_path / "A.npy", matrix)
    operator = cluster.operator(tmp_path / "A.npy")
    assert cluster.history.bytes_sent == 0
    vector = (x * 2**20).astype(matrix.dtype)
    for _ in each_one_silent(cluster):
        assert_is_product(operator @ vector, matrix, vector)
        assert_is_product(operator.T @ matrix[:, :2], matrix.T, matrix[:, :2])


class Dataset:
    """Reads like an HDF5 dataset or a Zarr array."""

    chunks = (300, 100)

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype
        self.reads = []

    def __getitem__(self, rows):
        self.reads.append(rows.start)
        return self.values[rows].copy()


def test_a_sliceable_array_is_read_once_in_whole_chunks(cluster):
    matrix, vector = random_matrix((4000, 600)), random_matrix(600)
    dataset = Dataset(matrix.copy())
    operator = cluster.operator(dataset)
    dataset.values[:] = np.nan
    for _ in each_one_silent(cluster):
        assert_is_product(operator @ vector, matrix, vector)
        assert_is_product(operator.T @ matrix[:, 0], matrix.T, matrix[:, 0])
    assert dataset.reads == [0, 1500, 3000]


def test_a_changed_file_is_an_error_once_it_must_be_read_again(cluster, tmp_path):
    path = tmp_path / "A.npy"
    np.save(path, A)
    os.utime(path, (0, 0))
    operator = cluster.operator(path, codes.uncoded(4, 2))
    path.chmod(0o600)
    cluster.stragglers = silent(4, 0)
    assert_is_product(operator @ x, A, x)
    np.save(path, -A)
    with pytest.raises(gpucode.GpucodeError, match=r"A\.npy has changed"):
        operator @ x
    cluster.stragglers = None
    assert_is_product(operator @ x, A, x)
