"""The modes that were applied to a model, which ``mtq.compress`` and ``mto.save`` go on from."""

from typing import Any

from modelopt.torch.quantization.mode import CalibrateModeRegistry
from torch import nn

from quantkeep.adapters.modelopt import quantizers, weights
from quantkeep.adapters.protocol import Claim, ModuleType
from quantkeep.container.local_paths import without_local_paths
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import require_known

_MODES, _VERSION = "_modelopt_state", "_modelopt_state_version"
_QUANTIZING = ("quantize", "auto_quantize", "real_quantize")
_SNAPSHOTS = ("quantizer_state", "real_quantizer_state")
_PACKED = "q_tensor_state"
# What a snapshot holds besides attributes: the shapes of buffers, and the length of a sequence.
_STRUCTURE = ("_pytorch_state_metadata", "num_quantizers", "is_sequential_quantizer")


def _known_modes() -> list[str]:
    return [*_QUANTIZING, *CalibrateModeRegistry._name2descriptor]


class _Pool:
    """Each mode has a snapshot of every quantizer, and nearly all of them are alike."""

    def __init__(self) -> None:
        self.entries: list[dict[str, Any]] = []
        self._positions: dict[str, int] = {}

    def add(self, snapshot: dict[str, Any]) -> int:
        settings = quantizers.encode_settings(snapshot)
        entry = settings | {name: snapshot[name] for name in _STRUCTURE if name in snapshot}
        # The repr of a tensor leaves values out, so tensors count by identity.
        key = repr({k: id(v) if hasattr(v, "data_ptr") else v for k, v in entry.items()})
        if key not in self._positions:
            self._positions[key] = len(self.entries)
            self.entries.append(entry)
        return self._positions[key]


def _encode_metadata(metadata: dict[str, Any], pool: _Pool) -> dict[str, Any]:
    encoded = dict(metadata)
    for key in _SNAPSHOTS:
        if key in metadata:
            encoded[key] = {path: pool.add(snapshot) for path, snapshot in metadata[key].items()}
    if _PACKED in metadata:
        encoded[_PACKED] = {
            path: packed | {"metadata": weights.encode_packing(packed["metadata"])}
            for path, packed in metadata[_PACKED].items()
        }
    return encoded


def _decode_metadata(encoded: dict[str, Any], snapshots: list[dict[str, Any]]) -> dict[str, Any]:
    metadata = dict(encoded)
    for key in _SNAPSHOTS:
        if key in encoded:
            metadata[key] = {path: dict(snapshots[at]) for path, at in encoded[key].items()}
    if _PACKED in encoded:
        metadata[_PACKED] = {
            path: packed | {"metadata": weights.decode_packing(packed["metadata"])}
            for path, packed in encoded[_PACKED].items()
        }
    return metadata


def _capture(model: nn.Module) -> Claim | None:
    attributes = vars(model)
    if _MODES not in attributes:
        return None
    pool, modes = _Pool(), []
    for mode, state in attributes[_MODES]:
        if mode not in _known_modes():
            raise UnsupportedError(
                f"This model went through ModelOpt's {mode!r} mode, and only quantization can be "
                "restored. Export that mode and call ModeloptStateManager.remove_state before "
                "quantizing, or use mto.save."
            )
        metadata = _encode_metadata(state["metadata"], pool)
        config = without_local_paths(state["config"])
        modes.append({"mode": mode, "config": config, "metadata": metadata})
    history = {"version": attributes[_VERSION][0], "modes": modes, "snapshots": pool.entries}
    return Claim(history, [_MODES, _VERSION])


def _check(history: dict[str, Any]) -> None:
    """Nothing is replayed here, but restoring a later ``mto.save`` would set every name."""
    require_known([mode["mode"] for mode in history["modes"]], _known_modes(), "A ModelOpt mode")
    for entry in history["snapshots"]:
        quantizers.check_settings({k: v for k, v in entry.items() if k not in _STRUCTURE})


def _finish(history: dict[str, Any], model: nn.Module) -> None:
    snapshots = [entry | quantizers.decode_settings(entry) for entry in history["snapshots"]]
    vars(model)[_VERSION] = [history["version"]]
    vars(model)[_MODES] = [
        (m["mode"], {"config": m["config"], "metadata": _decode_metadata(m["metadata"], snapshots)})
        for m in history["modes"]
    ]


TYPES = [ModuleType("modelopt.history", _capture, finish=_finish, check=_check)]
