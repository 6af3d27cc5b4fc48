"""Converting checkpoints, beside compressed-tensors' ``convert_checkpoint``."""

import json
import shutil

import torch
import transformers
from compressed_tensors.entrypoints import convert as ct
from safetensors.torch import load_file, save_file

import quantkeep as qk
from benchmarks.measure import cost, in_new_process, make_room, medians, report
from quantkeep.api.converting import quantize_checkpoint

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def awq_layer(rows, columns):
    return {
        "qweight": words(columns, rows // 8),
        "qzeros": words(columns // 128, rows // 8),
        "scales": torch.rand(columns // 128, rows).half(),
    }


def fp8_layer(rows, columns):
    codes = torch.randint(120, (rows, columns), dtype=torch.uint8).view(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": torch.rand(rows // 128, columns // 128)}


def write(folder, config, layer, count):
    state = {
        f"model.layers.{at}.mlp.down_proj.{name}": part.clone()
        for at in range(count)
        for name, part in layer.items()
    }
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    dtype = "float16" if config is AWQ else "bfloat16"
    whole = {"model_type": "llama", "dtype": dtype, "quantization_config": config}
    (folder / "config.json").write_text(json.dumps(whole))
    return folder


def compare(label, source, target, converter):
    root = source.parent
    contenders = {
        "quantkeep": lambda: qk.convert(source, root / "quantkeep", to=target),
        "compressed-tensors": lambda: ct.convert_checkpoint(
            source, root / "compressed-tensors", converter(str(source))
        ),
    }
    report(label, medians(contenders, 3, lambda name: make_room(root / name)))


def convert_cost(source, destination, target):
    convert = qk.convert
    return cost(lambda: convert(source, destination, to=target))


def many_tensors(root, count):
    """Tiny layers, so that the time is all in the plan."""
    source = write(root / "awq", AWQ, awq_layer(8, 128), count)
    contenders = {
        "quantkeep": lambda: qk.convert(source, root / "quantkeep", to="compressed-tensors"),
        "safetensors": lambda: save_file(
            load_file(source / "model.safetensors"), root / "safetensors" / "model.safetensors"
        ),
    }
    label = f"converting {count * 3:,} tensors"
    report(label, medians(contenders, 3, lambda name: make_room(root / name)))
    used = in_new_process(convert_cost, str(source), str(root / "out"), "compressed-tensors")
    print(f"{label}, in a new process: {used}")


def write_mixture(folder, layers, experts):
    """A Qwen3-MoE whose matrices are 128 x 128."""
    sizes = dict.fromkeys(("hidden_size", "moe_intermediate_size", "vocab_size"), 128)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers, num_experts=experts, num_experts_per_tok=2, **sizes, **heads
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)


def mixture(root, layers, experts=128):
    floats, packed, served = root / "mixture", root / "packed mixture", root / "served mixture"
    write_mixture(floats, layers, experts)
    steps = {
        "quantize": lambda: quantize_checkpoint(floats, packed, "int4"),
        "convert": lambda: qk.convert(packed, served, to="compressed-tensors"),
        "check": lambda: qk.check(served),
        "dequantize": lambda: qk.convert(served, root / "mixture again", to="float"),
    }
    for name, step in steps.items():
        print(f"a mixture of {3 * layers * experts:,} matrices, {name}: {cost(step)}", flush=True)


def main(root, scale=1):
    awq = write(root / "awq", AWQ, awq_layer(4096, 14336), 4 * scale)
    fp8 = write(root / "fp8", FP8, fp8_layer(4096, 14336), 4 * scale)
    qk.convert(awq, packed := root / "packed", to="compressed-tensors")
    for label, source, target, converter in (
        ("AWQ to compressed-tensors", awq, "compressed-tensors", ct.AutoAWQConverter.from_pretrained),
        ("block FP8 to float", fp8, "float", ct.FP8BlockDequantizer.from_pretrained),
        ("compressed-tensors to float", packed, "float", ct.CompressedTensorsDequantizer),
    ):
        compare(f"{label}, {4 * scale} layers", source, target, converter)
    for target in ("compressed-tensors", "float"):
        used = in_new_process(convert_cost, str(awq), str(root / "out"), target)
        print(f"converting {120 * scale:,} MB of AWQ to {target}: {used}")
    many_tensors(root, 10_000 * scale // 3 + 1)
    mixture(root, 5 * scale)
