"""What needs no llama.cpp: the file by the ``gguf`` package, refusals, and the commit."""

import codecs
import json
import os
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config

import quantkeep as qk
from quantkeep.cli.main import main
from quantkeep.models import language
from tests.support import files_of
from tests.writers.models import ARCHITECTURES, TEMPLATE, language_model, tokenizer
from tests.writers.readers import by_gguf

IDS = torch.arange(3, 43)[None]
UP = "model.layers.0.mlp.up_proj.weight"


def save(name="llama", scheme="q4_0", **changes):
    model = language_model(name, **changes)
    qk.save(qk.quantize(model, scheme) if scheme else model, "source", tokenizer=tokenizer())
    return model


def field(key, path="model.gguf"):
    return gguf.GGUFReader(path).fields[key].contents()


def edit(name, change):
    settings = json.loads(Path("source", name).read_text())
    change(settings)
    Path("source", name).write_text(json.dumps(settings))


@pytest.mark.parametrize("scheme", ["q4_0", "q8_0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_rounds_as_llama_cpp_does(scheme, dtype):
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 64, bias=False, dtype=dtype)
    layer.weight.data[:32] = torch.randint(-16, 17, (32, 256)) / 16  # Ties, and peaks of both signs
    layer.weight.data[32:35] *= torch.tensor([[0], [1e-5], [1e-9]])
    kind = gguf.GGMLQuantizationType[scheme.upper()]
    qk.fake_quantize(layer, scheme)
    for _ in range(2):
        blocks = gguf.quantize(layer.weight.detach().float().numpy(), kind)
        expected = torch.from_numpy(gguf.dequantize(blocks, kind)).to(dtype)
        assert torch.equal(layer(torch.eye(256, dtype=dtype)).T, expected)
        assert torch.equal(qk.dequantized_state_dict(layer)["weight"], expected)
        layer.zero_grad()
        layer(torch.ones(256, dtype=dtype)).sum().backward()
        assert (layer.weight.grad == 1).all()
        before = layer.weight.detach().clone()
        layer.weight.data += torch.randn_like(before) / 100
    layer.weight.data = before
    assert torch.equal(qk.freeze(layer).weight.dequantize(), expected)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_our_reader_gives_the_model_back(name):
    model = save(name, dtype=torch.float32)
    qk.convert("source", "model.gguf")
    qk.convert("model.gguf", "float", to="float")
    again = AutoModelForCausalLM.from_pretrained("float", attn_implementation="eager")
    torch.testing.assert_close(again(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)
    qk.convert("model.gguf", "copy.gguf")
    assert qk.diff("model.gguf", "copy.gguf").equal
    assert field("tokenizer.ggml.merges", "copy.gguf") == field("tokenizer.ggml.merges")


@pytest.mark.parametrize(("name", "scheme"), [("gemma3", None), ("mixtral", "nvfp4")])
def test_a_copy_over_an_earlier_result(name, scheme):
    save(name, scheme)
    qk.convert("source", "model.gguf")
    for _ in range(2):
        assert not qk.convert("model.gguf", "copy.gguf").errors
    first, copy = (gguf.GGUFReader(path).tensors for path in ("model.gguf", "copy.gguf"))
    assert [(x.name, x.data.tobytes()) for x in first] == [(x.name, x.data.tobytes()) for x in copy]
    qk.convert("source", "model.gguf")


@pytest.mark.parametrize("name", ["llama3", "mistral", "qwen2", "qwen3"])
def test_a_config_gives_the_same_file_with_and_without_transformers(name, monkeypatch):
    """In the forms of transformers 5 and 4, and with each setting left out in turn."""
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
    model = language_model(name, num_hidden_layers=1, **rope if name == "qwen2" else {})
    model.save_pretrained("source")
    tokenizer().save_pretrained("source")
    new = json.loads(Path("source/config.json").read_text())
    scaling = dict(new["rope_parameters"])
    old = {key: new[key] for key in new.keys() - {"rope_parameters", "layer_types"}}
    old |= {
        "rope_theta": scaling.pop("rope_theta"),
        "rope_scaling": scaling if scaling.keys() > {"rope_type"} else None,
    }

    def exported(config):
        Path("source/config.json").write_text(json.dumps(config))
        qk.convert("source", "model.gguf")
        return Path("model.gguf").read_bytes()

    partial = [{key: old[key] for key in old if key != absent} for absent in old]
    for config in [new, old, *filter(language._as_stated, partial)]:
        with monkeypatch.context() as patch:
            patch.setattr(language, "_by_transformers", None)
            alone = exported(config)
        with monkeypatch.context() as patch:
            patch.setattr(language, "_OTHER_SETTINGS", {})
            assert alone == exported(config), old.keys() - config.keys()


def test_one_command_quantizes_and_exports(capsys):
    model = save("mistral", None)
    assert main(["quantize", "source", "source/model.gguf", "--scheme", "q8_0"]) == 0
    assert "capped at 256 tokens" in capsys.readouterr().out
    assert field("llama.context_length", "source/model.gguf") == 256
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(model.get_parameter(UP).detach().float().numpy(), kind)
    assert (by_gguf("source/model.gguf", [UP])[UP].numpy() == gguf.dequantize(blocks, kind)).all()


def test_heads_are_reordered_across_runs(monkeypatch):
    monkeypatch.setattr("quantkeep.weights.regroup._RUN_VALUES", 1)
    monkeypatch.setattr("quantkeep.weights.weight._PIECE_VALUES", 64 * 7)
    model = language_model("llama", head_dim=24)
    qk.save(qk.quantize(model, "int4", exclude="*.k_proj"), "source", tokenizer=tokenizer())
    qk.convert("source", "model.gguf")
    keys = [f"model.layers.1.self_attn.{name}_proj.weight" for name in "qk"]
    floats = qk.dequantized_state_dict(model)
    assert all(torch.equal(x.bfloat16(), floats[k]) for k, x in by_gguf("model.gguf", keys).items())


def test_groups_of_zeros_cost_nothing():
    model = language_model("llama")
    model.get_parameter(UP).data[:3] = 0
    qk.save(qk.quantize(model, "int4"), "source", tokenizer=tokenizer())
    assert not qk.convert("source", "model.gguf").errors


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("qwen3", ARCHITECTURES["llama3"][1], "rope_type is 'llama3'"),
        ("qwen3", {"attention_bias": True}, "no place for their biases"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob is True"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, r"mlp\.gate_proj.*has no place"),
        ("gemma2", {"query_pre_attn_scalar": 256}, "query_pre_attn_scalar is 256"),
        ("gemma2", {"tie_word_embeddings": False}, "embedding for its head"),
        ("gemma3", {"layer_types": ["full_attention"] + ["sliding_attention"] * 2}, "layer_types"),
    ],
)
def test_what_it_would_compute_otherwise_is_refused(name, changes, cause):
    save(name, **changes)
    with pytest.raises(qk.UnsupportedError, match=cause):
        qk.convert("source", "model.gguf", allow_lossy=True)
    assert os.listdir() == ["source"]


def test_another_architecture_is_refused_by_name():
    qk.save(AutoModelForCausalLM.from_config(GPT2Config(n_layer=1, n_embd=12)), "source")
    with pytest.raises(qk.UnsupportedError, match=r"GPT2LMHeadModel.*qwen3_moe"):
        qk.convert("source", "model.gguf")


@pytest.mark.parametrize(
    ("name", "scheme", "cause"),
    [
        ("llama", "nf4", "not evenly spaced.*rounded to Q8_0.*nearest.*bitsandbytes"),
        ("qwen2", "nvfp4", "FP4.*nearest.*compressed-tensors"),
    ],
)
def test_a_refusal_names_layers_reason_and_the_nearest_way(name, scheme, cause, capsys):
    save(name, scheme)
    with pytest.raises(qk.UnsupportedError, match=f"q_proj.*{cause}"):
        qk.convert("source", "model.gguf")
    assert main(["convert", "source", "model.gguf", "--allow-lossy", "-q"]) == 0
    assert "14 weights changed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x["pre_tokenizer"].update(add_prefix_space=True), "splitter"),
        (lambda x: x["model"].update(ignore_merges=True), "ignore_merges True"),
        (lambda x: x.update(normalizer={"type": "Lowercase"}), "normalizer Lowercase"),
        (lambda x: x["model"].update(type="WordPiece"), "WordPiece"),
        (lambda x: x["model"]["vocab"].update(extra=5000), "the model only 640"),
        (lambda x: x.pop("model"), "not valid"),
    ],
)
def test_a_tokenizer_that_it_would_get_wrong_is_refused(change, cause):
    save()
    edit("tokenizer.json", change)
    with pytest.raises(qk.QuantkeepError, match=cause):
        qk.convert("source", "model.gguf")


