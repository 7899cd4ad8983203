"""What the master knows of one worker, and when its silence has lasted too long."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpucode.errors import log
from gpucode.protocol.messages import Hello, Load, Loaded, Run, Skip
from gpucode.protocol.probation import Probation
from gpucode.protocol.quorum import LEAST_SECONDS_TO_LOSE
from gpucode.sources.remote import Remote

_LONGEST_COMPILING = 120.0
_LEAST_SECONDS_TO_READ, _READS_OF_PATIENCE = 60.0, 20
_FIRST_PROBATION, _LONGEST_PROBATION = 5.0, 1800.0
_MOST_STOPS_OUT = 3


class WorkerRecord(NamedTuple):
    """All but `alive` are None for a worker that has never answered."""

    host: str | None
    pid: int | None
    device: str | None
    alive: bool


class Shipment(NamedTuple):
    key: int
    loads: Iterator[Load]
    """Lazy, so that the master holds only the loads that are under way."""
    background: bool


class Peer:
    """One worker. It has only a few unanswered orders; the others wait here, and can lapse."""

    def __init__(self, number: int, seat: int, now: float) -> None:
        self.number, self.seat = number, seat
        self.hello: Hello | None = None
        self.lost: str | None = None
        self.is_silent = self.is_compiling = self.in_job = False
        self.owes_since: float | None = now
        """When it last reported on its work, if it still owes such a report."""
        self.patience = 0.0
        self.heard_at = now
        self.pinged_at: float | None = None
        self.shipments: list[Shipment] = []
        self.loads_out: list[int] = []
        self.reads_out: list[int] = []
        """The keys of unanswered loads, and of those among which the worker has rows to read."""
        self.read_at = now
        self.room: int | None = None
        self.extra_bytes: dict[int, int] = {}
        self.probation = Probation(_FIRST_PROBATION, _LONGEST_PROBATION, first_is_free=True)
        self.stops_out = 0
        self.held: list[Run | Skip] = []
        self.keys: set[int] = set()
        self.broken_keys: set[int] = set()
        self.logged: set[str] = set()

    @property
    def is_alive(self) -> bool:
        return self.lost is None and not self.is_silent

    @property
    def record(self) -> WorkerRecord:
        if self.hello is None:
            return WorkerRecord(None, None, None, self.is_alive)
        return WorkerRecord(self.hello.host, self.hello.pid, self.hello.device, self.is_alive)

    @property
    def is_behind(self) -> bool:
        return self.stops_out >= _MOST_STOPS_OUT

    def is_overdue(self, now: float, moved_at: float, seconds_to_lose: float) -> bool:
        """`moved_at` is when part of a long message last moved, which any answer may be behind."""
        limit = max(seconds_to_lose, self.patience, _LONGEST_COMPILING * self.is_compiling)
        if self.owes_since is not None and now - max(self.owes_since, moved_at) >= limit:
            return True
        # A ping is answered even during a subtask.
        return (
            self.pinged_at is not None
            and now - max(self.pinged_at, self.heard_at, moved_at) >= LEAST_SECONDS_TO_LOSE
        )

    def give_up_on_hung_reads(self, now: float, sources: Mapping[int, Remote]) -> None:
        """It keeps what it holds, as the fault may be the source's and strike every reader."""
        if (waited := now - self.read_at) > _LEAST_SECONDS_TO_READ:
            for key in (sources.keys() & self.reads_out) - self.broken_keys:
                if 0 < _READS_OF_PATIENCE * sources[key].longest_read < waited:
                    self.note_failure(key, f"a read has not ended after {waited:.0f} s")

    def excuse(self, seconds: float, now: float) -> None:
        """For as long as the master was not listening."""
        self.owes_since = self.owes_since and min(now, self.owes_since + seconds)
        self.pinged_at = self.pinged_at and min(now, self.pinged_at + seconds)
        self.read_at = min(now, self.read_at + seconds)

    def book_load(self, reply: Loaded) -> None:
        if reply.key in self.reads_out:
            self.reads_out.remove(reply.key)
            self.read_at = self.heard_at
        else:
            self.loads_out.remove(reply.key)
        if reply.room is not None:
            self.room = reply.room
        if reply.extra_bytes and reply.key in self.keys:
            self.extra_bytes[reply.key] = reply.extra_bytes
        if reply.error:
            self.note_failure(reply.key, reply.error)

    def note_failure(self, key: int, error: str) -> None:
        if key in self.keys:
            self.log_once(error)
            self.broken_keys.add(key)
            self.shipments = [each for each in self.shipments if each.key != key]

    def log_once(self, traceback: str) -> None:
        # Messages may hold figures that change, so the cause is where it was raised.
        cause = "".join(line for line in traceback.splitlines() if line.startswith("  File"))
        if cause not in self.logged:
            self.logged.add(cause)
            log.warning(
                "worker %d failed, and the others cover for it:\n%s", self.number, traceback
            )

    def bury(self, reason: str) -> None:
        self.lost, self.stops_out = reason, 0
        for pending in (self.shipments, self.loads_out, self.reads_out, self.keys, self.logged):
            pending.clear()
