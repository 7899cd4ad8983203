"""An ordered stream of messages to and from one MPI rank, by non-blocking calls alone.

Messages travel in envelopes: a small pickled head, then each large array's bytes as they lie.
Sends are synchronous, so they complete only once received, and few are open at a time. A frozen
rank therefore ties up too little of MPI's buffers to stall the others.

A round's order takes the place of a head: a `ROUND_HEADER`, then the bytes of x. Its answer is the
bytes of the results, under a tag of their own, so that they land in the product itself.
"""

import io
import math
import os
import pickle
import struct
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from mpi4py import MPI

from gpucode.compute.arrays import Array
from gpucode.compute.backend import Backend
from gpucode.compute.pending import Pending
from gpucode.protocol.messages import SMALL_RIGHT_BYTES, Unreceived
from gpucode.transports.base import Backoff, rest
from gpucode.transports.packing import COPY_FAILED, HOST, SLOT, pickle_apart, subject_of

if TYPE_CHECKING:
    from gpucode.transports.mpi.gpu_routes import GpuRoutes

CHUNK_BYTES = 1 << 25
"""MPI counts are 32-bit, and `_WASTE` must be able to take a chunk."""

DATA_TAG, _SLOT_FREE_TAG, ANSWER_TAG = 31415, 31416, 31417
ROUND_HEADER = struct.Struct("8xq")
"""The round's number. It starts with a zero, which no pickle does."""
_MOST_BODY_BYTES_IN_HEAD = 1 << 15
_INLINE_BYTES = 1 << 14
_MOST_OPEN_SENDS = 4
_PARTS_AN_ENVELOPE = 128  # Few enough that their list fits in the head.
_NOTHING = np.empty(0, np.uint8)
_SLOT_NOT_FILLED = np.ones(1, np.uint8)
_WASTE = np.empty(CHUNK_BYTES, np.uint8)  # Takes no memory unless it is used.

_Entry: TypeAlias = tuple[int, int, int, bool, int]
"""A message's start in the body, its range of buffers, whether it is a load, and its key or job."""


