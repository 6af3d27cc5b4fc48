"""What lies over a forward: a trainer's patch, diffusers' hooks and accelerate's offloading."""

import copy
import functools
import types

import accelerate
import modelopt.torch.quantization as mtq
import peft
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from diffusers.training_utils import cast_training_params
from optimum import quanto
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

import quantkeep as qk
from tests.support import files_of, fingerprint
from tests.support.diffusion import FLUX, noise

FP8 = torch.float8_e4m3fn


def with_quanto(model):
    quanto.quantize(model, weights="qfloat8")
    quanto.freeze(model)
    return model


def unfrozen(model):
    quanto.quantize(model, weights="qint4")  # Not frozen, so the float class would not round.
    return model


def with_torchao(model):
    quantize_(model, Int8WeightOnlyConfig())
    return model


def with_modelopt(model):
    return mtq.quantize(model, copy.deepcopy(mtq.INT8_DEFAULT_CFG), run)


def with_lora(model):
    config = peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False)
    model.add_adapter(config)
    return model


def small(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)).eval()


def run(model):
    return model(noise(4, 32))


def assert_equal(first, second):
    assert first.keys() == second.keys()
    assert [key for key in first if not torch.equal(first[key], second[key])] == []


class Kohya(nn.Module):
    def __init__(self, layer, seed=2):
        super().__init__()
        torch.manual_seed(seed)
        self.down, self.up = nn.Linear(32, 2), nn.Linear(2, 32)
        self.org_module, self.org_forward = [layer], layer.forward
        layer.forward = self.forward

    def forward(self, x):
        return self.org_forward(x) + self.up(self.down(x))


def in_a_closure(layer):
    original = layer.forward
    layer.forward = lambda x: original(x) * 2


def _shifted(original, x):
    return original(x) + 1


def in_a_partial(layer):
    layer.forward = functools.partial(_shifted, layer.forward)


def twice(layer):
    Kohya(layer), Kohya(layer, seed=3)


def over_accelerate(layer):
    Kohya(add_hook_to_module(layer, AlignDevicesHook()))


def under_accelerate(layer):
    Kohya(layer)
    add_hook_to_module(layer, AlignDevicesHook())


def without_the_original(layer):
    layer.forward = types.MethodType(lambda self, x: x + self.bias, layer)


PATCHES = [Kohya, in_a_closure, in_a_partial, twice, over_accelerate, under_accelerate]
REBUILDING = [with_quanto, unfrozen, with_modelopt, lambda x: qk.fake_quantize(x, "int4")]


@pytest.mark.parametrize(
    ("quantize", "patch"),
    [(unfrozen, patch) for patch in (*PATCHES[1:], without_the_original)]
    + [(quantize, Kohya) for quantize in REBUILDING],
)
@pytest.mark.parametrize("is_quantized", [False, True], ids=["float", "quantized"])
def test_a_patch_on_a_rebuilt_layer_is_named_and_stays_in_force(quantize, patch, is_quantized):
    patch((saved := quantize(small()))[0])
    qk.save(saved, "saved")
    with pytest.raises(qk.ModelMismatchError, match="'0' lacks 'forward'"):
        qk.load("saved", small(1))
    skeleton = quantize(small(1)) if is_quantized else small(1)
    patch(skeleton[0])
    model = qk.load("saved", skeleton)
    assert fingerprint(model) == fingerprint(saved)
    assert torch.equal(run(model), run(saved))
    qk.save(model, "again")
    assert files_of("again") == files_of("saved")


def test_a_patch_that_only_the_skeleton_has_stays_and_outlasts_a_failure():
    qk.save(saved := unfrozen(small()), "saved")
    Kohya((skeleton := small(1))[0])
    before = run(skeleton.append(nn.Identity()))
    with pytest.raises(qk.ModelMismatchError):
        qk.load("saved", skeleton)
    assert torch.equal(run(skeleton), before)
    Kohya(saved[0])
    assert torch.equal(run(qk.load("saved", skeleton[:3])), run(saved))


class Hiding:
    __slots__ = ("original",)

    def __call__(self, x):
        return self.original(x)


