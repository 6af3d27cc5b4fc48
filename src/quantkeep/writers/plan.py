"""A planned checkpoint, and writing it."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from quantkeep.adapters.registry import Registry
from quantkeep.container import background
from quantkeep.container.commit import make_folder, rehearse, replacing
from quantkeep.container.draft import Target, require_few_enough, target_of
from quantkeep.container.header import is_torchaos
from quantkeep.container.layout import (
    BESIDE_ADAPTER,
    Names,
    anchored,
    is_single_file,
    known_heads,
    require_writable_format,
)
from quantkeep.container.manifest import (
    Manifest,
    ModelConfig,
    StateRecord,
    encode_manifest,
    model_state,
)
from quantkeep.container.remote import reporting
from quantkeep.container.reuse import part_ways, read_earlier
from quantkeep.container.sharding import plan_shards
from quantkeep.container.side_files import ADAPTER_CONFIG, SideFiles, recorded_files
from quantkeep.container.swap import CONFIG, digest_file
from quantkeep.container.system import Access
from quantkeep.container.writer import Blob, write_verbatim
from quantkeep.errors import UnsupportedError, UsageError
from quantkeep.models.config import config_files, file_names
from quantkeep.progress import Progress, track
from quantkeep.tensors.memory import CODE_BY_DTYPE, bytes_of
from quantkeep.writers.snapshot import snapshot


@dataclass(frozen=True)
class Options:
    """What a caller may ask of a writer."""

    dtype: torch.dtype | None = None
    allow_lossy: bool = False
    runtime: str | None = None
    single_file: bool = False
    tokenizer: Callable[[], Mapping[str, bytes]] = dict
    """Gives the result's tokenizer files, for a target that holds them inside."""
    new_tokenizer: bool = False
    """Whether those are not the source's own."""

    def require_folder(self, target: str) -> None:
        if self.single_file:
            raise UsageError(f"{target} needs a config.json, so give a folder to write to.")


@dataclass(frozen=True)
class ConvertReport:
    """What ``convert`` did."""

    converted: tuple[str, ...]
    """The quantized weights that were written in the target's form."""
    kept: tuple[str, ...]
    """The tensors that were carried over."""
    dropped: tuple[str, ...]
    """The modules whose activation scales the target does not hold."""
    errors: dict[str, float] = field(default_factory=dict)
    """The largest absolute change in each weight whose values changed."""
    losses: dict[str, str] = field(default_factory=dict)
    """For each layer that needed ``allow_lossy``, the reason."""
    size_before: int = 0
    """The bytes of the source's weight files."""
    size_after: int = 0
    """The bytes of the weight files that took their place."""
    carried: tuple[str, ...] = ()
    """The files that came along from beside the source's weights."""
    left_out: tuple[str, ...] = ()
    """Those that did not, such as the same weights in another format."""
    base: str | None = None
    """The model that an adapter was merged into."""
    notes: tuple[str, ...] = ()
    """What to know before running the result."""
    models: dict[str, "ConvertReport"] = field(default_factory=dict)
    """For a pipeline, each model's own report. The other fields then cover them all."""


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Plan:
    """All that a save will write."""

    manifest: Manifest
    blobs: list[Blob]
    side_files: dict[str, bytes | Path] = field(default_factory=dict)
    shared: dict[str, bool] = field(default_factory=dict)
    """The chunks that other ranks may hold too, each with whether an earlier box has it."""
    own: frozenset[str] = frozenset()
    """The chunks that only this rank holds."""
    personal: frozenset[str] = frozenset()
    """The tensors in which ranks may differ: those of ``extra`` and of plain attributes."""
    require_unchanged: Callable[[], None] = _nothing
    """Raises if what the blobs are read from has changed since the plan was made."""
    report: ConvertReport = field(default_factory=lambda: ConvertReport((), (), ()))
    keeps_layout: bool = False
    """Whether the source's files that describe its quantization are true of the result too."""
    served: bool = False
    """Whether the runtimes' rules were applied to it."""
    converted: bool = False
    """Whether the source's side files are among ``side_files``."""
    access: Access = field(default_factory=Access)
    """The most that the weights may allow."""
    metadata: dict[str, str] = field(default_factory=dict)
    """What the source's headers say of the model, such as its author."""
    beside_adapter: bool = False
    """Whether it goes next to PEFT's files, where a run saves one frozen base again and again."""
    verbatim: bool = False
    """Whether the blobs, end to end, are a whole file of another container."""

    def restless(self) -> set[str]:
        """The keys that training is likely to change."""
        names = {name for name, record in self.manifest.tensors.items() if record.requires_grad}
        names |= self.personal
        # A suffix gives a chunk's offsets, or the digest of a rank's own tensor.
        return {blob.key for blob in self.blobs if re.split("[@#]", blob.key)[0] in names}

    def copied(self, blobs: list[Blob] | None = None) -> "Plan":
        """Take the tensors as they are now. The copy is valid until the next is made."""
        blobs = snapshot(self.blobs) if blobs is None else blobs
        self.require_unchanged()
        return replace(self, blobs=blobs, require_unchanged=_nothing)


