"""The modes that were applied to a model, which ``mtq.compress`` and ``mto.save`` go on from."""

from collections.abc import Callable
from typing import Any

from torch import nn

from quantkeep.adapters.modelopt import quantizers, weights
from quantkeep.adapters.protocol import Claim, ModuleType
from quantkeep.adapters.upstream import Upstream
from quantkeep.container.local_paths import without_local_paths
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.types import require_known

_mode = Upstream("modelopt.torch.quantization.mode")

_MODES, _VERSION = "_modelopt_state", "_modelopt_state_version"
_QUANTIZING = ("quantize", "auto_quantize", "real_quantize")
_SNAPSHOTS = ("quantizer_state", "real_quantizer_state")
_PACKED = "q_tensor_state"
# What a snapshot holds besides attributes: the shapes of buffers, and the length of a sequence.
_STRUCTURE = ("_pytorch_state_metadata", "num_quantizers", "is_sequential_quantizer")


def _known_modes() -> list[str]:
    return [*_QUANTIZING, *_mode.CalibrateModeRegistry._name2descriptor]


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


def _recoded(metadata: Any, snapshot: Callable[[Any], Any], packing: Callable[[Any], Any]) -> Any:
    """Copy a mode's metadata, with each snapshot and each weight's packing encoded or decoded."""
    result = dict(metadata)
    for key in _SNAPSHOTS:
        if key in metadata:
            result[key] = {path: snapshot(item) for path, item in metadata[key].items()}
    if _PACKED in metadata:
        result[_PACKED] = {
            path: packed | {"metadata": packing(packed["metadata"])}
            for path, packed in metadata[_PACKED].items()
        }
    return result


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
        metadata = _recoded(state["metadata"], pool.add, weights.encode_packing)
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
    vars(model)[_MODES] = modes = []
    for mode in history["modes"]:
        metadata = _recoded(
            mode["metadata"], lambda at: dict(snapshots[at]), weights.decode_packing
        )
        modes.append((mode["mode"], {"config": mode["config"], "metadata": metadata}))


TYPES = [ModuleType("modelopt.history", _capture, finish=_finish, check=_check)]
