"""Several hosts on one machine: network namespaces on a bridge, cut off from every real network."""

import os
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

_SSH = Path(__file__).resolve().parent / "bin" / "ssh"


class Network:
    """Host 0 has the master and the bridge; worker i is on host i + 1. Needs root and iproute2."""

    def __init__(self, name: str, workers: int) -> None:
        self.hosts = [f"gpucode-{name}-{index}" for index in range(workers + 1)]
        self.addresses = [f"192.0.2.{index + 1}" for index in range(workers + 1)]

    def __enter__(self) -> Self:
        hub = self.hosts[0]
        try:
            for index, host in enumerate(self.hosts):
                _run("ip", "netns", "add", host)
                if host == hub:
                    _run("ip", "-n", hub, "link", "add", "eth0", "type", "bridge")
                else:
                    pair = ("type", "veth", "peer", "name", "eth0", "netns", host)
                    _run("ip", "-n", hub, "link", "add", f"to{index}", *pair)
                    _run("ip", "-n", hub, "link", "set", f"to{index}", "master", "eth0", "up")
                address = f"{self.addresses[index]}/24"
                _run("ip", "-n", host, "address", "add", address, "dev", "eth0")
                for link in ("lo", "eth0"):
                    _run("ip", "-n", host, "link", "set", link, "up")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for index, host in enumerate(self.hosts):
            self.signal_all(index, signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", host], check=False)
            for segment in Path("/dev/shm").glob(f"sm_segment.{host}.*"):
                segment.unlink(missing_ok=True)  # Its killed daemon could not.

    def on_host(self, host: int, command: list[str]) -> list[str]:
        return [str(_SSH), self.hosts[host], "exec", shlex.join(command)]

    def processes(self, host: int) -> list[psutil.Process]:
        listing = subprocess.run(["ip", "netns", "pids", self.hosts[host]], capture_output=True)
        found = []
        for pid in listing.stdout.split():
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found

    def signal_all(self, host: int, number: signal.Signals) -> None:
        for process in self.processes(host):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def from_master(self, command: list[str]) -> list[str]:
        """`command` on host 0, with an ssh that reaches the others."""
        path = f"PATH={_SSH.parent}{os.pathsep}{os.environ['PATH']}"
        return self.on_host(0, ["env", path, *command])

    def worker_with(self, process: psutil.Process) -> int:
        return next(i for i in range(len(self.hosts) - 1) if process in self.processes(i + 1))

    def slow(self, worker: int, rate: str = "2mbit") -> None:
        self._shape(worker, "add", "tbf", "rate", rate, "burst", "16kb", "latency", "200ms")

    def restore(self, worker: int) -> None:
        self._shape(worker, "delete")

    def _shape(self, worker: int, action: str, *shaping: str) -> None:
        for host, link in ((0, f"to{worker + 1}"), (worker + 1, "eth0")):
            _run("tc", "-n", self.hosts[host], "qdisc", action, "dev", link, "root", *shaping)

    def cut(self, worker: int) -> None:
        """Packets vanish, and neither end is told."""
        _run("ip", "-n", self.hosts[0], "link", "set", f"to{worker + 1}", "nomaster")

    def mend(self) -> None:
        for index in range(1, len(self.hosts)):
            _run("ip", "-n", self.hosts[0], "link", "set", f"to{index}", "master", "eth0")


def _run(*command: str) -> None:
    subprocess.run(command, check=True)
