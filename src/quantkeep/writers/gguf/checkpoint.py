"""Planning a GGUF file: its tensors under llama.cpp's names, and the header before them."""

import io
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch

from quantkeep.container.manifest import Manifest
from quantkeep.container.remote import is_remote
from quantkeep.container.writer import Blob
from quantkeep.errors import CorruptCheckpointError, UnsupportedError, listing
from quantkeep.formats.detect import is_gguf
from quantkeep.formats.gguf_header import Contents, Tensor, gguf_package
from quantkeep.formats.gguf_models import BY_TYPE, Model, Target, check_shapes
from quantkeep.models.code import warn_of_patches
from quantkeep.models.language import EMBEDDING, HEAD, language_model
from quantkeep.runtimes.llama_cpp import applies_second_scale
from quantkeep.runtimes.served import Served
from quantkeep.tensors.memory import CODE_BY_DTYPE
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, float_runs
from quantkeep.writers.choices import Chooser
from quantkeep.writers.gguf import blocks
from quantkeep.writers.gguf.settings import settings_of
from quantkeep.writers.gguf.vocabulary import Metadata, vocabulary_of
from quantkeep.writers.plan import Options, Plan, made_blob
from quantkeep.writers.serving import require_served

_ALIGNMENT = 32
_COPIED_BYTES = 1 << 22
_Runs = Callable[[], Iterable[torch.Tensor]]


class _Tensor(NamedTuple):
    type: str
    shape: tuple[int, ...]
    runs: _Runs
    """Yields its bytes, or its floats, some rows at a time."""


