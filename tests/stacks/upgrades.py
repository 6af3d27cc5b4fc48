"""Checkpoints across an upgrade: writing them in one stack, and judging them in another.

As a program, ``write DIR`` saves each state that this stack can make and lists those, ``read DIR``
restores them, and ``freeze NAME`` adds what ``tests/frozen/NAME`` still lacks.
"""

import json
import os
import re
import sys
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import transformers

import quantkeep as qk
from tests.cases import MODULES, cases_of
from tests.support import ROOT, digest
from tests.support.architectures import CONVNET, LLAMA, MLP, T5, images, llama, tokens

FROZEN = ROOT / "tests" / "frozen"
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2}
_IMAGES = _SIZES | {"image_size": 16, "patch_size": 4}
_TEXT = _SIZES | {"vocab_size": 128, "bos_token_id": 0, "eos_token_id": 2}


def _model(cls, config, run=LLAMA.run, **settings):
    def make():
        return getattr(transformers, cls)(getattr(transformers, config)(**settings))

    return replace(LLAMA, make=make, run=run)


SMALL = {
    "llama": replace(LLAMA, make=lambda: llama(**_SIZES, num_key_value_heads=2)),
    "gpt2": _model("GPT2LMHeadModel", "GPT2Config", n_positions=16, **_TEXT),
    "bert": _model("BertForMaskedLM", "BertConfig", max_position_embeddings=16, **_TEXT),
    "t5": _model(
        "T5ForConditionalGeneration", "T5Config", T5.run, d_model=32, d_kv=8, d_ff=32,
        num_layers=1, num_heads=2, vocab_size=128,
    ),
    "mixtral": _model(
        "MixtralForCausalLM", "MixtralConfig", num_local_experts=2, num_key_value_heads=2, **_TEXT
    ),
    "vit": _model(
        "ViTForImageClassification", "ViTConfig", lambda model: model(images()).logits, **_IMAGES
    ),
    "clip": _model(
        "CLIPModel", "CLIPConfig", lambda model: model(tokens(), images()).logits_per_image,
        text_config=_TEXT, vision_config=_IMAGES, projection_dim=16,
    ),
    "clip_text": _model(
        "CLIPTextModel", "CLIPTextConfig", lambda model: model(tokens()).last_hidden_state, **_TEXT
    ),
    "convnet": CONVNET,
    "mlp": MLP,
}  # fmt: skip
"""Architectures that are small enough to commit. Most have changed between the stacks."""
_RENAMED = ("llama", "gpt2", "bert", "t5", "mixtral", "vit", "clip", "clip_text")
TO_FREEZE = {
    "old": [*(f"builtin-int8.{name}" for name in _RENAMED), "torchao_tensors-int8.convnet"],
    "middle": [
        *("builtin-w8a8.vit", "quanto-qint8.clip", "bitsandbytes-nf4.clip_text"),
        *("peft-nf4_by_hand.llama", "modelopt-int8_convnet.convnet", "fx-converted.convnet"),
        *("compressed_tensors-w8a8_compressed.llama", "torchao_tensors-int8_dynamic.convnet"),
        *("torchao_tensors-affine_uint3.convnet", "torchao_tensors-affine_float8.convnet"),
        *(
            "modelopt-int8.llama",
            "torchao_tensors-nvfp4.llama",
            "torchao_tensors-int8_second.convnet",
        ),
        "torchao_tensors-affine_int4_cpu.llama",
        "compressed_tensors-ordered_compressed.llama",
    ],
    "recent": ["pretrained-torchao_int8.llama", "peft-dora_injected_convnet.convnet"],
}


def case_of(name):
    """A name may end in a dot and one of the small architectures."""
    state, _, small = name.partition(".")
    case = cases_of(state.partition("-")[0], older=True)[state]
    return replace(case, architecture=SMALL[small].to(case.architecture.dtype)) if small else case


def _output(case, model):
    with torch.no_grad():
        return case.architecture.run(model).float().clone()


def _weights(model):
    """Keys may be renamed, so only the values count. Older models tied theirs in other ways."""
    found = {digest(x.contiguous()) for x in qk.dequantized_state_dict(model).values()}
    return sorted(found)


