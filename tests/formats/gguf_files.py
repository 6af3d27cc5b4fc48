"""Writing a transformers model as GGUF, with the gguf package's writer, names and quantizers."""

import re

import gguf
import numpy as np
import torch

Type = gguf.GGMLQuantizationType


def write(path, architecture, tensors, settings=None, **options):
    """Each tensor is an array, or a pair of its blocks and their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (settings or {}).items():
        key = key.format(arch=architecture)
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def settings_of(config):
    keys, head = gguf.Keys, config.head_dim
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    return {
        keys.General.NAME: "tiny",
        keys.LLM.VOCAB_SIZE: config.vocab_size,
        keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        keys.LLM.EXPERT_COUNT: getattr(config, "num_local_experts", None),
        keys.LLM.EXPERT_USED_COUNT: getattr(config, "num_experts_per_tok", None),
        keys.LLM.EXPERT_FEED_FORWARD_LENGTH: getattr(config, "moe_intermediate_size", None),
        keys.LLM.ATTN_LOGIT_SOFTCAPPING: getattr(config, "attn_logit_softcapping", None),
        keys.LLM.FINAL_LOGIT_SOFTCAPPING: getattr(config, "final_logit_softcapping", None),
        keys.Attention.HEAD_COUNT: config.num_attention_heads,
        keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
        keys.Attention.KEY_LENGTH: head,
        keys.Attention.VALUE_LENGTH: head,
        keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        keys.Attention.SLIDING_WINDOW: getattr(config, "sliding_window", None),
        keys.Rope.DIMENSION_COUNT: int(head * rope.get("partial_rotary_factor", 1)),
        keys.Rope.FREQ_BASE: float(rope["rope_theta"]),
        keys.Rope.SCALING_TYPE: {"linear": "linear", "yarn": "yarn"}.get(rope["rope_type"]),
        keys.Rope.SCALING_FACTOR: rope.get("factor"),
        keys.Rope.SCALING_ORIG_CTX_LEN: rope.get("original_max_position_embeddings"),
        keys.Tokenizer.PAD_ID: config.pad_token_id,
    }


def tensors_of(model, architecture, kind=Type.F32):
    """Make the changes that llama.cpp's converter makes."""
    config, tensors = model.config, {}
    number = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for key, value in _unfused(model):
        if architecture == "llama" and re.search(r"\.[qk]_proj\.", key):
            halves = value.unflatten(0, (-1, 2, config.head_dim // 2))
            value = halves.transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and key.endswith("norm.weight"):
            value = value + 1
        data, name = value.contiguous().numpy(), names.get_name(key, (".weight", ".bias"))
        tensors[name] = (gguf.quantize(data, kind), kind) if data.ndim > 1 else data
    rope = config.rope_parameters
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
    if rope.get("rope_type") == "longrope":
        for name in ("long", "short"):
            tensors[f"rope_factors_{name}.weight"] = np.float32(rope[f"{name}_factor"])
    return tensors


def _unfused(model):
    mixtral = model.config.model_type == "mixtral"
    for key, parameter in model.named_parameters():
        stem, _, name = key.rpartition(".mlp.experts.")
        if not stem:
            yield key, parameter.detach()
            continue
        roles = ["gate", "up"] if name == "gate_up_proj" else ["down"]
        for role, value in zip(roles, parameter.detach().chunk(len(roles), 1), strict=True):
            number = {"gate": 1, "down": 2, "up": 3}[role]
            old = f"{stem.removeprefix('model.')}.feed_forward.experts.w{number}.weight"
            yield old if mixtral else f"{stem}.mlp.experts.{role}_proj.weight", value
