"""How a server loads compressed-tensors: siblings fused into one layer, and experts into another.

vLLM and SGLang share this design. A ``Server`` holds what differs between them.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from quantkeep.formats.architecture import fused_groups, is_embedding
from quantkeep.formats.loose import Stored
from quantkeep.runtimes.names import MATRICES, Targets, fused_name, mixture_of, server_names
from quantkeep.runtimes.schemes import (
    REWRITE,
    Kernel,
    Parts,
    Scheme,
    config_of,
    holds_codes,
    is_quantized,
    kernel_fault,
    misfit,
)
from quantkeep.runtimes.served import Fault, Finding, Served
from quantkeep.runtimes.settings import NoKey

UNPACKED = "(naive|int|float)-quantized"
NVFP4 = Kernel("float4 tensor_group-16", r"|float4 \w+ tensor_group-16")
MXFP4 = Kernel("float4 group-32", ".*")
EIGHT_BITS = (
    Kernel("float8 (tensor|channel)", ".*", UNPACKED),
    Kernel(r"float8 block-\w+", "float8 dynamic .*", UNPACKED),
    Kernel(
        "int8 (tensor|channel)",
        "float8 static tensor",
        UNPACKED,
        Fault(
            "It takes the int8 kernel, and so uses the scale of FP8 inputs as one of int8 inputs.",
            "Quantize the weights and the inputs to one type.",
            silent=True,
        ),
    ),
    Kernel("int8 (tensor|channel)", r"\w+8 (static tensor|dynamic token).*", UNPACKED),
)
FP8_EXPERTS = (
    Kernel("float8 tensor", r"float8 \w+ tensor"),
    Kernel("float8 channel", "float8 dynamic token"),
    Kernel(r"float8 block-\w+", "float8 dynamic .*"),
)

_MIXED = Fault(
    "It loads these as one layer with one scheme, and they have several, or some are floats.",
    "Quantize all of q, k and v alike, gate and up alike, and all the experts of a layer alike.",
)
_UNMATCHED = Fault(
    "It raises for a linear layer that is in neither targets nor ignore, under the name that it "
    "uses: qkv_proj, gate_up_proj and experts.0.gate_proj for those that it fuses.",
    f"Add the names to one of them. {REWRITE}",
)
_NEVER = Fault("It builds these as floats, whatever the config says.", "Leave them as floats.")
_RAGGED = Fault(
    "It joins these with their siblings, and their rows are no whole number of blocks.",
    "Quantize with a scale for each row.",
)
_UNSHARED = Fault(
    "It loads these as one layer and keeps one {}, but theirs differ.",
    "Quantize the float model with a tool that shares the scale, as `quantkeep quantize` does.",
)
_USUAL = "The usual schemes run: W8A8, W8A16, W4A16, FP8 by row or block, NVFP4 and MXFP4."
_USUAL_FOR_EXPERTS = (
    "Integer weights alone run in groups, and FP8 with a scale for each row runs with dynamic "
    "inputs (--activations dynamic)."
)


@dataclass(frozen=True)
class Server:
    linear_kernels: Sequence[Kernel]
    expert_kernels: Sequence[Kernel]
    strict: bool
    """Whether it raises for a tensor that it has no place for, rather than skip it."""
    lookup: tuple[str, ...]
    """The order in which it tries a layer's ``name``, those of its ``parts``, and its ``class``."""
    without_parts: str = ""
    """The model types that do not tell it the parts of a fused layer, except for ``ignore``."""
    needs_match: bool = False
    """Whether it raises for a layer that is in neither list, rather than take it for floats."""
    ignores_endings: bool = False
    usual_expert_names: bool = False
    """Whether it asks about ``gate_proj`` and so on, even where the files say ``w1``."""
    quantized_routers: str = ""
    """The model types whose routers follow the config."""
    quantized_embeddings: bool = False
    checks_scales: bool = False
    """Whether it raises for fused scales that differ, in layers whose inputs are not quantized."""

    def __call__(self, served: Served) -> Iterator[Finding]:
        return _Loading(self, served).findings()


