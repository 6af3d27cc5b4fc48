"""The rules of vLLM on NVIDIA GPUs, from ``vllm/model_executor/layers/quantization``."""

from quantkeep.runtimes.schemes import Kernel, cache_scales, no_group_order, no_sparsity
from quantkeep.runtimes.served import Fault, Runtime
from quantkeep.runtimes.servers import (
    EIGHT_BITS,
    FP8_EXPERTS,
    MXFP4,
    NVFP4,
    UNPACKED,
    Server,
    modelopt_scales,
    packed_alike,
    published_names,
)
from quantkeep.runtimes.settings import NoKey, Setting, fp8_scales

_INTEGERS = r"int[2-8] (channel|group-\d+)( asymmetric)?"
_MICROSCALED = (
    NVFP4,
    MXFP4,
    Kernel("float6 group-32", "|float8 dynamic group-32 e8m0"),
    Kernel("float8 group-32 e8m0", ".*"),
)
_INT4_WITH_FP8 = Kernel(r"int4 group-\d+", "float8 dynamic token")
_ONLY_MARLIN = Fault(
    "Of its kernels for experts only Marlin takes integer weights with one scale for a row, and "
    "on Hopper it prefers another, which raises.",
    "Quantize in groups (--group-size 128).",
)
_FLAT_TOWER = NoKey(
    r"^(model\.)?vision_tower\.(embeddings|encoder)\.",
    Fault(
        "Its CLIP and SigLIP towers have these under vision_tower.vision_model, as published "
        "files do. Transformers can save them without that level.",
        "Start from the published files, or put that level into the names.",
    ),
    model_type="llava|llava_next|paligemma|gemma3",
)

_SERVER = Server(
    # CompressedTensorsConfig._get_scheme_from_parts
    linear_kernels=(
        *_MICROSCALED,
        _INT4_WITH_FP8,
        Kernel(_INTEGERS, "int8 static tensor.*", "(pack|int)-quantized", needs_outputs=True),
        Kernel(_INTEGERS, r"|int[48] dynamic (token|group-\d+)", "pack-quantized"),
        *EIGHT_BITS,
        Kernel(r"float8 block-\w+", "", UNPACKED),
        Kernel(r"int4 (channel|group-\d+)", "int8 dynamic token.*", UNPACKED),
    ),
    # CompressedTensorsMoEMethod.get_moe_method, and each method's constructor
    expert_kernels=(
        *_MICROSCALED,
        Kernel(r"int[2-8] group-\d+( asymmetric)?", "", "pack-quantized"),
        Kernel(_INTEGERS, "", "pack-quantized", _ONLY_MARLIN),
        *FP8_EXPERTS,
        Kernel("int8 channel", r"\w+8 dynamic token.*"),
        _INT4_WITH_FP8,
        Kernel(r"int4 (channel|group-\d+)", "int8 dynamic token.*", UNPACKED),
    ),
    strict=True,
    lookup=("name", "parts", "class"),
    quantized_routers="qwen3_moe|lfm2_moe",
    quantized_embeddings=True,
)
_MODELOPT = (
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "w8a16_fp8", "nvfp4", "w4a16_nvfp4"),
    *("mxfp8", "int8_pb_wo", "mixed_precision"),
)

RUNTIME = Runtime(
    "vllm",
    "0.36.0",
    {
        "float": [published_names(silent=False), _FLAT_TOWER],
        "compressed-tensors": [
            _SERVER,
            published_names(silent=False),
            _FLAT_TOWER,
            no_group_order,
            no_sparsity(silent=False),
            cache_scales,
            Setting("kv_cache_scheme.type", ("float",)),
            Setting("kv_cache_scheme.num_bits", (8,)),
            Setting("kv_cache_scheme.strategy", ("tensor", "attn_head")),
            Setting("kv_cache_scheme.symmetric", (True,)),
        ],
        "gptq": [
            Setting("bits", (4, 8)),
            Setting("sym", (True,)),
            Setting("desc_act", (False,), unless=("group_size", -1)),
            packed_alike,
        ],
        "awq": [Setting("bits", (4, None)), Setting("version", ("gemm", None)), packed_alike],
        "fp8": [
            Setting("activation_scheme", ("dynamic", "static")),
            Setting("activation_scheme", ("dynamic", None), unless=("weight_block_size", None)),
            fp8_scales,
        ],
        "modelopt": [Setting("quant_algo", _MODELOPT), modelopt_scales],
        **{f"modelopt_{kind}": [modelopt_scales] for kind in ("fp8", "fp4", "mixed")},
        **{method: [] for method in ("mxfp8", "fbgemm_fp8", "auto-round", "mxfp4", "torchao")},
    },
    needs_tokens=True,
)
