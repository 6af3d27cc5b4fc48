"""A folder that the library could write itself stays one that the library opens."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from bitsandbytes.nn import Linear4bit
from compressed_tensors.compressors import ModelCompressor
from optimum import quanto
from safetensors import safe_open
from safetensors.torch import load_file
from torchao.quantization import Int8WeightOnlyConfig

import quantkeep as qk
from quantkeep.container.reader import open_checkpoint
from tests.cases import compressed_tensors, pretrained
from tests.integrations.flows import (
    assert_alike,
    base,
    by_torchao,
    load,
    logits,
    nf4,
    off_and_on,
    quantized,
    save_off_and_on,
    switched,
)
from tests.support import digest, files_of, fingerprint, hub, run_python
from tests.support.architectures import LLAMA, llama

pytestmark = pytest.mark.usefixtures("without_repacking")

CONFIGS = {
    "nf4": nf4,
    "nf4_nested": lambda: nf4(bnb_4bit_use_double_quant=True),
    "int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig()),
}


def tensors(folder):
    files = Path(folder).glob("*.safetensors")
    return {key: digest(tensor) for file in files for key, tensor in load_file(file).items()}


def assert_same_files():
    assert tensors("on") == tensors("off")
    assert Path("on/config.json").read_text() == Path("off/config.json").read_text()
    assert qk.verify("on").checksummed
    assert not [name for name in os.listdir("on") if name.startswith(".")]


@pytest.mark.parametrize("size", ["50GB", "200KB"])
@pytest.mark.parametrize("name", CONFIGS)
def test_plain_transformers_opens_it(name, size):
    model = quantized(CONFIGS[name]())
    save_off_and_on(model, max_shard_size=size)
    assert_same_files()
    assert fingerprint(qk.load("on")) == fingerprint(model)
    off, on = off_and_on(load)
    assert fingerprint(on) == fingerprint(off)
    assert_alike(model, load("on"), on, qk.load("on"))
    assert qk.diff("off", "on").equal


def test_a_model_that_the_library_loaded_saves_again():
    quantized(CONFIGS["torchao"]()).save_pretrained("first")
    model = load("first")
    with switched(True):
        model.save_pretrained("on")
    assert_alike(model, qk.load("on"))
    with suppress(NotImplementedError):  # Some releases cannot undo their own loading steps.
        model.save_pretrained("off")
    assert open_checkpoint("on").manifest.by_library == os.path.exists("off/model.safetensors")


def test_each_shard_has_the_librarys_metadata():
    model = quantized(CONFIGS["torchao"]())
    save_off_and_on(model, max_shard_size="200KB")
    expected = safe_open(next(Path("off").glob("*.safetensors")), "pt").metadata().items()
    assert all(expected <= safe_open(f, "pt").metadata().items() for f in Path("on").glob("*ors"))


def mixtral():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "num_hidden_layers": 1, "num_local_experts": 4}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=128, **sizes))


def llava():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    text = transformers.LlamaConfig(vocab_size=128, **sizes)
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text)
    return transformers.LlavaForConditionalGeneration(config)


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("make", [mixtral, llava])
def test_renamed_and_unstacked_weights_restore_exactly(make, original, monkeypatch):
    monkeypatch.setattr("quantkeep.writers.sealed._INLINE_BYTES", 16_000)  # As in a large model.
    (floats := make()).save_pretrained("base")
    model = load("base", type(floats), quantization_config=nf4())
    save_off_and_on(model, save_original_format=original)
    assert_same_files()
    assert fingerprint(qk.load("on")) == fingerprint(model)
    qk.convert("on", "copy", to="quantkeep")
    assert tensors("copy") == tensors("off")
    qk.convert("on", "floats", to="float")
    qk.save(model, "expected", dequantize=True)
    assert tensors("floats") == tensors("expected")
    assert_alike(model, load("on", type(floats)), qk.load("copy"))


@pytest.mark.parametrize(
    "config",
    [
        lambda: diffusers.BitsAndBytesConfig(load_in_4bit=True),
        lambda: diffusers.TorchAoConfig(Int8WeightOnlyConfig()),
    ],
)
def test_plain_diffusers_opens_it(config, monkeypatch):
    # Its check asks for a GPU, which bitsandbytes does not need.
    quantizer = diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *arguments, **options: None)
    monkeypatch.setattr(quantizer, "update_device_map", lambda self, given: {"": "cpu"})
    (floats := pretrained.DIT.build()).save_pretrained("base")
    model = type(floats).from_pretrained("base", quantization_config=config(), dtype=torch.float32)
    save_off_and_on(model, max_shard_size="200KB")
    assert_same_files()
    for again in (type(floats).from_pretrained("on", dtype=torch.float32), qk.load("on")):
        assert torch.equal(pretrained.denoise(again), pretrained.denoise(model))


def test_a_quantizer_without_an_adapter_gets_checksums(monkeypatch):
    model = quantized()
    monkeypatch.setattr(
        model.hf_quantizer, "__class__", type("New", (type(model.hf_quantizer),), {})
    )
    save_off_and_on(model)
    assert_same_files()
    assert_alike(model, *off_and_on(load))
    assert qk.diff("off", "on").equal


def test_compressed_tensors_own_steps():
    model = compressed_tensors.compressed("W4A16")(LLAMA.build(), LLAMA.run)

    def flow(folder):
        model.save_pretrained(folder)
        ModelCompressor.from_pretrained_model(model).update_config(folder)

    off_and_on(flow)
    assert_same_files()
    assert_alike(load("off"), load("on"), qk.load("on"))


def test_compressed_tensors_that_a_forward_has_unpacked():
    logits(model := pretrained.compressed_tensors(LLAMA.build(), None))
    save_off_and_on(model)
    assert_same_files()
    assert_alike(model, load("on"), qk.load("on"))


def test_a_tools_own_save_is_left_alone():
    model = quanto.QuantizedModelForCausalLM.quantize(load(base()), weights="qint8")
    save_off_and_on(model)
    assert files_of("on") == files_of("off")


MODELOPT = """
import modelopt.torch.opt as mto
from tests.cases import modelopt
from tests.integrations.flows import *

