"""Everything in this folder runs in one process, under `mpiexec -n 5`, and with `--dask`."""

import pytest
from dask_clusters import local_client

import gpucode
from gpucode.launch.environment import launched_ranks
from gpucode.master import connect

DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
if launched_ranks() == 1:  # Ranks spread over all the GPUs in any case.
    DEVICES.append(pytest.param("gpu", marks=pytest.mark.gpu(4, at_least=2), id="4gpus"))


@pytest.fixture(scope="package", autouse=True)
def engine(request):
    """With `--dask`, every cluster that a test opens has the same four Dask workers."""
    if not request.config.getoption("--dask"):
        yield
        return
    with local_client(4) as client, pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            connect, "acquire", lambda _, device, comm: connect.acquire_on_dask(4, device, client)
        )
        yield


@pytest.fixture(params=DEVICES)
def device(request):
    if request.config.getoption("--dask") and "4gpus" in request.node.name:
        pytest.skip("Dask's workers spread over all the GPUs in any case")
    return request.param


@pytest.fixture
def cluster(device):
    with gpucode.Cluster(workers=4, device=device) as cluster:
        yield cluster


@pytest.fixture
def cpu_cluster():
    """For what happens on the host, whatever the device."""
    with gpucode.Cluster(workers=4, device="cpu") as cluster:
        yield cluster
