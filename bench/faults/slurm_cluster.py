"""A private Slurm cluster on the hosts of a `Network`. Needs root, slurm-wlm and munge."""

import os
import re
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from network import Network

SLOTS = 4
"""A node's cores and GPUs, both pretended: what docker/job.sbatch asks for."""

_SETTINGS = """
ClusterName=gpucode
SlurmctldHost={hosts[0]}({addresses[0]})
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
TmpFS={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
SlurmdTimeout=15
KillWait=3
PartitionName=all Nodes=ALL Default=YES
"""


class SlurmCluster:
    """Every host is a node, and host 0 has the controller too."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            self._configure()
            self._daemons: list[subprocess.Popen] = []
            stack.callback(self._stop)
            files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
            paths = [f"--{option}={self.folder / name}" for option, name in files.items()]
            self._start(0, "munged", "--foreground", "--force", *paths)
            wait_until((self.folder / "munge").exists)
            self._start(0, "slurmctld", "-D")
            for host in range(len(self._network.hosts)):
                self._start(host, "slurmd", "-D")
            wait_until(lambda: self.ask("sinfo", "--noheader", "--format=%T") == "idle")
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def command(self, *words: str, host: int = 0) -> list[str]:
        settings = f"SLURM_CONF={self.folder / 'slurm.conf'}"
        return self._network.on_host(host, ["env", settings, *words])

    def ask(self, *words: str) -> str:
        answer = subprocess.run(self.command(*words), capture_output=True, text=True, timeout=60)
        return answer.stdout.strip()

    def down_nodes(self) -> set[str]:
        return set(
            self.ask("sinfo", "--noheader", "--Node", "--states=down", "--format=%N").split()
        )

    def exit_status(self) -> int | None:
        """Of the only job, once it has ended; negative for a signal."""
        job = dict(re.findall(r"(\w+)=(\S+)", self.ask("scontrol", "show", "job")))
        if job.get("JobState") in (None, "PENDING", "RUNNING"):
            return None
        status, killed_by = map(int, job["ExitCode"].split(":"))
        return -killed_by or status

    def _configure(self) -> None:
        hosts, addresses = self._network.hosts, self._network.addresses
        settings = _SETTINGS.format(folder=self.folder, hosts=hosts, addresses=addresses)
        for host, address in zip(hosts, addresses, strict=True):
            (self.folder / host).mkdir()
            settings += f"NodeName={host} NodeAddr={address} CPUs={SLOTS} Gres=gpu:{SLOTS}\n"
        (self.folder / "slurm.conf").write_text(settings)
        for index in range(SLOTS):
            (self.folder / f"gpu{index}").symlink_to(os.devnull)
        (self.folder / "gres.conf").write_text(f"Name=gpu File={self.folder}/gpu[0-{SLOTS - 1}]\n")
        # No cgroup is used, but slurmd would look for a version, and a namespace shows none.
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (self.folder / "key").touch(0o600)
        (self.folder / "key").write_bytes(secrets.token_bytes(128))

    def _start(self, host: int, *words: str) -> None:
        with (self.folder / f"{words[0]}-{host}.log").open("a") as log:
            command = self.command(*words, host=host)
            self._daemons.append(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )

    def _stop(self) -> None:
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()


def wait_until(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {seconds} s")
        time.sleep(0.2)
