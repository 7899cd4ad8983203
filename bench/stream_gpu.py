"""Layers on a GPU with a memory budget of a quarter of their weights: python bench/stream_gpu.py

The baselines are plain CuPy, with pinned memory and every transfer overlapped, each at its best
batch size. They get their input already pinned and leave their output there, and the resident one
moves nothing at all; the executor reads and returns ordinary NumPy arrays.
"""

import argparse
import itertools
import math
import time

import cupy
import cupyx
import numpy as np

from gpucode import stream

WORKLOADS = {
    "blocks32": (np.float32, [2048, 8192] * 8 + [2048]),
    "square64": (np.float64, [4096] * 17),
    "square32": (np.float32, [2048] * 33),
    "blocks16": (np.float16, [2048, 8192] * 32 + [2048]),
}
CHUNK = 2**15  # The stream is this many distinct items, over and over.


class Baseline:
    def __init__(self, weights, items):
        self.weights, self.items = weights, items
        self.results = cupyx.empty_pinned((CHUNK, len(weights[-1])), items.dtype)
        self.up, self.compute, self.down = (cupy.cuda.Stream(non_blocking=True) for _ in range(3))
        self.widths = [len(w) for w in weights]
        self.largest = max(w.size for w in weights)

    def slots(self, *sizes):
        """Device buffers, each with the event after which it may be overwritten."""
        return [(cupy.empty(size, self.items.dtype), cupy.cuda.Event()) for size in sizes]

    def upload(self, array, slot):
        target = shaped(slot, *array.shape)
        self.up.wait_event(slot[1])
        target.set(array, stream=self.up)
        self.compute.wait_event(self.up.record())
        return target

    def layer(self, x, weights, slot):
        self.compute.wait_event(slot[1])
        with self.compute:
            y = x.dot(weights.T, out=shaped(slot, len(x), len(weights)))
            return cupy.maximum(y, 0, out=y)

    def download(self, y, slot, array):
        self.down.wait_event(self.compute.record())
        y.get(stream=self.down, out=array, blocking=False)
        slot[1].record(self.down)


def shaped(slot, rows, columns):
    return slot[0][: rows * columns].reshape(rows, columns)


