"""``use_packed_kernels`` changes how products round, and nothing else."""

import copy
import io
import pickle
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from quantkeep.distributed import StorageReader
from quantkeep.quant import products
from tests.formats.gptq_support import FIXTURES
from tests.quant.test_packed import OPERATIONS
from tests.support import digest
from tests.support.architectures import LLAMA

KERNELS = {"int8": "aten::_weight_int8pack_mm", "int4": "aten::_weight_int4pack_mm_for_cpu"}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def floats(dtype=torch.bfloat16, shape=(256, 80), seed=0, bias=True):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(*shape, bias=bias, dtype=dtype))


def switched(scheme, *arguments, group_size=None, **options):
    model = qk.quantize(floats(*arguments, **options), scheme, group_size=group_size)
    return qk.use_packed_kernels(model)


def run(model, inputs):
    """Return the output, and the kernels that torch ran for it."""
    with profile(activities=[ProfilerActivity.CPU]) as seen:
        output = model(inputs)
    names = [event.name for event in seen.events()]
    return output, [scheme for name in names for scheme in KERNELS if KERNELS[scheme] == name]


def assert_near(found, expected, tolerance=2**-7):
    """bfloat16 has eight bits, where one wrong code in a row would cost several times as much."""
    assert found.shape == expected.shape
    assert (found.double() - expected.double()).norm() <= tolerance * expected.double().norm()


def in_float64(model, inputs):
    return inputs.double() @ model[0].weight.dequantize().double().T + model[0].bias.double()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("scheme", "group_size"), [("int8", None), *(("int4", size) for size in (32, 64, 96, -1))]
)
def test_products_are_those_of_the_values(scheme, group_size, dtype, mode):
    model = switched(scheme, dtype, group_size=group_size)
    wide = torch.randn(2, 70, 513).to(dtype)
    with mode():
        assert run(model, wide[0, :1, :256])[1] == [scheme]
        for inputs in (wide[0, 0, 1:257], wide[:, :3, 1::2], wide[..., :256], wide[:, :0, :256]):
            assert model(inputs).dtype == dtype
            assert_near(model(inputs), in_float64(model, inputs))


@pytest.mark.parametrize(
    ("scheme", "config"),
    [("int8", Int8WeightOnlyConfig()), ("int4", PrototypeInt4WeightOnlyConfig(group_size=64))],
)
@torch.no_grad()
def test_outputs_are_torchaos_on_weights_that_both_hold_exactly(scheme, config):
    theirs, (low, high) = floats(bias=False), (-127, 128) if scheme == "int8" else (-5, 11)
    codes = torch.randint(low, high, (80, 4, 64))
    codes[..., 0], codes[..., 1] = low, high - 1
    steps = 2.0 ** torch.randint(-9, -5, (80, 1 if scheme == "int8" else 4, 1))
    theirs[0].weight.copy_((codes * steps).flatten(1))
    ours = qk.use_packed_kernels(qk.quantize(copy.deepcopy(theirs), scheme))
    quantize_(theirs, config)
    inputs = torch.randn(3, 256).bfloat16()
    if scheme == "int4":
        assert torch.equal(ours(inputs), theirs(inputs))
    else:  # torchao divides by 127.5, and rounds each sum before it scales it.
        assert_near(ours(inputs), theirs(inputs))
        expected = torch._weight_int8pack_mm(
            inputs, codes.flatten(1).char(), steps.flatten().bfloat16()
        )
        assert torch.equal(ours(inputs), expected)


@pytest.mark.parametrize(
    ("scheme", "shape", "group_size"),
    [
        *(("nf4", (256, 80), None), ("fp8", (256, 80), None), ("int8", (256, 80), 64)),
        *(("int8", (250, 80), None), ("int4", (256, 81), None), ("int4", (256, 80), 16)),
    ],
)
def test_a_layer_that_no_kernel_takes_stays_as_it_is(scheme, shape, group_size):
    model = qk.quantize(floats(shape=shape), scheme, group_size=group_size)
    expected = model(inputs := torch.randn(2, shape[0]).bfloat16())
    output, kernels = run(qk.use_packed_kernels(model), inputs)
    assert torch.equal(output, expected)
    assert not kernels


@pytest.mark.parametrize(
    ("name", "left"),
    [("awq/llama", 0), ("gptq/llama", 0), ("gptq/gpt2", 0), ("gptq/ordered_v1", 1)],
)
@torch.no_grad()
def test_portable_loads_switch(name, left):
    """The last has activation order, and layers of 2, 3, 4 and 8 bits, all in groups."""
    model, inputs = qk.load(FIXTURES / name, portable=True), torch.arange(3, 9)[None]
    expected = model(inputs).logits
    output, kernels = run(qk.use_packed_kernels(model), inputs)
    assert len(kernels) + left == sum(isinstance(x, qk.QuantizedTensor) for x in model.parameters())
    assert_near(output.logits, expected, 2**-6)


