"""What a lazy, sliced, labelled or masked operand yields counts, and not what it declares."""

import errno
import os
from collections import deque

import numpy as np
import pytest
import scipy.sparse
from helpers import assert_is_product, dense, random_matrix
from pytest import importorskip  # noqa: PT013

import gpucode
from gpucode.arrays.files import write_matrix

M, ONES = np.array([[1.0, 2.0], [3.0, 4.0]]), np.ones(2)
MASKED = np.ma.array(M, mask=[[0, 1], [0, 0]])


@pytest.fixture(scope="module")
def cluster():
    """Operands are unwrapped before any device sees them."""
    with gpucode.Cluster(workers=4, device="cpu") as cluster:
        yield cluster


@pytest.fixture(params=["direct", "one-off", "operator"])
def multiply(request, cluster):
    return {
        "direct": gpucode.matmul,
        "one-off": cluster.matmul,
        "operator": lambda A, B: cluster.operator(A) @ B,
    }[request.param]


def assert_counts_as(multiply, operand, plain):
    assert_is_product(multiply(operand, np.ones(plain.shape[1], "i1")), plain, ONES.astype("i1"))
    assert_is_product(multiply(M, operand), M, plain)


def assert_refused(multiply, operand, cause):
    for pair in ((operand, ONES), (M, operand)):
        with pytest.raises((TypeError, ValueError), match=cause):
            multiply(*pair)


class Quantity(np.ndarray):
    unit = object()  # As in Astropy and unyt.


class Sliced:
    def __init__(self, read, shape=(2, 2), dtype="i2"):
        self.read, self.shape, self.dtype = read, shape, np.dtype(dtype)

    def __getitem__(self, rows):
        return self.read(rows)


def test_slices_decide_the_dtype(multiply):
    assert_counts_as(multiply, Sliced((M / 4).__getitem__), M / 4)
    assert_counts_as(multiply, Sliced((M * 1j).__getitem__, dtype="f8"), M * 1j)
    assert_refused(multiply, Sliced(M.astype(str).__getitem__), "numbers")


@pytest.mark.parametrize("wrong", [M[:1], M[:, :1], M[0], np.ones((3, 2))])
def test_slices_of_the_wrong_shape(multiply, wrong):
    assert_refused(multiply, Sliced(lambda rows: wrong), r"must have the shape \(2, 2\)")


def test_later_slices_are_checked_too(cluster):
    def yielding(later):
        first = np.ones((1, 1 << 20), "i1")
        return Sliced(lambda rows: later(first) if rows.start else first, (2, 1 << 20), "f8")

    with pytest.raises(TypeError, match=r"int8.*float32"):
        cluster.operator(yielding(lambda row: row * np.float32(0.5)))
    with pytest.raises(TypeError, match="masked"):
        cluster.operator(yielding(lambda row: np.ma.masked_equal(row, 1)))


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_netcdf(multiply, tmp_path):
    with importorskip("netCDF4").Dataset(tmp_path / "data.nc", "w") as file:
        file.createDimension("n", 2)
        packed, holed = (file.createVariable(name, "i2", ("n", "n")) for name in "ab")
        packed.scale_factor, packed.units = 0.25, "K"
        packed[:], holed[:] = M / 4, MASKED
        assert_counts_as(multiply, packed, M / 4)
        assert_refused(multiply, holed, "masked")


def test_hdf5(multiply, tmp_path):
    with importorskip("h5py").File(tmp_path / "data.h5", "w") as file:
        dataset = file.create_dataset("A", data=M.astype(">f4"), chunks=(1, 2))
        assert_counts_as(multiply, dataset, M.astype("f4"))


def test_masks(multiply):
    assert_counts_as(multiply, np.ma.array(M, mask=False), M)
    assert_refused(multiply, MASKED, "masked")


@pytest.mark.parametrize("multiply", ["direct", "one-off"], indirect=True)
def test_the_rows_in_a_list(multiply):
    assert_counts_as(multiply, list(np.ma.array(M)), M)
    for operand in (list(MASKED), deque(MASKED), [list(row) for row in MASKED]):
        assert_refused(multiply, operand, "masked")
    assert_refused(multiply, list(M.view(Quantity)), "unit")


def test_dask(multiply):
    da = importorskip("dask.array")
    lazy = da.from_array(M, chunks=1)
    assert_counts_as(multiply, lazy, M)
    assert_counts_as(multiply, lazy.map_blocks(lambda block: block / 8, dtype=int), M / 8)
    assert_counts_as(multiply, lazy.map_blocks(scipy.sparse.csr_matrix), M)
    assert_refused(multiply, da.ma.masked_equal(lazy, 2), "masked")
    taller = da.from_array(np.vstack([M, -M]), chunks=1)
    unknown = taller[taller[:, 0] > 0]
    assert_counts_as(multiply, unknown, M)
    assert np.isnan(unknown.shape[0])


def test_pydata_sparse(multiply):
    sparse = importorskip("sparse")
    matrix = sparse.COO.from_numpy(M)
    assert_counts_as(multiply, matrix, M)
    assert_is_product(multiply(M, sparse.COO.from_numpy(ONES)), M, ONES)
    assert_refused(multiply, sparse.COO.from_numpy(M, fill_value=1.0), "fill value")
    vector = sparse.COO.from_numpy(np.array([1.0, 0]))
    np.testing.assert_allclose(multiply(np.array([[1, np.inf]]), vector), [1])


