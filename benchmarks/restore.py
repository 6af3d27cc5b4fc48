"""Restoring SmolLM2-135M, beside each library's own route, and saving an offloaded model."""

import json
from pathlib import Path

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import safetensors.torch
import torch
import transformers
from compressed_tensors import ModelCompressor, quantization as ct
from hqq.core.quantize import BaseQuantizeConfig
from hqq.models.hf.base import AutoHQQHFModel
from optimum import quanto
from torchao.quantization import Int8WeightOnlyConfig
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

import quantkeep as qk
from benchmarks.measure import MIB, cost, in_new_process, medians, report

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
transformers.logging.disable_progress_bar()


def pretrained(source=NAME, **options):
    return AutoModelForCausalLM.from_pretrained(source, **options)


def skeleton(folder, device="cpu"):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(device), no_init_weights():
        return AutoModelForCausalLM.from_config(config)


def run(model):
    with torch.no_grad():
        return model(torch.arange(8)[None]).logits


# Each of these quantizes the model, saves it in the library's way, and returns it with its loader.


def through_transformers(model, folder):
    model.save_pretrained(folder)
    return model, lambda: pretrained(folder)


def with_torchao(folder):
    config = transformers.TorchAoConfig(Int8WeightOnlyConfig())
    return through_transformers(pretrained(quantization_config=config), folder)


def with_bitsandbytes(folder):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return through_transformers(pretrained(quantization_config=config), folder)


def with_compressed_tensors(folder):
    model = pretrained()
    scheme = ct.QuantizationScheme(
        targets=["Linear"], weights=ct.QuantizationArgs(num_bits=8, strategy="channel")
    )
    config = ct.QuantizationConfig(config_groups={"int8": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data = module.weight.abs().amax(1, keepdim=True).detach() / 127
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    result = through_transformers(model, folder)
    compressor.update_config(folder)
    return result


def with_quanto(folder):
    model = pretrained()
    quanto.quantize(model, weights="qint8", exclude="lm_head")
    quanto.freeze(model)
    model.config.save_pretrained(folder)
    safetensors.torch.save_file(
        {key: value.clone() for key, value in model.state_dict().items()}, folder / "w.safetensors"
    )
    (folder / "map.json").write_text(json.dumps(quanto.quantization_map(model)))

    def load():
        state = safetensors.torch.load_file(folder / "w.safetensors")
        again = skeleton(folder, "meta")
        quanto.requantize(again, state, json.loads((folder / "map.json").read_text()))
        return again

    return model, load


def with_hqq(folder):
    model = pretrained()
    config = BaseQuantizeConfig(nbits=4, group_size=64)
    AutoHQQHFModel.quantize_model(model, config, compute_dtype=torch.bfloat16, device="cpu")
    AutoHQQHFModel.save_quantized(model, str(folder))
    options = {"compute_dtype": torch.bfloat16, "device": "cpu"}
    return model, lambda: AutoHQQHFModel.from_quantized(str(folder), **options)


def with_modelopt(folder):
    model = mtq.quantize(pretrained(), mtq.FP8_DEFAULT_CFG, run)
    model.config.save_pretrained(folder)
    mto.save(model, folder / "model.pt")
    return model, lambda: mto.restore(skeleton(folder), folder / "model.pt")


def with_torch_ao(folder):
    def dynamic(model):
        return torch.ao.quantization.quantize_dynamic(model.float(), inplace=True)

    model = dynamic(pretrained())
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "state.pt")

    def load():
        again = dynamic(AutoModelForCausalLM.from_config(model.config))
        again.load_state_dict(torch.load(folder / "state.pt", weights_only=True))
        return again

    return model, load


LIBRARIES = [
    with_torchao,
    with_quanto,
    with_modelopt,
    with_bitsandbytes,
    with_hqq,
    with_compressed_tensors,
    with_torch_ao,
]


def restore_cost(folder):
    load = qk.load
    transformers.LlamaForCausalLM  # noqa: B018 (imports are not part of the figure)
    return cost(lambda: load(folder))


def offloaded_save_cost(source, folder):
    resident = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    options = {"device_map": resident | {"model.layers": "disk"}}
    model = qk.load(source, **options) if source != NAME else pretrained(**options)
    sum(parameter.sum() for parameter in model.parameters() if not parameter.is_meta)
    return cost(lambda: qk.save(model, Path(folder) / "offloaded", durable=False))


def main(root):
    for prepare in LIBRARIES:
        name = prepare.__name__.removeprefix("with_")
        ours = root / name / "ours"
        model, theirs = prepare(root / name / "theirs")
        qk.save(model, ours)
        times = medians({"quantkeep": lambda ours=ours: qk.load(ours), name: theirs}, rounds=3)
        report(f"{name}, restore", times)
        allowed = 1.2 * qk.verify(ours).nbytes / MIB + 100
        used = in_new_process(restore_cost, str(ours))
        print(f"{name}, first restore of a process: {used} of {allowed:.0f} MiB allowed")

    qk.enable_huggingface_checkpointing()
    loaders = {
        "quantkeep": lambda: pretrained(root / "torchao" / "ours"),
        "transformers": lambda: pretrained(root / "torchao" / "theirs"),
    }
    report("torchao, from_pretrained", medians(loaders))
    qk.disable_huggingface_checkpointing()
    for label, source in (
        ("accelerate's store", NAME),
        ("our files", str(root / "torchao" / "ours")),
    ):
        used = in_new_process(offloaded_save_cost, source, str(root))
        print(f"saving a model offloaded to {label}: {used}")
