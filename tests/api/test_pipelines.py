"""A diffusers pipeline, as a folder and live. Diffusers itself is the judge of each result."""

import json
import os
import pickle
import shutil
from pathlib import Path

import accelerate
import diffusers
import fsspec
import peft
import pytest
import torch
import transformers
from optimum import quanto
from torch import nn

import quantkeep as qk
from quantkeep.cli.main import main
from quantkeep.container.pipeline_commit import replacing_pipeline
from tests.support import files_of, fingerprint
from tests.support.crashes import in_child, interrupt, kill, stop_at
from tests.support.diffusion import flux_pipeline, picture, unet
from tests.support.hub import COMMITS, serving

MODELS = ["text_encoder", "text_encoder_2", "transformer", "vae"]
plainly = diffusers.DiffusionPipeline.from_pretrained


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    flux_pipeline().save_pretrained(folder / "float")
    assert quantize(folder / "float", folder / "packed") == 0
    return folder


@pytest.fixture(autouse=True)
def _folders(originals, tmp_path):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)


def quantize(src="float", dst="out", *more):
    return main(["quantize", str(src), str(dst), "--scheme", "int8", *more])


def packed_in(path):
    return {layer.name for layer in qk.inspect(path).layers if layer.quantized}


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_quantize_gives_a_whole_pipeline_and_leaves_the_vae(capsys, integration):
    assert quantize() == 0
    output = capsys.readouterr().out
    assert all(f"  {name}: quantized" in output for name in MODELS)
    for name in ("vae", "tokenizer", "tokenizer_2", "scheduler"):
        assert files_of(f"out/{name}") == files_of(f"float/{name}")
    assert sorted(os.listdir("out")) == sorted(os.listdir("float"))
    expected = picture(qk.quantize(flux_pipeline(), "int8"))
    assert not torch.equal(picture(flux_pipeline()), expected)
    assert torch.equal(picture(qk.load("out")), expected)
    assert torch.equal(picture(plainly("out")), expected)


def test_dequantize_gives_what_plain_diffusers_opens():
    with pytest.raises((ValueError, RuntimeError)):
        plainly("packed")
    assert main(["dequantize", "packed", "floats"]) == main(["diff", "packed", "floats"]) == 0
    torch.testing.assert_close(picture(plainly("floats")), picture(qk.load("packed")))
    report = qk.convert("floats", "half", to="float", dtype=torch.bfloat16)
    assert list(report.models) == MODELS
    assert {layer.scheme for layer in qk.inspect("half").layers} == {"bfloat16"}
    assert main(["dequantize", "float", "packed"]) == 2  # The arguments may be swapped.


@pytest.mark.usefixtures("without_repacking")
def test_other_targets_take_the_quantized_models(monkeypatch):
    # Its check asks for a GPU, which bitsandbytes does not need.
    quantizer = diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *arguments, **options: None)
    monkeypatch.setattr(quantizer, "update_device_map", lambda self, given: {"": "cpu"})
    flags = "--scheme nf4 --to bitsandbytes --allow-lossy"
    assert main(["quantize", "float", "nf4", *flags.split()]) == main(["check", "nf4"]) == 0
    expected = picture(qk.load("nf4", portable=True))
    torch.testing.assert_close(picture(plainly("nf4", torch_dtype=torch.float32)), expected)
    with pytest.warns(qk.QuantkeepWarning, match="Diffusers has no loader|Not every runtime"):
        qk.convert("packed", "out", to="compressed-tensors", allow_lossy=True)
    assert files_of("out/vae") == files_of("float/vae")
    assert qk.diff("packed", "out").equal
    with pytest.raises(qk.UsageError, match="holds only floats"):
        qk.convert("float", "other", to="awq")


@pytest.mark.parametrize(
    ("options", "models"),
    [
        ("--include vae", MODELS),
        ("--exclude text_encoder*", ["transformer"]),
        ("--exclude text_encoder --exclude transformer", ["text_encoder_2"]),
    ],
)
def test_patterns_name_models(options, models):
    assert quantize("float", "out", *options.split()) == 0
    assert sorted({name.partition(".")[0] for name in packed_in("out")}) == models


