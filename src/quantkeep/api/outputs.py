"""What ``diff`` learns from running both models on a text."""

import codecs
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from quantkeep.container.system import reporting
from quantkeep.errors import LibraryError, UnsupportedError, UsageError
from quantkeep.loaders.rounded_inputs import round_inputs
from quantkeep.loaders.runnable import runnable
from quantkeep.loaders.tokenizer import tokenizer_of
from quantkeep.models.config import build_skeleton
from quantkeep.progress import Progress, track
from quantkeep.weights.source import Source

WINDOW = 512
NEXT, MASKED, CONTINUED = "next token", "masked token", "continuation"
_MASK_EVERY = 7
_STEP_VALUES = 1 << 21
"""How many logits of each model are turned into probabilities at a time."""
_WITHOUT = "Compare the weights alone, without a text."

_Batch = tuple[dict[str, torch.Tensor], slice, torch.Tensor]
"""A model's inputs, the positions of its logits that count, and the right token for each."""


@dataclass(frozen=True)
class OutputDiff:
    """How two models' predictions for a text differ. Each pair is in the order of the paths."""

    kl_divergence: float
    """KL(first || second) in nats, as a mean over the tokens."""
    top1_agreement: float
    """The share of tokens for which both rank the same one first."""
    perplexities: tuple[float, float]
    tokens: int
    """How many were predicted."""
    window: int
    """The most tokens that a model saw at once."""
    task: str
    """``"next token"``, ``"masked token"``, or ``"continuation"`` for an encoder and a decoder."""
    activations_run: tuple[int, int]
    """How many layers rounded their inputs, as their checkpoint says."""
    activations_not_run: tuple[tuple[str, ...], tuple[str, ...]]
    """The modules whose activation quantization could not be run, so its cost is not included."""


def read_text(text: str | os.PathLike[str]) -> str:
    """Take a file or the text itself, without a byte order mark and with plain line ends."""
    if not isinstance(text, str | os.PathLike):
        raise UsageError(f"text must be a string or a path, not a {type(text).__name__}.")
    # A mistyped name must not be measured as a text of a few tokens.
    if not isinstance(text, str) or os.path.isfile(text) or re.fullmatch(r"[!-~]+\.\w{1,8}", text):
        text = _decoded(Path(os.path.expanduser(text)))
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def _decoded(path: Path) -> str:
    if not path.exists() or path.is_dir():
        raise UsageError(f"The text {path} is not a file. Check the path.")
    with reporting(f"read {path}"):
        data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8")
    except UnicodeError as error:
        raise UsageError(f"The text {path} is not valid ({error}). Save it as UTF-8.") from None


@dataclass(frozen=True)
class Trial:
    """A run that has been checked, and for which no weight has been read yet."""

    sources: tuple[Source, Source]
    skeletons: list[Any]
    task: str
    tokenizer: Any
    ids: torch.Tensor
    window: int
    nbytes: int


def plan_trial(sources: tuple[Source, Source], text: str, window: int | None) -> Trial:
    skeletons = [_skeleton(source) for source in sources]
    task, other = map(_task, sources, skeletons)
    a, b = (source.path for source in sources)
    if task != other:
        raise UsageError(f"{a} predicts a {task}, and {b} a {other}. {_WITHOUT}")
    sizes = [len(model.get_output_embeddings().weight) for model in skeletons]
    if sizes[0] != sizes[1]:
        raise _other_vocabulary(sources, f"they have {sizes[0]:,} and {sizes[1]:,} tokens")
    tokenizer, ids = _tokenized(sources, skeletons, text)
    if len(ids) < 2:
        raise UsageError(f"The text is too short: it has {len(ids)} of the 2 tokens needed.")
    if max(ids) >= sizes[0] or (task == MASKED and tokenizer.mask_token_id is None):
        lack = "has no mask token" if max(ids) < sizes[0] else f"gives the id {max(ids):,}"
        raise UsageError(
            f"The tokenizer of {a} and {b} {lack}, so it does not fit these models of "
            f"{sizes[0]:,} tokens. Put their own in the folder."
        )
    contexts = (
        getattr(m.config.get_text_config(), "max_position_embeddings", 0) for m in skeletons
    )
    limits = [n for n in contexts if isinstance(n, int) and n > 0]
    limits += [int(tokenizer.model_max_length)] * (task == MASKED)  # RoBERTa's config adds two.
    if window is not None and window > min(limits, default=window):
        raise UsageError(f"These models take at most {min(limits):,} tokens. Use a smaller window.")
    window = window or min([WINDOW, *limits])
    return Trial(
        sources,
        skeletons,
        task,
        tokenizer,
        torch.tensor(ids),
        window,
        len(text.encode(errors="replace")),
    )


def _skeleton(source: Source) -> Any:
    recorded = source.model_config
    if recorded is None or recorded.library != "transformers":
        raise UnsupportedError(
            f"{source.path} has no transformers config, so it is no language model that can be "
            f"run. {_WITHOUT}"
        )
    try:
        return build_skeleton(recorded, source.path, True, source.checkpoint)
    except (LibraryError, UnsupportedError) as error:  # Its remedy is for a load.
        cause = re.sub(
            r" Pass a float model.*|, or (pass a model|build the float).*", "", str(error)
        )
        raise type(error)(f"{cause.rstrip('.')}. {_WITHOUT}") from error


