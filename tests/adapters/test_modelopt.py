import types

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import pytest
import torch
from modelopt.torch.quantization.calib import MaxCalibrator
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import nn

import quantkeep as qk
from quantkeep.errors import (
    CorruptCheckpointError,
    ModelMismatchError,
    UnsupportedError,
    UntrustedError,
)
from tests.cases import Case, modelopt as cases
from tests.cases.modelopt import quantized, recipe
from tests.support import edit_manifest, fingerprint
from tests.support.architectures import CONVNET, MLP, Architecture, features

CASES = {case.name: case for case in cases.CASES}
INT8 = Case("int8", quantized(mtq.INT8_DEFAULT_CFG), MLP)
PACKED = Case("packed", quantized(mtq.INT4_AWQ_CFG, compress=True), MLP)
LSQ = Case("lsq", quantized(recipe(mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG, algorithm="lsq")), MLP)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def pair(case, path):
    model = case.build()
    qk.save(model, path, durable=False)
    return model, qk.load(path, case.architecture.build(seed=1, device="meta"))


def assert_same(restored, model, architecture):
    assert fingerprint(restored) == fingerprint(model)
    assert torch.equal(architecture.run(restored), architecture.run(model))


@pytest.mark.parametrize("name", ["fp8", "int4_awq", "int8_gpt2", "int8_convnet"])
def test_compresses_as_the_original_does(path, name):
    model, restored = pair(CASES[name], path)
    mtq.compress(model)
    mtq.compress(restored)
    assert_same(restored, model, CASES[name].architecture)


@pytest.mark.parametrize("case", [CASES["fp8_compressed"], CASES["int4_padded"], PACKED, LSQ])
def test_modelopt_state_is_the_same_and_restores(path, case):
    model, restored = pair(case, path)
    state = mto.modelopt_state(restored)
    assert state == mto.modelopt_state(model)
    replayed = mto.restore_from_modelopt_state(case.architecture.build(seed=2), state)
    replayed.load_state_dict(restored.state_dict())
    assert torch.equal(case.architecture.run(replayed), case.architecture.run(model))


@pytest.mark.parametrize("case", [CASES["smoothquant"], CASES["fp8_moe"], CASES["int8_gpt2"], LSQ])
def test_trains_on_exactly(path, case):
    model, restored = pair(case, path)
    for each in (model, restored):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW(each.train().parameters(), lr=1e-3)
        for _ in range(2):
            optimizer.zero_grad()
            case.architecture.run(each).square().mean().backward()
            optimizer.step()
    assert fingerprint(restored) == fingerprint(model)


def test_calibration_continues_from_the_saved_maxima(path):
    model, restored = pair(INT8, path)
    for each in (model, restored):
        mtq.calibrate(each, "max", forward_loop=lambda m: m(features() / 4))
    assert_same(restored, model, MLP)


def test_siblings_still_share_one_global_amax(path):
    static = cases.weights(num_bits=(2, 1), block_sizes={-1: 16, "scale_bits": (4, 3)})
    config = {"quant_cfg": [{"quantizer_name": "*", "enable": False}, static], "algorithm": "max"}
    model, restored = pair(Case("static", quantized(config)), path)
    assert fingerprint(restored) == fingerprint(model)
    attention = restored.to(torch.bfloat16).model.layers[0].self_attn
    (shared,) = attention._shared_quant_states
    assert shared.members == (attention.q_proj, attention.k_proj, attention.v_proj)
    assert attention.k_proj.weight_quantizer.global_amax is shared.global_amax


@pytest.mark.parametrize("case", [CASES["fp8"], CASES["int8_gpt2"], LSQ])
def test_resuming_keeps_the_parameters_in_the_optimizer(path, case):
    model, resumed = case.build(), case.build()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5)
    qk.save(model, path, durable=False)
    held = list(resumed.parameters())
    assert qk.load(path, resumed) is resumed
    assert list(map(id, resumed.parameters())) == list(map(id, held))
    assert_same(resumed, model, case.architecture)


@pytest.mark.parametrize(("saved", "other"), [(INT8, PACKED), (PACKED, INT8)])
def test_loads_over_another_recipe(path, saved, other):
    model, _ = pair(saved, path)
    assert_same(qk.load(path, other.build()), model, MLP)


def test_a_restored_model_saves_to_the_same_bytes(path):
    _, restored = pair(CASES["int4_awq_compressed"], path)
    qk.save(restored, again := path.with_name("again.safetensors"), durable=False)
    assert again.read_bytes() == path.read_bytes()