def as_it_is(manifest: Manifest) -> ConvertReport:
    """Report on a result that holds each of its layers packed, and loses nothing."""
    keys = manifest.floats or (manifest.state or model_state(manifest)).keys
    return ConvertReport((*manifest.layers,), (*(k for k in keys if k not in manifest.layers),), ())


def made_blob(
    key: str, dtype: torch.dtype, shape: tuple[int, ...], runs: Callable[[], Iterable[torch.Tensor]]
) -> Blob:
    """A tensor whose bytes are those of the runs, whatever their own dtype."""
    nbytes = math.prod(shape) * dtype.itemsize
    return Blob(key, CODE_BY_DTYPE[dtype], shape, nbytes, partial(_bytes_of_runs, runs))


def _bytes_of_runs(runs: Callable[[], Iterable[torch.Tensor]]) -> Iterator[memoryview]:
    return (piece for run in runs() for piece in bytes_of(run))


def folder_plan(
    blobs: list[Blob], recorded: ModelConfig | None, settings: dict[str, Any], report: ConvertReport
) -> Plan:
    """Plan another tool's layout, whose config is the float model's with these settings."""
    config = (recorded.config if recorded else {}) | settings
    files: dict[str, bytes | Path] = dict(config_files(recorded, quantized=False))
    files[CONFIG] = json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"
    state = StateRecord([blob.key for blob in blobs])
    manifest = Manifest(Registry().versions(), state=state, model_config=recorded)
    return Plan(manifest, blobs, files, report=report)


def guard(key: str) -> Blob:
    """Other loaders pass over a missing weight with a warning, but stop at a misshapen one."""
    return Blob(key, "F32", (0,), 0, memoryview(b""))


def destination(
    plan: Plan, path: Path, durable: bool, variant: str | None = None
) -> tuple[Target, SideFiles]:
    """Name the files, unless the folder has one that loaders would take in their place."""
    require_writable_format(path)
    names, contents, recorded = None, {}, plan.manifest.model_config
    if plan.beside_adapter:
        names, contents = Names(BESIDE_ADAPTER, variant), plan.side_files
    elif not is_single_file(path):
        names = file_names(recorded.library if recorded else None, variant)
        contents = plan.side_files
        rivals = list(itertools.takewhile(names.single.__ne__, known_heads(variant)))
        if recorded and not plan.manifest.quantized and not _settles_adapter(plan, path):
            rivals.append(ADAPTER_CONFIG)  # Transformers would put that adapter on top.
        if found := [path / name for name in rivals if (path / name).exists()]:
            raise UsageError(
                f"{found[0]} would make loaders return another model. Remove it, or save to "
                "another folder."
            )
    files = {name: digest_file(content) for name, content in sorted(contents.items())}
    converted = plan.converted and names is not None
    manifest = msgspec.structs.replace(plan.manifest, files=files, converted=converted)
    return target_of(path, names, durable, plan.access), SideFiles(contents, manifest)


