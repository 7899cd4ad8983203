"""Estimates of a layout's time, only to rank plans. The unit is the time to move one byte."""

from fractions import Fraction
from statistics import fmean

from gpucode.stream.execution.layout import Layout
from gpucode.stream.execution.stages import Link, Stage
from gpucode.stream.modules import Matrix

# The bytes that could be moved in the time that one call to a module wastes.
CALL_COST = {"gpu": 2**21, "cpu": 2**19}
# A GPU multiplies a few thousand items by a matrix in the time it takes to load it. How many
# depends on the card and the precision, so a plan has to be good across the range.
ITEMS_PER_LOAD = (2048, 4096, 8192)
# A cut is sure to take host memory and add latency, so it must promise to save this share of the
# time. The first takes the most: without it, results lag by tiles instead of batches.
LEAST_SAVING, LEAST_FIRST_SAVING = 0.02, 0.2


def tile_cost(stages: list[Stage], layout: Layout, tiles: int, device: str) -> float | Fraction:
    """The cost of taking one tile through every stage, in a batch of `tiles` tiles."""
    calls = CALL_COST[device] * sum(len(stage.steps) for stage in stages)
    if device == "cpu":
        return Fraction(calls + sum(_bytes(s.incoming + s.outgoing, layout) for s in stages))
    loads = 1 / tiles if len(stages) > 1 else 0
    return calls + fmean(
        sum(_gpu_cost(stage, layout, loads, speed) for stage in stages) for speed in ITEMS_PER_LOAD
    )


def _gpu_cost(stage: Stage, layout: Layout, loads: float, speed: int) -> float:
    """Transfers cost only what compute cannot hide. Only a matrix is known to hide any."""
    known = [isinstance(step.module, Matrix) for step in stage.steps]
    work = [
        step.module.state * layout.periods * step.inputs[0].rows / speed if matrix else 0
        for step, matrix in zip(stage.steps, known, strict=True)
    ]
    up, down = _bytes(stage.incoming, layout), _bytes(stage.outgoing, layout)
    reading = slice(stage.steps.index(stage.last_reader) + 1)
    writing = slice(stage.steps.index(stage.first_writer), None)
    if len(layout.slots) > 1:
        tile = max(sum(work), up, down)
    elif all(known[reading] + known[writing]):
        tile = max(sum(work), up + sum(work[reading]), down + sum(work[writing]))
    else:
        # A function may keep a box for as long as its transfer takes, and delay it by that.
        tile = max(sum(work), up, down) + max(up, down)
    # Weights load from the first step of one stage's last tile to the last of the next's first.
    hidden = 2 * sum(work) - work[0] - work[-1]
    weights = sum(step.module.state for step in stage.steps)
    return tile + loads * max(0, weights + up - hidden)


def _bytes(links: list[Link], layout: Layout) -> int:
    return layout.periods * sum(link.nbytes for link in links)
