"""The manual's page on PyTorch and the example run, where PyTorch is installed."""

import importlib.util
import re
import sys

import pytest
from helpers import GPUCODE, ROOT, execute, write_script

from gpucode.launch.mpiexec import is_fault_tolerant, mpiexec_command

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def test_the_code_on_the_page(tmp_path):
    # Blocks that are marked "python" must run without PyTorch.
    (block,) = re.findall(r"(?ms)^```py\n(.*?)^```", (ROOT / "docs" / "pytorch.md").read_text())
    execute(sys.executable, write_script(tmp_path, block))


def test_training_through_a_frozen_layer_while_a_worker_is_killed():
    can_kill = is_fault_tolerant(mpiexec_command(2, fault_tolerant=True))
    script = ROOT / "examples" / "frozen_layer.py"
    printed = execute(*GPUCODE, "run", "-n", 4, script, "--kill", int(can_kill)).stdout
    assert printed.count("killing a worker") == can_kill
    assert "largest difference from training on one machine" in printed
    first, last = map(float, re.findall(r"fell from (\S+) to (\S+)", printed)[0])
    assert last < first / 2


def test_products_of_arrays_do_not_import_pytorch():
    program = (
        "import sys, numpy as np, gpucode; op = gpucode.Cluster(2, 'cpu').operator(np.eye(2));"
        "op.dot([1, 2] @ op, out=np.empty(2)); print('torch' in sys.modules)"
    )
    assert execute(sys.executable, "-c", program).stdout == "False\n"
