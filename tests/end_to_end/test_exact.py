"""Every model state is saved here and restored, by every route, in a process without unpickling."""

import json

import pytest

from tests.cases import all_cases
from tests.support import run_python
from tests.support.roundtrip import ROUTES, attempt, save_case

CASES = all_cases()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("exact")
    saved = {name: attempt(save_case, case, root / name) for name, case in CASES.items()}
    run_python("-m", "tests.support.roundtrip", root)
    return saved, json.loads((root / "restored.json").read_text())


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", CASES)
def test_restores_exactly(results, name, route):
    saved, restored = results[0][name], results[1][name][route]
    for result in (saved, restored):
        if "error" in result:
            pytest.fail(result["error"], pytrace=False)
    assert restored["state"] == saved["state"]
    assert restored["output"] == saved["output"]
