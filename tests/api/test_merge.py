"""``merge_adapters``. PEFT gives the exact sums, and each library says how it would round them."""

import math
from dataclasses import replace

import diffusers
import peft
import pytest
import torch
import transformers
from accelerate import cpu_offload
from compressed_tensors.offload import offload_module
from safetensors.torch import save_file
from torch import nn
from torchao import quantization as ao

import quantkeep as qk
from quantkeep.cli.main import main
from quantkeep.weights.schemes import SCHEMES
from tests.cases import (
    bitsandbytes,
    builtin,
    cases_of,
    compressed_tensors,
    hqq,
    peft as peft_cases,
    quanto,
    torchao_tensors,
)
from tests.cases.peft import config
from tests.support import digest, fingerprint
from tests.support.architectures import CONVNET, GPT2, LLAMA, MIXTRAL, MLP, features, llama
from tests.support.diffusion import FLUX
from tests.writers.models import language_model, tokenizer

pytestmark = pytest.mark.usefixtures("without_repacking")

SMALL = replace(LLAMA, make=lambda: llama(num_hidden_layers=1))
BF16 = replace(MLP, dtype=torch.bfloat16, run=lambda model: model(features().bfloat16()))


def adapted(model, targets="0|3", size=1.0, **options):
    """The factors are the same over any base, though PEFT rounds its own to the base's dtype."""
    packed = [module for module in model.modules() if "weight_packed" in module._parameters]
    for module in packed:  # PEFT looks for a weight, to learn the device.
        vars(module)["weight"] = torch.empty(0)
    model = peft.get_peft_model(model, config(targets, **options)).eval()
    for module in packed:
        del vars(module)["weight"]
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_" in name and "magnitude" not in name:
            bound = 0.5 * size if "_B" in name else 0.1
            parameter.data = torch.empty(parameter.shape).uniform_(-bound, bound)
    return model


def floats_of(model, architecture):
    twin = architecture.build()
    state = {key: value.clone() for key, value in qk.dequantized_state_dict(model).items()}
    twin.load_state_dict(state, assign=True)
    return twin


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def assert_bare(model):
    assert not [m for m in model.modules() if type(m).__module__.startswith("peft")]
    assert not hasattr(model, "peft_config")


def assert_restores(model, architecture):
    qk.save(model, "merged", durable=False)
    restored = qk.load("merged", architecture.build(seed=2))
    assert fingerprint(restored) == fingerprint(model)
    assert torch.equal(architecture.run(restored), architecture.run(model))


def by_torchao(config):
    return torchao_tensors.quantized(config)


def in_blocks(model, run):
    for layer in (model[0], model[3]):
        weight = ao.Float8Tensor.from_hp(layer.weight, granularity=ao.PerBlock((64, 128)))
        layer.weight = nn.Parameter(weight, requires_grad=False)
    return model


ASYMMETRIC = replace(torchao_tensors.INTX, mapping_type=ao.MappingType.ASYMMETRIC)
PACKED = {
    **{name: (builtin.packed(name), MLP) for name in SCHEMES},
    "int4 in short groups": (builtin.packed("int4", group_size=48), BF16),
    "fp8 with inputs": (builtin.packed("fp8", activations="dynamic"), MLP),
    "torchao int8": (by_torchao(ao.Int8WeightOnlyConfig()), BF16),
    "torchao per tensor": (by_torchao(ao.Int8WeightOnlyConfig(granularity=ao.PerTensor())), MLP),
    "torchao with inputs": (by_torchao(ao.Int8DynamicActivationInt8WeightConfig()), MLP),
    "torchao float8": (by_torchao(ao.Float8WeightOnlyConfig()), MLP),
    "torchao float8 blocks": (in_blocks, MLP),
    "torchao intx": (by_torchao(torchao_tensors.INTX), MLP),
    "torchao asymmetric": (by_torchao(ASYMMETRIC), MLP),
    "torchao int4": (by_torchao(torchao_tensors.int4_cpu()), BF16),
    "torchao nf4": (torchao_tensors.nf4, BF16),
    "torchao mxfp8": (torchao_tensors.mx(torch.float8_e4m3fn), BF16),
    "torchao mxfp4": (torchao_tensors.mx(torch.float4_e2m1fn_x2), BF16),
    "torchao nvfp4": (torchao_tensors.nvfp4(), BF16),
    **{f"quanto {name}": (quanto.quantized(name), MLP) for name in quanto.WEIGHTS},
    "quanto tinygemm": (quanto.quantized("qint4"), BF16),
    "bitsandbytes nf4": (bitsandbytes.quantized(bitsandbytes.NF4), BF16),
    "bitsandbytes double": (bitsandbytes.quantized(bitsandbytes.bnb.nn.LinearFP4), MLP),
    "bitsandbytes int8": (bitsandbytes.quantized(bitsandbytes.INT8, used=True), MLP),
    "hqq 4": (hqq.quantized(4), MLP),
    "hqq 3": (hqq.quantized(3, axis=0, view_as_float=True), MLP),
    **{
        f"compressed-tensors {name}": (compressed_tensors.compressed(name), architecture)
        for name, architecture in [
            *[("W4A16", MLP), ("W4A16_ASYM", MLP), ("W8A16", MLP), ("FP8_BLOCK", MLP)],
            *[("NVFP4A16", BF16), ("MXFP4A16", BF16)],
        ]
    },
}


