"""Every model state is saved here and restored, by its routes, in a process without unpickling."""

import json
import os
import re
from collections import Counter

import pytest

import quantkeep as qk
from tests.cases import Case, all_cases
from tests.support import ROOT, run_python
from tests.support.differing import unexplained
from tests.support.roundtrip import ROUTES, attempt, save_case

CASES = all_cases()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("exact")
    saved = {name: attempt(save_case, case, root / name) for name, case in CASES.items()}
    run_python("-m", "tests.support.roundtrip", root)
    return saved, json.loads((root / "restored.json").read_text())


@pytest.mark.parametrize(
    ("name", "route"), [(name, route) for name in CASES for route in CASES[name].routes]
)
def test_restores_exactly(results, name, route):
    saved, restored = results[0][name], results[1][name][route]
    for result in (saved, restored):
        if "error" in result:
            pytest.fail(result["error"], pytrace=False)
    assert restored["state"] == saved["state"]
    assert restored["output"] == saved["output"]
    assert unexplained(restored["attributes"], name) == {}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.usefixtures("integration")
def test_a_route_fails_without_its_files(route, tmp_path):
    for name in ("plain", "hooked", "pretrained"):
        (tmp_path / name).mkdir()
    with pytest.raises((qk.CheckpointNotFoundError, OSError)):
        ROUTES[route](Case("nothing", None), tmp_path)


@pytest.mark.skipif("CASES" in os.environ, reason="The manual counts all cases")
def test_the_manual_counts_the_declared_routes():
    manual = " ".join((ROOT / "docs" / "libraries.md").read_text().split())
    totals = Counter(len(case.routes) for case in CASES.values())
    rows = re.findall(r"\| (\d+) \| (\d+) \|", manual.partition("## Routes")[2])
    assert {int(routes): int(states) for states, routes in rows} == totals
    assert {route for case in CASES.values() for route in case.routes} == ROUTES.keys()
    assert f"has {len(CASES)} model states" in manual
    exports = sum(case.runs_in_transformers for case in CASES.values())
    assert f"float exports of {exports} states" in manual
