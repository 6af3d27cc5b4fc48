"""What a conversion may replace, and what it takes along."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import quantkeep as qk
from quantkeep.cli.main import main
from tests.support import files_of
from tests.support.architectures import LLAMA


@pytest.fixture(autouse=True)
def _source():
    LLAMA.build().save_pretrained("float")
    write("float", {"README.md": "theirs", "tokenizer.json": '{"of": "source"}'})


def write(folder, files):
    Path(folder).mkdir(exist_ok=True)
    for name, text in files.items():
        Path(folder, name).write_text(text)


def quantize(src="float", dst="out"):
    return main(["quantize", src, dst, "--scheme", "int8"])


def test_the_users_own_files_survive(capsys):
    write("out", {"README.md": "mine", "notes.txt": "mine"})
    for _ in range(2):
        assert quantize() == 0
        assert files_of("out")["README.md"] == files_of("out")["notes.txt"] == b"mine"
    assert "keeps its own README.md" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "config.json"])
@pytest.mark.parametrize("beside_weights", [False, True])
def test_a_file_that_loaders_would_take_for_the_new_models_is_refused(name, beside_weights, capsys):
    if beside_weights:
        qk.save(LLAMA.build(1), "out")
    write("out", {name: '{"of": "mine"}'})
    before = files_of("out")
    assert quantize() == 2
    assert name in capsys.readouterr().err
    assert files_of("out") == before


def test_a_result_has_only_its_own_sources_files():
    write(shutil.copytree("float", "earlier"), {"chat_template.jinja": "old", "README.md": "old"})
    write("earlier", {"tokenizer.json": '{"of": "earlier"}'})
    assert quantize("earlier") == quantize("float") == quantize("float", "fresh") == 0
    assert files_of("out") == files_of("fresh")


def test_the_replaced_checkpoints_quantization_settings_go_with_it():
    LLAMA.build(1).save_pretrained("out")
    write("out", {"quantize_config.json": '{"bits": 4}'})
    assert quantize() == quantize("float", "fresh") == 0
    assert files_of("out") == files_of("fresh")


def test_a_script_that_adds_to_its_result_runs_again():
    for seed in range(2):
        LLAMA.build(seed).save_pretrained("float")
        assert quantize() == 0
        write("out", {"chat_template.jinja": "added", "tokenizer.json": '{"of": "an edit"}'})
        assert main(["dequantize", "out", "again"]) == 0
    assert files_of("again")["tokenizer.json"] == b'{"of": "an edit"}'


def test_a_save_over_a_result_keeps_its_tokenizer():
    assert quantize() == 0
    qk.save(qk.load("out"), "out")
    assert files_of("out")["tokenizer.json"] == files_of("float")["tokenizer.json"]


@pytest.mark.parametrize(
    ("src", "dst"),
    [
        ("linked", "float"),
        ("twice", "linked"),
        ("linked", "float/model.safetensors"),
        ("float", "alias"),
        ("float/model.safetensors", "float/../float"),
        ("sharded", "sharded/model.safetensors"),
        ("sharded/model.safetensors.index.json", "sharded/model.safetensors"),
    ],
)
def test_a_source_is_never_its_own_destination(src, dst):
    LLAMA.build().save_pretrained("sharded", max_shard_size="200KB")
    Path("alias").symlink_to("float")
    for folder, target in (("linked", "float"), ("twice", "linked")):
        Path(folder).mkdir()
        for name in os.listdir(target):
            Path(folder, name).symlink_to(f"../{target}/{name}")
    before = files_of("float"), files_of("sharded")
    assert quantize(src, dst) == 2
    assert (files_of("float"), files_of("sharded")) == before
    assert quantize(src, "float/int8.safetensors") == 0


@pytest.mark.parametrize("command", ["dequantize", "convert --to float", "convert --to quantkeep"])
@pytest.mark.parametrize("kind", ["quantkeep", "compressed-tensors"])
def test_swapped_arguments_do_not_replace_a_quantized_checkpoint(command, kind):
    assert quantize("float", "first") == 0
    qk.convert("first", "packed", to=kind)
    before = files_of("packed")
    assert main([*command.split(), "float", "packed"]) == 2
    assert files_of("packed") == before
    for source in ("float", "float", "packed", "packed"):
        assert main([*command.split(), source, "export"]) == 0


def test_no_file_from_outside_the_source_travels(tmp_path, capsys):
    write("home", {"secret": "key"})
    write("float/.git", {"config": "token"})
    write("float/docs", {"card.md": "card"})
    links = {"notes.md": tmp_path / "home/secret", "git.md": ".git/config", "a.md": "docs/card.md"}
    for name, target in links.items():
        Path("float", name).symlink_to(target)
    assert quantize() == 0
    assert links.keys() & files_of("out").keys() == {"a.md"}
    assert "git.md, notes.md" in capsys.readouterr().err

    Path("home/login.json").write_text(json.dumps({"token": "key"}))
    Path("float/config.json").unlink()
    Path("float/config.json").symlink_to(tmp_path / "home/login.json")
    assert quantize("float", "other") == 1
    assert not Path("other").exists()


def test_links_into_the_hubs_cache_are_followed():
    for folder in ("cache/model/snapshots/main", "cache/model/blobs", "cache/blobs/aa"):
        Path(folder).mkdir(parents=True)
    for at, file in enumerate(Path("float").iterdir()):
        blob = Path(shutil.copy(file, f"cache/model/blobs/{at:064x}"))
        if file.suffix == ".safetensors":
            blob.rename(f"cache/blobs/aa/{blob.name}")
            blob.symlink_to(f"../../blobs/aa/{blob.name}")
        Path("cache/model/snapshots/main", file.name).symlink_to(f"../../blobs/{blob.name}")
    assert quantize("cache/model/snapshots/main") == quantize("float", "fresh") == 0
    assert files_of("out") == files_of("fresh")


def test_private_files_stay_private_and_old_weights_stay_behind():
    old = ["tf_model.h5", "flax_model.msgpack", "model.ONNX", "model.ckpt", "rust_model.ot"]
    write("float", dict.fromkeys([*old, "token.txt"], "data"))
    for name in ("token.txt", "model.safetensors"):
        Path("float", name).chmod(0o600)
    assert quantize() == 0
    modes = {path.name: path.stat().st_mode & 0o777 for path in Path("out").iterdir()}
    assert modes["token.txt"] == modes["model.safetensors"] == 0o600
    assert modes["README.md"] == Path("float/README.md").stat().st_mode & 0o777
    assert modes.keys().isdisjoint(old)
    assert isinstance(qk.load("out"), torch.nn.Module)
