"""What each target's own reader makes of a file, in float32 and under transformers' keys."""

import gguf
import numpy
import torch

import quantkeep as qk
from tests.support import ROOT
from tests.writers.sources import SOURCES, bitsandbytes_weight

TARGETS = ("gguf", "mlx", "awq", "gptq", "bitsandbytes")


def by_gguf(path, keys):
    """For Llama, whose query and key rows are interleaved."""
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 64)
    head, found = reader.fields["llama.attention.key_length"].contents(), {}
    for key in keys:
        tensor = tensors[name := names.get_name(key, (".weight",))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if second := tensors.get(name.replace(".weight", ".scale")):
            values *= torch.tensor(second.data)
        if "attn_q" in name or "attn_k" in name:
            values = values.unflatten(0, (-1, head // 2, 2)).transpose(1, 2).flatten(0, 2)
        found[key] = values
    return found


def in_mlx(folder):
    """In bfloat16 it would round twice."""
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, _ = load_model(ROOT.cwd() / folder)
    model.set_dtype(mx.float32)
    return model


def by_mlx(folder, keys):
    import mlx.core as mx

    layers, found = dict(in_mlx(folder).named_modules()), {}
    for key in keys:
        layer = layers[key.removesuffix(".weight")]
        values = layer.weight
        if "scales" in layer:
            settings = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
            parts = (values, layer.scales, layer.get("biases"))
            values = mx.dequantize(*parts, **settings, dtype=mx.float32)
        found[key] = torch.tensor(numpy.array(values))
    return found


def by_bitsandbytes(folder, keys):
    from bitsandbytes import functional
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    weights = {key: model.get_parameter(key) for key in keys}
    packed = (key for key, weight in weights.items() if not weight.is_floating_point())
    return weights | {key: bitsandbytes_weight(functional, weights[key]) for key in packed}


def documented(title):
    """A row of the manual's table, by target."""
    lines = (ROOT / "docs" / "targets.md").read_text().splitlines()
    assert f"| Source | {' | '.join(f'`{target}`' for target in TARGETS)} |" in lines
    row = next((line for line in lines if line.startswith(f"| {title} |")), "")
    return dict(zip(TARGETS, row.strip("| ").split(" | ")[1:], strict=False))


def verdicts(title, readers):
    """Convert a source to each target, and judge the result by that target's reader."""
    expected, found = SOURCES[title](), {}
    for target, read in readers.items():
        path = "model.gguf" if target == "gguf" else target
        options = {"to": target, "runtime": None if target in ("gguf", "mlx") else "transformers"}
        try:
            report = qk.convert("source", path, **options)
        except qk.UnsupportedError as error:
            refusal, report = str(error), qk.convert("source", path, allow_lossy=True, **options)
            assert all(reason in refusal for reason in report.losses.values())
            assert report.losses
        values = read(path, expected)
        errors = {
            key: (values[key].to(x.dtype).double() - x).abs().max().item()
            for key, x in expected.items()
        }
        largest = max(x.abs().max().item() for x in expected.values())
        for key, error in errors.items():
            # A reader may round its product in another order, by a step of the weight's dtype.
            slack = largest * torch.finfo(expected[key].dtype).eps * (key in report.errors)
            assert abs(error - report.errors.get(key, 0)) <= slack, (target, key)
        assert max(errors.values()) <= largest * (0.16 if report.losses else 2**-6)
        found[target] = "Lossy" if report.losses else "Same values" if report.errors else "Exact"
    return found
