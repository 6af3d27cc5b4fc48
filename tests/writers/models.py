"""Small language models in which every setting shows, and tokenizers of each kind."""

import json
from functools import cache
from pydoc_data.topics import topics

import torch
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

MIXED = (
    "It's 2026, and they'LL pay $1,234567.89 for camelCase/HTTPServer paths!\n\n"
    "\tdef f(x):\r\n        return x ** 2  # naïve café, 日本語のテキスト, Привет 🙂\n"
    "<|turn|>user\nI'M <think> here,    really.<|end|>  "
)
PROSE = topics["specialnames"][:3000]
SIZES = {
    "vocab_size": 640,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}


def _rope(kind="default", theta=300.0, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


_FACTORS = [1.0, 1.5, 3.0, 8.0]
ARCHITECTURES = {
    "llama": ("llama", _rope() | {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama-tied": ("llama", _rope("linear", factor=4.0) | {"tie_word_embeddings": True}),
    "llama3": (
        "llama",
        _rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        ),
    ),
    "mistral": ("mistral", _rope() | {"sliding_window": 256}),
    "mixtral": ("mixtral", _rope() | {"num_local_experts": 12, "num_experts_per_tok": 3}),
    "qwen2": ("qwen2", _rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "qwen2_moe": (
        "qwen2_moe",
        _rope() | _EXPERTS | {"shared_expert_intermediate_size": 96, "tie_word_embeddings": True},
    ),
    "qwen3": ("qwen3", _rope() | {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", _rope() | _EXPERTS | {"norm_topk_prob": True, "head_dim": 32}),
    "gemma2": (
        "gemma2",
        _rope() | _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
        | {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
            }
        },
    ),
    "phi3": (
        "phi3",
        {"original_max_position_embeddings": 16}
        | _rope("longrope", partial_rotary_factor=0.5, long_factor=_FACTORS, short_factor=_FACTORS),
    ),
}


def language_model(name, dtype=torch.bfloat16, **changes):
    """Its weights are large and its norms uneven, so that a wrong setting moves its logits."""
    kind, settings = ARCHITECTURES[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(SIZES | settings | changes)))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    for key, parameter in model.named_parameters():
        spread = 0.3 if "norm" in key or key.endswith(".gate.weight") else 0.1
        parameter.data.normal_(float("norm" in key and "gemma" not in kind), spread)
    return model.eval()


def gap(logits, expected):
    """The relative error of the centred log-probabilities, at the median position."""
    ours, theirs = (x.double() - x.double().mean(-1, keepdim=True) for x in (logits, expected))
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median().item()


def _split(pattern, behavior="isolated", invert=False):
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), behavior, invert), bytes_])


def _byte_level(kind):
    words, tiktoken = pre_tokenizers.ByteLevel(add_prefix_space=False), TikTokenConverter().pattern
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    ends = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?" * (kind == "gpt-4o")
    cased = "|".join(rf"[^\r\n\p{{L}}\p{{N}}]?{upper}{a}{lower}{b}{ends}" for a, b in ("*+", "+*"))
    digits = r"|\p{N}{1,3}" if ends else r"|\p{N}"
    cased += digits + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return {
        "gpt-2": words,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), words]),
        "llama-bpe": _split(tiktoken),
        "dbrx": _split(tiktoken, "removed", True),
        "qwen2": _split(PRETOKENIZE_REGEX),
        "tekken": _split(cased),
        "gpt-4o": _split(cased),
    }[kind]


BYTE_LEVEL = ("gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken", "gpt-4o")
SENTENCEPIECE = ("llama-spm", "gemma-spm", "phi3-spm")
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"


@cache
def tokenizer(kind="gpt-2"):
    """Its merges are learned from unsplit text, so any other splitter gives other tokens."""
    special, backend = ["<unk>", "<s>", "</s>", "<|endoftext|>"], Tokenizer(models.BPE())
    if kind in BYTE_LEVEL:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {
            "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
            "special_tokens": special,
        }
    else:
        spaces = normalizers.Replace(" ", "▁")
        prefix = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
        backend.normalizer = spaces if kind == "gemma-spm" else prefix
        options = {"special_tokens": special + [f"<0x{byte:02X}>" for byte in range(256)]}
    trainer = trainers.BpeTrainer(
        vocab_size=600, max_token_length=5, show_progress=False, **options
    )
    backend.train_from_iterator([*[MIXED.replace("🙂", "").partition("<|")[0]] * 9, PROSE], trainer)
    described = json.loads(backend.to_str())
    described["added_tokens"] = described["added_tokens"][: len(special)]
    described["model"] |= {"ignore_merges": kind in ("llama-bpe", "tekken")}
    described["model"] |= {"byte_fallback": True, "unk_token": "<unk>"} if "spm" in kind else {}
    backend = Tokenizer.from_str(json.dumps(described))
    if kind in BYTE_LEVEL:
        backend.pre_tokenizer = _byte_level(kind)
    if kind not in ("smollm", "qwen2", "tekken"):
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    strips = kind == "phi3-spm"
    turns = ("<|turn|>", "<|end|>")
    backend.add_special_tokens([AddedToken(x, rstrip=strips, normalized=False) for x in turns])
    backend.add_tokens([AddedToken("<think>", rstrip=strips, normalized=False)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
