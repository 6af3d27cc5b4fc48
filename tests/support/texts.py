"""A text, and a small tokenizer trained on it."""

import json
from functools import cache

import gguf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

TEXT = "The quick brown fox\njumps over the lazy dog, and then it sleeps until noon.\n" * 3
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}


@cache
def tokenizer(template="<s> $A", text=TEXT, size=56):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[*SPECIAL.values()], show_progress=False
    )
    backend.train_from_iterator([text], trainer)
    backend.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIAL)


def gguf_settings(split="gpt-2"):
    """The tokenizer as llama.cpp's converter stores it."""
    model, keys = json.loads(tokenizer().backend_tokenizer.to_str())["model"], gguf.Keys.Tokenizer
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        keys.MODEL: "gpt2",
        keys.PRE: split,
        keys.LIST: tokens,
        keys.TOKEN_TYPE: [3 if token in SPECIAL.values() else 1 for token in tokens],
        keys.MERGES: [" ".join(pair) for pair in model["merges"]],
        keys.BOS_ID: 0,
        keys.EOS_ID: 1,
        keys.ADD_BOS: True,
        keys.CHAT_TEMPLATE: "{{ messages[0].content }}!",
    }
