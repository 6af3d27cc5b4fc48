"""Real ranks under torchrun. Their steps and assertions are in ``program``."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import given, strategies as st
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

import quantkeep as qk
from quantkeep.container.chunks import Chunk, _fills
from quantkeep.distributed import StorageReader, StorageWriter
from tests.distributed.models import KINDS, build, output
from tests.support import fingerprint, torchrun
from tests.support.architectures import LLAMA

STEPS = {
    2: (
        *("save", "load_what_one_process_saved", "refuse_another_scheme", "resume"),
        *("data_parallel", "through_dcp", "cut_by_columns", "scales_that_differ"),
        *("each_rank_keeps_its_own_extra", "ranks_on_separate_disks", "under_plan_caching"),
        "with_more_keys_than_a_header_holds",
        "attributes_that_differ",
        *("in_the_background", "sharing_with_earlier_saves", "sharded_extra_with_the_model"),
        *("one_rank_fails", "one_chunk_is_damaged", "one_rank_is_killed"),
    ),
    1: ("load",),
    3: ("load", "load_without_ever_holding_it", "tensor_parallel"),
    4: ("load", "tensor_parallel"),
}
ALL_KINDS = [*KINDS, "llama"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for ranks, steps in STEPS.items():
        (folder / f"{ranks}.log").write_text(
            torchrun(ranks, "-m", "tests.distributed.program", folder, *steps).stderr
        )
    return folder


@pytest.mark.parametrize(("ranks", "step"), [(n, step) for n in STEPS for step in STEPS[n]])
def test_each_rank_passes(folder, ranks, step):
    for rank in [0] if step == "one_rank_is_killed" else range(ranks):
        outcome = json.loads((folder / f"{rank} of {ranks}.json").read_text()).get(step)
        if outcome != "passed":
            pytest.fail(outcome or "an earlier step failed", pytrace=False)


@pytest.mark.parametrize("origin", ["", " from 1", " from 3", " from 4"])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_one_process_loads_what_ranks_saved(folder, kind, origin):
    model = qk.load(folder / f"{kind}{origin}", build(kind if kind == "llama" else "float", seed=1))
    assert fingerprint(model) == fingerprint(build(kind))
    assert output(model) == output(build(kind))


@pytest.mark.filterwarnings("ignore:Floats cannot hold")
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_the_other_verbs_read_it(folder, kind):
    qk.save(build(kind), "whole")
    assert qk.verify(folder / kind).checksummed
    assert qk.inspect(folder / kind).layers == qk.inspect("whole").layers
    assert qk.load_extra(folder / kind).keys() == {"step", "rank 0", "rank 1"}
    qk.convert(folder / kind, "floats", to="float", allow_lossy=True)
    qk.convert(folder / kind, "joined", to="quantkeep")
    assert qk.inspect("joined").files == ("model.safetensors",)
    assert qk.diff("floats", "whole").equal
    skeleton = build(kind if kind == "llama" else "float", seed=1)
    assert fingerprint(qk.load("joined", skeleton)) == fingerprint(build(kind))


def test_plain_transformers_opens_it_only_once_it_is_joined(folder):
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(folder / "llama")
    qk.convert(folder / "llama", "joined", to="quantkeep")
    assert output(transformers.AutoModelForCausalLM.from_pretrained("joined")) == output(
        LLAMA.build()
    )


def test_one_process_gets_the_first_ranks_extra(folder):
    extra = qk.load_extra(folder / "own")
    assert (extra["seen"], len(extra["ragged"])) == (10, 1)
    assert torch.equal(extra["rng"], torch.Generator().manual_seed(0).get_state())
    qk.convert(folder / "own", "joined", to="quantkeep")
    assert qk.load_extra("joined")["seen"] == 10


@pytest.mark.parametrize("saver", ["quantkeep", "dcp"])
def test_dcp_finds_the_nesting_that_its_own_files_keep(saver):
    def state(value):
        model = {"a.weight": torch.full((2,), value), "list": [torch.full((1,), value), value]}
        return {"model": model, "optimizer": {"state": {"0": {"step": value}}, "betas": [value]}}

    dcp.save(state(1.0), checkpoint_id="theirs", no_dist=True)
    if saver == "dcp":
        dcp.save(state(1.0), storage_writer=StorageWriter("ours"), no_dist=True)
    else:
        qk.save(state(1.0), "ours")
    dcp.load(found := state(0.0), storage_reader=StorageReader("ours"), no_dist=True)
    torch.testing.assert_close(found, state(1.0), rtol=0, atol=0)
    for keys in ({"model"}, {"optimizer.state"}):
        expected = _load_state_dict_from_keys(keys, checkpoint_id="theirs")
        found = _load_state_dict_from_keys(keys, storage_reader=StorageReader("ours"))
        assert found
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_shard_of_another_save_is_refused(folder):
    shutil.copytree(folder / "fake", "mixed")
    name = "model-00003-of-00003.safetensors"
    shutil.copyfile(folder / "packed" / name, f"mixed/{name}")
    with pytest.raises(qk.CorruptCheckpointError):
        qk.verify("mixed")


BOXES = st.tuples(*[st.tuples(st.integers(0, 2), st.integers(1, 3))] * 2)


@given(st.lists(BOXES, max_size=4) | st.permutations([((0, 1), (0, 3)), ((1, 2), (0, 3))]))
def test_chunks_must_cover_each_value_once(boxes):
    cells = [(r, c) for (y, h), (x, w) in boxes for r in range(y, y + h) for c in range(x, x + w)]
    chunks = [Chunk("", *zip(*box, strict=True)) for box in boxes]
    assert _fills((3, 3), chunks) == (sorted(cells) == [(r, c) for r in range(3) for c in range(3)])
