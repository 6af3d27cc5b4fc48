"""The built-in quantizer, against the libraries that have the same schemes."""

import copy
import pickle

import bitsandbytes as bnb
import pytest
import torch
import transformers
from accelerate import cpu_offload
from hypothesis import given, settings, strategies as st
from torch import nn
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8WeightOnlyConfig, quantize_

import quantkeep as qk
from quantkeep.cli.main import main
from tests.api.test_convert import largest_errors, served
from tests.support import digest, fingerprint
from tests.support.architectures import CONVNET, GPT2, LLAMA, LLAMA_BF16, MLP, T5, features
from tests.support.roundtrip import hooked

SCHEMES = ("int8", "int4", "fp8", "nf4", "mxfp4", "nvfp4")


def by_torch(weight, bits, size, symmetric):
    rows, high = weight.view(-1, size), 2 ** (bits - 1) - 1
    scheme = torch.per_channel_symmetric if symmetric else torch.per_channel_affine
    observer = torch.ao.quantization.PerChannelMinMaxObserver(
        dtype=torch.qint8, qscheme=scheme, quant_min=-high - (not symmetric), quant_max=high
    )
    observer(rows)
    scale, zero = observer.calculate_qparams()
    return torch.fake_quantize_per_channel_affine(rows, scale, zero.int(), 0, -high - 1, high)


def by_float8(weight):
    layer = nn.Linear(128, 64)
    layer.weight.data = weight.clone()
    quantize_(layer, Float8WeightOnlyConfig())
    return layer.weight.dequantize()


def by_nvfp4(weight):
    outer = per_tensor_amax_to_scale(weight.abs().max())
    return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=outer).dequantize(weight.dtype)


