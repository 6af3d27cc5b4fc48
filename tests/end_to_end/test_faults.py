"""A short form of the fault campaign, in a process of its own because it forks."""

import json

from tests.support import run_python


def campaign(tool, part="faults", **trials):
    trials = {fault.replace("_", " "): count for fault, count in trials.items()}
    code = f"import json, benchmarks.{part} as f; print(json.dumps(f.run({tool!r}, '.', {trials})))"
    return json.loads(run_python("-c", code))


def test_nothing_is_lost_mixed_or_misread():
    found = campaign("quantkeep", kill=15, full_disk=5, bit_flip=30, truncation=8, two_writers=4)
    assert {fault: set(found[fault]) for fault in ("kill", "full disk", "two writers")} == {
        fault: {"whole"} for fault in ("kill", "full disk", "two writers")
    }
    assert {*found["bit flip"], *found["truncation"]} == {"whole", "refused"}


def test_ordinary_use_loses_and_mixes_nothing():
    trials = {"training_thread": 3, "separate_disks": 1, "kill_at_each_step": 1, "race_on_S3": 2}
    found = campaign("quantkeep", "races", **trials)
    assert set(found.pop("kill at each step")) == {"whole", "refused"}
    assert [set(outcomes) for outcomes in found.values()] == [{"whole"}] * 3


def test_background_and_shared_saves_lose_and_mix_nothing():
    trials = {"training_on": 2, "damaged_earlier": 6, "earlier_replaced": 3}
    found = campaign("quantkeep, shared", "races", **trials)
    assert [set(outcomes) for outcomes in found.values()] == [{"whole"}] * 3


def test_the_campaign_can_tell():
    found = campaign("torch.save", full_disk=2, bit_flip=8)
    assert "lost" in found["full disk"]
    assert "misread" in found["bit flip"]
