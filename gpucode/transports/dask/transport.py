"""Workers inside a Dask cluster's: the master's end. `serving` is theirs."""

import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from time import perf_counter, sleep
from typing import Any

from distributed import Client

from gpucode.compute.blas_threads import blas_threads, usable_cores
from gpucode.compute.devices import CPU, current_position, open_backend, resolve_device
from gpucode.errors import GpucodeError, log
from gpucode.protocol.messages import Done, Order, Reply, RoundPlan
from gpucode.protocol.quorum import Quorum
from gpucode.transports.base import Round, Transport
from gpucode.transports.dask.channel import Channel, Packer, wake
from gpucode.transports.dask.members import Members
from gpucode.transports.dask.rounds import DaskRound
from gpucode.transports.remote import START_SECONDS, Prepare, share_of_cores, suits_a_round

_SECONDS_BETWEEN_LOOKS = 2e-3
_SECONDS_BETWEEN_COPIES = 100e-6


class DaskTransport(Transport):
    shares_memory = is_embedded = False
    is_elastic = True

    def __init__(self, client: Client, device: str) -> None:
        if client.status != "running":
            raise ValueError(f"client must be running, but it is {client.status}")
        if client.asynchronous:
            raise ValueError(
                "gpucode's calls block, which would stop an asynchronous client's event loop; "
                "use a synchronous Client, or make every call through asyncio.to_thread"
            )
        self.workers, self.scheduler = 0, client.scheduler.address
        self.backend = CPU
        # The caller's machine need not have a GPU, even if the workers must.
        if device != "cpu" and resolve_device("auto") == "gpu":
            self.backend = open_backend("gpu", current_position(), own_stream=False)
        self._packer = Packer(self.backend)
        self._backlog: list[tuple[int, Reply]] = []
        self._copying: set[Channel] = set()
        self._cores = usable_cores()
        self._members = Members(client, device)

    def await_workers(self, expected: int | None, meanwhile: Callable[[], None]) -> None:
        """Those that are there now: all of them if their number is given, or else a quorum."""
        members, quorum = self._members, Quorum(1, START_SECONDS)
        while (listed := members.listed) is None:
            if not quorum.seconds_left():
                raise GpucodeError(f"Dask's scheduler has not answered in {START_SECONDS:.0f} s")
            _pause(meanwhile)
        if expected not in (None, len(listed)):
            raise ValueError(
                f"workers={expected}, but the Dask cluster has {len(listed)}; leave workers out, "
                "or first call client.wait_for_workers"
            )
        quorum, answered = Quorum(len(listed) * (2 if expected else 1), START_SECONDS), 0
        while not all(member.has_answered for member in listed) and quorum.seconds_left():
            _pause(meanwhile)
            listed = members.listed or []
            if answered < (answered := sum(member.number is not None for member in listed)):
                quorum.note_progress(answered)
        if listed and all(member.refusal for member in listed):
            raise GpucodeError(
                f"no worker could start. The one at {listed[0].address}: {listed[0].refusal}"
            )
        if expected and (silent := [each.address for each in listed if not each.has_answered]):
            log.warning("these Dask workers have not answered yet: %s", ", ".join(silent))
        self.workers = members.joined

    def send(self, worker: int, order: Order | Prepare) -> None:
        self.send_together([([worker], order)])

    def send_together(self, orders: Iterable[tuple[Sequence[int], Any]]) -> None:
        """Each is pickled once for all its workers, and the event loop is woken once."""
        channels = []
        for workers, order in orders:
            packed = self._packer.pack(order)
            for channel in filter(None, map(self._members.channels.get, workers)):
                channel.queue(packed)
                channels.append(channel)
                if channel.is_copying:
                    self._copying.add(channel)
        if channels:
            wake(channels)

    def receive(self, timeout: float) -> list[tuple[int, Reply]]:
        replies, self._backlog = self._backlog, []
        return replies + self._take_replies(0.0 if replies else perf_counter() + timeout)

    def watch(self, deadline: float) -> Iterator[tuple[int, Reply]]:
        """The replies up to this `perf_counter` time. `receive` still returns them."""
        yield from self._backlog
        while replies := self._take_replies(deadline):
            self._backlog += replies
            yield from replies

    def forget_results(self, job: int) -> None:
        self._backlog = [
            (worker, reply)
            for worker, reply in self._backlog
            if not (isinstance(reply, Done) and reply.job == job)
        ]

    def _take_replies(self, until: float) -> list[tuple[int, Reply]]:
        while self._copying:
            for channel in self._copying:
                channel.flush()
            self._copying = {channel for channel in self._copying if channel.is_copying}
            soon = min(until, perf_counter() + _SECONDS_BETWEEN_COPIES)
            if (replies := self._members.replies.take_all(soon)) or soon == until:
                return replies
        return self._members.replies.take_all(until)

    def prepare(self, plan: RoundPlan) -> Round | None:
        return DaskRound(self, plan) if suits_a_round(plan, self.backend) else None

    @property
    def is_mid_message(self) -> bool:
        return bool(self._copying)

    def last_progress(self, worker: int) -> float:
        channel = self._members.channels.get(worker)
        return channel.moved_at if channel else 0.0

    def working(self) -> AbstractContextManager[object]:
        seats, host = (member.seat for member in self._members.listed or ()), socket.gethostname()
        neighbours = (seat.cores for seat in seats if seat and seat.host == host)
        return blas_threads(share_of_cores(self._cores, neighbours))

    def close(self) -> None:
        self._members.close()
        self._backlog.clear()
        self._members.replies.take_all(0)


def _pause(meanwhile: Callable[[], None]) -> None:
    meanwhile()
    sleep(_SECONDS_BETWEEN_LOOKS)
