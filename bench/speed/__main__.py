"""Checks each result, then times gpucode beside its baselines. Writes a table, JSON and a plot.

python bench/speed [SUITE ...] [--device cpu|gpu] [--quick | --shrink N] [--output FOLDER]
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import delays
import overheads
import products
import short_products
import sources
import sums
from matplotlib.figure import Figure
from measuring import Row, Settings

import kernels
from gpucode.compute.devices import resolve_device
from gpucode.launch.mpiexec import mpiexec_command

CORES = len(os.sched_getaffinity(0))


def on_ranks(name: str, ranks: int, settings: Settings) -> list[Row]:
    with tempfile.NamedTemporaryFile() as rows:
        program = [sys.executable, "-m", "mpi4py", str(Path(__file__).with_name("on_ranks.py"))]
        program += [name, json.dumps(asdict(settings)), rows.name]
        subprocess.run([*mpiexec_command(ranks, fault_tolerant=False), *program], check=True)
        return [Row(**row) for row in json.load(rows)]


def mpi_stragglers(settings: Settings) -> Iterator[Row]:
    rows = on_ranks("ranks:stragglers", delays.WORKERS + 1, settings)
    yield from rows
    yield from delays.against_dask(rows[1].case, rows[1].ours)


def mpi_short(settings: Settings) -> Iterator[Row]:
    for workers in (2, 8, 16):
        yield from on_ranks("short_products:against_collectives", workers + 1, settings)


def placing(settings: Settings) -> Iterator[Row]:
    for workers in (10, 32):
        yield from on_ranks("sources:placing", workers + 1, settings)


def streaming(settings: Settings) -> Iterator[Row]:
    if settings.on_gpu:
        from streaming import suite

        yield from suite(settings)


def transfer(settings: Settings) -> list[Row]:
    return on_ranks("ranks:transfer", 2, settings) if settings.on_gpu else []


SUITES: dict[str, Callable[[Settings], Iterator[Row] | list[Row]]] = {
    "stragglers": delays.threads,
    "mpi-stragglers": mpi_stragglers,
    "contention": lambda settings: on_ranks("ranks:contention", min(max(3, CORES), 11), settings),
    "kernels": kernels.suite,
    "products": products.headline,
    "columns": products.columns,
    "sparse": products.sparse,
    "sums": sums.against_the_library,
    "mpi-sums": lambda settings: on_ranks("sums:on_ten_ranks", delays.WORKERS + 1, settings),
    "several-gpus": products.several_gpus,
    "paper": delays.paper,
    "streaming": streaming,
    "wide": products.wide,
    "mpi-products": lambda settings: on_ranks("ranks:products", max(3, CORES), settings),
    "mpi-short": mpi_short,
    "mpi-stopped": lambda settings: on_ranks("short_products:stopped_in_turn", 7, settings),
    "mpi-idle": lambda settings: on_ranks("short_products:idle", 5, settings),
    "batching": short_products.threads,
    "transfer": transfer,
    "startup": overheads.startup,
    "decisions": overheads.decisions,
    "memory": overheads.memory,
    "placing": placing,
    "reading": sources.reading,
    "healing": sources.healing,
    "shares": lambda settings: on_ranks("sources:shares", delays.WORKERS + 1, settings),
    "source-memory": sources.memory,
    "source-products": lambda settings: on_ranks("sources:products", max(3, CORES), settings),
}


def line(row: Row) -> str:
    factor, unit = (1e3, "ms") if row.unit == "s" else (1e-6, "MB")
    ours, baseline = (f"{value * factor:.4g} {unit}" for value in (row.ours, row.baseline))
    verdict = (
        "" if row.at_most is None else f"≤ {row.at_most:.3g} {'MISSED' if row.missed else 'met'}"
    )
    cells = (row.suite, row.case, ours, f"{row.against}: {baseline}", f"{row.ratio:.3f}", verdict)
    return f"| {' | '.join((*cells, row.note))} |"


def plot(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(11, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:red" if r.missed else "tab:green" if r.at_most else "tab:gray" for r in rows]
    axes.barh(range(len(rows)), [row.ratio - 1 for row in rows], left=1, color=colours)
    axes.scatter([row.at_most or float("nan") for row in rows], range(len(rows)), c="k", marker="|")
    axes.set_yticks(range(len(rows)), [f"{r.suite}: {r.case} ÷ {r.against}" for r in rows], size=8)
    axes.set(
        xscale="log", ylim=(len(rows), -1), xlabel="gpucode ÷ baseline; the mark is the target"
    )
    figure.savefig(path)


def hardware(settings: Settings) -> str:
    host = f"{CORES} cores, {platform.machine()}, Python {platform.python_version()}"
    if not settings.on_gpu:
        return host
    return f"{settings.xp.cuda.runtime.getDeviceProperties(0)['name'].decode()}, {host}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto")
    parser.add_argument(
        "--shrink", type=int, default=1, help="divide sizes by this; the targets do not apply"
    )
    parser.add_argument("--quick", dest="shrink", action="store_const", const=4, help="--shrink 4")
    parser.add_argument("--output", type=Path, default=Path("bench/results"))
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"unknown suites {sorted(unknown)}; choose from {', '.join(SUITES)}")
    settings = Settings(resolve_device(options.device), options.shrink)
    options.output.mkdir(parents=True, exist_ok=True)

    lines = [
        hardware(settings),
        "",
        "| Suite | Case | gpucode | Baseline | Ratio | Target | Note |",
    ]
    lines.append("|---" * 7 + "|")
    print("\n".join(lines), flush=True)
    rows = []
    for name in options.suites or SUITES:
        for row in SUITES[name](settings):
            row.suite = name
            rows.append(row)
            lines.append(line(row))
            print(lines[-1], flush=True)

    stem = options.output / f"speed-{settings.device}"
    stem.with_suffix(".md").write_text("\n".join(lines) + "\n")
    record = {"hardware": lines[0], **asdict(settings), "rows": list(map(asdict, rows))}
    stem.with_suffix(".json").write_text(json.dumps(record, indent=1))
    if rows:
        plot(rows, stem.with_suffix(".png"))


if __name__ == "__main__":
    main()
