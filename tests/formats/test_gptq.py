import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import quantkeep as qk
from quantkeep.formats.detect import described, open_any
from quantkeep.loaders.source import from_checkpoint
from quantkeep.weights.encodings import find_encoding
from quantkeep.weights.kernels.reference import evaluate
from tests.formats.gptq_support import (
    DOWN,
    FIXTURES,
    assert_reads_as,
    assert_refused,
    edited,
    expected,
    floats,
    scattered,
    stored,
    without_settings,
)
from tests.support import digest

LLAMA, MIXED, ORDERED = "gptq/llama", "gptq/mixed", "gptq/ordered_v1"
OTHERS = ["gptq/ordered_v2", "gptq/auto_round_v1", "gptq/auto_round_v2", "gptq/gpt2"]
PARTS = {key.rpartition(".")[2]: t for key, t in stored(LLAMA).items() if key.startswith(DOWN)}


def descriptions(name):
    source = from_checkpoint(described(open_any(FIXTURES / name)))
    bases = {key: source.weights[key].base for key in expected(name)}
    return {key: find_encoding(base.encoding)(base) for key, base in bases.items()}


@pytest.mark.parametrize("name", [LLAMA, MIXED, ORDERED, *OTHERS])
def test_weights_equal_gptqmodels(name):
    assert_reads_as(FIXTURES / name, name)


@pytest.mark.parametrize("name", [ORDERED, "gptq/gpt2"])
def test_weights_survive_quantkeeps_format(name):
    qk.convert(FIXTURES / name, "kept", to="quantkeep")
    assert_reads_as("kept", name)


def test_parts_in_different_shards():
    assert_reads_as(scattered(ORDERED), ORDERED)


@pytest.mark.parametrize("name", [MIXED, ORDERED, "gptq/ordered_v2", "awq/llama"])
def test_rows_can_be_read_from_anywhere(name):
    for key, description in descriptions(name).items():
        cuts = [(11, 21), (21, description.rows), (3, 11), (0, 3)]
        pieces = {cut: evaluate(description.read(*cut)) for cut in cuts}
        assert digest(torch.cat([pieces[cut] for cut in sorted(cuts)])) == expected(name)[key]


def test_descriptions_hold_only_what_is_needed():
    for description in descriptions(LLAMA).values():
        rows = description.read(0, 1)
        assert (rows.block, rows.zero, rows.group_index) == ((1, 32), None, None)
    assert all(d.read(0, 1).group_index is not None for d in descriptions(ORDERED).values())


def test_a_layer_of_many_pieces():
    weight, times = floats(FIXTURES / MIXED)[f"{DOWN}.weight"], 400
    assert digest(weight) == expected(MIXED)[f"{DOWN}.weight"]
    keys = [f"{DOWN}.{role}" for role in ("qweight", "qzeros", "scales")]
    folder = edited(MIXED, tensors={key: stored(MIXED)[key].repeat(1, times) for key in keys})
    assert digest(floats(folder)[f"{DOWN}.weight"]) == digest(weight.repeat(times, 1))


def test_an_embedding_has_a_row_for_each_token():
    tensors = {f"model.embed_tokens.{role}": part.clone() for role, part in PARTS.items()}
    state = floats(edited(LLAMA, tensors=tensors | {"model.embed_tokens.weight": None}))
    assert digest(state["model.embed_tokens.weight"].T) == expected(LLAMA)[f"{DOWN}.weight"]


def test_the_float_model_generates():
    qk.convert(FIXTURES / LLAMA, "floats", to="float")
    model, info = AutoModelForCausalLM.from_pretrained("floats", output_loading_info=True)
    assert not any(info.values())
    tokens = model.generate(torch.tensor([[1, 5, 9]]), min_new_tokens=2, max_new_tokens=2)
    assert tokens.shape == (1, 5)


def test_inspect():
    layers = {layer.name.split(".")[-2]: layer for layer in qk.inspect(FIXTURES / MIXED).layers}
    assert {name: (x.scheme, x.shape) for name, x in layers.items() if x.quantized} == {
        "q_proj": ("int2 g32", (64, 64)),
        "k_proj": ("int8 g32", (32, 64)),
        "o_proj": ("int3 g32", (64, 64)),
        "gate_proj": ("int4 g32", (96, 64)),
        "up_proj": ("int4 per-channel", (96, 64)),
        "down_proj": ("int4 g64", (64, 96)),
    }
    assert "int4 g32 act-order" in {x.scheme for x in qk.inspect(FIXTURES / ORDERED).layers}


def test_settings_from_quantize_config_alone():
    name = "gptq/ordered_v2"
    folder = without_settings(name)
    shutil.copy(FIXTURES / name / "quantize_config.json", folder)
    assert_reads_as(folder, name)


