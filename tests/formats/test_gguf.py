"""GGUF, against the gguf package and against transformers' GGUF loading."""

import sys
import warnings
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import quantkeep as qk
from quantkeep.formats.gguf import open_gguf
from quantkeep.loaders.source import from_checkpoint
from quantkeep.weights.description import Codes
from quantkeep.weights.encodings import find_encoding
from tests.formats.folders import digests, floats_of, schemes
from tests.formats.gguf_files import Type, settings_of, tensors_of, write

K_QUANTS = Path(__file__).parent / "fixtures/gguf/k_quants.gguf"
ORIGINAL_SHAPE = "comfy.gguf.orig_shape.conv.weight"
NATIVE = [Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.MXFP4]
SIZES = {
    "vocab_size": 48,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 8192}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
LONG |= {"short_factor": [1.0, 1.1, 1.2, 1.5], "long_factor": [1.0, 2.0, 3.0, 9.0]}
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 4}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS = {
    "llama": ("llama", "llama", {}),
    "biases": ("llama", "llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama 3": ("llama", "llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "other rope": ("llama", "llama", {"rope_parameters": LLAMA3 | {"high_freq_factor": 64.0}}),
    "mixtral": ("llama", "mixtral", {"num_local_experts": 3}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "qwen3", {"head_dim": 128, "tie_word_embeddings": True}),
    "qwen3moe": ("qwen3moe", "qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "gemma2": ("gemma2", "gemma2", GEMMA | {"attn_logit_softcapping": 5.0}),
    "gemma3": ("gemma3", "gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    "phi3": ("phi3", "phi3", {"rope_parameters": LONG, "max_position_embeddings": 16384}),
}


def build(name, **changes):
    architecture, model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Eighths survive the one that is added to Gemma's norms.
            parameter.copy_(torch.randint(1, 9, parameter.shape) / 8)
    return architecture, model


def write_model(name, kind=Type.F32, tensors=None, settings=None):
    architecture, model = build(name)
    held = tensors_of(model, architecture, kind) | (tensors or {})
    held = {key: tensor for key, tensor in held.items() if tensor is not None}
    path = write(Path("m.gguf"), architecture, held, settings_of(model.config) | (settings or {}))
    return path, model


def converted(path):
    qk.convert(path, "floats", to="float")
    model, report = AutoModelForCausalLM.from_pretrained("floats", output_loading_info=True)
    assert not any(report.values())
    return model


def loaded_by_transformers(path, **options):
    return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, **options)


def quantized(kind, *shape):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    return gguf.quantize(values, kind), kind


@pytest.mark.parametrize("name", MODELS)
def test_a_float_file_gives_back_the_model_and_its_outputs(name):
    path, model = write_model(name)
    restored = converted(path)
    assert type(restored) is type(model)
    assert digests(restored.state_dict()) == digests(model.state_dict())
    tokens = torch.arange(48)[None]
    torch.testing.assert_close(restored(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)
    assert schemes(path) == {}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama", Type.Q4_0),
        ("qwen2", Type.Q8_0),
        ("qwen3", Type.Q4_1),
        ("qwen3moe", Type.Q5_0),
        ("gemma2", Type.Q5_1),
        ("gemma3", Type.MXFP4),
        ("phi3", Type.Q8_0),
    ],
)
def test_weights_are_those_that_transformers_loads(name, kind):
    path, model = write_model(name, kind)
    # Transformers does not read the width of an expert from the file.
    options = {"config": model.config} if name == "qwen3moe" else {}
    expected = loaded_by_transformers(path, **options).state_dict()
    assert digests(converted(path).state_dict()) == digests(expected)
    assert set(schemes(path).values()) == {f"gguf {kind.name}"}


def test_llama_cpp_s_k_quants_and_their_quantkeep_copy():
    names = "Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS IQ4_NL Q4_0"
    assert set(schemes(K_QUANTS).values()) == {f"gguf {name}" for name in names.split()}
    expected = loaded_by_transformers(K_QUANTS).state_dict()
    assert digests(converted(K_QUANTS).state_dict()) == digests(expected)
    qk.convert(K_QUANTS, "copy", to="quantkeep")
    assert qk.verify("copy").checksummed
    assert digests(floats_of("copy")) == digests(qk.load_state_dict("floats"))
    with pytest.raises(RuntimeError, match="mismatched"):
        transformers.LlamaForCausalLM.from_pretrained("copy")


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16, Type.Q8_0])
def test_rows_are_put_in_order_across_the_pieces_of_a_large_weight(kind):
    sizes = {"hidden_size": 1056, "head_dim": 280, "num_hidden_layers": 1}
    _, model = build("llama", **sizes, num_key_value_heads=1)
    path = write("m.gguf", "llama", tensors_of(model, "llama", kind), settings_of(model.config))
    qk.convert(path, "copy", to="quantkeep")
    key = "model.layers.0.self_attn.q_proj.weight"
    expected = gguf.dequantize(gguf.quantize(model.get_parameter(key).numpy(), kind), kind)
    for source in (path, "copy"):
        assert np.array_equal(floats_of(source)[key].float(), expected)


