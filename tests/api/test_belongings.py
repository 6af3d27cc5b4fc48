"""A conversion keeps what belongs to the model, and leaves the rest."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantkeep as qk
from quantkeep.cli.main import main
from quantkeep.container import belongings, remote
from tests.formats import gguf_files
from tests.support import files_of, texts
from tests.support.architectures import LLAMA

PARTS = (
    *("mtp.safetensors", "model-mtp.safetensors", "sparse_linear.pt", "1_Pooling/config.json"),
    *("2_Dense/config.json", "2_Dense/model.safetensors", "adapters/fr/adapter_model.safetensors"),
    *("additional_chat_templates/tools.jinja", "assets/logo.png"),
)
COPIES = (
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "model.fp16.safetensors"),
    *("model-00001-of-00002.safetensors", "consolidated.safetensors", "model.onnx", "q4.gguf"),
    *("onnx/config.json", "original/tokenizer.model", "checkpoint-5/config.json", "runs/a/log"),
    *("optimizer.pt", "training_args.bin", "1_Pooling/.token", ".cache/config.json"),
)


def add(folder, names):
    for name in names:
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith((".safetensors", ".pt")):
            (torch.save if name.endswith(".pt") else save_file)({"mtp.weight": torch.ones(2)}, path)
        else:
            path.write_text(json.dumps({"name": name}))


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def quantize(src="float", dst="out"):
    return main(["quantize", src, dst, "--scheme", "int8"])


@pytest.fixture(autouse=True)
def _source():
    LLAMA.build().save_pretrained("float")


def test_every_target_keeps_the_models_parts_and_no_old_copy(capsys):
    add("float", PARTS + COPIES)
    state = load_file("float/model.safetensors")
    torch.save(state, "float/tiny-llama.pth")
    save_file(state, "float/tiny-llama.safetensors", None)
    save_file(state, "float/model.safetensors", {"format": "pt", "author": "Ada"})
    assert quantize("float", "float/earlier") == 0
    steps = [
        "quantize float packed --scheme int8",
        "convert packed served --to compressed-tensors",
        "convert served sealed --to quantkeep",
        "dequantize sealed back",
    ]
    expected = {name: Path("float", name).read_bytes() for name in PARTS}
    for step in steps * 2:
        result = step.split()[2]
        assert main(step.split()) == main(["verify", result]) == 0
        found = files_of(result)
        for name in ("config.json", "generation_config.json", "model.safetensors"):
            del found[name]
        assert found == expected
        assert safe_open(f"{result}/model.safetensors", "pt").metadata()["author"] == "Ada"
    assert "left out checkpoint-5/, consolidated.safetensors, earlier/" in capsys.readouterr().out
    assert set(belongings.among(PARTS + COPIES)) == set(PARTS)


def test_an_adapter_beside_its_base_still_applies(tmp_path):
    model = with_lora(LLAMA.build())
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "float")
    model.save_pretrained("float", save_embedding_layers=False)
    for _ in range(2):
        qk.convert("float", "out", to="float")
    assert str(tmp_path) not in Path("out/adapter_config.json").read_text()
    assert torch.equal(LLAMA.run(AutoModelForCausalLM.from_pretrained("out")), LLAMA.run(model))


def test_a_merged_adapter_is_not_applied_twice(integration):
    (model := with_lora(qk.quantize(LLAMA.build(), "int8"))).save_pretrained("tuned")
    assert "adapter_config.json" in qk.convert("tuned", "copy", to="quantkeep").carried
    assert "adapter_model.safetensors" in qk.convert("copy", "out", to="float").left_out
    merged = AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(LLAMA.run(merged), LLAMA.run(model))


@pytest.mark.parametrize("out", ["out", "memory://belongings/out"])
def test_a_result_loses_what_its_new_source_lacks(out):
    add(shutil.copytree("float", "earlier"), [*PARTS, "adapter_config.json"])
    qk.convert("earlier", out, to="float")
    qk.convert(out, "again", to="float")
    assert files_of("again").keys() == files_of("earlier").keys()
    qk.convert("float", out, to="float")
    assert qk.convert(out, "again", to="float").carried == ("generation_config.json",)
    assert sorted(os.listdir("again")) == sorted(os.listdir("float"))


def test_only_what_is_ours_is_replaced_below_the_destination():
    add("float", PARTS)
    shutil.copytree("float/2_Dense", "elsewhere")
    Path("elsewhere/config.json").unlink()
    Path("linked").mkdir()
    Path("linked/2_Dense").symlink_to("../elsewhere")
    Path("mine/1_Pooling").mkdir(parents=True)
    Path("mine/1_Pooling/config.json").write_text("mine")
    Path("weights").mkdir()
    Path("weights/mtp.safetensors").write_text("mine")
    for dst in ("linked", "mine", "weights"):
        before = files_of(dst), files_of("elsewhere")
        assert quantize("float", dst) == 2
        assert (files_of(dst), files_of("elsewhere")) == before
    assert quantize() == 0
    assert main(["convert", "out/2_Dense", "out", "--to", "quantkeep"]) == 2


def test_an_old_shard_gives_way_to_a_part_of_its_name():
    add("float", ["mtp.safetensors"])
    add("out", ["mtp.safetensors"])
    index = {"weight_map": {"mtp.weight": "mtp.safetensors"}}
    Path("out/model.safetensors.index.json").write_text(json.dumps(index))
    assert quantize() == main(["verify", "out"]) == 0


def test_a_conversion_that_stops_among_its_subfolders_is_finished_by_the_next(monkeypatch):
    add("float", PARTS)
    place = remote.place
    with monkeypatch.context() as patch:
        patch.setattr(remote, "place", lambda a, b: 1 / 0 if "2_Dense" in str(b) else place(a, b))
        assert quantize() == 0
    assert main(["verify", "out"]) == 1
    assert quantize() == quantize("float", "fresh") == 0
    assert files_of("out") == files_of("fresh")


def test_nothing_private_travels_from_a_subfolder():
    add("float", ["data/patients.csv", "1_Pooling/config.json"])
    add("home", ["config.json"])
    Path("float/1_Pooling").chmod(0o700)
    Path("float/2_Dense").symlink_to("../home")
    Path("float/1_Pooling/key.json").symlink_to("../../home/config.json")
    Path("float/1_Pooling/loop").symlink_to("..")
    with pytest.warns(qk.QuantkeepWarning) as caught:
        report = qk.convert("float", "out", to="float")
    assert report.left_out == ("1_Pooling/key.json", "2_Dense/", "data/")
    assert all(name in str([w.message for w in caught]) for name in report.left_out)
    assert [name for name in files_of("out") if "/" in name] == ["1_Pooling/config.json"]
    assert Path("out/1_Pooling/config.json").stat().st_mode & 0o777 == 0o600


def test_codes_outside_the_index_are_mentioned():
    codes = {"mtp.weight": torch.ones(2, 2).char(), "mtp.weight_scale": torch.ones(1)}
    save_file(codes, "float/mtp.safetensors")
    with pytest.warns(qk.QuantkeepWarning, match="mtp.safetensors in float stay quantized"):
        qk.convert("float", "out", to="float")


def test_metadata_travels_without_paths_or_what_described_the_old_bytes():
    kept = {"author": "Ada", "modelspec.title": "Tiny", "tags": '{"a":  1}'}
    stale = {"modelspec.hash_sha256": "0x1", "quantization_format": "x", "cache": "/home/ada/x"}
    settings = {"ss_datasets": json.dumps([{"image_dir": "/home/ada/cats", "repeats": 2}])}
    save_file({"a.weight": torch.ones(2, 2)}, "a.safetensors", kept | stale | settings)
    qk.convert("a.safetensors", "b.safetensors", to="float")
    found = safe_open("b.safetensors", "pt").metadata()
    assert {key: text for key, text in found.items() if not key.startswith("quantkeep.")} == (
        kept | {"format": "pt", "ss_datasets": '[{"repeats": 2}]'}
    )


def test_the_sizes_are_those_of_the_weight_files(capsys):
    report = qk.convert("float", "out", to="float", dtype=torch.float16, max_shard_size="200KB")
    sizes = [sum(f.stat().st_size for f in Path(x).glob("*.safetensors")) for x in ("float", "out")]
    assert [report.size_before, report.size_after] == sizes
    assert quantize("float", "packed") == 0
    size = Path("packed/model.safetensors").stat().st_size
    assert f"{sizes[0] / 1e6:.1f} MB -> {size / 1e3:.1f} kB" in capsys.readouterr().out


def write_gguf(path, split="gpt-2"):
    model = LLAMA.build()
    settings = gguf_files.settings_of(model.config) | texts.gguf_settings(split)
    gguf_files.write(path, "llama", gguf_files.tensors_of(model, "llama"), settings)


@pytest.mark.parametrize(
    "command", ["dequantize", "convert --to quantkeep", "quantize --scheme fp8"]
)
def test_a_ggufs_tokenizer_comes_along(command):
    write_gguf("model.gguf")
    Path("tokenizer_config.json").write_text('{"bos_token": "another model"}')
    for _ in range(2):
        assert main([*command.split(), "model.gguf", "out"]) == 0
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert tokenizer(texts.TEXT).input_ids == texts.tokenizer()(texts.TEXT).input_ids
    assert tokenizer.apply_chat_template([{"content": "a"}], tokenize=False) == "a!"


def test_a_split_rule_that_transformers_lacks_is_mentioned():
    write_gguf("model.gguf", "novel")
    with pytest.warns(qk.QuantkeepWarning, match="'novel'"):
        qk.convert("model.gguf", "out", to="float")


@pytest.mark.parametrize("name", ["model.gguf", "Model.GGUF"])
def test_a_gguf_is_no_destination_for_another_format(name):
    assert main(["convert", "float", name, "--to", "quantkeep"]) == 2
    assert main(["dequantize", "float", name]) == 2
    for options in ({}, {"dequantize": True}):
        with pytest.raises(qk.UsageError, match="GGUF file"):
            qk.save(LLAMA.build(), name, **options)
    assert os.listdir() == ["float"]
