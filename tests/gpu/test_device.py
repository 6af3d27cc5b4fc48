import gc
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import quantkeep as qk
from tests.gpu.states import ABSENT, LAYERS, STATES, build, run, skeleton
from tests.support import fingerprint

each_state = pytest.mark.parametrize("name", STATES)
KINDS = ("llama", "mixtral", "gpt2")
HALF_ON_DEVICE = {
    "tie on the device": ("second",),
    "head spilled": ("first", "head"),
    "embedding spilled": ("embed", "second"),
}


def saved(name, device):
    model = build(name, device)
    qk.save(model, "saved", durable=False)
    return model


def close(actual, expected):
    """Another device's kernels round differently. A lost scale is wrong by far more than this."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    return (actual - expected).norm() < 0.02 * expected.norm()


@contextmanager
def never_waiting(device):
    if device.type == "standin":
        before = torch.standin.transfers.value
        yield
        assert torch.standin.transfers.value == before
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_state
@pytest.mark.parametrize("start", ["device", "meta", "cpu", "quantized"])
def test_a_state_restores_exactly_on_the_device(name, start, device):
    model = saved(name, device)
    into = skeleton(name, device if start in ("device", "quantized") else start)
    into = qk.load("saved", into) if start == "quantized" else into
    again = qk.load("saved", into, device=device if start in ("meta", "cpu") else None)
    assert {tensor.device for tensor in (*again.parameters(), *again.buffers())} == {device}
    assert fingerprint(again) == fingerprint(model)
    assert torch.equal(run(again), run(model))


@each_state
def test_floats_are_the_same_on_the_device_and_from_the_files(name, device):
    model = saved(name, device)
    with warnings.catch_warnings(action="ignore"):
        floats = dict(qk.dequantized_state_dict(model))
        qk.save(model, "exported", dequantize=True)
    assert {floats[f"{layer}.weight"].device for layer in LAYERS} == {device}
    exported = qk.load_state_dict("exported")
    assert all(torch.equal(exported[key], floats[key].cpu()) for key in exported)
    plain = skeleton(name, device)
    plain.load_state_dict(floats)
    assert close(run(plain), run(model))
    if name == "optimum.quanto-int4_bfloat16" and device.type == "cuda":
        return  # Only its kernel reads TinyGemm's tiles, so their files have no float export.
    qk.convert("saved", "floats", to="float", allow_lossy=True)
    assert qk.diff("floats", "exported").equal
    with warnings.catch_warnings(action="ignore"):
        portable = qk.load("saved", skeleton(name, "meta"), device=device, portable=True)
    assert close(run(portable), run(plain))


@pytest.mark.parametrize("name", [] if "accelerate" in ABSENT else STATES)
@pytest.mark.parametrize("spill", ["cpu", "disk"])
@pytest.mark.parametrize("layout", HALF_ON_DEVICE)
def test_a_device_map_with_a_spill(name, spill, layout, device):
    model = saved(name, device)
    device_map = dict.fromkeys(("embed", "first", "second", "head"), device)
    device_map |= dict.fromkeys(HALF_ON_DEVICE[layout], spill)
    if name == "optimum.quanto-int4_bfloat16" and device.type == "cuda":
        with pytest.raises(qk.UnsupportedError, match="another kind of device"):
            qk.load("saved", skeleton(name, "meta"), device_map=device_map)
        return
    again = qk.load("saved", skeleton(name, "meta"), device_map=device_map)
    qk.save(again, "again", durable=False)
    assert qk.diff("saved", "again").equal
    for _ in range(2):
        assert close(run(again, device), run(model))
    assert torch.equal(run(qk.load("again", skeleton(name, device))), run(model))


@pytest.mark.parametrize("kind", [] if ABSENT.keys() & {"accelerate", "transformers"} else KINDS)
@pytest.mark.parametrize("spill", [None, "cpu", "disk"])
def test_a_transformers_model_generates_with_a_spill(kind, spill, device):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
    config = AutoConfig.for_model(kind, **sizes)
    model = AutoModelForCausalLM.from_config(config).eval()
    qk.save(qk.quantize(model.to(device), "int8"), "saved", durable=False)
    device_map = {"": device}
    if spill:
        body = model.base_model_prefix
        blocks = "h" if kind == "gpt2" else "layers"
        device_map = {f"{body}.{name}": device for name, _ in model.base_model.named_children()}
        del device_map[f"{body}.{blocks}"]
        device_map |= {f"{body}.{blocks}.0": device, f"{body}.{blocks}.1": spill, "lm_head": spill}
    again = qk.load("saved", device_map=device_map)
    tokens = torch.arange(3, 11, device=device)[None]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    logits = [torch.stack(each.generate(tokens, **options).logits) for each in (again, model)]
    assert torch.equal(*logits)


@each_state
@pytest.mark.parametrize("start", ["float", "quantized"])
def test_loading_into_a_model_on_the_device_does_not_double_it(name, start, device):
    saved(name, device)
    meters = torch.get_device_module(device)

    def allocated():
        gc.collect()
        return meters.memory_allocated(device)

    empty = allocated()
    model = skeleton(name, device) if start == "float" else build(name, device)
    size, before = sum(map(qk.storage_size, model.parameters())), allocated()
    meters.reset_peak_memory_stats(device)
    model = qk.load("saved", model)
    outside = before - empty - size  # Scales that a library keeps in plain attributes stay.
    assert meters.max_memory_allocated(device) - max(before, allocated()) < outside + size / 16


def test_another_model_keeps_the_weights_that_it_shared(device):
    saved("quantkeep-int8", device)
    model, teacher = skeleton("quantkeep-int8", device), skeleton("quantkeep-int8", device)
    teacher.first[0].weight = model.first[0].weight
    expected = run(teacher)
    qk.load("saved", model)
    assert torch.equal(run(teacher), expected)


def test_a_failed_load_leaves_the_model_on_the_device(device):
    qk.save(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 32)), "saved")
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(device)
    before = fingerprint(model)
    with pytest.raises(qk.ModelMismatchError):
        qk.load("saved", model)
    assert fingerprint(model) == before
    assert {parameter.device for parameter in model.parameters()} == {device}


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8", "nf4", "mxfp4", "nvfp4"])
def test_a_decode_has_the_cpu_s_bits_and_never_waits_for_the_device(scheme, device):
    layer = qk.quantize(nn.Linear(512, 256, dtype=torch.bfloat16), scheme)
    expected, weight = layer.weight.dequantize(), layer.to(device).weight
    weight.dequantize()
    with never_waiting(device):
        values = weight.dequantize()
    assert torch.equal(values.cpu(), expected)
