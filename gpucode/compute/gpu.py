"""One GPU, through CuPy: our kernels for mixes and small subtasks, cuBLAS for the rest."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from itertools import pairwise, takewhile
from typing import TypeVar, cast

import cupy
import cupyx.scipy.sparse
import numpy as np
from numpy.typing import NDArray

from gpucode.compute import cublas, gpu_kernels, ordered_plans, term_plans
from gpucode.compute.arrays import Array, Kind, Matrix, Sparse, gpu_index, is_sparse
from gpucode.compute.backend import Backend, Batch, Group
from gpucode.compute.gpu_copies import copier_of, download, upload
from gpucode.compute.gpu_lanes import LibraryCall, borrow_lane, helper_of
from gpucode.compute.gpu_streams import OnStream, is_idle
from gpucode.compute.ordered import OrderedGroup, OrderedLauncher
from gpucode.compute.pending import OVER, Pending
from gpucode.compute.terms import Left, Term

T = TypeVar("T")

_MOST_CALLS_AT_ONCE = 256
"""The driver makes the host wait once about 1,000 launches are queued."""

_latest_trims: dict[int, Pending] = {}


class GpuBackend(Backend):
    """Works on a stream of its own for a worker, and on the caller's current one otherwise."""

    xp = cupy
    sparse = cupyx.scipy.sparse
    is_asynchronous = True

    def __init__(self, index: int, *, own_stream: bool) -> None:
        self.index = index
        self.name = f"gpu:{index}"
        self._lane = borrow_lane(index, self) if own_stream else None
        self._device = cupy.cuda.Device(index)

    def hardware(self) -> str:
        return self._device.pci_bus_id

    def active(self) -> AbstractContextManager[object]:
        return OnStream(self._device, self._lane.stream) if self._lane else self._device

    def synchronize(self) -> None:
        with self._device:
            (self._lane.stream if self._lane else cupy.cuda.get_current_stream()).synchronize()

    def check(self) -> None:
        is_idle(copier_of(self.index).stream)  # Even selecting a failed GPU may raise.

    def aside(self, work: Callable[[Backend], T]) -> Pending[T]:
        return helper_of(self.index).submit(lambda: work(_for_errands(self.index)))

    def adopt(self, matrix: Kind) -> Kind:
        source = gpu_index(matrix)
        if source == self.index:
            return matrix
        with self.active():
            if is_sparse(matrix):
                kind = self.sparse.csc_matrix if matrix.format == "csc" else self.sparse.csr_matrix
                parts = tuple(map(self.adopt, (matrix.data, matrix.indices, matrix.indptr)))
                copy = kind(parts, shape=matrix.shape)
            elif source is None:
                copy = upload(matrix)
            else:
                # Our stream knows nothing of the other GPU's work, but workers get finished arrays.
                array: cupy.ndarray = matrix
                if not (self._lane and array.flags.forc):
                    with array.device:
                        array = array if array.flags.forc else array.copy()
                        cupy.cuda.get_current_stream().synchronize()
                copy = cupy.asarray(array)
        self.synchronize()
        return copy

    def start_copy(self, matrix: Kind, to: str) -> Pending[Kind]:
        copying: Pending | None = None
        if not is_sparse(matrix):
            copier = copier_of(self.index)
            if isinstance(matrix, np.ndarray):
                copying = copier.from_host(matrix)
            elif matrix.flags.forc and to == "cpu":
                copying = copier.to_host(matrix)
            elif matrix.flags.forc:
                copying = copier.to_gpu(matrix, int(to.removeprefix("gpu:")))
        if copying is None and to == "cpu":
            return self.aside(lambda backend: _download_on(backend, matrix))
        return copying or super().start_copy(matrix, to)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        with self.active():
            return cupy.empty(shape, dtype)

    def free_bytes(self) -> int:
        with self.active():
            return cupy.cuda.Device().mem_info[0] + cupy.get_default_memory_pool().free_bytes()

    @contextmanager
    def sparse_calls(self) -> Iterator[None]:
        # All streams share one cuSPARSE handle, and on a worker's stream CuPy's sparse × sparse
        # product gives wrong results. So the handle and its calls keep to the default stream.
        self.synchronize()
        with OnStream(self._device, cupy.cuda.Stream.null):
            cupy.cuda.cusparse.setStream(cupy.cuda.device.get_cusparse_handle(), 0)
            yield
            cupy.cuda.Stream.null.synchronize()

    def trim(self) -> None:
        def free_spare_blocks(errands: Backend) -> None:
            # Freeing waits for the GPU with the pool locked, which would block every allocation.
            self._device.synchronize()
            pool = cupy.get_default_memory_pool()
            for backend in (self, errands):
                with backend.active():
                    pool.free_all_blocks(cupy.cuda.get_current_stream())
            pool.free_all_blocks(copier_of(self.index).landing)
            pool.free_all_blocks(cupy.cuda.Stream.null)  # Where a function's rows are computed.

        _latest_trims[self.index] = self.aside(free_spare_blocks)

    @property
    def trimming(self) -> Pending:
        return _latest_trims.get(self.index, OVER)

    def release(self, work: list[Pending]) -> None:
        def wait_and_clear(_: Backend) -> None:
            try:
                self.synchronize()
                copier_of(self.index).stream.synchronize()
            finally:
                work.clear()

        self.aside(wait_and_clear)

    def prepare(self, left: Kind) -> Kind:
        if not is_sparse(left):
            return left
        with self.active():
            return ordered_plans.with_tickets(left)

    def _transposed(self, left: Matrix) -> Matrix:
        if not is_sparse(left):
            return left.T
        with self.sparse_calls():
            by_rows = left.T.tocsr()  # Our kernels would otherwise need atomic sums.
        return self.prepare(by_rows)

    def term(self, block: Matrix) -> Term:
        needs_a_copy = is_sparse(block) and not term_plans.is_tall(block)
        return Term(block, self._transposed(block) if needs_a_copy else None)

    def group(self, lefts: Sequence[Left], right: Matrix, *, exact: bool) -> Group:
        if isinstance(lefts[0], Term):
            terms = cast(Sequence[Term], lefts)
            if planner := term_plans.planner_for(terms[0], right):
                alike = takewhile(lambda t: term_plans.planner_for(t, right) is planner, terms)
                return OrderedGroup(list(alike), planner, right.shape[0])
            return _ByProducts(terms, right, exact=exact)
        return self._group_of_matrices(cast(Sequence[Matrix], lefts), right, exact=exact)

    def _group_of_matrices(self, lefts: Sequence[Matrix], right: Matrix, *, exact: bool) -> Group:
        vectors, planner = right.shape[0], ordered_plans.planner_for(lefts[0], right)
        with self.active():
            if planner:
                alike = takewhile(lambda m: ordered_plans.planner_for(m, right) is planner, lefts)
                return OrderedGroup(list(alike), planner, vectors)
            # A library may choose its order of summing by the size of the whole call.
            if is_sparse(lefts[0]) or is_sparse(right):
                return Group(lefts[:1] if exact else lefts)
            stack = cublas.Stack(lefts[:1] if exact else lefts, vectors)
            small = list(takewhile(lambda left: ordered_plans.suits_tiles(left, vectors), lefts))
            if small and (exact or len(small) > len(stack.lefts) == 1):
                return OrderedGroup(small, ordered_plans.plan_tiles, vectors)
            return stack

    def submit(self, group: Group, right: Matrix, out: Array | None) -> Batch:
        assert self._lane
        kind = _kind_of_call(group, right, out)
        if self._lane.is_ready_for(kind):
            return self.start(group, right, out)
        start = partial(self.start, group, right, out)
        return self._lane.start_aside(start, len(group.lefts), kind)

    def start(self, group: Group, right: Matrix, out: Array | None) -> Batch:
        with self.active():
            if isinstance(group, OrderedGroup):
                if not isinstance(right, cupy.ndarray):
                    right = ordered_plans.with_narrow_indices(cast(Sparse, right).tocsr())
                # The caller's stream may be another one each time, so its launches share nothing.
                launcher = self._lane.launcher() if self._lane else OrderedLauncher()
                return group.start(launcher, right, out)
            if isinstance(group, cublas.Stack):
                handle = self._lane.cublas_handle() if self._lane else cupy.cuda.get_cublas_handle()
                assert out is not None
                cublas.multiply(handle, group.matrix, right, out)
                return LibraryCall(out, group, right)
            if isinstance(group, _ByProducts):
                for term, rows in zip(group.terms, pairwise(group.row_bounds), strict=True):
                    place = None if out is None else out[slice(*rows)]
                    product = self._term_by_products(term, right, place, exact=group.is_exact)
                return LibraryCall(product if out is None else out, group, right)
            with self.sparse_calls():
                lefts = cast(Sequence[Matrix], group.lefts)
                left = self.sparse.vstack(lefts, format="csr") if lefts[1:] else lefts[0]
                product = self._multiply_sparse(left, right, out)
            return LibraryCall(product, group, right)

    def _mix(self, weights: NDArray, inputs: NDArray[np.int64], outputs: NDArray[np.int64]) -> None:
        with self.active():
            gpu_kernels.mix(weights, inputs, outputs)

    def row_sums(self, matrix: Array) -> NDArray[np.float64]:
        with self.active():
            return gpu_kernels.row_sums(matrix)