def test_patterns_name_layers_in_files_and_live_alike(capsys):
    options = {"exclude": ["transformer.proj_out", "q"], "include": "vae.decoder"}
    qk.save(qk.quantize(flux_pipeline(), "int8", **options), "live")
    flags = "--exclude transformer.proj_out --exclude q --include vae.decoder"
    assert quantize("float", "out", *flags.split()) == 0
    assert (found := packed_in("out")) == packed_in("live")
    assert {name.rpartition("0.")[2] for name in packed_in("packed") - found} == {
        "transformer.proj_out.weight",
        "SelfAttention.q.weight",
    }
    assert {name.split(".")[1] for name in found if name.startswith("vae")} == {"decoder"}
    assert quantize("float", "out", "--exclude", "unet") == 2
    assert quantize("packed", "out") == 1
    assert "packed/text_encoder: " in capsys.readouterr().err


def test_a_float_model_opens_after_its_conversion():
    qk.convert("float/vae", "out", to="quantkeep")
    assert fingerprint(qk.load("out")) == fingerprint(flux_pipeline().vae)


def test_reports_name_each_model(capsys):
    whole = qk.inspect("packed")
    assert whole.models == {name: qk.inspect(f"packed/{name}") for name in MODELS}
    assert whole.nbytes == sum(report.nbytes for report in whole.models.values())
    assert qk.load_state_dict("packed").keys() == {layer.name for layer in whole.layers}
    assert [x.checksummed for x in qk.verify("packed").models.values()] == [True] * 3 + [False]
    report = qk.diff("float", "packed/model_index.json")
    assert [own.equal for own in report.models.values()] == [False] * 3 + [True]
    assert {layer.name for layer in report.layers} == packed_in("packed")
    for command, status in [
        ("inspect packed", 0),
        ("inspect packed --json", 0),
        ("verify packed", 0),
        ("check float", 0),
        ("check packed", 1),
        ("diff float packed --plot plot.svg", 1),
        ("convert packed copy --to quantkeep", 0),
    ]:
        assert main(command.split()) == status, command
        output = capsys.readouterr().out
        assert all(name in output for name in MODELS), command
    assert main(["diff", "float", "packed/vae"]) == 2


def test_diff_sees_settings_and_missing_parts():
    shutil.copytree("float", "other")
    edit("other/scheduler/scheduler_config.json", shift=3.0, _diffusers_version="0.1")
    assert [layer.name for layer in qk.diff("float", "other").layers] == ["scheduler.shift"]
    shutil.rmtree("other/vae")
    assert qk.diff("float", "other").missing == ("vae",)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("transformer/diffusion_pytorch_model.safetensors", lambda old: old[:-1] + b"!"),
        ("tokenizer/tokenizer.json", lambda old: old[:100]),
        ("model_index.json", lambda old: b"[]"),
        ("text_encoder_2/model.safetensors", None),
        ("vae/config.json", None),
    ],
)
def test_damage_is_named(name, data):
    path = Path("packed", name)
    path.write_bytes(data(path.read_bytes())) if data else path.unlink()
    for call in (qk.verify, qk.load):
        with pytest.raises(qk.QuantkeepError, match=name.partition("/")[0]):
            call("packed")


def test_a_failure_in_the_last_model_leaves_the_destination():
    before = files_of("packed")
    pipeline = flux_pipeline(1)
    pipeline.transformer.proj_out.weight.data[0, 0] = torch.nan
    pipeline.save_pretrained("broken")
    assert quantize("broken", "packed") == quantize("broken", "new/out") == 1
    assert files_of("packed") == before
    assert not Path("new").exists()


