"""The verbs around dequantizing. test_dequantize.py checks the values of every model state."""

import copy
import json
import os
from pathlib import Path

import bitsandbytes as bnb
import pytest
import safetensors.torch
import torch
import transformers
from optimum import quanto
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM

import quantkeep as qk
from quantkeep.cli.main import main
from tests.cases import bitsandbytes, quanto as quanto_cases
from tests.support import edit_manifest, files_of, fingerprint
from tests.support.architectures import LLAMA, MLP, features


def int8(model):
    quantize_(model, Int8WeightOnlyConfig())
    return model


def calibrated():
    return quanto_cases.quantized("qint8", "qint8")(MLP.build(), MLP.run)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("quantize", [int8, lambda m: quanto_cases.quantized("qint4")(m, None)])
def test_one_parameter(quantize, requires_grad):
    model = quantize(MLP.build())
    layer, expected = model[0], model[0].weight.dequantize()
    layer.weight.requires_grad_(requires_grad)
    assert qk.dequantize_parameter(layer, "weight") is True
    assert (type(layer.weight), layer.weight.requires_grad) == (nn.Parameter, requires_grad)
    assert torch.equal(layer.weight, expected)
    torch.testing.assert_close(
        layer(features()), nn.functional.linear(features(), expected, layer.bias)
    )
    assert qk.dequantize_parameter(layer, "weight") is False
    assert qk.dequantize_parameter(model, "3.weight") is True


def test_one_parameter_of_a_layer_that_needs_it_packed():
    layer = bitsandbytes.quantized(bitsandbytes.NF4)(MLP.build(), None)[0]
    expected = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    assert qk.dequantize_parameter(layer, "weight") is True
    assert torch.equal(layer(features()), nn.functional.linear(features(), expected, layer.bias))


@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
def test_one_parameter_whose_codes_are_a_plain_one(scheme):
    rounds = None if scheme == "int4" else qk.TensorQuantizer(scheme, dynamic=True)
    qk.save(qk.freeze(qk.fake_quantize(LLAMA.build(), scheme, activations=rounds)), "packed")
    qk.convert("packed", "served", to="compressed-tensors", runtime="transformers")
    model, reference = (AutoModelForCausalLM.from_pretrained("served") for _ in range(2))
    LLAMA.run(reference)  # The library decompresses on the first forward.
    name = "model.layers.0.self_attn.q_proj.weight"
    assert qk.dequantize_parameter(model, name) is True
    assert torch.equal(model.get_parameter(name), reference.get_parameter(name))
    assert qk.dequantize_parameter(model, name) is False
    assert LLAMA.run(model).isfinite().all()


def test_codes_that_no_adapter_knows_are_not_called_floats():
    layer = nn.Linear(4, 4)
    layer.count = nn.Parameter(torch.tensor(1), requires_grad=False)
    assert qk.dequantize_parameter(layer, "count") is False
    del layer.count
    layer.weight = nn.Parameter(layer.weight.to(torch.float8_e4m3fn))
    layer.weight_scale_inv = nn.Parameter(torch.ones(1, 1))
    with pytest.raises(qk.UnsupportedError, match="weight_scale_inv"):
        qk.dequantize_parameter(layer, "weight")


@pytest.mark.parametrize(("name", "error"), [("absent", AttributeError), ("eps", TypeError)])
def test_a_name_that_is_no_parameter(name, error):
    with pytest.raises(error, match=name) as caught:
        qk.dequantize_parameter(nn.LayerNorm(2), name)
    assert isinstance(caught.value, qk.QuantkeepError)


def test_the_state_dict_is_lazy_and_uncached():
    model = int8(MLP.build())
    state = qk.dequantized_state_dict(model, dtype=torch.float16)
    assert state["0.weight"] is not state["0.weight"]
    model[0].weight.scale *= 2
    assert torch.equal(state["0.weight"], model[0].weight.dequantize().half())
    assert state["1.bias"].dtype == torch.float16


def test_on_save_is_a_handle_and_a_context_manager():
    model = quanto_cases.quantized("qint4")(MLP.build(), None)
    before, keys = fingerprint(model), list(model.state_dict())
    with qk.dequantize_on_save(model):
        MLP.build().load_state_dict(model.state_dict())
        parent = nn.ModuleDict({"first": nn.Linear(1, 1), "inner": model}).state_dict()
        assert torch.equal(parent["inner.0.weight"], model[0].weight.dequantize())
        assert "first.weight" in parent
    qk.dequantize_on_save(model).remove()
    assert (fingerprint(model), list(model.state_dict())) == (before, keys)


@pytest.mark.parametrize("enabled", [False, True])
def test_save_pretrained_writes_floats_under_on_save(enabled, request):
    if enabled:
        request.getfixturevalue("integration")
    model = LLAMA.build()
    int8(model.model)
    with qk.dequantize_on_save(model):
        model.save_pretrained("saved")
    again = AutoModelForCausalLM.from_pretrained("saved")
    assert fingerprint(again) == fingerprint(qk.dequantize(model).requires_grad_())


