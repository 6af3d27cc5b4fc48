"""Configs: comparing a skeleton's, building from a stranger's, and keeping paths out of them."""

import copy
import json
import shutil
from pathlib import Path

import diffusers
import modelopt.torch.quantization as mtq
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import quantkeep as qk
from quantkeep.container.manifest import encode_manifest
from quantkeep.container.reader import open_checkpoint
from tests.support import edit_manifest, files_of, fingerprint, run_python
from tests.support.architectures import LLAMA, llama
from tests.support.hub import COMMITS, serving

SMALL = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def neox(**changes):
    config = transformers.GPTNeoXConfig(**SMALL | {"intermediate_size": 32} | changes)
    return transformers.GPTNeoXForCausalLM(config)


def bart(**changes):
    sizes = {"vocab_size": 128, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes | changes))


def llava(vision=(), **changes):
    config = transformers.LlavaConfig(
        text_config=SMALL | {"model_type": "llama", "intermediate_size": 32},
        vision_config=SMALL | {"intermediate_size": 32, "image_size": 32} | dict(vision),
        **changes,
    )
    return transformers.LlavaForConditionalGeneration(config)


def mixtral(**changes):
    sizes = {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 4}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL | sizes | changes))


def mamba2(**changes):
    sizes = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 1, "num_heads": 8}
    sizes |= {"head_dim": 8, "n_groups": 1}
    return transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**sizes | changes))


def unet(**changes):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return diffusers.UNet2DModel(block_out_channels=(32,), **blocks | changes)


@pytest.mark.parametrize(
    ("make", "change", "key"),
    [
        (neox, {"use_parallel_residual": False}, "use_parallel_residual"),
        (bart, {"scale_embedding": True}, "scale_embedding"),
        (llava, {"vision_feature_layer": -1}, "vision_feature_layer"),
        (llava, {"image_token_index": 7}, "image_token_index"),
        (llava, {"vision": {"hidden_act": "relu"}}, r"vision_config\.hidden_act"),
        (llama, {"is_causal": False}, "is_causal"),
        (mamba2, {"time_step_limit": (0.0, 1.0)}, "time_step_limit"),
        (unet, {"center_input_sample": True}, "center_input_sample"),
    ],
)
def test_a_skeleton_of_another_config_is_refused(make, change, key):
    for saved, skeleton in ((make(**change), make()), (make(), make(**change))):
        qk.save(saved, "saved", durable=False)
        with pytest.raises(qk.ModelMismatchError, match=key):
            qk.load("saved", skeleton)


def test_a_key_that_an_older_save_lacks_has_its_default():
    qk.save(neox(), "saved")
    edit_manifest(
        "saved/model.safetensors", lambda m: m["blueprint"]["config"].pop("use_parallel_residual")
    )
    qk.load("saved", neox())
    with pytest.raises(qk.ModelMismatchError, match="use_parallel_residual"):
        qk.load("saved", neox(use_parallel_residual=False))


@pytest.mark.parametrize("make", [neox, bart, llava, mixtral, mamba2, unet])
def test_a_skeleton_of_the_same_config_or_of_the_saved_file_loads(make):
    model = make()
    if make is not unet:
        model.resize_token_embeddings(136, mean_resizing=False)
    qk.save(qk.quantize(model, "int8"), "saved")
    if make is unet:
        skeletons = [unet(), type(model).from_config(type(model).load_config("saved"))]
    else:
        skeletons = [make(), type(model)(transformers.AutoConfig.from_pretrained("saved"))]
        skeletons[0].resize_token_embeddings(136, mean_resizing=False)
    for skeleton in skeletons:
        assert fingerprint(qk.load("saved", skeleton)) == fingerprint(model)


def test_keys_that_change_no_output_may_differ():
    qk.save(mixtral(a_note_of_the_author=1), "saved")
    changes = {"use_cache": False, "attention_dropout": 0.5, "eos_token_id": 9, "bos_token_id": 8}
    changes |= {"router_aux_loss_coef": 1.0, "initializer_range": 1.0, "output_router_logits": True}
    qk.load("saved", mixtral(**changes, max_position_embeddings=64))


