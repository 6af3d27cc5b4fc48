"""The rules of transformers' ``from_pretrained``, with compressed-tensors 0.21.0.

It only logs a weight that is missing or has no place, so most of its faults are silent.
"""

import re
from collections.abc import Iterator
from functools import cache, partial

from quantkeep.formats.architecture import is_one_expert
from quantkeep.formats.checks import FLOATS
from quantkeep.formats.compressed_tensors_config import word
from quantkeep.runtimes.names import Targets, floats_in_blocks, module_names
from quantkeep.runtimes.schemes import (
    REWRITE,
    Kernel,
    Parts,
    Scheme,
    cache_scales,
    config_of,
    holds_codes,
    is_quantized,
    kernel_fault,
    misfit,
    no_group_order,
    no_sparsity,
)
from quantkeep.runtimes.served import BARE, Fault, Finding, Runtime, Served
from quantkeep.runtimes.settings import CONVERT, NoKey, Setting

_UNSTACKED = ("llama4", "llama4_text")
"""In a quantized model of these types, each expert has linear layers of its own."""
_NEVER_STACKED = ("switch_transformers", "nllb-moe")
_BLOCK = re.compile(r".*?\.\d+\.")

_OTHER_EXPERTS = "Use symmetric integers without input scales, FP8 by row, or MXFP4."
_EXPERT_KERNELS = (  # CompressedTensorsDequantize.convert
    Kernel("float8 (tensor|channel)", ".*"),
    Kernel(r"int\d (tensor|channel|group-\d+)", ".*", "pack-quantized"),
    Kernel("float[46] group-32", ".*"),
    Kernel(
        "float4 tensor_group-16",
        ".*",
        fault=Fault("It decodes experts without their global scales.", _OTHER_EXPERTS, True),
    ),
)
_RANDOM = Fault(
    "The model has no place for these under their names, so its experts stay random.",
    "Export the model again, under the names that save_pretrained writes.",
    silent=True,
)
_STACKED = Fault(
    "In a quantized Llama 4 it wants a layer for each expert, so it skips these and stays random.",
    "`quantkeep convert --to compressed-tensors` takes the stacks apart.",
    silent=True,
)
_ONE_GROUP = Fault(
    "It decodes all experts by one group: the first with a pattern that has 'experts' in it, or "
    "else the first with a name. These belong to another.",
    "Quantize all experts alike, and put their group first.",
    silent=True,
)
_FLOAT_EXPERTS = Fault(
    "It decodes all that it stacks or rearranges by the experts' group, and unless that is FP8 it "
    "drops the floats among them.",
    "Quantize the experts to FP8, or leave all of them as floats.",
)
_SPLITS = Fault(
    "Its table for this architecture cuts layers apart, which it cannot do in this format.",
    "Convert the model to float.",
)
_NO_LINEAR = Fault(
    "It decodes only what it loads whole into a Linear, and takes these codes for floats or skips "
    "them.",
    f"Leave routers, convolutions and Conv1D layers as floats. {REWRITE}",
    silent=True,
)
_NO_WEIGHT = Fault(
    "Its initializer for this model reads the weight of these layers, which a packed one lacks.",
    "Load with quantization_config=CompressedTensorsConfig(dequantize=True).",
)
_NOT_COMPRESSED = Fault(
    "These hold codes, and it expects floats unless quantization_status is 'compressed'.",
    "Set that in config.json.",
    silent=True,
)
_NO_EXPERTS = Fault(
    "It has packed layers for no experts that it stacks, so it skips these and stays random.",
    "Serve the model elsewhere, or run `quantkeep convert --to compressed-tensors`.",
    silent=True,
)
_TAKEN_FOR_PACKED = Fault(
    "These are floats, which it skips for packed layers that it never fills.",
    "Name only the packed ones in modules_in_block_to_quantize, as `convert --to gptq` does.",
    silent=True,
)
_WIDE = Fault(
    "It keeps these layers as floats whatever the config says, and they hold codes.",
    "Run `quantkeep convert` to the same format, which makes them floats.",
)
_BFLOAT16 = Fault(
    "It decodes these to bfloat16, and the config gives the model another dtype.",
    "Load with dtype=torch.bfloat16, or set that in config.json.",
)


