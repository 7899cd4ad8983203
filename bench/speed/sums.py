"""Products that are sums over the row blocks: Aᵀy and AᴴAx."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np
import scipy.sparse
from delays import WORKERS, ideal, one_slow
from measuring import Row, Settings, check, serving
from products import usual_cluster

from gpucode.compute.arrays import size_in_bytes
from gpucode.compute.devices import open_backend
from gpucode.stragglers import Delays


def tall_sparse(rows: int, columns: int, per_row: int = 10) -> Any:
    random, gap = np.random.default_rng(0), columns // per_row
    indices = random.integers(0, gap, (rows, per_row), "i4") + np.arange(per_row, dtype="i4") * gap
    parts = random.random(indices.size), indices.ravel(), np.arange(rows + 1, dtype="i4") * per_row
    return scipy.sparse.csr_array(parts, shape=(rows, columns))


def against_the_library(settings: Settings) -> Iterator[Row]:
    """Only the first shape was tuned to."""
    rows = settings.size(4_000_000 if settings.on_gpu else 400_000)
    A = settings.random(settings.size(rows), 500)
    yield from _both(settings, A, (), 0.6 if settings.on_gpu else 1 / 1.7)
    entries = A.size // 4
    del A
    for width, dtype, vectors in [
        (4001, "f8", ()),
        (23, "f8", ()),
        (777, "f4", ()),
        (300, "c16", ()),
        (500, "f8", (4,)),
        (500, "f8", (32,)),
    ]:
        yield from _both(
            settings, settings.random(max(1, entries // width), width, dtype=dtype), vectors
        )
    backend = open_backend(settings.device, 0, own_stream=False)
    for width in (500, 20_000):
        yield from _both(settings, backend.adopt(tall_sparse(entries // 50, width)), ())


def _both(
    settings: Settings, A: Any, vectors: tuple[int, ...], at_most: float | None = None
) -> Iterator[Row]:
    y, x = (settings.random(length, *vectors, dtype=A.dtype.char) for length in A.shape)
    kind = "" if isinstance(A, settings.xp.ndarray) else "sparse "
    case = f"{kind}{A.shape[0]:,} × {A.shape[1]:,}, {A.dtype}"
    case += f", {vectors[0]} columns" if vectors else ""
    with usual_cluster(settings) as cluster:
        operator = cluster.operator(A)
        gram = operator.gram()
        for name, ours, theirs, target in [
            ("AᴴAx", lambda: gram @ x, lambda: (A.T @ (A @ x).conj()).conj(), at_most),
            ("Aᵀy", lambda: operator.T @ y, lambda: A.T @ y, None),
        ]:
            check(ours(), theirs())
            times = settings.medians(ours, theirs, seconds=0.1 if settings.on_gpu else 0.4)
            against = "CuPy" if settings.on_gpu else "NumPy or SciPy"
            yield Row(f"{name}, {case}", *times, against, target)
    settings.free_memory()


def on_ten_ranks(settings: Settings) -> list[Row]:
    def measure(cluster: Any) -> list[Row]:
        rows, height = [], settings.size(400_000)
        dense, y = Settings("cpu").random(height, 50), Settings("cpu").random(height)
        for kind, A, most in (("dense", dense, 2.4), ("sparse", tall_sparse(height, 500), 2.1)):
            with cluster.operator(A, transpose=True) as operator:
                sent = []
                for _ in range(20):
                    check(operator.T @ y, A.T @ y)
                    sent.append(cluster.report.bytes_sent)
                held = operator.nbytes, size_in_bytes(A)
            rows.append(Row(f"held for both ways, {kind}", *held, "A", most, unit="B"))
            rows.append(Row(f"most sent for Aᵀy, {kind}", max(sent), y.nbytes, "y", 2.1, unit="B"))
        return [*rows, *_with_slow_workers(cluster, dense)]

    return serving(measure) or []


def _with_slow_workers(cluster: Any, A: Any) -> Iterator[Row]:
    x, gram = np.ones(A.shape[1]), cluster.operator(A).gram()
    check(gram @ x, expected := A.T @ (A @ x))
    for case, draws, at_most in [
        ("one worker", [one_slow(w) for w in range(WORKERS)], 1.10),
        ("two workers", [np.maximum(one_slow(w), one_slow(2 * w + 3)) for w in range(5)], None),
    ]:
        times = []
        for pauses in draws:
            cluster.stragglers, began = Delays(pauses), perf_counter()
            result = gram @ x
            times.append(perf_counter() - began)
            check(result, expected)
        best = np.mean([ideal(pauses, cluster.report.blocks) for pauses in draws])
        yield Row(f"AᴴAx, {case} 5× slower", np.mean(times), best, "ideal", at_most)
