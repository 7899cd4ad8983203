"""A worker's rank: relays between the master's channel and one local worker.

A CPU worker computes on another thread, because MPI moves large messages only while it is called.
A round is short and has no other traffic, so it runs on this thread.
"""

from contextlib import ExitStack
from time import perf_counter
from typing import Any

from mpi4py import MPI

from gpucode.compute.blas_threads import blas_threads, usable_cores
from gpucode.compute.devices import resolve_device, settled_on
from gpucode.launch.environment import local_rank
from gpucode.protocol.messages import LONGEST_ROUND_BYTES, Drop, Lost, Ping, Pong, Stop
from gpucode.transports.base import Backoff, rest
from gpucode.transports.embedded.host import Embedded
from gpucode.transports.embedded.streams import Streams
from gpucode.transports.embedded.threads import Threads
from gpucode.transports.mpi.channel import DATA_TAG, Channel
from gpucode.transports.mpi.control import (
    Configure,
    Configured,
    Farewell,
    Open,
    Opened,
    this_machine,
)
from gpucode.transports.mpi.rank_rounds import RankRounds
from gpucode.transports.remote import Prepare

_LONGEST_SLEEP_BESIDE_THE_GPU = 100e-6
_SPIN_AFTER_A_ROUND = 2e-3
"""Seconds. The next often follows at once, and a sleep overshoots by more than a round takes."""
_LONGEST_SLEEP = 12e-3
"""Seconds between the polls of an idle rank, which then takes under 1% of a core."""


def serve(comm: MPI.Comm, master: int = MPI.ANY_SOURCE) -> None:
    """Work until the master says farewell. Listening for any master fails once any rank dies."""
    backoff, status = Backoff(longest=_LONGEST_SLEEP), MPI.Status()
    while not comm.Iprobe(master, DATA_TAG, status):
        rest(backoff.interval())
    _Relay(Channel(comm, status.source, backoff, LONGEST_ROUND_BYTES), backoff).run()


class _Relay:
    def __init__(self, channel: Channel, backoff: Backoff) -> None:
        self._channel = channel
        self._backoff = backoff
        self._local: Embedded | None = None
        self._cleanup = ExitStack()
        self._rounds = RankRounds(channel)
        self._spin_until = self._ordered_at = 0.0

    def run(self) -> None:
        with self._cleanup:
            while self._take_orders():
                if not self._spin_until:
                    self._pass_on_replies()
            self._rounds.end()
            self._channel.send(Farewell())
            self._channel.drain()
            self._rounds.free_ended()
            self._channel.close()

    def _pass_on_replies(self) -> None:
        interval = self._backoff.interval()
        if self._rounds.step():
            interval = min(interval, _LONGEST_SLEEP_BESIDE_THE_GPU)
        if self._local and (replies := self._local.receive(interval)):
            self._channel.send(*(reply for _, reply in replies))
            if isinstance(replies[0][1], Pong) and len(replies) == 1 and self._channel.is_quiet:
                self._backoff.reset(self._ordered_at)  # Or pings would keep an idle rank awake.
        elif not self._local or not interval:
            rest(interval)

    def _take_orders(self) -> bool:
        spin_until, self._spin_until = self._spin_until, 0.0
        for message in self._channel.poll(spin_until):
            if not isinstance(message, Ping):
                self._ordered_at = self._channel.head_came_at
            if isinstance(message, int):
                if self._rounds.run(message) and self._local and not self._local.has_replies:
                    self._spin_until = perf_counter() + _SPIN_AFTER_A_ROUND
            elif isinstance(message, Farewell):
                return False
            elif isinstance(message, Open):
                hello = self._open(message)
                self._channel.send(Opened(message.number, hello, usable_cores(), this_machine()))
            elif isinstance(message, Configure):
                self._configure(message)
            elif isinstance(message, Prepare):
                self._rounds.prepare(message, self._local)
            elif isinstance(message, Drop) and self._rounds.drop(message.key):
                pass
            elif self._local is not None:
                if isinstance(message, Stop):
                    self._rounds.cancel()
                self._local.send(0, message)
        return True

    def _open(self, request: Open) -> Any:
        self._rounds.end()
        self._cleanup.close()
        self._local = None
        try:
            self._cleanup.enter_context(settled_on(request.device, local_rank()))
            local: Embedded
            if resolve_device(request.device) == "cpu":
                local = Threads([request.worker])
            else:
                local = Streams({request.worker: local_rank()})
            self._cleanup.callback(local.close)
            _, hello = local.receive(0)[-1]
            if not isinstance(hello, Lost):
                if local.backend.name != "cpu":
                    self._channel.use_gpu(local.backend)
                self._local = local
        except Exception as error:
            return Lost(str(error))
        return hello

    def _configure(self, request: Configure) -> None:
        self._cleanup.enter_context(blas_threads(request.blas_threads))
        gpu = self._channel.gpu
        if gpu and request.master_has_gpu and self._local and self._local.backend.name != "cpu":
            shares_slots = request.slot_handle is not None and gpu.import_slots(request.slot_handle)
            gpu.choose_route(shares_slots=shares_slots, peer_has_gpu=True)
            self._channel.send(Configured(shares_slots))