def _lists(served: Served) -> tuple[Targets[Scheme], Targets[bool]]:
    """Names come before patterns, and patterns in the order of their text."""
    config = served.derived(config_of)
    ordered = sorted(config.targets.items(), key=lambda item: ("re:" in item[0], item[0]))
    return Targets(dict(ordered)), Targets(dict.fromkeys(config.ignore, True))


def _scheme_of(served: Served, name: str, kind: str) -> Scheme | None:
    targets, ignore = served.derived(_lists)
    if ignore.first(name) or ignore.named(kind):
        return None
    return targets.first(name) or targets.named(kind)


def _is_stacked(served: Served, path: str) -> bool:
    return is_one_expert(path) and served.model_type not in _UNSTACKED + _NEVER_STACKED


def _modules(served: Served) -> Iterator[Finding]:
    architecture, config = served.architecture, served.derived(config_of)
    if word(config.settings.get("quantization_status")) != "compressed":
        coded = [path for path, parts in served.layers.items() if holds_codes(parts)]
        yield from [(_NOT_COMPRESSED, coded)] * bool(coded)
        return
    yield from [(_SPLITS, sorted(architecture.recut))] * architecture.splits
    known = architecture.layers | architecture.embeddings | architecture.recut | served.routers
    modules = (architecture.linears | architecture.embeddings) - architecture.recut
    if architecture.modules is None:  # Its routers are seldom linear layers.
        modules -= served.routers
    tied: dict[str, Parts] = {head: {} for head in architecture.heads - served.layers.keys()}
    for path, parts in ({**served.layers, **tied}).items():
        if path not in known or _is_stacked(served, path):
            continue
        if path not in modules:
            yield from [(_NO_LINEAR, [path])] * holds_codes(parts)
            continue
        kind = "Embedding" if path in architecture.embeddings else "Linear"
        schemes = [_scheme_of(served, name, kind) for name in module_names(architecture, path)]
        faults = [misfit(scheme, parts, strict=False) for scheme in schemes]
        if None not in faults:
            yield from ((fault, [path]) for fault in faults[:1] if fault)
        elif "weight_packed" in parts:
            yield from _packed(served, path)


def _packed(served: Served, path: str) -> Iterator[Finding]:
    if path in served.architecture.initialized or path in served.architecture.embeddings:
        yield _NO_WEIGHT, [path]
    dtype = served.config.get("dtype") or served.config.get("torch_dtype") or "bfloat16"
    if served.layers[path]["weight_packed"].dtype == "U8" and dtype != "bfloat16":
        yield _BFLOAT16, [path]


def _experts(served: Served) -> Iterator[Finding]:
    """They are no modules. It decodes them as it loads, and stacks the floats."""
    if served.model_type in _UNSTACKED:
        stacks = sorted(served.architecture.stacks & served.tensors.keys())
        yield from [(_STACKED, stacks)] * bool(stacks)
    groups = served.derived(config_of).groups
    choices = [s for s, names in groups if any(re.match("re:.*experts", name) for name in names)]
    choices += [s for s, names in groups if not all(name.startswith("re:") for name in names)]
    scheme = next(iter(choices + [scheme for scheme, _ in groups]), None)
    is_fp8 = scheme and scheme.words[0].startswith("float8")
    converted = served.architecture.merged | served.architecture.recut
    decodes = cache(partial(kernel_fault, _EXPERT_KERNELS, what="experts", remedy=_OTHER_EXPERTS))
    for path, parts in served.layers.items():
        if path in converted and "weight" in parts and not (is_fp8 or is_quantized(parts)):
            yield _FLOAT_EXPERTS, [path]
        if not (scheme and _is_stacked(served, path) and is_quantized(parts)):
            continue
        own = _scheme_of(served, path, "Linear") or scheme
        if path in served.architecture.unstacked:
            yield _RANDOM, [path]
        elif _packing(own) != _packing(scheme):
            yield _ONE_GROUP, [path]
        elif own.weights.block and parts.get("weight_scale", ("", ()))[1] == (1, 1):
            continue  # It multiplies by a block's scale as by a tensor's.
        elif fault := decodes(own):
            yield fault, [path]


