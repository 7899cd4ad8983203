"""The manual's code, the examples and the batch script all run."""

import dataclasses
import os
import re
import shlex
import sys
import sysconfig

import pytest
from helpers import GPUCODE, ROOT, execute, write_script

import gpucode
from gpucode.launch.mpiexec import is_fault_tolerant, mpiexec_command
from gpucode.operator import Operator

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = ["pagerank", "conjugate_gradients", "least_squares", "randomised_svd"]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def python_blocks(page):
    return blocks(page, "python")


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_on_each_page(tmp_path, page):
    execute(sys.executable, write_script(tmp_path, "\n".join(python_blocks(page))), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_find_their_headings(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text())
    missing = [(to, name) for to, name in links if name not in anchors(page.parent / (to or page))]
    assert missing == []


def test_the_first_solve_as_a_reader_follows_it(tmp_path):
    page = ROOT / "docs" / "first-solve.md"
    for script in blocks(page, "py"):
        (tmp_path / script.split()[1]).write_text(script)  # The first line is "# NAME".
    programs = {"python": [sys.executable], "gpucode": GPUCODE}
    commands = map(shlex.split, blocks(page, "sh"))
    _, alone, on_mpi, on_dask = (
        execute(*programs[program], *words, cwd=tmp_path).stdout for program, *words in commands
    )
    for printed in (alone, on_mpi, on_dask):
        assert "first coefficients: [1. 2. 3.]" in printed
    assert "4 workers" in on_mpi


def test_the_reference_has_every_exported_name():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in gpucode.__all__ if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    ("variable", "kind"),
    [("cluster", gpucode.Cluster), ("op", Operator), ("report", gpucode.Report)],
)
def test_the_reference_has_every_public_member(variable, kind):
    documented = re.findall(rf"`{variable}\.(\w+)", (ROOT / "docs" / "api.md").read_text())
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    members = {*dir(kind), *(field.name for field in fields)}
    assert {name for name in members if not name.startswith("_")} - set(documented) == set()


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize(
    "start", [[sys.executable], [*GPUCODE, "run", "-n", 4]], ids=["alone", "mpi"]
)
def test_examples(name, start):
    printed = execute(*start, ROOT / "examples" / f"{name}.py").stdout
    assert re.match(r" *uncoded: [\d.]+ s.*\n *coded: [\d.]+ s", printed)


@pytest.mark.parametrize("name", ["kernel_ridge", "sharded_least_squares", "sharded_svd"])
def test_examples_match_a_direct_solution_while_workers_are_killed(tmp_path, name):
    can_kill = is_fault_tolerant(mpiexec_command(2, fault_tolerant=True))
    script = ROOT / "examples" / f"{name}.py"
    ran = execute(*GPUCODE, "run", "-n", 6, script, "--kill", 2 * can_kill, cwd=tmp_path)
    assert ran.stdout.count("killing a worker") == 2 * can_kill
    assert "largest difference from a direct solution" in ran.stdout


def test_the_batch_script(tmp_path):
    script = write_script(tmp_path, "import gpucode; print(len(gpucode.Cluster().workers))")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    env = {"SLURM_NTASKS": "4", "PATH": path}
    assert execute("bash", ROOT / "docker" / "job.sbatch", script, env=env).stdout == "3\n"
