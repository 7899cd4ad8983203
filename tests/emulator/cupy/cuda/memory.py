"""Device memory. As in CuPy, the pool reuses a freed block at once, but only on its own stream."""

import contextlib
import os
import sys
import threading
from collections import Counter
from functools import partial

from emulated import machine, memory, queues

from cupy.cuda import runtime, stream

_cached_bytes = Counter()
"""By queue, what the pool keeps for reuse."""
_used_bytes = Counter()
_pool_locks = {gpu: threading.RLock() for gpu in machine.gpus}
"""CuPy holds one while it frees blocks, so allocations wait for whatever that waits for."""


class OutOfMemoryError(MemoryError):
    pass


def unreserved_bytes(gpu):
    return gpu.total_bytes - memory.used_bytes[gpu] - default_pool.free_bytes()


class Memory:
    """Straight from cudaMalloc, and so fit for IPC. Freeing it waits for the GPU."""

    allocation = None

    def __init__(self, size):
        self.size, self.device_id = size, machine.current().index
        self._file = open(os.memfd_create("emulated GPU"), "rb")  # noqa: SIM115
        self.allocation = memory.Allocation(machine.current(), size, file=self._file.fileno())
        self.allocation.file, self.ptr = self._file.fileno(), self.allocation.start

    def __del__(self, is_finalizing=sys.is_finalizing):
        if self.allocation and not is_finalizing():
            queues.wait_for_gpus([self.allocation.gpu], "cudaFree")
            queues.chores.append(self.allocation.free)
            self._file.close()


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self.device_id, self._owner = ptr, size, device_id, owner
        self.allocation = memory.holding(ptr)


class _PooledMemory:
    allocation, ptr = None, 0

    def __init__(self, size):
        self.size, self.device_id = size, machine.current_index()
        if not size:
            return
        gpu, self._queue = machine.current(), stream.queue_of()
        with _pool_locks[gpu], queues.lock:
            queues.do_chores()
            try:
                self.allocation = allocation = memory.Allocation(gpu, size)
            except machine.CUDARuntimeError:
                raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes") from None
            self.ptr = allocation.start
            _used_bytes[gpu] += size
            _cached_bytes[self._queue] -= min(size, _cached_bytes[self._queue])
            # The block's last user may still be queued on this stream, and write anything.
            self._queue.after_queued_work(partial(allocation.bytes.fill, memory.POISON))

    def __del__(self, is_finalizing=sys.is_finalizing):
        if self.allocation and not is_finalizing():
            queues.chores.append(partial(_give_back, self._queue, self.allocation))


def _give_back(queue, allocation):
    _cached_bytes[queue] += allocation.size
    _used_bytes[queue.gpu] -= allocation.size
    if not queue.after_queued_work(allocation.free):
        allocation.free()


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def copy_from_device_async(self, source, size, stream=None):
        _copy(self.ptr, source.ptr, size, stream)

    def copy_from_host_async(self, address, size, stream=None):
        _copy(self.ptr, address, size, stream)

    def copy_to_host_async(self, address, size, stream=None):
        _copy(address, self.ptr, size, stream)

    def memset_async(self, value, size, stream=None):
        def fill(operation):
            allocation = memory.reach(operation, self.ptr, "memset")
            allocation.bytes[self.ptr - allocation.start :][:size] = value

        _queue_of(stream).add(fill)


def _copy(target, source, size, on):
    if size:
        pointer = (on or stream.get_current_stream()).ptr
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, pointer)


class MemoryPool:
    """All pools share their books. Each method is about the current GPU."""

    def __init__(self, allocator=None):
        pass

    def malloc(self, size):
        return MemoryPointer(_PooledMemory(size), 0)

    def used_bytes(self):
        with queues.lock:
            queues.do_chores()
            return _used_bytes[machine.gpus[machine.current_index()]]

    def free_bytes(self):
        return sum(self._cached().values())

    def total_bytes(self):
        return self.used_bytes() + self.free_bytes()

    def free_all_blocks(self, stream=None):
        only = stream and _queue_of(stream)
        for queue, size in self._cached().items():
            if size and only in (None, queue):
                with _pool_locks[queue.gpu]:
                    queues.wait_for_gpus([queue.gpu], "cudaFree")
                del _cached_bytes[queue]

    def _cached(self):
        gpu = machine.gpus[machine.current_index()]
        with queues.lock:
            queues.do_chores()
            return {queue: size for queue, size in _cached_bytes.items() if queue.gpu is gpu}


_queue_of = stream.queue_of
default_pool = MemoryPool()
malloc_managed = _process_allocator = default_pool.malloc
_thread = threading.local()


def alloc(size):
    return (getattr(_thread, "allocator", None) or _process_allocator)(size)


def set_allocator(allocator):
    global _process_allocator
    _process_allocator = allocator


@contextlib.contextmanager
def using_allocator(allocator):
    earlier, _thread.allocator = getattr(_thread, "allocator", None), allocator
    try:
        yield
    finally:
        _thread.allocator = earlier
