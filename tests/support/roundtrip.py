"""Both halves of the exactness test. Run as a program, this is the half that restores."""

import json
import sys
import traceback
from pathlib import Path

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import quantkeep as qk
from quantkeep.container.reader import open_checkpoint
from quantkeep.integrations.call import is_quantized
from quantkeep.integrations.layouts import is_auto_rounds_own
from tests.cases import all_cases
from tests.support import digest, fingerprint
from tests.support.attributes import differences, plain_attributes


def observe(case, model):
    """Observers move on every forward, so the state is taken first and each model runs once."""
    state = fingerprint(model)
    with torch.no_grad():
        return {"state": state, "output": digest(case.architecture.run(model))}


def hooked(model):
    for module in list(model.modules()):
        add_hook_to_module(module, AlignDevicesHook())
    return model


def save_case(case, folder):
    model = case.build()
    before, attributes = fingerprint(model), plain_attributes(model)
    qk.save(model, folder / "plain", max_shard_size="200KB", durable=False)
    assert differences(attributes, plain_attributes(model)) == {}, "saving changed the model"
    (folder / "attributes.json").write_text(json.dumps(attributes))
    # A case may neither declare a route that it cannot take, nor leave out one that it can.
    assert ("from_config" in case.routes) == (folder / "plain" / "config.json").exists()
    # llm-compressor gives a model a save_pretrained of its own.
    intercepted = hasattr(model, "save_pretrained") and is_quantized(model)
    intercepted = intercepted and not (
        "save_pretrained" in vars(model) or is_auto_rounds_own(model)
    )
    assert ("pretrained" in case.routes) == intercepted
    if intercepted:
        qk.enable_huggingface_checkpointing()
        try:
            model.save_pretrained(folder / "pretrained", max_shard_size="300KB")
        finally:
            qk.disable_huggingface_checkpointing()
    qk.save(hooked(model), folder / "hooked", durable=False)
    assert fingerprint(model) == before, "saving changed the model"
    assert all(hasattr(module, "_hf_hook") for module in model.modules())
    qk.verify(folder / "plain")
    return observe(case, model)


def _load(case, path, device="cpu"):
    return qk.load(path, case.architecture.build(seed=1, device=device), trusted=case.trusted)


def _saved_again(case, folder):
    qk.save(_load(case, folder / "plain", "meta"), folder / "again.safetensors", durable=False)
    return _load(case, folder / "again.safetensors")


def _with_hooks(case, folder):
    model = qk.load(
        folder / "hooked", hooked(case.architecture.build(seed=1)), trusted=case.trusted
    )
    assert any(hasattr(module, "_hf_hook") for module in model.modules())
    return model


def _into_quantized(case, folder):
    return qk.load(folder / "plain", _load(case, folder / "plain"), trusted=case.trusted)


def _through_disk(case, folder):
    """Run from disk, then save the offloaded model."""
    skeleton = case.architecture.build(seed=1, device="meta")
    model = qk.load(folder / "plain", skeleton, device_map={"": "disk"}, trusted=case.trusted)
    qk.save(model, folder / "offloaded", durable=False)
    with torch.no_grad():
        output = digest(case.architecture.run(model))
    restored = _load(case, folder / "offloaded")
    with torch.no_grad():
        assert output == digest(case.architecture.run(_load(case, folder / "plain")))
    return restored


def _pretrained(case, folder):
    """Through from_pretrained, a second save_pretrained, and from_pretrained again."""
    qk.enable_huggingface_checkpointing(trusted=case.trusted)
    cls = type(case.architecture.build(device="meta"))
    cls.from_pretrained(folder / "pretrained", device_map="auto").save_pretrained(folder / "second")
    model = cls.from_pretrained(folder / "second", device_map="auto")
    # from_pretrained gives a model in eval mode, whatever was saved.
    saved = dict(_load(case, folder / "pretrained", "meta").named_modules())
    by_library = open_checkpoint(folder / "pretrained").manifest.by_library
    for path, module in model.named_modules():
        assert not module.training
        module.training = saved[path].training
        if by_library:  # It also decides which weights train.
            for name, parameter in module.named_parameters(recurse=False):
                parameter.requires_grad = saved[path].get_parameter(name).requires_grad
    return model


ROUTES = {
    "float_skeleton": lambda case, folder: _load(case, folder / "plain"),
    "meta_skeleton": lambda case, folder: _load(case, folder / "plain", "meta"),
    "saved_again": _saved_again,
    "saved_with_hooks": lambda case, folder: _load(case, folder / "hooked", "meta"),
    "with_hooks": _with_hooks,
    "into_quantized": _into_quantized,
    "from_config": lambda case, folder: qk.load(folder / "plain", trusted=case.trusted),
    "through_disk": _through_disk,
    "pretrained": _pretrained,
}


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        return {"error": traceback.format_exc(-6)}


def _restore(route, case, folder, events):
    model = ROUTES[route](case, folder)
    assert events.pop("pickle.find_class", None) is None, "something was unpickled"
    saved = json.loads((folder / "attributes.json").read_text())
    return {"attributes": differences(saved, plain_attributes(model))} | observe(case, model)


if __name__ == "__main__":
    root, cases = Path(sys.argv[1]), all_cases()
    # Every call of id() is an event, so a hook written in Python would slow all of this down.
    sys.addaudithook((events := {}).setdefault)
    results = {
        name: {route: attempt(_restore, route, case, root / name, events) for route in case.routes}
        for name, case in cases.items()
    }
    (root / "restored.json").write_text(json.dumps(results))