@pytest.mark.parametrize("name", PACKED)
def test_the_result_is_what_the_library_makes_of_the_merged_floats(name):
    quantize, architecture = PACKED[name]
    base = quantize(architecture.build(), architecture.run)
    twin = adapted(floats_of(base, architecture)).merge_and_unload()
    expected = quantize(twin, architecture.run)
    model = adapted(base)
    report = qk.merge_adapters(model)
    assert type(model) is nn.Sequential
    assert [type(layer) for layer in model] == [type(layer) for layer in expected]
    for key, value in qk.dequantized_state_dict(expected).items():
        assert torch.equal(qk.dequantized_state_dict(model)[key], value), key
    assert {layer.name for layer in report.layers} == {"0.weight", "3.weight"}
    assert torch.equal(architecture.run(model), architecture.run(expected))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_report_gives_the_error_and_the_projection(scheme):
    model = adapted(base := qk.quantize(MLP.build(), scheme), size=0.05)
    layers = [base[0], base[3]]
    updates = [layer.get_delta_weight("default").detach().flatten() for layer in layers]
    before = [layer.weight.dequantize() for layer in layers]
    report = qk.merge_adapters(model)
    changes = [(model[at].weight - old).flatten() for at, old in zip((0, 3), before, strict=True)]
    update, change = torch.cat(updates), torch.cat(changes)
    assert report.lost == pytest.approx(distance(change, update), rel=1e-3)
    assert report.kept == pytest.approx(float(change @ update / (update @ update)), rel=1e-3)
    each = sorted(map(distance, changes, updates), reverse=True)
    assert [layer.lost for layer in report.layers] == pytest.approx(each, rel=1e-3)
    assert f"lost {report.lost:.1%}" in str(report)
    assert_restores(model, MLP)


def test_an_update_below_the_steps_is_reported_as_lost():
    report = qk.merge_adapters(adapted(qk.quantize(MLP.build(), "mxfp4"), size=1e-3))
    assert (report.lost, report.kept) == pytest.approx((1, 0), abs=1e-3)


def test_an_untrained_adapter_moves_nothing():
    base = by_torchao(ao.Int8WeightOnlyConfig())(MLP.build(), None)
    before = digest(base[0].weight)
    report = qk.merge_adapters(model := adapted(base, size=0))
    assert (digest(model[0].weight), report.lost, report.kept) == (before, 0, 1)


