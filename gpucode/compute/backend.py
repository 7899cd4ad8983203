"""The operations that a device offers to the runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from types import ModuleType
from typing import TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import Array, Kind, Matrix, device_name, is_sparse, real_dtype
from gpucode.compute.long_sums import SparseRuns
from gpucode.compute.pending import OVER, Pending
from gpucode.compute.terms import Left, Term
from gpucode.compute.tiles import Tiles, describe
from gpucode.errors import OutOfMemoryError

T = TypeVar("T")

UNCHECKED_BYTES = 1 << 28
"""Asking for the free memory costs more than a small product takes."""

LARGEST_GROUP = 32
"""As `MAX_SUBTASKS` in kernels/ordered.cuh."""


class Group:
    """The left factors of subtasks that one call starts, for any right factor of one shape."""

    def __init__(self, lefts: Sequence[Left]) -> None:
        self.lefts = lefts
        self.row_bounds = list(accumulate((left.shape[0] for left in lefts), initial=0))
        """Where each one's rows of the result begin, and where the last one's end."""


class Batch(Pending[Matrix]):
    """Subtasks that were started together. This base is for those that are already over."""

    def __init__(self, result: Matrix, count: int = 1) -> None:
        super().__init__(result)
        self.count = count

    def advance(self) -> None:
        """Run the next subtask, on a device that works only while it is called."""

    def finished(self) -> int:
        """How many subtasks, from the first on, have their result in place."""
        return self.count

    def cancel(self) -> None:
        """Skip whatever can still be skipped."""


class Backend(ABC):
    """One device. Array code that uses `xp` or `sparse` must run inside `active()`.

    Most methods may wait for the device. A worker's steps keep to those that say that they never
    do, and run the others `aside`.
    """

    name: str
    xp: ModuleType
    sparse: ModuleType
    is_asynchronous: bool
    """Whether it works on after `start` has returned."""
    _unchecked_bytes = UNCHECKED_BYTES

    @abstractmethod
    def hardware(self) -> str:
        """The same in all processes of a host that take time from each other."""

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """Make this device, and this backend's stream, the current one."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work queued so far."""

    @abstractmethod
    def adopt(self, matrix: Kind) -> Kind:
        """`matrix` on this device: itself if it is there, otherwise a finished copy."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    def sparse_calls(self) -> AbstractContextManager[object]:
        """In place of `active()`, around calls into the sparse library. Their work ends with it."""
        return self.active()

    def holds(self, matrix: Matrix) -> bool:
        return device_name(matrix) == self.name

    def check(self) -> None:  # noqa: B027
        """Raise `DeviceError` if the device has failed. It never waits."""

    def aside(self, work: Callable[["Backend"], T]) -> Pending[T]:
        """Call `work`, which may wait for the device, with a backend to use. It never waits."""
        return Pending(work(self))

    def start_copy(self, matrix: Kind, to: str) -> Pending[Kind]:
        """Copy a finished matrix to this device, or from it to the one so named. It never waits."""
        return self.aside(lambda backend: backend.adopt(matrix))

    def submit(self, group: Group, right: Matrix, out: Array | None) -> Batch:
        """As `start`, but it never waits."""
        return self.start(group, right, out)

    def trim(self) -> None:  # noqa: B027
        """Give memory that is kept for reuse back to the device. It never waits."""

    @property
    def trimming(self) -> Pending:
        """The latest `trim` on this device, by anyone. Start no new work until it is over."""
        return OVER

    def release(self, work: list[Pending]) -> None:
        """Empty this list once the device has let go of the work's memory. It never waits."""
        work.clear()

    def prepare(self, left: Kind) -> Kind:
        """A matrix on this device, with whatever makes `start` quick for it."""
        return left

    def _transposed(self, left: Matrix) -> Matrix:
        """Prepared in its turn. It shares the memory of `left` where it can."""
        return left.T

    def term(self, block: Matrix) -> Term:
        """Of a prepared block on this device."""
        return Term(block)

    @abstractmethod
    def group(self, lefts: Sequence[Left], right: Matrix, *, exact: bool) -> Group:
        """The first of up to `LARGEST_GROUP` lefts, and as many of the next as can start with it.

        Terms come only with terms of their kind. With `exact`, a result's bits depend neither on
        what else is in its group nor on the number of threads. It never waits.
        """

    @abstractmethod
    def start(self, group: Group, right: Matrix, out: Array | None) -> Batch:
        """Start `left @ right.T` for each left in order, into successive rows of `out`.

        Without `out`, both are sparse and so is the result.
        """

    @overload
    def multiply(self, left: Left, right: Matrix, *, exact: bool = False) -> Array: ...
    @overload
    def multiply(self, left: Left, right: Matrix, *, keep_sparse: bool, exact: bool) -> Matrix: ...
    def multiply(
        self, left: Left, right: Matrix, *, keep_sparse: bool = False, exact: bool = False
    ) -> Matrix:
        """`left @ right.T`, by the same arithmetic as a subtask."""
        left = left if isinstance(left, Term) else self.prepare(self.adopt(left))
        shape = (left.shape[0], right.shape[0])
        out = None if keep_sparse else self.empty(shape, left.dtype)
        batch = self._start_one(left, self.adopt(right), out, exact=exact)
        self.synchronize()
        return batch.result

    def _start_one(self, left: Left, right: Matrix, out: Array | None, *, exact: bool) -> Batch:
        return self.start(self.group([left], right, exact=exact), right, out)

    def _term_by_products(
        self, term: Term, right: Matrix, out: Array | None, *, exact: bool
    ) -> Matrix:
        """For the terms that no kernel takes in one pass. Call it inside `active()`."""
        block, conjugates = term.block, term.span is None and term.dtype.kind == "c"
        if out is not None and 0 in block.shape:
            out.fill(0)
            return out
        stays_sparse = is_sparse(block) and is_sparse(right)
        if term.span is not None:
            with self.sparse_calls() if is_sparse(right) else nullcontext():
                vectors = right[:, slice(*term.span)]
        else:
            shape = (block.shape[0], right.shape[0])
            space = None if stays_sparse else self.empty(shape, block.dtype)
            inner = self._start_one(block, right, space, exact=exact).result
            vectors = (inner.conj() if conjugates else inner).T
        by_columns = self._transposed(block) if term.by_columns is None else term.by_columns
        product = self._start_one(by_columns, vectors, out, exact=exact).result
        if conjugates:
            values = product.data if is_sparse(product) else product
            self.xp.conjugate(values, out=values)
        if is_sparse(block) or is_sparse(right):
            self.synchronize()  # What sparse calls allocate belongs to another stream.
        return product

    def mix(
        self, weights: NDArray[np.float64], inputs: Sequence[Tiles], outputs: Sequence[Tiles]
    ) -> None:
        """Set output tile i to Σⱼ weights[i, j] × input tile j, in one pass over the inputs.

        Tiles align at their top left corner, and inputs count as zero beyond their edges. Inputs
        are scaled before the sum, where a scale of zero also removes NaN, and outputs after it.
        """
        dtype = real_dtype(outputs[0].matrix.dtype)
        self._mix(np.ascontiguousarray(weights.T, dtype), describe(inputs), describe(outputs))

    @abstractmethod
    def _mix(self, weights: NDArray, inputs: NDArray[np.int64], outputs: NDArray[np.int64]) -> None:
        """`weights` has a row for each input, and the tiles' real dtype."""

    @abstractmethod
    def row_sums(self, matrix: Array) -> NDArray[np.float64]:
        """On the host, Σ|x| and Σx² over each row of a real, C-contiguous matrix."""

    def require(self, needed: int, purpose: str) -> None:
        """Refuse at once what would exhaust the device's memory."""
        if needed > self._unchecked_bytes and needed > (free := self.free_bytes()):
            raise OutOfMemoryError(
                f"{purpose} needs {describe_bytes(needed)} on {self.name}, "
                f"which has {describe_bytes(free)} free"
            )

    def _multiply_sparse(self, left: Matrix, right: Matrix, out: Array | None) -> Matrix:
        """By the sparse library."""
        shape = (left.shape[0], right.shape[0])
        if 0 in shape or any(is_sparse(side) and side.nnz == 0 for side in (left, right)):
            if out is None:
                return self.sparse.csr_matrix(shape, dtype=left.dtype)
            out.fill(0)
            return out
        product = self.sparse_product(left, right.T)
        if out is None:
            return product
        out[...] = product.toarray() if is_sparse(product) else product
        return out

    def sparse_product(self, left: Matrix, right: Matrix) -> Matrix:
        """`left @ right` in floating point, with long sums cut up. At least one is sparse."""
        if not is_sparse(left):
            return self.sparse_product(right.T, left.T).T
        runs = SparseRuns.of(left, self)
        if runs is None:
            return left @ right
        return runs.times_sparse(right, self) if is_sparse(right) else runs.times_dense(right)


def describe_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} bytes"
