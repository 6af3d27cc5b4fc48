import huggingface_hub
import pytest
import torch
from hypothesis import given, strategies as st
from torch.testing._internal.two_tensor import TwoTensor

import quantkeep as qk


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("size", [0, 8])
def test_distinct_tensors_differ_and_tied_ones_agree(device, size):
    a, b = torch.empty(size, device=device), torch.empty(size, device=device)
    assert qk.storage_id(a) != qk.storage_id(b)
    assert qk.storage_id(a) == qk.storage_id(a[1:]) == qk.storage_id(torch.nn.Parameter(a))
    assert qk.storage_id(TwoTensor(a, b)) == qk.storage_id(TwoTensor(a, b).detach())
    assert qk.storage_id(TwoTensor(a, b)) != qk.storage_id(TwoTensor(a, b.clone()))


def test_a_wrappers_size_counts_each_inner_storage_once():
    a, b = torch.zeros(10), torch.zeros(10)
    assert qk.storage_size(TwoTensor(TwoTensor(a, b), TwoTensor(a, a))) == a.nbytes + b.nbytes


def test_wrappers_that_share_one_part_go_in_one_shard():
    a, b, c, other = (torch.zeros(100) for _ in range(4))
    state = {"a": a, "other": other, "c": c, "ab": TwoTensor(a, b), "bc": TwoTensor(b, c), "n": 1}
    split = qk.split_into_shards(state, max_shard_size=400)
    assert list(split.filename_to_tensors.values()) == [["a", "c", "ab", "bc"], ["other"]]
    assert split.metadata == {"total_size": 1600}


@given(st.lists(st.integers(1, 100), min_size=1, max_size=12))
def test_plain_tensors_split_as_huggingface_hub_splits_them(sizes):
    state = {str(at): torch.zeros(size) for at, size in enumerate(sizes)}
    state["tied"] = state["0"]
    ours = qk.split_into_shards(state, max_shard_size=400)
    theirs = huggingface_hub.split_torch_state_dict_into_shards(state, max_shard_size=400)
    assert vars(ours) == vars(theirs)


@pytest.mark.parametrize(
    ("size", "limit"),
    [("5GB", 5 * 10**9), ("200KB", 200_000), ("1.5 GiB", 3 << 29), (" 2mb ", 2 * 10**6), (64, 64)],
)
def test_sizes(size, limit):
    def sharded(total):
        sizes = {"a": 1, "b": total - 1}
        state = {k: torch.empty(n, dtype=torch.uint8, device="meta") for k, n in sizes.items()}
        return qk.split_into_shards(state, max_shard_size=size).is_sharded

    assert (sharded(limit), sharded(limit + 1)) == (False, True)


@pytest.mark.parametrize("size", ["", "GB", "5 parsecs", 0, -1, "-1GB", None, True])
def test_a_wrong_size_is_refused(size):
    with pytest.raises(qk.UsageError, match="not a size"):
        qk.split_into_shards({}, max_shard_size=size)
