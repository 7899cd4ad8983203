"""The CPU: BLAS for products, Numba for the passes that BLAS has no call for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import pairwise, repeat
from typing import cast

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from gpucode.compute import same_bits
from gpucode.compute.arrays import Array, Kind, Matrix, gpu_index, is_sparse, read_only
from gpucode.compute.backend import Backend, Batch, Group
from gpucode.compute.blas_threads import usable_cores
from gpucode.compute.long_sums import LONGEST_RUN, SparseRuns, in_halves
from gpucode.compute.terms import Left, Term

# `numpy.matmul` keeps the GIL when it writes this few entries, however long their sums are.
_MATMUL_KEEPS_GIL = 500
_UNCHECKED_UNDER_A_LIMIT = 1 << 18
_FUSED_VECTORS = 4
"""With more, arithmetic takes longer than a second pass over memory does."""

_Subtask = Callable[[Matrix, Array | None], Matrix | None]
"""Of a right factor and `out`. It returns the result only if that is sparse."""


class CpuBackend(Backend):
    name = "cpu"
    xp = np
    sparse = scipy.sparse
    is_asynchronous = False

    def __init__(self) -> None:
        self._limits: list[Callable[[], float]] = []

    def hardware(self) -> str:
        return f"cores {sorted(usable_cores())}"

    def active(self) -> AbstractContextManager[object]:
        # NaN and infinity are data here, as they are on a GPU.
        return np.errstate(all="ignore")

    def synchronize(self) -> None:
        pass

    def adopt(self, matrix: Kind) -> Kind:
        if gpu_index(matrix) is None:
            return matrix
        from gpucode.compute.gpu_copies import download

        return download(matrix)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return np.empty(shape, dtype)

    def free_bytes(self) -> int:
        import psutil

        rooms = [room() for room in self._limits.copy()]
        return int(max(0, min([psutil.virtual_memory().available, *rooms])))

    @contextmanager
    def limited_to(self, room: Callable[[], float]) -> Iterator[None]:
        """For a process that may not use all of its host's memory. `room` gives what is left."""
        self._limits.append(room)
        self._unchecked_bytes = _UNCHECKED_UNDER_A_LIMIT
        try:
            yield
        finally:
            self._limits.remove(room)
            if not self._limits:
                self._unchecked_bytes = Backend._unchecked_bytes

    def term(self, block: Matrix) -> Term:
        if _can_be_fused(block):
            from gpucode.compute import cpu_terms

            cpu_terms.compile_for(block)  # In a product, compiling would look like straggling.
        return Term(block)

    def group(self, lefts: Sequence[Left], right: Matrix, *, exact: bool) -> Group:
        lefts = lefts[:1] if is_sparse(right) else lefts
        return _Planned(lefts, [self._plan(left, right, exact=exact) for left in lefts])

    def _plan(self, left: Left, right: Matrix, *, exact: bool) -> _Subtask:
        if isinstance(left, Term):
            if is_sparse(right) or right.shape[0] > _FUSED_VECTORS or not _can_be_fused(left.block):
                return partial(self._term_by_products, left, exact=exact)
            from gpucode.compute import cpu_terms

            return cast(_Subtask, cpu_terms.FusedTerm(left))
        if is_sparse(right):
            return partial(self._multiply_sparse, left)
        if is_sparse(left):
            runs = SparseRuns.of(left, self)
            return partial(_write_product, runs.times_dense if runs else left.__matmul__)
        if exact:
            return partial(same_bits.multiply, np.ascontiguousarray(left))
        return partial(in_halves, _multiply_stretch, left)

    def start(self, group: Group, right: Matrix, out: Array | None) -> Batch:
        assert isinstance(group, _Planned)
        if out is None or len(group.lefts) == 1:
            return Batch(_run(group.subtasks[0], right, out))
        places = (out[top:bottom] for top, bottom in pairwise(group.row_bounds))
        return _OneByOne(out, map(_run, group.subtasks, repeat(right), places))

    def _mix(self, weights: NDArray, inputs: NDArray[np.int64], outputs: NDArray[np.int64]) -> None:
        from gpucode.compute import cpu_kernels

        cpu_kernels.mix(weights, inputs, outputs)

    def row_sums(self, matrix: Array) -> NDArray[np.float64]:
        from gpucode.compute import cpu_kernels

        return cpu_kernels.row_sums(read_only(matrix))


class _Planned(Group):
    def __init__(self, lefts: Sequence[Left], subtasks: list[_Subtask]) -> None:
        super().__init__(lefts)
        self.subtasks = subtasks


class _OneByOne(Batch):
    def __init__(self, result: Array, subtasks: Iterator[object]) -> None:
        super().__init__(result, 0)
        self._subtasks = subtasks

    def advance(self) -> None:
        if next(self._subtasks, None) is not None:
            self.count += 1


@np.errstate(all="ignore")  # As `active()`, but quicker.
def _run(subtask: _Subtask, right: Matrix, out: Array | None) -> Matrix:
    result = subtask(right, out)
    return result if out is None else out  # type: ignore[return-value]  # See `_Subtask`.


def _can_be_fused(block: Matrix) -> bool:
    is_by_rows = block.format == "csr" if is_sparse(block) else block.flags.c_contiguous
    return is_by_rows and 0 not in block.shape


def _write_product(times: Callable[[Array], Array], right: Array, out: Array) -> None:
    out[...] = times(right.T)


def _multiply_stretch(left: Array, right: Array, out: Array) -> None:
    terms, run = left.shape[1], LONGEST_RUN[out.dtype.char.lower()]
    if terms > run and _blas_sums_in_sequence(left, right):
        out[...] = _multiply_in_runs(left, right, run)
    elif out.size <= _MATMUL_KEEPS_GIL < terms and left.flags.forc:
        out[...] = np.dot(left, right.T)
    else:
        np.matmul(left, right.T, out=out)


def _blas_sums_in_sequence(left: Array, right: Array) -> bool:
    """It cuts long sums up itself, except down the columns of a matrix and for tiny results."""
    tall, thin = (left, right) if len(left) >= len(right) else (right, left)
    if len(thin) == 1:
        return len(tall) < 4 or not tall.flags.c_contiguous
    return 0 < len(tall) * len(thin) < 1024


def _multiply_in_runs(left: Array, right: Array, run: int) -> Array:
    whole = left.shape[1] // run * run
    a, b = (side[:, :whole].reshape(len(side), whole // run, run) for side in (left, right))
    runs = a.transpose(1, 0, 2) @ b.transpose(1, 2, 0)
    return runs.sum(axis=0) + left[:, whole:] @ right[:, whole:].T
