"""Divides the cache between states and items, and predicts the traffic that follows.

The schedule fires one period at a time. A real machine wants many periods per call, a tile, and
tiles take room from states: so a few divisions are tried, and the cheapest is kept.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import product

from gpucode.stream.execution.cost import LEAST_FIRST_SAVING, LEAST_SAVING, tile_cost
from gpucode.stream.execution.layout import Layout
from gpucode.stream.execution.stages import Stage, build_stages
from gpucode.stream.graph import Graph
from gpucode.stream.planning.partition import Partition, check_fit, partition
from gpucode.stream.planning.schedule import period, whole_periods

STATE_SHARES = (1, 7 / 8, 3 / 4, 1 / 2, 1 / 4)
# How many inboxes and outboxes to try: see `Layout`.
SIDES = {"gpu": (2, 1), "cpu": (2,)}
# Below this BLAS spends its time repacking the matrix, which costs more than the cache saves.
LEAST_CPU_TILE = 256
# Tiles grow past this many items only while they are small; beyond, they just add latency.
AMPLE_TILE, AMPLE_TILE_BYTES, LARGEST_TILE = 1024, 2**26, 2**16
# By this many items, the time to load a matrix is lost in the time to multiply them.
AMPLE_BATCH = 2**17


@dataclass(frozen=True, repr=False)
class Plan:
    """How an `Executor` runs a graph.

    Each component of `partition` in turn processes `batch` input items, `tile` per call.
    """

    partition: Partition
    stages: list[Stage]
    layout: Layout
    tile: int
    batch: int

    @property
    def period(self) -> int:
        return self.tile // self.layout.periods

    @property
    def footprint(self) -> int:
        """The bytes of cache in use, for states and items together."""
        return self.layout.footprint

    @property
    def bytes_per_item(self) -> Fraction:
        """Item traffic into and out of the cache per input item, with input and output."""
        crossing = sum(link.nbytes for s in self.stages for link in s.incoming + s.outgoing)
        return Fraction(crossing, self.period)

    def bytes_moved(self, items: int) -> int:
        """The traffic into and out of an empty cache for a stream of `items` items."""
        batches = math.ceil(items / self.batch)
        loads = batches if len(self.stages) > 1 else min(batches, 1)
        weights = sum(step.module.state for stage in self.stages for step in stage.steps)
        return loads * weights + math.ceil(items * self.bytes_per_item)

    def __repr__(self) -> str:
        return (
            f"<Plan of {len(self.stages)} components in {self.footprint / 2**20:.1f} MiB: "
            f"batches of {self.batch} items in tiles of {self.tile}>"
        )


def make_plan(
    graph: Graph, cache: int, device: str, tile: int | None = None, batch: int | None = None
) -> Plan:
    cache, step = check_fit(graph, cache), period(graph)
    tile = tile if tile is None else whole_periods(tile, "tile", step)
    batch = batch if batch is None else whole_periods(batch, "batch", step)
    largest = max(graph.nodes, key=lambda name: graph.nodes[name].state)
    states = sum(node.state for node in graph.nodes.values())
    caps = {max(1, graph.nodes[largest].state, min(states, int(cache * s))) for s in STATE_SHARES}
    partitions = (partition(graph, cap) for cap in sorted(caps, reverse=True))
    divisions = [(parts, build_stages(parts)) for parts in partitions]

    plans = []
    for (parts, stages), sides in product(divisions, SIDES[device]):
        for items in [tile] if tile else _tiles(stages, step, batch, device):
            layout = Layout(stages, items // step, sides)
            # The CPU's cache is no hard limit, so a tile that overflows it is merely slower.
            modest = items <= LEAST_CPU_TILE and layout.footprint <= cache + AMPLE_TILE_BYTES
            tolerated = device == "cpu" and (tile or modest or items == step)
            if layout.footprint <= cache or tolerated:
                length = batch or _batch(parts)
                plans.append(Plan(parts, stages, layout, items, items * math.ceil(length / items)))
                break
    if not plans:
        raise ValueError(
            f"a cache of {cache} bytes is too small: module {largest!r} and the items in flight "
            f"need {layout.footprint}"
        )
    return _best([plan for plan in plans if plan.footprint <= cache] or plans, device)


def _best(plans: list[Plan], device: str) -> Plan:
    """The cheapest plan; on a GPU, the one that moves the least of those about as cheap."""
    costs = [(tile_cost(p.stages, p.layout, p.batch // p.tile, device) / p.tile, p) for p in plans]
    least, cheapest = min(costs, key=lambda pair: pair[0])
    if device == "cpu":
        return cheapest
    close = [
        (cost, plan)
        for cost, plan in costs
        if cost * (1 - (LEAST_SAVING if plan.partition.cross else LEAST_FIRST_SAVING)) <= least
    ]
    return min(close, key=lambda pair: (pair[1].bytes_per_item, pair[0]))[1]


def _batch(parts: Partition) -> int:
    """Enough items that the mean cut channel carries as much data as all the states.

    The schedule's rule asks that of the narrowest one, which would flood the host by the widest.
    """
    if not parts.cross:
        return 1
    return min(
        math.ceil(max(1, sum(parts.states)) * len(parts.cross) / parts.bandwidth), AMPLE_BATCH
    )


def _tiles(stages: list[Stage], step: int, batch: int | None, device: str) -> list[int]:
    """Tile sizes to try, largest first. Powers of two divide evenly among a GPU's processors."""
    # What stays on a GPU between two matrices takes nothing but the budget, which bounds it.
    links = (
        link
        for stage in stages
        for s in stage.steps
        for link in s.inputs + s.outputs
        if device == "cpu"
        or not s.module.writes_in_place
        or link in stage.incoming + stage.outgoing
    )
    widest = max(link.nbytes for link in links)
    most = min(batch or LARGEST_TILE, max(AMPLE_TILE, AMPLE_TILE_BYTES * step // widest))
    doublings = max(1, min(most, LARGEST_TILE) // step).bit_length()
    return [step << k for k in reversed(range(doublings))]
