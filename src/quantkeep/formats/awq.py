"""AWQ's GEMM layout, as AutoAWQ, GPTQModel and auto-round write it."""

from quantkeep.container.manifest import LayerRecord
from quantkeep.formats.gptq import grouped, matrix, read_family
from quantkeep.formats.gptq_settings import Settings
from quantkeep.formats.protocol import Found, StoredFiles

METHODS: tuple[str, ...] = ("awq", "auto-round")


def read(files: StoredFiles) -> Found:
    return read_family(files, "awq", ("gemm",), _layer)


def _layer(files: StoredFiles, settings: Settings, prefix: str) -> LayerRecord:
    group = settings.of(files, prefix, (4,))["group_size"]
    columns, words = matrix(files, f"{prefix}qweight", "I32")
    shape = (8 * words, columns)
    scheme, size, parts = grouped(files, prefix, shape, 4, group)
    dtype = files.dtype_of(parts["scales"])
    return LayerRecord(scheme, dtype, shape, parts, "awq.gemm", {"group_size": size})