def unshared(served: Served, groups: Iterable[Sequence[str]], *names: str) -> Iterator[Finding]:
    for group in groups:
        for name in names:
            keys = [f"{path}.{name}" for path in group if name in served.layers[path]]
            if len({served.read(key) for key in keys if _is_scalar(served.tensors[key])}) > 1:
                yield Fault(_UNSHARED.cause.format(name), _UNSHARED.remedy, True), group


def published_names(silent: bool) -> NoKey:
    cause = "These have transformers' names in memory, and it knows only the published ones."
    remedy = "Load the model in transformers, and call save_pretrained."
    return NoKey(r"\.mlp\.(experts|gate)\.", Fault(cause, remedy, silent), model_type="mixtral")


def modelopt_scales(served: Served) -> Iterator[Finding]:
    return unshared(served, fused_groups(served.layers), "weight_scale_2")


def packed_alike(served: Served) -> Iterator[Finding]:
    """For GPTQ and AWQ."""
    paths = {key.rpartition(".")[0] for key in served.tensors if key.endswith("weight")}
    for group in fused_groups(paths):
        if len({f"{path}.qweight" in served.tensors for path in group}) > 1:
            yield _MIXED, group


def _is_scalar(tensor: Stored) -> bool:
    return all(size == 1 for size in tensor.shape)


def _lists(served: Served) -> tuple[Targets[Scheme], Targets[bool]]:
    config = served.derived(config_of)
    return Targets(config.targets), Targets(dict.fromkeys(config.ignore, True))


