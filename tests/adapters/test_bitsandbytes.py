import copy
from functools import partial

import bitsandbytes as bnb
import pytest
import torch
from bitsandbytes import functional
from torch import nn

import quantkeep as qk
from tests.cases.bitsandbytes import FP4, INT8, NF4, quantized
from tests.support import digest, edit_manifest, fingerprint
from tests.support.architectures import MLP, features

DOUBLE = bnb.nn.LinearNF4
BF16_STORAGE = partial(NF4, quant_storage=torch.bfloat16)
LAYERS = {"nf4": NF4, "fp4": FP4, "double": DOUBLE, "bf16_storage": BF16_STORAGE}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def build(linear, **options):
    return quantized(linear, **options)(MLP.build(), MLP.run)


def restored(model, path):
    qk.save(model, path, durable=False)
    return qk.load(path, MLP.build(seed=1, device="meta"))


def dequantized(layer):
    return functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def repack(layer):
    """Do what the first forward does on a processor with AVX512-BF16."""
    weight = layer.weight
    weight.data, _ = functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)


@pytest.mark.parametrize("linear", [*LAYERS.values(), INT8, partial(INT8, threshold=0.0)])
@pytest.mark.parametrize("used", [False, True])
@pytest.mark.usefixtures("without_repacking")
def test_the_library_works_on_the_restored_model(linear, used, path):
    model = build(linear, used=used)
    again = restored(model, path)
    expected, found = model.state_dict(), again.state_dict()
    assert list(found) == list(expected)
    assert all(digest(found[key]) == digest(expected[key]) for key in expected)
    with torch.no_grad():
        assert torch.equal(MLP.run(copy.deepcopy(again).to("cpu")), MLP.run(model))
    gradients = []
    for each in (model, again):
        inputs = features().requires_grad_()
        each.train()(inputs).sum().backward()
        gradients.append(inputs.grad)
    assert torch.equal(*gradients)


def test_a_weight_and_its_layer_refer_to_each_other(path):
    layer = restored(build(NF4), path)[0]
    assert layer.weight.module is layer
    assert layer.quant_state is layer.weight.quant_state


def test_int8_scales_are_where_the_last_forward_left_them(path):
    before = restored(build(INT8), path)[0]
    assert before.state.SCB is None
    assert before.weight.CB.is_set_to(before.weight.data)
    after = restored(build(INT8, used=True), path)[0]
    assert after.weight.SCB is None
    assert after.state.CB.is_set_to(after.weight.data)
    assert torch.equal(after.state.SCB, before.weight.SCB)
    assert len(after._load_state_dict_pre_hooks) == 1


@pytest.mark.parametrize("name", LAYERS)
def test_a_repacked_weight_is_stored_in_the_standard_order(name, path):
    model, original = build(LAYERS[name]), build(LAYERS[name])[0]
    repack(model[0])
    before = fingerprint(model)
    layer = restored(model, path)[0]
    assert fingerprint(model) == before
    assert model[0].weight.quant_state.packing_format_for_cpu

    assert layer.weight.dtype == original.weight.dtype
    assert torch.equal(layer.weight.view(torch.uint8), original.weight.view(torch.uint8))
    # Repacking rounded the scales to bfloat16.
    torch.testing.assert_close(dequantized(layer), dequantized(original), rtol=2**-8, atol=0)
    bare = qk.load_state_dict(path)["0.weight"]
    assert torch.equal(functional.dequantize_4bit(bare.data, bare.quant_state), dequantized(layer))

    repack(layer)
    assert torch.equal(layer.weight.data, model[0].weight.data)
    assert torch.equal(layer.quant_state.absmax, model[0].quant_state.absmax)


@pytest.mark.parametrize("linear", [NF4, DOUBLE])
def test_a_weight_that_state_dict_unpacked_again_decodes_rightly(linear, path):
    model = build(linear)
    expected = dequantized(model[0])
    repack(model[0])
    model.state_dict()
    torch.testing.assert_close(dequantized(restored(model, path)[0]), expected, rtol=0.02, atol=0)


def test_a_layer_that_is_not_yet_quantized_stays_so(path):
    model = MLP.build()
    model[0] = NF4(128, 256)
    again = restored(model, path)
    assert not again[0].weight.bnb_quantized
    with torch.no_grad():
        assert torch.equal(MLP.run(again.to("cpu")), MLP.run(model.to("cpu")))


def test_an_odd_number_of_codes(path):
    layer = NF4(5, 3).to("cpu")
    qk.save(layer, path, durable=False)
    again = qk.load(path, nn.Linear(5, 3))
    assert fingerprint(again) == fingerprint(layer)
    assert again.quant_state == layer.quant_state


def test_a_subclass_is_refused(path):
    class Custom(bnb.nn.Linear4bit):
        pass

    with pytest.raises(qk.UnsupportedError, match="Custom"):
        qk.save(build(Custom), path)
    assert not path.exists()


def test_a_weight_without_its_quant_state_is_refused(path):
    model = build(NF4)
    model[0].weight.quant_state = None
    with pytest.raises(qk.UnsupportedError, match="lost its quant_state"):
        qk.save(model, path)


def swapping(old, new):
    """Replace one value wherever it stands in a list, as the keys and values of a dict do."""

    def change(node):
        items = node.items() if isinstance(node, dict) else enumerate(node)
        for key, item in list(items):
            if isinstance(node, list) and type(item) is type(old) and item == old:
                node[key] = new
            elif isinstance(item, dict | list):
                change(item)

    return change


@pytest.mark.parametrize(
    ("linear", "old", "new", "error", "message"),
    [
        (NF4, "nf4", "nf5", qk.UntrustedError, "nf5"),
        (NF4, "compute_dtype", "forward", qk.UntrustedError, "forward"),
        (NF4, "bnb_quantized", "module", qk.UntrustedError, "module"),
        (INT8, "threshold", "outlier_pool", qk.UntrustedError, "outlier_pool"),
        (partial(NF4, compute_dtype=torch.float32), None, "Other", qk.UntrustedError, "Other"),
        (NF4, {"tuple": [64, 256]}, {"tuple": [64, 512]}, qk.CorruptCheckpointError, "codes"),
        (DOUBLE, "nested_blocksize", "other", qk.CorruptCheckpointError, "absmax"),
    ],
)
def test_a_wrong_record_is_refused_and_changes_nothing(linear, old, new, error, message, path):
    qk.save(build(linear), path, durable=False)
    edit_manifest(path, swapping(old, new))
    skeleton = MLP.build(seed=1)
    before = fingerprint(skeleton)
    with pytest.raises(error, match=message):
        qk.load(path, skeleton)
    assert fingerprint(skeleton) == before


def test_a_skeleton_of_another_width_is_refused(path):
    qk.save(build(NF4), path, durable=False)
    skeleton = MLP.build()
    skeleton[3] = nn.Linear(128, 64)
    with pytest.raises(qk.ModelMismatchError, match=r"\[64, 256\]"):
        qk.load(path, skeleton)
