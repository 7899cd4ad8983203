import gpus
import pytest
from helpers import eventually

from gpucode.compute import devices
from gpucode.compute.pending import helpers_are_busy
from gpucode.transports.mpi.world import join_world

if gpus.IS_EMULATED:
    gpus.start_emulator()

# Under mpiexec, rank 0 runs the tests and the other ranks are their workers.
join_world()

USABLE = devices.find_gpus().usable


def pytest_addoption(parser):
    parser.addoption("--dask", action="store_true", help="run tests/products on Dask's workers")
    parser.addoption("--share", default="1/1", help="I/N runs every Nth test, from the Ith on")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("--share").split("/"))
    items[:] = items[index - 1 :: count]


@pytest.fixture(autouse=True)
def visible_gpus(request, monkeypatch):
    """A test marked `gpu` sees one GPU, one marked `gpu(n)` up to n, and any other test none."""
    marks = list(request.node.iter_markers("gpu"))
    count = max(((*mark.args, 1)[0] for mark in marks), default=0)
    if any(mark.kwargs.get("at_least", 1) > len(USABLE) for mark in marks):
        pytest.skip("needs several GPUs")
    if request.node.get_closest_marker("card") and gpus.IS_EMULATED:
        pytest.skip(f"needs a real GPU: {request.node.get_closest_marker('card').args[0]}")
    seen = devices.Gpus(USABLE[:count], absence=None if count else "this test has no GPU")
    monkeypatch.setattr(devices, "find_gpus", lambda: seen)
    if not gpus.IS_EMULATED or not count:
        yield
        return
    from emulated import queues, settings

    monkeypatch.setenv("PYTHONPATH", settings.python_path())
    monkeypatch.setenv(settings.GPUS, str(count))
    yield
    queues.restore_gpus()
    eventually(lambda: not helpers_are_busy())
    assert not (mistakes := gpus.take_mistakes()), mistakes


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def emulator(visible_gpus):
    """The emulated machine, whose GPUs a test may slow down or hang."""
    if not gpus.IS_EMULATED:
        pytest.skip("needs the emulator, which runs only where there is no GPU")
    from emulated import machine

    host = vars(machine.host).copy()
    machine.counts.clear()
    yield machine
    vars(machine.host).update(host)