def test_a_repository_as_it_is_published():
    """It has only a variant, the same weights again at the top, a card, and a local path."""
    flux_pipeline().save_pretrained("source", variant="fp16", max_shard_size="20KB")
    shutil.copy("float/vae/diffusion_pytorch_model.safetensors", "source/ae.safetensors")
    shutil.copytree("float/vae", "source/vae_1_0")
    shutil.move("source/tokenizer", "shared")
    Path("source/tokenizer").symlink_to("../shared")
    Path("shared/secret.txt").write_text("key")
    Path("source/README.md").write_text("card")
    edit("source/model_index.json", _name_or_path="/home/alice/flux", unknown=[1, 2])
    Path("source/model_index.json").write_bytes(
        b"\xef\xbb\xbf" + Path("source/model_index.json").read_bytes()
    )
    assert quantize("source") == 0
    assert sorted(os.listdir("out")) == sorted([*os.listdir("float"), "README.md"])
    assert files_of("out/tokenizer") == files_of("float/tokenizer")
    assert b"alice" not in files_of("out")["model_index.json"]
    assert torch.equal(picture(qk.load("out")), picture(qk.load("packed")))
    assert type(diffusers.AutoencoderKL.from_pretrained("out/vae")) is diffusers.AutoencoderKL


def test_a_partial_download_is_handled_as_far_as_it_goes():
    Path("float/text_encoder_2/model.safetensors").unlink()
    with pytest.warns(qk.QuantkeepWarning, match="lacks the files of text_encoder_2"):
        assert len(qk.convert("float", "out", to="float").models) == 3
    assert quantize("float", "packed") == 2  # Its own text encoder would pass for the source's.
    (given := flux_pipeline(1)).text_encoder_2 = flux_pipeline().text_encoder_2
    assert qk.load("out", given) is given
    assert torch.equal(picture(given), picture(flux_pipeline()))


def test_only_the_old_pipeline_is_replaced(capsys):
    flux_pipeline(1).save_pretrained("out", max_shard_size="20KB")
    own = {"README.md": b"mine", "transformer/notes.txt": b"mine", "samples/0.png": b"mine"}
    for name, data in (own | {"tokenizer/added_tokens.json": b"{}"}).items():
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_bytes(data)
    shutil.move("out/vae", "shared")
    Path("out/vae").symlink_to("../shared")
    shared = files_of("shared")
    Path("float/README.md").write_text("theirs")
    assert quantize() == 0
    assert "keeps its own README.md" in capsys.readouterr().err
    assert files_of("out") == files_of("packed") | own
    assert files_of("shared") == shared


@pytest.mark.parametrize("dst", ["float", "alias", "float/vae", "mine", "x.safetensors", "x.gguf"])
def test_a_destination_that_is_no_place_for_it_is_refused(dst):
    Path("alias").symlink_to("float")
    shutil.copytree("float/tokenizer", "mine/tokenizer")
    before = files_of(".")
    assert quantize("float", dst) == 2
    assert files_of(".") == before


def frozen(pipeline):
    quanto.quantize(pipeline.transformer, weights="qfloat8")
    quanto.freeze(pipeline.transformer)
    return pipeline


def test_a_live_pipeline_is_saved_exactly():
    saved = frozen(flux_pipeline())
    qk.save(saved, "saved", extra={"step": 3})
    loaded, extra = qk.load("saved", with_extra=True)
    assert extra == qk.load_extra("saved") == {"step": 3}
    for name in MODELS:
        assert fingerprint(getattr(loaded, name)) == fingerprint(getattr(saved, name))
    expected = picture(saved)
    assert torch.equal(picture(loaded), expected)
    spilled = qk.load("saved", device_map={"transformer.transformer_blocks": "disk"})
    assert spilled.transformer.transformer_blocks[0].attn.to_q.weight.is_meta
    assert torch.equal(picture(spilled), expected)
    qk.save(saved, "floats", dequantize=True)
    torch.testing.assert_close(picture(plainly("floats")), expected)
    with qk.dequantize_on_save(saved):
        assert "x_embedder.weight" in saved.transformer.state_dict()
    assert "x_embedder.weight" not in saved.transformer.state_dict()
    assert "transformer.x_embedder.weight" in qk.dequantized_state_dict(saved)
    assert qk.dequantize(saved) is saved
    assert type(saved.transformer.x_embedder) is nn.Linear
    torch.testing.assert_close(picture(saved), expected)


