"""The keys that ComfyUI knows a model by: those of its original release, and not diffusers'.

The tables are the inverses of diffusers' ``convert_*_to_diffusers``. ComfyUI renames some of
diffusers' models by itself, but leaves their scales behind.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from quantkeep.container.remote import reporting
from quantkeep.errors import UnsupportedError, listing
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight

ROOT = "model.diffusion_model."


class Rows(NamedTuple):
    """A weight, or one ``among`` some equal runs of its rows."""

    weight: Weight
    at: int = 0
    among: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.weight.float_shape
        return (shape[0] // self.among, *shape[1:]) if shape else ()


Tensors = dict[str, list[Rows]]
"""By key, the rows that a tensor is made of."""


class _Family(NamedTuple):
    name: str
    classes: tuple[str, ...]
    signs: tuple[str, ...]
    """Keys that no other model of diffusers has together."""
    original_sign: str
    modules: Mapping[str, str]
    """An original path, and the paths in diffusers whose rows it joins. ``#`` is a block's number.
    A path that ends in a slash is a whole key."""


def _under(original: str, prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {
        f"{original}.{name}": " ".join(f"{prefix}.{path}" for path in paths.split())
        for name, paths in names.items()
    }


_MLP = {"in_layer": "linear_1", "out_layer": "linear_2"}
_FLUX = {
    **_under("time_in", "time_text_embed.timestep_embedder", _MLP),
    **_under("vector_in", "time_text_embed.text_embedder", _MLP),
    **_under("guidance_in", "time_text_embed.guidance_embedder", _MLP),
    "txt_in": "context_embedder",
    "img_in": "x_embedder",
    **_under(
        "double_blocks.#",
        "transformer_blocks.#",
        {
            "img_mod.lin": "norm1.linear",
            "txt_mod.lin": "norm1_context.linear",
            "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
            "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
            "img_attn.norm.query_norm.scale": "attn.norm_q.weight/",
            "img_attn.norm.key_norm.scale": "attn.norm_k.weight/",
            "txt_attn.norm.query_norm.scale": "attn.norm_added_q.weight/",
            "txt_attn.norm.key_norm.scale": "attn.norm_added_k.weight/",
            "img_attn.proj": "attn.to_out.0",
            "txt_attn.proj": "attn.to_add_out",
            "img_mlp.0": "ff.net.0.proj",
            "img_mlp.2": "ff.net.2",
            "txt_mlp.0": "ff_context.net.0.proj",
            "txt_mlp.2": "ff_context.net.2",
        },
    ),
    **_under(
        "single_blocks.#",
        "single_transformer_blocks.#",
        {
            "modulation.lin": "norm.linear",
            "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
            "linear2": "proj_out",
            "norm.query_norm.scale": "attn.norm_q.weight/",
            "norm.key_norm.scale": "attn.norm_k.weight/",
        },
    ),
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
_SHIFT_FIRST = "final_layer.adaLN_modulation.1."
"""Diffusers has the rows of the scale before those of the shift."""

_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"}
_ATTENTION |= {"norm_q": "norm_q", "norm_k": "norm_k"}
_OF_IMAGES = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_WAN_BLOCK = {
    **_under("self_attn", "attn1", _ATTENTION),
    **_under("cross_attn", "attn2", _ATTENTION | _OF_IMAGES),
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table/",
}
_WAN = {
    "patch_embedding": "patch_embedding",
    "vace_patch_embedding": "vace_patch_embedding",
    **_under(
        "time_embedding", "condition_embedder.time_embedder", {"0": "linear_1", "2": "linear_2"}
    ),
    **_under(
        "text_embedding", "condition_embedder.text_embedder", {"0": "linear_1", "2": "linear_2"}
    ),
    "time_projection.1": "condition_embedder.time_proj",
    **_under(
        "img_emb",
        "condition_embedder.image_embedder",
        {
            "proj.0": "norm1",
            "proj.1": "ff.net.0.proj",
            "proj.3": "ff.net.2",
            "proj.4": "norm2",
            "emb_pos": "pos_embed/",
        },
    ),
    **_under("blocks.#", "blocks.#", _WAN_BLOCK),
    **_under("vace_blocks.#", "vace_blocks.#", _WAN_BLOCK),
    "vace_blocks.#.before_proj": "vace_blocks.#.proj_in",
    "vace_blocks.#.after_proj": "vace_blocks.#.proj_out",
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table/",
}
_UNUSED = re.compile(r"blocks\.\d+\.attn2\.norm_added_q\.weight")
"""Wan's first releases for diffusers have it, and no forward reads it."""

