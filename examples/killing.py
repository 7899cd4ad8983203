"""Shared by several examples: kill workers in the middle of a solve, as pre-emption would."""

import argparse
import os
import signal
import socket

import gpucode


def killer(cluster: gpucode.Cluster):
    """A function to call often. Every tenth call kills a worker, as many times as --kill says."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--kill", type=int, default=0, help="needs `gpucode run -n` on Open MPI 5")
    ranks_here = [
        worker.pid
        for worker in cluster.workers
        if worker.host == socket.gethostname() and worker.pid != os.getpid()
    ]
    victims, calls = ranks_here[: parser.parse_args().kill], 0

    def step(*_):
        nonlocal calls
        calls += 1
        if victims and calls % 10 == 0:
            print("killing a worker")
            os.kill(victims.pop(), signal.SIGKILL)

    return step