class _Loading:
    def __init__(self, server: Server, served: Served) -> None:
        self.server, self.served, self.architecture = server, served, served.architecture
        self.targets, self.ignore = served.derived(_lists)
        self.names = partial(server_names, self.architecture)
        self.by_class = self.targets.within("ParallelLinear")
        self.kernel_fault = cache(self._kernel_fault)
        self.lookup = [*server.lookup]
        if re.fullmatch(server.without_parts, served.model_type):
            self.lookup.remove("parts")

    def findings(self) -> Iterator[Finding]:
        layers, architecture = self.served.layers, self.architecture
        mixtures: dict[str, list[str]] = {}
        linears = []
        for path in [*layers, *sorted(architecture.stacks & self.served.tensors.keys())]:
            if mixture := mixture_of(architecture, path):
                mixtures.setdefault(mixture, []).append(path)
            elif (follows := self._follows_config(path)) is False:
                if holds_codes(layers[path]):
                    yield _NEVER.silent_if(not self.server.strict), [path]
            elif follows:
                linears.append(path)
        groups = fused_groups(linears)
        fused = {path for group in groups for path in group}
        for group in [*groups, *((path,) for path in linears if path not in fused)]:
            yield from self._judge(group, self._linear_scheme(group), experts=False)
        for mixture, paths in mixtures.items():
            yield from self._judge(paths, self._expert_scheme(mixture, paths), experts=True)

    def _follows_config(self, path: str) -> bool | None:
        """``None`` for a layer that these rules know nothing about."""
        architecture, server = self.architecture, self.server
        if path in self.served.routers:
            return re.fullmatch(server.quantized_routers, self.served.model_type) is not None
        if path in architecture.embeddings or (
            is_embedding(path) and path not in architecture.layers
        ):
            return None if server.quantized_embeddings else False
        if path in architecture.convolutions:
            return False
        return True if path in architecture.layers or path in architecture.recut else None

    def _is_ignored(self, *names: str) -> bool:
        if self.ignore.first(*names):
            return True
        endings = (name[dot.end() :] for name in names for dot in re.finditer(r"\.", name))
        return self.server.ignores_endings and any(map(self.ignore.named, endings))

    def _linear_scheme(self, group: Sequence[str]) -> Scheme | Fault | None:
        parts = [self.names(path) for path in group]
        whole = parts[0] if len(group) == 1 else [*filter(None, map(fused_name, parts[0]))]
        ignored = {self._is_ignored(*names) for names in parts}
        if ignored == {True} or self._is_ignored(*whole):
            return None
        if True in ignored:
            return _MIXED
        if group[0] in self.architecture.heads:  # Its class is no linear layer's.
            return self.targets.first(*whole) or self.targets.within("ParallelLMHead")
        matches = [self.targets.first(*names) for names in parts]
        lead = next((at for at, path in enumerate(group) if path.endswith("q_proj")), 0)
        found = {
            "name": self.targets.first(*whole),
            "parts": matches[lead] if all(matches) else None,
            "class": self.by_class,
        }
        steps = self.lookup if whole else self.server.lookup
        step = next((step for step in steps if found[step]), None)
        if step == "parts" and self.server.needs_match and len(set(matches)) > 1:
            return _MIXED
        return found[step] if step else _UNMATCHED if self.server.needs_match else None

    def _expert_scheme(self, mixture: str, paths: Sequence[str]) -> Scheme | Fault | None:
        """It asks about the first expert, and takes the answer for all."""
        first = [self.names(path) for path in paths if path.startswith(f"{mixture}.0.")]
        if self.server.usual_expert_names or not first:
            homes = {name.rpartition("experts")[0] for name in self.names(paths[0])}
            first = [[f"{home}experts.0.{matrix}" for home in homes] for matrix in MATRICES]
        found: set[Scheme | Fault | None] = set()
        for names in first:
            scheme = self.targets.first(*names) or self.targets.named("Linear")
            missing = _UNMATCHED if self.server.needs_match else None
            found.add(None if self._is_ignored(*names) else scheme or missing)
        # Where the first expert has no answer, stacks may have targets of their own.
        if found == {None} and not self._is_ignored(*first[0]):
            stacks = [path for path in paths if path in self.architecture.stacks]
            found = {self.targets.first(*self.names(path)) for path in stacks} or found
        return found.pop() if len(found) == 1 else _MIXED

    def _parts(self, path: str) -> Parts:
        return self.served.layers.get(path) or {"weight": self.served.tensors[path]}

    def _judge(
        self, paths: Sequence[str], scheme: Scheme | Fault | None, experts: bool
    ) -> Iterator[Finding]:
        parts = [self._parts(path) for path in paths]
        stated = {
            is_quantized(stored) and (self.targets.first(*self.names(path)) or scheme)
            for path, stored in zip(paths, parts, strict=True)
        }
        if isinstance(scheme, Fault):
            yield _MIXED if len(stated) > 1 else scheme, paths
            return
        faults = [misfit(scheme, stored, self.server.strict) for stored in parts]
        kernel = self.kernel_fault(scheme, experts) if scheme else None
        if len(stated) > 1:
            yield _MIXED.silent_if(all(x.silent for x in (*faults, kernel) if x)), paths
        elif any(faults):
            yield from ((fault, [path]) for path, fault in zip(paths, faults, strict=True) if fault)
        elif kernel:
            yield kernel, paths
        elif scheme:
            yield from self._joined(scheme, fused_groups(paths))

    def _kernel_fault(self, scheme: Scheme, experts: bool) -> Fault | None:
        if experts:
            return kernel_fault(self.server.expert_kernels, scheme, "experts", _USUAL_FOR_EXPERTS)
        return kernel_fault(self.server.linear_kernels, scheme, "linear layers", _USUAL)

    def _joined(self, scheme: Scheme, groups: Sequence[Sequence[str]]) -> Iterator[Finding]:
        """Check what the parts of a fused layer must have in common, besides their scheme."""
        # Of FP8's input scales it keeps the largest, which clips nothing.
        names = ["weight_global_scale", "input_global_scale"]
        names += ["input_scale"] * (scheme.weights.type == "int")
        raises = self.server.checks_scales and scheme.inputs is None
        for fault, group in unshared(self.served, groups, *names):
            yield fault.silent_if(not raises), group
        tall = scheme.weights.block[0] if scheme.weights.block else 1
        for group in groups:
            codes = (self._parts(path).get("weight") for path in group[:-1])
            if any(matrix and matrix.shape[0] % tall for matrix in codes):
                yield _RAGGED, group