_FAMILIES = (
    _Family(
        "Flux",
        ("FluxTransformer2DModel",),
        ("time_text_embed.text_embedder.linear_1.weight", "x_embedder.weight", "proj_out.weight"),
        "double_blocks.0.img_attn.qkv.weight",
        _FLUX,
    ),
    _Family(
        "Wan",
        ("WanTransformer3DModel", "WanVACETransformer3DModel"),
        ("condition_embedder.time_proj.weight", "patch_embedding.weight", "scale_shift_table"),
        "head.modulation",
        _WAN,
    ),
)
_RENAMED_BY_COMFY = {
    "x_embedder.weight single_transformer_blocks.0.proj_mlp.weight": "Flux-like model",
    "pos_embed.proj.weight transformer_blocks.0.attn.add_q_proj.weight": "SD3",
    "pos_embed.proj.weight adaln_single.emb.timestep_embedder.linear_1.bias": "PixArt",
    "joint_transformer_blocks.0.attn.add_k_proj.weight": "AuraFlow",
    "conv_in.weight down_blocks.0.resnets.0.conv1.weight": "UNet",
}
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_kv": ("to_k", "to_v"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def renamed(source: Source) -> Tensors | None:
    """Return ``None`` for a source that keeps its keys."""
    keys, recorded = source.weights.keys(), source.model_config
    name = recorded.class_name if recorded else ""
    for family in _FAMILIES:
        if family.original_sign in keys or ROOT + family.original_sign in keys:
            return None
        if name in family.classes or (not name and keys >= {*family.signs}):
            return _in_family(family, _unfused(source.weights), source)
    with reporting("read", source.path):
        is_folder = source.path.is_dir()
    found = next((x for signs, x in _RENAMED_BY_COMFY.items() if keys >= {*signs.split()}), None)
    if (name and is_folder) or found:
        classes = listing(name for family in _FAMILIES for name in family.classes)
        raise UnsupportedError(
            f"{source.path} holds a {name or found} under the keys of "
            f"{recorded.library if recorded else 'diffusers'}, and ComfyUI finds scales only under "
            f"a model's original keys. Those are known for {classes}. Convert the model's own "
            "single file instead, which keeps its keys."
        )
    return None


def _unfused(weights: Mapping[str, Weight]) -> dict[str, Rows]:
    """After ``fuse_qkv_projections`` the single layers are still there, but are never run."""
    found = {key: Rows(weight) for key, weight in weights.items() if not _UNUSED.fullmatch(key)}
    for key, weight in weights.items():
        *above, layer, kind = ["", *key.split(".")]
        if members := _FUSED.get(layer):
            del found[key]
            for at, member in enumerate(members):
                found[".".join([*above[1:], member, kind])] = Rows(weight, at, len(members))
    return found


def _in_family(family: _Family, own: dict[str, Rows], source: Source) -> Tensors:
    places = {
        path: (original, paths.split())
        for original, paths in family.modules.items()
        for path in paths.split()
    }
    tensors: Tensors = {}
    unknown = []
    for key in own:
        number = next(iter(re.findall(r"(?<=blocks\.)\d+", key)), "")
        general = re.sub(r"(?<=blocks\.)\d+", "#", key, count=1)
        path, _, kind = general.rpartition(".")
        if f"{general}/" in places:
            original, members = places[f"{general}/"]
            tensors[original.replace("#", number)] = [own[key]]
        elif path in places and kind in ("weight", "bias"):
            original, members = places[path]
            keys = [f"{member.replace('#', number)}.{kind}" for member in members]
            _require_joinable(keys, own, source)
            tensors[f"{original.replace('#', number)}.{kind}"] = [own[key] for key in keys]
        else:
            unknown.append(repr(key))
    if unknown:
        raise UnsupportedError(
            f"{source.path} holds {listing(unknown)}, which the original {family.name} has no "
            "place for. Unload what added them, such as an IP-Adapter, and save again."
        )
    for key in [key for key in tensors if key.startswith(_SHIFT_FIRST)]:
        weight = tensors[key][0].weight
        tensors[key] = [Rows(weight, 1, 2), Rows(weight, 0, 2)]
    return tensors


def _require_joinable(keys: Collection[str], own: Mapping[str, Rows], source: Source) -> None:
    shapes = {own[key].shape[1:] if key in own and own[key].shape else None for key in keys}
    if len(keys) > 1 and (len(shapes) > 1 or None in shapes):
        raise UnsupportedError(
            f"{source.path}: {listing(map(repr, keys))} are one tensor in the original model, and "
            "here they are not all there, or differ in their inputs. Get a sound copy."
        )
