"""The manual's code, the examples and the batch script all run."""

import os
import re
import sys
import sysconfig

import pytest
from helpers import GPUCODE, ROOT, execute, write_script

from gpucode.launch.mpiexec import is_fault_tolerant, mpiexec_command

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = ["pagerank", "conjugate_gradients", "least_squares", "randomised_svd"]


def python_blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_on_each_page(tmp_path, page):
    execute(sys.executable, write_script(tmp_path, "\n".join(python_blocks(page))), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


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
