import os

import pytest
from hypothesis import HealthCheck, settings

import quantkeep as qk

# Test workers and the processes that they start share few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    """Examples save to relative paths."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def integration():
    qk.enable_huggingface_checkpointing()
    yield
    qk.disable_huggingface_checkpointing()


@pytest.fixture
def without_repacking(monkeypatch):
    """With AVX512-BF16, a bitsandbytes layer cannot train, merge or be copied after a forward."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
