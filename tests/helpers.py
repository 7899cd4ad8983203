import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import scipy.sparse
from gpus import IS_EMULATED

from gpucode.compute.devices import CPU
from gpucode.launch.mpiexec import mpiexec_command
from gpucode.stragglers import Delays

ROOT = Path(__file__).parent.parent
GPUCODE = [sys.executable, "-m", "gpucode"]


def random_matrix(shape, dtype="f8", seed=0):
    random = np.random.default_rng(seed)
    values = random.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * random.standard_normal(shape)
    return values.astype(dtype)


def sparse_matrix(shape, dtype="f8", density=0.3):
    kept = np.random.default_rng(1).random(shape) < density
    return scipy.sparse.csr_array(random_matrix(shape, dtype) * kept)


class Sliced:
    """Only the master can read it."""

    def __init__(self, matrix):
        self._matrix, self.shape, self.dtype = matrix, matrix.shape, matrix.dtype

    def __getitem__(self, rows):
        return self._matrix[rows]


def dense(matrix):
    matrix = CPU.adopt(matrix)
    return matrix.toarray() if scipy.sparse.issparse(matrix) else np.asarray(matrix)


def assert_is_product(result, A, B):
    """The accuracy promise, entry by entry."""
    A, B = (m if scipy.sparse.issparse(m) else dense(m) for m in map(CPU.adopt, (A, B)))
    with np.errstate(all="ignore"):
        expected, result = dense(A @ B), dense(result)
        assert result.shape == expected.shape
        assert result.dtype == expected.dtype
        if expected.dtype.kind not in "fc":
            np.testing.assert_array_equal(result, expected)
            return
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(result), finite)
        if expected.dtype.kind == "f":
            np.testing.assert_array_equal(result[~finite], expected[~finite])
        A, B = (m.astype(np.promote_types(m.dtype, "f8")) for m in (A, B))
        bound = dense(abs(A) @ abs(B)) * (1e-10 if expected.dtype.char in "dDgG" else 2e-3)
        assert (abs(result - dense(A @ B))[finite] <= bound[finite]).all()


def silent(workers, *who):
    pauses = np.zeros((workers, 1))
    pauses[list(who)] = np.inf
    return Delays(pauses)


@contextmanager
def patient_referee():
    """So that a hiccup of the machine is not taken for one more silent worker."""
    with mock.patch.multiple("gpucode.protocol.referee", LEAST_PATIENCE=20, UNMEASURED_PATIENCE=20):
        yield


def each_one_silent(cluster):
    """Runs the loop's body with no straggler, and then with each worker silent in turn."""
    workers = len(cluster.workers)
    for who in (None, *range(workers)):
        cluster.stragglers = None if who is None else silent(workers, who)
        yield who
    cluster.stragglers = None


def mpiexec(ranks):
    return mpiexec_command(ranks, fault_tolerant=False)


def write_script(folder, source):
    path = folder / "job.py"
    path.write_text(textwrap.dedent(source))
    return path


def execute(*command, status=0, timeout=120, env=None, cwd=None):
    """Runs a command to its end, and checks the exit status unless that is None."""
    command, env = list(map(str, command)), os.environ | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, env=env, cwd=cwd, **pipes) as process:
        try:
            out, errors = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # Not a kill, so that mpiexec ends its ranks.
    assert status in (None, process.returncode), f"status {process.returncode}\n{out}\n{errors}"
    return subprocess.CompletedProcess(command, process.returncode, out, errors)


def assert_all_end(pids):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids, deadline = list(pids), time.monotonic() + 20
    while pids := list(filter(is_running, pids)):
        assert time.monotonic() < deadline, f"still running: {pids}"
        time.sleep(0.05)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def await_placing(cluster):
    """So that blocks for a late worker are not counted among a product's bytes."""
    eventually(lambda: cluster.workers and not cluster._master.roster.is_shipping)


def scaled(on_a_card, emulated):
    """A size that makes a real GPU busy for a while, or one that the emulator can afford."""
    return emulated if IS_EMULATED else on_a_card
