"""Load checkpoints with vLLM's own code on a CPU, and compare its weights with the right ones.

This runs in vLLM's environment, without quantkeep. It reads a JSON object of
`{name: [folder, folder of the same weights as floats or null]}`, and writes the outcomes beside it.

vLLM parses the config, builds its model, chooses each layer's scheme, and loads the tensors. It
loads the floats too, so that parameters pair up by its own names. Its kernels need a GPU, so none
is chosen, and `decoded` stands for the multiplication that they would do.
"""

# ruff: noqa: E402

import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_CACHE_ROOT": str(Path(sys.argv[1]).with_name("cache")),
    "VLLM_DISABLED_KERNELS": ",".join(
        f"{name}LinearKernel" for name in ("Dynamic4bit", "ZentorchWNA16", "CPUWNA16")
    ),
}

import torch

# Compiled operators need CUDA's torch. Vision models look these up, and loading calls none.
for operator in ("torchvision::nms", "torchvision::qnms", "_C::gelu_quick"):
    torch.library.define(operator, "(Tensor a, Tensor b, float c) -> Tensor")

import vllm.platforms
from compressed_tensors.compressors import unpack_fp4_from_uint8, unpack_from_int32
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform


class Loading(CpuPlatform):
    """The CPU platform, less its demand for Triton, which only a forward pass needs."""

    check_and_update_config = Platform.check_and_update_config


vllm.platforms.current_platform = Loading()

from vllm import distributed
from vllm.config import CompilationConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels.linear import MPLinearKernel, register_linear_kernel
from vllm.model_executor.kernels.linear.requantization_source import _NO_KERNEL
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import ModelRegistry
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

# Its kernel wants AVX-512 for an FP8 cache, and never runs here. Its base asks only the table.
del CPUAttentionBackend.supports_kv_cache_dtype

TOLERANCE = 2**-7
"""Of a weight's norm. The floats, and some scales, are rounded to bfloat16."""


class NoKernel(MPLinearKernel):
    """For integer weights alone, where ``skip_checkpoint_backend_selection`` has no such class."""

    @classmethod
    def is_supported(cls, *arguments):
        return True, None

    can_implement = is_supported

    @classmethod
    def get_min_capability(cls):
        return 0

    def process_weights_after_loading(self, layer):
        raise RuntimeError(_NO_KERNEL)

    def apply_weights(self, *arguments):
        raise RuntimeError(_NO_KERNEL)


def config_for(folder):
    # A model that is registered by its class needs no second interpreter to inspect it.
    name = json.loads(Path(folder, "config.json").read_text())["architectures"][0]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    model = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True, dtype="bfloat16")
    return VllmConfig(model_config=model, compilation_config=CompilationConfig(mode=0))


def load(folder):
    config = config_for(folder)
    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        with skip_checkpoint_backend_selection():
            model = loader.create_model(config, config.model_config)
        loader.load_weights(model, config.model_config)
    return model


def scaled(codes, scale, zero=0):
    """``scale`` and ``zero`` are grids over the last two dimensions."""

    def spread(grid):
        for side in (-2, -1):
            grid = grid.float().repeat_interleave(codes.shape[side] // grid.shape[side], side)
        return grid

    return (codes.float() - (zero if isinstance(zero, int) else spread(zero))) * spread(scale)


def decoded(parts, shape, bits):
    """One matrix, from the parameters that vLLM would hand to a kernel."""
    codes, scale = parts.get("weight_packed", parts.get("weight")), parts["weight_scale"]
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale
    if codes.dtype == torch.uint8:
        codes = unpack_fp4_from_uint8(codes, *shape)
    elif codes.dtype == torch.int32:
        codes = unpack_from_int32(codes, bits, shape)
        if "weight_zero_point" in parts:
            zero = unpack_from_int32(parts["weight_zero_point"], bits, scale.shape, packed_dim=0)
            return scaled(codes, scale, zero)
    return scaled(codes, scale) * parts.get("weight_global_scale", 1)


def method_of(layer):
    return getattr(layer, "scheme", layer.quant_method)


def linear_weight(layer, shape):
    parts = dict(layer.named_parameters())
    if parts["weight_scale"].ndim == 1:  # One for each fused part. Joining them needs a GPU.
        widths = torch.tensor(layer.logical_widths)
        return decoded(
            parts | {"weight_scale": parts["weight_scale"].repeat_interleave(widths)[:, None]},
            shape,
            8,
        )
    try:
        layer.quant_method.process_weights_after_loading(layer)
    except RuntimeError as error:  # The last step is the kernel's own repacking.
        if str(error) != _NO_KERNEL:
            raise
    parts = dict(layer.named_parameters())
    if getattr(layer, "processed_weight_dims", None) == (0, 1):
        parts["weight"] = parts["weight"].T
    return decoded(parts, shape, getattr(method_of(layer), "num_bits", 8))


def expert_weights(layer, stack, shape):
    """Their ``process_weights_after_loading`` is mostly the kernel's, so it does not run."""
    named = {k.removeprefix(f"{stack}_"): v for k, v in layer.named_parameters() if stack in k}
    matrices = []
    for expert in range(shape[0]):
        parts = {name: value[expert] for name, value in named.items()}
        if "weight_global_scale" in parts:  # vLLM keeps the gate's.
            parts["weight_global_scale"] = 1 / parts["weight_global_scale"].flatten()[0]
        if parts["weight_scale"].ndim < 2:
            parts["weight_scale"] = parts["weight_scale"].reshape(-1, 1)
        matrices.append(decoded(parts, shape[1:], getattr(layer.quant_method, "num_bits", 8)))
    return torch.stack(matrices)


@torch.no_grad()
def judged(folder, floats):
    try:
        model = load(folder)
    except Exception as error:
        if isinstance(error, ImportError) or "_OpNamespace" in str(error):
            raise  # This environment is at fault, and not the checkpoint.
        where = traceback.extract_tb(error.__traceback__)[-1]
        return {"outcome": "raises", "detail": f"{where.name}: {error!r}"[:400]}
    wrong, schemes = [], set()
    for key, expected in load(floats).named_parameters() if floats else ():
        path, _, name = key.rpartition(".")
        layer, stack = model.get_submodule(path), name.removesuffix("_weight")
        if name == "weight" and hasattr(layer, "weight_scale"):
            schemes.add(type(method_of(layer)).__name__)
            wrong += [f"{path}.{k}" for k, v in layer.named_parameters() if v.float().isnan().any()]
            found = linear_weight(layer, expected.shape)
        elif stack in ("w13", "w2") and hasattr(layer, f"{name}_scale"):
            schemes.add(type(layer.quant_method).__name__)
            found = expert_weights(layer, stack, expected.shape)
        else:
            found = getattr(layer, name)
        if not (found.float() - expected.float()).norm() <= TOLERANCE * expected.float().norm():
            wrong.append(key)
    outcome = "wrong" if wrong else "right" if floats else "loads"
    return {
        "outcome": outcome,
        "detail": wrong,
        "schemes": sorted(schemes),
        "model": type(model).__name__,
    }


def main(path):
    cases = json.loads(path.read_text())
    register_linear_kernel(NoKernel, Loading._enum)
    torch.use_deterministic_algorithms(True)  # So that what is never loaded is NaN.
    with tempfile.TemporaryDirectory() as scratch:
        with set_current_vllm_config(VllmConfig()):
            distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
            distributed.initialize_model_parallel(backend="gloo")
        outcomes = {name: judged(*folders) for name, folders in cases.items()}
    path.with_name("outcomes.json").write_text(json.dumps(outcomes, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