def test_arrow_nulls(multiply):
    pa = importorskip("pyarrow")
    assert_counts_as(multiply, pa.table({"a": M[:, 0], "b": M[:, 1]}), M)
    assert_is_product(multiply(M, pa.chunked_array([[1.0], [1.0]])), M, ONES)
    holed = pa.array([1, None])
    table = pa.table({"a": [1, 2], "b": holed})
    encoded = pa.chunked_array([holed.dictionary_encode(null_encoding="encode")])
    for operand in (holed, pa.chunked_array([[1], [None]]), encoded, table, *table.to_batches()):
        with pytest.raises(ValueError, match=r"missing values.*fill_null"):
            multiply(M, operand)
    assert_refused(multiply, table, "missing values")


def test_polars_nulls(multiply):
    pl = importorskip("polars")
    assert_counts_as(multiply, pl.DataFrame(M), M)
    assert_refused(multiply, pl.DataFrame({"a": [1, 2], "b": [1, None]}), "missing values")
    for series in (pl.Series([1, None]), pl.Series([[1, 2], [3, None]], dtype=pl.Array(int, 2))):
        with pytest.raises(ValueError, match="missing values"):
            multiply(M, series)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_are_no_plain_arrays_are_refused_with_a_remedy(multiply):
    torch = importorskip("torch")
    tensor = torch.from_numpy(M)
    assert_refused(multiply, tensor.to_sparse(), r"sparse_coo.*to_dense\(\)")
    assert_refused(multiply, tensor.to_sparse_csr(), r"sparse_csr.*to_dense\(\)")
    assert_refused(multiply, tensor.to(torch.float8_e4m3fn), r"float8.*float\(\)")
    assert_refused(multiply, torch.masked.masked_tensor(tensor, tensor > 1), r"to_tensor\(0\)")


def test_an_operator_says_how_to_load_matrix_market(cluster, tmp_path):
    write_matrix(tmp_path / "S.mtx.gz", scipy.sparse.csr_array(M))
    with pytest.raises(ValueError, match=r"load it with scipy\.io\.mmread"):
        cluster.operator(tmp_path / "S.mtx.gz")


def test_units(multiply):
    assert_refused(multiply, M.view(Quantity), "unit")
    assert_refused(multiply, importorskip("pint").Quantity(M, "m"), "unit 'meter'")


def test_pandas_dtypes(multiply):
    pd = importorskip("pandas")
    frame = pd.DataFrame(M, columns=["dtype", "unit"])
    assert_counts_as(multiply, frame, M)
    assert_counts_as(multiply, frame.astype("Int32"), M.astype("i4"))
    assert_counts_as(multiply, frame.astype({"dtype": "Int8", "unit": "Float64"}), M)
    assert_counts_as(multiply, frame.astype(pd.SparseDtype(float, 1.0)), M)
    assert_counts_as(multiply, frame.astype({"dtype": bool}), np.array([[1, 2.0], [1, 4]]))
    assert_refused(multiply, frame.astype("Int32").mask(frame == 2), "missing values")
    assert_refused(multiply, frame.astype({"unit": str}), "column 'unit'")
    assert_is_product(multiply(M, pd.array([1, 2])), M, np.array([1, 2]))
    with pytest.raises(ValueError, match="missing values"):
        multiply(M, pd.Series([1, None], dtype="Int64"))


@pytest.mark.parametrize("multiply", ["direct", "one-off"], indirect=True)
def test_pandas_labels(multiply):
    pd = importorskip("pandas")
    frame, series = pd.DataFrame({"b": [1, 2], "a": [10, 20]}), pd.Series({"a": 1, "b": 0})
    for other in (series, series.to_frame(), series.reset_index(drop=True)):
        with pytest.raises(ValueError, match=r"\['b', 'a'\], do not line up"):
            multiply(frame, other)
    assert multiply(frame, series.reindex(frame.columns)).tolist() == [10, 20]
    assert multiply(frame, series.to_numpy()).tolist() == [1, 2]
    assert multiply(frame.to_numpy(), series).tolist() == [1, 2]


@pytest.mark.parametrize("multiply", ["direct", "one-off"], indirect=True)
def test_xarray_labels(multiply):
    xr = importorskip("xarray")
    A = xr.DataArray(M, {"j": [5, 6]}, ("i", "j"), attrs={"units": "K"})
    x = xr.DataArray([1.0, 0.0], {"j": [5, 6]})
    assert_counts_as(multiply, A, M)
    assert_is_product(multiply(A, x), M, x.values)
    assert_is_product(multiply(A, x.drop_vars("j")), M, x.values)
    with pytest.raises(ValueError, match="do not line up"):
        multiply(A, x[::-1])
    for other in (x.rename(j="i"), x.rename(j="k"), A.T):
        with pytest.raises(ValueError, match="dimensions"):
            multiply(A, other)
    assert_counts_as(multiply, A.copy(data=importorskip("dask.array").from_array(M)), M)


@pytest.mark.parametrize(
    "operand", [np.dot, None, {0: 1.0}, iter(M)], ids=lambda v: type(v).__name__
)
def test_what_is_no_array_is_told_what_would_be(multiply, operand):
    with pytest.raises(TypeError, match="must be a dense or sparse array"):
        multiply(operand, ONES)


def test_sparse_slices_make_a_sparse_operator(cluster):
    matrix = scipy.sparse.eye_array(3000, format="csr")
    operator, x = cluster.operator(Sliced(matrix.__getitem__, matrix.shape)), random_matrix(3000)
    assert operator.nbytes < 1e6
    np.testing.assert_array_equal(dense(operator @ x), x)


def test_a_full_temporary_folder(cluster, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    with pytest.raises(gpucode.GpucodeError, match=r"needs 32 bytes in /.*No space left.*TMPDIR"):
        cluster.operator(Sliced(M.__getitem__))
