"""A checkpoint's tokenizer, from its folder or from a GGUF's header. No remote code is run."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from quantkeep.container.remote import is_remote, reporting
from quantkeep.container.side_files import FOUND_BY_LOADERS, GENERATION_CONFIG, matches
from quantkeep.errors import QuantkeepError, QuantkeepWarning, UnsupportedError, warn
from quantkeep.formats.detect import is_gguf
from quantkeep.models.confine import confined
from quantkeep.weights.source import Source

_GPT2_SPLITS = (None, "default", "gpt-2")


def tokenizer_of(source: Source, config: Any) -> Any:
    """Return ``None`` where the checkpoint has none. ``config`` is its model's."""
    try:
        with reporting("read", source.path), TemporaryDirectory() as scratch:
            if is_gguf(source.path):
                return _from_gguf(source, Path(scratch))
            return _from_folder(source, config, Path(scratch))
    except QuantkeepError:
        raise
    except Exception as error:
        raise UnsupportedError(
            f"Transformers cannot load the tokenizer of {source.path}, and remote code is never "
            f"run ({_summary(error)}). Put a tokenizer.json in its place."
        ) from error


def gguf_tokenizer_files(source: Source) -> dict[str, bytes]:
    """The files that ``AutoTokenizer`` reads, for a source that holds its tokenizer inside."""
    if not is_gguf(source.path):
        return {}
    with TemporaryDirectory() as scratch:
        try:
            if (tokenizer := _from_gguf(source, Path(scratch))) is None:
                return {}
            tokenizer.save_pretrained(folder := Path(scratch, "tokenizer"))
        except (QuantkeepError, QuantkeepWarning, OSError):
            raise
        except Exception as error:
            warn(
                f"The tokenizer in {source.path} is left out: building it takes transformers, and "
                f"that failed ({_summary(error)}). Install or upgrade transformers, or copy the "
                "original model's tokenizer files."
            )
            return {}
        return {file.name: file.read_bytes() for file in sorted(folder.iterdir()) if file.is_file()}


def _from_folder(source: Source, config: Any, scratch: Path) -> Any:
    from transformers import AutoTokenizer

    folder = source.path
    if not folder.is_dir():
        if not folder.name.startswith(("model", "pytorch_model")):
            return None  # What lies beside such a file may be any model's.
        folder = folder.parent
    files = [f for f in folder.iterdir() if matches(f.name, FOUND_BY_LOADERS) and f.is_file()]
    if all(matches(f.name, (GENERATION_CONFIG, "*processor_config.json", "chat_*")) for f in files):
        return None
    if is_remote(folder):
        folder = scratch
        for file in files:
            (scratch / file.name).write_bytes(file.read_bytes())
    with confined(source.path):
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, local_files_only=True
        )
    # Without a vocabulary, transformers makes a tokenizer of special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) + 1 else None


def _from_gguf(source: Source, scratch: Path) -> Any:
    assert source.checkpoint is not None
    shard = source.checkpoint.shards[0]
    shard.file.read_into(memoryview(header := bytearray(shard.header.size)), 0)
    if b"tokenizer.ggml.tokens" not in header:
        return None
    from transformers import PreTrainedTokenizerFast
    from transformers.integrations.gguf import gguf_tokenizer_mapping as theirs

    # Its reader takes only a local path, and its loader would also read the files beside that.
    (path := scratch / "header.gguf").write_bytes(header)
    architecture, vocabulary, settings = theirs.get_gguf_tokenizer(str(path))
    backend, more = theirs.convert_gguf_tokenizer(architecture, vocabulary)
    split, known = vocabulary.get("pre_tokenizer_type"), theirs.GGUF_PRE_TOKENIZER_SPLITS
    if vocabulary.get("tokenizer_type") == "gpt2" and split not in (*_GPT2_SPLITS, *known):
        warn(
            f"{source.path} splits text by the rule {split!r}, which transformers does not know. "
            "GPT-2's rule stands in, so some texts get other tokens. Prefer the original model's "
            "tokenizer files."
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings | more)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
