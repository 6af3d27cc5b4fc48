"""What llm-compressor and auto-round do beyond the routes that every model state takes."""

import contextlib
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import quantkeep as qk
from tests.adapters.names import rows_of
from tests.cases import auto_round, llmcompressor
from tests.support import digest, files_of, fingerprint, run_python
from tests.support.architectures import LLAMA, LLAMA_BF16, MIXTRAL, QWEN3_MOE

CASES = {
    f"{module.__name__.rpartition('.')[2]}-{case.name}": case
    for module in (auto_round, llmcompressor)
    for case in module.CASES
}


@contextlib.contextmanager
def switched(on):
    if on:
        qk.enable_huggingface_checkpointing()
    try:
        yield
    finally:
        qk.disable_huggingface_checkpointing()


def digests(state):
    return {key: digest(value.contiguous()) for key, value in state.items()}


@torch.no_grad()
def logits(model):
    return LLAMA.run(model)


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("name", ["gptq", "fp8_kv_cache", "rotations_online", "experts"])
def test_llmcompressors_save_is_the_same_with_the_switch_on(name, compressed):
    for on in (False, True):
        with switched(on):
            model = CASES[f"llmcompressor-{name}"].build()
            model.save_pretrained(str(on), save_compressed=compressed)
    assert files_of("True") == files_of("False")


def test_llmcompressors_folder_loads_alike_with_the_switch_on():
    (model := CASES["llmcompressor-gptq"].build()).save_pretrained("saved")
    with switched(True):
        found = logits(plain("saved"))
    assert torch.equal(found, logits(plain("saved")))
    assert torch.equal(found, logits(model))


