"""Adding to a conversion's plan all that belongs to the model, and that it does not replace."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from quantkeep.container.belongings import entries_of, header_metadata
from quantkeep.container.local_paths import without_local_paths
from quantkeep.container.origins import travelling
from quantkeep.container.remote import is_remote
from quantkeep.container.side_files import (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    QUANTIZATION_FILES,
    TOKENIZER_FILES,
    matches,
)
from quantkeep.container.swap import CONFIG, read_json
from quantkeep.container.system import Access
from quantkeep.errors import CorruptCheckpointError, listing, warn
from quantkeep.formats.detect import all_readers
from quantkeep.formats.loose import Stored, find_loose
from quantkeep.loaders.tokenizer import gguf_tokenizer_files
from quantkeep.weights.source import Source
from quantkeep.writers.plan import Options, Plan


def with_belongings(plan: Plan, source: Source, dst: Path, options: Options, merges: bool) -> Plan:
    """``merges`` says that an adapter is now part of the weights."""
    checkpoint = source.checkpoint
    assert checkpoint is not None
    stale = [*_stale(plan, source, merges), *(TOKENIZER_FILES if options.new_tokenizer else ())]
    found = travelling(source.path, source.files, checkpoint.homes, dst, stale)
    files: dict[str, bytes | Path] = {}
    left_out, rewritten = found.left_out, []
    if options.single_file:
        inside = (*TOKENIZER_FILES, CONFIG, GENERATION_CONFIG) if plan.verbatim else ()
        left_out = sorted(name for name in (*left_out, *found.files) if not matches(name, inside))
    else:
        files |= options.tokenizer() if options.new_tokenizer else gguf_tokenizer_files(source)
        for name, path in found.files.items():
            files[name] = _without_base_path(path) if path.name == ADAPTER_CONFIG else path
            rewritten += [path] * (files[name] is not path)
        if not plan.keeps_layout:
            _warn_of_codes(source, found.files)
    # Of the files that both have, only the config depends on the target.
    files |= {name: data for name, data in plan.side_files.items() if name == CONFIG}
    headers = [shard.header.metadata for shard in checkpoint.shards]
    carried = tuple(name for name in files if name != CONFIG)
    return replace(
        plan,
        side_files=plan.side_files | files,
        converted=True,
        access=Access().within(f for f in (*source.files, *rewritten) if not is_remote(f)),
        metadata=header_metadata(headers, plan.keeps_layout),
        report=replace(plan.report, carried=carried, left_out=tuple(left_out)),
    )


def _stale(plan: Plan, source: Source, merges: bool) -> list[str]:
    """Patterns for the files that are true of the source alone."""
    if plan.keeps_layout:
        return []
    stale = [*QUANTIZATION_FILES, "recipe.yaml"]
    if merges:
        # The LoRA is merged, and a loader that found its files would add it a second time.
        return [*stale, "adapter_*", "*/adapter_*"]
    return stale + [ADAPTER_CONFIG] * source.files[0].name.startswith("adapter_")


def _without_base_path(config: Path) -> bytes | Path:
    """PEFT records where the base model lay, which is private and no longer the base."""
    with suppress(CorruptCheckpointError):
        if (plain := without_local_paths(settings := read_json(config))) != settings:
            return json.dumps(dict.fromkeys(settings) | plain, indent=2).encode() + b"\n"
    return config


def _warn_of_codes(source: Source, files: dict[str, Path]) -> None:
    def holds_codes(path: Path) -> bool:
        entries = entries_of(path).items()
        tensors = {key: Stored(entry.dtype, entry.shape) for key, entry in entries}
        return bool(tensors) and any(find_loose(tensors, all_readers(), quantized=False))

    if names := [name for name, path in files.items() if "/" not in name and holds_codes(path)]:
        warn(
            f"{listing(names)} in {source.path} stay quantized as they are, since no index lists "
            "them, and the result's config does not describe them. To convert their tensors too, "
            "list them in the source's index."
        )
