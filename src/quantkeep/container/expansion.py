"""A manifest can stand for far more than its own size, in two ways. Both are bounded."""

import base64
import itertools
import zlib

from quantkeep.container.limits import MAX_NESTING
from quantkeep.container.manifest import Manifest, Wrapper
from quantkeep.errors import CorruptCheckpointError, UnsupportedError

MAX_MANIFEST_BYTES = 2_000_000_000
MAX_RATIO = 100
"""Of a manifest's size to that of its deflated form."""
MAX_UNFOLDED = 50_000_000
"""The bytes of paths that sharing may unfold into, beyond eight times the manifest's size."""
_PART_BYTES = 256
"""What unfolding one part of a wrapper costs besides its name."""


def deflate(text: str) -> str:
    """Return the size, a colon, and zlib's stream in Base64, padded to keep within the ratio."""
    data = text.encode()
    if len(data) > MAX_MANIFEST_BYTES:
        raise UnsupportedError(
            f"The manifest would take {len(data):,} bytes, past the limit of "
            f"{MAX_MANIFEST_BYTES:,}. Keep large values in tensors."
        )
    packed = zlib.compress(data, 3).ljust(len(data) // MAX_RATIO + 1, b"\0")
    return f"{len(data)}:{base64.b64encode(packed).decode()}"


def inflate(deflated: str, where: str) -> str:
    try:
        declared, encoded = deflated.split(":")
        size, packed, stream = int(declared), base64.b64decode(encoded), zlib.decompressobj()
        if not 0 < size <= min(MAX_MANIFEST_BYTES, MAX_RATIO * len(packed)):
            raise ValueError(
                f"{size:,} bytes are past the limit of {MAX_MANIFEST_BYTES:,}, or of {MAX_RATIO} "
                "times its stored size"
            )
        data = stream.decompress(packed, size + 1)
        if len(data) != size or not stream.eof:
            raise ValueError("it does not have the size that it declares")
        return data.decode()
    except (ValueError, zlib.error) as error:
        raise CorruptCheckpointError(f"{where}: the manifest is not valid ({error}).") from None


def check_unfolding(manifest: Manifest, size: int, where: str) -> None:
    """Modules and wrappers that share their children can double the work at each level."""
    if _module_paths(manifest) + _part_paths(manifest) > MAX_UNFOLDED + 8 * size:
        raise CorruptCheckpointError(
            f"{where}: its shared modules or tensors unfold past the limit of {MAX_UNFOLDED:,} "
            "bytes of names."
        )


def _module_paths(manifest: Manifest) -> int:
    measured: dict[int, tuple[int, int]] = {}

    def measure(position: int) -> tuple[int, int]:
        """Count the paths at and below a module, and their characters from there down."""
        if position not in measured:
            record = manifest.modules[position]
            names = [*record.parameters, *record.buffers]
            count, length = 1 + len(names), sum(map(len, names))
            for name, at in record.children.items():
                more, longer = (0, 0) if at is None else measure(at)
                count, length = count + more, length + longer + more * (len(name) + 1)
            measured[position] = count, length
        return measured[position]

    return measure(0)[1] if manifest.modules else 0


def _part_paths(manifest: Manifest) -> int:
    measured: dict[str, tuple[int, int]] = {}

    def measure(name: str, depth: int = 0) -> tuple[int, int]:
        record = manifest.tensors.get(name)
        if name not in measured and isinstance(record, Wrapper) and depth <= MAX_NESTING:
            measured[name] = count, length = 1, 0  # A cycle is refused later, as too deep.
            for role, part in record.parts.items():
                more, longer = measure(part, depth + 1)
                count, length = count + more, length + longer + more * len(role) + _PART_BYTES
            measured[name] = count, length
        return measured.get(name, (1, 0))

    layers = itertools.chain(manifest.layers.values(), *manifest.updates.values())
    roots = itertools.chain(manifest.tensors, (p for x in layers for p in x.parts.values()))
    return sum(measure(name)[1] for name in roots)