ATTENTION, CONV1D = ["q_proj", "v_proj"], ["c_attn", "c_proj"]
STATES = {
    **dict.fromkeys(["builtin-w8a8", "builtin-nf4_convnet"], "conv|fc"),
    **dict.fromkeys(["builtin-fake_per_tensor", "quanto-qint4_hqq"], "0|3"),
    **dict.fromkeys(["builtin-int4_gpt2", "builtin-fake_nvfp4_gpt2"], CONV1D),
    **dict.fromkeys(
        ["bitsandbytes-nf4_gpt2", "bitsandbytes-int8_gpt2"], r".*\.(c_attn|c_proj|wpe)"
    ),
    **dict.fromkeys(["modelopt-int8_gpt2", "modelopt-int4_awq_gpt2_compressed"], CONV1D),
    **dict.fromkeys(["modelopt-nvfp4_compressed", "modelopt-w4a8_sequential"], "0|3"),
    **dict.fromkeys(["modelopt-svdquant", "modelopt-int4_padded"], "0|3"),
    **dict.fromkeys(["bitsandbytes-int8_float_weights", "torchao_qat-base_config"], "0|3"),
    **dict.fromkeys(["hqq-prepared_for_inference", "pretrained-compressed_tensors"], ATTENTION),
    **dict.fromkeys(["compressed_tensors-w4a16_frozen", "modelopt-smoothquant"], ATTENTION),
    "compressed_tensors-w4a16_after_a_forward": ATTENTION,
    "mixtures-four_libraries": [*ATTENTION, "up_proj"],
}


def state(name):
    return cases_of(name.partition("-")[0])[name]


@pytest.mark.filterwarnings("ignore:Floats cannot hold")
@pytest.mark.parametrize("name", STATES)
def test_other_states_keep_their_schemes_and_nearly_all_of_a_large_update(name):
    case = state(name)
    base = case.build()
    qk.save(base, "base", durable=False)
    before = {key: value.clone() for key, value in qk.dequantized_state_dict(base).items()}
    twin = adapted(floats_of(base, case.architecture), STATES[name])
    exact = twin.merge_and_unload().state_dict()
    report = qk.merge_adapters(model := adapted(base, STATES[name]))
    assert_bare(model)
    after = qk.dequantized_state_dict(model)
    assert {x.name for x in report.layers} == {k for k in exact if not exact[k].equal(before[k])}
    for layer in report.layers:
        change, update = (found[layer.name] - before[layer.name] for found in (after, exact))
        assert layer.lost == pytest.approx(distance(change, update), abs=0.01)
        assert layer.kept == pytest.approx(1, abs=0.1)
    assert_restores(model, case.architecture)
    schemes = [{x.name: x.scheme for x in qk.inspect(path).layers} for path in ("base", "merged")]
    assert schemes[0] == schemes[1]


@pytest.mark.filterwarnings("ignore:Floats cannot hold")
@pytest.mark.parametrize("name", ["bitsandbytes-nf4_gpt2", "modelopt-int8_gpt2"])
def test_a_float_export_turns_the_update_of_a_linear_layer_that_was_a_conv1d(name):
    base = state(name).build()
    expected = adapted(floats_of(base, GPT2), CONV1D).merge_and_unload().state_dict()
    torch.testing.assert_close(dict(qk.dequantized_state_dict(adapted(base, CONV1D))), expected)


@pytest.mark.parametrize(
    "name", ["nf4", "bitsandbytes_int8", "torchao_int8_pretrained", "hqq_4bit"]
)
def test_where_peft_can_merge_it_gives_the_same(name):
    case = state(f"peft-{name}")
    model, expected = case.build().eval(), case.build().merge_and_unload().eval()
    qk.merge_adapters(model)
    assert torch.equal(LLAMA.run(model), LLAMA.run(expected))


@pytest.mark.parametrize(
    "name", ["several_adapters", "dora_merged", "dora_injected_convnet", "on_a_parameter", "gpt2"]
)
def test_float_layers_take_the_exact_sum(name):
    case = state(f"peft-{name}")
    model = case.build()
    outputs, expected = case.architecture.run(model), peft_cases.float_weights(model)
    assert qk.merge_adapters(model).lost < 1e-5
    assert_bare(model)
    assert all(torch.equal(model.state_dict()[key], value) for key, value in expected.items())
    torch.testing.assert_close(case.architecture.run(model), outputs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True, "use_rslora": True}])
def test_dora_and_biases_over_packed_weights(options):
    model = adapted(qk.quantize(CONVNET.build(), "int8"), ["conv", "fc"], **options)
    expected = CONVNET.run(model)
    qk.merge_adapters(model)
    assert distance(CONVNET.run(model), expected) < 0.02


