"""Every model state gives its library's own float weights: live, in place and from its files.

Each module of cases has ``float_weights(model)``, which asks the library for them.
"""

import importlib
import importlib.util
import json
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.nn.intrinsic import _FusedModule
from torch.ao.nn.quantized import FloatFunctional, FXFloatFunctional

import quantkeep as qk
from quantkeep.adapters.protocol import blank
from quantkeep.integrations.call import is_quantized
from tests.cases import all_cases
from tests.support import ROOT, digest, fingerprint, run_python
from tests.support.roundtrip import attempt

CASES = all_cases()
CONVERTING = "transformers.core_model_loading"
"""Transformers 4, in the oldest stack, has no such module and renames nothing."""


def digests(state):
    return {key: digest(value.detach().contiguous()) for key, value in state.items()}


def turned(state, case):
    return {k: v.T if k.endswith(case.turned) else v for k, v in state.items()}


def stacked(state, floats):
    """Join the layers that a quantizer has cut from the float model's stacks of experts."""
    state = dict(state)
    for key in [key for key in floats if key not in state and ".experts." in key]:
        parent, _, name = key.rpartition(".")
        parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
        experts = range(len(floats[key]))
        rows = [state.pop(f"{parent}.{at}.{part}.weight") for at in experts for part in parts]
        state[key] = torch.cat(rows).view(len(experts), -1, rows[0].shape[1])
        if ".feed_forward." in key:  # Llama 4's are inputs by outputs.
            state[key] = state[key].mT
    return state


def without_stubs(model):
    """A float model that is ready for torch.ao has its stubs and fused containers already."""
    ready = (tq.QuantStub, tq.DeQuantStub, FloatFunctional, FXFloatFunctional, _FusedModule)
    kept = nn.ModuleList()
    for module in model.modules():
        if not isinstance(module, ready):
            kept.append(alone := blank(type(module)))
            vars(alone).update(vars(module), _modules={})
    return kept


def evaluating(model):
    """An exported graph refuses ``eval``."""
    for module in model.modules():
        module.training = False
    return model


def survey(name, case, folder):
    model = evaluating(case.build())
    before = fingerprint(model)
    qk.save(model, folder / "saved", max_shard_size="300KB", durable=False)
    if case.float_limit == "all":
        with pytest.raises(qk.UnsupportedError, match="Cannot dequantize"):
            qk.save(model, folder / "direct", dequantize=True)
        assert not (folder / "direct").exists()
        return {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", qk.QuantkeepWarning)
        state = dict(qk.dequantized_state_dict(model))
        found = {"calibrated": any(w.category is qk.QuantkeepWarning for w in caught)}
        assert fingerprint(model) == before, "reading the floats changed the model"
        assert all(type(value) is torch.Tensor for value in state.values())
        found["live"] = digests(state)

        skeleton = case.architecture.build(device="meta")
        floats = skeleton.state_dict()
        saved = state
        if case.architecture.library == "transformers" and importlib.util.find_spec(CONVERTING):
            revert = importlib.import_module(CONVERTING).revert_weight_conversion
            saved = revert(skeleton, stacked(state, floats))
        found["saved"] = digests(saved)
        if case.float_keys:
            assert {k: (v.shape, v.dtype) for k, v in state.items()} == {
                k: (v.shape, v.dtype) for k, v in floats.items()
            }
        oracle = importlib.import_module(f"tests.cases.{name.partition('-')[0]}").float_weights
        with torch.no_grad():
            expected = turned(oracle(model), case)
        layers = {layer.name for layer in qk.inspect(folder / "saved").layers if layer.quantized}
        assert layers & state.keys() <= expected.keys(), "the library was not asked about all"
        assert digests({key: state[key] for key in expected}) == digests(expected)

        restored = qk.load(folder / "saved", case.architecture.build(device="meta"))
        if case.float_limit == "place":
            with pytest.raises(qk.UnsupportedError, match="in place"):
                qk.dequantize(restored)
        else:
            restored = qk.dequantize(restored)
            assert not is_quantized(without_stubs(restored))
            left = restored.state_dict() if case.float_keys else qk.dequantized_state_dict(restored)
            assert digests(turned(left, case)) == found["live"]
            with torch.no_grad():
                output = case.architecture.run(restored)
            assert output.isfinite().all()
            if case.float_keys and not case.turned:
                plain = case.architecture.build(seed=1)
                plain.load_state_dict(state, assign=True)
                for name, buffer in restored.named_buffers():
                    plain.get_buffer(name).data = buffer
                assert [*map(type, restored.modules())] == [*map(type, plain.modules())]
                with torch.no_grad():
                    assert torch.equal(output, case.architecture.run(plain))
                qk.save(restored, folder / "float", durable=False)
                assert qk.inspect(folder / "float").libraries.keys() == {"torch"}
        if case.architecture.library == "transformers":
            for module in model.modules():  # That kernel of bitsandbytes computes in bfloat16.
                if hasattr(module, "support_avx512bf16_for_cpu"):
                    module.support_avx512bf16_for_cpu = False
            with torch.no_grad():
                torch.save(case.architecture.run(model), folder / "output.pt")
    return found


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("dequantize")
    live = {name: attempt(survey, name, case, root / name) for name, case in CASES.items()}
    run_python(ROOT / "tests" / "support" / "without_libraries.py", root)
    return root, live, json.loads((root / "exported.json").read_text())


def checked(result):
    if "error" in result:
        pytest.fail(result["error"], pytrace=False)
    return result


@pytest.mark.parametrize("name", CASES)
def test_live_weights_are_the_librarys(results, name):
    assert checked(results[1][name]) or CASES[name].float_limit == "all"


@pytest.mark.parametrize("name", CASES)
def test_the_export_needs_no_library(results, name):
    root, live, exported = results[0], checked(results[1][name]), checked(results[2][name])
    if CASES[name].float_limit in ("file", "all"):
        assert exported["status"] == 1
        assert not (root / name / "export").exists()
        return
    assert exported["status"] == 0, exported["stderr"]
    assert ("activation scales" in exported["stderr"]) == live["calibrated"]
    assert digests(qk.load_state_dict(root / name / "export")) == live["saved"]
    (file,) = (root / name / "export").glob("*.safetensors")
    assert safetensors.torch.load_file(file).keys() <= live["saved"].keys()
    if CASES[name].runs_in_transformers:
        assert exported["problems"] == []
        # Quantizing activations, calibrated or not, is another function than the float model.
        if CASES[name].weight_only and not live["calibrated"]:
            assert exported["error_ratio"] < 2 * ROUNDING[CASES[name].architecture.dtype]


ROUNDING = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
