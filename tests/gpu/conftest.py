"""These run by themselves, with ``make test-gpu``, in any environment that has torch and pytest."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda", help="cpu checks only the tests themselves")


def pytest_configure(config):
    device = torch.device(config.getoption("--device"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(
            f"tests/gpu needs CUDA, and torch {torch.__version__} finds none. Point GPU_PYTHON at "
            "an environment with a CUDA build of torch, on a machine with a GPU. DEVICE=cpu runs "
            "the same tests on the CPU, which says nothing about CUDA."
        )


def pytest_report_header(config):
    from tests.gpu.states import ABSENT

    left_out = [f"left out: {name} ({cause})" for name, cause in ABSENT.items()]
    return [f"device: {config.getoption('--device')}, torch {torch.__version__}", *left_out]


@pytest.fixture
def device(request):
    return torch.empty(0, device=request.config.getoption("--device")).device


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
