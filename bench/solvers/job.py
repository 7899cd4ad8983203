"""One launch of a contender, which does the runs that the suite posts: job.py NAME FOLDER."""

import importlib
import itertools
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from contenders import CONTENDERS, Workers
from logbook import Logbook, OutOfTime, collect, post
from problems import Problem
from processes import start


def run(workers: Workers, problem: Problem, log: Logbook) -> tuple:
    x, details = None, {}
    time.sleep(max(0, log.page["began"] - time.monotonic()))
    with workers.place(problem) as matrix:
        if matrix:
            log.stamp("placed")
            with suppress(OutOfTime):
                x = getattr(matrix, problem.name)(problem.b, log.note)
            log.stamp("ended")
            details = matrix.details()
    return x, details


def start_dask(host: str, workers: list[list[str]]) -> Any:
    from distributed import Client, LocalCluster

    scheduler = LocalCluster(n_workers=0, host=host, dashboard_address=f"{host}:0")
    for command in workers:
        start(command, env=os.environ | {"DASK_SCHEDULER_ADDRESS": scheduler.scheduler_address})
    client = Client(scheduler, direct_to_workers=True)
    client.wait_for_workers(len(workers))
    return client


def main(name: str, folder: Path) -> None:
    """It goes on until the suite kills it."""
    contender = CONTENDERS[name]
    client = start_dask(*collect(folder / "cluster")) if contender.start == "dask" else None
    with importlib.import_module(f"contenders.{contender.module}").workers(client) as workers:
        if workers.leads:
            post(folder / "pids", workers.pids)
        for number in itertools.count():
            problem = collect(folder / f"problem-{number}")
            result = run(workers, problem, Logbook(folder / f"log-{number}", writes=workers.leads))
            if workers.leads:
                post(folder / f"result-{number}", result)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
