import numpy as np
import pytest
import scipy.sparse
from helpers import dense, random_matrix

from gpucode.compute.blas_threads import blas_threads
from gpucode.compute.devices import CPU, open_backend

DTYPES = ["f4", "f8", "c8", "c16"]
KINDS = ["gram", "transposed"]


@pytest.fixture
def backend(device):
    return open_backend(device, 0, own_stream=True)


def terms_of(backend, blocks, kind):
    terms, top = [backend.term(backend.prepare(backend.adopt(block))) for block in blocks], 0
    if kind == "gram":
        return terms
    return [term.over((top, top := top + term.block.shape[0])) for term in terms]


def run(backend, terms, right, *, exact=False):
    """All the terms, in as few groups as the device allows."""
    width, right = terms[0].shape[0], backend.adopt(right.T)
    out, done = backend.empty((len(terms) * width, right.shape[0]), right.dtype), 0
    while done < len(terms):
        group = backend.group(terms[done:], right, exact=exact)
        batch = backend.start(group, right, out[done * width :][: group.row_bounds[-1]])
        for _ in group.lefts:
            batch.advance()
        backend.synchronize()
        assert batch.finished() == len(group.lefts)
        done += len(group.lefts)
    return CPU.adopt(out).reshape(len(terms), width, -1)


def check(found, blocks, right, kind, share_of_bound=0.02):
    tolerance = share_of_bound * (1e-10 if found.dtype.char in "dD" else 2e-3)
    right, top = dense(right).astype(complex), 0
    for term, block in zip(found, blocks, strict=True):
        block = block.astype(complex)
        if kind == "gram":
            expected = block.conj().T @ (block @ right)
            bound = abs(block).T @ (abs(block) @ abs(right))
        else:
            part = right[top : (top := top + block.shape[0])]
            expected, bound = block.T @ part, abs(block).T @ abs(part)
        assert (abs(term - expected) <= tolerance * bound).all()


def right_for(blocks, kind, vectors):
    height = blocks[0].shape[1] if kind == "gram" else sum(block.shape[0] for block in blocks)
    return random_matrix((height, vectors), blocks[0].dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heights", "width", "vectors"),
    [
        ((1, 7, 530), 1, 1),
        ((301, 0, 2, 64), 36, 1),
        ((90, 41), 501, 1),
        ((9, 6), 4000, 1),
        ((5, 3), 9001, 1),
        ((130,), 2100, 1),
        ((203, 66), 13, 2),
        ((37, 21), 600, 3),
        ((7,), 2500, 4),
        ((50, 51), 20, 9),
    ],
)
def test_dense_terms(backend, kind, dtype, heights, width, vectors):
    blocks = np.split(random_matrix((sum(heights), width), dtype), np.cumsum(heights)[:-1])
    right = right_for(blocks, kind, vectors)
    check(run(backend, terms_of(backend, blocks, kind), right), blocks, right, kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heights", "width", "vectors"),
    [
        ((300,), 600, 1),
        ((1500, 2003), 9, 1),
        ((1100,), 70, 3),
        ((60, 1, 33), 200, 1),
        ((1500, 1400), 9, 6),
    ],
)
def test_sparse_terms(backend, kind, dtype, heights, width, vectors):
    matrix = random_matrix((sum(heights), width), dtype)
    matrix[np.random.default_rng(0).random(matrix.shape) < 0.4] = 0
    matrix[5:45] = 0
    blocks = list(map(scipy.sparse.csr_array, np.split(matrix, np.cumsum(heights)[:-1])))
    right = right_for(blocks, kind, vectors)
    check(run(backend, terms_of(backend, blocks, kind), right), blocks, right, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_sums_that_climb_several_levels(backend, kind):
    blocks = [random_matrix((128 * 17 + 1, 260))]
    right = right_for(blocks, kind, 1)
    check(run(backend, terms_of(backend, blocks, kind), right), blocks, right, kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["f8", "c8"])
@pytest.mark.parametrize("block_is_sparse", [False, True])
def test_a_sparse_right_factor(backend, kind, dtype, block_is_sparse):
    block = random_matrix((40, 12), dtype)
    block = scipy.sparse.csr_array(block) if block_is_sparse else block
    right = right_for([block], kind, 3)
    right[::2] = 0
    (term,), right = terms_of(backend, [block], kind), scipy.sparse.csr_array(right)
    found = backend.multiply(term, right.T.tocsr(), keep_sparse=block_is_sparse, exact=False)
    check(dense(CPU.adopt(found))[None], [block], right, kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("as_block", [np.asarray, scipy.sparse.csr_array])
def test_nan_and_infinity_reach_only_the_entries_that_they_should(backend, kind, as_block):
    block = np.ones((1203, 6))
    block[-1], block[-1, 2] = 0, np.inf
    block, right = as_block(block), np.ones((6 if kind == "gram" else 1203, 2))
    right[0, 1] = np.nan
    with np.errstate(invalid="ignore"):
        expected = block.T @ (block @ right if kind == "gram" else right)
    (found,) = run(backend, terms_of(backend, [block], kind), right)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("as_block", [np.asarray, scipy.sparse.csr_array])
def test_equal_values_do_not_drift(backend, kind, as_block):
    block = as_block(np.full((100_000, 2), 0.1, "f4"))
    right = np.full((2 if kind == "gram" else 100_000, 1), 0.7, "f4")
    check(run(backend, terms_of(backend, [block], kind), right), [block], right, kind, 0.01)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("as_block", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("vectors", [1, 7])
def test_bits_do_not_depend_on_the_group(backend, kind, as_block, vectors):
    blocks = list(map(as_block, np.split(random_matrix((4001, 33), "f4"), [701, 3000])))
    right, terms = right_for(blocks, kind, vectors), terms_of(backend, blocks, kind)
    together = run(backend, terms, right, exact=True)
    for term, expected in zip(terms, together, strict=True):
        np.testing.assert_array_equal(run(backend, [term], right, exact=True)[0], expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("as_block", [np.asarray, scipy.sparse.csr_array])
def test_bits_do_not_depend_on_the_threads(kind, as_block):
    blocks = [as_block(random_matrix((70_001, 40), "f8"))]
    right, terms = right_for(blocks, kind, 1), terms_of(CPU, blocks, kind)
    with blas_threads(1):
        alone = run(CPU, terms, right, exact=True)
    check(alone, blocks, right, kind)
    np.testing.assert_array_equal(run(CPU, terms, right, exact=True), alone)
