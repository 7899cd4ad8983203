"""The saved runs, and their Markdown table."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from contenders import CONTENDERS
from disturbances import DISTURBANCES
from problems import PROBLEMS

from gpucode import text
from gpucode.atomic import atomic_write

Run = dict[str, Any]
_KEY = ("problem", "disturbance", "contender")
_FAULTS = ("wrong", "failed", "too short")
_PLACING = (
    "Placing starts with the shards in the page cache, and with running workers that have solved a "
    "small problem of the same kind. The baselines have one BLAS thread for each worker, and those "
    "under MPI yield their core while they wait."
)


def total(run: Run) -> float:
    return run["placing"] + run["solving"] if run["outcome"] == "solved" else np.inf


class Results:
    def __init__(self, path: Path) -> None:
        saved = json.loads(path.read_text()) if path.exists() else {}
        self._path, self._renewed = path, set()
        self.setting: dict[str, Any] = saved.get("setting", {})
        self.problems: dict[str, dict[str, Any]] = saved.get("problems", {})
        self.runs: list[Run] = saved.get("runs", [])

    def add(self, run: Run) -> None:
        """Saves at once. The run replaces those of its kind that earlier commands have saved."""
        key = tuple(run[name] for name in _KEY)
        if key not in self._renewed:
            self._renewed.add(key)
            outdated = self._runs_of(*key)
            self.runs = [each for each in self.runs if each not in outdated]
        self.runs.append(run)
        with atomic_write(self._path) as file:
            saved = {"setting": self.setting, "problems": self.problems, "runs": self.runs}
            file.write(json.dumps(saved).encode())

    def _runs_of(self, *key: str) -> list[Run]:
        return [run for run in self.runs if tuple(run[name] for name in _KEY) == key]

    def typical(self, problem: str, disturbance: str) -> dict[str, Run]:
        """For each contender its median run, unless one of its runs went wrong."""
        found = {}
        for contender in CONTENDERS:
            if runs := self._runs_of(problem, disturbance, contender):
                runs.sort(key=lambda run: (total(run), -len(run["times"])))
                faulty = (run for fault in _FAULTS for run in runs if run["outcome"] == fault)
                found[contender] = next(faulty, runs[len(runs) // 2])
        return found

    def table(self) -> str:
        present = {run["contender"] for run in self.runs}
        contenders = [name for name in CONTENDERS if name in present]
        heads = ["Problem", "Disturbance", "Ideal", *(CONTENDERS[c].title for c in contenders)]
        rows = [heads, ["---"] * len(heads)]
        for problem, title in PROBLEMS.items():
            rows += self._rows(title, problem, contenders, with_placing=True)
        rows += self._rows("Ridge, once placed", "ridge", contenders, with_placing=False)
        lines = [f"| {' | '.join(row)} |" for row in rows]
        return "\n".join([*lines, "", *self._notes(contenders), ""])

    def _rows(
        self, title: str, problem: str, contenders: list[str], *, with_placing: bool
    ) -> list[list[str]]:
        def seconds(run: Run) -> float:
            return total(run) - (0 if with_placing else run["placing"] or 0)

        def cell(run: Run) -> str:
            if run["outcome"] in _FAULTS:
                return run["outcome"]
            if run["outcome"] == "solved":
                return f"{seconds(run):.2f}" + (f" ({run['placing']:.2f})" if with_placing else "")
            least = run["cap"] - (0 if with_placing else run["placing"] or run["cap"])
            return f"> {np.floor(least * 10) / 10:g} [{len(run['times'])}]"

        best = min(map(seconds, self.typical(problem, "none").values()), default=np.inf)
        rows = []
        for name, disturbance in DISTURBANCES.items():
            if runs := self.typical(problem, name):
                ideal = best * disturbance.slowdown(self.setting["workers"], self.setting["cores"])
                cells = [cell(runs[each]) if each in runs else "" for each in contenders]
                rows.append(
                    [title, disturbance.title, f"{ideal:.2f}" * bool(best < np.inf), *cells]
                )
        return rows

    def _notes(self, contenders: list[str]) -> list[str]:
        setting, present = self.setting, {run["disturbance"] for run in self.runs}
        notes = [
            f"Times are in seconds, for {setting['workers']} workers on {setting['cores']} cores "
            f"({setting['processor']}). They include placing, which is also given in parentheses. "
            "A run that reached the time limit shows its iterations so far in square brackets. "
            "The ideal is the fastest undisturbed time of any contender, scaled to the computing "
            "power that the disturbance leaves. Where workers outnumber cores, one worker less "
            "costs nothing.",
            "",
        ]
        for problem, facts in self.problems.items():
            solved = [r for r in self.runs if r["problem"] == problem and r["outcome"] == "solved"]
            counts = sorted({len(run["times"]) for run in solved})
            span = " to ".join(map(str, sorted({*counts[:1], *counts[-1:]})))
            notes.append(
                f"- **{PROBLEMS[problem]}.** The matrix is {facts['shape'][0]:,} × "
                f"{facts['shape'][1]:,}, in {text.size(facts['bytes'])} of shards."
                + (f" A solve takes {span} iterations." if solved else "")
            )
        notes += ["", "Disturbances other than the kill last from before placing to the end.", ""]
        notes += [f"- **{d.title}.** {d.meaning}" for n, d in DISTURBANCES.items() if n in present]
        notes += ["", _PLACING, ""]
        return notes + [f"- **{CONTENDERS[c].title}.** {CONTENDERS[c].placing}" for c in contenders]
