"""Injected stragglers: 10 workers, u = 10, c = 4, and a resident matrix."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from measuring import Row, Settings, check
from products import laplacian

import gpucode
from gpucode import codes
from gpucode.stragglers import Delays, Exponential

WORKERS, U, C = 10, 10, 4
PAUSE, SLOW_PAUSE = 0.02, 0.1
SIZE = 2000


def operands() -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    return random.standard_normal((SIZE, SIZE)), random.standard_normal(SIZE)


def one_slow(worker: int, pause: float = SLOW_PAUSE) -> Any:
    return np.where(np.arange(WORKERS)[:, None] == worker % WORKERS, pause, PAUSE)


def ideal(pauses: Any, blocks: int = U * WORKERS) -> float:
    """When as many subtasks have ended as there are blocks."""
    ends = np.broadcast_to(pauses, (WORKERS, U + C)).cumsum(axis=1)
    return float(np.sort(ends.ravel())[blocks - 1])


def mean_time(cluster: gpucode.Cluster, A: Any, x: Any, draws: list[Any], **options: Any) -> float:
    with cluster.operator(A, **options) as operator:
        cluster.stragglers = Delays(np.where(one_slow(0) > PAUSE, 0.01, 0))
        operator @ x  # Decodes, so that the timed products find the kernels loaded.
        expected, times = A @ x, []
        for pauses in draws:
            cluster.stragglers = Delays(pauses)
            began = time.perf_counter()
            result = operator @ x
            times.append(time.perf_counter() - began)
            check(result, expected)
    return float(np.mean(times))


def against_the_ideal(
    settings: Settings, open_cluster: Callable[..., gpucode.Cluster]
) -> Iterator[Row]:
    """The second row has the time under a moving straggler."""
    (A, x), trials = operands(), 2 if settings.shrink > 1 else WORKERS
    fixed, moving = [one_slow(3)] * trials, [one_slow(trial) for trial in range(trials)]
    exponential = list(np.random.default_rng(0).exponential(PAUSE, (trials, WORKERS, U + C)))
    code = codes.default(WORKERS, U, C)
    with open_cluster() as cluster:
        times = {}
        for case, draws in {
            "one worker 5× slower": fixed,
            "one worker 5× slower, moving": moving,
            "exponential delays": exponential,
        }.items():
            times[case] = mean_time(cluster, A, x, draws, code=code)
            yield Row(case, times[case], float(np.mean([ideal(d) for d in draws])), "ideal", 1.05)
        case = "one worker 5× slower, moving"
        began = time.perf_counter()
        cluster.operator(A, code).close()
        placing = time.perf_counter() - began
        copies = codes.replication(WORKERS, U, U)
        exact = mean_time(cluster, A, x, moving, code=copies)
        band = laplacian(10**6)
        sparse = mean_time(cluster, band, np.cos(np.arange(band.shape[1])), moving, code=copies)
    with open_cluster(safeguards=False) as cluster:
        uncoded = mean_time(cluster, A, x, moving[:2], code=codes.uncoded(WORKERS, U))
        replicated = mean_time(cluster, A, x, moving[:2], code=codes.replication(WORKERS, U, C))
    yield Row(case, times[case], uncoded, "uncoded, same runtime", 1 / 4.3)
    repaid = f"paid for after {int(placing // (uncoded - times[case])) + 1} products"
    yield Row(
        "placing the operator", placing, uncoded - times[case], "one product's gain", note=repaid
    )
    yield Row(case, times[case], replicated, "replication, same memory", 1 / 2.5)
    yield Row(case, times[case], exact, "our exact=True, 2× memory")
    yield Row(f"sparse, {case}", sparse, uncoded, "uncoded, same runtime", 1 / 3.5)


def threads(settings: Settings) -> Iterator[Row]:
    return against_the_ideal(
        settings, lambda **more: gpucode.Cluster(WORKERS, settings.device, **more)
    )


def paper(settings: Settings) -> Iterator[Row]:
    """Zou and Li's experiment with the heaviest code. bench/paper.py has the whole figure."""
    A, B = np.random.default_rng(0).standard_normal((2, *[settings.size(3000)] * 2))
    code, model = codes.global_mds(WORKERS, U, C), Exponential(0.2 / settings.shrink, seed=0)
    trials = gpucode.compare({"MDS": code}, model, A, B, trials=3, device=settings.device)["MDS"]
    if not trials.error.max() <= 1e-10:
        raise AssertionError(f"wrong result: off by {trials.error.max()}")
    coding = float((trials.encode_seconds + trials.decode_seconds).mean())
    at_most = 0.01 if settings.on_gpu else 0.05
    yield Row("encoding and decoding, global MDS", coding, trials.mean, "the job", at_most)


def _dask_subtask(block: Any, x: Any, slow_worker: int) -> Any:
    from distributed import get_worker

    time.sleep(SLOW_PAUSE if get_worker().name == slow_worker else PAUSE)
    return block @ x


def against_dask(case: str, ours: float) -> Iterator[Row]:
    if not importlib.util.find_spec("distributed"):
        print("Dask is left out: install gpucode's extra [bench] for it.")
        return
    from distributed import Client

    A, x = operands()
    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with Client(n_workers=WORKERS, silence_logs=50, **options) as client:
        owners = np.arange(WORKERS).repeat(U).tolist()
        for name, at_most, pinned in (("pinned", 1 / 4, True), ("work stealing", None, False)):
            placed = zip(np.split(A, WORKERS * U), owners, strict=True)
            blocks = [client.scatter(block, workers=[owner], hash=False) for block, owner in placed]
            times = []
            for slow in range(4):  # The first teaches the scheduler how long a task takes.
                began = time.perf_counter()
                vector = client.scatter(x, broadcast=True, hash=False)
                tasks = [
                    client.submit(
                        _dask_subtask, block, vector, slow, workers=[owner] if pinned else None
                    )
                    for block, owner in zip(blocks, owners, strict=True)
                ]
                result = np.concatenate(client.gather(tasks))
                times.append(time.perf_counter() - began)
                check(result, A @ x)
            yield Row(case, ours, float(np.mean(times[1:])), f"Dask, {name}", at_most)
