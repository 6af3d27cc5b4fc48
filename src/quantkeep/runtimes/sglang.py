"""The rules of SGLang on NVIDIA GPUs, from ``sglang/srt/layers/quantization``."""

from collections.abc import Iterator

from quantkeep.formats.architecture import is_one_expert
from quantkeep.runtimes.schemes import Kernel, cache_scales, no_sparsity
from quantkeep.runtimes.served import UNLABELLED, Fault, Finding, Runtime, Served
from quantkeep.runtimes.servers import (
    EIGHT_BITS,
    FP8_EXPERTS,
    MXFP4,
    NVFP4,
    Server,
    modelopt_scales,
    packed_alike,
    published_names,
)
from quantkeep.runtimes.settings import Setting, fp8_scales

_MARLIN = Kernel("int[48] (channel|group-(32|64|128))( asymmetric)?", "", "pack-quantized")
_SERVER = Server(
    # CompressedTensorsConfig._get_scheme_from_parts
    linear_kernels=(
        _MARLIN,
        MXFP4,
        NVFP4,
        Kernel("float8 group-32.*", "float8 dynamic group-32.*", "mxfp8-quantized"),
        *EIGHT_BITS,
    ),
    # CompressedTensorsConfig._get_moe_scheme_from_dict
    expert_kernels=(
        MXFP4,
        _MARLIN,
        NVFP4,
        *FP8_EXPERTS,
        Kernel(r"int4 group-\d+", r"\w+8 dynamic .*", "pack-quantized"),
    ),
    strict=False,
    lookup=("name", "class", "parts"),
    without_parts=(
        "llama|mistral|mixtral|qwen3|qwen2_moe|qwen[23]_vl|glm4|glm4_moe|olmo2|olmoe|granite"
        "|cohere2?|llava|gpt_oss"
    ),
    needs_match=True,
    ignores_endings=True,
    usual_expert_names=True,
    checks_scales=True,
)


def _one_format(served: Served) -> Iterator[Finding]:
    """For integer experts it reads the format of the whole config, and not that of their group."""
    if served.quantization.get("format") == "mixed-precision":
        packed = (path for path, parts in served.layers.items() if "weight_shape" in parts)
        if experts := list(filter(is_one_expert, packed)):
            cause = "It takes integer experts only if the whole config's format is pack-quantized."
            yield Fault(cause, "Give the other layers integer weights too, or floats."), experts


RUNTIME = Runtime(
    "sglang",
    "1.0.1",
    {
        "float": [published_names(silent=True)],
        "compressed-tensors": [
            _SERVER,
            published_names(silent=True),
            cache_scales,
            no_sparsity(silent=False),
            _one_format,
        ],
        "gptq": [
            Setting("bits", (4, 8)),
            Setting("sym", (True,)),
            Setting("group_size", (-1, 32, 64, 128)),
            Setting("desc_act", (True, False)),
            packed_alike,
        ],
        "awq": [Setting("bits", (4, None)), Setting("version", ("gemm", None)), packed_alike],
        "fp8": [
            Setting("activation_scheme", ("dynamic", "static")),
            Setting("activation_scheme", ("dynamic", None), unless=("weight_block_size", None)),
            fp8_scales,
        ],
        "modelopt": [
            Setting("quant_algo", ("fp8", "nvfp4", "w4a16_nvfp4", "mxfp8", "mixed_precision")),
            modelopt_scales,
        ],
        **{f"modelopt_{kind}": [modelopt_scales] for kind in ("fp8", "fp4", "mixed")},
        "auto-round": [Setting("bits", (2, 3, 4, 8))],
        **{method: [] for method in ("mxfp8", "mxfp4", "bitsandbytes", "gguf")},
    },
    overlooks=UNLABELLED,
    needs_tokens=True,
)
