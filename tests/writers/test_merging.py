"""A LoRA from PEFT's files, merged into a base. The expected weights are PEFT's own."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import quantkeep as qk
from quantkeep.cli.main import main
from tests.writers.models import language_model, tokenizer
from tests.writers.readers import by_gguf

IDS = torch.arange(3, 43)[None]
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


def trained(base, **settings):
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained("adapter", save_embedding_layers=False)
    return model.eval()


def assert_merged(expected, cls=transformers.AutoModelForCausalLM):
    found = cls.from_pretrained("out").state_dict()
    assert found.keys() == expected.state_dict().keys()
    assert [key for key, x in expected.state_dict().items() if not x.equal(found[key])] == []


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "bias": "all"}),
        (
            "llama",
            ATTENTION | {"alpha_pattern": {"1.self_attn.v_proj": 1}, "rank_pattern": {"q_proj": 2}},
        ),
        ("llama", ATTENTION | {"lora_bias": True}),
        ("qwen3", ATTENTION | {"use_dora": True}),
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["q_norm"]}),
        ("llama-tied", ATTENTION | {"modules_to_save": ["lm_head"]}),
        ("llama-tied", ATTENTION | {"trainable_token_indices": [5, 3]}),
        ("qwen3_moe", ATTENTION | EXPERTS),
        ("mixtral", ATTENTION | EXPERTS),
    ],
)
@pytest.mark.parametrize("save", ["save_pretrained", "quantkeep"])
def test_a_float_base(name, settings, save):
    base = language_model(name)
    base.save_pretrained("base") if save == "save_pretrained" else qk.save(base, "base")
    model = trained(base, **settings)
    assert qk.convert("adapter", "out", base="base", to="float").base == "base"
    assert_merged(model.merge_and_unload())


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_a_tie_is_undone_where_only_one_end_is_adapted(target):
    (base := language_model("llama-tied", torch.float32)).save_pretrained("base")
    model = trained(base, target_modules=[target])
    qk.convert("adapter", "out", base="base", to="quantkeep")
    merged = transformers.AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(merged(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def test_added_tokens_come_with_the_adapters_tokenizer():
    (base := language_model("llama-tied", vocab_size=600)).save_pretrained("base")
    tokenizer("smollm").save_pretrained("base")
    base.resize_token_embeddings(640, mean_resizing=False)
    model = trained(base, **ATTENTION)
    model.save_pretrained("adapter", save_embedding_layers=True)
    tokenizer().save_pretrained("adapter")
    qk.convert("adapter", "out", base="base", to="float")
    assert_merged(model.merge_and_unload())
    assert Path("out/tokenizer.json").read_bytes() == Path("adapter/tokenizer.json").read_bytes()
    assert not Path("out/adapter_config.json").exists()


def test_conv1d_and_a_model_that_transformers_renames():
    from tests.support.architectures import LLAMA

    text = LLAMA.build().config
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 32}
    tower |= {"num_attention_heads": 2, "patch_size": 16, "model_type": "clip_vision_model"}
    llava = transformers.LlavaConfig(text_config=text.to_dict(), vision_config=tower)
    gpt2 = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2)
    for base, settings in [
        (transformers.LlavaForConditionalGeneration(llava), ATTENTION),
        (transformers.GPT2LMHeadModel(gpt2), {"target_modules": ["c_attn", "c_proj"]}),
    ]:
        base.save_pretrained("base")
        model = trained(base, **settings)
        qk.convert("adapter", "out", base="base", to="float")
        assert_merged(model.merge_and_unload(), type(base))
        shutil.rmtree("out")


@pytest.mark.usefixtures("without_repacking")
@pytest.mark.parametrize("base", ["float", "nf4"])
def test_a_lora_that_was_trained_over_bitsandbytes_in_a_conv1ds_place(base):
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("start")
    four = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = transformers.GPT2LMHeadModel.from_pretrained("start", quantization_config=four)
    packed.save_pretrained("nf4")
    qk.convert("nf4", "float", to="float")
    model = trained(packed, target_modules=["c_attn", "c_proj"])
    qk.convert("adapter", "out", base=base, to="float")
    merged = transformers.GPT2LMHeadModel.from_pretrained("out")
    torch.testing.assert_close(merged(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def test_a_quantized_base(capsys):
    base = qk.quantize(language_model("llama"), "q4_0")
    qk.save(base, "base", tokenizer=tokenizer())
    expected = trained(qk.dequantize(base), **ATTENTION).merge_and_unload()
    assert main(["convert", "adapter", "out", "--base", "base", "--to", "float"]) == 0
    assert "merged the adapter into base" in capsys.readouterr().out
    assert_merged(expected)
    with pytest.raises(qk.UnsupportedError, match=r"q_proj.*adapter to merge"):
        qk.convert("adapter", "model.gguf", base="base")
    report = qk.convert("adapter", "model.gguf", base="base", allow_lossy=True)
    assert len(report.errors) == 4
    for key, values in by_gguf("model.gguf", report.converted).items():
        error = (values.bfloat16().double() - expected.get_parameter(key)).abs().max()
        assert error == report.errors.get(key, 0) < 0.005


def test_an_adapter_beside_its_base_is_never_left_behind():
    (base := language_model("llama")).save_pretrained("base")
    tokenizer().save_pretrained("base")
    expected = trained(base, **ATTENTION).merge_and_unload()
    shutil.copytree("adapter", "base", dirs_exist_ok=True)
    assert qk.convert("base", "model.gguf").base == "base"
    key = "model.layers.1.self_attn.q_proj.weight"
    assert torch.equal(by_gguf("model.gguf", [key])[key], expected.get_parameter(key).float())


def test_refusals():
    (base := language_model("llama")).save_pretrained("base")
    language_model("qwen2").save_pretrained("other")
    trained(base, **ATTENTION)
    with pytest.raises(qk.ModelMismatchError, match=r"q_proj' is \[128, 64\].*\[64, 64\]"):
        qk.convert("adapter", "out", base="other", to="float")
    for src, dst, options, cause in [
        ("adapter", "model.gguf", {}, "only an adapter.*--base"),
        ("other", "out", {"base": "base", "to": "float"}, "no adapter"),
        ("adapter", "base", {"base": "base", "to": "float"}, "where the source is"),
        ("adapter", "adapter", {"base": "base", "to": "float"}, "where the source is"),
    ]:
        with pytest.raises(qk.UsageError, match=cause):
            qk.convert(src, dst, **options)
    config = Path("adapter/adapter_config.json")
    settings = json.loads(config.read_text())
    for change, cause in [
        ({"init_lora_weights": "pissa"}, "changes the base"),
        ({"alora_invocation_tokens": [1]}, "no plain LoRA"),
        ({"peft_type": "LOHA"}, "LOHA adapter"),
        ({"lora_alpha": "big"}, "does not describe"),
    ]:
        config.write_text(json.dumps(settings | change))
        with pytest.raises(qk.QuantkeepError, match=cause):
            qk.convert("adapter", "out", base="base", to="float")