class _ByProducts(Group):
    """Terms that are each one or two ordinary products. They end together, so they are few."""

    def __init__(self, terms: Sequence[Term], right: Matrix, *, exact: bool) -> None:
        count = 1 if is_sparse(right) else cublas.worth_a_call(terms[0].block.size, right.shape[0])
        # Each term has one way to be computed, or its bits would depend on its group.
        alike = takewhile(lambda term: not term_plans.planner_for(term, right), terms[:count])
        self.terms, self.is_exact = list(alike), exact
        super().__init__(self.terms)


@cache
def _for_errands(index: int) -> GpuBackend:
    return GpuBackend(index, own_stream=True)


def _download_on(backend: Backend, matrix: Kind) -> Kind:
    with backend.active():
        return download(matrix)


def _kind_of_call(group: Group, right: Matrix, out: cupy.ndarray) -> Hashable:
    """Equal for calls that use the same kernels. None for a call that may always wait."""
    if not isinstance(right, cupy.ndarray):
        return None
    if isinstance(group, OrderedGroup):
        return group.plan.kernel, group.needs_copy_of(right)
    if isinstance(group, cublas.Stack) and cublas.calls(group.matrix, out) <= _MOST_CALLS_AT_ONCE:
        return right.dtype, *((m.shape, m.strides) for m in (group.matrix, right, out))
    return None
