"""With no straggler, through the public API, against one library call on the same hardware."""

import os
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import scipy.sparse
from measuring import Row, Settings, check

import gpucode
from gpucode.compute.arrays import size_in_bytes
from gpucode.compute.devices import find_gpus, open_backend


def usual_cluster(settings: Settings, workers: int | None = None) -> gpucode.Cluster:
    usual = 10 if settings.on_gpu else len(os.sched_getaffinity(0))
    return gpucode.Cluster(workers or usual, settings.device)


def _library(settings: Settings) -> str:
    return "one CuPy call" if settings.on_gpu else "NumPy or SciPy"


def resident(
    settings: Settings,
    case: str,
    A: Any,
    x: Any,
    at_most: float | None = None,
    exact: bool | None = None,
    workers: int | None = None,
) -> Row:
    with usual_cluster(settings, workers) as cluster:
        cluster.operator(A[: A.shape[0] // 8]).close()  # Compiles and loads the kernels.
        began = perf_counter()
        operator = cluster.operator(A, exact=exact)
        placing = perf_counter() - began
        check(operator @ x, A @ x)
        ours, theirs = settings.medians(lambda: operator @ x, lambda: A @ x)
        held, decoded = operator.nbytes / size_in_bytes(A), cluster.history.decoded_share
        note = (
            f"u = {cluster.report.code.u}; placed in {placing * 1e3:.0f} ms; "
            f"holds {held:.2f}× A; {decoded:.1%} decoded"
        )
    settings.free_memory()
    return Row(f"resident {case}", ours, theirs, _library(settings), at_most, note)


def one_off(
    settings: Settings, case: str, A: Any, B: Any, at_most: float | None = None, code: Any = None
) -> Row:
    with usual_cluster(settings) as cluster:
        check(cluster.matmul(A, B, code), A @ B)
        ours, theirs = settings.medians(lambda: cluster.matmul(A, B, code), lambda: A @ B)
        used, decoded = cluster.report.code, cluster.history.decoded_share
    settings.free_memory()
    note = f"{used.split}, u = {used.u}; {decoded:.1%} decoded"
    return Row(f"one-off {case}", ours, theirs, _library(settings), at_most, note)


def headline(settings: Settings) -> Iterator[Row]:
    random = settings.random
    vectors = {40_000: 1.03, 16_000: 1.15} if settings.on_gpu else {8_000: 1.05, 1_009: 2}
    for full, at_most in vectors.items():
        size = settings.size(full)
        yield resident(settings, f"A·x, {size}²", random(size, size), random(size), at_most)
    size, at_most = (
        (settings.size(16_000), 1.10) if settings.on_gpu else (settings.size(3_000), 1.25)
    )
    A, B = random(size, size), random(size, size)
    yield one_off(settings, f"A·B, {size}²", A, B, at_most)
    if settings.on_gpu:
        # Without a code, workers that share a GPU leave the product to one call.
        code = gpucode.codes.default(10, 10, split="grid")
        yield one_off(settings, f"A·B, {size}², as 100 subtasks", A, B, code=code)
        size = settings.size(10_005)
        A, B = random(size, size, dtype="f4"), random(size, size, dtype="f4")
        yield one_off(settings, f"A·B, {size}², single", A, B, 1.15)
        yield one_off(settings, f"A·B, {size}², single, as 100 subtasks", A, B, code=code)

    with gpucode.Cluster(4, settings.device) as cluster:
        A, x = random(64, 64), random(64)
        operator = cluster.operator(A)
        check(operator @ x, A @ x)
        (ours,) = settings.medians(lambda: operator @ x)
    allowed = 0.1 if settings.on_gpu else 0.5
    yield Row("resident A·x, 64², 4 workers", ours, allowed / 1e3, f"{allowed} ms", 1.0)


def columns(settings: Settings) -> Iterator[Row]:
    n = settings.size(20_011 if settings.on_gpu else 6_007)
    for width, dtype, exact in [(4, "f8", False), (64, "f4", False), (64, "f4", True)]:
        A, x = settings.random(n, n, dtype=dtype), settings.random(n, width, dtype=dtype)
        case = f"{n}² times {width} columns, {A.dtype}{', exact' * exact}"
        yield resident(settings, case, A, x, 1.2 if settings.on_gpu and not exact else None, exact)


def several_gpus(settings: Settings) -> Iterator[Row]:
    """One worker for each GPU, against one call on the first."""
    gpus = len(find_gpus().usable) if settings.on_gpu else 0
    if gpus > 1:
        n = settings.size(40_000)
        A = settings.random(n, n)
        for x in (settings.random(n), settings.random(n, 256)):
            yield resident(settings, f"{n}² times {x.shape}, {gpus} GPUs", A, x, workers=gpus)


def wide(settings: Settings) -> Iterator[Row]:
    """Shapes and dtypes that nothing was tuned to."""
    random, n = settings.random, settings.size(20_011 if settings.on_gpu else 6_007)
    for case, shape, width, dtype in [
        ("odd", (n, n), (), "f8"),
        ("single", (n, n), (), "f4"),
        ("complex", (n, n // 2), (), "c16"),
        ("tall", (n * n // 24, 24), (), "f8"),
        ("flat", (211, n * n // 211), (), "f8"),
        ("small", (503, 1201), (), "f8"),
    ]:
        A, x = random(*shape, dtype=dtype), random(shape[1], *width, dtype=dtype)
        yield resident(settings, f"{case}, {shape}", A, x)
    graph = power_law_graph(settings, n * n // 12)
    for width in (4, 32):
        case = f"sparse, {width} columns, {graph.nnz:.0e} non-zeros"
        yield resident(settings, case, graph, random(graph.shape[1], width))
    n = n // 2 if settings.on_gpu else n // 3
    for case, (m, k, w), dtype in [
        ("odd", (n, n, n), "f8"),
        ("single", (n, n, n), "f4"),
        ("complex", (n // 2, n, n // 2), "c8"),
        ("thin", (8 * n, n // 8, 97), "f8"),
        ("vector", (2 * n, 2 * n, 1), "f8"),
        ("small", (701, 701, 701), "f8"),
    ]:
        yield one_off(
            settings, f"{case}, {m}×{k}×{w}", random(m, k, dtype=dtype), random(k, w, dtype=dtype)
        )
    for size in (50, 400, 1500):
        A = random(size, size)
        check(gpucode.matmul(A, A, device=settings.device), A @ A)
        times = settings.medians(
            lambda A=A: gpucode.matmul(A, A, device=settings.device), lambda A=A: A @ A
        )
        yield Row(f"gpucode.matmul, {size}²", *times, _library(settings))


def laplacian(entries: int) -> Any:
    side = round((entries / 7) ** (1 / 3))
    offsets = [-side * side, -side, -1, 0, 1, side, side * side]
    values = [-1.0, -1, -1, 6, -1, -1, -1]
    return scipy.sparse.diags_array(values, offsets=offsets, shape=(side**3,) * 2, format="csr")


def power_law_graph(settings: Settings, entries: int) -> Any:
    """Both degrees follow a power law, with 16 links to a node on average."""
    backend, nodes = open_backend(settings.device, 0, own_stream=False), entries // 16
    xp, random = backend.xp, backend.xp.random.default_rng(0)
    shuffled = xp.argsort(random.random(nodes)).astype("i4")
    ends = [shuffled[(random.random(entries) ** 3 * nodes).astype("i4")] for _ in range(2)]
    links = backend.sparse.coo_matrix((random.random(entries), tuple(ends)), shape=(nodes, nodes))
    return links.tocsr()


def sparse(settings: Settings) -> Iterator[Row]:
    entries = settings.size(10**8 if settings.on_gpu else 10**7)
    backend = open_backend(settings.device, 0, own_stream=False)
    for case, A in [
        ("power-law graph", power_law_graph(settings, entries)),
        ("3-D Laplacian", backend.adopt(laplacian(entries))),
    ]:
        x = settings.random(A.shape[1])
        yield resident(settings, f"{case}, {A.nnz:.0e} non-zeros", A, x, 1.25)
