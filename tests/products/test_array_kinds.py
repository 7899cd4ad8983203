"""CuPy and other DLPack arrays."""

import numpy as np
import pytest
import scipy.sparse
from helpers import assert_is_product, dense, each_one_silent, random_matrix, scaled, silent

import gpucode
from gpucode import codes
from gpucode.arrays import operands
from gpucode.compute.arrays import address

A, B = random_matrix((300, 200)), random_matrix((200, 400), seed=1)


class Producer:
    """DLPack 1.0 if NumPy has it. It exports whatever `export` makes of its array."""

    def __init__(self, array, export=np.asarray):
        self.array, self.export, self.__dlpack_device__ = array, export, array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.export(self.array).__dlpack__(**options)


def test_dlpack_arrays_go_in_without_a_copy(cluster):
    assert address(operands.accept(Producer(A), "A")) == address(A)
    assert_is_product(cluster.matmul(Producer(A), Producer(B)), A, B)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return super().__dlpack__()


class OldProducerWithAnInterface(OldProducer):
    __array_interface__ = property(lambda self: self.array.__array_interface__)


class OldProducerOfHostCopies(OldProducer):
    def __array__(self, dtype=None, copy=None):
        return self.array.copy()


@pytest.mark.parametrize("left", [A, A[0]], ids=["vector", "scalar"])
@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Producer, None),
        (OldProducerWithAnInterface, None),
        (OldProducer, "older than 1.0"),
        (OldProducerOfHostCopies, "older than 1.0"),
        (lambda array: Producer(array, np.copy), "only a copy"),
    ],
)
def test_a_dlpack_out_is_written_or_refused_with_the_true_cause(left, kind, cause):
    if np.lib.NumpyVersion(np.__version__) < "2.2.5" and (kind is Producer or "1.0" in str(cause)):
        cause = "install 2.2.5"
    out = kind(np.zeros(left.shape[:-1]))
    if cause:
        with pytest.raises(ValueError, match=cause):
            gpucode.matmul(left, B[:, 0], out=out)
    else:
        assert gpucode.matmul(left, B[:, 0], out=out) is out
        assert_is_product(out.array, left, B[:, 0])


def test_a_read_only_dlpack_out_is_refused():
    with pytest.raises((TypeError, ValueError), match=r"read-?only|install 2\.2\.5"):
        gpucode.matmul(A, B[:, 0], out=Producer(np.frombuffer(bytes(8 * 300))))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f4", "c16", "i4"])
def test_cupy_in_cupy_out(cluster, dtype):
    import cupy

    left, right = (cupy.asarray((m * 9).astype(dtype)) for m in (A, B))
    operator = cluster.operator(left)
    for _ in each_one_silent(cluster):
        for a, b in (
            (left, right),
            (right.T, left.T),
            (left[::2], right[:, 0]),
            (dense(left), right),
        ):
            result = cluster.matmul(a, b)
            assert isinstance(result, cupy.ndarray)
            assert_is_product(result, a, b)
        assert isinstance(operator @ right[:, 0], cupy.ndarray)
        assert isinstance(operator @ dense(right), np.ndarray)
        assert_is_product(left[:, 0] @ operator, left[:, 0], left)


@pytest.mark.gpu
def test_large_gpu_operands_and_results(cluster):
    import cupy

    rows, terms, columns = scaled((6000, 3001, 5000), (1200, 301, 1000))
    left, right = cupy.random.rand(rows, terms), cupy.random.rand(terms, columns)
    for cluster.stragglers in (None, silent(4, 0)):
        assert cupy.allclose(cluster.matmul(left, right), left @ right, rtol=1e-10, atol=0)


