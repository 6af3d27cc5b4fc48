"""Our exports, and our rules, before vLLM's own loader. `make test-vllm` runs this."""

import copy
import json
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
import transformers

import quantkeep as qk
from quantkeep.api.converting import quantize_checkpoint
from tests.runtimes.cases import EVERY, predicted
from tests.runtimes.fixtures.make import TEXT, build
from tests.runtimes.outlines import STANDARD, write
from tests.support import ROOT

SCHEMES = [(scheme, None) for scheme in ("int8", "fp8", "int4", "nvfp4", "mxfp4")]
SCHEMES += [("int8", "dynamic"), ("fp8", "dynamic")]
EXPORTS = {
    f"our {model} {scheme}{' dynamic' * bool(inputs)}": (model, scheme, inputs)
    for model in ("llama", "mixtral", "qwen3_moe")
    for scheme, inputs in SCHEMES
    if model == "llama" or (scheme, inputs) != ("fp8", None)  # No kernel takes such experts.
}
EXPORTS |= {f"our qwen2_vl {scheme}": ("qwen2_vl", scheme, None) for scheme in ("int4", "nvfp4")}
EXPORTS |= {"our llama4 fp8 dynamic": ("llama4", "fp8", "dynamic")}
NAMINGS = {
    "file names": lambda names: [name for name in names if name.startswith("model.layers.")],
    "module names": lambda names: [n for n in names if n.startswith("model.language_model.")],
    "a pattern of module names": lambda names: [r"re:model\.language_model\.layers\..*_proj$"],
    "the endings of names": lambda names: [name.rpartition("layers.0.")[2] for name in names],
    "Linear": lambda names: ["Linear"],
}
IGNORED = {
    "file names": lambda names: [name for name in names if not name.startswith("model.")],
    "module names": lambda names: [name for name in names if name.startswith("model.")],
    "nothing": lambda names: [],
}
OTHER_METHODS = ("gptq/llama", "gptq/mixed", "gptq/ordered_v1", "awq/llama")
# vLLM loads these without an error. What is wrong is how it then scales activations.
BEYOND_WEIGHTS = {
    "llama int8 with static fp8 inputs",
    "two input scales in NVFP4",
    "no input scales",
    "a cache without scales",
}
TEXT_MODELS = ("llama", "mixtral", "qwen3_moe", "llama4_text", "llava", "paligemma")
CASES = [name for name, x in EVERY.items() if x["config"]["model_type"] in TEXT_MODELS]


def qwen2_vl():
    rope = {"rope_type": "default", "mrope_section": [8, 12, 12], "rope_theta": 1e4}
    vision = {"depth": 1, "embed_dim": 128, "hidden_size": 128, "num_heads": 2, "mlp_ratio": 1}
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": rope}, vision_config=vision
    )
    return transformers.Qwen2VLForConditionalGeneration._from_config(config, dtype=torch.bfloat16)


def floats_of(folder, like=None):
    """Where a config contradicts the tensors, nothing says what the weights are."""
    try:
        qk.convert(like or folder, f"{folder} floats", to="float", allow_lossy=True)
    except qk.CorruptCheckpointError:
        return None
    return f"{folder} floats"


def renamed(source, folder, targets, ignore):
    config = json.loads((shutil.copytree(source, folder) / "config.json").read_text())
    settings = copy.deepcopy(config["quantization_config"])
    (group,) = settings["config_groups"].values()
    group["targets"], settings["ignore"] = targets(group["targets"]), ignore(settings["ignore"])
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """Importing vLLM is slow, so one process takes all the checkpoints."""
    root, cases = tmp_path_factory.mktemp("vllm"), {}
    with warnings.catch_warnings(action="ignore"):
        for name, (model, scheme, inputs) in EXPORTS.items():
            if not (root / model).exists():
                (qwen2_vl() if model == "qwen2_vl" else build(model)).save_pretrained(root / model)
            packed = root / f"{name} packed"
            quantize_checkpoint(root / model, packed, scheme, activations=inputs)
            qk.convert(packed, root / name, to="compressed-tensors", runtime="vllm")
            cases[name] = root / name, floats_of(root / name, packed)
        source, floats = cases["our qwen2_vl int4"]
        for name, targets in NAMINGS.items():
            cases[name] = renamed(source, root / name, targets, list), floats
        for name, ignore in IGNORED.items():
            folder = renamed(source, root / f"ignoring {name}", NAMINGS["Linear"], ignore)
            cases[folder.name] = folder, floats
        for name in CASES:
            cases[name] = (folder := write(EVERY[name], root / name)), floats_of(folder)
    cases |= {name: (ROOT / "tests/formats/fixtures" / name, None) for name in OTHER_METHODS}
    (root / "cases.json").write_text(json.dumps(cases, default=str))
    judge = [os.environ["VLLM_PYTHON"], Path(__file__).with_name("judge.py"), root / "cases.json"]
    result = subprocess.run(judge, capture_output=True, text=True, timeout=1500)
    assert result.returncode == 0, result.stderr[-6000:]
    outcomes = json.loads((root / "outcomes.json").read_text())
    return {name: outcomes[name] | {"folder": cases[name][0]} for name in cases}


@pytest.mark.parametrize("name", EXPORTS)
def test_our_exports_give_vllm_the_right_weights(judged, name):
    assert judged[name]["outcome"] == "right", judged[name]["detail"]
    schemes = judged[name]["schemes"]
    assert any("MoE" not in scheme for scheme in schemes)
    assert any("MoE" in scheme for scheme in schemes) == (
        EXPORTS[name][0] not in ("llama", "qwen2_vl")
    )


@pytest.mark.parametrize("name", STANDARD)
def test_the_judge_passes_llm_compressor_s_recipes(judged, name):
    assert judged[name]["outcome"] == "right", judged[name]["detail"]


@pytest.mark.parametrize(
    "name", [*CASES, *NAMINGS, *(f"ignoring {name}" for name in IGNORED), *OTHER_METHODS]
)
def test_the_rules_predict_what_vllm_does(judged, name):
    found = judged[name]
    expected = predicted(qk.check(found["folder"], runtime="vllm"))
    if name in BEYOND_WEIGHTS:
        assert expected == "wrong"
        assert found["outcome"] in ("right", "loads")
    else:
        assert found["outcome"].replace("loads", "right") == expected, found["detail"]


def test_int8_weights_take_the_int8_kernel_whatever_their_inputs_are(judged):
    assert judged["llama int8 with static fp8 inputs"]["schemes"] == ["CompressedTensorsW8A8Int8"]