def _task(source: Source, model: Any) -> str:
    name = type(model).__name__
    if model.main_input_name == "input_ids" and model.get_output_embeddings() is not None:
        if name.endswith("MaskedLM"):
            return MASKED
        if model.can_generate():
            return CONTINUED if model.config.is_encoder_decoder else NEXT
    raise UnsupportedError(
        f"{source.path} holds a {name}, which is no language model: it does not predict tokens "
        f"from a text. {_WITHOUT}"
    )


def _tokenized(
    sources: tuple[Source, Source], models: list[Any], text: str
) -> tuple[Any, list[int]]:
    found = (tokenizer_of(source, m.config) for source, m in zip(sources, models, strict=True))
    if not (tokenizers := [tokenizer for tokenizer in found if tokenizer is not None]):
        raise UsageError(
            f"Neither {sources[0].path} nor {sources[1].path} has a tokenizer. Save the model's "
            "into one of the folders, with tokenizer.save_pretrained."
        )
    ids = tokenizers[0](text, add_special_tokens=False, verbose=False)["input_ids"]
    # Only the text's own tokens count: a fine-tune may name spare ones, and a GGUF pads its list.
    used = sorted(set(ids))
    ours, theirs = (tokenizers[at].convert_ids_to_tokens(used) for at in (0, -1))
    for number, one, other in zip(used, ours, theirs, strict=True):
        if one != other:
            raise _other_vocabulary(sources, f"token {number} is {one!r} and {other!r}")
    return tokenizers[0], ids


def _other_vocabulary(sources: tuple[Source, Source], cause: str) -> UsageError:
    return UsageError(
        f"{sources[0].path} and {sources[1].path} have different vocabularies ({cause}), so their "
        f"predictions cannot be compared. {_WITHOUT}"
    )


def run_trial(trial: Trial, progress: Progress) -> OutputDiff:
    """Hold the logits of one window at a time."""
    models = list(map(runnable, trial.sources, trial.skeletons))
    first, second = map(round_inputs, models, trial.sources)
    sums, count, done = torch.zeros(4, dtype=torch.float64), 0, 0
    batches = list(_batches(trial))
    with torch.no_grad(), track(progress, "Running", trial.nbytes) as advance:
        for number, (inputs, positions, targets) in enumerate(batches, 1):
            logits = (_logits(*pair, inputs) for pair in zip(trial.sources, models, strict=True))
            sums += _measured(*(each[positions] for each in logits), targets=targets)
            count += len(targets)
            advance(step := trial.nbytes * number // len(batches) - done)
            done += step
    divergence, agreement, *losses = sums / count
    return OutputDiff(
        divergence.clamp(min=0).item(),
        agreement.item(),
        (losses[0].exp().item(), losses[1].exp().item()),
        count,
        trial.window,
        trial.task,
        (len(first.applied), len(second.applied)),
        (first.left_out, second.left_out),
    )


def _batches(trial: Trial) -> Iterator[_Batch]:
    """Each window has the special tokens that the tokenizer puts around a text."""
    ids, window = trial.ids, trial.window
    before, after = _frame(trial.tokenizer, ids)
    if trial.task == NEXT:
        ids = torch.cat([before[-1:], ids])
        for start in range(0, len(ids) - 1, window):
            piece = ids[start : start + window + 1]
            seen = torch.cat([before[-1:], piece[len(before[-1:]) : -1]])
            yield {"input_ids": seen[None]}, slice(None), piece[1:]
        return
    for piece in ids.split(max(2, window - len(before) - len(after))):
        if trial.task == MASKED:
            seen = torch.cat([before, piece, after])
            hidden = slice(len(before), len(before) + len(piece), _MASK_EVERY)
            seen[hidden] = trial.tokenizer.mask_token_id
            yield {"input_ids": seen[None]}, hidden, piece[::_MASK_EVERY]
        elif len(piece) > 1:
            given, rest = piece.tensor_split(2)
            seen = torch.cat([before, given, after])
            yield {"input_ids": seen[None], "labels": rest[None]}, slice(None), rest


def _frame(tokenizer: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    framed = tokenizer(tokenizer.decode(ids[:8]) or "a", return_special_tokens_mask=True)
    added = framed["special_tokens_mask"]
    own = [at for at, is_added in enumerate(added) if not is_added] or [len(added)]
    whole = ids.new_tensor(framed["input_ids"])
    return whole[: own[0]], whole[own[-1] + 1 :]


def _logits(source: Source, model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    options = {"use_cache": False} if model.can_generate() else {}
    try:
        return model(**inputs, **options, return_dict=True).logits[0]
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"The {type(model).__name__} in {source.path} does not run on a text alone "
            f"({type(error).__name__}: {error}). {_WITHOUT}"
        ) from error


def _measured(*logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Sum the divergence, the agreement and each side's loss."""
    sums, step = torch.zeros(4, dtype=torch.float64), max(1, _STEP_VALUES // logits[0].shape[1])
    for *rows, right in zip(*(x.split(step) for x in (*logits, targets)), strict=True):
        p, q = (x.double().log_softmax(-1) for x in rows)
        terms = (p.exp() * (p - q)).masked_fill_(p.isneginf(), 0)
        losses = (-x.gather(1, right[:, None]) for x in (p, q))
        sums += torch.stack(
            [x.sum().double() for x in (terms, p.argmax(1) == q.argmax(1), *losses)]
        )
    return sums