@pytest.mark.parametrize("kind", [*NATIVE, Type.TQ2_0])
def test_an_unknown_architecture_keeps_its_names_and_has_the_package_s_values(kind):
    tensors = {"a.weight": quantized(kind, 3, 5, 256), "b": quantized(kind, 256)}
    if kind in NATIVE:
        tensors["one block"] = quantized(kind, 1, 32)
        tensors["every byte"] = quantized(kind, 16, 32)
        tensors["every byte"][0][:, -16:] = np.arange(256).reshape(16, 16)
    path = write(Path("m.gguf"), "flux", tensors | {"steps": np.arange(3, dtype=np.int32)})
    with pytest.warns(qk.QuantkeepWarning, match="'flux', so its tensors keep GGUF's names"):
        qk.convert(path, "floats", to="float")
    expected = {key: torch.from_numpy(gguf.dequantize(*pair)) for key, pair in tensors.items()}
    expected["steps"] = torch.arange(3, dtype=torch.int32)
    assert digests(qk.load_state_dict("floats")) == digests(expected)
    assert not Path("floats/config.json").exists()


@pytest.mark.parametrize("kind", NATIVE)
def test_simple_blocks_are_described_as_codes_and_scales(kind):
    weights = from_checkpoint(open_gguf(write_model("llama", kind)[0])).weights
    encoded = weights["model.layers.0.self_attn.k_proj.weight"].base
    affine = find_encoding(encoded.encoding)(encoded).read(3, 20)
    assert isinstance(affine.codes, Codes)
    assert (affine.codes.shape, affine.block, affine.scale.shape) == ((17, 64), (1, 32), (17, 2))


def test_the_config_has_the_settings_as_they_were_written():
    tokens = {"tokenizer.ggml.tokens": ["a", "é"], "tokenizer.ggml.eos_token_id": 7}
    path, _ = write_model("llama 3", settings=tokens | {"nested": [[1, 2], [3]]})
    config = open_gguf(path).manifest.model_config.config
    assert config["rope_parameters"] == pytest.approx(LLAMA3)
    assert (config["rms_norm_eps"], config["eos_token_id"]) == (1e-6, 7)
    assert config["tie_word_embeddings"]