def test_an_automatic_recipe(path):
    def search(model, run):
        return mtq.auto_quantize(
            model,
            constraints={"effective_bits": 12.0},
            quantization_formats=[mtq.INT8_DEFAULT_CFG],
            data_loader=[features()],
            forward_step=lambda m, batch: m(batch),
            loss_func=lambda output, batch: output.square().mean(),
        )[0]

    model, restored = pair(Case("auto", search, MLP), path)
    assert_same(restored, model, MLP)
    assert mto.modelopt_state(restored) == mto.modelopt_state(model)


def test_a_registered_wrapper_must_be_registered_again(path):
    class Gain(nn.Module):
        def forward(self, x):
            return x * 2

    class QuantizedGain(Gain):
        def _setup(self):
            self.input_quantizer = TensorQuantizer()

        def forward(self, x):
            return super().forward(self.input_quantizer(x))

    architecture = Architecture(lambda: nn.Sequential(nn.Linear(128, 8), Gain()), MLP.run)
    mtq.register(Gain, QuantizedGain)
    model, restored = pair(Case("custom", INT8.quantize, architecture), path)
    mtq.unregister(Gain)
    assert_same(restored, model, architecture)
    with pytest.raises(ModelMismatchError, match=r"mtq\.register"):
        qk.load(path, architecture.build())


def custom_calibrator(model):
    class Percentile(MaxCalibrator):
        pass

    model[0].input_quantizer._calibrator = Percentile()


def patched_forward(model):
    layer = nn.Linear(8, 8)
    layer.forward = types.MethodType(lambda self, x: x, layer)
    mtq.replace_quant_module(holder := nn.Sequential(layer))
    model.append(holder[0])


def another_mode(model):
    model._modelopt_state.insert(0, ("sparse_magnitude", {"config": {}, "metadata": {}}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (custom_calibrator, "Percentile"),
        (patched_forward, "forward was replaced"),
        (another_mode, "sparse_magnitude"),
    ],
)
def test_refuses_what_it_cannot_restore(path, change, cause):
    model = INT8.build()
    change(model)
    with pytest.raises(UnsupportedError, match=cause):
        qk.save(model, path)
    assert not path.exists()


def replace(value, old, new):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if item == old:
            value[key] = new
        elif isinstance(item, dict | list):
            replace(item, old, new)


@pytest.mark.parametrize(
    ("tag", "known"),
    [
        ("modelopt.quantizer", "_narrow_range"),
        ("modelopt.quantizer", "_track_amax"),
        ("modelopt.quantizer", "plain"),
        ("modelopt.module", "_use_real_quant_gemm"),
        ("modelopt.module", "compress"),
        ("modelopt.history", "_narrow_range"),
        ("modelopt.history", "real_quantize"),
        ("modelopt.history", "fp8"),
    ],
)
def test_refuses_unknown_names(path, tag, known):
    def rename(manifest):
        for record in manifest["modules"]:
            replace(record.get("adapters", {}).get(tag, {}), known, "forward")

    pair(Case("fp8", quantized(mtq.FP8_DEFAULT_CFG, compress=True), MLP), path)
    edit_manifest(path, rename)
    skeleton = MLP.build(seed=1)
    before = fingerprint(skeleton)
    with pytest.raises(UntrustedError, match="'forward'"):
        qk.load(path, skeleton)
    assert fingerprint(skeleton) == before


def test_refuses_scales_that_do_not_fit_the_codes(path):
    model = PACKED.build()
    model[0].weight_quantizer._scale = model[0].weight_quantizer._scale[1:].clone()
    qk.save(model, path, durable=False)
    with pytest.raises(CorruptCheckpointError, match="_scale"):
        qk.load(path, MLP.build())


@pytest.mark.parametrize("case", [Case("float", lambda model, run: model, MLP), INT8, PACKED])
def test_a_failed_load_leaves_the_skeleton_working(path, case):
    other = Architecture(lambda: MLP.make()[:3].append(nn.Linear(256, 32)), MLP.run)
    qk.save(INT8.quantize(other.build(seed=3), other.run), path, durable=False)
    skeleton = case.build()
    with pytest.raises(ModelMismatchError):
        qk.load(path, skeleton)
    assert_same(skeleton, case.build(), MLP)


def test_a_skeleton_with_other_settings_is_refused(path):
    pair(CASES["int8_convnet"], path)
    skeleton = CONVNET.build()
    skeleton.conv.stride = (2, 2)
    with pytest.raises(ModelMismatchError, match="stride"):
        qk.load(path, skeleton)
