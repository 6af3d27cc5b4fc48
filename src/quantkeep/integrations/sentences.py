"""The modules of sentence-transformers that write their own weights, such as a ``Dense`` head."""

from pathlib import Path
from typing import Any

from quantkeep.api.loading import load as load_model
from quantkeep.api.saving import save as save_model
from quantkeep.integrations.call import Call, holds_model, is_quantized

_FILE = "model.safetensors"


def save(call: Call) -> Any:
    if not is_quantized(call.receiver):
        return call.proceed()
    return save_model(call.receiver, Path(call.options()["output_path"], _FILE), collective=False)


def load(call: Call) -> Any:
    options = call.options()
    if (skeleton := options.pop("model", None)) is None:
        return call.proceed()
    path = call.receiver.load_file_path(filename=_FILE, **options)
    if path is None or not holds_model(Path(path)):
        return call.proceed()
    return load_model(path, skeleton, trusted=call.trusted)
