"""Opening whatever a user names as a source: safetensors, GGUF or a legacy state dict."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from quantkeep.api import sources
from quantkeep.api.legacy import Legacy, legacy_files, read_legacy
from quantkeep.container.hub import locate
from quantkeep.container.reader import Checkpoint, StrPath
from quantkeep.container.remote import reporting
from quantkeep.formats.foreign import described, open_any
from quantkeep.models.blueprint import weight_shapes


@dataclass(frozen=True)
class Opened:
    path: Path
    files: list[Path]
    checkpoint: Checkpoint | None = None
    legacy: Legacy | None = None

    @property
    def is_quantized(self) -> bool:
        if self.checkpoint is None:
            return any(not callable(weight.base) for weight in self.source().weights.values())
        manifest = self.checkpoint.manifest
        return bool(manifest.layers or manifest.updates or manifest.quantized)

    def source(self) -> sources.Source:
        if self.checkpoint is not None:
            return sources.from_checkpoint(self.checkpoint)
        assert self.legacy is not None
        return replace(sources.from_state(self.legacy.state), blueprint=self.legacy.blueprint)


def open_source(src: StrPath, revision: str | None = None, everything: bool = False) -> Opened:
    path = locate(src, revision, everything=everything)
    with reporting("read", path):
        if files := legacy_files(path):
            return Opened(path, files, legacy=read_legacy(files))
    checkpoint = open_any(path)
    checkpoint = described(checkpoint, partial(weight_shapes, checkpoint))
    return Opened(path, [shard.path for shard in checkpoint.shards], checkpoint)
