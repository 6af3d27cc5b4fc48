"""A tiny model of each of diffusers' transformers and UNets, quantized, saved and loaded.

As a program, this tries them all and prints the counts.
"""

import contextlib
import inspect
import itertools
import re
import resource
import signal
import sys
import tempfile
import warnings
from collections import Counter

import diffusers
import torch
from optimum import quanto
from torch.utils._pytree import tree_leaves
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from tests.support import fingerprint
from tests.support.attributes import differences, plain_attributes

WIDTH = 32
SIZES = {
    r".*(layers|depth|blocks|layers_per_block)": 1,
    r".*(heads?|experts|groups)": 2,
    r".*head_dim|.*dim_head|d_kv": 16,
    r"(in|out|latent|io)_(channels?|visual_dim|dim)|multiple_of": 4,
    r"sample_(size|width|height)|pos_embed_max_size": 8,
    r".*(dim\d?|dim_t5|channels|hidden_size|intermediate_size|d_model|d_ff)": WIDTH,
    r".*(vocab|codebook)_size": 64,
    r"pad_token_id": 0,
    r"patch_size": 2,
}
UNSET = r"(in|caption)_channels|sample_size|patch_size"
"""Arguments that default to None, and that most classes need all the same."""
BY_CLASS = {
    "EasyAnimateTransformer3DModel": {"out_channels": 4},
    "HiDreamImageTransformer2DModel": {"caption_channels": [WIDTH, WIDTH]},
    "LuminaNextDiT2DModel": {"ffn_dim_multiplier": 1, "num_kv_heads": 2},
    "NucleusMoEImageTransformer2DModel": {"attention_head_dim": 64, "axes_dims_rope": (16, 24, 24)},
    "OmniGenTransformer2DModel": {
        "rope_scaling": {"long_factor": [1.0] * 8, "short_factor": [1.0] * 8, "type": "su"}
    },
    "PRXTransformer2DModel": {"axes_dim": [8, 8]},
    "Transformer2DModel": {"patch_size": None},
    "WanAnimateTransformer3DModel": {"in_channels": 12, "motion_encoder_size": 4},
}
"""Where the sizes depend on each other."""
MOST_WEIGHTS = 8_000_000


def classes():
    homes = ("diffusers.models.transformers.", "diffusers.models.unets.")
    found = (getattr(diffusers.models, name) for name in sorted(diffusers.models.__all__))
    return {
        cls.__name__: cls
        for cls in found
        if isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin)
        if cls.__module__.startswith(homes)
    }


def shrunk(cls):
    """Return the arguments for a small model of the class."""
    settings = {}
    for name, parameter in inspect.signature(cls.__init__).parameters.items():
        value = parameter.default
        size = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), None)
        is_numbers = isinstance(value, tuple | list) and {*map(type, value)} == {int}
        is_required = value is parameter.empty or (value is None and re.fullmatch(UNSET, name))
        is_large = type(value) is int and value > 0 and name != "patch_size"
        if size is not None and (is_required or is_large):
            settings[name] = size
        elif is_numbers and re.search(r"axes_dim|rope_dim|dims_rope", name):  # They fill a head.
            settings[name] = {2: (8, 8), 3: (4, 6, 6), 4: (4, 4, 4, 4)}.get(len(value), value)
        elif is_numbers and re.search(r"(layers|layer_ids)$", name):
            settings[name] = [0]
        elif is_numbers and size and name != "patch_size":
            settings[name] = (size,) * len(value)
    if "block_out_channels" in settings:  # A UNet's heads are counted by this name.
        settings |= {"attention_head_dim": 2} if settings.get("attention_head_dim") == 16 else {}
    return settings | BY_CLASS.get(cls.__name__, {})


def build(cls):
    with torch.device("meta"):
        if sum(p.numel() for p in cls(**shrunk(cls)).parameters()) > MOST_WEIGHTS:
            raise ValueError("it does not shrink")
    torch.manual_seed(0)
    model = cls(**shrunk(cls)).eval()
    for parameter in model.parameters():  # So that every layer counts in the output.
        parameter.data.normal_(std=0.1)
    return model


