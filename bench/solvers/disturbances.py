"""What is done to a job's workers from outside, and how much computing power it leaves them."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import psutil
from network import Network
from processes import start

STOP_SECONDS, NEIGHBOURS, KILL_AFTER, LINK_MBIT = 0.15, 4, 30, 10
Tick = Callable[[float, int], None]
"""Called often during a run, with the seconds and the iterations so far."""
Victims = list[psutil.Process]


def _nothing(seconds: float, iterations: int) -> None:
    pass


@contextmanager
def _none(workers: Victims, network: Network | None) -> Iterator[Tick]:
    yield _nothing


@contextmanager
def _stops(workers: Victims, network: Network | None) -> Iterator[Tick]:
    stopped = workers[0]

    def tick(seconds: float, iterations: int) -> None:
        nonlocal stopped
        if (due := workers[int(seconds / STOP_SECONDS) % len(workers)]) is not stopped:
            previous, stopped = stopped, due
            due.suspend()
            previous.resume()

    try:
        stopped.suspend()
        yield tick
    finally:
        with suppress(psutil.NoSuchProcess):
            stopped.resume()


@contextmanager
def _neighbours(workers: Victims, network: Network | None) -> Iterator[Tick]:
    def pin(cores: list[int]) -> None:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in workers[-1].threads():
                os.sched_setaffinity(thread.id, cores)

    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        stack.callback(pin, cores)
        pin(cores[-1:])
        for _ in range(NEIGHBOURS):
            busy = stack.enter_context(start(["sh", "-c", "while :; do :; done"]))
            stack.callback(busy.kill)
            os.sched_setaffinity(busy.pid, cores[-1:])
        yield _nothing


@contextmanager
def _kill(workers: Victims, network: Network | None) -> Iterator[Tick]:
    def tick(seconds: float, iterations: int) -> None:
        if iterations >= KILL_AFTER:
            with suppress(psutil.NoSuchProcess):
                workers[-1].kill()

    yield tick


@contextmanager
def _slow_link(workers: Victims, network: Network) -> Iterator[Tick]:
    worker = network.worker_with(workers[-1])
    network.slow(worker, f"{LINK_MBIT}mbit")
    yield _nothing
    network.restore(worker)


class Disturbance(NamedTuple):
    title: str
    meaning: str
    parameters: dict[str, Any]
    apply: Callable[[Victims, Any], AbstractContextManager[Tick]]
    lost_workers: int = 0
    lost_cores: float = 0

    def slowdown(self, workers: int, cores: int) -> float:
        """What it costs a run that makes perfect use of all that is left."""
        return min(workers, cores) / (min(workers - self.lost_workers, cores) - self.lost_cores)


DISTURBANCES = {
    "none": Disturbance("None", "The workers are left alone.", {}, _none),
    "stops": Disturbance(
        "Stops",
        f"One worker after another is stopped for {STOP_SECONDS * 1000:.0f} ms with SIGSTOP, so "
        "that one is always stopped. The ideal has one worker less.",
        {"stop_seconds": STOP_SECONDS},
        _stops,
        lost_workers=1,
    ),
    "neighbours": Disturbance(
        "Neighbours",
        f"One worker is pinned to a core with {NEIGHBOURS} busy processes. The ideal loses "
        f"{NEIGHBOURS}/{NEIGHBOURS + 1} of a core.",
        {"busy_processes": NEIGHBOURS},
        _neighbours,
        lost_cores=NEIGHBOURS / (NEIGHBOURS + 1),
    ),
    "kill": Disturbance(
        "Kill",
        f"One worker gets SIGKILL after {KILL_AFTER} iterations, and is not replaced. The ideal "
        "has one worker less.",
        {"after_iterations": KILL_AFTER},
        _kill,
        lost_workers=1,
    ),
    "link": Disturbance(
        "Slow link",
        f"Each worker has a network namespace and talks TCP, and one's link carries {LINK_MBIT} "
        "Mbit/s each way. Shards do not cross it. The ideal has one worker less.",
        {"megabits_per_second": LINK_MBIT},
        _slow_link,
        lost_workers=1,
    ),
}
