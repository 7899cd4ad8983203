"""The host's side of kernels/ordered.cuh: launch subtasks, watch them, stop them."""

import struct
from collections.abc import Sequence

import cupy
import numpy as np

from gpucode.compute import gpu_kernels, pinned
from gpucode.compute.arrays import Matrix
from gpucode.compute.backend import LARGEST_GROUP, Batch, Group
from gpucode.compute.cuda_sources import THREADS
from gpucode.compute.gpu_streams import is_idle
from gpucode.compute.ordered_plans import Planner, layout
from gpucode.compute.terms import Left
from gpucode.errors import OutOfMemoryError

_BLOCKS_PER_MULTIPROCESSOR = 4
_ORDER_AND_OPERANDS = struct.Struct("13q")


class OrderedLauncher:
    """Launches share their counters, so they must all go to the stream that is current now."""

    def __init__(self) -> None:
        device = cupy.cuda.Device()
        self.device, self.stream = device.id, cupy.cuda.get_current_stream()
        self.most_blocks = device.attributes["MultiProcessorCount"] * _BLOCKS_PER_MULTIPROCESSOR
        self._counters = cupy.zeros(2 + LARGEST_GROUP, np.uint64)
        signals = pinned.borrow((1 + LARGEST_GROUP,), np.dtype(np.int64))
        if signals is None:
            raise OutOfMemoryError("the host cannot pin any more memory")
        signals[...] = 0
        self.addresses = (self._counters.data.ptr, signals.ctypes.data)
        self.signals = signals.data
        self.launches = 0


class OrderedGroup(Group):
    """One launch, worked out beforehand: that takes several times as long as launching does."""

    def __init__(self, lefts: Sequence[Left], planner: Planner, vectors: int) -> None:
        super().__init__(lefts)
        self.plan = plan = planner(self, vectors)
        shared = [0] * bool(plan.scratch_bytes) + plan.fields
        fields = [*shared, *(field for subtask in plan.subtasks for field in subtask)]
        size = _ORDER_AND_OPERANDS.size + 8 * (len(shared) + LARGEST_GROUP * len(plan.subtasks[0]))
        self._argument = bytearray(size)
        struct.pack_into(f"{len(fields)}q", self._argument, _ORDER_AND_OPERANDS.size, *fields)
        self._arguments = (np.frombuffer(self._argument, [("fields", np.int64, size // 8)]),)

    def needs_copy_of(self, vectors: cupy.ndarray) -> bool:
        if self.plan.takes_strides:
            return False
        return not vectors.flags.c_contiguous or vectors.data.ptr % 16 != 0

    def start(self, launcher: OrderedLauncher, vectors: Matrix, out: cupy.ndarray) -> Batch:
        plan, given = self.plan, vectors
        if self.needs_copy_of(given):
            vectors = given.copy()
        launcher.launches += 1
        _ORDER_AND_OPERANDS.pack_into(
            self._argument,
            0,
            launcher.launches,
            *launcher.addresses,
            plan.tickets_per_subtask,
            len(self.lefts),
            *layout(vectors),
            vectors.shape[0],
            out.data.ptr,
            out.strides[0] // out.itemsize,
        )
        blocks = min(plan.tickets_per_subtask * len(self.lefts), launcher.most_blocks)
        if plan.scratch_bytes:
            # Only this stream can get the memory again, so we need not hold on to it.
            scratch = cupy.cuda.alloc(plan.scratch_bytes + blocks * plan.bytes_per_thread_block)
            if plan.zeroed_bytes:
                scratch.memset_async(0, plan.zeroed_bytes, launcher.stream)
            struct.pack_into("q", self._argument, _ORDER_AND_OPERANDS.size, scratch.ptr)
        gpu_kernels.load(*plan.kernel, launcher.device)((blocks,), (THREADS,), self._arguments)
        return _OrderedBatch(launcher, self, out, given, vectors)


class _OrderedBatch(Batch):
    def __init__(
        self, launcher: OrderedLauncher, group: Group, out: cupy.ndarray, *in_use: Matrix
    ) -> None:
        super().__init__(out, len(group.lefts))
        self._in_use = (group, in_use)
        self._launcher, self._number = launcher, launcher.launches
        self._finished = 0

    def finished(self) -> int:
        signals, finished = self._launcher.signals, self._finished
        while finished < self.count and signals[1 + finished] >= self._number:
            finished += 1
        if finished == self._finished:
            self.is_over()  # A failed GPU gives no signal, but makes this raise.
        self._finished = finished
        return finished

    def cancel(self) -> None:
        signals = self._launcher.signals
        signals[0] = max(signals[0], self._number)

    def is_over(self) -> bool:
        return is_idle(self._launcher.stream)
