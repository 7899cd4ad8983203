"""The loop that follows a plan: cut the input into tiles, and take batches through the stages."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import islice, zip_longest

import numpy as np

from gpucode.stream.execution.copier import Copy
from gpucode.stream.execution.engine import Engine
from gpucode.stream.execution.plan import Plan
from gpucode.stream.execution.stages import Link, Stage, Step

Result = tuple[str, np.ndarray]
#: Gives the array that a sink's next tile of results is to be copied into.
Destination = Callable[[str, np.ndarray], np.ndarray]


class Driver:
    """One run. Iterating gives each sink's results in order, as (sink, array) pairs."""

    def __init__(
        self,
        plan: Plan,
        engine: Engine,
        feeds: dict[str, Iterator[np.ndarray]],
        destination: Destination,
    ) -> None:
        self._plan, self._engine, self._destination = plan, engine, destination
        steps = (step for stage in plan.stages for step in stage.steps)
        self._sources = {
            s.inputs[0]: self._tiles(s, feeds[s.name]) for s in steps if s.name in feeds
        }
        self._waiting: defaultdict[Link, deque[np.ndarray]] = defaultdict(deque)
        self._results: deque[tuple[Copy, Result]] = deque()
        self._leftover = 0

    def __iter__(self) -> Iterator[Result]:
        first, *later = self._plan.stages
        arrivals = self._arrivals()
        tiles = per_batch = self._plan.batch // self._plan.tile
        while tiles == per_batch:
            tiles = 0
            for _ in islice(arrivals, per_batch):
                tiles += 1
                yield from self._advance(first)
            for stage in later:
                for _ in range(tiles):
                    yield from self._advance(stage)
        yield from self._finished(leave=0)
        if self._leftover:
            raise ValueError(
                f"the graph takes items {self._plan.period} at a time, "
                f"but the stream ended with {self._leftover} left over"
            )

    def _advance(self, stage: Stage) -> Iterator[Result]:
        """Run one tile of one stage."""
        inputs = {link: self._waiting[link].popleft() for link in stage.incoming}
        for link, tile in self._engine.run(stage, inputs).items():
            if link.head is None:
                array = self._destination(link.tail, tile)
                self._results.append((self._engine.deliver(tile, array), (link.tail, array)))
            else:
                self._waiting[link].append(tile)
        yield from self._finished(leave=self._engine.depth)

    def _finished(self, leave: int) -> Iterator[Result]:
        """The results that have arrived, and enough others to leave at most `leave` under way."""
        while self._results and (len(self._results) > leave or self._results[0][0].done()):
            delivery, result = self._results.popleft()
            delivery.wait()
            yield result

    def _arrivals(self) -> Iterator[None]:
        """Queue one more tile for every source at each step."""
        for tiles in zip_longest(*self._sources.values(), fillvalue=()):
            if len({len(tile) for tile in tiles}) > 1:
                names = [link.head for link in self._sources]
                raise ValueError(f"the sources {names} must all get the same number of items")
            self._leftover = len(tiles[0]) % self._plan.period
            if whole := len(tiles[0]) - self._leftover:
                for link, tile in zip(self._sources, tiles, strict=True):
                    self._waiting[link].append(tile[:whole])
                yield

    def _tiles(self, source: Step, batches: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Copy batches of any length into tiles, so that the caller may reuse their memory."""
        size, filled = self._plan.tile, 0
        copies: deque[tuple[Copy, np.ndarray | None]] = deque()
        for batch in batches:
            shape, dtype = (size, *batch.shape[1:]), source.module.input_dtype(batch)
            while len(batch):
                if not filled:
                    tile = self._engine.input_tile(source.inputs[0], shape, dtype)
                taken, batch = batch[: size - filled], batch[size - filled :]
                copy = self._engine.copy(tile[filled : filled + len(taken)], taken)
                filled = (filled + len(taken)) % size
                copies.append((copy, None if filled else tile))
                # Every copy from a batch ends before the caller is asked for the next.
                while len(copies) > (self._engine.read_ahead if len(batch) else 0):
                    copy, full = copies.popleft()
                    copy.wait()
                    if full is not None:
                        yield full
        if filled:
            yield tile[:filled]
