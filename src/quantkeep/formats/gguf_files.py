"""Opening the files of one GGUF model, which ``llama-gguf-split`` may have made several of.

Each part is a whole GGUF file with some of the tensors. Only the first has the model's settings.
"""

import struct
from dataclasses import dataclass, replace
from pathlib import Path

from quantkeep.container import remote
from quantkeep.container.files import File, Opener
from quantkeep.container.header import DAMAGE_REMEDY
from quantkeep.container.layout import gguf_parts
from quantkeep.container.limits import MAX_TENSORS
from quantkeep.errors import CheckpointNotFoundError, CorruptCheckpointError
from quantkeep.formats.checks import is_count
from quantkeep.formats.gguf_header import Contents, Tensor, damaged, read_contents

_MOST_NUMBERS = 1 << 14


@dataclass(frozen=True)
class Files:
    contents: Contents
    """The first part's settings, and the tensors of all."""
    parts: list[tuple[File, int]]
    """Each with the size of its header."""

    def numbers(self, tensor: Tensor | None) -> tuple[float, ...] | None:
        """The values of a small float32 tensor."""
        if not tensor or tensor.type != "F32" or tensor.nbytes > 4 * _MOST_NUMBERS:
            return None
        (file, size), data = self.parts[tensor.part], memoryview(bytearray(tensor.nbytes))
        file.fetch([(size + tensor.start, size + tensor.start + tensor.nbytes)])
        file.read_into(data, size + tensor.start)
        return struct.unpack(f"<{tensor.nbytes // 4}f", data)


def open_files(path: Path) -> Files:
    """Any part stands for all."""
    opener = Opener()
    with remote.reporting("read", path):
        opened = [given := _open(path, opener)]
        if (count := given[1].metadata.get("split.count", 0)) not in (0, 1):
            paths = _paths_of(path, count)
            opened = [given if other == path else _open(other, opener) for other in paths]
    contents = opened[0][1] if len(opened) == 1 else _joined([own for _, own in opened])
    return Files(contents, [(file, min(own.size, file.size)) for file, own in opened])


def _open(path: Path, opener: Opener) -> tuple[File, Contents]:
    if not (file := opener(path)).size:
        raise damaged(path, "it is empty")
    return file, read_contents(file.map().memory, path, lambda *span: file.fetch([span]))


def _paths_of(path: Path, count: object) -> list[Path]:
    if not is_count(count):
        raise damaged(path, f"its split.count is {count!r}")
    if len(names := gguf_parts(path.name)) != count:
        raise CorruptCheckpointError(
            f"{path} is one part of a split GGUF, and its name does not lead to the others. Give "
            f"them back their names, from NAME-00001-of-{count:05}.gguf on."
        )
    for other in (paths := [path.parent / name for name in names]):
        if not other.exists():
            raise CheckpointNotFoundError(
                f"{other} is a part of a split GGUF, and is missing. {DAMAGE_REMEDY}."
            )
    return paths


def _joined(parts: list[Contents]) -> Contents:
    first, tensors = parts[0], dict[str, Tensor]()
    total = first.metadata.get("split.tensors.count")
    for number, part in enumerate(parts):
        for name, wanted in (("no", number), ("count", len(parts)), ("tensors.count", total)):
            if (found := part.metadata.get(f"split.{name}")) != wanted:
                cause = f"its split.{name} is {found!r} and not {wanted!r}"
                raise damaged(part.path, f"{cause}, so it is another part or another model's")
        if repeated := tensors.keys() & part.tensors.keys():
            raise damaged(part.path, f"it repeats tensor {min(repeated)!r} of an earlier part")
        tensors |= {name: replace(tensor, part=number) for name, tensor in part.tensors.items()}
        if len(tensors) > MAX_TENSORS:
            raise damaged(part.path, f"it is past the limit of {MAX_TENSORS:,} tensors")
    if total is not None and total != len(tensors):
        raise damaged(first.path, f"its parts hold {len(tensors):,} tensors, and not {total!r}")
    return replace(first, tensors=tensors)
