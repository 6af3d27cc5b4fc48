"""Code that only a skeleton can supply, and diffusers' switches."""

from functools import partial

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.state import AcceleratorState
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models.attention_processor import AttnProcessor
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from optimum import quanto
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import quantkeep as qk
from tests.support import files_of
from tests.support.architectures import LLAMA, MLP
from tests.support.diffusion import FLUX, UNET


def frozen(model):
    quanto.quantize(model, weights="qint8")
    quanto.freeze(model)
    return model


def hooked(model):
    model.model.layers[1].register_forward_hook(lambda module, args, out: out * 2 + 1)
    return model


def halve(module, query, key, value, *args, **kwargs):
    return sdpa_attention_forward(module, query, key, value / 2, *args, **kwargs)


def halved(model):
    AttentionInterface.register("halved", halve)
    model.set_attn_implementation("halved")
    return model


class Lora(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.org_forward, layer.forward = layer.forward, self.forward

    def forward(self, x):
        return self.org_forward(x) + x


def patched(model):
    Lora(model.transformer_blocks[0].attn.to_v)
    return model


class Doubling(FluxAttnProcessor):
    def __call__(self, attn, hidden_states, *args, **kwargs):
        return super().__call__(attn, hidden_states * 2, *args, **kwargs)


def doubling(model):
    model.set_attn_processor(Doubling())
    return model


def skipping(model):
    apply_layer_skip(model, LayerSkipConfig([0], "transformer_blocks"))
    return model


def aligned(module):
    add_hook_to_module(module, AlignDevicesHook())


def int8(model):
    return qk.quantize(model, "int8")


@pytest.mark.parametrize(
    ("architecture", "quantize", "change", "name"),
    [
        (LLAMA, frozen, hooked, r"'model\.layers\.1' lacks the forward hook \(<lambda>"),
        (LLAMA, frozen, halved, r"lacks the attention function \(halved"),
        (FLUX, int8, patched, r"to_v' lacks 'forward' \(Lora\.forward\)"),
        (FLUX, frozen, doubling, "as 'processor' where Doubling was saved"),
        (FLUX, frozen, skipping, "lacks the diffusers hook .TransformerBlockSkipHook"),
    ],
    ids=["hook", "attention", "forward", "processor", "skipping"],
)
def test_code_is_named_and_a_skeleton_must_supply_it(architecture, quantize, change, name):
    saved = change(quantize(architecture.build()))
    qk.save(saved, "saved")
    for skeleton in (None, architecture.build(seed=1)):
        with pytest.raises(qk.ModelMismatchError, match=f"^saved .*{name}.*strict=False"):
            qk.load("saved", skeleton)
    with pytest.warns(qk.QuantkeepWarning, match=name):
        qk.load("saved", strict=False)
    model = qk.load("saved", change(architecture.build(seed=1)))
    assert torch.equal(architecture.run(model), architecture.run(saved))
    qk.save(model, "again")
    assert files_of("again") == files_of("saved")


def test_from_pretrained_only_warns_of_hooks(integration):
    hooked(frozen(LLAMA.build())).save_pretrained("saved")
    with pytest.warns(qk.QuantkeepWarning, match="forward hook"):
        type(LLAMA.build()).from_pretrained("saved")


def test_a_patch_is_found_over_and_under_accelerates_hook():
    for at, steps in enumerate([(Lora, aligned), (aligned, Lora)]):
        model = MLP.build()
        for step in steps:
            step(model[2])
        qk.save(model, str(at))
        with pytest.raises(qk.ModelMismatchError, match="'2' lacks 'forward'"):
            qk.load(str(at), MLP.build())


def test_an_export_says_that_it_leaves_a_patch_out():
    model = patched(int8(FLUX.build()))
    qk.save(model, "saved")
    with pytest.warns(qk.QuantkeepWarning, match="to_v' is patched.*base's floats"):
        qk.save(model, "floats", dequantize=True)
    with pytest.warns(qk.QuantkeepWarning, match="to_v' is patched.*base's floats"):
        qk.convert("saved", "converted", to="float")


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ("relu", "gelu"),
        (lambda x: x * 2, lambda x: x + 2),
        (partial(nn.functional.elu, alpha=2.0), partial(nn.functional.elu, alpha=3.0)),
    ],
)
def test_another_activation_is_refused(saved, other):
    qk.save(nn.TransformerEncoderLayer(64, 4, 64, activation=saved), "saved")
    qk.load("saved", nn.TransformerEncoderLayer(64, 4, 64, activation=saved))
    with pytest.raises(qk.ModelMismatchError, match="as 'activation' where"):
        qk.load("saved", nn.TransformerEncoderLayer(64, 4, 64, activation=other))


