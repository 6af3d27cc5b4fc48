"""Split GGUF models, folders of them, and the scales that llama.cpp keeps beside NVFP4."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from upath import UPath

import quantkeep as qk
from tests.formats.folders import digests, floats_of, schemes
from tests.formats.gguf_files import Type, settings_of, tensors_of, write
from tests.formats.routes import assert_every_route
from tests.formats.test_gguf import MODELS, build, write_model


def split(name="qwen2", stem="split/m", **options):
    architecture, model = build(name)
    Path(stem).parent.mkdir(exist_ok=True)
    tensors, options = (
        tensors_of(model, architecture, Type.Q8_0),
        {"split_max_tensors": 8} | options,
    )
    write(Path(f"{stem}.gguf"), architecture, tensors, settings_of(model.config), **options)
    return sorted(Path().glob(f"{stem}-*"))


@pytest.mark.parametrize(
    ("name", "options"), [("llama 3", {}), ("qwen3moe", {"small_first_shard": True})]
)
def test_any_part_or_the_folder_stands_for_the_whole(name, options):
    parts, expected = split(name, **options), floats_of(write_model(name, Type.Q8_0)[0])
    assert len(parts) > 2
    assert qk.inspect(parts[1]).files == tuple(part.name for part in parts)
    for source in (parts[0], parts[-1]):
        assert digests(floats_of(source)) == digests(expected)
    floats = assert_every_route("split", expected)
    qk.convert("m.gguf", "whole", to="float")
    assert (floats / "config.json").read_text() == Path("whole/config.json").read_text()


def test_parts_on_a_store(tmp_path):
    store = UPath(f"memory://{tmp_path.name}")
    for part in split():
        (store / part.name).write_bytes(part.read_bytes())
    assert qk.diff(store, write_model("qwen2", Type.Q8_0)[0]).equal


@pytest.mark.parametrize("at", [0, 2])
def test_a_missing_part_is_named(at):
    parts = split()
    parts[at].unlink()
    for source in (parts[1], "split"):
        with pytest.raises(qk.CheckpointNotFoundError, match=f"{parts[at].name} is a part"):
            qk.verify(source)


def test_parts_must_belong_together():
    parts, others = split(), split("qwen3", "other/m", split_max_tensors=7)
    shutil.copy(parts[0], "renamed.gguf")
    with pytest.raises(qk.CorruptCheckpointError, match=r"from NAME-00001-of-00004\.gguf on"):
        qk.inspect("renamed.gguf")
    for stranger, cause in ((parts[2], "split.no is 2"), (others[1], "split.tensors.count is 24")):
        shutil.copy(stranger, parts[1])
        with pytest.raises(qk.CorruptCheckpointError, match=f"{parts[1].name}: its {cause}"):
            qk.inspect(parts[0])


def test_a_folder_must_hold_one_model():
    split()
    for name in ("mmproj-F16.gguf", "._m.gguf"):
        write(Path("split", name), "clip", {"a": np.float32([1])})
    assert len(qk.inspect("split").files) == 4
    write_model("llama")[0].rename("split/Llama.GGUF")
    with pytest.raises(qk.UsageError, match=r"several checkpoints \(Llama.GGUF, m-00001-of"):
        qk.inspect("split")
    Path("split/Llama.GGUF").unlink()
    qk.save({"w": torch.ones(2)}, "floats")
    qk.convert("floats", "split", to="float")
    assert [layer.name for layer in qk.inspect("split").layers] == ["w"]


def nvfp4(shape, seed=0):
    """The package has no quantizer for these blocks, and any bytes make valid ones."""
    size = (*shape[:-1], shape[-1] // 64, 36)
    blocks = np.random.default_rng(seed).integers(0, 256, size, np.uint8)
    blocks[..., :4] %= 0x7F
    return blocks.reshape(*shape[:-1], -1), Type.NVFP4


@pytest.mark.parametrize(("name", "fused"), [("llama", False), ("qwen2", True), ("mixtral", False)])
def test_nvfp4_is_multiplied_by_its_scale_tensors(name, fused):
    architecture, model = build(name, intermediate_size=128)
    floats = tensors_of(model, architecture)
    floats = {key: value[0] if isinstance(value, tuple) else value for key, value in floats.items()}
    for key in [key for key in floats if ".attn_q." in key and fused]:
        rows = [floats.pop(key.replace("attn_q", f"attn_{role}")) for role in "qkv"]
        floats[key.replace("attn_q", "attn_qkv")] = np.concatenate(rows)
    packed = dict(floats)
    for at, (key, value) in enumerate(floats.items()):
        if key.startswith("blk.") and value.ndim > 1 and "gate_inp" not in key:
            packed[key], count = nvfp4(value.shape, at), len(value) if value.ndim == 3 else 1
            scale = packed[key.replace("weight", "scale")] = np.float32(1 + np.arange(count)) / 777
            floats[key] = gguf.dequantize(*packed[key]) * scale.reshape(-1, *[1] * (value.ndim - 1))
    for path, tensors in (("packed.gguf", packed), ("floats.gguf", floats)):
        write(path, MODELS[name][0], tensors, settings_of(model.config))
    assert set(schemes("packed.gguf").values()) == {"gguf NVFP4"}
    assert_every_route("packed.gguf", floats_of("floats.gguf"), packs=name != "mixtral")


@pytest.mark.filterwarnings("ignore:.*keep GGUF's names")
def test_scales_of_an_unknown_architecture():
    stack, scales = nvfp4((3, 4, 64)), np.float32([0.1, 3, -7])
    stack[0][0, :, :4] = [0, 0x7F, 0x80, 0xFF]
    tensors = {"e.weight": stack, "e.scale": scales, "r.weight": np.ones((2, 3), np.float32)}
    expected = {"e.weight": gguf.dequantize(*stack) * scales[:, None, None]}
    expected |= {"r.weight": tensors["r.weight"], "r.scale": scales}
    path = write("m.gguf", "gemma4", tensors | {"r.scale": scales})
    assert_every_route(path, {key: torch.from_numpy(value) for key, value in expected.items()})


@pytest.mark.parametrize("kind", [Type.F16, Type.Q8_0, Type.Q4_1])
def test_llama_cpp_applies_a_scale_to_any_type(kind):
    key = "model.layers.0.self_attn.k_proj.weight"
    plain = floats_of(write_model("llama", kind)[0])[key].float()
    path, _ = write_model("llama", kind, {"blk.0.attn_k.scale": np.float32([0.3])})
    assert torch.equal(floats_of(path)[key], plain * torch.tensor(0.3))


def test_input_scales_are_never_lost_silently():
    numbers = {f"blk.0.ffn_up.{name}": np.float32([0.5]) for name in ("scale", "input_scale")}
    path, _ = write_model("llama", tensors={"blk.0.ffn_up.weight": nvfp4((96, 64))} | numbers)
    with pytest.raises(
        qk.UnsupportedError, match=r"activation scales of model\.layers\.0\.mlp\.up"
    ):
        floats_of(path)
    qk.convert(path, "copy", to="quantkeep")
    assert qk.load_state_dict("copy")["model.layers.0.mlp.up_proj.weight.nvfp4.input_scale"] == 0.5