def test_a_background_save_holds_the_state_at_the_call():
    qk.save(pipeline := frozen(flux_pipeline()), "expected", extra={"step": 3})
    with pytest.raises(qk.UsageError, match="holds a model"):
        qk.save_async(pipeline, "float/vae")
    pending = qk.save_async(pipeline, "out", extra={"step": 3})
    for name in MODELS:
        list(getattr(pipeline, name).parameters())[-1].data.add_(1)
    pending.result()
    assert files_of("out") == files_of("expected")


def test_a_pipeline_is_saved_under_offloading_and_wrappers():
    pipeline = qk.quantize(flux_pipeline(), "fp8")
    config = peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False)
    pipeline.transformer = peft.get_peft_model(pipeline.transformer, config)
    expected = picture(pickle.loads(pickle.dumps(qk.make_picklable(pipeline))))
    for name in MODELS:  # As enable_sequential_cpu_offload does, which needs a GPU.
        accelerate.cpu_offload(getattr(pipeline, name), torch.device("cpu"))
    assert torch.equal(picture(pipeline), expected)
    qk.save(pipeline, "saved")
    assert torch.equal(picture(qk.load("saved")), expected)
    qk.save(pipeline, "floats", dequantize=True)
    torch.testing.assert_close(picture(plainly("floats")), expected)


def test_a_lora_is_loaded_over_quanto_under_dequantize_on_save():
    trained, pipeline = frozen(flux_pipeline()), frozen(flux_pipeline())
    config = peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False)
    trained.transformer.add_adapter(config)
    trained.save_lora_weights("lora", peft.get_peft_model_state_dict(trained.transformer))
    with qk.dequantize_on_save(pipeline):
        pipeline.load_lora_weights("lora")
    qk.save(pipeline, "saved")
    assert torch.equal(picture(qk.load("saved")), picture(trained))


def test_later_saves_share_the_frozen_models():
    pipeline = qk.load("packed")
    for _ in range(2):
        qk.save(pipeline, "run", reuse="run")
    qk.save(pipeline, "later", reuse="run")
    for name in MODELS:
        assert any(file.stat().st_nlink > 1 for file in Path("later", name).iterdir())


def test_calibration_gets_the_pipeline_and_a_failure_changes_no_model():
    pipeline = flux_pipeline()
    before = fingerprint(pipeline.text_encoder)
    with pytest.raises(qk.UsageError, match="never reached 'text_encoder"):
        qk.quantize(pipeline, "int8", activations="int8", calibrate=lambda pipeline: None)
    assert fingerprint(pipeline.text_encoder) == before
    expected = picture(qk.fake_quantize(pipeline, "int8", activations="int8", calibrate=picture))
    assert torch.equal(picture(qk.freeze(pipeline)), expected)


def test_a_given_pipeline_is_unchanged_by_a_failure():
    given = flux_pipeline(1)
    given.vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    before = fingerprint(given.transformer)
    with pytest.raises(qk.ModelMismatchError, match="packed/vae"):
        qk.load("packed", given)
    assert fingerprint(given.transformer) == before
    with pytest.raises(qk.UsageError, match="subfolder: text_encoder"):
        qk.load("packed", given.transformer)


@pytest.mark.parametrize(
    "changes",
    [
        {"_class_name": ["pipeline", "Mine"]},
        {"_class_name": "AutoencoderKL"},
        {"scheduler": ["this", "s"]},
        {"tokenizer": ["transformers", "AutoModel"]},
        {"scheduler": ["diffusers", "DiffusionPipeline"]},
    ],
)
def test_the_index_selects_only_the_libraries_own_classes(changes, capsys):
    edit("packed/model_index.json", **changes)
    with pytest.raises(qk.UnsupportedError, match="Build the pipeline yourself"):
        qk.load("packed")
    assert "Zen" not in capsys.readouterr().out


def test_the_index_overrules_the_class_in_a_text_encoders_config():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
    config = transformers.Qwen3Config(
        vocab_size=8, num_hidden_layers=1, num_key_value_heads=2, **sizes
    )
    shutil.rmtree("float/text_encoder_2")
    transformers.Qwen3ForCausalLM(config).save_pretrained("float/text_encoder_2")
    edit("float/model_index.json", text_encoder_2=["transformers", "Qwen3Model"])
    edit("float/text_encoder/config.json", architectures=["CLIPModel"])
    ours, theirs = qk.load("float"), plainly("float")
    for name in MODELS:
        assert fingerprint(getattr(ours, name)) == fingerprint(getattr(theirs, name))


