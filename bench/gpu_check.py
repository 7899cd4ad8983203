"""Everything that needs a GPU, within eight minutes and with no network: `make gpu-check`.

It runs the GPU tests alone and under MPI, compute-sanitizer, the benchmarks and Nsight Compute.
A part that fails or runs out of time fails the check. A missed speed target is only reported.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTS = ROOT / "tests"
NEEDED = "cupy matplotlib mpi4py networkx numba nvtx psutil pytest pytest_timeout rich scipy"
NEEDED += " cloudpickle distributed setuptools sparse threadpoolctl typer zarr"
SUITES = ["products", "columns", "sparse", "sums", "kernels", "paper", "transfer", "streaming"]
TESTS_SHARE = 0.5
"""Of the time. Tests run side by side, and then the benchmarks one after another."""
SHARES = 2
"""Each long run of tests is cut into so many."""
SECONDS_TO_END = 3
REHEARSED = "cupy_sparse or 13-3-7 or 30-3 or multi_rate or every_route"


@dataclass
class Part:
    name: str
    command: list
    environment: dict = field(default_factory=dict)
    outcome: str = "not started"
    detail: str = ""


class Check:
    def __init__(self, output, seconds, rehearses):
        self.output, self.rehearses = output, rehearses
        self._began, self._seconds = time.monotonic(), seconds - SECONDS_TO_END
        self._running, self._is_interrupted = set(), False

    def tests(self):
        from gpucode.launch.mpiexec import mpiexec_command

        def pytest(*paths, only="test"):
            chosen = f"({only}) and ({REHEARSED})" if self.rehearses else only
            options = ["-q", "--color=no", "-p", "no:cacheprovider", "-m", "gpu", "-k", chosen]
            return [sys.executable, "-m", "pytest", *options, *paths]

        def sanitized(tool):
            options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            ours = "mix or row_sums or one_launch or many_vectors or dense_terms or sparse_terms"
            return ["compute-sanitizer", *options, *pytest(kernels, only=ours)]

        kernels, products = TESTS / "compute", TESTS / "products"
        others = [TESTS, f"--ignore={kernels}", f"--ignore={products}"]
        long_ones = {
            "product-tests": pytest(products),
            "mpi-tests": [*mpiexec_command(5, fault_tolerant=False), *pytest(products)],
            "other-tests": pytest(*others, only="not pass_under_mpiexec"),
        }
        shares = 1 if self.rehearses else SHARES
        return [
            *(
                Part(f"{name}-{index}", [*command, f"--share={index}/{shares}"])
                for name, command in long_ones.items()
                for index in range(1, shares + 1)
            ),
            Part("kernel-tests", pytest(kernels)),
            Part("memcheck", sanitized("memcheck")),
            Part("racecheck", sanitized("racecheck")),
        ]

    def benchmarks(self):
        from gpucode.compute.devices import find_gpus

        def speed(suite, folder, shrink=1):
            options = ["--device", "gpu", "--shrink", 160 if self.rehearses else shrink]
            return [sys.executable, ROOT / "bench/speed", suite, *options, "--output", folder]

        # The targets are for workers that share one card.
        first, visible = find_gpus().usable[0], os.environ.get("CUDA_VISIBLE_DEVICES")
        one_gpu = {"CUDA_VISIBLE_DEVICES": visible.split(",")[first] if visible else str(first)}
        parts = [Part(suite, speed(suite, suite), one_gpu) for suite in SUITES]
        if len(find_gpus().usable) > 1:
            parts.append(Part("several-gpus", speed("several-gpus", "several-gpus")))
        profile = ["ncu", "--clock-control", "none", "--kernel-name", "regex:mix"]
        profile += ["--launch-count", 3, "--set", "full", "-f", "-o", "mix"]
        return [*parts, Part("nsight", [*profile, *speed("kernels", "profiled", 4)], one_gpu)]

    def run(self, part, share_of_time=1.0):
        began, log = time.monotonic(), self.output / f"{part.name}.log"
        seconds_left = self._began + share_of_time * self._seconds - began
        if not shutil.which(part.command[0]):
            part.outcome = "skipped" if self.rehearses else "FAILED"
            part.detail = f"{part.command[0]} is not on the PATH"
        elif seconds_left <= 0 or self._is_interrupted:
            part.outcome = "OUT OF TIME"
        else:
            part.outcome = self._execute(part, log, seconds_left)
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            last = "" if last.startswith("|") else f"; {last.strip('= ').replace('|', '')[:100]}"
            part.detail = f"{time.monotonic() - began:.0f} s{last}"
        line = f"{part.name}: {part.outcome} ({part.detail})"
        print(line, flush=True)
        with (self.output / "progress.txt").open("a") as progress:
            print(line, file=progress)

    def _execute(self, part, log, seconds):
        with log.open("w") as file:
            process = subprocess.Popen(
                list(map(str, part.command)),
                cwd=self.output,  # In the clone, its own gpucode/ would hide the installed one.
                env=os.environ | part.environment | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._running.add(process)
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "OUT OF TIME"
        finally:
            end(process)
            self._running.discard(process)

    def interrupt(self):
        self._is_interrupted = True
        for process in list(self._running):
            end(process)

    def table(self, parts):
        rows = [(part.name, part.outcome, part.detail) for part in parts]
        for part in parts:
            for results in (self.output / part.name).glob("*.json"):
                rows += (self._row(part, row) for row in json.loads(results.read_text())["rows"])
        rows = [("Check", "Result", "Detail"), ("---",) * 3, *rows]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def _row(self, part, row):
        name, ratio = (
            f"{part.name}: {row['case']} ÷ {row['against']}",
            row["ours"] / row["baseline"],
        )
        if self.rehearses:
            return name, "ran", "a rehearsal gives no figure"
        figures = f"{ratio:.3g} ({row['ours'] * 1e3:.3g} ms ÷ {row['baseline'] * 1e3:.3g} ms)"
        if (target := row["at_most"]) is None:
            return name, "no target", figures
        return name, "met" if ratio <= target else "missed", f"{figures}; target {target:.3g}"


def end(process):
    """With all that it started. mpiexec needs a moment to take its ranks with it."""
    for ending in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, ending)
            process.wait(SECONDS_TO_END / 2)


def install(folder):
    """Put this clone on the path. The environment need not have it, and is not changed."""
    source, site = folder / "source", folder / "site"
    for name in ("gpucode", "kernels"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
    subprocess.run([*pip, *offline, "--target", site, source], check=True)
    paths = [site, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    sys.path.insert(0, str(site))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=ROOT / "bench/results/gpu-check")
    parser.add_argument("--seconds", type=float, default=470, help="for all parts together")
    parser.add_argument("--rehearse", action="store_true", help="a few tests, and tiny benchmarks")
    options = parser.parse_args()
    check = Check(options.output.resolve(), options.seconds, options.rehearse)
    if missing := [name for name in NEEDED.split() if not importlib.util.find_spec(name)]:
        sys.exit(f"gpu-check: {sys.executable} lacks {', '.join(missing)}; see docs/testing.md")
    if options.rehearse:
        # An emulated GPU makes thousands of small BLAS calls. On a busy machine, each would wait
        # for BLAS's other threads to be given a core.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check: terminated"))

    with tempfile.TemporaryDirectory() as folder:
        install(Path(folder))
        from gpucode.compute.devices import find_gpus
        from gpucode.launch.mpiexec import NO_MPI, find_mpiexec

        if problem := find_gpus().problem or (not find_mpiexec() and NO_MPI):
            sys.exit(f"gpu-check: {problem}")
        tests, benchmarks = check.tests(), check.benchmarks()
        check.output.mkdir(parents=True, exist_ok=True)
        (check.output / "progress.txt").write_text("")
        for part in benchmarks:  # An earlier run's figures must not pass for this one's.
            for results in (check.output / part.name).glob("speed-gpu.*"):
                results.unlink()
        with ThreadPoolExecutor(max(1, 2 * len(os.sched_getaffinity(0)) // 3)) as threads:
            try:
                list(threads.map(lambda part: check.run(part, TESTS_SHARE), tests))
            except BaseException:
                check.interrupt()
                raise
        for part in benchmarks:
            check.run(part)

    table = check.table(tests + benchmarks)
    (check.output / "summary.md").write_text(table + "\n")
    print(f"\n{table}\n\nThe logs and this table are in {check.output}.")
    sys.exit(any(part.outcome not in ("passed", "skipped") for part in tests + benchmarks))


if __name__ == "__main__":
    main()