def test_special_tokens_and_templates_as_users_save_them():
    model = language_model("llama")
    end = tokenizer().convert_tokens_to_ids("<|turn|>")
    model.generation_config.eos_token_id = [2, end]
    model.save_pretrained("source")
    with pytest.raises(qk.UnsupportedError, match=r"no tokenizer.*--tokenizer"):
        qk.convert("source", "model.gguf")
    tokenizer().save_pretrained("words")
    for file in Path("words").iterdir():
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert main(["convert", "source", "model.gguf", "--tokenizer", "words"]) == 0
    assert field("tokenizer.chat_template") == TEMPLATE
    assert [field(f"tokenizer.ggml.{x}_token_id") for x in ("bos", "eos", "eot")] == [1, 2, end]
    assert len(set(field("tokenizer.ggml.tokens"))) == 640


def test_an_old_tokenizer_without_a_description():
    language_model("qwen2").save_pretrained("source")
    tokenizer("qwen2").backend_tokenizer.model.save("source")
    qk.convert("source", "model.gguf")
    assert field("tokenizer.ggml.pre") == "qwen2"


def test_a_link_out_of_the_source_is_not_embedded():
    save()
    Path("secret").write_text("private")
    Path("source/chat_template.jinja").unlink()
    Path("source/chat_template.jinja").symlink_to(Path("secret").absolute())
    with pytest.warns(qk.QuantkeepWarning, match="lead outside"):
        qk.convert("source", "model.gguf")
    assert b"private" not in Path("model.gguf").read_bytes()


