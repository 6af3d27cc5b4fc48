"""Fixtures from tools that are too heavy to install, with digests of the tools' weights."""

import json
import shutil
from pathlib import Path

import torch
import transformers

import quantkeep as qk
from tests.formats.folders import digests

FIXTURES = Path(__file__).parent / "fixtures"


def tiny_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 1, "vocab_size": 16}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    model.config.architectures, model.config.dtype = ["LlamaForCausalLM"], torch.bfloat16
    return model.bfloat16().eval()


def keep(export, folder, weights):
    folder.mkdir(exist_ok=True)
    shutil.copyfile(Path(export, "model.safetensors"), folder / "model.safetensors")
    config = json.loads(Path(export, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    index = folder.with_name("expected.json")
    known = json.loads(index.read_text()) if index.exists() else {}
    index.write_text(json.dumps(known | {folder.name: digests(weights)}, indent=1) + "\n")


def names_in(tool):
    return list(json.loads((FIXTURES / tool / "expected.json").read_text()))


def the_tool_s_weights(tool, name):
    """Return the float model's state, once its layers are seen to be those that the tool gave."""
    folder = FIXTURES / tool / name
    expected = json.loads(folder.with_name("expected.json").read_text())[name]
    qk.convert(folder, "checked", to="float", allow_lossy=True)
    state = qk.load_state_dict("checked")
    assert digests({key: state[key] for key in expected}) == expected != {}
    loaded, report = transformers.LlamaForCausalLM.from_pretrained(
        "checked", output_loading_info=True
    )
    assert not any(report.values())
    assert not hasattr(loaded.config, "quantization_config")
    return state