class Resident(Baseline):
    def __init__(self, weights, items):
        super().__init__([cupy.asarray(w) for w in weights], cupy.asarray(items))

    def batches(self, budget):
        return [2048, 8192, CHUNK]

    def run(self, batch, count):
        scratch = self.slots(*[batch * max(self.widths)] * 2)
        for _ in range(count // batch):
            x = self.items[:batch]
            for k, weights in enumerate(self.weights):
                x = self.layer(x, weights, scratch[k % 2])
        self.download(x[:256], scratch[0], self.results[:256])
        return count // batch * batch


class PushThrough(Baseline):
    """A batch stays on the GPU while all the layers pass by, each loaded during the one before."""

    def row_sizes(self):
        inner = self.widths[:-1]
        return self.items.shape[1], self.widths[-1], max(inner[::2]), max(inner[1::2])

    def batches(self, budget):
        most = (budget // self.items.itemsize - 2 * self.largest) // sum(self.row_sizes())
        most = min(most, CHUNK)
        return sorted({most // 128 * 128, most // 1024 * 1024, 2 ** int(math.log2(most))} - {0})

    def run(self, batch, count):
        inbox, outbox, *scratch = self.slots(*(batch * size for size in self.row_sizes()))
        resident = itertools.cycle(self.slots(self.largest, self.largest))
        for _ in range(count // batch):
            x = self.upload(self.items[:batch], inbox)
            for k, (weights, slot) in enumerate(zip(self.weights, resident, strict=False)):
                target = outbox if weights is self.weights[-1] else scratch[k % 2]
                x = self.layer(x, self.upload(weights, slot), target)
                slot[1].record(self.compute)
                if k == 0:
                    inbox[1].record(self.compute)
            self.download(x, outbox, self.results[:batch])
        return count // batch * batch


class ModuleAtATime(Baseline):
    """A layer stays on the GPU while a chunk of the stream passes by, to and from the host."""

    def __init__(self, weights, items):
        super().__init__(weights, items)
        self.between = [cupyx.empty_pinned(CHUNK * max(self.widths), items.dtype) for _ in range(2)]

    def batches(self, budget):
        most = (budget // self.items.itemsize - 2 * self.largest) // (4 * max(self.widths))
        return [batch for batch in (512, 1024, 2048, 4096) if batch <= most]

    def run(self, batch, count):
        inboxes, outboxes = (self.slots(*[batch * max(self.widths)] * 2) for _ in range(2))
        resident = itertools.cycle(self.slots(self.largest, self.largest))
        stored = [cupy.cuda.Event() for _ in range(CHUNK // batch)]
        for _ in range(count // CHUNK):
            source = self.items
            for k, (weights, slot) in enumerate(zip(self.weights, resident, strict=False)):
                target = self.between[k % 2][: CHUNK * len(weights)].reshape(CHUNK, -1)
                target = self.results if weights is self.weights[-1] else target
                on_gpu = self.upload(weights, slot)
                for j, event in enumerate(stored):
                    rows = slice(j * batch, (j + 1) * batch)
                    self.up.wait_event(event)
                    x = self.upload(source[rows], inboxes[j % 2])
                    y = self.layer(x, on_gpu, outboxes[j % 2])
                    inboxes[j % 2][1].record(self.compute)
                    self.download(y, outboxes[j % 2], target[rows])
                    event.record(self.down)
                slot[1].record(self.compute)
                source = target
        return count // CHUNK * CHUNK


def rate(run, *arguments):
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    items = run(*arguments)
    cupy.cuda.Device().synchronize()
    return items / (time.perf_counter() - start)


def random_pinned(rng, shape, dtype, scale):
    values = (rng.standard_normal(shape, dtype=np.float32) * scale).astype(dtype)
    return values.get(out=cupyx.empty_pinned(shape, dtype))


def build(name):
    dtype, widths = WORKLOADS[name]
    rng = cupy.random.default_rng(0)
    shapes = itertools.pairwise(widths)
    weights = [random_pinned(rng, (m, n), dtype, math.sqrt(2 / n)) for n, m in shapes]
    graph = stream.Graph()
    names = [graph.add(str(k), stream.Matrix(w, None, stream.relu)) for k, w in enumerate(weights)]
    for tail, head in itertools.pairwise(names):
        graph.connect(tail, head)
    return graph, weights, random_pinned(rng, (CHUNK, widths[0]), dtype, 1)


def compare(name, count):
    graph, weights, items = build(name)
    budget = sum(w.nbytes for w in weights) // 4
    print(f"\n{name}: {len(weights)} layers, budget {budget / 2**20:.0f} MiB, {count} items")
    ordinary = np.array(items)
    with stream.Executor(graph, budget, "gpu") as executor:

        def run(count):
            return sum(map(len, executor.stream([ordinary] * math.ceil(count / CHUNK))))

        first, ours = rate(run, executor.plan.batch), rate(run, count)
        moved, predicted = executor.bytes_moved, executor.plan.bytes_moved(count)
        expected = executor.run(ordinary[:256]).astype(float)
    print(f"  {executor.plan}")
    print(f"  moved {moved / 2**30:.2f} GiB, {moved / predicted:.3f} of the prediction")
    print(f"  {'executor':14} {ours:9.0f} items/s; first batch, with set-up, {first:.0f}")

    for kind in (Resident, PushThrough, ModuleAtATime):
        baseline = kind(weights, items)
        best = max(baseline.batches(budget), key=lambda b, run=baseline.run: rate(run, b, CHUNK))
        theirs = rate(baseline.run, best, count)
        error = np.linalg.norm(baseline.results[:256] - expected) / np.linalg.norm(expected)
        assert error < math.sqrt(np.finfo(items.dtype).eps), error
        print(
            f"  {kind.__name__:14} {theirs:9.0f} items/s at batch {best:5}; "
            f"the executor is {ours / theirs:.2f} times that"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--chunks", type=int, default=8, help=f"stream length in {CHUNK}s")
    options = parser.parse_args()
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    for workload in options.workloads:
        compare(workload, options.chunks * CHUNK)