@pytest.mark.usefixtures("integration")
@pytest.mark.parametrize(
    "cls", [transformers.AutoModelForCausalLM, transformers.GPTNeoXForCausalLM]
)
def test_from_pretrained_honours_an_override(cls):
    model = qk.quantize(neox(), "int8").eval()
    model.save_pretrained("saved")
    again = cls.from_pretrained("saved", use_parallel_residual=False)
    assert again.config.use_parallel_residual is False


# A stranger's config.


def stranger(folder, config):
    Path(folder).mkdir()
    safetensors.torch.save_file({"weight": torch.ones(1)}, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text(json.dumps(config))


NO_HOST = """
import threading, huggingface_hub, transformers, quantkeep as qk
from quantkeep.models import config

def refusal(load, folder):
    try:
        load(folder)
    except qk.UnsupportedError as error:
        return "someone/net" in str(error) or "127.0.0.1" in str(error)

print(refusal(qk.load, "Detr"))
huggingface_hub.repo_exists("owner/model")  # This leaves a connection open.
print(refusal(qk.load, "DPT"), refusal(qk.load, "Mask2Former"))
qk.enable_huggingface_checkpointing()
for cls in (transformers.DPTModel, transformers.AutoModel):
    print(refusal(cls.from_pretrained, "ours"))
print(transformers.AutoModelForCausalLM.from_pretrained("kernel").config._attn_implementation)

def build(*arguments):
    other = threading.Thread(target=lambda: print(huggingface_hub.repo_exists("owner/model")))
    other.start(), other.join()
    return usual(*arguments)

usual, config._transformers = config._transformers, build
qk.load("kernel")
"""


def test_no_config_makes_a_request(tmp_path):
    backbone = {"backbone": "someone/net", "use_timm_backbone": False}
    for name in ("Detr", "DPT", "Mask2Former"):
        stranger(name, {"model_type": name.lower(), "architectures": [f"{name}Model"]} | backbone)
    qk.save(qk.quantize(llama(), "int8"), "kernel")
    shutil.copytree("kernel", "ours")
    config = json.loads(Path("kernel/config.json").read_text())
    Path("kernel/config.json").write_text(json.dumps(config | {"attn_implementation": "some/one"}))
    config = json.loads(Path("DPT/config.json").read_text())
    marker = {"quantization_config": {"quant_method": "quantkeep"}}
    Path("ours/config.json").write_text(json.dumps(config | marker))
    edit_manifest(
        "ours/model.safetensors",
        lambda m: m["blueprint"].update(config=config, class_name="DPTModel"),
    )
    Path("hub", COMMITS["main"]).mkdir(parents=True)
    with serving(tmp_path) as hub:
        assert hub.run(NO_HOST).split() == [*["True"] * 5, "sdpa", "True"]
    assert hub.requests == ["/api/models/owner/model"] * 2


COSTLY = {
    "Qwen2VLModel": {"model_type": "qwen2_vl", "vision_config": {"depth": 10**8}},
    "SwitchTransformersModel": {"model_type": "switch_transformers", "num_experts": 10**6},
    "NllbMoeModel": {"model_type": "nllb-moe", "num_experts": 5000, "encoder_layers": 5000},
    "Qwen3Model": {"model_type": "qwen3", "num_hidden_layers": 10**9},
    "SwinModel": {"model_type": "swin", "depths": [9000] * 9000},
    "GPTNeoModel": {"model_type": "gpt_neo", "attention_types": [[["local"] * 9000, 9000]]},
    "EncodecModel": {"model_type": "encodec", "target_bandwidths": [1e9]},
    "MimiModel": {"model_type": "mimi", "num_quantizers": 10**9},
    "GPTJModel": {"model_type": "gptj", "n_positions": 10**9, "n_embd": 64, "n_layer": 1},
    "ImageGPTModel": {"model_type": "imagegpt", "n_positions": 10**5},
}
CAPPED = """
import resource, sys, psutil, transformers, quantkeep as qk
qk.load("small")
if sys.platform == "linux":
    cap = psutil.Process().memory_info().vms + (500 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for folder in sys.argv[1:]:
    try:
        qk.load(folder)
    except qk.QuantkeepError as error:
        print(str(error).replace("\\n", " "))
"""


def test_a_config_cannot_cost_more_than_its_weights_could_fill():
    qk.save(llama(), "small")
    for name, config in COSTLY.items():
        stranger(name, config | {"architectures": [name]})
    lines = run_python("-c", CAPPED, *COSTLY).splitlines()
    for name, line in zip(COSTLY, lines, strict=True):
        assert name in line
        assert "past the limit" in line


def test_the_allowance_grows_with_the_weights():
    config = transformers.SwitchTransformersConfig(
        vocab_size=8, d_model=2, d_ff=2, d_kv=2, num_heads=1, num_experts=900, num_layers=1
    )
    config.num_sparse_encoder_layers = config.encoder_sparse_step = 1
    model = transformers.SwitchTransformersEncoderModel(config)
    assert len(list(model.modules())) > 4500
    qk.save(model, "saved", durable=False)
    assert len(qk.load("saved").state_dict()) == len(model.state_dict())


def test_a_huge_number_that_counts_nothing_is_built():
    rope = {"rope_type": "default", "rope_theta": 10**9}
    model = llama(max_position_embeddings=10**8, rope_parameters=rope, tokens_seen=10**13).eval()
    qk.save(model, "saved")
    assert torch.equal(LLAMA.run(qk.load("saved")), LLAMA.run(model))


# Local paths.


def adapted(base):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    config.init_lora_weights = False
    return peft.get_peft_model(qk.quantize(model, "int8"), config).eval()


def test_the_same_model_from_another_folder_gives_the_same_bytes(tmp_path):
    results = []
    for base in (str(tmp_path / "alice"), "bob", "models/carol"):
        LLAMA.build().save_pretrained(base)
        model, place = adapted(base), tmp_path / base
        model.config.update({"teacher": str(place), "tower": {"weights_path": place / "w.pt"}})
        model.generation_config.assistant_name_or_path = base
        lora = model.peft_config["default"]
        lora.corda_config = peft.tuners.lora.config.CordaConfig(cache_file=f"{place}/corda.pt")
        qk.save(model, f"out{len(results)}")
        results.append(files_of(f"out{len(results)}"))
        assert lora.base_model_name_or_path == base
    assert results[0] == results[1] == results[2]


def test_hub_ids_and_labels_stay():
    model = llama(id2label={0: "/m/09x0r"}, label2id={"/m/09x0r": 0}, teacher_path="owner/teacher")
    model.name_or_path = "owner/model"
    qk.save(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])), "saved")
    again = qk.load("saved")
    assert again.peft_config["default"].base_model_name_or_path == "owner/model"
    assert (again.config.id2label, again.config.teacher_path) == ({0: "/m/09x0r"}, "owner/teacher")


