"""Loses nodes of a running job in each way that they get lost, and counts the harm.

Four network namespaces stand in for the nodes, under a private Slurm or reached as if by ssh.
Needs root and iproute2, and for Slurm Debian's slurm-wlm, munge and libpmix-dev.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
from chaos import HANG_SECONDS, PROBLEMS, end_leftovers
from network import Network
from slurm_cluster import SLOTS, SlurmCluster, wait_until

HERE = Path(__file__).resolve().parent
NODES = 4
HARM = (*PROBLEMS, "other workers lost")
FAULTS = {
    "sbatch": ("cut", "killed", "down", "shutdown", "daemon"),
    "ssh": ("cut", "killed", "shutdown", "daemon"),
    "srun": ("none",),
}


def lose(node: int, fault: str, network: Network, slurm: SlurmCluster | None) -> None:
    if fault == "cut":
        network.cut(node - 1)
    elif fault == "down":
        host = network.hosts[node]
        slurm.ask("scontrol", "update", f"nodename={host}", "state=DOWN", "reason=test")
    elif fault == "daemon":
        for daemon in [process for process in network.processes(node) if process.name() == "prted"]:
            with suppress(psutil.NoSuchProcess):
                daemon.kill()
    else:
        if fault == "shutdown":
            network.signal_all(node, signal.SIGTERM)
            time.sleep(2)
        network.signal_all(node, signal.SIGKILL)


def command_for(
    start: str, network: Network, slurm: SlurmCluster | None, output: Path
) -> list[str]:
    if start == "ssh":
        hosts = ",".join(f"{host}:{SLOTS}" for host in network.hosts)
        return network.from_master(["gpucode", "run", "-n", str(NODES * SLOTS), "--host", hosts])
    if start == "srun":
        ranks = (f"--nodes={NODES}", f"--ntasks-per-node={SLOTS}")
        return slurm.command("srun", "--mpi=pmix", "--unbuffered", *ranks, "gpucode", "run")
    files = (f"--output={output}", f"--error={output.with_name('errors')}")
    return slurm.command(
        "sbatch", "--quiet", *files, str(HERE.parents[1] / "docker" / "job.sbatch")
    )


def launch(seed: int, start: str, fault: str) -> Counter[str]:
    random, counts = np.random.default_rng(seed), Counter({"launches": 1})
    victims = [] if fault == "none" else 1 + random.permutation(NODES - 1)[: 1 + seed % (NODES - 1)]
    wanted = int(random.choice([0, 7]))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        output, errors, stop = folder / "output", folder / "errors", folder / "stop"
        network = stack.enter_context(Network(f"{os.getpid()}-{seed}", NODES - 1))
        slurm = None if start == "ssh" else stack.enter_context(SlurmCluster(network))
        before = {process for node in range(NODES) for process in network.processes(node)}
        command = command_for(start, network, slurm, output)
        command += [str(HERE / "chaos_job.py"), str(seed), "inf", str(stop)]
        with output.open("w") as out, errors.open("w") as error:
            job = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=error)

        def status() -> int | None:
            return slurm.exit_status() if start == "sbatch" else job.poll()

        try:
            wait_until(lambda: output.read_text().endswith("\n"), HANG_SECONDS)
            workers = json.loads(output.read_text().splitlines()[0])
            lost = [network.hosts[node] for node in victims]
            others = {pid for host, pid, *_ in workers if host not in lost}
            for node in victims:
                time.sleep(random.uniform(0, 2))
                lose(node, fault, network, slurm)
                counts["lost nodes"] += 1
            if slurm and fault != "daemon":
                wait_until(lambda: slurm.down_nodes() >= set(lost), HANG_SECONDS)
            time.sleep(8)  # Long enough to give up on silent workers, and to heal.
            (folder / "status").write_text(str(wanted))
            (folder / "status").rename(stop)
            wait_until(lambda: status() is not None, HANG_SECONDS)
            if status() == wanted and len(lines := output.read_text().splitlines()) >= 3:
                counts["other workers lost"] += len(others - set(json.loads(lines[-2])))
                counts["products"] += json.loads(lines[-1])[0]
            else:
                counts["failed launches"] += 1
        except TimeoutError:
            counts["hangs"] += 1
        counts["wrong results"] += output.read_text().count("WRONG")
        network.mend()  # Nothing can end a process on a host that cannot be reached.
        after = {process for node in range(NODES) for process in network.processes(node)}
        counts["leftover processes"] += end_leftovers(after - before)
        print(f"seed {seed}, {start}, {fault}: {dict(+counts)}", flush=True)
        if any(counts[problem] for problem in HARM):
            print(f"status {status()}, not {wanted}\n{errors.read_text()[-3000:]}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", choices=FAULTS, action="append", help="all, if not given")
    parser.add_argument("--fault", choices=FAULTS["sbatch"], action="append", help="likewise")
    parser.add_argument("--rounds", type=int, default=3, help="they lose 1, 2 and 3 nodes in turn")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    totals = Counter(dict.fromkeys(HARM, 0))
    for seed in range(options.first_seed, options.first_seed + options.rounds):
        for start in options.start or FAULTS:
            for fault in FAULTS[start]:
                if fault in (options.fault or FAULTS[start]):
                    totals.update(launch(seed, start, fault))
    for name, count in totals.items():
        print(f"{name:<20}{count}")
    sys.exit(any(totals[problem] for problem in HARM))


if __name__ == "__main__":
    main()
