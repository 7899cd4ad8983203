"""How long to wait for all workers to do something, when some may never do it."""

import math
from time import perf_counter

LEAST_SECONDS_TO_LOSE = 5.0
_GRACE_SECONDS = 0.5


class Quorum:
    """Once half are done, the rest get as long again. Nobody gets `stall` seconds of silence."""

    def __init__(self, total: int, stall: float) -> None:
        self._total = total
        self._stall = stall
        self._began = self._progress_at = perf_counter()
        self._last_call = math.inf

    def note_progress(self, done: int) -> None:
        now = self._progress_at = perf_counter()
        if 2 * done >= self._total:
            self._last_call = min(self._last_call, now + (now - self._began) + _GRACE_SECONDS)

    @property
    def is_half_done(self) -> bool:
        return self._last_call < math.inf

    def seconds_left(self) -> float:
        return max(0.0, min(self._last_call, self._progress_at + self._stall) - perf_counter())
