import accelerate
import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM

import quantkeep as qk
from tests.cases import modelopt, quanto, torchao_tensors
from tests.support import files_of, fingerprint
from tests.support.architectures import LLAMA, MLP

pytestmark = pytest.mark.usefixtures("integration")

RESIDENT = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
ONE_ON_DISK = dict.fromkeys(RESIDENT, "cpu") | {"model.layers.1": "disk"}
STATES = {
    f"{module.__name__}-{case.name}": case
    for module, names in (
        (modelopt, ("fp8", "int4_awq_compressed")),
        (torchao_tensors, ("int8", "intx_tied")),
        (quanto, ("qint4", "w8a8")),
    )
    for case in module.CASES
    if case.name in names
}


def on_disk(model):
    return {name for name, parameter in model.named_parameters() if parameter.is_meta}


@pytest.mark.parametrize("name", STATES)
def test_a_layer_on_disk_runs_and_saves_again_even_over_its_own_files(name):
    model = STATES[name].build().eval()
    model.save_pretrained("first")
    original, expected = files_of("first"), LLAMA.run(model)
    again = AutoModelForCausalLM.from_pretrained("first", device_map=ONE_ON_DISK)
    for folder in ("second", "first"):
        assert torch.equal(LLAMA.run(again), expected)
        again.save_pretrained(folder)
        assert files_of(folder) == original
    assert torch.equal(LLAMA.run(again), expected)
    assert on_disk(again) == {n for n, _ in model.named_parameters() if "layers.1" in n}
    assert again.hf_device_map == ONE_ON_DISK


def test_auto_counts_the_packed_bytes():
    model = STATES["tests.cases.quanto-qint4"].build()
    qk.save(model, "saved")
    size = qk.inspect("saved").nbytes
    assert not on_disk(qk.load("saved", device_map="auto", max_memory={"cpu": 2 * size}))
    tight = qk.load("saved", device_map="auto", max_memory={"cpu": size * 9 // 10})
    assert on_disk(tight)
    assert torch.equal(LLAMA.run(tight), LLAMA.run(model))


def test_removing_the_hooks_brings_the_weights_back():
    model = STATES["tests.cases.torchao_tensors-int8"].build()
    qk.save(model, "saved")
    again = qk.load("saved", device_map=ONE_ON_DISK)
    accelerate.hooks.remove_hook_from_submodules(again)
    assert fingerprint(again) == fingerprint(model)


def test_a_model_quantized_after_transformers_offloaded_it():
    LLAMA.build().save_pretrained("float")
    model = AutoModelForCausalLM.from_pretrained("float", device_map=ONE_ON_DISK)
    model = STATES["tests.cases.modelopt-fp8"].quantize(model, LLAMA.run)
    before = on_disk(model)
    model.save_pretrained("saved")
    assert on_disk(model) == before != set()
    assert torch.equal(LLAMA.run(AutoModelForCausalLM.from_pretrained("saved")), LLAMA.run(model))


@pytest.mark.parametrize(
    "offload",
    [
        lambda model: accelerate.cpu_offload(model, "cpu"),
        lambda model: accelerate.disk_offload(model, "store", "cpu", offload_buffers=True),
        lambda model: accelerate.cpu_offload(model, "cpu", preload_module_classes=["LlamaMLP"]),
    ],
)
def test_accelerates_own_stores_are_read_with_the_ties(offload):
    model = offload(LLAMA.build())
    expected = LLAMA.run(model)
    qk.save(model, "saved")
    assert fingerprint(qk.load("saved")) == fingerprint(LLAMA.build())
    assert torch.equal(LLAMA.run(model), expected)


def test_packed_weights_in_the_cpu_store():
    model = MLP.build()
    quantize_(model, Int8WeightOnlyConfig())
    expected = MLP.run(model)
    qk.save(accelerate.cpu_offload(model, "cpu"), "saved")
    assert torch.equal(MLP.run(qk.load("saved", MLP.build(seed=1))), expected)


def test_quantizing_only_the_placeholders_is_refused():
    model = accelerate.cpu_offload(MLP.build(), "cpu")
    quantize_(model, Int8WeightOnlyConfig())
    with pytest.raises(qk.UnsupportedError, match=r"'0\.weight'.*before offloading"):
        qk.save(model, "saved")


@pytest.mark.parametrize(
    ("device_map", "cause"),
    [({"": "cpu", "layer": "disk"}, "'layer'"), ({"0": "cpu"}, r"3\.weight"), ("gpu", "'gpu'")],
)
def test_a_wrong_device_map_is_named(device_map, cause):
    qk.save(MLP.build(), "saved")
    with pytest.raises(qk.UsageError, match=cause):
        qk.load("saved", MLP.build(), device_map=device_map)
