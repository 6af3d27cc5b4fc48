"""Writing a whole pipeline: from a live one, or from another's folder."""

import glob
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from quantkeep.container import background, belongings, remote
from quantkeep.container.checksums import Watch, verify_checksums
from quantkeep.container.layout import anchored, is_single_file, known_heads
from quantkeep.container.local_paths import without_local_paths
from quantkeep.container.manifest import join
from quantkeep.container.origins import Luggage, require_apart, travelling
from quantkeep.container.pipeline_commit import replacing_pipeline, spared_files
from quantkeep.container.pipelines import (
    MODEL_INDEX,
    Component,
    Pipeline,
    files_under,
    head_among,
    is_denoiser,
    is_lora,
    naming,
)
from quantkeep.container.side_files import FOUND_BY_LOADERS, WEIGHTS, matches
from quantkeep.container.small_files import read_small
from quantkeep.errors import UnsupportedError, UsageError, listing
from quantkeep.loaders.opening import open_stored
from quantkeep.models.pipelines import components_of
from quantkeep.progress import Progress
from quantkeep.writers.plan import ConvertReport, Plan, write_plan
from quantkeep.writers.snapshot import snapshot

_MODULAR_INDEX = "modular_model_index.json"
"""It names the places that the source's models came from, and so is not true of a result."""


@dataclass(frozen=True)
class PipelineSave:
    """All that the save of a live pipeline will write."""

    dst: Path
    plans: Mapping[str, Plan]
    files: Mapping[str, bytes | Path]

    def write(
        self, shard_limit: int, durable: bool, progress: Progress, reuse: Path | None
    ) -> None:
        with replacing_pipeline(self.dst, self.files, self.plans, (), durable) as stage:
            for name, plan in self.plans.items():
                is_first = str(reuse) == str(self.dst) and not (self.dst / name).exists()
                earlier = None if reuse is None or is_first else reuse / name
                write_plan(
                    plan,
                    stage / name,
                    shard_limit,
                    durable=durable,
                    progress=progress,
                    reuse=earlier,
                )

    def start(
        self, shard_limit: int, durable: bool, progress: Progress, reuse: Path | None
    ) -> Future[None]:
        """Copy the tensors, all in one snapshot, and leave the rest to a thread."""
        with background.turn():
            background.raise_unasked()
            with remote.reporting("save", self.dst):
                spared_files(self.dst, self.files, self.plans, ())
            copies = iter(snapshot([blob for plan in self.plans.values() for blob in plan.blobs]))
            plans = {
                name: x.copied([*islice(copies, len(x.blobs))]) for name, x in self.plans.items()
            }
            write = PipelineSave(anchored(self.dst), plans, self.files).write
            earlier = None if reuse is None else anchored(reuse)
            return background.start(
                partial(write, shard_limit, durable, progress, earlier), self.dst
            )


def plan_pipeline(
    pipeline: Any,
    dst: Path,
    plan: Callable[[nn.Module, Mapping[str, Any] | None], Plan],
    extra: Mapping[str, Any] | None,
) -> PipelineSave:
    """``plan`` gets each model, and with the denoiser the ``extra``."""
    parts = components_of(pipeline)
    models = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    if not models:
        raise UsageError(f"This {type(pipeline).__name__} has no model to save.")
    require_folder(dst, models)
    plans, holder = {}, min(models, key=lambda name: not is_denoiser(name))
    for name, model in models.items():
        with naming(name):
            plans[name] = plan(model, extra if name == holder else None)
    files: dict[str, bytes | Path] = {MODEL_INDEX: _index_of(pipeline)}
    for name in parts.keys() - models.keys():
        files |= _files_of(name, parts[name])
    return PipelineSave(dst, plans, files)


def require_folder(dst: Path, models: Iterable[str]) -> None:
    with remote.reporting("save", dst):
        if is_single_file(dst):
            raise UsageError(
                f"{dst} is one file, and a pipeline is a folder. Give a folder, or take one of its "
                f"models: {listing(models)}."
            )


def _index_of(pipeline: Any) -> bytes:
    index = without_local_paths(json.loads(pipeline.to_json_string()))
    index.pop("_name_or_path", None)
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"


def _files_of(name: str, part: Any) -> dict[str, bytes]:
    """Have a tokenizer, a scheduler or the like write its own files."""
    if not hasattr(part, "save_pretrained"):
        raise UnsupportedError(
            f"The pipeline's {name} is a {type(part).__name__}, which has no save_pretrained. Set "
            "it to None for the save, and set it again after loading."
        )
    with tempfile.TemporaryDirectory() as folder:
        part.save_pretrained(folder)
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        return {f"{name}/{x.relative_to(folder).as_posix()}": x.read_bytes() for x in files}


def denoiser_of(pipeline: Pipeline) -> Component:
    """For a target that holds one model."""
    found = [model for name, model in pipeline.models.items() if is_denoiser(name)]
    if len(found) != 1:
        names = listing(model.name for model in found or pipeline.models.values())
        raise UsageError(
            f"This target holds one model, and {pipeline.path} has {len(found)} denoisers. Give "
            f"the path of a subfolder: {names}."
        )
    return found[0]