@pytest.mark.parametrize("name", ["gptq", "rotations_online", "experts"])
def test_a_restored_model_has_llmcompressors_save(name):
    model = (case := CASES[f"llmcompressor-{name}"]).build()
    qk.save(model, "exact")
    model.save_pretrained("first", save_compressed=True)
    qk.load("exact", case.architecture.build(seed=1)).save_pretrained(
        "second", save_compressed=True
    )
    first, second = (load_file(f"{folder}/model.safetensors") for folder in ("first", "second"))
    assert digests(first) == digests(second)
    assert json.loads(files_of("first")["config.json"]) == json.loads(
        files_of("second")["config.json"]
    )


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize(
    ("scheme", "form", "architecture"),
    [
        ("W4A16", "auto_round", LLAMA_BF16),
        ("W4A16", "auto_round", MIXTRAL),
        ("W4A16", "auto_gptq", LLAMA_BF16),
        ("W4A16", "auto_awq", LLAMA_BF16),
        ("W4A16", "llm_compressor", LLAMA_BF16),
        ("W4A16", "fake", LLAMA_BF16),
        ("MXFP4", "fake", LLAMA_BF16),
        ("MXFP4", "auto_round", LLAMA_BF16),
        ("FP8_STATIC", "llm_compressor", LLAMA_BF16),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_auto_rounds_save_is_the_same_with_the_switch_on(scheme, form, architecture, at_once):
    for on in (False, True):
        with switched(on):
            job = auto_round.tuner(architecture.build(), scheme)
            if at_once:
                job.quantize_and_save(str(on), format=form)
            else:
                job.quantize()
                job.save_quantized(str(on), format=form)
    assert files_of("True") == files_of("False") != {}


@pytest.mark.parametrize("name", ["auto_round-tuned", "auto_round-packed"])
def test_a_plain_save_of_auto_rounds_model_is_the_same_with_the_switch_on(name):
    model = CASES[name].build()
    for on in (False, True):
        with switched(on):
            model.save_pretrained(str(on))
    assert files_of("True") == files_of("False") != {}


def test_a_restored_export_of_auto_round_saves_as_the_first_did():
    qk.save(model := CASES["auto_round-packed"].build(), "exact")
    qk.load("exact").save_pretrained("second")
    model.save_pretrained("first")
    assert torch.equal(logits(plain("second")), logits(plain("first")))


@pytest.mark.parametrize(
    "name",
    [
        *("llmcompressor-gptq", "llmcompressor-gptq_saved", "llmcompressor-smoothquant"),
        *("llmcompressor-nvfp4", "llmcompressor-fp8_block", "llmcompressor-fp8_kv_cache"),
        *("llmcompressor-experts", "llmcompressor-experts_llama4", "llmcompressor-vision_language"),
        *("auto_round-tuned", "auto_round-tuned_asymmetric", "auto_round-tuned_experts"),
        *("auto_round-packed", "auto_round-packed_awq", "auto_round-loaded"),
        *("auto_round-loaded_fp8", "auto_round-loaded_mxfp4"),
    ],
)
@pytest.mark.filterwarnings("ignore::quantkeep.QuantkeepWarning")
def test_converting_keeps_every_weight(name):
    qk.save(model := CASES[name].build(), "exact")
    qk.convert("exact", "served", to="compressed-tensors")
    assert qk.diff("exact", "served").equal
    served = type(model).from_pretrained("served", device_map="cpu")
    for path, buffer in model.named_buffers():
        if "inv_freq" in path:  # from_pretrained computes these anew, in float32.
            served.get_buffer(path).data = buffer
    found, expected = logits(served).float(), logits(model).float()
    # Otherwise the two round in other steps: inputs, stacks of experts, and AWQ in float16.
    if (name.startswith("llmcompressor") and "experts" not in name) or name.endswith("tuned"):
        assert torch.equal(found, expected)
    elif CASES[name].weight_only or "experts" in name:
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("to", ["compressed-tensors", "float"])
@pytest.mark.parametrize("architecture", [MIXTRAL, QWEN3_MOE], ids=["mixtral", "qwen3"])
@pytest.mark.filterwarnings("ignore::quantkeep.QuantkeepWarning")
def test_an_export_is_the_same_after_auto_round_has_patched_transformers(architecture, to):
    with auto_round.patches_undone():
        model = architecture.to(torch.bfloat16).build()
        qk.save(auto_round.exported("W4A16", load=True)(model, None), "exact")
        qk.convert("exact", "patched", to=to)
    qk.convert("exact", "clean", to=to)
    first, second = (load_file(f"{folder}/model.safetensors") for folder in ("patched", "clean"))
    assert digests(first) == digests(second)
    assert files_of("patched")["config.json"] == files_of("clean")["config.json"]


def test_converting_refuses_to_drop_the_scales_of_queries():
    qk.save(CASES["llmcompressor-attention"].build(), "exact")
    with pytest.raises(qk.UnsupportedError, match="cannot be carried over"):
        qk.convert("exact", "served", to="compressed-tensors")


def schemes_in(folder):
    config = json.loads(files_of(folder)["config.json"])["quantization_config"]
    keys = ("type", "num_bits", "strategy", "group_size", "dynamic", "symmetric")
    return {
        tuple(group[side].get(key) for side in ("weights", "input_activations") for key in keys)
        for group in config["config_groups"].values()
    }


def values(key, tensor):
    """The two differ in the sign that they give a zero."""
    if key.endswith("weight_packed"):
        tensor = torch.stack([tensor & 15, tensor >> 4])
        tensor = torch.where(tensor == 8, 0, tensor)
    return tensor.double().flatten()


@pytest.mark.parametrize("scheme", ["INT8", "FP8_STATIC", "FP8_BLOCK", "MXFP4", "MXFP8", "NVFP4"])
@pytest.mark.filterwarnings("ignore::quantkeep.QuantkeepWarning")
def test_a_tuned_model_converts_to_the_codes_of_auto_rounds_own_export(scheme):
    (job := auto_round.tuner(LLAMA_BF16.build(), scheme)).quantize()
    qk.save(job.model, "exact")
    qk.convert("exact", "ours", to="compressed-tensors")
    _, theirs = job.save_quantized("theirs", format="llm_compressor", return_folders=True)
    # A layer of one block has one scale, and is written so.
    assert schemes_in("ours") >= schemes_in(theirs)
    found, expected = (load_file(f"{folder}/model.safetensors") for folder in ("ours", theirs))
    for key, tensor in found.items():
        # It rounds some scales to bfloat16, where ours stay as they were tuned.
        error = 2**-8 if key.endswith("_scale") and tensor.itemsize > 1 else 0
        assert torch.allclose(values(key, tensor), values(key, expected[key]), error, 0), key


@pytest.mark.parametrize("scheme", ["FP8_STATIC", "FP8_BLOCK", "MXFP4", "MXFP8", "NVFP4"])
@pytest.mark.filterwarnings("ignore::quantkeep.QuantkeepWarning")
def test_what_an_export_packed_restores_although_it_cannot_run(scheme):
    (job := auto_round.tuner(LLAMA_BF16.build(), scheme)).quantize()
    tuned = job.model.model.layers[0].mlp.up_proj.weight.clone()
    model = job.save_quantized("theirs", format="auto_round")
    qk.save(model, "exact")
    assert fingerprint(qk.load("exact")) == fingerprint(model)
    weight = qk.dequantized_state_dict(model)["model.layers.0.mlp.up_proj.weight"]
    assert torch.allclose(weight, tuned, rtol=2**-6, atol=0)  # It rounds scales to bfloat16.


@pytest.mark.parametrize("name", ["llmcompressor-experts", "auto_round-tuned_experts"])
@pytest.mark.filterwarnings("ignore::quantkeep.QuantkeepWarning")
def test_a_float_export_stacks_the_experts_again(name):
    state = qk.dequantized_state_dict(model := CASES[name].build())
    qk.save(model, "floats", dequantize=True)
    stack = plain("floats").model.layers[0].mlp.experts.gate_up_proj
    halves = [state[f"model.layers.0.mlp.experts.2.{half}_proj.weight"] for half in ("gate", "up")]
    assert torch.equal(stack[2], torch.cat(halves))


def test_a_tuned_weight_that_has_left_its_grid_exports_as_it_is():
    model = CASES["auto_round-tuned"].build()
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data[-1, -1] += 1e-3
    assert torch.equal(
        qk.dequantized_state_dict(model)["model.layers.0.mlp.up_proj.weight"], weight
    )


def test_dense_models_restore_without_the_tool():
    names = ["llmcompressor-gptq", "auto_round-tuned"]
    for name in names:
        qk.save(model := CASES[name].build(), name)
        torch.save(logits(model), f"{name}.pt")
    code = f"""
import sys
sys.modules.update(llmcompressor=None, auto_round=None)
import torch, quantkeep as qk
from tests.support.architectures import LLAMA
for name in {names}:
    assert torch.equal(LLAMA.run(qk.load(name)), torch.load(name + ".pt"))
"""
    run_python("-c", code)


def test_every_name_is_in_the_tested_versions():
    rows = rows_of(tools=True)
    assert len(rows) > 20
    for row in rows:
        row.resolve()
