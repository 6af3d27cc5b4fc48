"""The installed package, outside the checkout, with only the dependencies that it declares."""

import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from safetensors.torch import save_file

import quantkeep as qk
from tests.support import ROOT


def closure(name, found):
    if (package := metadata.distribution(name)).name not in found:
        found[package.name] = package
        for needed in map(Requirement, package.requires or []):
            if not needed.marker or needed.marker.evaluate({"extra": ""}):
                closure(needed.name, found)
    return found


def call(*command, status=0, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == status, result.stderr[-3000:]
    return result.stdout + result.stderr


@pytest.fixture
def sources():
    """A repository of the files that a release is built from."""
    shutil.copytree(
        ROOT / "src", "sources/src", ignore=shutil.ignore_patterns("*.so", "*.egg-info")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "sources")
    author = ["-c", "user.name=quantkeep", "-c", "user.email=quantkeep@example.invalid"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Add the sources"]):
        call("git", *arguments, cwd="sources")
    return Path("sources").resolve()


def install(source):
    """Links stand in for the dependencies, since copying torch would take a minute."""
    venv.create("empty", symlinks=True)
    (site,) = Path("empty").resolve().glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", "empty/bin/python"]
    call(*pip, "install", "--no-deps", source)
    for name, package in closure("quantkeep", {}).items():
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if name != "quantkeep" and not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    return site


@pytest.mark.parametrize(("form", "compiler"), [("wheel", True), ("git", False)])
def test_the_commands_run_with_and_without_a_compiler(sources, form, compiler, monkeypatch):
    if not compiler:
        monkeypatch.setenv("CC", "no-such-compiler")
    if form == "wheel":
        call(sys.executable, "-m", "build", "--outdir", "dist", sources)
    site = install(
        next(Path("dist").glob("*.whl")) if form == "wheel" else f"git+{sources.as_uri()}"
    )
    assert bool(list(site.glob("quantkeep/weights/kernels/_kernel*.so"))) == compiler
    assert (site / "quantkeep" / "py.typed").exists()

    torch.manual_seed(0)
    save_file((layer := torch.nn.Sequential(torch.nn.Linear(96, 8))).state_dict(), "f.safetensors")
    command = "empty/bin/quantkeep"
    assert qk.__version__ in call(command, "--version")
    call(command, "quantize", "f.safetensors", "packed", "--scheme", "nf4")
    assert "every checksum matches" in call(command, "verify", "packed")
    call(command, "dequantize", "packed", "floats")
    expected = qk.quantize(layer, "nf4")[0].weight.dequantize()
    assert torch.equal(qk.load_state_dict("floats")["0.weight"], expected)

    gguf = ROOT / "tests/formats/fixtures/gguf/k_quants.gguf"
    for arguments, remedy in (
        (["diff", "packed", "floats", "--plot", "plot.png"], "pip install quantkeep[plot]"),
        (["inspect", "s3://bucket/model"], "pip install quantkeep[s3]"),
        (["inspect", gguf], "pip install"),
    ):
        assert remedy in call(command, *arguments, status=1)


def test_importing_brings_in_no_library():
    code = "import sys; from quantkeep import *; print(*sys.modules)"
    loaded = {name.partition(".")[0] for name in call(sys.executable, "-c", code).split()}
    libraries = {"torchao", "optimum", "modelopt", "bitsandbytes", "hqq", "compressed_tensors"}
    assert not loaded & {*libraries, "transformers", "diffusers", "peft", "accelerate", "gguf"}
