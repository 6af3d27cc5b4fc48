import copy
import json
import time

import numpy as np
import pytest
import torch

import quantkeep as qk
from quantkeep.cli.main import main
from quantkeep.formats.architecture import from_names
from quantkeep.formats.loose import Stored
from quantkeep.runtimes import RUNTIMES, objections
from quantkeep.runtimes.names import spellings
from quantkeep.runtimes.served import Served
from tests.formats import gguf_files
from tests.formats.folders import write_folder
from tests.runtimes.cases import ATTENTION, EVERY, MLP, doubled, predicted, settings, targets
from tests.runtimes.outlines import STANDARD, edited, write
from tests.support import ROOT, run_python

FIXTURES = ROOT / "tests" / "formats" / "fixtures"
SILENT, LOUD = True, False
WRONG_EXPORTS = [
    ("llava int8", "transformers", SILENT, "q_proj", "finds no target"),
    ("paligemma int8", "transformers", SILENT, "fc1", "finds no target"),
    ("vit int8", "transformers", SILENT, "query", "finds no target"),
    ("mixtral int8", "transformers", SILENT, "gate", "whole into a Linear"),
    ("mixtral int8", "sglang", SILENT, "gate", "builds these as floats"),
    ("llama4 fp8", "transformers", SILENT, "gate_up_proj", "a layer for each expert"),
    ("mixtral nvfp4 without routers", "transformers", SILENT, "w1", "global scales"),
    ("mixtral int4 without routers", "transformers", LOUD, "w1", "asymmetric"),
    ("llama4 floats with a stack of codes", "transformers", SILENT, "down_proj", "no quant_method"),
    ("llama nvfp4", "vllm", SILENT, "k_proj", "weight_global_scale"),
    ("mixtral nvfp4 without routers", "vllm", SILENT, "w3", "weight_global_scale"),
    ("mixtral floats under their names in memory", "vllm", LOUD, "experts", "in memory"),
    ("llama int8 without v_proj", "vllm", LOUD, "v_proj", "one scheme"),
    ("llama int8 without v_proj", "sglang", LOUD, "v_proj", "one scheme"),
    ("llama int8 with v_proj in int4", "vllm", LOUD, "v_proj", "one scheme"),
    ("llama fp8 in groups", "vllm", LOUD, "o_proj", "float8 group-64"),
    ("llama int8 with one scale", "vllm", LOUD, "o_proj", "int8 tensor"),
    ("llama int4 with asymmetric int8 inputs", "vllm", LOUD, "o_proj", "token asymmetric"),
    ("llama int4 with static int8 inputs", "vllm", LOUD, "o_proj", "int8 static tensor"),
    ("llama int4 with static fp8 inputs", "vllm", LOUD, "o_proj", "float8 static tensor"),
    ("llama nvfp4 with static fp8 inputs", "vllm", LOUD, "o_proj", "float8 static tensor"),
    ("llama int8 with static fp8 inputs", "vllm", SILENT, "o_proj", "the int8 kernel"),
    ("llama int8 without down_proj", "sglang", LOUD, "down_proj", "neither targets nor ignore"),
    ("llama mxfp4 from float32", "transformers", LOUD, "o_proj", "bfloat16"),
    ("llama nvfp4 from float16", "transformers", LOUD, "o_proj", "bfloat16"),
    ("t5 int8", "transformers", LOUD, "wo", "initializer"),
    ("siglip int8", "transformers", LOUD, "fc1", "initializer"),
]


@pytest.mark.parametrize(("name", "runtime", "silent", "layer", "cause"), WRONG_EXPORTS)
def test_check_objects_to_each_wrong_export(name, runtime, silent, layer, cause):
    report = qk.check(write(EVERY[name], "served"), runtime=runtime)
    (found,) = [objection for objection in report.objections if cause in objection.cause]
    assert (found.runtime, found.silent) == (runtime, silent)
    assert any(path.endswith(f".{layer}") for path in found.layers)
    assert found.remedy


@pytest.mark.parametrize("name", STANDARD)
def test_check_passes_llm_compressor_s_recipes_for_vllm(name):
    assert qk.check(write(EVERY[name], "served"), runtime="vllm").objections == ()


@pytest.mark.parametrize(
    ("outline", "expected"),
    [
        (EVERY["llama W4A16"], "right"),
        (EVERY["qwen3_moe FP8_DYNAMIC"], "right"),
        (EVERY["qwen3_moe W8A8"], "raises"),
        (EVERY["llama int8"], "raises"),  # Its Llama does not know the parts of qkv_proj.
        (EVERY["fused names alone"], "right"),
        (EVERY["an ending in ignore"], "right"),
        (EVERY["a packed layer in ignore"], "wrong"),
        (EVERY["floats among packed"], "wrong"),
        (EVERY["an int8 cache"], "right"),  # It leaves such a cache unquantized.
        (EVERY["a packed embedding"], "wrong"),
        (edited("llama NVFP4", doubled(f"{MLP}.up_proj.weight_global_scale")), "wrong"),
        (edited("llama NVFP4A16", doubled(f"{MLP}.up_proj.weight_global_scale")), "raises"),
        (edited("qwen3_moe W4A16", settings(format="mixed-precision")), "raises"),
    ],
)
def test_where_sglang_differs(outline, expected):
    assert predicted(qk.check(write(outline, "served"), runtime="sglang")) == expected