def convert_pipeline(
    pipeline: Pipeline,
    dst: Path,
    plans: Mapping[str, Plan],
    shard_limit: int,
    progress: Progress,
) -> ConvertReport:
    """Write the models that have ``plans``, and copy the others."""
    files: dict[str, bytes | Path] = {}
    reports, watches, weights = {}, [], list[Path]()
    for name, model in pipeline.models.items():
        with naming(model.path), remote.reporting("read", model.path):
            checkpoint = open_stored(model.path)
            weights += checkpoint.files
            require_apart(model.path, checkpoint.files, dst / name)
            if name in plans:
                reports[name] = plans[name].report
                continue
            watches.append(Watch(checkpoint))
            verify_checksums(checkpoint, progress=progress)
            found = travelling(model.path, checkpoint.files, checkpoint.homes, dst, ())
            size = sum(file.stat().st_size for file in checkpoint.files)
            own = _as_default(model.path)
            beside = {key: path for key, path in found.files.items() if key not in own}
            files |= {f"{name}/{key}": path for key, path in (beside | own).items()}
            gone = tuple(key for key in found.left_out if model.path / key not in own.values())
            kept = tuple(checkpoint.homes)
            reports[name] = ConvertReport((), kept, (), {}, {}, size, size, (*beside,), gone)
    with remote.reporting("read", pipeline.path):
        rest = _around_models(pipeline, weights, dst)
    files |= rest.files
    files[MODEL_INDEX] = _without_origin(pipeline)
    with replacing_pipeline(dst, files, pipeline.models, pipeline.absent) as stage:
        for name, plan in plans.items():
            with naming(pipeline.models[name].path):
                written = write_plan(plan, stage / name, shard_limit, progress=progress)
            reports[name] = replace(reports[name], size_after=written)
        for watch in watches:
            watch.require_unchanged()
        pipeline.require_unchanged()
    return _together(reports, [*rest.files], rest.left_out)


def _as_default(folder: Path) -> dict[str, Path]:
    """A model's weights. A variant's head takes the usual name, as the other models' heads do."""
    head = head_among([path.name for path in folder.iterdir()])
    assert head is not None
    first, *shards = files_under(folder / head)
    usual = re.sub(r"\.\w+(?=\.safetensors$)|(?<=\.index)\.\w+(?=\.json$)", "", head)
    names = {"/".join(path.parts[len(folder.parts) :]): path for path in shards}
    return {usual if usual in known_heads() else head: first, **names}


def _around_models(pipeline: Pipeline, weights: list[Path], dst: Path) -> Luggage:
    """Sort the other components, and what lies at the top."""
    home, found = pipeline.home, Luggage()
    for name, part in pipeline.components.items():
        if not part.is_model:
            own = travelling(part.path, weights, (), dst, ())
            # A link may lead anywhere, so from there only what a loader reads is taken.
            is_linked = not remote.is_remote(home) and part.path.is_symlink()
            for key, path in own.files.items():
                if is_linked and not matches(key, (*FOUND_BY_LOADERS, "*_config.json")):
                    own.left_out.append(key)
                else:
                    found.files[f"{name}/{key}"] = path
            found.left_out.extend(f"{name}/{key}" for key in own.left_out)
    paths = [path for path in home.iterdir() if not path.name.startswith(".")]
    apart = {x.name for x in paths if x.is_dir() and not belongings.is_part(x.name, ())}
    again = [x.name for x in paths if matches(x.name, WEIGHTS) and not is_lora(x.name)]
    stale = [_MODULAR_INDEX, *(glob.escape(name.lower()) for name in again)]
    top = travelling(home, weights, (), dst, stale, apart)
    others = [f"{x}/" for x in apart - pipeline.components.keys() if home / x != dst]
    top.files.pop(MODEL_INDEX, None)
    return Luggage(found.files | top.files, sorted([*found.left_out, *top.left_out, *others]))


def _without_origin(pipeline: Pipeline) -> bytes:
    """Diffusers records where a pipeline was loaded from, which is private."""
    if (plain := without_local_paths(pipeline.index)) == pipeline.index:
        with remote.reporting("read", pipeline.path):
            return read_small(pipeline.home / MODEL_INDEX)
    return json.dumps(plain, indent=2).encode() + b"\n"


def _together(
    models: dict[str, ConvertReport], carried: list[str], left_out: list[str]
) -> ConvertReport:
    def keys(field: str, mark: str = ".") -> list[str]:
        named = ((name, key) for name, x in models.items() for key in getattr(x, field))
        return [f"{name}{mark}{key}".removesuffix(".") for name, key in named]

    return ConvertReport(
        tuple(keys("converted")),
        tuple(keys("kept")),
        tuple(keys("dropped")),
        {join(name, key): x for name, own in models.items() for key, x in own.errors.items()},
        {join(name, key): x for name, own in models.items() for key, x in own.losses.items()},
        sum(report.size_before for report in models.values()),
        sum(report.size_after for report in models.values()),
        (*carried, *keys("carried", "/")),
        (*left_out, *keys("left_out", "/")),
        notes=tuple(dict.fromkeys(note for report in models.values() for note in report.notes)),
        models=models,
    )
