"""One GPU, through CuPy: our kernels for mixes and a few vectors, cuBLAS for the rest."""

import queue
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import takewhile

import cupy
import cupyx.scipy.sparse
import numpy as np
from numpy.typing import NDArray

from gpucode.compute import cublas, gpu_kernels
from gpucode.compute.arrays import Array, Matrix, gpu_index, is_sparse
from gpucode.compute.backend import Backend, Batch, Group
from gpucode.compute.ordered import OrderedGroup, OrderedLauncher, can_order, with_tickets


class GpuBackend(Backend):
    """Works on a stream of its own for a worker, and on the caller's current one otherwise."""

    xp = cupy
    sparse = cupyx.scipy.sparse
    is_asynchronous = True

    def __init__(self, index: int, *, own_stream: bool) -> None:
        self.index = index
        self.name = f"gpu:{index}"
        self._lane = _borrow_lane(self) if own_stream else None
        self._device = cupy.cuda.Device(index)
        self._active = _Selection(self._device, self._lane.stream) if self._lane else self._device

    def hardware(self) -> str:
        return self._device.pci_bus_id

    def active(self) -> AbstractContextManager[object]:
        return self._active

    def synchronize(self) -> None:
        with self.active():
            cupy.cuda.get_current_stream().synchronize()

    def adopt(self, matrix: Matrix) -> Matrix:
        source = gpu_index(matrix)
        if source == self.index:
            return matrix
        with self.active():
            if is_sparse(matrix):
                kind = self.sparse.csc_matrix if matrix.format == "csc" else self.sparse.csr_matrix
                parts = tuple(map(self.adopt, (matrix.data, matrix.indices, matrix.indptr)))
                return kind(parts, shape=matrix.shape)
            if source is not None:
                # The copy runs on our stream, which knows nothing of the other device's work.
                with matrix.device:
                    matrix = matrix if matrix.flags.forc else matrix.copy()
                    cupy.cuda.get_current_stream().synchronize()
            copy = cupy.asarray(matrix)
            cupy.cuda.get_current_stream().synchronize()
        return copy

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
        from cupy_backends.cuda.libs import cusparse

        self.synchronize()
        with self._device, cupy.cuda.Stream.null:
            cusparse.setStream(cupy.cuda.device.get_cusparse_handle(), 0)
            yield
            cupy.cuda.Stream.null.synchronize()

    def trim(self) -> None:
        with self.active():
            cupy.get_default_memory_pool().free_all_blocks(cupy.cuda.get_current_stream())

    def prepare(self, left: Matrix) -> Matrix:
        if not is_sparse(left):
            return left
        with self.active():
            return with_tickets(left)

    def group(self, lefts: Sequence[Matrix], right: Matrix, *, exact: bool = True) -> Group:
        with self.active():
            if in_order := list(takewhile(lambda left: can_order(left, right), lefts)):
                # The caller's stream may be another one each time, so its launches share nothing.
                launcher = self._lane.launcher if self._lane else OrderedLauncher()
                return OrderedGroup(launcher, in_order, len(right))
            if is_sparse(lefts[0]) or is_sparse(right):
                return Group(lefts[:1])
            return cublas.Stack(lefts[:1] if exact else lefts, len(right))

    def start(self, group: Group, right: Matrix, out: Array | None) -> Batch:
        with self.active():
            if isinstance(group, OrderedGroup):
                return group.start(right, out)
            if isinstance(group, cublas.Stack):
                handle = self._lane.cublas_handle if self._lane else cupy.cuda.get_cublas_handle()
                cublas.multiply(handle, group.matrix, right, out)
            elif is_sparse(right):
                with self.sparse_calls():
                    out = self._multiply_sparse(group.lefts[0], right, out)
            else:
                self._multiply_sparse(group.lefts[0], right, out)
            return _LibraryCall(out, group, right)

    def _sparse_times_dense(self, sparse: Matrix, dense: Array, out: Array) -> None:
        gpu_kernels.sparse_times_dense(sparse, dense, out)

    def _mix(self, weights: NDArray, inputs: NDArray[np.int64], outputs: NDArray[np.int64]) -> None:
        with self.active():
            gpu_kernels.mix(weights, inputs, outputs)

    def row_sums(self, matrix: Array) -> NDArray[np.float64]:
        with self.active():
            return gpu_kernels.row_sums(matrix)


class _Lane:
    """A stream, with what must not be shared among streams."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)

    @cached_property
    def cublas_handle(self) -> int:
        """cuBLAS gives the same bits every time only if each stream has its own."""
        return cupy.cuda.cublas.create()

    @cached_property
    def launcher(self) -> OrderedLauncher:
        return OrderedLauncher()


_spare_lanes: defaultdict[int, queue.SimpleQueue[_Lane]] = defaultdict(queue.SimpleQueue)


def _borrow_lane(backend: GpuBackend) -> _Lane:
    """Lanes are reused: they are slow to make, and CuPy keeps a memory pool for every stream."""
    spare = _spare_lanes[backend.index]
    try:
        lane = spare.get_nowait()
    except queue.Empty:
        with cupy.cuda.Device(backend.index):
            lane = _Lane()
    weakref.finalize(backend, spare.put, lane)
    return lane


class _LibraryCall(Batch):
    """Subtasks in cuBLAS or cuSPARSE, which end together and cannot be cancelled."""

    def __init__(self, result: Matrix, group: Group, right: Matrix) -> None:
        super().__init__(result, len(group.lefts))
        self._in_use = (group, right)
        self._end = cupy.cuda.Event(disable_timing=True)
        self._end.record()

    def finished(self) -> int:
        return self.count if self._end.done else 0

    def is_over(self) -> bool:
        return self._end.done


class _Selection:
    """A device and a stream as one context manager. CuPy keeps what they replace, by thread."""

    def __init__(self, device: cupy.cuda.Device, stream: cupy.cuda.Stream) -> None:
        self._device = device
        self._stream = stream

    def __enter__(self) -> None:
        self._device.__enter__()
        self._stream.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._stream.__exit__(*exception)
        self._device.__exit__(*exception)