@pytest.mark.gpu
def test_an_input_still_being_written_on_the_callers_stream(cluster):
    import cupy

    operator = cluster.operator(A)
    with cupy.cuda.Stream(non_blocking=True):
        size = scaled(6000, 400)
        busy = cupy.ones((size, size))
        for multiply in (operator.dot, lambda right: cluster.matmul(A, right)):
            right = cupy.zeros((200, 400))
            right += (busy @ busy)[:200, :400]
            assert_is_product(multiply(right), A, np.full((200, 400), float(size)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["coo", "csc", "csr", "dia"])
def test_cupy_sparse(cluster, name):
    import cupy
    import cupyx.scipy.sparse

    band = scipy.sparse.diags([1.0, -2.0, 3.0], [-1, 0, 5], shape=(200, 200))
    if name == "dia":
        parts = (cupy.asarray(band.data), cupy.asarray(band.offsets))
        on_gpu = cupyx.scipy.sparse.dia_matrix(parts, shape=band.shape)
    else:
        on_gpu = cupyx.scipy.sparse.csr_matrix(band.tocsr()).asformat(name)
    operator = cluster.operator(on_gpu)
    for _ in each_one_silent(cluster):
        assert_is_product(operator @ cupy.asarray(B[:, 0]), band, B[:, 0])
        square = cluster.matmul(on_gpu, on_gpu)
        assert cupyx.scipy.sparse.issparse(square)
        assert_is_product(square, band, band)


@pytest.mark.gpu
@pytest.mark.card("the emulator lacks CuPy's solvers")
def test_cupys_solvers_keep_their_vectors_on_the_gpu(cluster):
    import cupy
    from cupyx.scipy.sparse import linalg

    gram = cupy.asarray(A.T @ A)
    b = gram @ cupy.ones(200)
    operator, cluster.stragglers = cluster.operator(gram), silent(4, 3)
    for solver in (linalg.cg, linalg.gmres):
        solution, status = solver(operator, b, atol=1e-7)
        assert status == 0
        assert cupy.linalg.norm(gram @ solution - b) <= 2e-5 * cupy.linalg.norm(b)
    values = linalg.eigsh(operator, k=2, return_eigenvectors=False)
    np.testing.assert_allclose(np.sort(values.get()), np.linalg.eigvalsh(A.T @ A)[-2:])
    fit = linalg.lsmr(cluster.operator(A), cupy.asarray(A.sum(axis=1)), atol=1e-10, btol=1e-10)[0]
    np.testing.assert_allclose(fit.get(), 1, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "per_row"), [(300, 5), (2000, 60)])
@pytest.mark.parametrize("code", [None, codes.default(4, 3)], ids=["copies", "mixes"])
def test_cupy_sparse_parts_of_unlike_sizes(cluster, size, per_row, code):
    import cupy
    import cupyx.scipy.sparse

    matrix = scipy.sparse.random_array((size, size), density=per_row / size, rng=0, format="csr")
    operator, x = cluster.operator(cupyx.scipy.sparse.csr_matrix(matrix), code), random_matrix(size)
    for _ in each_one_silent(cluster):
        assert_is_product(operator @ cupy.asarray(x), matrix, x)


@pytest.mark.gpu
def test_cupy_sparse_with_strided_values_or_an_integer_result(cluster):
    import cupyx.scipy.sparse

    matrix = scipy.sparse.csr_array(random_matrix((1, 200), "c16"))
    assert_is_product(
        cluster.matmul(cupyx.scipy.sparse.csr_matrix(matrix).real, B[:, 0]), matrix.real, B[:, 0]
    )
    mask, counts = scipy.sparse.csr_array(A > 1), scipy.sparse.csr_array((B * 2).astype(int))
    assert_is_product(cluster.matmul(cupyx.scipy.sparse.csr_matrix(mask), counts), mask, counts)


@pytest.mark.gpu
def test_cupy_operands_of_odd_kinds(cluster):
    import cupy

    a, b = A[:61, :47].copy(), B[:47, :33]
    a[3, 4], a[7] = np.inf, a[7] * 1e200
    cluster.stragglers = silent(4, 0)
    for left, right in [
        (a, b),
        (a[8:], b * 1j),
        (a > 0, b > 0),
        (a[:, :0], b[:0]),
        (a[0], b[:, 0]),
    ]:
        assert_is_product(
            cluster.matmul(cupy.asarray(left)[::-1], cupy.asarray(right)), left[::-1], right
        )


@pytest.mark.gpu
def test_blocks_on_either_side_of_the_size_that_changes_their_route(cluster):
    import cupy

    left, vector = random_matrix((1270, 512)), random_matrix(512)
    assert_is_product(
        cluster.matmul(cupy.asarray(left), vector, codes.uncoded(4, 10)), left, vector
    )
    assert cluster.report.recomputed == 0


@pytest.mark.gpu
@pytest.mark.parametrize("order", "CF")
def test_a_matrix_still_being_written_and_a_result_read_on_another_stream(cluster, order):
    import cupy

    size, code = scaled(6000, 300), codes.default(4, 2)
    writer, reader = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    for cluster.stragglers in (None, silent(4, 0)):
        for multiply in (
            lambda left, out: cluster.matmul(left, B, code, out=out),
            lambda left, out: cluster.operator(left, code).dot(B, out=out),
        ):
            with writer:
                busy, out = cupy.ones((size, size)), cupy.empty((300, 400))
                left = cupy.zeros((300, 200), order=order)
                left += (busy @ busy)[:300, :200]
                multiply(left, out)
            with reader:
                assert_is_product(out, np.full((300, 200), float(size)), B)
