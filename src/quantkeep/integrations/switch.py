"""The one place where other libraries' methods are wrapped, and unwrapped again."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from quantkeep.adapters.libraries import libraries_in
from quantkeep.adapters.registry import Registry
from quantkeep.errors import LibraryError, listing
from quantkeep.integrations import loading, saving, sentences, skeletons, training, writing
from quantkeep.integrations.call import Call, Checkpointing
from quantkeep.tensors.types import Trusted
from quantkeep.versions import installed_version, is_too_old, supported


class _Site(NamedTuple):
    library: str
    cls: str
    method: str
    parameters: tuple[str, ...]
    """Those that the handler reads by name."""
    handler: Callable[[Call], Any]


_SAVE = ("save_directory", "is_main_process")
_LOAD = ("pretrained_model_name_or_path",)
_AUTO = "AutoModel"
"""It stands for all the Auto classes, each of which has a copy of the method."""
_SITES = (
    _Site("transformers", "PreTrainedModel", "save_pretrained", _SAVE, saving.save),
    _Site("transformers", "PreTrainedModel", "from_pretrained", _LOAD, loading.load),
    _Site("transformers", _AUTO, "from_pretrained", (), loading.load_by_config),
    _Site("transformers", "PreTrainedConfig", "from_dict", ("config_dict",), skeletons.read_config),
    _Site("diffusers", "ModelMixin", "save_pretrained", _SAVE, saving.save),
    _Site("diffusers", "ModelMixin", "from_pretrained", _LOAD, loading.load),
    _Site("peft", "PeftModel", "save_pretrained", _SAVE, saving.save_with_adapter),
    _Site("peft", "PeftModel", "push_to_hub", (), writing.push),
    _Site("peft", "AutoPeftModel", "from_pretrained", _LOAD, loading.load_with_adapter),
    _Site("transformers", "Trainer", "_save", ("output_dir", "state_dict"), training.save),
    _Site(
        "transformers",
        "Trainer",
        "_load_from_checkpoint",
        ("resume_from_checkpoint", "model"),
        training.resume,
    ),
    _Site("transformers", "Trainer", "_save_checkpoint", (), training.checkpoint),
    _Site("transformers", "Trainer", "_inner_training_loop", (), training.train),
    _Site("transformers", "Trainer", "_load_best_model", (), training.load_best),
    _Site("accelerate", "Accelerator", "save_state", (), training.save_state),
    _Site("accelerate", "Accelerator", "load_state", (), training.load_state),
)
_SENTENCE_HOMES = ("base.modules.module", "models.Module")
_SENTENCE_METHODS = {"save_torch_weights": sentences.save, "load_torch_weights": sentences.load}

_trusted: list[Trusted] = []
_checkpointing = [Checkpointing()]
_wrapped: list[tuple[type, str, Any, Any]] = []
"""Each wrapped method's class and name, with the original and the wrapper."""


def enable_huggingface_checkpointing(
    *, trusted: Iterable[Trusted] = (), background: bool = False, reuse: bool = False
) -> None:
    """Make ``save_pretrained`` and ``from_pretrained`` exact for quantized models.

    It covers transformers, diffusers, PEFT, sentence-transformers, the ``Trainer`` and
    ``Accelerator.save_state``, as far as they are installed. Float models and other tools'
    checkpoints take their usual path, and a model that its library's own layout holds is saved in
    that layout. Calling it again only replaces the arguments.

    Args:
        trusted: As in ``load``.
        background: Write the weights of the ``Trainer``'s checkpoints as ``save_async`` does.
        reuse: Let each of those checkpoints share its unchanged weights with the one before.
            The base of a PEFT adapter is shared in any case.

    Raises:
        LibraryError: None of them is installed, or one has moved a method. Nothing is changed.

    >>> enable_huggingface_checkpointing()
    >>> disable_huggingface_checkpointing()
    """
    classes = Registry(trusted).trusted
    if not _wrapped:
        sites = [site for site in _SITES if importlib.util.find_spec(site.library)]
        if not sites:
            raise LibraryError("There is nothing to enable. Run `pip install transformers`.")
        for site, owner in [(each, cls) for each in sites for cls in _owners(each)]:
            _attach(owner, site.method, site.handler)
    _follow_imports()
    _trusted[:] = classes
    _checkpointing[0] = Checkpointing(background, reuse)


def disable_huggingface_checkpointing() -> None:
    """Undo ``enable_huggingface_checkpointing``. It is safe to call at any time."""
    while _wrapped:
        owner, name, original, wrapper = _wrapped.pop()
        # If another library has wrapped ours since, ours stays inside and passes calls through.
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, original)
    _trusted.clear()


def _attach(owner: type, method: str, handler: Callable[[Call], Any]) -> None:
    original = vars(owner)[method]
    setattr(owner, method, wrapper := _wrap(original, handler))
    _wrapped.append((owner, method, original, wrapper))


def _follow_imports() -> None:
    """Sentence-transformers is slow to import. Where it is used, it calls transformers first."""
    homes = (sys.modules.get(f"sentence_transformers.{home}") for home in _SENTENCE_HOMES)
    owner: Any = next((home.Module for home in homes if home and hasattr(home, "Module")), None)
    if owner and all(owner is not wrapped for wrapped, *_ in _wrapped):
        for method in _SENTENCE_METHODS.keys() & vars(owner).keys():
            _attach(owner, method, _SENTENCE_METHODS[method])


def _owners(site: _Site) -> list[type]:
    owner = _owner(site)
    family = owner.__mro__[1].__subclasses__() if site.cls == _AUTO else [owner]
    return [
        cls for cls in family if isinstance(vars(cls).get(site.method), classmethod) or cls is owner
    ]


def _owner(site: _Site) -> type:
    try:
        cls = getattr(importlib.import_module(site.library), site.cls)
        owner = next(base for base in cls.__mro__ if site.method in vars(base))
        missing = (
            set(site.parameters) - inspect.signature(getattr(cls, site.method)).parameters.keys()
        )
        # A quantization library's own wrapper passes on whatever it does not name.
        is_wrapped = libraries_in(getattr(cls, site.method)) - {site.library}
        cause = f"it takes no {listing(sorted(missing))}" if missing and not is_wrapped else None
    except StopIteration:
        cause = "it is gone"
    except (ImportError, AttributeError, RuntimeError) as error:
        cause = str(error)
    if cause:
        remedy = f"Upgrade {site.library if is_too_old(site.library) else 'quantkeep'}"
        raise LibraryError(
            f"{site.cls}.{site.method} of {site.library} {installed_version(site.library)} is not "
            f"what quantkeep was tested with ({cause}). It supports {supported(site.library)}. "
            f"{remedy}."
        )
    return owner


def _wrap(original: Any, handler: Callable[[Call], Any]) -> Any:
    function = original.__func__ if isinstance(original, classmethod) else original

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = Call(function, args, kwargs, tuple(_trusted), _checkpointing[0])
        if not _wrapped:
            return call.proceed()
        _follow_imports()
        return handler(call)

    return classmethod(wrapper) if isinstance(original, classmethod) else wrapper
