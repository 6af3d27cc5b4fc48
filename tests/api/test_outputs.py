"""``diff`` with a text, against transformers' own loss and each library's own forward."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from torch import nn

import quantkeep as qk
from quantkeep.cli.main import main
from quantkeep.loaders.rounded_inputs import rounded
from quantkeep.weights.activations import Input
from tests.formats import gguf_files
from tests.support import texts
from tests.support.architectures import GPT2, LLAMA, LLAMA_BF16, MLP, T5, llama
from tests.support.texts import TEXT

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "vocab_size": 128}


def publish(model, folder="float", template="<s> $A"):
    model.save_pretrained(folder)
    texts.tokenizer(template).save_pretrained(folder)
    return model.eval()


def ids_of(template="<s> $A"):
    return texts.tokenizer(template)(TEXT, return_tensors="pt").input_ids


@torch.no_grad()
def check(found, first, second, windows=None, rel=1e-3):
    windows = windows or [ids_of()]
    runs = [[model(ids, labels=ids) for ids in windows] for model in (first, second)]
    p, q = (torch.cat([run.logits[0, :-1] for run in side]).double() for side in runs)
    kl = nn.functional.kl_div(q.log_softmax(1), p.softmax(1), reduction="batchmean")
    losses = [sum(r.loss * (r.logits.shape[1] - 1) for r in side) / len(p) for side in runs]
    agreed = (p.argmax(1) == q.argmax(1)).sum().item()
    assert found.tokens == len(p)
    assert found.kl_divergence == pytest.approx(kl.item(), rel=rel)
    assert found.top1_agreement == pytest.approx(agreed / len(p), rel)
    assert found.perplexities == pytest.approx([*map(math.exp, losses)], rel=rel)


def quantized(scheme="int4"):
    assert main(["quantize", "float", "packed", "--scheme", scheme]) == 0
    qk.convert("packed", "back", to="float")
    config = json.loads(Path("back/config.json").read_text())
    cls = getattr(transformers, config["architectures"][0])
    return cls.from_pretrained("back", dtype=torch.float32)


def mixtral():
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=4)
    return transformers.MixtralForCausalLM(config)


def llava():
    vision = transformers.CLIPVisionConfig(**SMALL, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**SMALL), image_token_id=127
    )
    return transformers.LlavaForConditionalGeneration(config)


@pytest.mark.parametrize("make", [LLAMA_BF16.build, mixtral, llava])
def test_the_figures_are_those_of_transformers(make):
    torch.manual_seed(0)
    cls = type(publish(make()))
    floats, packed = cls.from_pretrained("float", dtype=torch.float32), quantized()
    check(qk.diff("float", "packed", text=TEXT).outputs, floats, packed)


def test_a_long_text_goes_in_windows_that_each_open_as_a_text_does():
    floats, packed = publish(LLAMA.build()), quantized()
    ids = ids_of()
    windows = [ids[:, at : at + 17].clone() for at in range(0, ids.shape[1] - 1, 16)]
    for window in windows:
        window[0, 0] = 0
    check(qk.diff("float", "packed", text=TEXT, window=16).outputs, floats, packed, windows)

    publish(GPT2.build(), "short", "$A")
    found = qk.diff("short", "short", text=TEXT).outputs
    assert (found.window, found.tokens, found.kl_divergence) == (32, ids.shape[1] - 2, 0)
    with pytest.raises(qk.UsageError, match="at most 32 tokens"):
        qk.diff("short", "short", text=TEXT, window=64)


def test_every_kind_of_checkpoint_runs():
    model = publish(LLAMA.build())
    qk.save(model, "live.safetensors")
    qk.convert("float", "memory://outputs/float", to="quantkeep")
    model.config.save_pretrained("legacy")
    torch.save(model.state_dict(), "legacy/pytorch_model.bin")
    settings = gguf_files.settings_of(model.config) | texts.gguf_settings()
    gguf_files.write("tiny.gguf", "llama", gguf_files.tensors_of(model, "llama"), settings)
    expected = math.exp(model(ids_of(), labels=ids_of()).loss.item())
    for pair in [("legacy", "tiny.gguf"), ("live.safetensors", "memory://outputs/float")]:
        found = qk.diff(*pair, text=TEXT).outputs
        assert found.perplexities == pytest.approx([expected] * 2, rel=1e-5)


def test_masked_and_encoder_decoder_models_are_scored_by_their_own_loss():
    bert = publish(
        transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)), "bert", "<s> $A </s>"
    )
    ids = ids_of("<s> $A </s>")
    hidden = torch.zeros_like(ids).bool()
    hidden[:, 1:-1:7] = True
    loss = bert(ids.masked_fill(hidden, 2), labels=ids.masked_fill(~hidden, -100)).loss
    found = qk.diff("bert", "bert", text=TEXT).outputs
    assert (found.task, found.perplexities[0]) == (
        "masked token",
        pytest.approx(loss.exp().item(), 1e-4),
    )

    (t5 := T5.build()).config.decoder_start_token_id = 0
    publish(t5, "t5", "$A </s>")
    given, rest = ids[:, 1:-1].tensor_split(2, dim=1)
    loss = t5(torch.cat([given, ids[:, -1:]], 1), labels=rest).loss
    found = qk.diff("t5", "t5", text=TEXT).outputs
    assert (found.task, found.perplexities[0]) == (
        "continuation",
        pytest.approx(loss.exp().item(), 1e-4),
    )


def test_the_cost_of_quantized_inputs_is_included():
    floats = publish(LLAMA.build())
    options = {"activations": "fp8", "calibrate": lambda model: model(ids_of())}
    qk.save(model := qk.freeze(qk.fake_quantize(LLAMA.build(), "fp8", **options)), "packed")
    qk.convert("packed", "served", to="compressed-tensors", runtime="transformers")
    served = transformers.AutoModelForCausalLM.from_pretrained("served")
    for name, reference in (("packed", model), ("served", served)):
        found = qk.diff("float", name, text=TEXT).outputs
        assert (found.activations_run, found.activations_not_run) == ((0, 14), ((), ()))
        check(found, floats, reference, rel=0.03)


def test_activations_that_cannot_be_run_are_named(capsys):
    publish(LLAMA.build())
    rounds = qk.TensorQuantizer("nf4", dynamic=True)
    qk.save(qk.freeze(qk.fake_quantize(LLAMA.build(), "int8", activations=rounds)), "packed")
    Path("text.txt").write_text(TEXT)
    assert main(["diff", "float", "packed", "--text", "text.txt"]) == 1
    assert "q_proj, model.layers.0.self_attn.k_proj" in capsys.readouterr().out
    qk.save(torch.ao.quantization.quantize_dynamic(LLAMA.build(), {"lm_head"}), "dynamic")
    assert qk.diff("float", "dynamic", text=TEXT).outputs.activations_not_run == ((), ("lm_head",))


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "NVFP4", "MXFP4", "MXFP8"])
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(preset):
    args = preset_name_to_scheme(preset, ["Linear"]).input_activations
    values, layer = {"input_global_scale": 500.0} if preset == "NVFP4" else {}, nn.Module()
    vars(layer).update({k: torch.tensor([v]) for k, v in values.items()})
    layer.quantization_status = type("Status", (), {"__ge__": lambda *pair: True})()
    inputs = torch.randn(1, 8, 256, generator=torch.Generator().manual_seed(0))
    theirs = forward_quantize(layer, inputs.clone(), "input", args)
    ours = rounded(inputs, Input(args.model_dump(), values))
    if preset == "W8A8":  # It divides the range by 127.5, and vLLM by 127.
        assert 0.95 < (ours - inputs).norm() / (theirs - inputs).norm() < 1.05
    else:
        torch.testing.assert_close(ours, theirs)


def test_the_command_reads_a_text_from_any_system_alike(capsys):
    publish(LLAMA.build())
    quantized()
    expected = qk.diff("float", "packed", text=TEXT).outputs
    for encoding in ("utf-8-sig", "utf-16"):
        Path("text.txt").write_text(TEXT, encoding, newline="\r\n")
        capsys.readouterr()
        assert main(["diff", "float", "packed", "--text", "text.txt", "--json"]) == 1
        found = json.loads(capsys.readouterr().out)["outputs"]
        assert found["perplexities"] == list(expected.perplexities)
    assert qk.diff("float", "packed", text="text.txt").outputs == expected
    main(["diff", "float", "packed", "--text", "text.txt", "--plot", "plot.svg", "--quiet"])
    for shown in (capsys.readouterr().out, Path("plot.svg").read_text()):
        assert f"{expected.kl_divergence:.4g}" in shown


def test_what_cannot_be_compared_is_refused_with_the_reason():
    publish(model := LLAMA.build())
    publish(llama(vocab_size=96), "smaller")
    publish(model.model, "headless")
    for folder in ("bare", "other", "remote"):
        model.save_pretrained(folder)
    texts.tokenizer(text="Pack my box with five dozen liquor jugs.").save_pretrained("other")
    code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    Path("remote/tokenizer_config.json").write_text(json.dumps(code))
    Path("remote/own.py").write_text("open('ran', 'w')")
    qk.save(MLP.build(), "mlp")
    Path("latin.txt").write_bytes(b"caf\xe9 au lait")
    for pair, text, message in [
        (("bare", "bare"), TEXT, "Neither bare nor bare has a tokenizer"),
        (("float", "smaller"), TEXT, "128 and 96 tokens"),
        (("float", "other"), TEXT, "different vocabularies"),
        (("float", "headless"), TEXT, "headless holds a LlamaModel, which is no language model"),
        (("mlp", "mlp"), TEXT, "no language model"),
        (("remote", "bare"), TEXT, "remote code is never run"),
        (("float", "bare"), "T", "too short"),
        (("float", "bare"), "absent.txt", "absent.txt is not a file"),
        (("float", "bare"), Path("latin.txt"), "Save it as UTF-8"),
    ]:
        with pytest.raises(qk.QuantkeepError, match=message):
            qk.diff(*pair, text=text)
    assert not Path("ran").exists()