class Channel:
    """Any method may raise `MPI.Exception` if the other rank has died."""

    def __init__(
        self, comm: MPI.Comm, rank: int, backoff: Backoff, head_bytes: int = SMALL_RIGHT_BYTES
    ) -> None:
        self.gpu: GpuRoutes | None = None
        self.last_sent: type | None = None
        self._backoff = backoff
        self._comm = comm
        self._rank = rank
        self._outgoing: deque[Any] = deque()
        self._incoming: list[Any] = []
        self._open_sends: deque[MPI.Request] = deque()
        self._sender: Iterator[None] | None = None
        self._receiver: Iterator[None] | None = None
        self._answer: MPI.Prequest | None = None
        self._posted: list[MPI.Request] = []
        self.head_came_at = self.moved_at = 0.0
        """When the other rank last took or delivered a part of a long message."""
        # Pages that no round touches take no memory.
        head = np.empty(ROUND_HEADER.size + head_bytes, np.uint8)
        self._head_bytes, self._awaits_head = head.data, False
        self._head_request = comm.Recv_init([head, MPI.BYTE], rank, DATA_TAG)
        self.round_operand = head[ROUND_HEADER.size :]
        """The x of the round that `poll` has just returned, until it is called again."""

    def use_gpu(self, backend: Backend) -> "GpuRoutes":
        """Let GPU arrays be sent: through the host, until a better route is chosen."""
        from gpucode.transports.mpi.gpu_routes import GpuRoutes

        self.gpu = self.gpu or GpuRoutes(backend)
        self.gpu.choose_route(shares_slots=False, peer_has_gpu=False)
        return self.gpu

    @property
    def has_unsent(self) -> bool:
        return self._sender is not None

    @property
    def is_quiet(self) -> bool:
        """Whether no message is part of the way through, in either direction."""
        return self._sender is None and self._receiver is None

    def drain(self, timeout: float = math.inf) -> None:
        """Wait until all that was sent has been received."""
        end = perf_counter() + timeout
        while (self.has_unsent or self._open_sends or self.is_answering) and perf_counter() < end:
            self.flush()
            rest(self._backoff.interval())

    def close(self) -> None:
        """Once the last message has been received."""
        self._head_request.Free()

    def send(self, *messages: Any) -> None:
        self.last_sent = type(messages[-1])
        self._outgoing.extend(messages)
        if self._sender is None:
            self._sender = self._send_all()
        self.flush()

    def standing_answer(self, results: np.ndarray) -> MPI.Prequest:
        """For `answer`, whenever `results` hold those of a round."""
        return self._comm.Send_init([results, MPI.BYTE], self._rank, ANSWER_TAG)

    def answer(self, request: MPI.Prequest) -> None:
        request.Start()
        self._answer = None if request.Test() else request
        self._backoff.reset()

    @property
    def is_answering(self) -> bool:
        if self._answer is not None and self._answer.Test():
            self._answer = None
        return self._answer is not None

    def flush(self) -> None:
        """Move the sends along."""
        while self._open_sends and self._open_sends[0].Test():
            self._open_sends.popleft()
            if self._sender is not None:
                self.moved_at = perf_counter()
        if self._sender is not None and next(self._sender, True):
            self._sender = None

    def poll(self, spin_until: float = 0.0) -> list[Any]:
        """Move both directions along, and return one envelope's messages, or a round's number.

        The next receive is posted only by the next call, so the last message leaves none open.
        Until the `perf_counter` time `spin_until`, it waits for a head by yielding the core.
        """
        if self._open_sends or self._sender is not None:
            self.flush()
        if self._receiver is None:
            if not self._awaits_head:
                self._head_request.Start()
                self._awaits_head = True
            while not self._head_request.Test():
                if perf_counter() >= spin_until:
                    return []
                os.sched_yield()
            self._awaits_head, self.head_came_at = False, self._backoff.reset()
            if not self._head_bytes[0]:
                return [*ROUND_HEADER.unpack_from(self._head_bytes)]
            self._receiver = self._receive_envelope()
        if not next(self._receiver, True):
            return []
        self._receiver = None
        messages, self._incoming = self._incoming, []
        return messages

    def _send_all(self) -> Iterator[None]:
        while self._outgoing:
            while len(self._open_sends) >= _MOST_OPEN_SENDS:
                yield
            body, buffers, contents = self._pack()
            if len(body) > _MOST_BODY_BYTES_IN_HEAD:
                buffers.append((HOST, np.frombuffer(body, np.uint8)))
                body = b""
            for index, (route, array) in enumerate(buffers):
                if self.gpu and not isinstance(array, np.ndarray):
                    staged = yield from self._await(partial(self.gpu.stage, route, array))
                    as_bytes = None if staged is None else staged.reshape(-1).view(np.uint8)
                    buffers[index] = route, as_bytes
            sizes = [(route, None if buffer is None else buffer.size) for route, buffer in buffers]
            yield from self._post(pickle.dumps((body, sizes, contents, CHUNK_BYTES)))
            for route, buffer in buffers:
                if buffer is None:
                    continue
                if route == SLOT:
                    yield from self._send_through_slot(buffer)
                else:
                    for chunk in _chunks(buffer, CHUNK_BYTES):
                        yield from self._post(chunk)

    def _pack(self) -> tuple[bytes, list[tuple[int, Array]], list[_Entry]]:
        """Pickle waiting messages one after another, with large arrays set aside."""
        buffers: list[tuple[int, Array]] = []
        body = io.BytesIO()
        contents: list[_Entry] = []
        while self._outgoing and len(buffers) + len(contents) < _PARTS_AN_ENVELOPE:
            message, start, before = self._outgoing.popleft(), body.tell(), len(buffers)
            buffers += pickle_apart(message, body, _INLINE_BYTES, self.gpu)
            subject = subject_of(message) if len(buffers) > before else (False, -1)
            contents.append((start, before, len(buffers), *subject))
        return body.getvalue(), buffers, contents

    def _post(self, buffer: Any, tag: int = DATA_TAG) -> Iterator[None]:
        while len(self._open_sends) >= _MOST_OPEN_SENDS:
            yield
        # mpi4py keeps the buffer alive with the request.
        self._open_sends.append(self._comm.Issend([buffer, MPI.BYTE], self._rank, tag))
        self._backoff.reset()

    def _receive(self, buffers: list[Array], tag: int = DATA_TAG) -> Iterator[None]:
        # If the other rank dies, the requests stay in `_posted`, and keep their buffers alive.
        requests = []
        for buffer in buffers:
            requests.append(self._comm.Irecv([buffer, MPI.BYTE], self._rank, tag))
            self._posted.append(requests[-1])
        for request in requests:
            while not request.Test():
                yield
            self.moved_at = self._backoff.reset()
        self._posted = list(filter(None, self._posted))

    def _await(self, start: Callable[[], Pending[Array]]) -> Generator[None, None, Array | None]:
        """The result of a GPU's copy; None if it fails, which must not end the whole rank."""
        try:
            copying = start()
            while not copying.is_over():
                yield
            self._backoff.reset()
            return copying.result
        except (RuntimeError, MemoryError):
            return None

    def _send_through_slot(self, buffer: Array) -> Iterator[None]:
        assert self.gpu
        for chunk in _chunks(buffer, self.gpu.slot_bytes):
            filled = yield from self._await(partial(self.gpu.fill_slot, chunk))
            yield from self._post(_SLOT_NOT_FILLED if filled is None else _NOTHING)
            yield from self._receive([_NOTHING], _SLOT_FREE_TAG)

    def _receive_envelope(self) -> Iterator[None]:
        body, sizes, contents, chunk_bytes = pickle.loads(self._head_bytes)
        buffers: list[Array | None] = []
        error = ""
        for route, size in sizes:
            buffer = None
            if size is not None:
                try:
                    buffer = self._allocate(route, size)
                except (RuntimeError, MemoryError):
                    error = traceback.format_exc()
                buffer = yield from self._receive_buffer(route, size, chunk_bytes, buffer)
            if buffer is None:
                error = error or COPY_FAILED
            buffers.append(buffer)
        pickles = memoryview(body or buffers.pop())  # type: ignore[arg-type]
        for start, first, last, is_load, number in contents:
            if not (error and any(buffer is None for buffer in buffers[first:last])):
                try:
                    self._incoming.append(
                        pickle.loads(pickles[start:], buffers=buffers[first:last])
                    )
                    continue
                except (RuntimeError, MemoryError):  # Rebuilding a sparse matrix uses the GPU.
                    error = traceback.format_exc()
            self._incoming.append(Unreceived(is_load, number, error))

    def _allocate(self, route: int, size: int) -> Array:
        return self.gpu.allocate(route, size) if self.gpu else np.empty(size, np.uint8)

    def _receive_buffer(
        self, route: int, size: int, chunk_bytes: int, buffer: Array | None
    ) -> Generator[None, None, Array | None]:
        """Returns `buffer` if it is whole. Without one, bytes are read and thrown away."""
        if route == SLOT:
            assert self.gpu
            for start in range(0, size, self.gpu.slot_bytes):
                not_filled = np.zeros(1, np.uint8)
                yield from self._receive([not_filled])
                if buffer is not None:
                    chunk = buffer[start : start + self.gpu.slot_bytes]
                    emptied = yield from self._await(partial(self.gpu.empty_slot, chunk))
                    if emptied is None or not_filled[0]:
                        buffer = None
                yield from self._post(_NOTHING, _SLOT_FREE_TAG)
        elif buffer is not None:
            yield from self._receive(_chunks(buffer, chunk_bytes))
        else:
            for _ in range(0, size, chunk_bytes):
                yield from self._receive([_WASTE])
        return buffer


def _chunks(buffer: Array, size: int) -> list[Array]:
    return [buffer[start : start + size] for start in range(0, buffer.size, size)]