def test_a_patch_that_cannot_be_followed_is_refused():
    qk.save(unfrozen(small()), "saved")
    skeleton, patch = small(1), Hiding()
    patch.original, skeleton[0].forward = skeleton[0].forward, patch
    with pytest.raises(qk.UnsupportedError, match=r"'0' is patched.*that of a Linear"):
        qk.load("saved", skeleton)
    assert torch.equal(run(skeleton), run(small(1)))


@pytest.mark.parametrize("quantize", [with_quanto, with_torchao, lambda x: qk.quantize(x, "int8")])
def test_exports_give_the_base_and_dequantizing_keeps_the_patch(quantize):
    expected = dict(qk.dequantized_state_dict(model := quantize(small())))
    Kohya(model[0])
    before = run(model)
    with qk.dequantize_on_save(model):
        assert_equal(model.state_dict(), expected)
    with pytest.warns(qk.QuantkeepWarning, match="'0' is patched"):
        qk.save(model, "floats", dequantize=True)
    assert_equal(qk.load_state_dict("floats"), expected)
    assert type(qk.dequantize(model)[0]) is nn.Linear
    torch.testing.assert_close(run(model), before)


def test_one_parameter_is_dequantized_under_a_patch():
    Kohya((model := with_quanto(small()))[0])
    before = run(model)
    assert qk.dequantize_parameter(model, "0.weight")
    assert type(model[0].weight) is nn.Parameter
    torch.testing.assert_close(run(model), before)


def test_fake_quantizing_and_freezing_reach_under_a_patch():
    Kohya((early := small())[0])
    Kohya((late := qk.fake_quantize(small(), "int4"))[0])
    assert torch.equal(run(qk.fake_quantize(early, "int4")), expected := run(late))
    assert torch.equal(run(qk.freeze(late)), expected)


def test_a_network_of_patches_saves_alone():
    first, second = with_quanto(small()), with_quanto(small())
    qk.save(nn.ModuleList([Kohya(first[0])]), "network")
    assert len(qk.load_state_dict("network")) == 4
    qk.load("network", nn.ModuleList([Kohya(second[0], seed=3)]))
    assert torch.equal(run(second), run(first))


def by_leaves(model):
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")


def by_blocks(model):
    model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)


def sequentially(model):
    accelerate.cpu_offload(model, "cpu")


def fp8(model):
    return qk.quantize(model, "fp8")


@pytest.mark.parametrize(
    ("quantize", "offload"),
    [
        (with_quanto, by_leaves),
        (with_quanto, by_blocks),
        (lambda model: with_lora(with_quanto(model)), by_leaves),
        (with_torchao, by_leaves),
        (with_torchao, sequentially),
        (fp8, by_leaves),
        (fp8, sequentially),
        (lambda model: with_lora(fp8(model)), sequentially),
    ],
)
@torch.no_grad()
def test_offloading_changes_no_save_and_no_export(quantize, offload):
    expected = FLUX.run(model := quantize(FLUX.build()))
    qk.save(model, "floats", dequantize=True)
    offload(model)
    assert torch.equal(FLUX.run(model), expected)
    qk.save(model, "saved")
    assert torch.equal(FLUX.run(qk.load("saved")), expected)
    qk.save(model, "again", dequantize=True)
    assert files_of("again") == files_of("floats")
    assert torch.equal(FLUX.run(model), expected)


def test_a_skeletons_offloading_hooks_stay_on_rebuilt_layers():
    qk.save(saved := unfrozen(FLUX.build()), "saved")
    by_leaves(skeleton := FLUX.build(seed=1))
    layer = qk.load("saved", skeleton).x_embedder
    assert layer._diffusers_hook.get_hook("group_offloading").group.modules == [layer]
    assert torch.equal(FLUX.run(skeleton), FLUX.run(saved))


def cast(model, storage=FP8):
    model.enable_layerwise_casting(storage, torch.float32)
    return model


def cast_under_a_lora(model):
    """As diffusers' trainers do it, who keep their LoRA wide."""
    cast_training_params(with_lora(cast(model)))
    return model