def _packing(scheme: Scheme) -> tuple[object, ...]:
    """The size of a group is not part of it, since the scales' shape gives that."""
    return scheme.weights.type, scheme.weights.bits, "pack" in scheme.format


def _misnamed_experts(served: Served) -> Iterator[Finding]:
    """A block that the model lacks altogether, as for predicting more tokens, does no harm."""
    architecture = served.architecture
    layers = architecture.layers | architecture.recut
    blocks = {found[0] for path in layers if (found := _BLOCK.match(path))}
    for path in served.layers:
        is_stray = is_one_expert(path) and path not in layers
        is_suffixed = path in architecture.stacks and path not in served.tensors
        if is_suffixed or (is_stray and (found := _BLOCK.match(path)) and found[0] in blocks):
            yield _RANDOM, [path]


def _qweights(served: Served) -> Iterator[Finding]:
    """For GPTQ and AWQ, whose layers take the place of modules."""
    is_gpt2 = served.model_type == "gpt2"  # Its model is never built, so nothing is known of that.
    for path in (key[:-8] for key in served.tensors if key.endswith(".qweight")):
        if _is_stacked(served, path):
            yield _NO_EXPERTS, [path]
        elif path in served.architecture.initialized or (is_gpt2 and path.endswith(".c_proj")):
            yield _NO_WEIGHT._replace(remedy="Load it with GPTQModel."), [path]


def _kept_wide(served: Served) -> Iterator[Finding]:
    for path in sorted(served.architecture.wide):
        if f"{path}.qweight" in served.tensors:
            yield _WIDE.silent_if(True), [path]
        elif (weight := served.tensors.get(f"{path}.weight")) and weight.dtype not in FLOATS:
            yield _WIDE.silent_if(weight.dtype == "I8"), [path]  # Four bits have another shape.


def _gptq_list(served: Served) -> Iterator[Finding]:
    """Optimum replaces each layer whose name ends as listed, and knows no ``dynamic``."""
    listed = served.quantization.get("modules_in_block_to_quantize") or [[""]]
    ends = tuple(str(end) for names in listed if isinstance(names, list) for end in names)
    for path in floats_in_blocks(served):
        if any(name.endswith(ends) for name in module_names(served.architecture, path)):
            yield _TAKEN_FOR_PACKED, [path]


_OTHER_SCALES = NoKey(
    r"\.weight_scale$",
    Fault("It reads only scales that are named weight_scale_inv.", CONVERT, silent=True),
)

RUNTIME = Runtime(
    "transformers",
    "5.27.1",
    {
        "float": [_misnamed_experts],
        "compressed-tensors": [
            _modules,
            _experts,
            _misnamed_experts,
            no_group_order,
            no_sparsity(silent=True),
            cache_scales,
        ],
        "gptq": [Setting("bits", (2, 3, 4, 8)), _qweights, _gptq_list],
        "awq": [_qweights, _kept_wide],
        "fp8": [Setting("activation_scheme", ("dynamic", "static", None)), _OTHER_SCALES],
        **{method: [] for method in ("mxfp8", "fbgemm_fp8", "auto-round", "mxfp4")},
        "bitsandbytes": [_kept_wide],
        "torchao": [],
        "gguf": [],
    },
    # It knows the names hqq and quanto, but takes neither library's tensors from a file.
    # The empty tensors that stand for quantkeep's packed weights make it raise.
    overlooks=f"(?!quantkeep$|mlx$|{BARE}$).*",
)
