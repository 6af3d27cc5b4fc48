"""Converting between formats. Plain transformers and compressed-tensors judge the results."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file
from torch import nn
from torchao import quantization as q

import quantkeep as qk
from quantkeep.cli.main import main
from tests.cases import all_cases
from tests.formats.folders import digests, floats_of
from tests.formats.gptq_support import FIXTURES, expected
from tests.support import files_of
from tests.support.architectures import LLAMA, tokens

CASES = all_cases()
TARGET = {"to": "compressed-tensors"}


def served(folder):
    """Load with plain transformers, which has compressed-tensors decode the weights."""
    config = transformers.CompressedTensorsConfig(dequantize=True)
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, output_loading_info=True
    )
    assert not notes["missing_keys"]
    assert all(".input_" in key for key in notes["unexpected_keys"])
    return model.state_dict()


def largest_errors(found, wanted):
    errors = {k: (found[k].double() - v.double()).abs().max().item() for k, v in wanted.items()}
    return {key: error for key, error in errors.items() if error}


def saved(name):
    model = CASES[name].build()
    qk.save(model, "source", max_shard_size="100KB", durable=False)
    return model


def groups_of(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    return list(config["quantization_config"]["config_groups"].values())


@pytest.mark.filterwarnings("ignore:Floats cannot hold")
@pytest.mark.parametrize(
    ("name", "form", "bits", "strategy"),
    [
        ("torchao_tensors-int8", "pack-quantized", 8, "channel"),
        ("torchao_tensors-int8_with_head", "pack-quantized", 8, "channel"),
        ("torchao_tensors-int8_dynamic", "int-quantized", 8, "channel"),
        ("torchao_tensors-intx", "pack-quantized", 4, "group"),
        ("torchao_tensors-intx_tied", "pack-quantized", 4, "group"),
        ("torchao_tensors-float8", "naive-quantized", 8, "channel"),
        ("torchao_tensors-mxfp8", "mxfp8-quantized", 8, "group"),
        ("torchao_tensors-mxfp4", "mxfp4-pack-quantized", 4, "group"),
        ("torchao_tensors-nvfp4", "nvfp4-pack-quantized", 4, "tensor_group"),
        ("torchao_qat-dynamic", "pack-quantized", 4, "group"),
        ("torchao_qat-static", "pack-quantized", 4, "group"),
        ("modelopt-fp8", "float-quantized", 8, "tensor"),
        ("quanto-qint8", "pack-quantized", 8, "channel"),
        ("torch_ao-dynamic", "pack-quantized", 8, "channel"),
        ("compressed_tensors-w4a16_frozen", "pack-quantized", 4, "group"),
    ],
)
def test_transformers_loads_identical_weights(name, form, bits, strategy):
    saved(name)
    report = qk.convert("source", "served", runtime="transformers", **TARGET)
    (group,) = groups_of("served")
    assert (group["format"], group["weights"]["num_bits"]) == (form, bits)
    assert group["weights"]["strategy"] == strategy
    assert len(report.converted) >= 14
    assert (report.errors, report.dropped, report.losses) == ({}, (), {})
    assert largest_errors(served("served"), floats_of("source", allow_lossy=True)) == {}


@pytest.mark.parametrize("name", ["gptq/llama", "awq/llama", "awq/symmetric"])
def test_gptq_and_awq_keep_the_weights_that_gptqmodel_reads(name):
    qk.convert(FIXTURES / name, "served", runtime="transformers", **TARGET)
    found = served("served")
    assert digests({key: found[key] for key in expected(name)}) == expected(name)


@pytest.mark.parametrize("name", ["gptq/mixed", "gptq/auto_round_v1", "gptq/auto_round_v2"])
def test_layers_of_several_widths_get_a_group_each(name):
    with pytest.warns(qk.QuantkeepWarning, match="In vllm, for .*q_proj.* with one scheme"):
        qk.convert(FIXTURES / name, "served", **TARGET)
    assert {group["weights"]["num_bits"] for group in groups_of("served")} == {2, 3, 4, 8}
    model = transformers.AutoModelForCausalLM.from_pretrained("served")
    model(torch.arange(4)[None])  # The first forward decodes.
    found = model.state_dict()
    assert digests({key: found[key] for key in expected(name)}) == expected(name)


@settings(max_examples=25)
@given(
    rows=st.integers(1, 70),
    groups=st.integers(1, 3),
    bits=st.integers(2, 8),
    mapping=st.sampled_from([q.MappingType.SYMMETRIC, q.MappingType.ASYMMETRIC]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_any_width_and_shape_is_packed_as_the_library_reads_it(rows, groups, bits, mapping, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24 * groups, rows, dtype=dtype))
    q.quantize_(
        model, q.IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), q.PerGroup(24), mapping)
    )
    qk.save(model, "source", durable=False)
    qk.convert("source", "served", **TARGET)
    parts = {key[2:]: part for key, part in load_file("served/model.safetensors").items()}
    scheme = QuantizationScheme(**groups_of("served")[0])
    assert scheme.weights.num_bits == bits
    found = PackedQuantizationCompressor.decompress(parts, scheme)["weight"]
    assert torch.equal(found, model[0].weight.dequantize())


@pytest.mark.parametrize(("name", "largest"), [("modelopt-fp8", 448), ("modelopt-int8", 127)])
@torch.no_grad()
def test_fake_quantization_is_packed_with_its_activation_scales(name, largest):
    model = saved(name)
    report = qk.convert("source", "served", **TARGET)
    assert max(report.errors.values(), default=0) < 1e-7
    packed = transformers.AutoModelForCausalLM.from_pretrained("served")
    for key in report.converted:
        path = key.removesuffix(".weight")
        amax = model.get_submodule(path).input_quantizer.amax
        assert packed.get_submodule(path).input_scale == pytest.approx(amax.item() / largest)
        assert packed.get_submodule(path).weight.itemsize == 1
    wanted, floats = LLAMA.run(model), LLAMA.run(LLAMA.build())
    assert (packed(tokens()).logits - wanted).norm() < (floats - wanted).norm() / 3


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("bitsandbytes-nf4", "not evenly spaced"),
        ("hqq-4bit", "zero points are not whole"),
        ("quanto-qint4", "zero points are not whole"),
        ("modelopt-int4_awq", "smoothing scales"),
        ("peft-torchao_int8", "adapter to merge"),
    ],
)
def test_a_loss_is_refused_or_measured(name, reason, capsys):
    saved(name)
    call = ["convert", "source", "served", "--to", "compressed-tensors"]
    assert main(call) == 1
    message = capsys.readouterr().err
    assert reason in message
    assert "q_proj.weight" in message
    assert not Path("served").exists()

    assert main([*call, "--allow-lossy"]) == 0
    printed = capsys.readouterr().out
    errors = largest_errors(served("served"), floats_of("source"))
    assert reason in printed
    assert f"{max(errors.values()):.3g}" in printed
    assert qk.convert("source", "again", allow_lossy=True, **TARGET).errors == errors


def test_activation_order_is_a_loss():
    with pytest.raises(qk.UnsupportedError, match="activation order"):
        qk.convert(FIXTURES / "gptq/ordered_v2", "served", **TARGET)


def test_convolutions_and_output_scales_are_losses():
    saved("quanto-w8a8_convnet")
    with pytest.raises(qk.UnsupportedError, match=r"activation quantization.*'conv.weight': only"):
        qk.convert("source", "served", **TARGET)
    report = qk.convert("source", "served", allow_lossy=True, **TARGET)
    assert (report.converted, report.dropped) == (("fc.weight",), ("fc",))


def test_side_files_are_carried_over_but_no_stale_index():
    saved("torchao_tensors-int8")
    Path("source/tokenizer.json").write_text("{}")
    before = files_of("source")
    qk.convert("source", "served", **TARGET)
    assert set(files_of("served")) == {
        *("model.safetensors", "config.json", "generation_config.json", "tokenizer.json")
    }
    assert files_of("source") == before
    with pytest.raises(qk.UsageError, match="where the source is"):
        qk.convert("source", "source", **TARGET)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("target", ["float", "quantkeep"])
def test_legacy_state_dicts_convert(sharded, target):
    model = LLAMA.build()
    model.config.save_pretrained("legacy")
    state = model.state_dict()
    homes = {key: f"pytorch_model-{at % 2}.bin" for at, key in enumerate(state)}
    if sharded:
        Path("legacy/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
        for home in set(homes.values()):
            torch.save({k: v for k, v in state.items() if homes[k] == home}, f"legacy/{home}")
    else:
        torch.save(state, "legacy/pytorch_model.bin")
    qk.convert("legacy", "new", to=target)
    assert digests(qk.load_state_dict("new")) == digests(state)
    assert not list(Path("new").glob("pytorch_model*"))
    assert torch.equal(
        LLAMA.run(transformers.LlamaForCausalLM.from_pretrained("new")), LLAMA.run(model)
    )


def test_a_legacy_file_is_never_fully_unpickled():
    torch.save({"model": nn.Linear(2, 2)}, "whole.pt")
    with pytest.raises(qk.UntrustedError, match="never fully unpickled"):
        qk.convert("whole.pt", "new", to="quantkeep")
    assert not Path("new").exists()
