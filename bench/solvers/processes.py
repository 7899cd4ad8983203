"""Child processes that do not outlive this one."""

import ctypes
import signal
import subprocess
from contextlib import suppress
from typing import Any

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def start(command: list[str], **options: Any) -> subprocess.Popen:
    """The child gets SIGTERM even if this process is killed outright."""
    return subprocess.Popen(
        command, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM), **options
    )


def adopt_orphans() -> None:
    """Ranks that outlive their launcher then stay our descendants."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_descendants() -> None:
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.2)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