mto.enable_huggingface_checkpointing()
save_off_and_on(model := next(case for case in modelopt.CASES if case.name == "int8").build())
assert_alike(model, load("on"), load("off"))
with switched(True):
    (model := by_quanto(load(base()))).save_pretrained("other")
    assert_alike(model, load("other"))
"""


def test_modelopts_own_switch_keeps_its_own_models():
    run_python("-c", MODELOPT)


def test_an_exporters_state_dict_is_written_as_it_is():
    model, state = by_torchao(load(base())), {"lm_head.weight": torch.ones(2)}
    off_and_on(lambda folder: model.save_pretrained(folder, state_dict=dict(state)))
    assert files_of("on") == files_of("off")


def with_a_packed_head():
    model = quantized()
    head = Linear4bit(128, 128, bias=False)
    head.load_state_dict(model.lm_head.state_dict())
    model.lm_head = head.to("cpu").eval()
    return model


@pytest.mark.parametrize(
    "make", [with_a_packed_head, lambda: quantized(transformers.QuantoConfig())]
)
def test_what_the_library_would_lose_gets_our_layout(make):
    model = make()
    with switched(True):
        model.save_pretrained("on")
        assert_alike(load("on"), model)
    with pytest.raises(RuntimeError, match="mismatch"):
        load("on")


def test_a_changed_attribute_comes_back_in_the_librarys_layout():
    model = quantized()
    model.model.layers[0].self_attn.scaling = 1.0
    with switched(True):
        model.save_pretrained("on")
        assert_alike(model, load("on"), qk.load("on"))
    assert_alike(load("on"), quantized())


@pytest.mark.usefixtures("integration")
def test_damage_is_found_before_the_library_loads():
    quantized().save_pretrained("on")
    with open("on/model.safetensors", "r+b") as file:
        file.seek(-20_000, os.SEEK_END)
        file.write(b"damage")
    with pytest.raises(qk.CorruptCheckpointError):
        load("on")


@pytest.mark.usefixtures("integration")
def test_a_failure_in_the_librarys_save_leaves_the_old_checkpoint(monkeypatch):
    def fail(*arguments, **options):
        raise OSError(28, "No space left on device")

    (model := quantized()).save_pretrained("on")
    before = files_of("on")
    os.mkdir("on/.quantkeep-stage")
    Path("on/.quantkeep-stage/model.safetensors").write_text("from a save that was killed")
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", fail)
    model.config.use_cache = False
    for folder in ("on", "new/folder"):
        with pytest.raises(qk.StorageError, match="No space"):
            model.save_pretrained(folder)
    assert files_of("on") == before
    assert not os.path.exists("new")


@pytest.mark.usefixtures("integration")
def test_shards_replace_a_single_file_and_a_variant_spares_the_floats():
    quantized(CONFIGS["int8"]()).save_pretrained("on")
    (model := quantized()).save_pretrained("on", max_shard_size="200KB")
    shutil.copytree("base", "both")
    model.save_pretrained("both", variant="nf4")
    assert_alike(model, load("both", variant="nf4"), load("on", device_map={"": "disk"}))
    qk.disable_huggingface_checkpointing()
    assert_alike(model, load("on"))
    assert_alike(load("both"), load("base"))


PUSH = """
import os, shutil, peft, quantkeep as qk
from pathlib import Path
from tests.integrations.flows import *

def flow(folder):
    os.mkdir(folder)
    Path(folder, "private.txt").write_text("This is not the model's.")
    options = {"token": "hf_other", "private": True, "commit_message": "Mine", "create_pr": True}
    model.save_pretrained(folder)
    model.save_pretrained(folder, push_to_hub=True, repo_id=f"me/{folder}", **options)
    adapted.push_to_hub(f"me/{folder}-adapter")

model, adapted = quantized(), peft.get_peft_model(quantized(), lora())
off_and_on(flow)
with switched(True):
    (own := by_torchao(load("base"))).save_pretrained("own", push_to_hub=True, repo_id="me/own")
    assert_alike(load("uploads/own"), own)
    (own := trained(peft.get_peft_model(own, lora()))).push_to_hub("me/own-adapter")
    shutil.copytree("uploads/own-adapter", "hub/" + "a" * 40)
    assert_alike(load("owner/model"), qk.load("owner/model"), own)
    shutil.copytree("uploads/on", "hub/" + "b" * 40)
    assert_alike(load("owner/model", revision="v1"), model)
    with open(next(Path("cache").rglob("b" * 40 + "/model.safetensors")), "r+b") as file:
        file.seek(-20_000, os.SEEK_END)
        file.write(b"damage")
    try:
        load("owner/model", revision="v1")
    except qk.CorruptCheckpointError:
        print("found")
"""


def test_pushing(tmp_path):
    llama(hidden_size=64, intermediate_size=64).save_pretrained("base")
    with hub.serving(tmp_path) as server:
        assert server.run(PUSH).endswith("found\n")
    off, on = ([post | {"name": ""} for post in server.posts[at : at + 4]] for at in (0, 4))
    assert on == off
    assert (on[0]["token"], on[1]["summary"]) == ("Bearer hf_other", "Mine")
    assert files_of("uploads/on").keys() == files_of("uploads/off").keys()
    assert files_of("uploads/on-adapter") == files_of("uploads/off-adapter")
    assert_alike(load("uploads/on"), load("uploads/off"))
