"""Converting checkpoints, beside compressed-tensors' ``convert_checkpoint``."""

import json
import shutil

import torch
from compressed_tensors.entrypoints import convert as ct
from safetensors.torch import save_file

import quantkeep as qk
from benchmarks.measure import cost, in_new_process, make_room, medians, report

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


def main(root):
    awq = write(root / "awq", AWQ, awq_layer(4096, 14336), 4)
    fp8 = write(root / "fp8", FP8, fp8_layer(4096, 14336), 4)
    qk.convert(awq, packed := root / "packed", to="compressed-tensors")
    compare(
        "AWQ to compressed-tensors", awq, "compressed-tensors", ct.AutoAWQConverter.from_pretrained
    )
    compare("block FP8 to float", fp8, "float", ct.FP8BlockDequantizer.from_pretrained)
    compare("compressed-tensors to float", packed, "float", ct.CompressedTensorsDequantizer)
    for count in (4, 40):
        write(awq, AWQ, awq_layer(4096, 14336), count)
        for target in ("compressed-tensors", "float"):
            used = in_new_process(convert_cost, str(awq), str(root / "out"), target)
            print(f"converting {count * 30:,} MB of AWQ to {target}: {used}")