def guesses(model):
    """Yield the inputs that such models usually take."""
    names = inspect.signature(model.forward).parameters
    usual = {
        "timestep": torch.ones(1),
        "encoder_hidden_states": torch.randn(1, 8, WIDTH),
        "pooled_projections": torch.randn(1, WIDTH),
        "img_ids": torch.randn(16, 3),
        "txt_ids": torch.randn(8, 3),
        "img_shapes": [(1, 4, 4)],
    }
    more = {
        "guidance": torch.ones(1),
        "class_labels": torch.ones(1).long(),
        "encoder_attention_mask": torch.ones(1, 8),
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), torch.ones(1, 2)),
        "num_frames": 1,
        "height": 4,
        "width": 4,
    }
    shapes = [(1, 16, 4), (1, 4, 8, 8), (1, 4, 1, 8, 8), (1, 1, 4, 8, 8), (1, 16, 16), (1, 4, 16)]
    for shape, given in itertools.product(shapes, (usual, usual | more)):
        yield torch.randn(shape), {name: x for name, x in given.items() if name in names}


@torch.no_grad()
def output(model, inputs):
    torch.manual_seed(1)
    result = model(inputs[0], **inputs[1])
    return next(x for x in tree_leaves(result[0]) if torch.is_tensor(x))


def inputs_for(cls):
    """Return ``None`` if no guess runs. A model of its own is tried, since a forward may cache."""
    model = build(cls)
    for inputs in guesses(model):
        with contextlib.suppress(Exception):
            if output(model, inputs).isfinite().all():
                return inputs
    return None


def with_quanto(model):
    quanto.quantize(model, weights="qint8")
    quanto.freeze(model)


def with_torchao(model):
    quantize_(model, Int8WeightOnlyConfig())


def held(model):
    """All that modules hold beside tensors. JSON has no tuples, and a config notes its making."""
    return {
        where: "list" if text == "tuple" else text
        for where, text in plain_attributes(model).items()
        if "_internal_dict/_" not in where
    }


def outcome(model, inputs, folder):
    """Exact, refused by name, raised by the other side, or wrong, and why."""
    try:
        qk.save(model, folder, durable=False)
        loaded = qk.load(folder)
    except qk.QuantkeepError as error:
        return "refused", str(error)
    if lines := [
        pair for pair in zip(*map(fingerprint, (model, loaded)), strict=False) if len({*pair}) > 1
    ]:
        return "wrong", str(lines[0])
    if found := differences(held(model), held(loaded)):
        return "wrong", str(found)
    if inputs is not None:
        try:
            expected = output(model, inputs)
        except Exception:  # The library cannot run what it has quantized.
            return "exact", ""
        try:
            same = torch.equal(output(loaded, inputs), expected)
        except Exception as error:
            return "wrong", f"{type(error).__name__}: {error}"
        return ("exact", "run") if same else ("wrong", "other outputs")
    return "exact", ""


def sweep(wanted):
    def give_up(*arguments):
        raise TimeoutError

    signal.signal(signal.SIGPROF, give_up)
    counts = Counter()
    for name, cls in classes().items():
        if wanted and name not in wanted:
            continue
        counts["classes"] += 1
        try:
            signal.setitimer(signal.ITIMER_PROF, 10)
            inputs = inputs_for(cls)
        except Exception as error:
            print(name, "not shrunk:", " ".join(str(error).split())[:200], file=sys.stderr)
            continue
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        counts["classes that shrink"] += 1
        for library, quantize in (("quanto", with_quanto), ("torchao", with_torchao)):
            try:
                quantize(model := build(cls))
            except Exception as error:
                found = "not quantized by the library", f"{type(error).__name__}: {error}"
            else:
                with tempfile.TemporaryDirectory() as folder:
                    found = outcome(model, inputs, folder)
            counts[f"{library}: {found[0]}"] += 1
            counts[f"{library}: exact, and run"] += found[1] == "run"
            if found[0] != "exact":
                print(name, library, found[0], " ".join(found[1].split())[:400], flush=True)
    print(*(f"{name}: {count}" for name, count in sorted(counts.items())), sep="\n")
    return any(name.endswith("wrong") for name in counts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    diffusers.logging.set_verbosity(50)
    sys.exit(sweep(sys.argv[1:]))
