"""AWQ's GEMM layout, as AutoAWQ, GPTQModel and auto-round write it."""

from quantkeep.container.manifest import LayerRecord
from quantkeep.formats.gptq import grouped, matrix, read_family
from quantkeep.formats.gptq_settings import Settings
from quantkeep.formats.store import Found, Store

METHODS: tuple[str, ...] = ("awq", "auto-round")


def read(store: Store) -> Found:
    return read_family(store, "awq", ("gemm",), _layer)


def _layer(store: Store, settings: Settings, prefix: str) -> LayerRecord:
    group = settings.of(store, prefix, (4,))["group_size"]
    columns, words = matrix(store, f"{prefix}qweight", "I32")
    shape = (8 * words, columns)
    scheme, size, parts = grouped(store, prefix, shape, 4, group)
    dtype = store.dtype_of(parts["scales"])
    return LayerRecord(scheme, dtype, shape, parts, "awq.gemm", {"group_size": size})