@pytest.mark.parametrize("step", ["quantkeep.container.system.write_at", "pathlib.Path.replace"])
def test_a_failure_leaves_the_old_file(step, monkeypatch):
    save()
    Path("out").mkdir()
    Path("out/model.gguf").write_bytes(b"old")
    real = qk.container.system.write_at

    def full(*arguments):
        if step.endswith("replace") or len(arguments[1][0]) > 10_000:
            raise OSError(28, "No space left on device")
        real(*arguments)

    monkeypatch.setattr(step, full)
    with pytest.raises(qk.StorageError, match="space"):
        qk.convert("source", "out", to="gguf")
    assert files_of("out") == {"model.gguf": b"old"}


def test_destinations():
    save()
    qk.convert("source", "model.gguf")
    qk.convert("source", "memory://exports/model.gguf")
    assert qk.diff("model.gguf", "memory://exports/model.gguf").equal
    for src, dst, to, cause in [
        ("model.gguf", "./model.gguf", None, "where the source is"),
        ("source", "other.gguf", "mlx", "names a GGUF"),
        ("source", "model.safetensors", "gguf", "no name for a GGUF"),
        ("source", "folder", None, "Say what to convert to"),
    ]:
        with pytest.raises(qk.UsageError, match=cause):
            qk.convert(src, dst, to=to)


def test_check_objects_to_what_llama_cpp_would_ignore():
    writer = gguf.GGUFWriter("model.gguf", "phi3")
    writer.add_type("adapter")
    writer.add_context_length(4096)
    writer.add_sliding_window(2047)
    writer.add_tokenizer_model("gpt2")
    writer.add_tensor("output_norm.weight", torch.ones(32).half().numpy())
    for step in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{step}_to_file")()
    writer.close()
    with pytest.warns(qk.QuantkeepWarning, match="keep GGUF's names"):
        found = qk.check("model.gguf", runtime="llama.cpp").objections
    assert [x.silent for x in found] == [True, True, False]
    assert "window of 2,047" in found[1].cause
