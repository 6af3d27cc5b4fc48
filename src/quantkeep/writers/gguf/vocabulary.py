"""A ``tokenizer.json`` and its settings as GGUF's metadata.

llama.cpp stores a vocabulary, and names one of its own ways to split text. A wrong name gives other
tokens with no error, so a tokenizer that matches none is refused.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from quantkeep.container.small_files import parse_json
from quantkeep.errors import CorruptCheckpointError, UnsupportedError

Metadata = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPACE = "\u2581"
_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str) -> str:
    return rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _by_case(suffixes: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffixes}|{_LEAD}{_UPPER}+{_LOWER}*{suffixes}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


SPLITTERS: dict[str, tuple[tuple[str, ...], bool]] = {
    "gpt-2": (("words",), False),
    "smollm": (("digits", "words"), False),
    "llama-bpe": ((_by_letters(r"\p{N}{1,3}"), "bytes"), True),
    "dbrx": ((_by_letters(r"\p{N}{1,3}"), "bytes"), False),
    "qwen2": ((_by_letters(r"\p{N}"), "bytes"), False),
    "tekken": ((_by_case("", r"\p{N}"), "bytes"), True),
    "gpt-4o": ((_by_case(f"{_SUFFIXES}?", r"\p{N}{1,3}"), "bytes"), False),
}
"""By llama.cpp's name: the steps, and whether a word in the vocabulary skips the merges."""
_STRIPPING = ("</s>", "<unk>", "<s>", "<|endoftext|>")
"""llama.cpp looks these up in any model that is named phi3."""


def vocabulary_of(
    files: Mapping[str, bytes], config: Mapping[str, Any], stops: list[Any], where: object
) -> Metadata:
    """``config`` is the model's, and ``stops`` has the ids that end its generation."""
    tokenizer = parse_json(files["tokenizer.json"], f"The tokenizer.json for {where}")
    settings: Metadata = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        settings |= parse_json(files.get(name, b"{}"), f"The {name} for {where}")
    try:
        found = _described(tokenizer, settings, config, stops, where)
        return found | _templates(files, settings)
    except (AttributeError, LookupError, TypeError, UnicodeError) as error:
        raise CorruptCheckpointError(
            f"The tokenizer for {where} is not valid ({type(error).__name__}: {error}). Give a "
            "sound one with tokenizer= (--tokenizer)."
        ) from error


def _unmatched(where: object, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The tokenizer for {where} has {what}, which matches none of llama.cpp's, so it would "
        "give other tokens. Serve the model elsewhere, with --to mlx or --to compressed-tensors."
    )


def _described(
    tokenizer: Metadata,
    settings: Metadata,
    config: Mapping[str, Any],
    stops: list[Any],
    where: object,
) -> Metadata:
    model, rows = tokenizer["model"], config["vocab_size"]
    affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type", "BPE") != "BPE" or "merges" not in model or affixes:
        raise _unmatched(where, f"a model of the kind {model.get('type')!r}")
    added = {token["id"]: token for token in tokenizer.get("added_tokens") or ()}
    for number, token in (settings.get("added_tokens_decoder") or {}).items():
        added.setdefault(int(number), token)
    names = {number: text for text, number in model["vocab"].items()}
    if max(names.keys() - added.keys(), default=0) >= rows:
        raise UnsupportedError(
            f"The tokenizer for {where} has {len(names):,} tokens, and the model only {rows:,}. "
            "Give the model's own with tokenizer= (--tokenizer)."
        )
    names |= {number: token["content"] for number, token in added.items()}
    tokens = [names.get(number) or f"[PAD{number}]" for number in range(rows)]
    ids = {text: number for number, text in enumerate(tokens)}
    if len(ids) < rows:
        raise _unmatched(where, "two ids for one text")
    kinds = [_NORMAL if number in names else _UNUSED for number in range(rows)]
    special = {role: _text_of(settings.get(f"{role}_token")) for role in ("bos", "eos", "pad")}
    for number in filter(rows.__gt__, added):
        is_special = added[number].get("special") or tokens[number] in special.values()
        kinds[number] = _CONTROL if is_special else _USER_DEFINED
    merges = (x.split(" ") if isinstance(x, str) else x for x in model["merges"])
    if model.get("byte_fallback"):
        found = _sentencepiece(tokenizer, tokens, kinds, merges, where)
        unknown = ids.get(model.get("unk_token") or _text_of(settings.get("unk_token")) or "")
        if unknown is not None:
            kinds[unknown], found["unknown_token_id"] = _UNKNOWN, unknown
    else:
        found = {"model": "gpt2", "pre": _splitter(tokenizer, where)}
        found["merges"] = [" ".join(pair) for pair in merges]
    found |= {"tokens": tokens, "token_type": kinds}
    before, after = _frame(tokenizer, where)
    found |= {"add_bos_token": before is not None, "add_eos_token": after is not None}
    ends = [after, ids.get(special["eos"] or ""), *stops]
    roles = {
        "bos": [before, ids.get(special["bos"] or ""), config.get("bos_token_id")],
        "padding": [ids.get(special["pad"] or ""), config.get("pad_token_id")],
        "eos eot eom": ends,  # llama.cpp stops at each of the three.
    }
    for own, numbers in roles.items():
        usable = dict.fromkeys(n for n in numbers if type(n) is int and 0 <= n < rows)
        found |= {f"{role}_token_id": n for role, n in zip(own.split(), usable, strict=False)}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in found.items()}
    # Only this name makes its special tokens take the spaces after them.
    turns = [x for x in added.values() if x["content"] not in _STRIPPING and x.get("special")]
    if turns and all(x.get("rstrip") for x in turns) and all(x in ids for x in _STRIPPING):
        metadata["general.name"] = "phi3"
    return metadata