@torch.no_grad()
def test_a_portable_load_of_torchao_switches():
    quantize_(theirs := floats(), Int8WeightOnlyConfig())
    qk.save(theirs, "saved")
    model = qk.use_packed_kernels(qk.load("saved", floats(seed=1), portable=True))
    output, kernels = run(model, inputs := torch.randn(2, 256).bfloat16())
    assert kernels == ["int8"]
    assert_near(output, theirs(inputs))


@pytest.mark.parametrize("scheme", KERNELS)
def test_every_file_is_written_as_before(scheme):
    def written(model, folder):
        qk.save(model, f"{folder}/model")
        qk.save(model.state_dict(), f"{folder}/state")
        qk.save(model, f"{folder}/floats", dequantize=True)
        torch.save(model.state_dict(), pickled := io.BytesIO())
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return [pickled.getvalue(), *(path.read_bytes() for path in files)]

    model = qk.quantize(LLAMA.build(), scheme, group_size=32 if scheme == "int4" else None)
    expected = written(model, "before")
    assert run(qk.use_packed_kernels(model), torch.tensor([[1]]))[1]
    assert written(model, "after") == expected


@pytest.mark.parametrize("scheme", KERNELS)
@pytest.mark.parametrize("how", ["load_state_dict", "dcp"])
def test_new_codes_reach_the_kernel(scheme, how):
    model, other, inputs = (
        switched(scheme),
        switched(scheme, seed=1),
        torch.randn(1, 256).bfloat16(),
    )
    assert not torch.equal(model(inputs), other(inputs))
    qk.save(other.state_dict(), "other")
    if how == "dcp":
        dcp.load(model.state_dict(), storage_reader=StorageReader("other"), no_dist=True)
    else:
        model.load_state_dict(qk.load_state_dict("other"))
    assert torch.equal(model(inputs), other(inputs))


@pytest.mark.parametrize("scheme", KERNELS)
def test_copies_and_casts_keep_the_choice(scheme):
    model, inputs = switched(scheme), torch.randn(1, 256)
    twin = copy.deepcopy(model).float()
    output, kernels = run(twin, inputs)
    assert kernels == [scheme]
    assert digest(twin[0].weight.dequantize()) == digest(model[0].weight.dequantize().float())
    assert_near(output, in_float64(model, inputs))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("tokens", [2, 40])
def test_gradients_reach_the_inputs_and_the_bias(compiled, tokens):
    results, plain = [], qk.dequantize(switched("int4")).double()
    packed = switched("int4")
    packed = torch.compile(packed, backend="aot_eager", fullgraph=True) if compiled else packed
    inputs = torch.randn(tokens, 256).bfloat16()
    for model, given in ((packed, inputs.clone()), (plain, inputs.double())):
        (output := model(given.requires_grad_())).square().sum().backward()
        results.append([output, given.grad, [*model.parameters()][1].grad])
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, 2**-6)


@torch.no_grad()
def test_autocast_chooses_the_dtype():
    model, inputs = switched("int4", torch.float32), torch.randn(2, 256)
    with torch.autocast("cpu"):
        output = model(inputs)
    assert output.dtype == torch.bfloat16
    assert_near(output, in_float64(model, inputs))


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {"linear"}))
def test_other_operations_see_the_float_values(name):
    weight = switched("int8", torch.float32, shape=(128, 24))[0].weight
    assert digest(OPERATIONS[name](weight)) == digest(OPERATIONS[name](weight.dequantize()))


@pytest.mark.parametrize("how", ["compile", "trace", "pickle", "lora"])
@torch.no_grad()
def test_a_switched_model_goes_where_a_packed_one_does(how):
    model, inputs = switched("int4"), torch.randn(2, 256).bfloat16()
    expected = in_float64(model, inputs)
    model = {
        "compile": lambda: torch.compile(model, backend="aot_eager", fullgraph=True),
        "trace": lambda: torch.jit.trace(model, torch.ones_like(inputs)),
        "pickle": lambda: pickle.loads(pickle.dumps(model)),
        "lora": lambda: peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"])),
    }[how]()
    output, kernels = run(model, inputs)
    assert kernels == ([] if how == "pickle" else ["int4"])
    assert_near(output, expected)


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("tokens", [13, 33])
def test_many_tokens_with_and_without_16_bit_instructions(emulated, tokens, monkeypatch):
    monkeypatch.setattr(products, "_is_emulated", lambda dtype: emulated)
    monkeypatch.setattr(products, "_WIDENED_VALUES", 256 * 24)
    model, inputs = switched("int4"), torch.randn(tokens, 256).bfloat16()
    output, kernels = run(model, inputs)
    assert kernels == ["int4"] * (emulated and tokens == 13)
    assert_near(output, in_float64(model, inputs))


def test_misuse_is_refused():
    model = switched("int4")
    for inputs in (torch.ones(1, 128).bfloat16(), torch.ones(1, 256)):
        with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied|same dtype"):
            model(inputs)
    with pytest.raises(qk.UsageError, match="Expected a module"):
        qk.use_packed_kernels(model.state_dict())
