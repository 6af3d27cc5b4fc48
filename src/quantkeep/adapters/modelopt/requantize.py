"""Giving a converted module another weight, with ranges that fit it."""

from typing import Any

import torch

from quantkeep.adapters.modelopt import weights
from quantkeep.adapters.modelopt.quantizers import SEQUENCE
from quantkeep.adapters.protocol import replace_tensor
from quantkeep.adapters.upstream import Upstream
from quantkeep.tensors.layer import Rewrite
from quantkeep.weights.labels import facts_of

_calib = Upstream("modelopt.torch.quantization.calib")


def requantize(module: Any, name: str, new: Rewrite) -> None:
    """Only the change goes in, so smoothing and SVDQuant's factors stay where they are."""
    old, holder = module._parameters[name], module._modules[f"{name}_quantizer"]
    packed = weights.WRAPPER.is_base_of(old)
    smoothing = getattr(module._modules.get("input_quantizer"), "pre_quant_scale", None)
    new = new.turned() if facts_of(new.layer.scheme).transposed else new
    values = new.moved(holder(old) if packed else old, smoothing)
    for quantizer in holder if SEQUENCE.is_base_of(holder) else [holder]:
        _refit(quantizer, values, new.growth)
    if packed:
        holder._dequantize = False
        module._parameters[name] = weights.WRAPPER.resolve()(holder(values))
    else:
        replace_tensor(module, name, values)


def _refit(quantizer: Any, values: torch.Tensor, growth: int | None) -> None:
    """ModelOpt's own setter would write into the old range, which a failed merge has to keep."""
    if (old := quantizer._buffers.get("_amax")) is None or not quantizer.is_enabled:
        return
    if growth:
        quantizer._buffers["_amax"] = old * growth
        return
    calibrator = _calib.MaxCalibrator(quantizer._num_bits, quantizer._axis, quantizer._unsigned)
    observing = {
        "_calibrator": calibrator,
        "_if_calib": True,
        "_if_quant": False,
        "_fake_quant": True,
    }
    kept = {name: vars(quantizer)[name] for name in observing}
    vars(quantizer).update(observing)
    quantizer(values)
    vars(quantizer).update(kept)
    quantizer._buffers["_amax"] = calibrator.compute_amax().to(old).reshape(old.shape)
