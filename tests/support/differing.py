"""The attributes that a restored model may have otherwise than the saved one, and why."""

import re
from typing import NamedTuple


class Allowed(NamedTuple):
    reason: str
    attributes: str
    """A pattern for the path below a module. It covers all that is inside."""
    cases: str = ""
    """A pattern for how the names of the cases begin."""


CACHES = [
    Allowed(
        "The next forward computes them", "scale|zero_point", "torchao_qat-(dynamic|partly|base)"
    ),
    Allowed("The next forward sets them", "state/(idx|is_training)", "bitsandbytes-int8"),
    Allowed("Each expert's forward sets it", "_current_expert_idx", "modelopt"),
    Allowed("Counts for a check after calibrating", "_(forward|intercept)_count", "modelopt"),
    Allowed("A finished search, which the next one replaces", "_calibrator", "modelopt-int8_mse"),
    Allowed("AWQ leaves the class's own method bound", "_forward_pre_dm", "modelopt-int4_awq"),
    Allowed(
        "It hashes strings, which differ by process", "generation_config/_original_object_hash"
    ),
]

ORIGINS = [
    Allowed(
        "They say where and how this copy was loaded",
        "_is_hf_initialized|name_or_path|hf_device_map|_use_kernels|_kernels_(device|mode)"
        r"|config/(\w+_config/)?(_name_or_path|architectures|dtype|model_type|transformers_version)"
        "|_internal_dict/(_name_or_path|_class_name|_diffusers_version|_use_default_values)",
    ),
    Allowed(
        "They serve transformers' own layout of files and its tensor parallelism",
        "_weight_conversions|hf_quantizer/(metadata|device_map|pre_quantized)"
        "|_hf_quantized_needs_local_tp",
        "pretrained|peft|auto_round-loaded",
    ),
    Allowed(
        "An older quantizer adds Llama 4's experts to the plan of the config's class",
        r"(config/base_model)?_tp_plan/(model\.)?layers\.\*\.feed_forward\.experts\..*",
    ),
    Allowed(
        "An older config derives it from whether the head was tied when it was made",
        "config/base_model_tp_plan|_tp_plan/(model.)?embed_tokens",
        "builtin-int8$",
    ),
    Allowed(
        "Transformers 4 leaves the default attention unset in the configs of T5's stacks",
        "config/_attn_implementation_internal",
        "peft-t5",
    ),
    Allowed(
        "An older PEFT registers the same hook twice",
        "_forward_hooks/1|_require_grads_hooks?",
        "peft-nf4$",
    ),
    Allowed("quanto never reads it", "source_cls", "pretrained-diffusers_quanto"),
    Allowed("A local path, which is private", r"peft_config/\w+/base_model_name_or_path", "peft"),
    Allowed("What the constructor had no use for", "kwargs", "peft"),
    Allowed("HQQ's marks for placing float modules", "name|device", "hqq-prepared_for_inference"),
    Allowed(
        "The library's offloading, which belongs to the process",
        "forward|_original_forward_func|is_staged",
        "compressed_tensors-w4a16_after_a_forward|llmcompressor",
    ),
    Allowed(
        "The model's own config, which is compared at its root",
        "_source_config|(?<=experts/)config",
        "llmcompressor-experts",
    ),
    Allowed(
        "The library unties the head, and forgets this",
        "all_tied_weights_keys",
        "llmcompressor-rotations",
    ),
    Allowed(
        "from_pretrained leaves it without data, for the forward to make", "wf", "auto_round-loaded"
    ),
    Allowed(
        "They serve a run of auto-round",
        "(bk_)?global_name|orig_forward|(tuning_)?device",
        "auto_round|llmcompressor-auto",
    ),
    Allowed("Only tracing and exporting read them", "_tracer_cls|meta/inline_constraints", "fx"),
    Allowed(
        "Export makes bare modules, and the skeleton's stand in for them without running",
        "config|rope_type|_kernel_funcs|rotary_fn",
        "fx-pt2e_llama",
    ),
]

EQUIVALENTS = [
    Allowed("torchao has two functions that print a weight", "extra_repr", "torchao_|pretrained"),
    Allowed("Guards are interpreted, where export compiled them", "forward", "fx-pt2e"),
    Allowed(
        "A class comes back for its name, and a partial without its label for the docs",
        r"meta/_observed_graph_module_attrs/(node_name_to_scope/\w+/1|.*/__module__)",
        "fx",
    ),
]

# These are real losses. No output changes, and docs/libraries.md tells of each.
NOT_RESTORED = [
    Allowed(
        "The skeleton's config still says that the head is tied",
        "config/tie_word_embeddings|all_tied_weights_keys",
        "builtin-int8$",
    ),
    Allowed(
        "Only the root's config gets it back, and T5's stacks hold copies",
        "config/quantization_config",
        "pretrained-bitsandbytes_int8_t5",
    ),
]


def unexplained(differences, case):
    rows = [*CACHES, *ORIGINS, *EQUIVALENTS, *NOT_RESTORED]
    allowed = "|".join(row.attributes for row in rows if re.match(row.cases, case))
    pattern = re.compile(f"[^/]*/({allowed})(/.*)?")
    return {where: values for where, values in differences.items() if not pattern.fullmatch(where)}