def test_a_fake_quantized_convolution_takes_float_factors():
    model = adapted(qk.fake_quantize(CONVNET.build(), "int8"), ["conv"])
    assert type(model.conv.lora_A["default"]) is nn.Conv2d
    expected = CONVNET.run(model)
    qk.merge_adapters(model)
    assert distance(CONVNET.run(model), expected) < 0.02


def test_an_adapter_on_a_stack_of_experts():
    names = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    base = qk.quantize(MIXTRAL.build(), "int8")
    twin = adapted(floats_of(base, MIXTRAL), [], target_parameters=names).merge_and_unload()
    qk.merge_adapters(model := adapted(base, [], target_parameters=names))
    expected = qk.quantize(twin, "int8").model.layers[0].mlp.experts
    for name, stack in model.model.layers[0].mlp.experts.named_parameters():
        assert digest(stack) == digest(getattr(expected, name))


@pytest.mark.parametrize("size", [1e-3, 30])
@pytest.mark.parametrize("quantize", [qk.quantize, qk.fake_quantize])
def test_fused_layers_go_on_sharing_their_global_scale(quantize, size):
    base = quantize(SMALL.build(), "nvfp4")
    key = "model.layers.0.self_attn.k_proj.weight"
    before = qk.dequantized_state_dict(base)[key]
    report = qk.merge_adapters(model := adapted(base, ["q_proj"], size))
    assert report.lost < (0.15 if size > 1 else math.inf)
    assert torch.equal(qk.dequantized_state_dict(model)[key], before)
    qk.save(model, "merged", durable=False)
    assert not qk.convert("merged", "served", to="compressed-tensors").losses
    state = qk.load_state_dict("served")
    scales = (state[f"model.layers.0.self_attn.{x}_proj.weight_global_scale"] for x in "qkv")
    assert len(set(map(float, scales))) == 1


def test_a_tied_head_parts_from_its_embedding():
    model = adapted(qk.quantize(SMALL.build(), "int8"), ["lm_head"])
    expected = SMALL.run(model)
    qk.merge_adapters(model)
    assert not model.config.tie_word_embeddings
    torch.testing.assert_close(SMALL.run(model), expected)


def test_save_pretrained_then_writes_the_model_and_no_adapter(integration, tmp_path):
    model = qk.quantize(SMALL.build(), "int8")
    model.add_adapter(config())
    model.add_adapter(config(["k_proj"]), "other")
    model.set_adapter("default")
    report = qk.merge_adapters(model)
    assert (report.merged, report.dropped) == (("default",), ("other",))
    model.save_pretrained("merged")
    assert not list(tmp_path.rglob("adapter*"))
    assert torch.equal(SMALL.run(type(model).from_pretrained("merged")), SMALL.run(model))


@pytest.mark.parametrize("name", ["fp8", "torchao int8", "quanto qint8"])
def test_a_diffusers_pipeline_with_weighted_adapters(name):
    model = PACKED[name][0](FLUX.build(), FLUX.run)
    plain = FLUX.run(model)
    for adapter in ("style", "subject"):
        model.add_adapter(config(["to_q", "to_v", "proj_out"]), adapter)
    model.set_adapters(["style", "subject"], [0.3, 0.9])
    expected = FLUX.run(model.eval())
    pipeline = diffusers.FluxPipeline(None, None, None, None, None, None, model)
    report = qk.merge_adapters(pipeline)
    assert report.layers[0].name.startswith("transformer.")
    assert_bare(model)
    assert distance(FLUX.run(model) - plain, expected - plain) < 0.08
    assert_restores(model, FLUX)


CPU = torch.device("cpu")
HOOKS = {
    "leaves": lambda model: model.enable_group_offload(CPU, offload_type="leaf_level"),
    "blocks": lambda model: model.enable_group_offload(CPU, num_blocks_per_group=1),
    "casting": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
}


