"""These run by themselves, with ``make test-gpu``, in any environment that has torch and pytest."""

import gc

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda", help="standin is a second device on the CPU")


def pytest_sessionstart(session):
    name = session.config.getoption("--device")
    if name == "standin":
        from tests.gpu import stand_in

        stand_in.register(session.config.cache.mkdir("stand_in"))
    elif name.startswith("cuda") and not torch.cuda.is_available():
        raise pytest.UsageError(
            f"tests/gpu needs CUDA, and torch {torch.__version__} finds none. Point GPU_PYTHON at "
            "an environment with a CUDA build of torch, on a machine with a GPU. DEVICE=standin "
            "runs the same tests on a second device type, with none of CUDA's kernels."
        )


def pytest_report_header(config):
    from tests.gpu.states import ABSENT

    left_out = [f"left out: {name} ({cause})" for name, cause in ABSENT.items()]
    return [f"device: {config.getoption('--device')}, torch {torch.__version__}", *left_out]


def pytest_collection_finish(session):
    gc.freeze()  # The tests of memory collect often, and need not walk the libraries each time.


@pytest.fixture
def device(request):
    return torch.empty(0, device=request.config.getoption("--device")).device


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