def test_calibrated_scales_give_one_warning_or_with_strict_an_error():
    model = calibrated()
    assert not model[1]._forward_hooks, "calibration takes the norm's output scale out of use"
    before = fingerprint(model)
    for call in (qk.dequantize, qk.dequantized_state_dict):
        with pytest.raises(qk.UnsupportedError, match=r"scales of 0, 3\."):
            call(model, strict=True)
    assert fingerprint(model) == before
    qk.save(model, "saved")
    assert main(["dequantize", "saved", "export", "--strict"]) == 1
    assert not os.path.exists("export")
    with pytest.warns(qk.QuantkeepWarning, match=r"scales of 0, 3\.") as caught:
        qk.dequantize(model)
    assert [warning.filename for warning in caught] == [__file__]


def test_overflow_in_a_narrower_dtype_is_an_error_and_loses_nothing():
    model = MLP.build()
    model[3].weight.data[5, 5] = 1e6
    int8(model)
    qk.save(model, "export", dequantize=True)
    files, before = files_of("export"), fingerprint(model)
    with pytest.raises(qk.UnsupportedError, match=r"'3\.weight'.*overflows torch\.float16"):
        qk.save(model, "export", dequantize=True, dtype=torch.float16)
    with pytest.raises(qk.UnsupportedError, match="overflows"):
        qk.dequantize(model, dtype=torch.float16)
    assert (files_of("export"), fingerprint(model)) == (files, before)


def test_a_dtype_never_casts_codes_or_scales():
    with pytest.raises(qk.UsageError, match="dequantize=True"):
        qk.save(int8(MLP.build()), "saved", dtype=torch.float16)


@pytest.mark.parametrize("head_too", [False, True])
def test_the_export_is_an_ordinary_folder_with_true_ties(head_too):
    model = LLAMA.build()
    int8(model if head_too else model.model)
    qk.save(model, "saved", max_shard_size="200KB")
    for name in ("tokenizer.json", "hf_quant_config.json", "old.bin"):
        Path("saved", name).write_text("{}")
    source = files_of("saved")
    assert main(["dequantize", "saved", "export", "--dtype", "bfloat16"]) == 0
    assert files_of("saved") == source
    names = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    assert sorted(os.listdir("export")) == names
    config = json.loads(Path("export/config.json").read_text())
    assert (config["tie_word_embeddings"], config["dtype"]) == (not head_too, "bfloat16")
    assert ("lm_head.weight" in safetensors.torch.load_file("export/model.safetensors")) == head_too
    expected = LLAMA.run(AutoModelForCausalLM.from_pretrained("export"))
    assert torch.equal(LLAMA.run(qk.load("export")), expected)


@pytest.mark.parametrize("destination", ["saved", "link", "saved/model.safetensors"])
def test_the_source_is_no_destination(destination):
    qk.save(int8(MLP.build()), "saved")
    os.symlink("saved", "link")
    before = files_of("saved")
    assert main(["dequantize", "saved", destination]) == 2
    assert files_of("saved") == before


def test_a_class_that_the_library_has_since_removed_still_dequantizes():
    model = int8(MLP.build())
    qk.save(model.state_dict(), "saved.safetensors")
    edit_manifest(
        "saved.safetensors", lambda m: m["tensors"]["0.weight"].update(type="torchao.gone")
    )
    assert main(["dequantize", "saved.safetensors", "float.safetensors"]) == 0
    found = safetensors.torch.load_file("float.safetensors")["0.weight"]
    assert torch.equal(found, model[0].weight.dequantize())


def test_a_damaged_source_is_not_exported(capsys):
    qk.save(int8(MLP.build()), "saved.safetensors")
    path = Path("saved.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    assert main(["dequantize", "saved.safetensors", "export"]) == 1
    assert "checksum" in capsys.readouterr().err
    assert not os.path.exists("export")


def test_an_offloaded_model_exports_the_same_files():
    model = LLAMA.build()
    quanto.quantize(model, weights="qint4", exclude="lm_head")
    quanto.freeze(model)
    qk.save(model, "saved")
    qk.save(model, "resident", dequantize=True)
    qk.save(qk.load("saved", device_map="disk"), "offloaded", dequantize=True)
    assert files_of("offloaded") == files_of("resident")


@pytest.mark.parametrize("kind", ["t5", "longt5", "switch_transformers"])
def test_a_head_of_its_own_keeps_t5s_scaling(kind):
    """Their flag for a tie also scales the logits. Older configs have no other word for that."""
    sizes = {"vocab_size": 64, "d_model": 32, "d_ff": 32, "d_kv": 8, "num_heads": 4}
    layers = {"num_layers": 1, "num_decoder_layers": 1}
    config = transformers.AutoConfig.for_model(kind, **sizes, **layers)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    model.save_pretrained("float")
    settings = json.loads(Path("float/config.json").read_text())
    settings.pop("scale_decoder_outputs", None)
    Path("float/config.json").write_text(json.dumps(settings))
    assert main(["quantize", "float", "packed", "--scheme", "int8", "--include-head"]) == 0
    qk.convert("packed", "exported", to="float")
    ids = torch.arange(8)[None]
    expected = model(ids, decoder_input_ids=ids).logits
    qk.save(qk.quantize(model, "int8", include_head=True), "live", dequantize=True)
    plain = map(transformers.AutoModelForSeq2SeqLM.from_pretrained, ("exported", "live"))
    for other in (*plain, qk.load("packed"), copy.deepcopy(model), qk.dequantize(model)):
        error = other(ids, decoder_input_ids=ids).logits - expected
        assert error.norm() < 0.05 * expected.norm()