TAKERS = ["transformers", "vllm", "sglang"]


def test_spellings_satisfy_every_runtime():
    outline = copy.deepcopy(EVERY["mixtral mxfp4 without routers"])
    paths = [key.rpartition(".")[0] for key in outline["tensors"] if key.endswith("_packed")]
    architecture = from_names({}, {f"{path}.weight": (128, 128) for path in paths})
    targets(*spellings(architecture, paths))(outline["config"]["quantization_config"], {})
    report = qk.check(write(outline, "served"))
    assert (list(report.runtimes), report.objections) == (TAKERS, ())


@pytest.mark.parametrize(
    ("name", "objecting"),
    [
        ("gptq/llama", set()),
        ("gptq/auto_round_v1", set()),
        ("gptq/ordered_v1", {"vllm", "sglang"}),
        ("awq/llama", set()),
    ],
)
def test_other_methods(name, objecting):
    report = qk.check(FIXTURES / name)
    assert list(report.runtimes) == TAKERS + ["gptqmodel"] * (name != "gptq/auto_round_v1")
    assert {objection.runtime for objection in report.objections} == objecting


def fp8_folder(scale, **more):
    tensors = {
        "model.embed_tokens.weight": torch.ones(4, 4),
        f"{ATTENTION}.o_proj.weight": torch.ones(4, 4),
        f"{MLP}.down_proj.weight": torch.ones(4, 4).to(torch.float8_e4m3fn),
        f"{MLP}.down_proj.weight_scale": scale,
    }
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic"} | more
    return write_folder(tensors, {"model_type": "llama", "quantization_config": quantization})


def test_a_server_s_fp8_method():
    listed = {"ignored_layers": [f"{ATTENTION}.o_proj"]}
    assert qk.check(fp8_folder(torch.ones(()), **listed), runtime="vllm").objections == ()
    (found,) = qk.check(fp8_folder(torch.ones(())), runtime="vllm").objections
    assert (found.layers, found.silent) == ((f"{ATTENTION}.o_proj",), True)
    (found,) = qk.check(fp8_folder(torch.ones(4, 1), **listed), runtime="vllm").objections
    assert (found.layers, found.silent) == ((f"{MLP}.down_proj",), False)


def test_modelopt_s_side_file_speaks_only_to_servers():
    tensors = {"model.embed_tokens.weight": torch.ones(4, 16)}
    for name, scale in (("gate_proj", 1.0), ("up_proj", 2.0)):
        tensors[f"{MLP}.{name}.weight"] = torch.ones(4, 8, dtype=torch.uint8)
        tensors[f"{MLP}.{name}.weight_scale"] = torch.ones(4, 1).to(torch.float8_e4m3fn)
        tensors[f"{MLP}.{name}.weight_scale_2"] = torch.tensor(scale)
    folder = write_folder(tensors, {"model_type": "llama"})
    side = {"quantization": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(side))
    report = qk.check(folder)
    assert (report.format, list(report.runtimes)) == ("modelopt", ["vllm", "sglang"])
    assert ["weight_scale_2" in objection.cause for objection in report.objections] == [True, True]


def test_gguf():
    gguf_files.write("model.gguf", "other", {"a.weight": np.ones((2, 2), np.float32)})
    with pytest.warns(qk.QuantkeepWarning):
        report = qk.check("model.gguf", runtime="vllm")
    assert "no loader for the format 'gguf'" in report.objections[0].cause


def test_a_checkpoint_that_no_runtime_takes(capsys):
    qk.save({"weight": torch.ones(2, 2)}, "bare")
    (found,) = qk.check("bare").objections
    assert (found.runtime, found.silent) == (None, False)
    assert main(["check", "bare"]) == 1
    assert "No config.json" in capsys.readouterr().out