@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("scheme", [None, "int8"])
@torch.no_grad()
def test_under_the_hooks_of_diffusers(scheme, hooks):
    model = qk.quantize(FLUX.build(), scheme) if scheme else FLUX.build()
    model.add_adapter(config(["to_q", "to_v", "proj_out"]))
    HOOKS[hooks](model.eval())
    expected = FLUX.run(model)
    model.disable_adapters()
    plain = FLUX.run(model)
    model.enable_adapters()
    qk.merge_adapters(model)
    assert_bare(model)
    assert distance(FLUX.run(model) - plain, expected - plain) < 0.1
    assert_restores(model, FLUX)


def test_casts_kernels_hooks_and_compiling_stay():
    base = qk.use_packed_kernels(qk.quantize(BF16.build(), "int4").float())
    kind, calls = type(base[0].weight), []
    model = adapted(base)
    base[0].register_forward_hook(lambda *_: calls.append(1))
    expected = MLP.run(model)
    qk.merge_adapters(compiled := torch.compile(model, backend="eager"))
    assert (type(model[0].weight), model[0].weight.dtype) == (kind, torch.float32)
    assert_bare(compiled)
    assert distance(MLP.run(model), expected) < 0.2
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("compressed-tensors W4A16", "int4 g128"),
        ("bitsandbytes nf4", "nf4 g64"),
        ("torchao per tensor", "int8 per-tensor"),
        ("torchao nvfp4", "nvfp4 g16"),
    ],
)
def test_a_portable_weight_takes_the_built_in_scheme_of_its_kind(name, scheme):
    quantize, architecture = PACKED[name]
    qk.save(quantize(architecture.build(), architecture.run), "base", durable=False)
    model = adapted(qk.load("base", architecture.build(), portable=True))
    expected = architecture.run(model)
    assert {x.name: x.scheme for x in qk.merge_adapters(model).layers}["3.weight"] == scheme
    assert distance(architecture.run(model), expected) < 0.25


@pytest.mark.parametrize("scheme", ["q4_0", "q8_0"])
def test_a_gguf_file_takes_an_adapter_and_is_written_again_exactly(scheme):
    base = qk.quantize(language_model("llama", torch.float32), scheme)
    qk.save(base, "base", tokenizer=tokenizer(), durable=False)
    qk.convert("base", "base.gguf", to="gguf")
    model = qk.load("base.gguf", language_model("llama", torch.float32), portable=True)
    for each in (base := adapted(base, ATTENTION), model := adapted(model, ATTENTION)):
        qk.merge_adapters(each)
    assert digest(model.model.layers[0].self_attn.q_proj.weight) == digest(
        base.model.layers[0].self_attn.q_proj.weight
    )
    qk.save(model, "merged", tokenizer=tokenizer(), durable=False)
    assert not qk.convert("merged", "merged.gguf", to="gguf").losses


def test_experts_that_were_quantized_from_file_to_file():
    MIXTRAL.build().save_pretrained("float")
    assert main(["quantize", "float", "packed", "--scheme", "nvfp4"]) == 0
    model = adapted(qk.load("packed"), [], target_parameters=["mlp.experts.gate_up_proj"])
    report = qk.merge_adapters(model)
    assert ({layer.scheme for layer in report.layers}, report.lost < 0.2) == ({"nvfp4 g16"}, True)
    assert_restores(model, MIXTRAL)


