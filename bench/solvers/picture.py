"""The residual against the clock, in an undisturbed run and while workers are stopped."""

from contenders import CONTENDERS
from disturbances import STOP_SECONDS
from matplotlib.figure import Figure
from problems import PROBLEMS
from results import Results

_PANELS = {
    "none": "No worker is disturbed",
    "stops": f"One worker after another is stopped for {STOP_SECONDS * 1000:.0f} ms",
}
_COLOURS = ("#0072b2", "#d55e00", "#e69f00", "#cc79a7", "#777777", "#56b4e9")


def progress(results: Results, problem: str) -> Figure | None:
    """None unless both kinds of run have been saved."""
    panels = {title: results.typical(problem, name) for name, title in _PANELS.items()}
    if not all(panels.values()):
        return None
    figure, lines = Figure((9, 3.6), dpi=130, layout="constrained"), {}
    colours = dict(zip(CONTENDERS, _COLOURS, strict=True))
    pair = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (title, runs) in zip(pair, panels.items(), strict=True):
        for name, run in runs.items():
            times, residuals = [0, run["placing"] or 0, *run["times"]], [1, 1, *run["residuals"]]
            if run["outcome"] == "capped":
                times, residuals = [*times, run["cap"]], [*residuals, residuals[-1]]
            (line,) = axes.semilogy(
                times,
                residuals,
                color=colours[name],
                linewidth=2.6 if name == "gpucode" else 1.4,
                zorder=3 if name == "gpucode" else 2,
            )
            lines[CONTENDERS[name].title] = line
            if run["outcome"] == "solved":
                axes.plot(times[-1], residuals[-1], "o", color=colours[name])
        axes.set_title(title, fontsize=11)
        axes.set_xlabel("Seconds, including reading the matrix")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    pair[0].set(xlim=(0, None), ylabel=f"Residual of {PROBLEMS[problem]}")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=6, frameon=False)
    return figure
