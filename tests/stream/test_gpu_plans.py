"""What the GPU's plans and the host's copies promise. None of it needs a GPU."""

import threading
from itertools import combinations, pairwise

import numpy as np
import pytest
from stream.graphs import chain

from gpucode import stream
from gpucode.stream.execution import copier
from gpucode.stream.execution.driver import Driver
from gpucode.stream.execution.engine import Engine
from gpucode.stream.execution.plan import make_plan

MIB = 2**20


def matrices(widths, dtype=np.float32):
    return [np.broadcast_to(dtype(0), (m, n)) for n, m in pairwise(widths)]


@pytest.mark.parametrize(
    ("widths", "dtype", "least_tile"),
    [
        ([2048, 8192] * 8 + [2048], np.float32, 2048),
        ([4096] * 17, np.float64, 1024),
        ([2048] * 33, np.float32, 2048),
        ([2048, 8192] * 32 + [2048], np.float16, 8192),
        ([3000] * 28, np.float32, 1024),
    ],
)
def test_a_quarter_of_the_weights_leaves_room_for_large_tiles(widths, dtype, least_tile):
    weights = matrices(widths, dtype)
    budget = sum(w.nbytes for w in weights) // 4
    plan = make_plan(chain(*weights), budget, "gpu")
    assert plan.tile >= least_tile
    assert plan.footprint <= budget
    lengths = [len(stage.steps) for stage in plan.stages]
    assert max(lengths) - min(lengths) <= 1
    best = stream.partition(plan.partition.graph, max(plan.partition.states))
    assert plan.partition.bandwidth == best.bandwidth


@pytest.mark.parametrize(("length", "sides"), [(1, 2), (6, 1)])
def test_one_box_each_way_needs_other_steps_to_hide_its_transfers(length, sides):
    weights = matrices([4096] * (length + 1))
    plan = make_plan(chain(*weights), (64 * length + 128) * MIB, "gpu")
    assert (len(plan.stages), len(plan.layout.slots)) == (1, sides)


def test_a_graph_that_fits_with_large_tiles_is_not_cut_for_larger_ones():
    assert len(make_plan(chain(*matrices([2048] * 17)), 384 * MIB, "gpu").stages) == 1


def test_functions_are_not_assumed_to_hide_transfers():
    graph = stream.Graph()
    graph.connect(graph.add("a", np.abs, item=2**14), graph.add("b", np.abs))
    assert len(make_plan(graph, 64 * MIB, "gpu").layout.slots) == 2


def test_a_functions_wide_results_keep_tiles_modest():
    graph = chain(*matrices([16, 2**16]), np.abs, *matrices([2**16, 16]))
    assert make_plan(graph, 2**36, "gpu").tile == 1024


@pytest.mark.parametrize("budget", [40, 64, 100, 400])
def test_boxes_and_weights_never_overlap(budget):
    graph = chain(*matrices([1024, 2048, 512, 2048, 1024, 256, 2048, 2048, 1024] * 2))
    plan = make_plan(graph, budget * MIB, "gpu")
    layout, areas = plan.layout, {}
    areas["weights"] = [(bounds[0], bounds[-1]) for bounds in layout.weights.values()]
    for side, slots in enumerate(layout.slots):
        for stage in plan.stages:
            for link, start in slots[stage].items():
                box = (side, link in stage.incoming)
                name = box if link in stage.incoming + stage.outgoing else "scratch"
                areas.setdefault(name, []).append((start, start + layout.room(link)))
    spans = [(np.min(area), np.max(area)) for area in areas.values()]
    assert all(a[1] <= b[0] or b[1] <= a[0] for a, b in combinations(spans, 2))
    assert np.max(spans) <= layout.size <= plan.footprint <= budget * MIB


def test_equal_cuts_are_spread_evenly():
    graph = chain(*matrices([8] * 17))
    components = stream.partition(graph, 3 * 8 * 8 * 4).components
    assert [len(part) for part in components] == [3, 3, 3, 3, 2, 2]


def test_input_is_copied_a_tile_ahead_but_never_once_its_batch_is_given_back():
    pending, ahead = [], []

    class Late(copier.Copy):
        def __init__(self, *arrays):
            self.arrays = arrays
            pending.append(self)

        def wait(self):
            np.copyto(*pending.pop(0).arrays)

    class Lazy(Engine):
        read_ahead, copy = 1, Late

        def deliver(self, tile, destination):
            ahead.append(len(pending))
            return Engine().deliver(tile, destination)

    def batches():
        for start in (0, 10):
            yield np.arange(start, start + 10, dtype=np.uint8)
            assert not pending

    plan = make_plan(chain(np.abs), MIB, "cpu", tile=4)
    driver = Driver(plan, Lazy(), {"m0": batches()}, lambda _, tile: np.empty_like(tile))
    assert np.concatenate([tile for _, tile in driver]).tolist() == list(range(20))
    assert ahead == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("rows", [1, 2, 1000])
def test_a_copy_waits_for_its_source_on_other_threads(rows, monkeypatch):
    monkeypatch.setattr(copier, "THREADS", 3)
    monkeypatch.setattr(copier, "LEAST_BYTES_PER_THREAD", 8)
    source, destination, ready = np.zeros((rows, 5)), np.zeros((rows, 5)), threading.Event()
    threads = copier.Copier("test")
    copy = threads.start(destination, source, lambda: ready.wait(10))
    assert not copy.done()
    source[:] = np.arange(source.size).reshape(source.shape)
    ready.set()
    threads.finish()
    assert copy.done()
    assert np.array_equal(destination, source)
    threads.close()