@pytest.mark.parametrize(
    "prepare",
    [
        cast,
        lambda model: cast(with_lora(model)),
        cast_under_a_lora,
        lambda model: cast(with_lora(qk.quantize(model, "int4"))),
    ],
)
@torch.no_grad()
def test_layerwise_casting_comes_back_and_exports_what_it_computes(prepare):
    model = prepare(FLUX.build())
    expected = FLUX.run(model)
    qk.save(model, "saved")
    loaded = qk.load("saved")
    assert fingerprint(loaded) == fingerprint(model)
    assert torch.equal(FLUX.run(loaded), expected)
    assert loaded.transformer_blocks[0].attn.to_k.weight.dtype == FP8
    qk.save(loaded, "again")
    assert files_of("again") == files_of("saved")
    qk.save(model, "floats", dequantize=True)
    qk.convert("saved", "converted", to="float")
    assert {x.dtype for x in qk.load_state_dict("floats").values()} == {torch.float32}
    others = qk.load("floats"), qk.load("converted"), qk.load("saved", portable=True)
    for other in (*others, qk.dequantize(model), model):  # Its second forward must not differ.
        torch.testing.assert_close(FLUX.run(other), expected)


@pytest.mark.parametrize("hook", [by_leaves, by_blocks, cast])
def test_a_lora_trains_over_packed_weights_under_hooks(hook):
    def gradients(hook):
        with_lora(model := qk.quantize(FLUX.build(), "int4"))
        hook(model)
        FLUX.run(model).square().sum().backward()
        return [x.grad for x in model.parameters() if x.requires_grad]

    found, expected = gradients(hook), gradients(lambda model: None)
    assert len(found) == len(expected) > 0
    assert all(x.abs().sum() > 0 for x in found)
    if hook is not cast:
        assert all(map(torch.equal, found, expected))


@torch.no_grad()
def assert_every_float_route_agrees(model):
    expected = FLUX.run(model)
    qk.save(model, "saved")
    qk.save(model, "floats", dequantize=True)
    qk.convert("saved", "converted", to="float")
    qk.save(portable := qk.load("saved", portable=True), "again")
    for other in (portable, *map(qk.load, ("floats", "converted", "again")), qk.dequantize(model)):
        torch.testing.assert_close(FLUX.run(other), expected)


STORAGE = pytest.mark.parametrize("storage", [FP8, torch.bfloat16], ids=str)


@STORAGE
@pytest.mark.parametrize("scheme", ["quanto", "int8", "int4", "nvfp4"])
def test_a_fake_quantized_layer_rounds_what_the_hook_has_cast(scheme, storage):
    prepare = unfrozen if scheme == "quanto" else functools.partial(qk.fake_quantize, scheme=scheme)
    assert_every_float_route_agrees(cast(prepare(FLUX.build()), storage))


@pytest.mark.parametrize("cast_first", [False, True])
def test_packed_weights_that_rest_in_bfloat16(cast_first):
    steps = functools.partial(qk.quantize, scheme="nf4"), lambda x: cast(x, torch.bfloat16)
    first, second = steps[::-1] if cast_first else steps
    assert_every_float_route_agrees(second(first(FLUX.build())))


@STORAGE
@torch.no_grad()
def test_freezing_under_casting_keeps_the_outputs(storage):
    expected = FLUX.run(model := cast(qk.fake_quantize(FLUX.build(), "int4"), storage))
    assert torch.equal(FLUX.run(qk.freeze(model)), expected)


def with_torchao_qat(model):
    weights = IntxFakeQuantizeConfig(torch.int4, "per_channel")
    quantize_(model, QATConfig(weight_config=weights, step="prepare"))
    return model


def with_modelopt_weights(model):
    return mtq.quantize(model, copy.deepcopy(mtq.INT8_WEIGHT_ONLY_CFG), FLUX.run)


@STORAGE
@pytest.mark.parametrize("prepare", [with_torchao_qat, with_modelopt_weights])
@torch.no_grad()
def test_other_fake_quantizers_export_once_the_model_is_wide(prepare, storage):
    expected = FLUX.run(model := cast(prepare(FLUX.build()), storage))
    qk.save(model, "saved")
    with pytest.raises(qk.UnsupportedError, match=f"rests in {storage}. Cast the model"):
        qk.save(model, "floats", dequantize=True)
    with pytest.raises(qk.UnsupportedError, match=r"linear_1\.weight"):
        qk.load("saved", portable=True)
    qk.save(qk.load("saved").to(torch.float32), "floats", dequantize=True)
    torch.testing.assert_close(FLUX.run(qk.load("floats")), expected)
