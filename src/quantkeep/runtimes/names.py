"""The names under which runtimes ask a config about a layer, and the config's answers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from quantkeep.formats.architecture import Architecture, fused_groups, is_one_expert
from quantkeep.formats.patterns import Patterns
from quantkeep.runtimes.served import Served

T = TypeVar("T")

MATRICES = ("gate_proj", "up_proj", "down_proj")
"""What servers call an expert's matrices, unless a model says otherwise."""
_FUSED = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj"}
_FUSED |= {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}
_MIXTURE = re.compile(r".*experts(?=\.)")
_WRAPPERS = re.compile(r"((language_)?model\.)*")
_USUAL_RENAMES = (
    (r"^language_model\.lm_head", "lm_head"),
    (r"^language_model\.model\.", "model.language_model."),
    (r"^(?=vis|multi_modal_|audio_)", "model."),
    (r"^model\.(?=layers\.)", "model.language_model."),
    (r"\.block_sparse_moe\.", ".mlp."),
)


class Targets(Generic[T]):
    """Names, and patterns that start with ``re:``, each with what it selects."""

    def __init__(self, targets: Mapping[str, T]) -> None:
        self._values = list(targets.values())
        self._names = {target: at for at, target in enumerate(targets)}
        self._places = [at for target, at in self._names.items() if target.startswith("re:")]
        self._patterns = Patterns(t.removeprefix("re:") for t in targets if t.startswith("re:"))
        self._found: dict[str, int | None] = {}

    def first(self, *names: str) -> T | None:
        """Return what the earliest target selects that matches any of these names."""
        places = [at for at in map(self._place, names) if at is not None]
        return self._values[min(places)] if places else None

    def named(self, name: str) -> T | None:
        return self._values[self._names[name]] if name in self._names else None

    def within(self, class_name: str) -> T | None:
        """Servers take a target for a class if its name contains the target, in any case."""
        inside = (at for target, at in self._names.items() if target.lower() in class_name.lower())
        return next((self._values[at] for at in inside), None)

    def _place(self, name: str) -> int | None:
        if name not in self._found:
            at = self._patterns.first(name)
            places = (self._names.get(name), None if at is None else self._places[at])
            self._found[name] = min((x for x in places if x is not None), default=None)
        return self._found[name]


def module_names(architecture: Architecture, path: str) -> Sequence[str]:
    """Transformers' name for a layer. Without transformers there is only a choice of usual ones."""
    if architecture.modules is not None:
        return [architecture.modules.get(path, path)]
    return [*dict.fromkeys([path, *_usual_names(path)])]


def _usual_names(path: str) -> list[str]:
    return [re.sub(old, new, path) for old, new in _USUAL_RENAMES]


def server_names(architecture: Architecture, path: str) -> Sequence[str]:
    """Servers rename a config's names as they rename tensors, which undoes only other wrappers."""
    # Configs also have the names that earlier versions of transformers gave to a tower's layers.
    earlier = _usual_names(path) if path in architecture.vision else []
    others = [name for name in (*module_names(architecture, path), *earlier) if name != path]
    return [path, *(name for name in others if _unwrapped(name) == _unwrapped(path))]


def _unwrapped(path: str) -> str:
    return _WRAPPERS.sub("", path, 1)


def fused_name(path: str) -> str | None:
    """What servers call the layer that they load this one into, with its siblings."""
    parent, dot, name = path.rpartition(".")
    return f"{parent}{dot}{_FUSED[name]}" if name in _FUSED else None


def mixture_of(architecture: Architecture, path: str) -> str | None:
    """The module that holds a stack, or one expert's matrix."""
    found = _MIXTURE.match(path) if path in architecture.stacks or is_one_expert(path) else None
    return found[0] if found else None


def spellings(architecture: Architecture, paths: Iterable[str]) -> list[str]:
    """List every name under which some runtime asks about these layers, for targets or ignore.

    A fused layer's name is there only if all its parts are among them.
    """
    chosen = dict.fromkeys(paths)
    names = [name for path in chosen for name in (path, architecture.module_of(path))]
    for group in fused_groups(path for path in architecture.linears if not is_one_expert(path)):
        if all(path in chosen for path in group) and (fused := fused_name(group[0])):
            names.append(fused)
    mixtures = dict.fromkeys(mixture_of(architecture, path) for path in chosen)
    names += [f"{mixture}.0.{matrix}" for mixture in mixtures if mixture for matrix in MATRICES]
    return list(dict.fromkeys(names))


def floats_in_blocks(served: Served) -> list[str]:
    """For GPTQ and AWQ: the float layers in a list of blocks that has packed ones.

    Loaders differ in whether they take a mixture's gates and experts, so those are left out.
    """
    packed = (key for key in served.tensors if key.endswith(".qweight"))
    blocks = tuple({found[1] for key in packed if (found := re.match(r"(.*?\.)\d+\.", key))})
    layers = served.architecture.linears - served.routers - served.architecture.vision
    return [
        path
        for path in served.layers
        if path in layers and path.startswith(blocks) and not is_one_expert(path)
    ]