def _text_of(token: Any) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _steps(step: Metadata | None) -> Iterator[Metadata]:
    if step and step["type"] == "Sequence":
        (inner,) = (value for key, value in step.items() if key != "type")
        yield from (leaf for item in inner for leaf in _steps(item))
    elif step:
        yield step


def _splitter(tokenizer: Metadata, where: object) -> str:
    def outline(step: Metadata) -> str:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                return "words" if step.get("use_regex", True) else "bytes"
            case {"type": "Digits", "individual_digits": True}:
                return "digits"
            case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": how}:
                # These patterns leave nothing between their matches, so the two are the same.
                if (how, step.get("invert", False)) in (("Isolated", False), ("Removed", True)):
                    return pattern.replace("\r", r"\r").replace("\n", r"\n")
        return str(step)

    if others := [x["type"] for x in _steps(tokenizer.get("normalizer")) if x["type"] != "NFC"]:
        raise _unmatched(where, f"the normalizer {others[0]}")
    steps = tuple(map(outline, _steps(tokenizer.get("pre_tokenizer"))))
    skips = bool(tokenizer["model"].get("ignore_merges"))
    for name, known in SPLITTERS.items():
        if known == (steps, skips):
            return name
    raise _unmatched(where, f"the splitter {list(steps)}, with ignore_merges {skips}")


def _sentencepiece(
    tokenizer: Metadata, tokens: list[str], kinds: list[int], merges: Iterator[Any], where: object
) -> Metadata:
    prefixes = replaces = False
    for step in (*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer"))):
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                prefixes = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                replaces = True
            case {"type": "Split", "pattern": {"String": " "}} if replaces:
                pass  # No space is left to split at.
            case {"type": "Metaspace", "replacement": "\u2581"} if not (
                step.get("split", True) and any(_SPACE in token[1:] for token in tokens)
            ):
                scheme = step.get("prepend_scheme", "always")
                replaces, prefixes = True, scheme != "never" and step.get("add_prefix_space", True)
            case _:
                raise _unmatched(where, f"the step {step}")
    if not replaces:
        raise _unmatched(where, "byte fallback without SentencePiece's spaces")
    # llama.cpp makes the best-scoring token first, so a score is minus the rank of its merge.
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    for number, token in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            kinds[number] = _BYTE
        elif kinds[number] == _USER_DEFINED and _SPACE in token and token in ranks:
            kinds[number] = _NORMAL  # Otherwise it would print the mark in place of a space.
    scores = [-float(ranks.get(token, 1e9)) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefixes}


def _frame(tokenizer: Metadata, where: object) -> tuple[int | None, int | None]:
    """The ids that go before and after every text."""
    sides: tuple[list[int], list[int]] = ([], [])
    for step in _steps(tokenizer.get("post_processor")):
        if step["type"] not in ("ByteLevel", "TemplateProcessing"):
            raise _unmatched(where, f"the post-processor {step['type']}")
        side = 0
        for piece in step.get("single", ()):
            if "Sequence" in piece:
                side = 1
            else:
                sides[side].extend(step["special_tokens"][piece["SpecialToken"]["id"]]["ids"])
    if max(map(len, sides)) > 1:
        raise _unmatched(where, "several tokens on one side of every text")
    return next(iter(sides[0]), None), next(iter(sides[1]), None)


def _templates(files: Mapping[str, bytes], settings: Metadata) -> Metadata:
    """Files of their own come before the settings, as in transformers."""
    named = {
        (match[1] or "default"): re.sub(r"\r\n?", "\n", data.decode("utf-8-sig"))
        for name, data in files.items()
        if (match := re.fullmatch(r"(?:chat_template|\w+_templates/(.+))\.jinja", name))
    }
    stated = [{"name": name, "template": text} for name, text in named.items()]
    return {"tokenizer.chat_template": stated or settings.get("chat_template")}
