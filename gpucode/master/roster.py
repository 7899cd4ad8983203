"""The master's view of its workers: who is alive, and what each may be sent without piling up."""

import traceback
from collections.abc import Iterable
from time import perf_counter

from gpucode.errors import GpucodeError, log
from gpucode.master.peer import Peer, Shipment, WorkerRecord
from gpucode.protocol.messages import (
    Compiling,
    Drop,
    Failed,
    Hello,
    Load,
    Loaded,
    Lost,
    Order,
    Ping,
    Pong,
    Reply,
    Run,
    Seen,
    Skip,
    Stop,
    Stopped,
    Unreceived,
    payload_bytes,
)
from gpucode.protocol.quorum import LEAST_SECONDS_TO_LOSE
from gpucode.sources.reader import Reader
from gpucode.sources.remote import Remote
from gpucode.transports.base import Transport

_SECONDS_BETWEEN_PINGS = 1.0
_LONGEST_ABSENCE = 1.0
"""Seconds without listening that count as a worker's silence. Its answer may have been stuck."""
_MOST_LOADS_OUT = 2


class Roster:
    """A worker keeps its number for life, and a newcomer's `Hello` gives it the next.

    Any thread may read `records`, `alive` and `seats` at any time. All else needs the master's
    session. A worker that is gone for good costs a product nothing, however many have been.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._listened_at = now = perf_counter()
        self._peers = [Peer(seat, seat, now) for seat in range(transport.workers)]
        self._remaining = dict(enumerate(self._peers))
        """Those that are not gone for good."""
        self.seats = tuple(self._remaining)
        """The workers that a code or a straggler model is for. Newcomers replace the lost here."""
        self._shipping: set[int] = set()
        self._next_in_background = self._bytes_sent = 0
        self.seconds_to_lose = LEAST_SECONDS_TO_LOSE
        """For a worker that owes a report on its work. It follows the subtasks' length."""
        self.owing: set[int] = set()
        """The workers that have not answered an order to load or to stop."""
        self.unreadable: dict[int, Exception] = {}
        """By key, why an operand cannot be had: the master failed to read it, or it has changed."""
        self._read_from: dict[int, Remote] = {}
        """By key, the source whose rows the workers read for it."""
        self.records: tuple[WorkerRecord, ...] = ()
        self.alive: tuple[int, ...] = ()
        """The workers that have neither died nor stopped answering. The latter can come back."""
        self._publish()

    def __len__(self) -> int:
        return len(self._peers)

    def hello(self, worker: int) -> Hello | None:
        return self._peers[worker].hello

    def seat(self, worker: int) -> int:
        return self._peers[worker].seat

    def seated(self, count: int | None = None) -> tuple[int, ...]:
        """At most so many of the `seats`' workers, in order. The lost are the first left out."""
        chosen = sorted(self.seats, key=lambda worker: worker not in self._remaining)[:count]
        return tuple(sorted(chosen)) if self._remaining or not self._transport.is_elastic else ()

    def check_code_size(self, count: int) -> None:
        """Where workers come and go, a code may be for those that are there, or that should be."""
        least = len(self._remaining if self._transport.is_elastic else self.seats)
        if least and not least <= count <= len(self.seats):
            raise ValueError(f"the code is for {count} workers, but the cluster has {least}")

    def hardware(self, worker: int) -> str:
        """Equal for workers that take time from each other."""
        hello = self._peers[worker].hello
        return hello.hardware if hello else str(worker)

    def why_lost(self, worker: int) -> str | None:
        """None unless it is gone for good."""
        return self._peers[worker].lost

    def overdue_since(self, worker: int) -> float | None:
        """When a silence began that should count against a new product's patience."""
        peer = self._peers[worker]
        if not (peer.is_behind or peer.is_silent):
            return None
        return peer.heard_at if peer.owes_since is None else peer.owes_since

    def is_behind(self, worker: int) -> bool:
        return self._peers[worker].is_behind

    def is_compiling(self, worker: int) -> bool:
        return self._peers[worker].is_compiling and self._peers[worker].is_alive

    def is_loading(self, worker: int, key: int) -> bool:
        """Whether it still has to take in some of this operand."""
        peer = self._peers[worker]
        keys = [*peer.loads_out, *peer.reads_out, *(shipment.key for shipment in peer.shipments)]
        return key in keys

    def reads_out(self, worker: int) -> int:
        return len(self._peers[worker].reads_out)

    def owes_an_old_read(self, worker: int) -> bool:
        """One that is no longer wanted, and that any new read would queue behind."""
        peer = self._peers[worker]
        return not peer.keys.issuperset(peer.reads_out)

    def waits_for(self, reader: Reader) -> bool:
        """Any thread may ask."""
        return any(source.attach.reader is reader for source in list(self._read_from.values()))

    def room(self, worker: int) -> int | None:
        """Its device's free bytes, when it last took an operator in."""
        return self._peers[worker].room

    def extra_bytes(self, workers: Iterable[int], key: int) -> int:
        """That they hold for this operand, beside its blocks and mixes. Any thread may ask."""
        return sum(self._peers[worker].extra_bytes.get(key, 0) for worker in workers)

    def admitted(self, now: float) -> tuple[int, ...]:
        """The live workers, less those that keep coming and going, unless there are no others."""
        return tuple(w for w in self.alive if self._peers[w].probation.is_over(now)) or self.alive

    def has_failed(self, worker: int, key: int) -> bool:
        return key in self._peers[worker].broken_keys

    def keep_up(self, workers: Iterable[int]) -> bool:
        """Whether none of them has anything left to do but to confirm the latest stop."""
        peers = (self._peers[worker] for worker in self.owing.intersection(workers))
        return not any(peer.loads_out or peer.stops_out > 1 for peer in peers)

    def failed_to_load(self, key: int) -> list[int]:
        return [worker for worker in self.alive if key in self._peers[worker].broken_keys]

    def share_hardware(self, workers: Iterable[int]) -> bool:
        hardware = list(map(self.hardware, workers))
        return len(set(hardware)) < len(hardware)

    def take_bytes_sent(self) -> int:
        """Of operands, since the last call."""
        sent, self._bytes_sent = self._bytes_sent, 0
        return sent

    def let_read(self, worker: int, key: int, source: Remote) -> None:
        """Call it before shipping loads of this key that the worker reads itself."""
        self._read_from[key], peer = source, self._peers[worker]
        if source.attach.key not in peer.keys and peer.lost is None:
            peer.keys.add(source.attach.key)
            self._send(worker, source.attach)

    def ship(self, worker: int, shipment: Shipment) -> None:
        peer = self._peers[worker]
        if peer.lost is None:
            peer.shipments.append(shipment)
            peer.shipments.sort(key=lambda each: each.background)
            self._shipping.add(worker)
            self._send_loads(worker, in_background=False)

    def send_load(self, worker: int, key: int, load: Load | Unreceived) -> None:
        """At once, however many are unanswered."""
        peer, is_read = self._peers[worker], key in self._read_from
        if peer.lost is None:
            if is_read and key not in peer.reads_out:
                peer.read_at = perf_counter()
            (peer.reads_out if is_read else peer.loads_out).append(key)
            peer.keys.add(key)
            self._send(worker, load, answered=not is_read)

    def instruct(self, worker: int, order: Run | Skip) -> None:
        peer = self._peers[worker]
        if peer.is_behind:
            peer.held.append(order)
        else:
            peer.in_job = True
            self._send(worker, order)

    def note_in_job(self, worker: int) -> None:
        """It has had an order some other way, and must be stopped like any other."""
        self._peers[worker].in_job = True

    def end_job(self, worker: int, job: int, *, busy: bool, patience: float = 0.0) -> None:
        """`patience` is how long the subtask that it is in may well take."""
        peer = self._peers[worker]
        peer.held.clear()
        if busy and peer.in_job and peer.lost is None:
            peer.stops_out, peer.patience = peer.stops_out + 1, max(peer.patience, patience)
            self._send(worker, Stop(job), answered=True)
        peer.in_job = False

    def drop(self, key: int, *, for_good: bool = False) -> None:
        """Free an operand on every worker."""
        self.unreadable.pop(key, None)
        self._read_from.pop(key, None)
        for worker, peer in self._remaining.items():
            peer.shipments = [shipment for shipment in peer.shipments if shipment.key != key]
            if key in peer.keys:
                peer.keys.remove(key)
                peer.broken_keys.discard(key)
                peer.extra_bytes.pop(key, None)
                self._send(worker, Drop(key, for_good))

    def send_waiting_loads(self) -> None:
        if not self._shipping:
            return
        # One background load a call, so that products in the foreground hardly notice.
        workers = sorted(self._shipping, key=lambda worker: worker < self._next_in_background)
        in_background = True
        for worker in workers:
            if self._send_loads(worker, in_background=in_background):
                in_background, self._next_in_background = False, worker + 1

    @property
    def is_shipping(self) -> bool:
        peers = (self._peers[worker] for worker in self.alive)
        return any(
            peer.shipments or peer.loads_out or not peer.keys.isdisjoint(peer.reads_out)
            for peer in peers
        )

    def _send_loads(self, worker: int, *, in_background: bool) -> bool:
        """Returns whether it sent a background load."""
        peer = self._peers[worker]
        for shipment in list(peer.shipments):
            if shipment.background and not in_background:
                return False
            while self._has_room_for(peer, shipment):
                if (load := self._next_load(shipment)) is None:
                    peer.shipments.remove(shipment)
                    break
                self.send_load(worker, shipment.key, load)
                if shipment.background:
                    return True
        if not peer.shipments:
            self._shipping.discard(worker)
        return False

    def _has_room_for(self, peer: Peer, shipment: Shipment) -> bool:
        """Reads may be slow, so nothing else queues behind them, nor an errand behind many."""
        if shipment.key in self._read_from:
            return peer.reads_out.count(shipment.key) < _MOST_LOADS_OUT - shipment.background
        return len(peer.loads_out) < _MOST_LOADS_OUT

    def _next_load(self, shipment: Shipment) -> Load | Unreceived | None:
        try:
            return next(shipment.loads, None)
        except Exception as error:
            # The worker has to know, or it would wait for the rest for ever.
            cause = traceback.format_exc()
            self.unreadable[shipment.key] = error.with_traceback(None)
            return Unreceived(True, shipment.key, cause)

    def _send(self, worker: int, order: Order, *, answered: bool = False) -> None:
        peer = self._peers[worker]
        if peer.lost is None:
            if answered:
                self.owing.add(worker)
                if peer.owes_since is None:
                    peer.owes_since = perf_counter()
            if not self._transport.shares_memory:
                self._bytes_sent += payload_bytes(order)
            self._transport.send(worker, order)

    def book(self, worker: int, reply: Reply, now: float) -> Reply:
        """Returns the reply, or a failure in its place if the worker has seen other rows."""
        while worker >= len(self._peers):
            self._admit(now)
        peer = self._peers[worker]
        peer.heard_at = now
        if isinstance(reply, Pong):
            peer.pinged_at = None
        elif isinstance(reply, Seen):
            reply = self._compare(worker, reply)
        else:
            peer.is_compiling = isinstance(reply, Compiling)
            self._book_report(worker, reply)
            if peer.stops_out or peer.loads_out:
                peer.owes_since = now
            else:
                peer.owes_since, peer.patience = None, 0.0
                self.owing.discard(worker)
        if peer.is_silent and peer.lost is None and not self._is_silent(worker, now):
            peer.is_silent = False
            if wait := peer.probation.begin(now):
                log.warning("worker %d is back, and gets new blocks in %d s", worker, wait)
            else:
                log.warning("worker %d is back", worker)
            self._publish()
        return reply

    def _admit(self, now: float) -> None:
        worker, seats = len(self._peers), self.seats
        seat = next((n for n, w in enumerate(seats) if w not in self._remaining), len(seats))
        self._peers.append(Peer(worker, seat, now))
        self._remaining[worker] = self._peers[worker]
        self.seats = (*seats[:seat], worker, *seats[seat + 1 :])

    def _compare(self, worker: int, seen: Seen) -> Seen | Failed:
        if source := self._read_from.get(seen.key):
            try:
                source.note(seen.sighting)
            except GpucodeError as error:
                self.unreadable[seen.key] = error.with_traceback(None)
                self._peers[worker].note_failure(seen.key, str(error))
                return Failed(seen.key, str(error))
        return seen

    def _book_report(self, worker: int, reply: Reply) -> None:
        peer = self._peers[worker]
        match reply:
            case Stopped() if peer.lost is None:
                peer.stops_out -= 1
                held, peer.held = peer.held, []
                for order in held:
                    self.instruct(worker, order)
            case Loaded() if peer.lost is None:
                peer.book_load(reply)
                self._send_loads(worker, in_background=False)
            case Failed():
                peer.log_once(reply.error)
            case Hello():
                peer.hello = reply
                self._publish()
            case Lost() if peer.lost is None:
                log.warning("worker %d is lost: %s", worker, reply.reason)
                peer.bury(reply.reason)
                del self._remaining[worker]
                self._publish()

    def review(self, now: float) -> None:
        """Call it just after listening: ask after the quiet workers, and give up on the silent."""
        absence, self._listened_at = now - self._listened_at - _LONGEST_ABSENCE, now
        for worker, peer in self._remaining.items():
            if not peer.is_alive:
                continue
            if absence > 0:
                peer.excuse(absence, now)
            if peer.reads_out:
                peer.give_up_on_hung_reads(now, self._read_from)
            if self._is_silent(worker, now):
                peer.is_silent = True
                log.warning("worker %d is lost: it has stopped answering", worker)
                self._publish()
            elif peer.pinged_at is None and now - peer.heard_at > _SECONDS_BETWEEN_PINGS:
                peer.pinged_at = now
                self._send(worker, Ping())

    def _is_silent(self, worker: int, now: float) -> bool:
        moved_at = self._transport.last_progress(worker)
        return self._peers[worker].is_overdue(now, moved_at, self.seconds_to_lose)

    def _publish(self) -> None:
        self.records = tuple(peer.record for peer in self._peers)
        had_help = bool(self.alive)
        self.alive = tuple(worker for worker, peer in self._remaining.items() if peer.is_alive)
        if had_help and not self.alive:
            log.warning("no worker is left, so the master computes products alone")
