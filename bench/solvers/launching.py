"""Starts a contender's job, times its runs under disturbances, and leaves nothing of it behind."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil
from contenders import CONTENDERS
from disturbances import DISTURBANCES
from logbook import POLL_SECONDS, Logbook, collect, post
from network import Network
from problems import Problem
from processes import adopt_orphans, end_descendants, is_alive, start

from gpucode.launch.mpiexec import mpiexec_command

_HERE = Path(__file__).resolve().parent
_START_SECONDS, _GRACE_SECONDS, _LEAD_SECONDS = 120, 10, 0.05
_ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}


def why_no_network() -> str | None:
    try:
        with Network(f"solvers-{os.getpid()}", 1) as network:
            network.slow(0)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"it needs network namespaces, and so root and iproute2 ({error})"
    return None


class Job:
    """There is one at a time, since its end is that of every process that this one has started."""

    def __init__(self, name: str, workers: int, *, networked: bool) -> None:
        self._name, self._count, self._networked = name, workers, networked
        self._network: Network | None = None
        self._runs, self._stack = 0, ExitStack()
        self.is_usable = True

    def __enter__(self) -> Self:
        adopt_orphans()
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
            self._scratch = stack.enter_context(tempfile.TemporaryDirectory())
            if self._networked:
                self._network = stack.enter_context(Network(f"solvers-{os.getpid()}", self._count))
            stack.callback(end_descendants)
            self._start()
            self._workers = list(map(psutil.Process, self._expect("pids")))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _start(self) -> None:
        how, count, network = CONTENDERS[self._name].start, self._count, self._network
        script = [str(_HERE / "job.py"), self._name, str(self._folder)]
        ranks = count if how == "mpiexec" else count + 1
        hosts = ["--host", ",".join(network.hosts[-ranks:])] if network else []
        if how == "gpucode run":
            command = [sys.executable, "-m", "gpucode", "run", "-n", str(ranks), *hosts, *script]
        elif how == "dask":
            command = [sys.executable, *script]
        else:
            survives = how == "mpiexec with a master"
            command = mpiexec_command(ranks, fault_tolerant=survives, options=hosts)
            command += [sys.executable, *script]
        if how == "dask":
            addresses = network.addresses if network else ["127.0.0.1"] * ranks
            on_host = network.on_host if network else lambda _, command: command
            workers = [on_host(host, _dask_worker(addresses[host])) for host in range(1, ranks)]
            post(self._folder / "cluster", (addresses[0], workers))
        self._process = self._spawn(network.from_master(command) if network else command)

    def _spawn(self, command: list[str]) -> subprocess.Popen:
        settings = {
            "TMPDIR": self._scratch,
            "OMPI_MCA_btl_sm_backing_directory": str(self._folder),
            "PYTHONPATH": os.pathsep.join([str(_HERE), str(_HERE.parents[1])]),
        }
        if self._name != "gpucode":
            settings |= _ONE_THREAD
        if CONTENDERS[self._name].start == "mpiexec":  # These call blocking collectives.
            settings["OMPI_MCA_mpi_yield_when_idle"] = "1"
        with (self._folder / "output").open("a") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            # Linux may share cores out by session, and `gpucode run` makes one. So all jobs do.
            return start(command, env=os.environ | settings, start_new_session=True, **streams)

    def _has_posted(self, name: str, seconds: float) -> bool:
        path, deadline = self._folder / name, time.monotonic() + seconds
        while not path.exists() and self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return path.exists()

    def _expect(self, name: str) -> Any:
        if not self._has_posted(name, _START_SECONDS):
            raise RuntimeError(f"{self._name} did not start:\n{self.output}")
        return collect(self._folder / name)

    @property
    def output(self) -> str:
        return (self._folder / "output").read_text(errors="replace")[-3000:]

    def warm_up(self, small: Problem) -> None:
        """Keeps the imports and connections of an undisturbed run out of the timed ones."""
        if (outcome := self.run(small, "none", _START_SECONDS)["outcome"]) != "solved":
            raise RuntimeError(f"{self._name}'s warm-up ended as {outcome}:\n{self.output}")

    def run(self, problem: Problem, disturbance: str, cap: float) -> dict[str, Any]:
        number, self._runs = self._runs, self._runs + 1
        page = Logbook(self._folder / f"log-{number}").page
        copies = self._count if self._name == "copies" else 3
        _touch_memory((copies + 1) * problem.facts["bytes"])
        with (
            suppress(psutil.NoSuchProcess),
            DISTURBANCES[disturbance].apply(self._workers, self._network) as tick,
        ):
            page["began"] = began = time.monotonic() + _LEAD_SECONDS
            page["deadline"] = began + cap
            post(self._folder / f"problem-{number}", problem)
            while not page["ended"] and self._process.poll() is None:
                if (seconds := max(0, time.monotonic() - began)) > cap:
                    break
                tick(seconds, page["count"])
                time.sleep(POLL_SECONDS)
        has_died = self._process.poll() is not None
        has_ended = self._has_posted(f"result-{number}", _GRACE_SECONDS)
        x, details = collect(self._folder / f"result-{number}") if has_ended else (None, {})
        is_whole = all(map(is_alive, self._workers))
        self.is_usable = has_ended and is_whole

        if has_died or not has_ended:
            outcome = "failed"
        elif x is not None and not problem.is_solved_by(x):
            outcome = "wrong"
        elif x is None or page["ended"] > page["deadline"]:
            outcome = "capped"
        else:
            outcome = "too short" if disturbance == "kill" and is_whole else "solved"
        iterations = page["iterations"][: page["count"]]
        iterations = iterations[iterations["time"] <= page["deadline"]]
        return {
            "outcome": outcome,
            "cap": cap,
            "placing": page["placed"] - began if 0 < page["placed"] <= began + cap else None,
            "solving": page["ended"] - page["placed"] if outcome == "solved" else None,
            "times": (iterations["time"] - began).round(5).tolist(),
            "residuals": [float(f"{residual:.3g}") for residual in iterations["residual"]],
            "details": details,
        }


def _dask_worker(address: str) -> list[str]:
    """It learns the scheduler's address from its environment."""
    command = [sys.executable, "-m", "distributed.cli.dask_worker", "--nthreads=1", "--no-nanny"]
    listening = [f"--host={address}", f"--dashboard-address={address}:0", "--no-dashboard"]
    return [*command, *listening, "--memory-limit=0"]


def _touch_memory(nbytes: int) -> None:
    """A virtual machine may give free memory back to its host, and be slow to get it again.

    That would cost a run more or less, depending on what the run before it had just freed.
    """
    np.ones(nbytes, np.uint8)