ORACLES = {
    "int8": lambda w: by_torch(w, 8, 128, symmetric=True),
    "int4": lambda w: by_torch(w, 4, 64, symmetric=False),
    "fp8": by_float8,
    "nf4": lambda w: bnb.functional.dequantize_4bit(
        *bnb.functional.quantize_4bit(w, blocksize=64, quant_type="nf4")
    ),
    "mxfp4": lambda w: MXTensor.to_mx(
        w, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN
    ).dequantize(w.dtype),
    "nvfp4": by_nvfp4,
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_round_as_in_other_libraries(scheme):
    torch.manual_seed(0)
    layer = nn.Linear(128, 64)
    expected = ORACLES[scheme](nn.init.normal_(layer.weight).detach()).view(64, 128)
    found = qk.quantize(layer, scheme).weight.dequantize()
    # A value within a float's rounding of a midpoint may fall to either side.
    assert (~torch.isclose(found, expected, rtol=1e-5, atol=1e-6)).sum() <= 4
    assert qk.storage_size(layer.weight) < found.nbytes / (3 if scheme[-1] == "8" else 6)


@settings(max_examples=120)
@given(
    scheme=st.sampled_from(SCHEMES),
    rows=st.integers(1, 9),
    columns=st.integers(1, 100),
    size=st.sampled_from([None, -1, 1, 7, 32]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    magnitude=st.sampled_from([0.0, 1e-3, 1.0, 300.0]),
)
@torch.no_grad()
def test_packing_equals_fake_quantization_at_any_shape(
    scheme, rows, columns, size, dtype, magnitude
):
    torch.manual_seed(0)
    layer = nn.Linear(columns, rows, dtype=dtype)
    weight = layer.weight.normal_().mul_(magnitude).clone()
    weight[:, :16] = layer.weight[:, :16] = 0
    options = {"group_size": None if scheme.endswith("fp4") else size}
    fake = qk.fake_quantize(copy.deepcopy(layer), scheme, **options)
    expected = fake.weight_quantizer(fake.weight)
    assert (expected - weight).abs().max() <= weight.abs().max() * 0.26
    assert not expected[:, :16].any()
    assert digest(qk.dequantized_state_dict(fake)["weight"]) == digest(expected)
    for packed in (qk.freeze(fake), qk.quantize(layer, scheme, **options)):
        assert digest(packed.weight.dequantize()) == digest(expected)


@pytest.mark.parametrize("architecture", [LLAMA_BF16, GPT2, CONVNET, T5])
@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_freezing_changes_no_output(scheme, architecture):
    options = {"activations": "int8", "calibrate": architecture.run}
    model = qk.fake_quantize(architecture.build(), scheme, **options)
    expected = architecture.run(model)
    assert not torch.equal(expected, architecture.run(architecture.build()))
    assert torch.equal(architecture.run(pickle.loads(pickle.dumps(model))), expected)
    assert torch.equal(architecture.run(qk.freeze(model)), expected)
    assert torch.equal(architecture.run(pickle.loads(pickle.dumps(model))), expected)
    assert torch.equal(
        architecture.run(qk.quantize(architecture.build(), scheme, **options)), expected
    )


def packed_keys(model):
    named = model.named_parameters(remove_duplicate=False)
    return {key for key, weight in named if isinstance(weight, qk.QuantizedTensor)}


def test_the_head_and_excluded_layers_stay_floats():
    model = qk.quantize(LLAMA.build(), "int8", exclude=["model.layers.0", "mlp", "*[qk]_proj"])
    assert packed_keys(model) == {f"model.layers.1.self_attn.{n}_proj.weight" for n in "vo"}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model = qk.quantize(LLAMA.build(), "int8", include_head=True)
    assert "lm_head.weight" in packed_keys(model)
    assert not model.config.tie_word_embeddings


@pytest.mark.parametrize("verb", [qk.quantize, qk.fake_quantize])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int5"}, "int8, int4, fp8, nf4, mxfp4, nvfp4"),
        ({"scheme": "mxfp4", "group_size": 64}, "groups of 32"),
        ({"group_size": 0}, "must be positive"),
        ({"exclude": ["0", "decoder*"]}, r"'decoder\*' matches no layer"),
        ({"activations": "int8", "calibrate": lambda m: m[0](features())}, "'3.input_quantizer'"),
        ({"activations": "fp8", "calibrate": lambda m: m(features() / 0)}, "0.input_quant.*NaN"),
        ({"spoil": float("nan")}, "'3.weight'.*NaN"),
        ({"spoil": float("-inf"), "scheme": "int4"}, "'3.weight'.*infinite"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(verb, options, message):
    model, options = MLP.build(), {"scheme": "int8"} | options
    model[3].weight.data[5, 7] = options.pop("spoil", 0)
    before = fingerprint(model)
    with pytest.raises(qk.QuantkeepError, match=message):
        verb(model, **options)
    assert fingerprint(model) == before
    assert not model[0]._forward_pre_hooks


def test_a_model_is_quantized_once():
    with pytest.raises(qk.UnsupportedError, match="'0', '3', whose weights are not plain"):
        qk.fake_quantize(qk.quantize(MLP.build(), "int8"), "int8")


def test_a_quantizer_without_a_range_is_named():
    model = qk.fake_quantize(MLP.build(), "int8", activations="int8")
    for use in (MLP.run, qk.freeze):
        with pytest.raises(qk.UsageError, match=r"0\.input_quantizer"):
            use(model)


def calibrated(batches, **options):
    quantizer = qk.TensorQuantizer(**options).eval()
    quantizer.enable_calib()
    for batch in batches:
        assert quantizer(batch) is batch
    quantizer.load_calib_amax()
    return quantizer


def test_calibrators():
    torch.manual_seed(0)
    batches = torch.randn(5, 8, 512) * torch.arange(1, 6).view(5, 1, 1)
    assert calibrated(batches).amax == batches.abs().max()
    assert calibrated(batches, axis=0).amax.equal(batches.abs().amax((0, 2)))
    assert calibrated(batches, axis=-1).amax.equal(batches.abs().amax((0, 1)))
    grouped = batches.view(5, 8, 4, 128)
    assert calibrated(batches, group_size=128).amax.equal(grouped.abs().amax((0, 3)))
    found = calibrated(batches, calibrator="percentile", percentile=99).amax
    assert found.item() == pytest.approx(batches.abs().quantile(0.99).item(), rel=2e-3)
    observer = torch.ao.quantization.MovingAverageMinMaxObserver(0.1)
    list(map(observer, batches))
    found = calibrated(batches, calibrator="moving_average", symmetric=False)
    assert found.amin.item() == pytest.approx(observer.min_val.item())
    assert found.amax.item() == pytest.approx(observer.max_val.item())


def test_gradients_pass_straight_through_inside_the_range():
    quantizer = calibrated([torch.tensor([1.0])])
    ours, theirs = (torch.linspace(-2, 2, 41, requires_grad=True) for _ in range(2))
    expected = torch.fake_quantize_per_tensor_affine(theirs, 1 / 127, 0, -128, 127)
    for output in (found := quantizer(ours), expected):
        output.square().sum().backward()
    torch.testing.assert_close([found, ours.grad], [expected, theirs.grad])
    assert quantizer(torch.tensor([float("nan")])).isnan().all()


def test_switches():
    quantizer = calibrated([features()], calibrator="moving_average").train()
    before = quantizer.amax
    quantizer(features() * 2)
    assert (moved := quantizer.amax) > before
    quantizer(features() / 0)
    quantizer.freeze_range()
    quantizer(features() * 2)
    assert quantizer.amax == moved
    quantizer.disable()
    assert quantizer(inputs := features()) is inputs
    fresh = qk.TensorQuantizer()
    fresh.load_state_dict(quantizer.state_dict())
    assert fresh.amax == moved


@pytest.mark.parametrize("attach", [hooked, cpu_offload])
@pytest.mark.parametrize("first", [True, False])
@torch.no_grad()
def test_accelerate_hooks_may_come_before_or_after(attach, first):
    def fake(model):
        return qk.fake_quantize(model, "int4", activations="int8", calibrate=MLP.run)

    def with_hooks(model):
        return hooked(model) if attach is hooked else cpu_offload(model, "cpu")

    expected = MLP.run(fake(MLP.build()))
    model = fake(with_hooks(MLP.build())) if first else with_hooks(fake(MLP.build()))
    assert torch.equal(MLP.run(model), expected)
    assert torch.equal(MLP.run(qk.freeze(model)), expected)
    qk.save(model, "saved")
    assert torch.equal(MLP.run(qk.load("saved", MLP.build(seed=1))), expected)


@torch.no_grad()
def test_torchs_fused_encoder_runs_the_quantized_layers():
    torch.manual_seed(0)
    model, inputs = nn.TransformerEncoderLayer(128, 4, batch_first=True).eval(), features()[None]
    expected = qk.quantize(copy.deepcopy(model), "int4")(inputs)
    torch.testing.assert_close(qk.fake_quantize(model, "int4")(inputs), expected)


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8", "mxfp4", "nvfp4"])
def test_a_frozen_model_converts_to_compressed_tensors(scheme):
    model = qk.freeze(qk.fake_quantize(LLAMA_BF16.build(), scheme))
    qk.save(model, "source")
    assert not qk.convert("source", "served", to="compressed-tensors").errors
    assert largest_errors(served("served"), qk.dequantized_state_dict(model)) == {}


@pytest.mark.parametrize("architecture", [LLAMA_BF16, GPT2, T5])
@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_the_command_equals_the_function(scheme, architecture):
    architecture.build().save_pretrained("float", max_shard_size="200KB")
    assert main(["quantize", "float", "packed", "--scheme", scheme]) == 0
    found = qk.load("packed")
    expected = qk.quantize(type(found).from_pretrained("float"), scheme)
    assert packed_keys(found) == packed_keys(expected)
    assert [*map(digest, found.state_dict().values())] == [
        *map(digest, expected.state_dict().values())
    ]
    assert torch.equal(architecture.run(found), architecture.run(expected))


@pytest.mark.usefixtures("integration")
def test_from_pretrained_opens_what_the_command_wrote(capsys):
    LLAMA.build().save_pretrained("float")
    call = ["quantize", "float", "packed", "--scheme", "int4", "--group-size", "48"]
    assert main([*call, "--exclude", "mlp"]) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("packed")
    expected = qk.quantize(LLAMA.build(), "int4", group_size=48, exclude="mlp")
    assert torch.equal(LLAMA.run(model), LLAMA.run(expected))
    assert main(["quantize", "packed", "again", "--scheme", "int8"]) == 1
    assert "quantized already" in capsys.readouterr().err
