"""Whole solver runs under real disturbances: gpucode beside mpi4py, Dask and PyLops-MPI.

Every answer is checked. The runs are merged into results.json in the output folder, where they
replace earlier runs of the same kind, and table.md and progress.png are drawn from that file.
"""

import argparse
import itertools
import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import date
from importlib.util import find_spec
from pathlib import Path

BENCH = Path(__file__).resolve().parents[1]
sys.path.append(str(BENCH / "faults"))  # For its network namespaces.

import numpy as np  # noqa: E402
import problems  # noqa: E402
from contenders import CONTENDERS  # noqa: E402
from disturbances import DISTURBANCES  # noqa: E402
from launching import Job, why_no_network  # noqa: E402
from picture import progress  # noqa: E402
from problems import PROBLEMS  # noqa: E402
from results import Results, Run  # noqa: E402
from threadpoolctl import threadpool_limits  # noqa: E402

from gpucode import plots  # noqa: E402

WARM_UP_SHRINK, MOST_SHRINK, MOST_WORKERS = 30, 400, 60
ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def parse() -> tuple[argparse.Namespace, Results]:
    parser = argparse.ArgumentParser(prog="python bench/solvers", description=__doc__)
    add = parser.add_argument
    usual = [name for name in CONTENDERS if name != "gpucode-dask"]
    add("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=usual, help="by default, five")
    add("--disturbances", nargs="+", choices=DISTURBANCES, default=list(DISTURBANCES))
    add("--repeats", type=int, default=1, help="the table shows the median run")
    add("--cap", type=float, default=8, help="the most seconds for a run; 8 by default")
    add("--workers", type=int, default=6, help="6 by default")
    add("--shrink", type=int, default=1, help="divides the number of entries in each matrix")
    add("--out", type=Path, default=BENCH / "results" / "solvers", help="the output folder")
    add("--picture", choices=PROBLEMS, default="cg", help="the problem to draw; cg by default")
    add("--redraw", action="store_true", help="run nothing, and draw what has been saved")
    options = parser.parse_args()
    if not (options.repeats > 0 and options.cap > 0):
        parser.error("--repeats and --cap must be positive")
    if not 2 <= options.workers <= MOST_WORKERS or not 1 <= options.shrink <= MOST_SHRINK:
        parser.error(
            f"--workers goes from 2 to {MOST_WORKERS}, and --shrink from 1 to {MOST_SHRINK}"
        )
    results = Results(path := options.out / "results.json")
    if options.redraw:
        if not results.runs:
            parser.error(f"there are no runs to draw in {path}")
        return options, results
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    setting = {
        "workers": options.workers,
        "shrink": options.shrink,
        "cores": len(os.sched_getaffinity(0)),
        "processor": model[1] if model else os.uname().machine,
    }
    if results.runs and results.setting != setting:
        parser.error(f"{path} has runs for {results.setting}, not {setting}: give another --out")
    results.setting = setting
    return options, results


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def plan(options: argparse.Namespace) -> Iterator[tuple[str, str, str]]:
    """Runs that can share a launch follow each other. A kill comes last, as it spends one."""
    contenders = []
    for name in dict.fromkeys(options.contenders):
        if find_spec(needs := CONTENDERS[name].needs):
            contenders.append(name)
        else:
            say(f"Skipping {name}: {needs} is not installed. gpucode's extra [bench] has it.")
    local = [name for name in DISTURBANCES if name in options.disturbances and name != "link"]
    if (has_link := "link" in options.disturbances) and (why := why_no_network()):
        has_link = False
        say(f"Skipping the slow link: {why}.")
    for _ in range(options.repeats):
        for problem, contender, disturbance in itertools.product(
            options.problems, contenders, local
        ):
            yield contender, problem, disturbance
        yield from itertools.product(contenders, options.problems, ["link"] * has_link)


def measure(options: argparse.Namespace, results: Results, folder: Path) -> Iterator[Run]:
    runs, full, small = list(plan(options)), {}, {}
    for name in dict.fromkeys(problem for _, problem, _ in runs):
        with threadpool_limits(1):
            full[name] = problems.write(name, options.shrink, options.workers, folder / name)
            shrink = max(options.shrink, WARM_UP_SHRINK)
            small[name] = problems.write(name, shrink, options.workers, folder / f"small-{name}")
        results.problems[name] = full[name].facts
    os.sync()  # Or the shards would be written out during the first runs.
    job, launched = None, None
    with ExitStack() as stack:
        for contender, problem, disturbance in runs:
            if (wanted := (contender, disturbance == "link")) != launched or not job.is_usable:
                stack.close()
                job = stack.enter_context(Job(contender, options.workers, networked=wanted[1]))
                launched, warm = wanted, set()
            if problem not in warm:
                job.warm_up(small[problem])
                warm.add(problem)
            run = job.run(full[problem], disturbance, options.cap)
            if run["outcome"] == "failed" and disturbance != "kill":
                say(job.output)
            gaps = np.diff(run["times"])
            yield run | {
                "problem": problem,
                "disturbance": disturbance,
                "contender": contender,
                "parameters": DISTURBANCES[disturbance].parameters,
                "median_iteration": float(np.median(gaps)) if len(gaps) else None,
                "date": str(date.today()),
            }


def end(number: int, _: object) -> None:
    for each in ENDINGS:  # A second signal must not cut the cleaning up short.
        signal.signal(each, signal.SIG_IGN)
    raise SystemExit(128 + number)


def main() -> None:
    options, results = parse()
    for number in ENDINGS:
        signal.signal(number, end)
    options.out.mkdir(parents=True, exist_ok=True)
    if not options.redraw:
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(measure(options, results, Path(folder))) as runs,
        ):
            for run in runs:
                results.add(run)
                times = [
                    f"{name} {run[name]:.2f} s" for name in ("placing", "solving") if run[name]
                ]
                say(
                    f"{run['problem']:<9}{run['contender']:<13}{run['disturbance']:<11}"
                    + ", ".join([run["outcome"], f"{len(run['times'])} iterations", *times])
                )
    if not results.runs:
        sys.exit("Nothing could be run.")
    (options.out / "table.md").write_text(table := results.table())
    print(table)
    if figure := progress(results, options.picture):
        plots.save(figure, options.out / "progress.png")
    else:
        say(f"There is no picture: it needs runs of {options.picture} under none and stops.")
    sys.exit(any(run["outcome"] == "wrong" for run in results.runs))


if __name__ == "__main__":
    main()