def _settles_adapter(plan: Plan, folder: Path) -> bool:
    """A conversion brings its source's adapter, and takes away one that an earlier one brought."""
    if not (plan.converted and (path := folder / ADAPTER_CONFIG).is_file()):
        return False
    return path.name in plan.side_files or recorded_files(folder).get(path.name) == digest_file(
        path
    )


def write_plan(
    plan: Plan,
    path: Path,
    shard_limit: int,
    *,
    durable: bool = True,
    progress: Progress = False,
    variant: str | None = None,
    reuse: Path | None = None,
) -> int:
    """Return the size of the weight files."""
    with reporting("save", path):
        if plan.verbatim:
            return _write_verbatim(plan, target_of(path, None, durable, plan.access), progress)
        job = _Job.of(plan, path, durable, variant)
    return job.write(plan, shard_limit, progress, reuse)


def _write_verbatim(plan: Plan, target: Target, progress: Progress) -> int:
    size = sum(blob.nbytes for blob in plan.blobs)
    with replacing(target, 1, SideFiles()) as draft, track(progress, "Saving", size) as advance:
        draft.written = [write_verbatim(plan.blobs, draft.slots[0], advance)]
        plan.require_unchanged()
    return size


def write_in_background(
    plan: Plan,
    path: Path,
    shard_limit: int,
    *,
    durable: bool = True,
    progress: Progress = False,
    variant: str | None = None,
    reuse: Path | None = None,
) -> Future[None]:
    """Refuse what ``write_plan`` would, copy the tensors, and leave the rest to a thread."""
    path, reuse = anchored(path), None if reuse is None else anchored(reuse)
    with background.turn():
        background.raise_unasked()
        with reporting("save", path):
            job = _Job.of(plan, path, durable, variant)
            rehearse(job.target, job.side)
            if job.target.names is None:  # Only one file can have too long a header.
                plan_shards(plan.blobs, job.manifest, None, 0, plan.metadata)
        write = partial(job.write, plan.copied(), shard_limit, progress, reuse)
        return background.start(in_its_folder(job.target, write), path)


def in_its_folder(target: Target, write: Callable[[], object]) -> Callable[[], None]:
    """Make the folder now and for good, since the caller may go on to put its own files there."""
    with reporting("save", target.folder):
        made = make_folder(target.folder)

    def sync_and_write() -> None:
        with reporting("save", target.folder):
            for path in made:
                target.sync(path.parent)
        write()

    return sync_and_write


class _Job(NamedTuple):
    path: Path
    variant: str | None
    target: Target
    side: SideFiles
    manifest: str

    @classmethod
    def of(cls, plan: Plan, path: Path, durable: bool, variant: str | None) -> "_Job":
        if plan.own:
            raise UnsupportedError(
                "This rank holds only shards. Call quantkeep.save on every rank."
            )
        require_few_enough(len(plan.blobs))
        target, side = destination(plan, path, durable, variant)
        return cls(path, variant, target, side, encode_manifest(side.manifest))

    def write(self, plan: Plan, shard_limit: int, progress: Progress, reuse: Path | None) -> int:
        limit, set_apart = shard_limit if self.target.names else None, None
        with reporting("save", self.path):
            if (
                limit
                and (reuse is not None or plan.beside_adapter)
                and not is_torchaos(plan.metadata)
            ):
                earlier = {} if reuse is None else read_earlier(reuse, self.path, self.variant)
                known = (plan.blobs, earlier, limit, plan.restless())
                set_apart = partial(part_ways, *known, at_once=plan.beside_adapter)
            shards = plan_shards(
                plan.blobs, self.manifest, limit, 0, plan.metadata, set_apart, plan.beside_adapter
            )
            with (
                replacing(self.target, len(shards), self.side) as draft,
                track(progress, "Saving", sum(blob.nbytes for blob in plan.blobs)) as advance,
            ):
                draft.write(shards, advance)
                plan.require_unchanged()
        return sum(file.size for file in draft.written)
