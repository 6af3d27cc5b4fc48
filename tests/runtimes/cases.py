"""Real checkpoints with one thing changed, so that each rule meets its runtime."""

from tests.runtimes.outlines import RECIPES, RELEASE, edited

ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"


def settings(**changes):
    return lambda config, tensors: config.update(changes)


def targets(*names, ignore=()):
    def change(config, tensors):
        config["config_groups"]["group_0"]["targets"] = [*names]
        config["ignore"] = [*ignore]

    return change


def weights(**changes):
    return lambda config, tensors: config["config_groups"]["group_0"]["weights"].update(changes)


def as_floats(ending, ignore=()):
    def change(config, tensors):
        for key in [key for key in tensors if key.rpartition(".")[0].endswith(ending)]:
            del tensors[key]
            tensors[f"{key.rpartition('.')[0]}.weight"] = ["BF16", [128, 128], [0.1]]
        config["ignore"] += ignore

    return change


def without(ending):
    return lambda config, tensors: [tensors.pop(k) for k in [*tensors] if k.endswith(ending)]


def in_blocks(tall, wide):
    def change(config, tensors):
        weights(block_structure=[tall, wide])(config, tensors)
        for key in (key for key in tensors if key.endswith("weight_scale")):
            tensors[key][1] = [-(-128 // tall), 128 // wide]

    return change


def second_group(pattern, ending, **changes):
    """Give some layers of a W4A16 checkpoint other settings."""

    def change(config, tensors):
        first = config["config_groups"]["group_0"]
        second = first | {"targets": [pattern], "weights": first["weights"] | changes}
        config["config_groups"]["group_1"] = second
        for key in [k for k in tensors if k.endswith("weight_scale") and ending in k]:
            tensors[key][1] = [128, 128 // second["weights"]["group_size"]]
            words = 128 * second["weights"]["num_bits"] // 32
            tensors[key.replace("scale", "packed")][1] = [128, words]
            if not second["weights"]["symmetric"]:
                tensors[key.replace("scale", "zero_point")] = ["I32", [16, 1], [0]]

    return change


def doubled(key):
    def change(config, tensors):
        tensors[key][2] = [2 * tensors[key][2][0]]

    return change


def _cache(**changes):
    return lambda config, tensors: config["kv_cache_scheme"].update(changes)


def _stacked(config, tensors):
    """Float experts, under the names that they have in memory."""
    for key in [key for key in tensors if ".experts." in key]:
        del tensors[key]
    tensors[f"{MLP}.experts.gate_up_proj"] = ["BF16", [2, 256, 128], [0.1]]
    tensors[f"{MLP}.experts.down_proj"] = ["BF16", [2, 128, 128], [0.1]]
    config["ignore"] += ["re:.*experts.*"]


def _packed_embedding(config, tensors):
    del tensors["model.embed_tokens.weight"]
    tensors["model.embed_tokens.weight_packed"] = ["I32", [64, 16], [0]]
    tensors["model.embed_tokens.weight_scale"] = ["BF16", [64, 1], [0.01]]
    tensors["model.embed_tokens.weight_shape"] = ["I64", [2], [64, 128]]
    config["config_groups"]["group_0"]["targets"] += ["Embedding"]


_EDITS = {
    "a pattern for targets": ("llama W4A16", targets("re:.*_proj$")),
    "a pattern that misses a layer": ("llama W4A16", targets("re:.*(attn.*|gate|up)_proj$")),
    "fused names alone": (
        "llama W4A16",
        targets("re:.*(qkv|gate_up|o|down)_proj$", ignore=["lm_head"]),
    ),
    "a packed layer in ignore": ("llama W4A16", settings(ignore=["lm_head", "re:.*down_proj"])),
    "an ending in ignore": ("llama FP8_DYNAMIC", as_floats("down_proj", ["down_proj"])),
    "floats among FP8": ("llama FP8_DYNAMIC", as_floats("down_proj")),
    "floats among packed": ("llama W4A16", as_floats("down_proj")),
    "floats in ignore": ("llama W4A16", as_floats("down_proj", [f"{MLP}.down_proj"])),
    "v_proj in ignore": ("llama W4A16", as_floats("v_proj", [f"{ATTENTION}.v_proj"])),
    "no head in ignore": ("llama FP8_DYNAMIC", settings(ignore=[])),
    "zero points for q_proj alone": (
        "llama W4A16",
        second_group("re:.*q_proj", "q_proj", symmetric=False),
    ),
    "another group size": ("llama W4A16", weights(group_size=64)),
    "activation order": ("llama W4A16", weights(actorder="group")),
    "frozen": ("llama W4A16", settings(quantization_status="frozen")),
    "no input scales": ("llama FP8", without("input_scale")),
    "blocks across q and k": ("llama FP8_BLOCK", in_blocks(96, 128)),
    "two input scales in NVFP4": ("llama NVFP4", doubled(f"{MLP}.up_proj.input_global_scale")),
    "an int8 cache": ("llama KV", _cache(type="int")),
    "a cache without scales": ("llama KV", without(("k_scale", "v_scale"))),
    "a packed embedding": ("llama W4A16", _packed_embedding),
    "experts in smaller blocks": ("qwen3_moe FP8_BLOCK", in_blocks(64, 64)),
    "a router that is not ignored": ("qwen3_moe W4A16", settings(ignore=["lm_head"])),
    "a group for experts": (
        "qwen3_moe W4A16",
        second_group("re:.*experts.*", "experts", group_size=32),
    ),
    "a group for one expert": (
        "qwen3_moe W4A16",
        second_group(r"re:.*experts\.1\..*", "experts.1.", group_size=32),
    ),
    "int8 experts in a later group": (
        "qwen3_moe W4A16",
        second_group(r"re:.*\.\d\.\w+_proj$", "experts", num_bits=8),
    ),
    "float stacks": ("qwen3_moe W4A16", _stacked),
}
EDITED = {name: edited(*edit) for name, edit in _EDITS.items()}
EVERY = RELEASE | RECIPES | EDITED


def predicted(report):
    """What a runtime does that has these objections."""
    kinds = {objection.silent for objection in report.objections}
    return "raises" if False in kinds else "wrong" if kinds else "right"