SEEN = {"all": []}


class Recorder:
    calls = 0

    def __call__(self, module, args, out):
        self.calls += 1
        self.last = out.detach()


def record(name, module, args, out):
    SEEN[name] = out[0] if isinstance(out, tuple) else out
    return out


def need_grad(module, args, out):
    out.requires_grad_(True)


def zero(module, args, out):
    out[:, 0] = 0


def shift(module, args, out):
    hidden = out[0]
    hidden += 1


def scale(module, args, out):
    out.mul_(2)


def delegate(module, args, out):
    shift(module, args, out)


def replace(module, args, out):
    out = out + 1
    SEEN["last"] = out
    return out


@pytest.mark.parametrize(
    "hook",
    [
        lambda module, args, out: SEEN["all"].append(out.abs().max()),
        lambda module, args, out: SEEN.update(last=out),
        lambda module, args, out: print(out.shape),
        *(Recorder(), partial(record, "x"), need_grad),
    ],
)
def test_a_hook_that_only_watches_is_not_needed(hook):
    qk.save(model := MLP.build(), "bare")
    model[0].register_forward_hook(hook)
    qk.save(model, "saved")
    assert files_of("saved") == files_of("bare")


@pytest.mark.parametrize(
    "hook",
    [
        lambda module, args, out: SEEN["all"].append(out) or out.neg(),
        lambda module, args, out, other=1: other,
        *(zero, shift, scale, delegate, replace),
    ],
)
def test_a_hook_that_may_change_the_output_is_needed(hook):
    model = MLP.build()
    model[0].register_forward_hook(hook)
    qk.save(model, "saved")
    with pytest.raises(qk.ModelMismatchError, match="'0' lacks the forward hook"):
        qk.load("saved", MLP.build())


@pytest.mark.parametrize("lora", [False, True])
def test_mixed_precision_and_compiling_are_no_patches(lora):
    model = frozen(LLAMA.build())
    mlp = model.model.layers[0].mlp
    mlp.forward = torch.compile(mlp.forward, backend="eager")
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    qk.save(model, "bare")
    try:
        model = Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    qk.save(model, "saved")
    assert files_of("saved") == files_of("bare")
    qk.load("saved")


@pytest.mark.parametrize(
    ("architecture", "switch"),
    [
        (UNET, lambda model: model.enable_freeu(0.9, 0.2, 1.3, 1.4)),
        (UNET, lambda model: model.set_attn_processor(AttnProcessor())),
        (UNET, lambda model: model.fuse_qkv_projections()),
        (FLUX, lambda model: model.fuse_qkv_projections()),
        (FLUX, lambda model: model.enable_gradient_checkpointing()),
    ],
    ids=["freeu", "processor", "fused unet", "fused flux", "checkpointing"],
)
def test_the_switches_of_diffusers_come_back(architecture, switch):
    def switches(model):
        return model.is_gradient_checkpointing, [*map(type, model.attn_processors.values())]

    switch(saved := architecture.build())
    qk.save(int8(saved), "saved")
    for model in (qk.load("saved"), qk.load("saved", architecture.build(seed=1))):
        assert torch.equal(architecture.run(model), architecture.run(saved))
        assert switches(model) == switches(saved)
