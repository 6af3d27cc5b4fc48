"""transformers' gradient checkpointing comes back, with its options."""

import pytest
import torch

import quantkeep as qk
from tests.support.architectures import LLAMA, T5


def switches(model):
    found = {"hooks": len(model.get_input_embeddings()._forward_hooks)}
    for path, module in model.named_modules():
        if vars(module).get("gradient_checkpointing"):
            function = module._gradient_checkpointing_func
            found[path] = function.func.__qualname__, function.keywords
    return found


@pytest.mark.parametrize("architecture", [LLAMA, T5], ids=["llama", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation_checkpointing_kwargs": {"use_reentrant": True, "preserve_rng_state": False}},
        {"every_n_layers": 2},
    ],
    ids=["default", "reentrant", "some layers"],
)
def test_it_is_restored(architecture, options):
    model = architecture.build().train()
    model.activation_checkpointing_enable(**options)
    qk.save(model, "saved", durable=False)
    restored = qk.load("saved")
    assert switches(restored) == switches(model)
    for each in (model, restored):
        torch.manual_seed(0)
        architecture.run(each).sum().backward()
    pairs = zip(model.parameters(), restored.parameters(), strict=True)
    assert all(torch.equal(first.grad, second.grad) for first, second in pairs)


def test_its_offloading_is_restored():
    """Running it takes an accelerator."""
    (model := LLAMA.build()).activation_checkpointing_enable(offload=True)
    qk.save(model, "saved", durable=False)
    assert switches(qk.load("saved")) == switches(model)


def test_a_skeleton_that_checkpoints_keeps_its_own_options():
    model, skeleton = LLAMA.build(), LLAMA.build(seed=1)
    model.activation_checkpointing_enable({"use_reentrant": True})
    skeleton.activation_checkpointing_enable(every_n_layers=2)
    qk.save(model, "saved", durable=False)
    before = switches(skeleton)
    assert switches(qk.load("saved", skeleton)) == before
