"""What the two ends of the MPI transport say to each other, beside the workers' own messages."""

from pathlib import Path
from typing import NamedTuple

from gpucode.protocol.messages import Hello, Lost


class Open(NamedTuple):
    """Start a worker, in place of any earlier one. Answered by `Opened`."""

    number: int
    worker: int
    device: str


class Opened(NamedTuple):
    number: int
    hello: Hello | Lost
    cores: frozenset[int] = frozenset()
    machine: str = ""
    """Whose cores they are."""


def this_machine() -> str:
    """The same for containers that share a kernel, though their host names differ."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


class Configure(NamedTuple):
    """Answered by `Configured` if both ends have a GPU."""

    blas_threads: int
    master_has_gpu: bool
    slot_handle: bytes | None


class Configured(NamedTuple):
    shares_slots: bool


class Farewell(NamedTuple):
    """The master's last message, and the answer to it."""


class Declined(NamedTuple):
    """In place of the answer to a round's order."""

    error: str | None
    """None if the round was stopped."""
