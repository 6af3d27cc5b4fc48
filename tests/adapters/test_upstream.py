"""Adapters name their libraries' classes, and a name that is missing refuses only itself."""

import importlib
import inspect
import re
from importlib import metadata

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from quantkeep.adapters import upstream
from quantkeep.adapters.libraries import LIBRARIES, library_of
from quantkeep.adapters.torchao import affine
from quantkeep.versions import supported
from tests.adapters.names import MODULES, rows_of, spelled_in
from tests.support import ROOT, edit_manifest, fingerprint, run_python
from tests.support.architectures import MLP

FLOAT8_PLACES = ("torchao.quantization.quantize_.workflows", "torchao.quantization")


def by_torchao(config):
    quantize_(model := MLP.build(), config)
    return model


def take_away(monkeypatch, name, *places):
    for place in places:
        monkeypatch.delattr(importlib.import_module(place), name)


def assert_restores(model):
    qk.save(model, "other")
    assert fingerprint(qk.load("other", MLP.build(seed=1))) == fingerprint(model)


def test_a_missing_class_refuses_only_itself(monkeypatch):
    model, skeleton = by_torchao(Float8WeightOnlyConfig()), MLP.build(seed=1)
    qk.save(model, "saved")
    before = fingerprint(skeleton)
    take_away(monkeypatch, "Float8Tensor", *FLOAT8_PLACES)
    versions = f"torchao {metadata.version('torchao')} is installed. quantkeep supports "
    message = "Float8Tensor.*" + re.escape(versions + supported("torchao"))
    with pytest.raises(qk.LibraryError, match=message):
        qk.load("saved", skeleton)
    assert fingerprint(skeleton) == before
    with pytest.raises(qk.LibraryError, match=message):
        qk.save(model, "again")
    assert_restores(by_torchao(Int8WeightOnlyConfig()))


def test_a_refusal_advises_the_version_that_saved(monkeypatch):
    qk.save(by_torchao(Float8WeightOnlyConfig()), "saved.safetensors")
    edit_manifest("saved.safetensors", lambda it: it["libraries"].update(torchao="0.1.0+cpu"))
    take_away(monkeypatch, "Float8Tensor", *FLOAT8_PLACES)
    with pytest.raises(qk.LibraryError, match=r"pip install torchao==0\.1\.0`"):
        qk.load_state_dict("saved.safetensors")


def test_a_class_is_found_in_its_other_place(monkeypatch):
    model = by_torchao(Float8WeightOnlyConfig())
    take_away(monkeypatch, "Float8Tensor", FLOAT8_PLACES[0])
    assert_restores(model)


def test_a_missing_module_class_spares_its_namesakes(monkeypatch):
    dynamic = tq.quantize_dynamic(MLP.build(), {nn.Linear}, torch.qint8)
    trained = MLP.build().train()
    trained[0].qconfig = tq.get_default_qat_qconfig()
    tq.prepare_qat(trained, inplace=True)
    qk.save(trained, "saved")
    take_away(monkeypatch, "Linear", "torch.ao.nn.qat")
    with pytest.raises(qk.LibraryError, match=r"Linear from torch\.ao\.nn\.qat"):
        qk.load("saved", MLP.build())
    with pytest.raises(qk.LibraryError, match=r"Linear from torch\.ao\.nn\.qat"):
        qk.save(trained, "again")
    assert_restores(dynamic)


def test_the_adapters_import_without_their_libraries():
    roots = {library.modules[0].partition(".")[0] for library in LIBRARIES.values()}
    absent = [*(roots - {"torch", "quantkeep"}), "torch.ao.quantization", "torch.ao.nn"]
    code = f"""
import importlib, sys, torch
for name in {absent} + [name for name in sys.modules if name.startswith("torch.ao.")]:
    sys.modules[name] = None
for name in {MODULES}:
    importlib.import_module(name)
"""
    run_python("-c", code)


def test_every_name_is_in_the_tested_versions():
    rows = rows_of(tools=False)
    assert len(rows) > 300
    # torchao has dropped these, and the older stacks make their states.
    dropped = {row for row in spelled_in(affine) if row.find() is None}
    dropped.update(affine._FUNCTIONS.values())
    dropped.update(upstream._namesakes["Int4WeightOnlyOpaqueTensorConfig"])
    for row in rows - dropped:
        found = row.resolve()
        # A live class is recognized by its own name, so a row must not spell an alias.
        if inspect.isclass(found) and library_of(found.__module__):
            assert row.matches(found), row


def test_the_manual_lists_the_libraries_that_are_refused():
    section = (ROOT / "docs" / "libraries.md").read_text().partition("## Refused libraries")[2]
    listed = set(re.findall(r"`([\w-]+)`", section.strip().split("\n\n")[1]))
    assert listed == {library.package for library in LIBRARIES.values() if not library.adapter}