def test_no_path_leaves_through_a_conversion_or_modelopts_history(tmp_path):
    llama(teacher="/home/alice/teacher").save_pretrained("theirs")
    qk.convert("theirs", "converted", to="float")
    assert not any(b"alice" in data for data in files_of("converted").values())
    model = nn.Sequential(nn.Linear(8, 8))
    mtq.quantize(model, copy.deepcopy(mtq.INT8_DEFAULT_CFG), lambda m: m(torch.ones(1, 8)))
    model._modelopt_state[-1][1]["config"]["layerwise"]["checkpoint_dir"] = "/home/alice/layers"
    qk.save(model, "saved")
    assert b"alice" not in files_of("saved")["model.safetensors"]


def manifest_text(folder):
    return encode_manifest(open_checkpoint(folder).manifest).encode()


@pytest.mark.usefixtures("integration")
def test_peft_reads_the_folders_of_save_pretrained(tmp_path):
    LLAMA.build().save_pretrained("base")
    model = adapted(str(tmp_path / "base"))
    model.save_pretrained("first")
    assert str(tmp_path).encode() not in manifest_text("first")
    transformers.AutoModelForCausalLM.from_pretrained("first").save_pretrained("second")
    qk.load("first").save_pretrained("third")
    first, second, third = map(
        peft.AutoPeftModelForCausalLM.from_pretrained, ("first", "second", "third")
    )
    assert torch.equal(LLAMA.run(second), LLAMA.run(first))  # Both name the float base.
    assert torch.equal(LLAMA.run(third), LLAMA.run(model))
    qk.disable_huggingface_checkpointing()
    expected = peft.PeftModel.from_pretrained(LLAMA.build(), "third")
    assert torch.equal(
        LLAMA.run(peft.AutoPeftModelForCausalLM.from_pretrained("first")), LLAMA.run(expected)
    )
