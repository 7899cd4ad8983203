"""How the suite and a job talk: through files, so that it takes nothing from the job's network."""

import pickle
import time
from pathlib import Path
from typing import Any

import numpy as np

from gpucode.atomic import atomic_write

POLL_SECONDS = 0.01
_MOST_ITERATIONS = 10_000
_MOMENT = np.dtype([("time", float), ("residual", float)])
_PAGE = np.dtype(
    [
        *((name, float) for name in ("began", "deadline", "placed", "ended")),
        *((name, int) for name in ("count", "last")),
        ("iterations", _MOMENT, _MOST_ITERATIONS),
    ]
)


class OutOfTime(Exception):
    pass


def post(path: Path, message: Any) -> None:
    with atomic_write(path) as file:
        pickle.dump(message, file)


def collect(path: Path) -> Any:
    while not path.exists():
        time.sleep(POLL_SECONDS)
    return pickle.loads(path.read_bytes())


class Logbook:
    """One run's progress by the monotonic clock, in shared memory that outlasts the job."""

    def __init__(self, path: Path, *, writes: bool = True) -> None:
        self.page = np.asarray(np.memmap(path, _PAGE, "r+" if path.exists() else "w+", shape=1))[0]
        self._writes, self._count = writes, 0

    def stamp(self, event: str) -> None:
        if self._writes:
            self.page[event] = time.monotonic()

    def note(self, residual: float) -> None:
        """Past the deadline, it raises in the same iteration on every rank that runs the solver."""
        page = self.page
        if self._writes:
            page["iterations"][self._count] = (now := time.monotonic()), residual
            page["count"] = self._count + 1
            if not page["last"] and (now > page["deadline"] or self._count > _MOST_ITERATIONS - 3):
                page["last"] = self._count + 2  # No rank can end that one before it reads this.
        self._count += 1
        if self._count == page["last"]:
            raise OutOfTime
