"""bench/solvers, on tiny problems. It checks every answer itself."""

import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest
from helpers import ROOT, eventually

SUITE = [sys.executable, str(ROOT / "bench" / "solvers")]
TINY = ["--shrink=400", "--workers=2", "--cap=120"]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def suite(*arguments, status=0):
    done = subprocess.run([*SUITE, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def test_runs_are_checked_merged_and_redrawn(tmp_path, scratch):
    out = f"--out={tmp_path}"
    others = [
        name
        for name, needs in [("dask", "distributed"), ("pylops", "pylops_mpi")]
        if find_spec(needs)
    ]
    suite(*TINY, out, "--contenders", "mpi4py", "--disturbances", "none")
    rerun = ["--problems", "lsmr", "--contenders", "mpi4py", *others, "--disturbances", "none"]
    suite(*TINY, out, *rerun)
    disturbed = ["--contenders", "gpucode", "copies", "--disturbances", "stops"]
    table = suite(*TINY, out, "--problems", "ridge", *disturbed).stdout

    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert len(runs) == 4 + len(others) + 2
    assert all(run["outcome"] == "solved" and run["residuals"][-1] <= 1e-8 for run in runs)
    assert "| Ridge, once placed | Stops |" in table
    assert suite(out, "--redraw", "--picture=ridge").stdout == table
    assert (tmp_path / "progress.png").read_bytes().startswith(b"\x89PNG")
    assert not any(scratch.iterdir())
    assert "give another --out" in suite(out, "--workers=3", status=2).stderr


def test_ctrl_c_leaves_nothing_behind(tmp_path, scratch):
    endless = ["--problems=cg", "--contenders=mpi4py", "--disturbances=stops", "--repeats=1000"]
    with subprocess.Popen([*SUITE, *TINY, *endless, f"--out={tmp_path}"]) as running:
        try:
            family = psutil.Process(running.pid).children
            eventually(lambda: any(map(is_stopped, family(recursive=True))), 120)
            started = family(recursive=True)
        finally:
            os.kill(running.pid, signal.SIGINT)
    assert running.returncode == 128 + signal.SIGINT
    assert not any(process.is_running() for process in started)
    assert not any(scratch.iterdir())


def is_stopped(process):
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False
