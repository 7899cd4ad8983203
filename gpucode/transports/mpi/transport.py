"""Workers on other MPI ranks: the master's end. `serving` is theirs."""

import socket
from collections.abc import Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

from mpi4py import MPI

from gpucode.compute.backend import Backend
from gpucode.compute.blas_threads import blas_threads, usable_cores
from gpucode.compute.devices import open_backend, settled_on
from gpucode.launch.environment import local_rank
from gpucode.protocol.messages import Failed, Hello, Lost, Order, Reply, RoundPlan, Unreceived
from gpucode.protocol.quorum import Quorum
from gpucode.transports.base import Round, Transport
from gpucode.transports.mpi.control import (
    Configure,
    Configured,
    Declined,
    Open,
    Opened,
    this_machine,
)
from gpucode.transports.mpi.ranks import Ranks
from gpucode.transports.mpi.rounds import MpiRound
from gpucode.transports.remote import START_SECONDS, share_of_cores, suits_a_round


class MpiTransport(Transport):
    shares_memory = is_embedded = False

    def __init__(self, ranks: Ranks, device: str) -> None:
        self.workers = len(ranks.channels)
        with settled_on(device, local_rank()):
            self.backend: Backend = open_backend(device, local_rank(), own_stream=False)
        # At a lower level, our threads could meet the program's own MPI calls.
        self.allows_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._ranks = ranks
        self._opened: dict[int, Opened] = {}
        self._unconfigured: list[int] = []
        self._backlog: list[tuple[int, Reply]] = [(w, Lost(why)) for w, why in ranks.dead.items()]

        ranks.openings += 1
        for worker in range(self.workers):
            ranks.send(worker, Open(ranks.openings, worker, device))
        quorum = Quorum(self.workers, START_SECONDS)
        while len(self._opened.keys() | ranks.dead.keys()) < self.workers and quorum.seconds_left():
            if replies := self._sort_out(ranks.receive(quorum.seconds_left())):
                self._backlog += replies
                quorum.note_progress(len(self._opened.keys() | ranks.dead.keys()))
        self._configure()
        self._own_blas_threads = self._share_of_cores(this_machine(), usable_cores())

    def send(self, worker: int, order: Order) -> None:
        self._ranks.send(worker, order)

    def receive(self, timeout: float) -> list[tuple[int, Reply]]:
        replies, self._backlog = self._backlog, []
        replies += self._sort_out(self._ranks.receive(0 if replies else timeout))
        self._configure()
        return replies

    def flush(self, workers: Sequence[int], timeout: float) -> None:
        end, channels = perf_counter() + timeout, self._ranks.channels
        while (
            any(channels[w].has_unsent and w not in self._ranks.dead for w in workers)
            and perf_counter() < end
        ):
            self._backlog += self._sort_out(self._ranks.receive(1e-3))

    def prepare(self, plan: RoundPlan) -> Round | None:
        return MpiRound(self._ranks, plan) if suits_a_round(plan, self.backend) else None

    @property
    def is_mid_message(self) -> bool:
        ranks = self._ranks
        living = (channel for w, channel in enumerate(ranks.channels) if w not in ranks.dead)
        return bool(ranks.late) or not all(channel.is_quiet for channel in living)

    def last_progress(self, worker: int) -> float:
        return self._ranks.channels[worker].moved_at

    def working(self) -> AbstractContextManager[object]:
        return blas_threads(self._own_blas_threads)

    def close(self) -> None:
        """The ranks stay, for the next cluster."""

    def _sort_out(self, received: list[tuple[int, Any]]) -> list[tuple[int, Reply]]:
        """Handle the transport's own messages, and drop what an earlier opening left behind."""
        replies: list[tuple[int, Reply]] = []
        for worker, message in received:
            if isinstance(message, Opened):
                if message.number == self._ranks.openings:
                    self._opened[worker] = message
                    self._unconfigured.append(worker)
                    replies.append((worker, message.hello))
            elif isinstance(message, Configured):
                if worker in self._opened and (gpu := self._ranks.channels[worker].gpu):
                    gpu.choose_route(shares_slots=message.shares_slots, peer_has_gpu=True)
            elif isinstance(message, Unreceived):
                replies.append((worker, Failed(message.number, message.error)))
            elif isinstance(message, Declined):
                pass
            elif worker in self._opened or isinstance(message, Lost):
                replies.append((worker, message))
        return replies

    def _configure(self) -> None:
        while self._unconfigured:
            worker = self._unconfigured.pop()
            _, hello, cores, machine = self._opened[worker]
            if isinstance(hello, Lost):
                continue
            handle = None
            if has_gpu := self.backend.name != "cpu":
                gpu = self._ranks.channels[worker].use_gpu(self.backend)
                if hello.device != "cpu" and hello.host == socket.gethostname():
                    handle = gpu.export_slots()
            threads = self._share_of_cores(machine, cores)
            self._ranks.send(worker, Configure(threads, has_gpu, handle))

    def _share_of_cores(self, machine: str, cores: frozenset[int]) -> int:
        neighbours = (
            opened.cores
            for opened in self._opened.values()
            if isinstance(opened.hello, Hello) and opened.machine == machine
        )
        return share_of_cores(cores, neighbours)
