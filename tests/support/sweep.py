"""A tiny model of each of transformers' architectures, through quantizing, loading and exporting.

As a program, this tries them all and prints the counts.
"""

import contextlib
import dataclasses
import io
import re
import resource
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import quantkeep as qk
from quantkeep.cli.main import main

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
SIZES = {
    r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth": 2,
    r"hidden_size|d_model|n_embd|dim|embed_dim|embedding_size|out_hidden_size|emb_dim": 64,
    r"attention_hidden_size|word_embed_proj_dim|projection_dim|hidden_dim": 64,
    r".*intermediate_size.*|d_ff|.*ffn_(dim|hidden_size)|n_inner|dff": 64,
    r"(num|n)_(attention_|key_value_|kv_)?heads?|(en|de)coder_attention_heads": 2,
    r"head_dim|d_kv|v_head_dim|.*_lora_rank|rotary_dim": 32,
    r"qk_(nope|rope)_head_dim": 16,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r".*vocab_size": 128,
    r"image_size": 32,
    r"patch_size": 8,
}
MOST_WEIGHTS = 8_000_000
ROUTES = ("load", "dequantize", "compressed-tensors")


def shrunk(config):
    """Return the arguments for a small config of the same class."""
    settings = {}
    for name in (field.name for field in dataclasses.fields(config)):
        value = vars(config).get(name)
        size = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**shrunk(value))
        elif type(value) is int and size:
            settings[name] = size
        elif type(value) is int and re.search("token_(id|index)$", name) and value > 127:
            settings[name] = 100 + len(settings) % 27
    return settings


def build(kind, model_type):
    name = KINDS[kind][model_type]
    cls = getattr(transformers, name if isinstance(name, str) else name[0])
    config = cls.config_class(**shrunk(cls.config_class()))
    with torch.device("meta"):
        if sum(p.numel() for p in cls(config).parameters()) > MOST_WEIGHTS:
            raise ValueError("it does not shrink")
    torch.manual_seed(0)
    model = cls(config).eval()
    for parameter in model.parameters():  # So that every layer counts in the output.
        if parameter.ndim > 1:
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5 if parameter.ndim < 4 else 0.05)
    return model


@torch.no_grad()
def output(kind, model):
    torch.manual_seed(1)
    if kind == "image":
        return model(pixel_values=torch.randn(1, 3, 32, 32)).logits.float()
    tokens = torch.randint(3, 90, (2, 8))
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens, **more).logits.float()


def command(*words):
    with contextlib.redirect_stderr(said := io.StringIO()):
        if main(["--quiet", *map(str, words)]):
            raise qk.UnsupportedError(said.getvalue())
    return said.getvalue()


def reference(model, folder):
    """The float model with the packed values, which transformers alone puts in their places."""
    state = qk.load_state_dict(folder / "packed")
    floats = {
        k: v.dequantize() if isinstance(v, qk.QuantizedTensor) else v for k, v in state.items()
    }
    return type(model).from_pretrained(None, config=model.config, state_dict=floats).eval()


def plainly_loaded(model, folder):
    loaded, found = type(model).from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"], f"missing {sorted(found['missing_keys'])[:3]}"
    return loaded.eval()


def outcomes(kind, model, folder, scheme="int8"):
    """For each route: right, refused by name, raised by the other side, or wrong, and why."""
    model.save_pretrained(folder / "float")
    try:
        command("quantize", folder / "float", folder / "packed", "--scheme", scheme)
    except qk.QuantkeepError as error:
        return dict.fromkeys(ROUTES, ("refused", str(error)))
    expected = output(kind, floats := reference(model, folder))

    def loaded():
        restored = qk.load(folder / "packed")
        state = restored.state_dict()  # Towers take no part in the output.
        for key, value in floats.state_dict().items():
            assert torch.equal(state[key] + 0, value + 0), f"{key} differs"
        return restored

    def exported():
        command("dequantize", folder / "packed", folder / "export")
        return plainly_loaded(model, folder / "export")

    def served():
        call = ["convert", folder / "packed", folder / "served", "--to", "compressed-tensors"]
        if "In transformers" in command(*call):  # It warned, so for that runtime it must refuse.
            command(*call, "--runtime", "transformers")
        return plainly_loaded(model, folder / "served")

    found = {}
    for route, make in zip(ROUTES, (loaded, exported, served), strict=True):
        try:
            error = float((output(kind, make()) - expected).norm() / expected.norm())
            found[route] = ("right" if error < 1e-3 else "wrong", f"error {error:.2g}")
        except qk.QuantkeepError as error:
            found[route] = ("refused", str(error))
        except AssertionError as error:
            found[route] = ("wrong", str(error))
        except Exception as error:
            found[route] = ("raised", f"{type(error).__name__}: {error}")
    return found


def sweep(wanted):
    def give_up(*arguments):
        raise TimeoutError

    output("causal", build("causal", "llama"))  # The first imports outlast the timer.
    signal.signal(signal.SIGPROF, give_up)
    counts, seen = Counter(), set()
    for kind, model_type in ((k, name) for k in KINDS for name in KINDS[k]):
        if (wanted and model_type not in wanted) or (name := str(KINDS[kind][model_type])) in seen:
            continue
        seen.add(name)
        with tempfile.TemporaryDirectory() as folder:
            try:  # One that transformers cannot shrink, run and reload says nothing about us.
                signal.setitimer(signal.ITIMER_PROF, 3)
                expected = output(kind, model := build(kind, model_type))
                model.save_pretrained(folder)
                again = output(kind, plainly_loaded(model, folder))
                assert expected.norm() > 0
                assert (again - expected).norm() < 1e-5 * expected.norm()
            except Exception:
                continue
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
            counts["architectures"] += 1
            print(kind, model_type, file=sys.stderr)
            for route, (outcome, detail) in outcomes(kind, model, Path(folder)).items():
                counts[f"{route}: {outcome}"] += 1
                if outcome != "right":
                    print(
                        kind, model_type, route, outcome, " ".join(detail.split())[:260], flush=True
                    )
    print(*(f"{name}: {count}" for name, count in sorted(counts.items())), sep="\n")
    return any(name.endswith("wrong") for name in counts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Some configs ask for gigabytes in a forward, however small their weights are.
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    sys.exit(sweep(sys.argv[1:]))
