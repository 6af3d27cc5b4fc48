"""save_pretrained and from_pretrained. test_exact.py takes every model state through them too."""

import copy
import os
import runpy

import diffusers
import modelopt.torch.quantization as mtq
import pytest
import torch
import transformers
from optimum import quanto
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing._internal.two_tensor import TwoTensor
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import quantkeep as qk
from tests.support import ROOT, files_of, fingerprint, run_python
from tests.support.architectures import LLAMA, tokens

pytestmark = pytest.mark.usefixtures("integration")


def int8():
    model = LLAMA.build()
    quantize_(model.model, Int8WeightOnlyConfig())
    return model


def assert_same(first, second):
    assert fingerprint(first) == fingerprint(second)
    assert torch.equal(LLAMA.run(first), LLAMA.run(second))


def test_either_loader_opens_either_savers_folder():
    model = int8()
    model.save_pretrained("theirs", max_shard_size="200KB", safe_serialization=False)
    qk.save(model, "ours", max_shard_size="200KB")
    assert files_of("theirs") == files_of("ours")
    assert_same(AutoModelForCausalLM.from_pretrained("ours"), model)
    assert_same(transformers.LlamaForCausalLM.from_pretrained("ours"), model)


def test_float_models_and_other_tools_checkpoints_take_the_usual_path():
    LLAMA.build().save_pretrained("enabled")
    config = transformers.TorchAoConfig(Int8WeightOnlyConfig())
    theirs = AutoModelForCausalLM.from_pretrained("enabled", quantization_config=config)
    qk.disable_huggingface_checkpointing()
    LLAMA.build().save_pretrained("disabled")
    theirs.save_pretrained("torchao")
    assert files_of("enabled") == files_of("disabled")
    qk.enable_huggingface_checkpointing()
    assert torch.equal(
        LLAMA.run(AutoModelForCausalLM.from_pretrained("torchao")), LLAMA.run(theirs)
    )


def test_enabling_is_idempotent_and_undone():
    def methods():
        return [
            vars(transformers.PreTrainedModel)[n] for n in ("save_pretrained", "from_pretrained")
        ]

    enabled = methods()
    qk.enable_huggingface_checkpointing()
    assert methods() == enabled
    qk.disable_huggingface_checkpointing()
    assert methods()[0] is enabled[0].__wrapped__
    assert methods()[1].__func__ is enabled[1].__func__.__wrapped__


def test_a_moved_method_is_reported_and_nothing_is_wrapped(monkeypatch):
    qk.disable_huggingface_checkpointing()
    original = transformers.PreTrainedModel.save_pretrained
    monkeypatch.delattr(transformers.Trainer, "_load_best_model")
    with pytest.raises(qk.LibraryError, match=f"_load_best_model.*{transformers.__version__}"):
        qk.enable_huggingface_checkpointing()
    assert transformers.PreTrainedModel.save_pretrained is original