def test_servers_are_not_asked_about_a_model_without_text():
    folder = write(EVERY["vit int8"], "served")
    assert list(qk.check(folder).runtimes) == ["transformers"]
    assert "text" in qk.check(folder, runtime="vllm").objections[0].cause


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            settings(config_groups={"a": {"weights": {}, "targets": 5}}),
            qk.QuantkeepError,
            "settings",
        ),
        (settings(config_groups=[1]), qk.QuantkeepError, "settings"),
        (settings(kv_cache_scheme="fp8"), qk.QuantkeepError, "cannot be"),
        (targets("re:("), ValueError, "no regular expression"),
        (targets(*(rf"re:(.?){{30}}\1[xy]{n}?" for n in range(500))), ValueError, "time limit"),
        (settings(quant_method="unheard-of"), qk.UnsupportedError, "unknown method"),
    ],
)
def test_a_config_that_cannot_be_judged_is_an_error(change, error, message):
    with pytest.raises(qk.QuantkeepError, match=message) as caught:
        qk.check(write(edited("llama W4A16", change), "served"))
    assert isinstance(caught.value, error)


def test_damage_that_no_rule_sees_is_still_an_error():
    def change(config, tensors):
        tensors[f"{MLP}.down_proj.weight_shape"][2] = [64, 128]

    with pytest.raises(qk.CorruptCheckpointError, match="down_proj"):
        qk.check(write(edited("llama W4A16", change), "served"))


def test_targets_that_only_a_runtime_can_match_are_no_damage():
    report = qk.check(write(EVERY["fused names alone"], "served"), runtime="vllm")
    assert (report.objections, len(report.caveats)) == ((), 1)


def test_an_unknown_runtime():
    with pytest.raises(qk.UsageError, match="vllm"):
        qk.check("absent", runtime="other")


def test_the_command(capsys):
    write(EVERY["llama nvfp4"], "served")
    assert main(["check", "served", "--runtime", "transformers"]) == 0
    assert capsys.readouterr().out == "served: compressed-tensors\ntransformers 5.27.1: OK\n"
    assert main(["check", "served", "--runtime", "vllm", "--quiet"]) == 1
    text = capsys.readouterr().out
    assert all(words in text for words in ("WRONG OUTPUTS", f"{MLP}.up_proj", "remedy: Quantize"))
    assert main(["check", "served", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert list(report["runtimes"]) == TAKERS
    assert report["objections"][0].keys() == {"runtime", "layers", "cause", "remedy", "silent"}


def test_names_from_the_file_stay_text(capsys):
    text = json.dumps(EVERY["llama nvfp4"]).replace(".mlp.", r".\u001b[2J\n.")
    write(json.loads(text), "served")
    assert main(["check", "served"]) == 1
    assert r"\x1b[2J\n.up_proj" in (printed := capsys.readouterr().out)
    assert "\x1b" not in printed


def test_a_plain_model_needs_no_torch():
    code = (
        "import sys, quantkeep as qk; print(qk.check('served').objections, 'torch' in sys.modules)"
    )
    write(EVERY["llama W4A16"], "served")
    assert run_python("-c", code) == "() False\n"


@pytest.mark.parametrize("name", ["paligemma FP8_DYNAMIC", "qwen3_moe W4A16"])
def test_without_transformers_nothing_is_objected_to_on_a_guess(name):
    tensors = {key: Stored(x[0], tuple(x[1])) for key, x in EVERY[name]["tensors"].items()}
    shapes = {key.removesuffix("_packed"): tensor.shape for key, tensor in tensors.items()}
    architecture = from_names(config := EVERY[name]["config"], shapes)
    assert architecture.modules is None
    served = Served(config, tensors, bytes, architecture)
    assert objections("transformers", served) == objections("sglang", served) == []


def test_a_tower_s_names_from_an_earlier_transformers_serve_for_vllm():
    text = json.dumps(EVERY["paligemma FP8_DYNAMIC"])
    outline = json.loads(text.replace('"vision_tower.', '"vision_tower.vision_model.'))
    ignore = outline["config"]["quantization_config"]["ignore"]
    ignore[:] = [name if name == "lm_head" else f"model.{name}" for name in ignore]
    assert qk.check(write(outline, "served"), runtime="vllm").objections == ()


def test_time_is_linear_in_the_layers():
    def seconds(blocks):
        outline, tensors = copy.deepcopy(EVERY["qwen3_moe NVFP4A16"]), {}
        for block in range(blocks):
            for key, (dtype, shape, _) in outline["tensors"].items():
                tensors[key.replace("layers.0", f"layers.{block}")] = Stored(dtype, tuple(shape))
        paths = [key.removesuffix(".weight_packed") for key in tensors if key.endswith("packed")]
        config = outline["config"]
        names = [*paths[::2], *(f"re:{path}$" for path in paths[1::2])]
        targets(*names)(config["quantization_config"], {})
        architecture = from_names({}, {f"{path}.weight": (128, 128) for path in [*paths, "wte"]})
        served, start = Served(config, tensors, str.encode, architecture), time.process_time()
        assert all(objections(runtime, served) for runtime in RUNTIMES)
        return time.process_time() - start

    assert seconds(240) < 25 * seconds(24)