def test_stable_diffusion_with_a_safety_checker_and_two_controlnets():
    parts, sizes = flux_pipeline(), {"hidden_size": 32, "num_hidden_layers": 1}
    sizes |= {"intermediate_size": 32, "num_attention_heads": 2}
    clip = transformers.CLIPConfig(vision_config=sizes | {"image_size": 32}, projection_dim=8)
    small = {"conditioning_embedding_out_channels": (4,)}
    nets = [diffusers.ControlNetModel.from_unet(unet(), **small) for _ in range(2)]
    saved = diffusers.StableDiffusionControlNetPipeline(
        *(parts.vae, parts.text_encoder, parts.tokenizer, unet(), nets, diffusers.DDIMScheduler()),
        diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker(clip),
        transformers.CLIPImageProcessor(),
    )
    saved.save_pretrained("source")
    assert quantize("source") == 0
    packed = {name.partition(".")[0] for name in packed_in("out")}
    assert packed == {"controlnet", "controlnet_1", "text_encoder", "unet"}
    qk.save(qk.load("out"), "again")
    loaded = qk.load("again")
    assert len(loaded.controlnet.nets) == 2
    assert fingerprint(loaded.safety_checker) == fingerprint(saved.safety_checker.eval())


def test_on_a_store():
    try:
        for source in ("float", "packed"):
            qk.convert(source, "memory://pipelines/out", to="quantkeep")
        assert qk.verify("memory://pipelines/out").checksummed
        assert torch.equal(picture(qk.load("memory://pipelines/out")), picture(qk.load("packed")))
        assert len(fsspec.filesystem("memory").find("/pipelines/out")) == len(files_of("packed"))
    finally:
        fsspec.filesystem("memory").rm("/pipelines", recursive=True)


def test_a_hub_id_brings_each_model_once(tmp_path):
    root = shutil.copytree("packed", Path("hub", COMMITS["main"]))
    weights = root / "vae/diffusion_pytorch_model.safetensors"
    for name in ("flux1-dev.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors"):
        shutil.copy(weights, root / name)
    program = """
import quantkeep as qk
print(*qk.inspect("owner/model").models)
print(*qk.verify("owner/model").models)
"""
    with serving(tmp_path) as hub:
        assert hub.run(program).split() == MODELS * 2
    assert not [path for path in hub.requests if "flux1-dev" in path or "fp16" in path]


def write(folder, value):
    files = {"model_index.json": b'{"a": ["x", "X"], "b": ["x", "X"], "s": ["x", "Scheduler"]}'}
    files["s/scheduler_config.json"] = b"%d" % value
    with replacing_pipeline(Path(folder), files, ["a", "b"]) as stage:
        for name in "ab":
            qk.save({"x": torch.tensor(value)}, stage / name, durable=False)


@pytest.mark.parametrize("how", [kill, interrupt])
def test_a_crash_at_any_step_leaves_one_whole_pipeline(how):
    write("old", 1)
    write("new", 2)
    seen, step, status = [], 0, 1
    while status:
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("old", "out")
        status = in_child(lambda step=step: (stop_at(step, how), write("out", 2)))
        (value,) = {int(x) for x in qk.load_state_dict("out").values()}
        if Path("out/model_index.json").read_bytes().startswith(b"{"):  # Other tools go by it.
            visible = {k: v for k, v in files_of("out").items() if not k.startswith(".")}
            assert visible == files_of("old" if value == 1 else "new")
        else:
            assert (how, value) == (kill, 2)
            with pytest.raises(qk.CorruptCheckpointError, match="was interrupted"):
                qk.verify("out")
        write("out", 2)
        assert files_of("out") == files_of("new")
        seen.append(value)
        step += 3
    assert seen == sorted(seen)
    assert seen[0] == 1
