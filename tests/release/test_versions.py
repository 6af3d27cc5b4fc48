"""The window of versions: what is declared, what the stacks run, and what users are told."""

import re
import sys

import pytest
import tomllib
import torch
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch import nn

import quantkeep as qk
from quantkeep import versions
from quantkeep.adapters.constructors import complete
from quantkeep.adapters.libraries import LIBRARIES
from quantkeep.adapters.protocol import blank, module_class
from quantkeep.cli.main import main
from tests.stacks import STACKS, pins
from tests.support import ROOT, run_python

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [x for name, xs in PROJECT["optional-dependencies"].items() if name != "dev" for x in xs]
REQUIRED = [Requirement(x) for x in PROJECT["dependencies"] + EXTRAS if "quantkeep" not in x]
TOOLS = {
    "vllm 0.35": "torch==2.14.0 transformers==5.16.1 compressed-tensors==0.20.1",
    "llmcompressor 0.15": "transformers==5.15.0 compressed-tensors==0.20.1",
    "unsloth 2026.10": "transformers==5.17.0",
    "axolotl 0.19": "transformers==5.16.1 torchao==0.17.0 peft==0.20.0 accelerate==1.13.0",
    "axolotl 0.21": "transformers==5.20.1 peft==0.21.2 accelerate==1.15.0",
}


@pytest.mark.parametrize("required", REQUIRED, ids=lambda required: required.name)
def test_a_requirement_is_only_a_floor_and_a_stack_runs_it(required):
    (floor,) = required.specifier
    assert floor.operator == ">="
    series = SpecifierSet(f"=={Version(floor.version).base_version}.*")
    assert any(pins(name).get(required.name, "0") in series for name in STACKS)
    if window := versions.WINDOWS.get(required.name):
        is_torch = required.name == "torch"
        assert floor.version == (versions.TORCH_FOR_FILES if is_torch else window.floor)


@pytest.mark.parametrize("tool", TOOLS)
def test_the_floors_admit_a_tools_pins(tool):
    pinned = dict(word.split("==") for word in TOOLS[tool].split())
    assert pinned.keys() <= {required.name for required in REQUIRED}
    assert [x for x in REQUIRED if x.name in pinned and pinned[x.name] not in x.specifier] == []


def test_each_window_ends_at_the_pinned_version_and_is_in_the_manual():
    pinned = dict(re.findall(r"(?m)^(\S+)==(\S+)$", (ROOT / "constraints.txt").read_text()))
    adapted = {library.package for library in LIBRARIES.values() if library.adapter}
    assert adapted - {"quantkeep"} <= versions.WINDOWS.keys()
    manual = (ROOT / "docs" / "libraries.md").read_text()
    for name, window in versions.WINDOWS.items():
        assert window.pinned == (pins("llmcompressor") | pinned)[name]
        assert f"| {name} | {versions.supported(name)} |" in manual


@pytest.fixture
def installed(monkeypatch):
    found = {name: window.pinned for name, window in versions.WINDOWS.items()}
    monkeypatch.setattr(versions, "installed_version", found.get)
    return found


def test_env_says_how_each_library_stands(installed, capsys):
    installed.update(torch="2.7.1+cu126", transformers="4.53.3", peft="1.0.0.dev0", hqq=None)
    installed.update(torchao="0.16.0+git1234", diffusers="0.9")
    assert main(["env"]) == 0
    first, _, *lines = capsys.readouterr().out.splitlines()
    assert first.startswith(f"quantkeep {qk.__version__}, Python {sys.version.split()[0]}")
    found = {cells[0]: cells[-1] for cells in (re.split(r"\s{2,}", x.strip()) for x in lines)}
    assert found == dict.fromkeys(installed, "supported") | {
        "torch": "supported for files only",
        "transformers": "too old",
        "diffusers": "too old",
        "peft": "supported, newer than tested",
        "hqq": "not installed",
    }


def test_env_imports_none_of_them():
    """It has to work where an import is what fails."""
    code = "import sys; from quantkeep.cli.main import main; main(['env']); print(*sys.modules)"
    *_, modules = (text := run_python("-c", code)).splitlines()
    assert re.search(rf"torch +{re.escape(versions.installed_version('torch'))} ", text)
    assert not {window.module for window in versions.WINDOWS.values()} & set(modules.split())


def test_only_a_library_that_is_too_old_takes_the_blame(installed):
    def fail():
        with versions.blaming_old_libraries():
            raise AttributeError("PreTrainedConfig")

    with pytest.raises(AttributeError):
        fail()
    installed["torch"] = "2.7.1"
    with pytest.raises(qk.LibraryError, match=r"torch 2\.7\.1 \(supported: 2\.10 to .*PreTrained"):
        fail()


class Newer(nn.Module):
    mode = "nearest"

    def __init__(self, width, rotate=False, clip=True):
        super().__init__()
        self.width = width
        self.rotate = rotate
        self.clip = clip
        self.calls = []
        self.label = str(width)

    def forward(self, x):
        return x, self.width, self.rotate, self.clip, self.calls, self.mode


def test_a_class_is_asked_for_its_attributes():
    kind = module_class("test.newer", Newer, ())
    state = kind.capture(Newer(3)).state
    assert state == {"width": 3, "rotate": False, "clip": True, "calls": []}
    assert kind.rebuild(state, None)(0) == Newer(3)(0)


@pytest.mark.parametrize(
    "state",
    [
        {"forward": 1},
        {"training": 1},
        {"other": 1},
        {"mode": 1},
        {"width": "os"},
        {"calls": ["os"]},
    ],
    ids=str,
)
def test_a_file_sets_no_method_text_or_stranger(state):
    with pytest.raises(qk.QuantkeepError, match=next(iter(state))):
        module_class("test.newer", Newer, ()).check(state)


def test_what_a_newer_constructor_adds_is_filled_in_or_named():
    module = blank(Newer)
    module.width = torch.tensor(3)
    assert complete(module) == ["clip"]
    assert (module.rotate, module.calls) == (False, [])