def test_an_unknown_tensor_is_carried_over():
    path, _ = write_model("qwen3", tensors={"cls.output.weight": quantized(Type.Q8_0, 2, 64)})
    with pytest.warns(qk.QuantkeepWarning, match=r"keep GGUF's names: cls\.output\.weight"):
        assert floats_of(path)["cls.output.weight"].shape == (2, 64)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"blk.1.ffn_up.weight": None}, {}, "'blk.1.ffn_up.weight' is missing"),
        ({"blk.0.ffn_up.scale": np.float32([2, 3])}, {}, "'blk.0.ffn_up.scale' is a second scale"),
        ({"blk.0.ffn_up.scale": np.float32([np.nan])}, {}, "up.scale' holds a scale that is NaN"),
        ({"lm_head.weight": np.float32([2])}, {}, "would be named 'lm_head.weight'"),
        ({"rope_freqs.weight": np.float32([1, 2])}, {}, "does not fit heads of 16"),
        ({"rope_freqs.weight": np.float32([0] * 8)}, {}, "positive float32 values"),
        ({"output.weight": None, "output.bias": np.float32([1])}, {}, "'output.bias' has shape"),
        ({}, {"{arch}.attention.head_count_kv": 4}, r"attn_k.weight' has shape \[32, 64\]"),
        ({}, {"{arch}.attention.head_count": 0}, "head_count is 0, not a positive int"),
        ({}, {"{arch}.attention.head_count": [4, 4]}, "not a positive int"),
        ({}, {"{arch}.embedding_length": None}, "llama.embedding_length is missing"),
        ({}, {"{arch}.block_count": 1}, "is past its block_count of 1"),
        ({}, {"{arch}.block_count": 4_000_000_000}, "too few tensors"),
        ({}, {"{arch}.rope.scaling.type": "other"}, "unknown rope scaling 'other'"),
        ({}, {"general.alignment": 3}, "no power of two"),
        ({}, {"split.count": 2}, "m.gguf is one part of a split GGUF"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(tensors, settings, message):
    with pytest.raises(qk.QuantkeepError, match=message):
        qk.convert(write_model("llama", Type.Q8_0, tensors, settings)[0], "floats", to="float")
    assert not Path("floats").exists()


def test_other_kinds_of_file_are_refused():
    tensors = {"a": np.float32([1])}
    write("big.gguf", "flux", tensors, endianess=gguf.GGUFEndian.BIG)
    Path("pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("text.gguf").write_text("<html>")
    for name, message in {
        "big": "big-endian",
        "pointer": "git lfs pull",
        "text": "does not begin as a GGUF file does",
    }.items():
        with pytest.raises(qk.QuantkeepError, match=message):
            qk.inspect(f"{name}.gguf")


def test_a_type_that_the_package_cannot_decode_is_listed_but_not_converted():
    blocks = np.zeros((64, 2 * gguf.GGML_QUANT_SIZES[Type.Q8_1][1]), np.uint8)
    path, _ = write_model("llama", tensors={"blk.0.attn_q.weight": (blocks, Type.Q8_1)})
    assert list(schemes(path).values()) == ["gguf Q8_1"]
    with pytest.raises(qk.UnsupportedError, match="cannot decode the type Q8_1"):
        floats_of(path)


def test_a_truncated_file_is_refused():
    data = K_QUANTS.read_bytes()
    for size in [*range(0, 1600, 7), len(data) // 2, len(data) - 1]:
        Path("cut.gguf").write_bytes(data[:size])
        with pytest.raises(qk.CorruptCheckpointError, match=r"cut\.gguf"):
            qk.verify("cut.gguf")


def test_damage_to_any_byte_of_the_header_raises_no_other_error():
    data, refused = K_QUANTS.read_bytes(), 0
    size = open_gguf(K_QUANTS).shards[0].header.size
    for at in range(size):
        flipped = data[at] ^ (0x01, 0x80, 0x08)[at % 3]
        Path("bad.gguf").write_bytes(data[:at] + bytes([flipped]) + data[at + 1 :])
        with warnings.catch_warnings(action="ignore"):
            try:
                qk.inspect("bad.gguf")
            except qk.QuantkeepError:
                refused += 1
    assert refused > size // 2


def test_a_missing_package_is_named(monkeypatch):
    qk.convert(K_QUANTS, "copy", to="quantkeep")
    monkeypatch.setitem(sys.modules, "gguf", None)
    for source in (K_QUANTS, "copy"):
        with pytest.raises(qk.LibraryError, match=r'pip install "quantkeep\[gguf\]"'):
            floats_of(source)


@pytest.mark.parametrize("kind", [Type.F32, Type.Q8_0])
@pytest.mark.parametrize("name", ["llama", "biases", "qwen2", "qwen3", "mixtral", "gemma3"])
def test_fused_attention_is_cut_into_the_weights_of_an_unfused_file(name, kind):
    path, model = write_model(name, kind)
    expected = digests(converted(path).state_dict())
    tensors = tensors_of(model, MODELS[name][0], kind)
    for key in [key for key in tensors if ".attn_q." in key]:
        parts = [tensors.pop(key.replace("attn_q", f"attn_{role}")) for role in "qkv"]
        rows = np.concatenate([part[0] if isinstance(part, tuple) else part for part in parts])
        tensors[key.replace("attn_q", "attn_qkv")] = (rows, kind) if rows.ndim > 1 else rows
    fused = write(Path("fused.gguf"), MODELS[name][0], tensors, settings_of(model.config))
    assert digests(converted(fused).state_dict()) == expected
    assert qk.diff(fused, path).equal


@pytest.mark.parametrize("name", ["sha256-0123abcd", "model.bin", "model.safetensors"])
def test_a_file_is_known_by_its_first_bytes(name):
    path, _ = write_model("llama", Type.Q8_0)
    expected = digests(loaded_by_transformers(path).state_dict())
    path = path.rename(name)
    assert digests(converted(path).state_dict()) == expected
    assert set(schemes(path).values()) == {"gguf Q8_0"}
    qk.convert(path, "copy", to="quantkeep")
    assert digests(qk.dequantized_state_dict(qk.load("copy", portable=True))) == expected
    with pytest.raises(RuntimeError, match="mismatched"):
        transformers.LlamaForCausalLM.from_pretrained("copy")


@pytest.mark.filterwarnings("ignore:.*keep GGUF's names")
@pytest.mark.parametrize("kind", [Type.F32, Type.Q8_0, Type.TQ2_0])
@pytest.mark.parametrize("shape", [[16, 16, 3, 3], [768, 3], [2304], [4096, 32, 3, 3]])
def test_comfyui_s_tensors_get_their_shapes_back(kind, shape):
    blocks, _ = tensor = quantized(kind, np.prod(shape) // 256, 256)
    path = write(Path("m.gguf"), "sd1", {"conv.weight": tensor}, {ORIGINAL_SHAPE: shape})
    expected = {"conv.weight": torch.from_numpy(gguf.dequantize(blocks, kind)).view(shape)}
    assert [layer.shape for layer in qk.inspect(path).layers] == [tuple(shape)]
    qk.convert(path, "copy", to="quantkeep")
    assert digests(floats_of(path)) == digests(floats_of("copy")) == digests(expected)
    if len(shape) == 2 and kind == Type.Q8_0:
        qk.convert(path, "served", to="compressed-tensors", allow_lossy=True)
        torch.testing.assert_close(floats_of("served"), expected)


@pytest.mark.parametrize("shape", [[16, 16, 3], [-16, -16, 9], [16.0, 144.0], "16x144"])
def test_an_original_shape_must_have_as_many_values(shape):
    tensors = {"conv.weight": quantized(Type.Q8_0, 9, 256)}
    path = write(Path("m.gguf"), "sd1", tensors, {ORIGINAL_SHAPE: shape})
    with pytest.raises(qk.CorruptCheckpointError, match="no shape for the 2,304 values"):
        qk.inspect(path)
