"""What only workers inside this process can show."""

import gc
import os
import signal
import sys
import threading
import time

import numpy as np
import nvtx
import pytest
import threadpoolctl
from helpers import assert_is_product, each_one_silent, eventually, execute, random_matrix, silent

import gpucode
from gpucode import codes
from gpucode.compute import devices, profiling
from gpucode.stragglers import Delays
from gpucode.transports.embedded.streams import Streams
from gpucode.transports.embedded.threads import Threads
from gpucode.worker.steps import Worker
from gpucode.worker.store import Store

A, B = random_matrix((70, 50)), random_matrix((50, 60), seed=1)


def workers_of(cluster):
    transport = cluster._master.transport
    if isinstance(transport, Streams):
        return transport._members.values()
    return [thread.worker for thread in transport._threads.values()]


@pytest.mark.parametrize("workers", [1, 2, 3, 7, 50])
def test_any_number_of_workers_recovers_one_silent_without_recomputing(device, workers):
    with gpucode.Cluster(workers, device) as cluster:
        assert (cluster.matmul(np.ones((4, 3)), np.ones((3, 4))) == 3).all()
        operator = cluster.operator(A)
        for _ in each_one_silent(cluster) if workers > 1 else [None]:
            assert_is_product(operator @ B, A, B)
        assert cluster.history.recomputed == 0
        assert {(w.pid, w.device[:3], w.alive) for w in cluster.workers} == {
            (os.getpid(), device, True)
        }


def break_workers(monkeypatch, *names):
    original = Worker._space_for_results

    def failing(self, *arguments):
        if self._name in names:
            raise MemoryError(f"no room at {time.time()}")
        return original(self, *arguments)

    monkeypatch.setattr(Worker, "_space_for_results", failing)


def test_one_failing_worker_is_covered_and_logged_once(device, monkeypatch, caplog):
    break_workers(monkeypatch, "worker 1")
    with gpucode.Cluster(4, device) as cluster:
        for _ in range(3):
            assert_is_product(cluster.matmul(A, B, codes.uncoded(4, 2)), A, B)
    (record,) = caplog.records
    assert "worker 1" in record.message
    assert "MemoryError: no room" in record.message


def test_the_same_exception_everywhere_reaches_the_caller(device, monkeypatch):
    with gpucode.Cluster(2, device, Delays(0)) as cluster:
        with monkeypatch.context() as patch:
            break_workers(patch, "worker 0", "worker 1")
            with pytest.raises(gpucode.WorkerError, match=r"(?s)Traceback.*in failing.*no room"):
                cluster.matmul(A, B)
        assert_is_product(cluster.matmul(A, B), A, B)


def test_failing_to_place_everywhere_reaches_the_caller(device, monkeypatch):
    monkeypatch.setattr(Store, "encode", lambda *_: 1 / 0)
    with gpucode.Cluster(4, device) as cluster, pytest.raises(gpucode.WorkerError, match="Zero"):
        cluster.operator(A)


def test_ctrl_c_leaves_the_cluster_usable(device):
    cluster = gpucode.Cluster(4, device, Delays(3600), safeguards=False)
    for _ in range(3):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            cluster.matmul(A, B)
    cluster.stragglers = silent(4, 0)
    assert_is_product(cluster.matmul(A, B), A, B)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_nothing_stays_on_the_workers(device):
    with gpucode.Cluster(4, device, silent(4, 2)) as cluster:
        closed, forgotten = cluster.operator(A.T, transpose=True), cluster.operator(A)
        eventually(lambda: all(len(worker._stores) == 3 for worker in workers_of(cluster)))
        closed.close()
        del forgotten
        gc.collect()
        cluster.matmul(A, B)
        eventually(lambda: not any(w._stores or w._assignments for w in workers_of(cluster)))


def test_a_forgotten_cluster_ends_its_threads():
    before = set(threading.enumerate())
    gpucode.Cluster(3, "cpu").matmul(A, B)
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)