def plan(source: Source, options: Options) -> Plan:
    gguf = gguf_package("Writing GGUF")
    source, config, towers = language_model(source, BY_TYPE, "GGUF")
    warn_of_patches(source.patched)
    name, architecture = BY_TYPE[config["model_type"]]
    config = config | {"vocab_size": source.weights[EMBEDDING].shape[0]}
    settings, model = settings_of(name, config, source.path), Model(architecture, config)
    metadata = {f"{name}.{key}": value for key, value in settings.metadata.items()}
    metadata |= _vocabulary(source, options, config)

    chooser = Chooser(source, "gguf")
    chooser.lose(towers, "a GGUF holds only the language model, so it is left out")
    tensors = {key: _numbers(values) for key, values in settings.tensors.items()}
    for key, (target, weights) in (placed := _placed(source, model, name)).items():
        takes_scales = applies_second_scale(name, key.removesuffix(".weight"), placed)
        tensors |= _tensors(key, target, weights, chooser, options.dtype, takes_scales)
    sizes = {kind.name: size for kind, size in gguf.GGML_QUANT_SIZES.items()}
    entries = {
        key: Tensor(kind, shape, 0, math.prod(shape) // sizes[kind][0] * sizes[kind][1])
        for key, (kind, shape, _) in tensors.items()
    }
    general = {"general.architecture": name, "general.type": "model"}
    contents = Contents(source.path, general | metadata | _summary(gguf, entries), entries, 0)
    check_shapes(contents, model)
    require_served(Served.of_gguf(contents), options.runtime or "llama.cpp")
    report = replace(chooser.report(options.allow_lossy), notes=tuple(settings.notes))

    header = _header(gguf, contents)
    blobs = [Blob("the header", "U8", (), len(header), memoryview(header))]
    for key, tensor in tensors.items():
        padding = memoryview(bytes(-entries[key].nbytes % _ALIGNMENT))
        blobs.append(made_blob(key, torch.uint8, (entries[key].nbytes,), tensor.runs))
        blobs.append(Blob(key, "U8", (), len(padding), padding))
    return Plan(Manifest(), blobs, report=report, served=True, verbatim=True)


def _vocabulary(source: Source, options: Options, config: dict[str, Any]) -> Metadata:
    if not options.new_tokenizer and is_gguf(source.path) and not is_remote(source.path):
        fields = gguf_package("Writing GGUF").GGUFReader(source.files[0]).fields
        if "tokenizer.ggml.tokens" in fields:
            kept = (key for key in fields if key.startswith(("tokenizer.", "general.name")))
            return {key: fields[key].contents() for key in kept}
    if "tokenizer.json" not in (files := options.tokenizer()):
        raise UnsupportedError(
            f"{source.path} has no tokenizer, and llama.cpp needs one in the file. Give its folder "
            "or hub id with tokenizer= (--tokenizer)."
        )
    assert source.model_config is not None
    assert source.checkpoint is not None
    generation = source.model_config.generation_config
    if generation is None and not is_gguf(source.path):
        generation = source.checkpoint.side_json("generation_config.json")
    stated = [(generation or {}).get("eos_token_id"), config.get("eos_token_id")]
    stops = [n for ids in stated for n in (ids if isinstance(ids, list) else [ids])]
    return vocabulary_of(files, config, stops, source.path)


def _placed(source: Source, model: Model, name: str) -> dict[str, tuple[Target, list[Weight]]]:
    """Find each GGUF tensor's weights. Those of a stack are its experts, by their numbers."""
    left, placed = dict(source.weights), {}
    if name == "qwen2moe" and HEAD not in left:  # llama.cpp never ties this one's head.
        left[HEAD] = left[EMBEDDING]
    experts = model.config.get("num_experts") or model.config.get("num_local_experts") or 0
    for own in model.names():
        target = model.target(own)
        assert target is not None
        keys = [target.key.format(number) for number in range(experts if target.stacked else 1)]
        if weights := [left.pop(key) for key in keys if key in left]:
            if len(weights) < len(keys) or len({weight.float_shape for weight in weights}) > 1:
                raise CorruptCheckpointError(
                    f"{source.path} does not have {experts} experts of one shape for "
                    f"{target.key.format('*')!r}, as its config says. Restore the config."
                )
            placed[own] = target, weights
    if left:
        raise UnsupportedError(
            f"{source.path} has {listing(map(repr, left), 4)}, for which llama.cpp's {name} has no "
            "place. Serve it elsewhere, with --to compressed-tensors."
        )
    return placed


def _tensors(
    key: str,
    target: Target,
    weights: Sequence[Weight],
    chooser: Chooser,
    dtype: torch.dtype | None,
    takes_scales: bool,
) -> dict[str, _Tensor]:
    first, source = weights[0], chooser.source
    shape = (len(weights),) * target.stacked + (first.float_shape[target.vector :])
    # llama.cpp aborts on norms and biases that are not float32, and its converter keeps routers so.
    is_small = len(first.shape) < 2 or "ffn_gate_inp" in key
    if stored := None if is_small else _stored_type(weights, target):
        chooser.keep(weights)
        own = [x.base.attributes for x in weights if isinstance(x.base, Encoded)]
        copy = _Tensor(stored, shape, partial(_stored_runs, weights, source))
        return _with_factors(key, copy, [x for each in own for x in each.get("scales", ())])
    forms = [*blocks.FORMS]
    if takes_scales and key.startswith("blk.") and shape[-1] % blocks.NVFP4_VALUES == 0:
        forms.append(blocks.NVFP4)
    choice = None if is_small else chooser.choose(weights, forms, blocks.FALLBACK)
    wide = dtype or first.dtype
    wide = wide if wide in (torch.float16, torch.bfloat16) and not is_small else torch.float32

    def runs() -> Iterable[torch.Tensor]:
        made: Iterable[torch.Tensor]
        if choice:
            made = (blocks.packed(rows, choice.form) for rows in choice.runs())
        else:
            made = (run for x in weights for run in float_runs(x, wide, source.release))
            made = (run + 1 for run in made) if target.raised else made
        return blocks.interleaved(made, target.head) if target.head else made

    tensor = _Tensor(choice.form.name if choice else CODE_BY_DTYPE[wide], shape, runs)
    scaled = choice.matrices if choice and choice.form == blocks.NVFP4 else ()
    return _with_factors(key, tensor, [1 / matrix.divisor for matrix in scaled])


def _with_factors(key: str, tensor: _Tensor, factors: Sequence[float]) -> dict[str, _Tensor]:
    """A second scale for the matrix, or for each expert's."""
    return {key: tensor} | (
        {key.replace(".weight", ".scale"): _numbers(factors)} if factors else {}
    )


def _stored_type(weights: Sequence[Weight], target: Target) -> str | None:
    """A GGUF's own blocks are copied, whatever their type."""
    kinds = {
        weight.base.attributes["type"]
        if isinstance(weight.base, Encoded)
        and weight.base.encoding == "gguf.blocks"
        and weight.base.parts.keys() == {"blocks"}
        and weight.base.attributes.get("head") == target.head
        and not weight.updates
        else None
        for weight in weights
    }
    return kinds.pop() if len(kinds) == 1 else None


def _stored_runs(weights: Sequence[Weight], source: Source) -> Iterator[torch.Tensor]:
    for weight in weights:
        assert isinstance(weight.base, Encoded)
        for run in weight.base.parts["blocks"].reshape(-1).split(_COPIED_BYTES):
            yield run
            source.release()


def _numbers(values: Sequence[float]) -> _Tensor:
    return _Tensor("F32", (len(values),), lambda: [torch.tensor(values, dtype=torch.float32)])


def _summary(gguf: Any, entries: dict[str, Tensor]) -> Metadata:
    """Tools show a file by the type that most of its matrices have."""
    counts = Counter(tensor.type for tensor in entries.values() if len(tensor.shape) > 1)
    known = {kind.name.partition("_")[2]: int(kind) for kind in gguf.LlamaFileType}
    usual = next((known[x] for x, _ in counts.most_common() if x in known), known["F32"])
    return {"general.file_type": usual, "general.quantization_version": gguf.GGML_QUANT_VERSION}


def _header(gguf: Any, contents: Contents) -> bytes:
    metadata = dict(contents.metadata)
    writer = gguf.GGUFWriter(None, metadata.pop("general.architecture"))
    if template := metadata.pop("tokenizer.chat_template", None):
        writer.add_chat_template(template)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in metadata.items():
        adders[type(value)](key, value)
    for key, tensor in contents.tensors.items():
        kind = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(key, tensor.shape, numpy.dtype("float32"), tensor.nbytes, kind)
    # The package would open a path itself, and the commit needs to make the file.
    writer.fout, writer.state = [out := io.BytesIO()], gguf.WriterState.EMPTY
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.write_padding(out, out.tell())
    return out.getvalue()
