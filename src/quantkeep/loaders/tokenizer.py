"""A checkpoint's tokenizer, from its folder or from a GGUF's header. No remote code is run."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from quantkeep.container import hub
from quantkeep.container.layout import as_path
from quantkeep.container.local_paths import without_local_paths
from quantkeep.container.origins import own_files
from quantkeep.container.remote import is_remote, reporting
from quantkeep.container.side_files import (
    FOUND_BY_LOADERS,
    GENERATION_CONFIG,
    TOKENIZER_FILES,
    has_vocabulary,
    matches,
)
from quantkeep.container.small_files import parse_json, read_small
from quantkeep.container.swap import CONFIG
from quantkeep.errors import (
    CheckpointNotFoundError,
    QuantkeepError,
    QuantkeepWarning,
    UnsupportedError,
    UsageError,
    masked,
    warn,
)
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


def given_files(tokenizer: Any) -> dict[str, bytes]:
    """The files of a tokenizer or a processor, or of the one in a folder or a hub repository."""
    if hasattr(tokenizer, "save_pretrained"):
        return _saved(tokenizer)
    if hub.is_hub_id(tokenizer):
        names = (n for n in hub.file_names(tokenizer, None, None) if matches(n, TOKENIZER_FILES))
        found = {name: hub.side_file(tokenizer, name, None, None) for name in names}
    else:
        with reporting("read", path := as_path(tokenizer)):
            if not path.exists():
                raise CheckpointNotFoundError(
                    f"The tokenizer {path} does not exist. Check the path."
                )
            folder = path if path.is_dir() else path.parent
            found = own_files(folder, [*folder.glob("tokenizer*")], TOKENIZER_FILES)
            found |= {"tokenizer.json": path} if matches(path.name, ("tokenizer.json",)) else {}
    if not has_vocabulary(found):
        raise UsageError(f"{masked(tokenizer)} holds no tokenizer. Give the folder that has one.")
    return _contents(found)


def files_beside(source: Source) -> dict[str, bytes]:
    """The files of a source's own tokenizer, if it has one."""
    if is_gguf(source.files[0]):
        return gguf_tokenizer_files(source)
    with reporting("read", source.path):
        folder = _home_of(source)
        return _contents(own_files(folder, source.files, TOKENIZER_FILES) if folder else {})


def with_description(files: Mapping[str, bytes], source: Source) -> Mapping[str, bytes]:
    """Have transformers add the ``tokenizer.json`` that older tokenizers lack."""
    if "tokenizer.json" in files or not has_vocabulary(files):
        return files
    assert source.model_config is not None
    with TemporaryDirectory() as scratch:
        for name in (name for name in files if "/" not in name):
            Path(scratch, name).write_bytes(files[name])
        kind = {"model_type": source.model_config.config.get("model_type")}
        Path(scratch, CONFIG).write_text(json.dumps(kind))
        return {**_saved(tokenizer_of(replace(source, path=Path(scratch)), None))}


def _saved(tokenizer: Any) -> dict[str, bytes]:
    with TemporaryDirectory() as scratch:
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)
        files = (file for file in sorted(Path(scratch).rglob("*")) if file.is_file())
        return _contents({file.relative_to(scratch).as_posix(): file for file in files})


def _contents(files: Mapping[str, Path]) -> dict[str, bytes]:
    """Some versions of transformers record where the files lay."""
    contents = {name: read_small(path) for name, path in files.items()}
    for name in (name for name in files if name.endswith("_config.json")):
        settings = parse_json(contents[name], files[name])
        if (plain := without_local_paths(settings)) != settings:
            contents[name] = json.dumps(plain, indent=2).encode() + b"\n"
    return contents


def _home_of(source: Source) -> Path | None:
    """What lies beside a file of an unusual name may be any model's."""
    if source.path.is_dir():
        return source.path
    is_usual = source.path.name.startswith(("model", "pytorch_model", "adapter_model"))
    return source.path.parent if is_usual else None


def gguf_tokenizer_files(source: Source) -> dict[str, bytes]:
    """The files that ``AutoTokenizer`` reads, for a source that holds its tokenizer inside."""
    if not is_gguf(source.path):
        return {}
    with TemporaryDirectory() as scratch:
        try:
            return _saved(_from_gguf(source, Path(scratch)))
        except (QuantkeepError, QuantkeepWarning, OSError):
            raise
        except Exception as error:
            warn(
                f"The tokenizer in {source.path} is left out: building it takes transformers, and "
                f"that failed ({_summary(error)}). Install or upgrade transformers, or copy the "
                "original model's tokenizer files."
            )
            return {}


def _from_folder(source: Source, config: Any, scratch: Path) -> Any:
    from transformers import AutoTokenizer

    if (folder := _home_of(source)) is None:
        return None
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