def can_make(case):
    """Return the state's output, or ``None`` if the libraries cannot make or run it."""
    try:
        return _output(case, case.build())
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if any(frame.filename.startswith(qk.__path__[0]) for frame in frames):
            raise
        print(f"Cannot make {case.name}: {type(error).__name__}: {error}".splitlines()[0][:160])
        return None


def write(case, output, path):
    model = case.build()
    weights = None if case.float_limit == "all" else _weights(model)
    qk.save(model, path, extra={"output": output, "weights": weights}, durable=False)


def read(case, path):
    """Return how it loads: ``restored`` with its own classes, or only as ``portable``."""
    saved = qk.load_extra(path, trusted=case.trusted)
    skeleton = case.architecture.build(seed=1, device="meta")
    try:
        model, way = qk.load(path, skeleton, trusted=case.trusted), "restored"
    except (qk.LibraryError, qk.ModelMismatchError) as error:
        is_dropped = isinstance(error, qk.LibraryError) or "dropped it" in str(error)
        if not (is_dropped and "portable=True" in str(error)):
            raise
        print(f"Only portable: {error}"[:330])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model, way = qk.load(path, skeleton, portable=True, trusted=case.trusted), "portable"
        if any("quantizes the activations" in str(x.message) for x in caught):
            case = replace(case, weight_only=False)
    # A portable load may have joined weights. The bits of a merge or a fold go by torch's build,
    # and torchao has changed how it rounds NVFP4's scales.
    is_computed = re.search("dora|torchao_tensors-nvfp4", path.stem)
    is_stored = way == "restored" and case.float_keys and not is_computed
    if is_stored and saved["weights"] is not None:
        assert _weights(model) == saved["weights"]
    rounding = 1e-5 if case.architecture.dtype == torch.float32 else 1e-2
    if not case.weight_only:  # Another BLAS's last bit can move an activation to the next code.
        rounding = max(rounding, 1e-3 if way == "restored" else 0.05)
    output = _output(case, model)
    assert output.isfinite().all()
    error = (output - saved["output"]).norm() / saved["output"].norm()
    # An old ModelOpt computes NaN for one state. Where a kernel has changed, the state must give
    # just what the same recipe gives here.
    if saved["output"].isfinite().all() and not error < rounding:
        assert way == "restored", error
        assert torch.equal(output, _output(case, case.build())), error
    return way


def _write_all(folder):
    made = []
    # An old ModelOpt patches the attention classes of every later model too.
    modules = sorted(MODULES, key=lambda name: name in ("mixtures", "modelopt"))
    for module in os.environ.get("CASES", ",".join(modules)).split(","):
        try:
            cases = cases_of(module.partition("-")[0], older=True)
        except (ImportError, AttributeError):
            continue
        for name, case in cases.items():
            if (
                module in (name, name.partition("-")[0])
                and (output := _attempted(case)) is not None
            ):
                made.append(name)
                with suppress(qk.QuantkeepError):  # test_exact judges that.
                    write(case, output, folder / f"{name}.safetensors")
    (folder / "made.json").write_text(json.dumps(made))


def _attempted(case):
    try:
        return can_make(case)
    except Exception:
        return torch.zeros(0)  # It is quantkeep that failed, so the state counts.


def _read_all(folder):
    ways = Counter()
    for path in sorted(folder.glob("*.safetensors")):
        try:
            ways[read(case_of(path.stem), path)] += 1
        except Exception as error:
            ways["failed"] += 1
            print(f"{path.stem}: {type(error).__name__}: {error}")
    (folder / "read.json").write_text(json.dumps(ways))


def _freeze(stack):
    for name in TO_FREEZE[stack]:
        if not (path := FROZEN / stack / f"{name}.safetensors").exists():
            write(case := case_of(name), _output(case, case.build()), path)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    match sys.argv[1:]:
        case "write", folder:
            _write_all(Path(folder))
        case "read", folder:
            _read_all(Path(folder))
        case "freeze", stack:
            _freeze(stack)
