"""What the name that ``from_pretrained`` was given stands for, on a disk or on the hub."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from quantkeep.container import hub
from quantkeep.container.layout import BESIDE_ADAPTER
from quantkeep.container.manifest import Manifest
from quantkeep.container.reader import Checkpoint, open_checkpoint
from quantkeep.container.references import check_references
from quantkeep.container.side_files import ADAPTER_CONFIG
from quantkeep.container.swap import CONFIG, read_json
from quantkeep.errors import QuantkeepError
from quantkeep.integrations import variants
from quantkeep.integrations.call import needs_quantkeep
from quantkeep.integrations.skeletons import declares_quantkeep

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")
WHERE = ("revision", "subfolder", "variant", *HUB_OPTIONS)


@dataclass(frozen=True)
class Source:
    """On a failure it seems to hold nothing. The library meets the same one, and reports it."""

    name: Any
    revision: str | None
    subfolder: str | None
    variant: str | None
    hub_options: dict[str, Any]

    @classmethod
    def of(cls, name: Any, options: dict[str, Any]) -> "Source":
        revision = options.get("revision") if hub.is_hub_id(name) else None
        where = {key: options[key] for key in HUB_OPTIONS if key in options}
        return cls(name, revision, options.get("subfolder") or None, options.get("variant"), where)

    def open(self, **more: Any) -> Checkpoint:
        where = {"subfolder": self.subfolder, "variant": self.variant, **self.hub_options, **more}
        where["pickled"] = False
        checkpoint = open_checkpoint(hub.locate(self.name, self.revision, **where), self.variant)
        check_references(checkpoint)
        return checkpoint

    def _json(self, name: str) -> dict[str, Any]:
        with suppress(QuantkeepError):
            if not hub.is_hub_id(self.name):
                return read_json(hub.locate(self.name, subfolder=self.subfolder) / name)
            where = (self.revision, self.subfolder)
            return read_json(hub.side_file(self.name, name, *where, **self.hub_options))
        return {}

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._json(CONFIG)

    @cached_property
    def adapter(self) -> dict[str, Any]:
        return self._json(ADAPTER_CONFIG)

    @property
    def is_adapter(self) -> bool:
        """Whether transformers would turn to the base model that PEFT's config names."""
        return not self.config and bool(self.adapter)

    @cached_property
    def manifest(self) -> Manifest | None:
        """That of a quantized model which quantkeep saved. No weights are downloaded to tell."""
        with suppress(QuantkeepError):
            if hub.is_hub_id(self.name):
                if not self._may_be_ours():
                    return None
            elif not hub.locate(self.name, subfolder=self.subfolder).is_dir():
                return None
            where = {"subfolder": self.subfolder, "variant": self.variant, **self.hub_options}
            folder = hub.locate(self.name, self.revision, download=False, pickled=False, **where)
            manifest = open_checkpoint(folder, self.variant).manifest
            return manifest if manifest.by_library or needs_quantkeep(manifest) else None
        return None

    def _may_be_ours(self) -> bool:
        # A config that several variants share speaks for none of them, so the headers must tell.
        if self.variant or declares_quantkeep(self.config):
            return True
        names = hub.file_names(self.name, self.revision, self.subfolder, **self.hub_options)
        return any(variants.others(names, None)) or any(n.startswith(BESIDE_ADAPTER) for n in names)

    @property
    def is_ours(self) -> bool:
        """Where the files are damaged, the config tells whose error it should be."""
        return self.manifest is not None or (
            declares_quantkeep(self.config) and not self._has_float_variant()
        )

    def _has_float_variant(self) -> bool:
        with suppress(QuantkeepError):
            return not needs_quantkeep(self.open(download=False).manifest)
        return False