def test_blas_threads_are_shared_out_and_given_back():
    def widths():
        return {
            i["num_threads"] for i in threadpoolctl.threadpool_info() if i["user_api"] == "blas"
        }

    before, during = widths(), []
    with gpucode.Cluster(len(os.sched_getaffinity(0)), "cpu") as cluster:
        cluster.matmul(A, B, progress=lambda *_: during.append(min(widths())))
    assert set(during) == {1}
    assert widths() == before


def test_submitted_products_leave_the_blas_threads_alone(monkeypatch):
    monkeypatch.setattr(Threads, "working", lambda _: 1 / 0)
    with gpucode.Cluster(2, "cpu") as cluster:
        assert_is_product(cluster.operator(A).submit(B).result(), A, B)


def test_a_short_wait_for_replies_ends():
    transport = Threads([0])
    transport.receive(0)
    for step in range(3000):
        assert transport.receive(step % 30 * 1e-6) == []


@pytest.mark.parametrize(
    ("options", "error", "shown"),
    [
        ({"workers": 0}, ValueError, "not 0"),
        ({"workers": 5000}, ValueError, "4096, not 5000"),
        ({"workers": 2.5}, TypeError, "float"),
        ({"device": "cuda"}, ValueError, "'cuda'"),
        ({"stragglers": 0.2}, TypeError, "0.2"),
    ],
)
def test_bad_options(options, error, shown):
    with pytest.raises(error, match=shown):
        gpucode.Cluster(**options)


def test_too_many_subtasks():
    with pytest.raises(ValueError, match=r"1024.* 1025"):
        gpucode.matmul(A, B, codes.uncoded(2, 1025))


def test_asking_for_a_missing_gpu_says_why(monkeypatch):
    monkeypatch.setattr(devices, "find_gpus", lambda: devices.Gpus(absence="no driver"))
    with pytest.raises(gpucode.GpucodeError, match="no driver"):
        gpucode.Cluster(device="gpu")
    assert gpucode.Cluster(device="auto").workers[0].device == "cpu"


def test_importing_loads_nothing_heavy():
    heavy = {"cupy", "mpi4py", "numba", "matplotlib"}
    program = f"import sys, gpucode; print(sorted({heavy} & sys.modules.keys()))"
    assert execute(sys.executable, "-c", program).stdout == "[]\n"


def test_nvtx_ranges_mark_every_phase_and_subtask(device, monkeypatch):
    started, ended, phases = [], [], []

    def start_range(message, *_, payload):
        started.append((message, payload))
        return message, payload

    monkeypatch.setattr(profiling, "_IS_PROFILED", True)
    monkeypatch.setattr(nvtx, "start_range", start_range)
    monkeypatch.setattr(nvtx, "end_range", ended.append)
    monkeypatch.setattr(nvtx, "push_range", lambda message, *_: phases.append(message))
    monkeypatch.setattr(nvtx, "pop_range", lambda _: phases.append("end"))
    with gpucode.Cluster(2, device) as cluster:
        cluster.matmul(A, B[:, 0], codes.uncoded(2, 3))
    assert (
        sorted(started) == sorted(ended) == [(f"worker {w}", k) for w in (0, 1) for k in range(3)]
    )
    assert phases == ["prepare", "end", "compute", "end", "decode", "end"]


@pytest.mark.gpu
def test_workers_that_share_a_gpu_leave_a_one_off_product_to_one_call(emulator):
    with gpucode.Cluster(4, "gpu") as cluster:
        assert_is_product(cluster.matmul(A, B), A, B)
        assert (emulator.counts["launch", 0], emulator.counts["cublas", 0]) == (1, 0)
        assert (cluster.report.completed, cluster.report.recomputed) == ([1] * 4, 0)
        assert_is_product(cluster.matmul(A, B, gpucode.codes.uncoded(4, 1)), A, B)
        assert emulator.counts["cublas", 0] == 4