def test_portable_experts_that_lie_transposed():
    gpt_oss = transformers.GptOssConfig(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1, head_dim=16,
        num_attention_heads=4, num_key_value_heads=2, num_local_experts=2, num_experts_per_tok=1,
    )  # fmt: skip
    floats = transformers.GptOssForCausalLM(gpt_oss).bfloat16()
    state = floats.state_dict()
    for key in [key for key in state if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = state.pop(key).shape
        grid = (experts, outputs, inputs // 32)
        state[f"{key}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        state[f"{key}_scales"] = torch.full(grid, 118, dtype=torch.uint8)
    gpt_oss.quantization_config = {"quant_method": "mxfp4"}
    gpt_oss.architectures = ["GptOssForCausalLM"]
    gpt_oss.save_pretrained("base")
    save_file(state, "base/model.safetensors")
    model = qk.load("base", portable=True)
    report = qk.merge_adapters(adapted(model, [], target_parameters=["mlp.experts.down_proj"]))
    assert ([layer.scheme for layer in report.layers], report.lost < 0.2) == (["mxfp4 g32"], True)


def test_a_peft_model_inside_another_module():
    outer = nn.ModuleDict({"inner": adapted(qk.quantize(SMALL.build(), "int8"), ["lm_head"])})
    assert [layer.name for layer in qk.merge_adapters(outer).layers] == ["inner.lm_head.weight"]
    assert_bare(outer)
    assert not outer.inner.config.tie_word_embeddings


def test_a_failure_leaves_offloading_caches_alone():
    model = adapted(base := compressed_tensors.frozen("W8A16")(MLP.build(), None))
    for layer in (base[0], base[3]):
        offload_module(layer.base_layer, "cpu", "cpu")
    before = base[0].weight.clone()
    base[3].lora_B["default"].weight.data[0, 0] = math.nan
    with pytest.raises(qk.UnsupportedError, match="NaN"):
        qk.merge_adapters(model)
    assert torch.equal(base[0].weight, before)
    base[3].lora_B["default"].weight.data[0, 0] = 0
    assert qk.merge_adapters(model).lost < 0.05


def test_calibrated_layers_are_named():
    model = adapted(qk.quantize(MLP.build(), "int8", activations="int8", calibrate=MLP.run), ["3"])
    assert qk.merge_adapters(model).calibrated == ("3",)


@pytest.mark.parametrize(
    "name",
    [
        *["int4", "torchao int8", "quanto qint4", "bitsandbytes int8", "bitsandbytes nf4"],
        *["hqq 4", "compressed-tensors W8A16", "modelopt-nvfp4_compressed", "modelopt-int8_mse"],
    ],
)
def test_a_failure_in_the_last_layer_changes_nothing(name):
    quantize, architecture = PACKED.get(name) or (state(name).quantize, MLP)
    model = adapted(quantize(architecture.build(), architecture.run))
    expected, factor = architecture.run(model), model.get_base_model()[3].lora_B["default"].weight
    sound, before = factor.data, fingerprint(model)
    factor.data = torch.full_like(sound, math.nan)
    with pytest.raises(qk.UnsupportedError, match=r"module '3'.*NaN"):
        qk.merge_adapters(model)
    factor.data = sound
    assert fingerprint(model) == before
    assert torch.equal(architecture.run(model), expected)


ACTIVATED = {"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"}


def packed():
    return qk.quantize(MLP.build(), "int8")


def portable_2_bits():
    qk.save(hqq.quantized(2)(MLP.build(), None), "base", durable=False)
    return adapted(qk.load("base", MLP.build(), portable=True))


def shared():
    layer = qk.quantize(nn.Linear(64, 64), "int8")
    return adapted(nn.Sequential(layer, nn.Sequential(layer)), ["0"])


def patched():
    model = adapted(packed())
    model.get_base_model()[3].forward = lambda x: x
    return model


def merged_in_name():
    model = adapted(quanto.quantized("qint8")(MLP.build(), None))
    model.merge_adapter()
    return model


def disabled():
    model = adapted(packed())
    model.base_model.disable_adapter_layers()
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (packed, "no active LoRA"),
        (disabled, "no active LoRA"),
        (lambda: peft.get_peft_model(packed(), peft.LoHaConfig(target_modules=["0"])), "LOHA"),
        (lambda: adapted(nn.Sequential(nn.MultiheadAttention(8, 2)), ["0"]), "MultiheadAttention"),
        (lambda: cpu_offload(adapted(packed()), "cpu"), "offloaded"),
        (lambda: adapted(SMALL.build(), ATTENTION, **ACTIVATED), "ALoraLinearVariant"),
        (portable_2_bits, "no built-in scheme"),
        (shared, "runs elsewhere"),
        (patched, "patched"),
        (merged_in_name, "unmerge_adapter"),
    ],
)
def test_refusals_leave_the_model_alone(make, cause):
    model = make()
    before = fingerprint(model)
    with pytest.raises(qk.QuantkeepError, match=cause):
        qk.merge_adapters(model)
    assert fingerprint(model) == before