def test_autogptqs_names_for_files():
    folder = without_settings(LLAMA)
    file = (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    settings = '\ufeff{"bits": 4,\r\n"group_size": 32, "desc_act": false, "sym": true}'
    (folder / "quantize_config.json").write_bytes(settings.encode())
    assert_reads_as(folder, LLAMA)
    assert_reads_as(file, LLAMA)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "GPTQ", "checkpoint_format": "GPTQ", "novelty": {"a": 1}},
        {"desc_act": True},
        {"dynamic": {"_proj": {"bits": 8}}},  # A pattern matches from the start of a name.
        {"bits": 8, "dynamic": {r"model\.layers\.\d+\.": {"bits": 4}, "-:.*mlp.*": {}}},
        {"bits": 8, "dynamic": {"+:.*_proj.*": {"bits": 4}, "-:model.*": {}}},
    ],
)
def test_other_ways_to_say_the_same(settings):
    assert_reads_as(edited(LLAMA, settings), LLAMA)


def test_overrides_by_exact_name():
    names = [key.removesuffix(".weight").replace(".", r"\.") for key in expected(LLAMA)]
    dynamic = {f"^{name}$": {"group_size": 32} for name in names}
    assert_reads_as(edited(LLAMA, {"group_size": 128, "dynamic": dynamic}), LLAMA)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 8}, r"qweight' has shape \[16, 64\] where the config implies \[32, 64\]"),
        ({"group_size": 64}, r"scales' has shape \[4, 64\] where the config implies \[2, 64\]"),
        ({"group_size": 0}, "qweight' cannot have the group size 0"),
        ({"group_size": None}, "qweight' holds codes, but no config gives their group_size"),
        ({"bits": 5}, "qweight' has 5 bits"),
        ({"checkpoint_format": "gptq_v2"}, "weight'.*zero points of v1; set checkpoint_format"),
        ({"checkpoint_format": "marlin"}, "qweight' has the layout 'marlin'"),
        ({"is_marlin_format": True}, "the layout 'marlin'"),
        ({"format": "gptq_p"}, "the layout 'gptq_p'"),
        ({"rotation": "hadamard"}, "qweight' has a 'rotation' setting"),
        ({"act_bits": 8}, "qweight' has quantized activations"),
        ({"data_type": "mx_fp"}, "qweight' has the data type 'mx_fp'"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "'auto_round:mlx'"),
        ({"quant_method": "awq"}, "scales' has shape"),
        ({"dynamic": {"-:.*down_proj": {}}}, "down_proj.qweight'.*the config leaves its layer out"),
        ({"dynamic": {"(": {}}}, "is no regular expression"),
        ({"dynamic": {r"(.?|.?){40}\d": {}}}, "nests repetitions"),
        ({"dynamic": ["q_proj"]}, "settings are not valid"),
    ],
)
def test_bad_settings(settings, message):
    assert_refused(edited(LLAMA, settings), message)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"scales": None}, "down_proj.scales' is missing"),
        ({"qzeros": None}, "down_proj.qzeros' is missing"),
        ({"qweight": None}, "down_proj.scales' is a scale that no quantized weight uses"),
        ({"weight": torch.zeros(64, 128)}, "down_proj.weight' is stored beside codes"),
        ({"qweight": PARTS["qweight"].float()}, "down_proj.qweight' has dtype F32"),
        ({"qweight": PARTS["qweight"].flatten()}, "down_proj.qweight'.*a matrix is needed"),
        ({"qzeros": PARTS["qzeros"][:, :4]}, "down_proj.qzeros' has shape"),
        ({"g_idx": PARTS["g_idx"][None]}, "down_proj.g_idx'.*a vector is needed"),
        ({"g_idx": PARTS["g_idx"] - 1}, "down_proj.weight'.*g_idx does not name"),
        ({"g_idx": PARTS["g_idx"] + 1}, "down_proj.weight'.*g_idx does not name"),
        ({"g_idx": PARTS["g_idx"] * 0}, "down_proj.weight'.*g_idx does not name"),
    ],
)
def test_bad_tensors(parts, message):
    assert_refused(edited(LLAMA, tensors={f"{DOWN}.{k}": t for k, t in parts.items()}), message)


def test_activation_order_needs_its_index():
    assert_refused(edited(ORDERED, tensors={f"{DOWN}.g_idx": None}), "g_idx' is missing")


def test_no_settings():
    assert_refused(without_settings(LLAMA), "qweight' holds codes, but no config gives their bits")


def test_configs_that_disagree_on_the_version():
    folder = edited(ORDERED)
    (folder / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    assert_refused(folder, "disagree on whether the format is gptq or gptq_v2")
