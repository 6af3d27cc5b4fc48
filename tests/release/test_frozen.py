"""Checkpoints that earlier releases wrote still open whole.

Run as a program, this writes the checkpoints that the current format version still lacks.
"""

import inspect
import json
import os
import tempfile
from dataclasses import replace

import pytest
import torch

import quantkeep as qk
from quantkeep import adapters, distributed
from quantkeep.cli.arguments import build_parser
from quantkeep.cli.main import main
from quantkeep.container.header import FORMAT_VERSION
from tests.cases import all_cases
from tests.distributed.models import build
from tests.support import ROOT, digest, fingerprint
from tests.support.architectures import CONVNET, MLP

FROZEN = ROOT / "tests" / "frozen"
STATES = {
    "plain-channels_last": CONVNET,
    "torchao_tensors-int8": CONVNET,
    "torchao_tensors-int4_cpu": MLP.to(torch.bfloat16),
    "torchao_qat-static": CONVNET,
    "quanto-w8a8_convnet": CONVNET,
    "modelopt-int8_convnet": CONVNET,
    "torch_ao-static": CONVNET,
    "torch_ao-qat": CONVNET,
    "fx-converted": CONVNET,
    "fx-pt2e": CONVNET,
    "bitsandbytes-nf4": CONVNET,
    "hqq-4bit": CONVNET,
    "compressed_tensors-w4a16_compressed": CONVNET,
    "builtin-w8a8": CONVNET,
    "builtin-fake_training": CONVNET,
    "peft-dora_injected_convnet": CONVNET,
}


def contents(path):
    """Describe the restored model by names and flags, and its values through the float export."""
    model = qk.load(path, STATES[path.stem].build(device="meta"))
    assert main(["dequantize", str(path), "float.safetensors"]) == 0
    floats = qk.load_state_dict("float.safetensors")
    if path.stem.startswith(
        "peft"
    ):  # The bits of a merge depend on the processor's matrix product.
        torch.testing.assert_close(floats, dict(qk.dequantized_state_dict(model)), rtol=0, atol=0)
        floats = model.state_dict()
    return {
        # Some libraries repack for the processor, so the bits of their tensors are left out.
        "model": [line.partition(" torch.")[0] for line in fingerprint(model)],
        "floats": {key: digest(value) for key, value in floats.items()},
        "extra": repr(qk.load_extra(path)),
    }


@pytest.mark.parametrize(
    "path", sorted(FROZEN.glob("v*/*.safetensors")), ids=lambda path: path.stem
)
def test_a_frozen_checkpoint_opens_whole(path):
    assert contents(path) == json.loads(path.with_suffix(".json").read_text())


def test_the_current_version_is_frozen():
    assert {path.stem for path in FROZEN.glob(f"v{FORMAT_VERSION}/*.safetensors")} == set(STATES)


def surface():
    """Each public name, with its parameters and its members, and each command with its flags."""
    found = {}
    for module in (qk, adapters, distributed):
        for name in module.__all__:
            item = getattr(module, name)
            plain = isinstance(item, type) and issubclass(item, BaseException)
            parameters = [] if plain else inspect.signature(item).parameters.values()
            found[f"{module.__name__}.{name}"] = [
                f"{p.kind.name.lower()} {p.name}" + "?" * (p.default is not p.empty)
                for p in parameters
            ]
            if inspect.isclass(item):
                own = {k for c in item.__mro__ if "quantkeep" in c.__module__ for k in vars(c)}
                found[f"{module.__name__}.{name}."] = sorted(k for k in own if k[0] != "_")
    parsers = {"": (root := build_parser())} | root._subparsers._group_actions[0].choices
    for name, parser in parsers.items():
        found[f"quantkeep {name}"] = [
            word + "?" * (not action.required)
            for action in parser._actions
            for word in action.option_strings or [action.metavar]
        ]
    return found


def test_the_public_surface_only_grows():
    current = surface()
    for name, promised in json.loads((FROZEN / "surface.json").read_text()).items():
        # What was required may become optional.
        now = [x.removesuffix("?") if x.removesuffix("?") in promised else x for x in current[name]]
        assert [item for item in now if item in promised] == promised, name
        added = [item for item in now if item not in promised]
        assert name.endswith(".") or all(item.endswith("?") for item in added), name


def test_a_checkpoint_that_two_ranks_wrote_opens_whole():
    model = qk.load(FROZEN / "v1" / "ranks", build("float", seed=1))
    assert fingerprint(model) == json.loads((FROZEN / "v1" / "ranks.json").read_text())


def test_a_state_dict_from_torch_save_opens_whole():
    """Trainers write these. They name one function of ours, which must stay where it is."""
    path = FROZEN / "v1" / "packed.pt"
    assert qk.QuantizedTensor
    loaded = torch.load(path, weights_only=True)
    expected = json.loads(path.with_suffix(".json").read_text())
    assert {key: digest(value.dequantize()) for key, value in loaded.items()} == expected
    qk.convert(path, "floats", to="float")
    assert {key: digest(value) for key, value in qk.load_state_dict("floats").items()} == expected


if __name__ == "__main__":
    cases = all_cases()
    os.chdir(tempfile.mkdtemp())
    for name, architecture in STATES.items():
        path = FROZEN / f"v{FORMAT_VERSION}" / f"{name}.safetensors"
        if not path.exists():
            model = replace(cases[name], architecture=architecture).build()
            qk.save(model, path, extra={"step": 7, "shape": (1, 2.5, None)})
            path.with_suffix(".json").write_text(json.dumps(contents(path), indent=1) + "\n")
    (FROZEN / "surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