def test_variant_subfolder_and_is_main_process():
    model = int8()
    model.save_pretrained("root/part", is_main_process=False)
    assert not os.path.exists("root")
    LLAMA.build(seed=1).save_pretrained("root/part")
    model.save_pretrained("root/part", variant="int8", max_shard_size="300KB")
    assert "model.safetensors.index.int8.json" in os.listdir("root/part")
    options = {"subfolder": "part"}
    assert_same(AutoModelForCausalLM.from_pretrained("root", variant="int8", **options), model)
    floats = AutoModelForCausalLM.from_pretrained("root", **options)
    assert torch.equal(LLAMA.run(floats), LLAMA.run(LLAMA.build(seed=1)))


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, transformers.LlamaForCausalLM])
def test_config_options_are_honoured(loader):
    int8().save_pretrained("saved")
    model, info = loader.from_pretrained(
        "saved",
        attn_implementation="eager",
        use_cache=False,
        dtype="float32",
        output_loading_info=True,
    )
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.name_or_path == "saved"
    assert not any(info.values())


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, transformers.LlamaForCausalLM])
@pytest.mark.parametrize(
    "option",
    [
        {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True)},
        {"key_mapping": {"a": "b"}},
        {"dtype": torch.int8},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_load_option_that_cannot_be_honoured_is_refused_by_name(loader, option):
    int8().save_pretrained("saved")
    with pytest.raises(qk.QuantkeepError, match=next(iter(option))):
        loader.from_pretrained("saved", **option)


@pytest.mark.parametrize("option", ["distributed_checkpoint", "state_dict"])
def test_a_save_option_that_cannot_be_honoured_is_refused_by_name(option):
    model = int8()
    other_values = model.state_dict() | {"model.norm.weight": torch.zeros(128)}
    with pytest.raises(qk.UnsupportedError, match=option):
        model.save_pretrained("saved", **{option: other_values})
    model.save_pretrained("saved", state_dict=model.state_dict())


def test_a_missing_shard_never_becomes_random_weights():
    int8().save_pretrained("saved", max_shard_size="300KB")
    os.remove("saved/model-00002-of-00002.safetensors")
    with pytest.raises(qk.CheckpointNotFoundError, match="model-00002-of-00002"):
        AutoModelForCausalLM.from_pretrained("saved")


def test_the_body_loads_alone():
    model = int8()
    model.save_pretrained("saved")
    assert fingerprint(AutoModel.from_pretrained("saved")) == fingerprint(model.model)


def test_a_peft_folder_still_serves_as_an_adapter():
    model = get_peft_model(int8(), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.eval().save_pretrained("saved")
    assert torch.equal(LLAMA.run(PeftModel.from_pretrained(int8(), "saved")), LLAMA.run(model))
    assert_same(AutoModelForCausalLM.from_pretrained("saved"), model)


def test_a_bert_classifier_of_two_tensors():
    config = transformers.BertConfig(
        vocab_size=128, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.BertForSequenceClassification(config).eval()
    model._apply(lambda t: TwoTensor(t, t))
    model.save_pretrained("saved")
    with pytest.raises(qk.UntrustedError, match="TwoTensor"):
        AutoModelForSequenceClassification.from_pretrained("saved")
    qk.enable_huggingface_checkpointing(trusted=[TwoTensor])
    again = AutoModelForSequenceClassification.from_pretrained("saved")
    assert fingerprint(again) == fingerprint(model)
    assert torch.equal(again(tokens()).logits.a, model(tokens()).logits.a)


def test_a_diffusers_pipeline_with_quantized_components():
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
    ).eval()
    vae = diffusers.VQModel(block_out_channels=(32,)).eval()
    noise = torch.randn(1, 3, 8, 8)
    mtq.quantize(unet, copy.deepcopy(mtq.INT8_DEFAULT_CFG), lambda model: model(noise, 1))
    quanto.quantize(vae, weights="qint8")
    quanto.freeze(vae)
    pipeline = diffusers.LDMPipeline(vae, unet, diffusers.DDIMScheduler())

    def draw(pipeline):
        seed = torch.Generator().manual_seed(0)
        return pipeline(generator=seed, num_inference_steps=2, output_type="np").images

    again = pipeline
    for folder, variant in (("first", None), ("second", "int8")):
        again.save_pretrained(folder, max_shard_size="200KB", variant=variant)
        again = diffusers.DiffusionPipeline.from_pretrained(folder, variant=variant)
        assert fingerprint(again.unet) == fingerprint(unet)
        assert (draw(again) == draw(pipeline)).all()
    assert fingerprint(qk.load("first/vqvae")) == fingerprint(vae)


def test_the_example_on_a_real_model():
    assert run_python(ROOT / "examples" / "pretrained.py").endswith("identical: True\n")


def test_a_registered_adapters_layer_is_saved(monkeypatch):
    monkeypatch.setattr("quantkeep.adapters.registry._registered", {})
    sign_linear = runpy.run_path(ROOT / "examples" / "adapter.py")["SignLinear"]
    model = LLAMA.build()
    mlp = model.model.layers[0].mlp
    mlp.up_proj = sign_linear(mlp.up_proj).eval()
    model.save_pretrained("saved")
    assert_same(AutoModelForCausalLM.from_pretrained("saved"), model)
