import enum
import math
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given, settings, strategies as st
from torch.testing._internal.two_tensor import TwoTensor

import quantkeep as qk
from tests.support import digest, files_of


def roundtrip(state, path="saved", trusted=(), **options):
    qk.save(state, path, durable=False, **options)
    return qk.load_state_dict(path, trusted=trusted)


def digests(state):
    return [(key, digest(tensor)) for key, tensor in state.items()]


def reference_stores(dtype):
    try:
        safetensors.torch.save({"w": torch.zeros(2, 16, dtype=torch.uint8).view(dtype)})
    except Exception:
        return False
    return True


ALL_DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)


@pytest.mark.parametrize("dtype", filter(reference_stores, ALL_DTYPES), ids=str)
def test_every_dtype_that_safetensors_stores(dtype):
    tensor = torch.randint(2 if dtype is torch.bool else 256, (6, 40), dtype=torch.uint8).view(
        dtype
    )
    state = {"whole": tensor, "empty": tensor[:0], "odd": tensor.clone()[0, :3]}
    state |= {"transposed": tensor.clone().t(), "strided": tensor.clone()[::2, 1:]}
    if dtype is not torch.float4_e2m1fn_x2:
        state["scalar"] = tensor.clone()[0, 0]
    assert digests(roundtrip(state, "w.safetensors")) == digests(state)

    safetensors.torch.save_file({"whole": tensor}, "reference.safetensors")
    assert digest(qk.load_state_dict("reference.safetensors")["whole"]) == digest(tensor)
    with safetensors.safe_open("w.safetensors", "pt") as file:
        assert digest(file.get_tensor("whole")) == digest(tensor)


def test_large_strided_and_lazily_conjugated_tensors():
    number = torch.randn(5, dtype=torch.complex64)
    state = {
        "transposed": torch.randn(3000, 1000).t(),
        "one_long_row": torch.randn(1, 5_000_000)[:, ::2],
        "expanded": torch.randn(3, 1).expand(3, 5),
        "number": number,
        "conjugate": number.conj(),
        "negated": number.conj().imag,
    }
    loaded = roundtrip(state)
    assert digests(loaded) == digests(state)
    assert loaded["transposed"].stride() == state["transposed"].stride()


WINDOWS = st.tuples(st.integers(0, 7), st.integers(1, 8), st.integers(1, 3), st.booleans())


@settings(max_examples=60)
@given(st.lists(WINDOWS, min_size=2, max_size=5))
def test_a_write_through_one_view_reaches_the_same_others_after_a_restore(windows):
    base = torch.arange(64, dtype=torch.int32).view(8, 8).clone()
    state = {}
    for at, (start, length, step, as_bytes) in enumerate(windows):
        window = base[start : start + length, ::step]
        state[str(at)] = base.view(torch.uint8)[start, length:] if as_bytes else window.t()
    loaded = roundtrip(state, max_shard_size=32)
    for key in state:
        assert digests(loaded) == digests(state)
        state[key] += 1
        loaded[key] += 1
    assert digests(loaded) == digests(state)


def test_ties_are_stored_once():
    weight = torch.randn(100, 100)
    loaded = roundtrip({"a": weight, "b": weight, "c": weight.detach()})
    assert loaded["a"] is loaded["b"]
    assert loaded["c"].data_ptr() == loaded["a"].data_ptr()
    assert qk.verify("saved").nbytes == weight.nbytes


def test_a_small_slice_does_not_store_its_whole_storage():
    qk.save({"row": torch.zeros(1000, 10)[3]}, "saved")
    assert qk.verify("saved").nbytes == 40


ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**130), 2**130),
    st.floats(allow_nan=False),
    st.text(),
    st.binary(),
    st.complex_numbers(allow_nan=False),
    st.sampled_from([torch.qint8, torch.Size([2]), torch.device("cpu"), torch.per_tensor_affine]),
)
VALUES = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(ATOMS, inner),
        st.dictionaries(st.text(), inner).map(OrderedDict),
    ),
    max_leaves=10,
)


@given(st.dictionaries(st.text() | st.just("__metadata__"), VALUES, max_size=3))
def test_plain_values_keep_their_types(state):
    assert repr(roundtrip(state)) == repr(state)


def test_other_values():
    state = {"nan": math.nan, "set": {1, "a"}, "counter": Counter([3, 3]), "half": np.float16(0.5)}
    state |= {"array": np.arange(6, dtype=np.uint32).reshape(2, 3), "__metadata__": torch.ones(1)}
    loaded = roundtrip(state)
    # A set prints in an order that depends on the process's hash seed.
    assert (type(loaded["set"]), loaded.pop("set")) == (set, state.pop("set"))
    assert repr(loaded) == repr(state)


def test_torchs_own_quantized_tensors_and_state_dict_metadata():
    weight, scales = torch.randn(4, 6), torch.rand(4) + 0.1
    state = OrderedDict(
        tensor=torch.quantize_per_tensor(weight, 0.1, 3, torch.quint8),
        channel=torch.quantize_per_channel(weight, scales, torch.arange(4), 0, torch.qint8),
        nibbles=torch.quantize_per_channel(weight, scales, scales, 0, torch.quint4x2),
    )
    state._metadata = {"": {"version": 3}}
    loaded = roundtrip(state)
    assert digests(loaded) == digests(state)
    assert loaded._metadata == state._metadata


class Mode(enum.Enum):
    FAST = 1


class Pair(NamedTuple):
    mode: Mode
    dtype: torch.dtype


@dataclass(frozen=True)
class Recipe:
    pair: Pair


class Boxed(torch.Tensor):
    def __new__(cls, inner, recipe):
        boxed = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        boxed.inner, boxed.recipe = inner, recipe
        return boxed

    def __tensor_flatten__(self):
        return ["inner"], self.recipe

    @staticmethod
    def __tensor_unflatten__(parts, recipe, shape, strides):
        return Boxed(parts["inner"], recipe)

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


def test_an_unknown_nested_subclass_loads_only_when_all_of_it_is_trusted():
    boxed = Boxed(TwoTensor(torch.ones(3), torch.zeros(3)), Recipe(Pair(Mode.FAST, torch.int4)))
    with pytest.raises(qk.UntrustedError, match=r"Mode.*Pair.*Recipe.*TwoTensor.*trusted="):
        roundtrip({"w": boxed}, trusted=[Boxed])
    loaded = qk.load_state_dict("saved", trusted=[Boxed, TwoTensor, Recipe, Pair, Mode])["w"]
    assert (digest(loaded), loaded.recipe) == (digest(boxed), boxed.recipe)
    with pytest.raises(qk.UsageError, match="class objects"):
        qk.load_state_dict("saved", trusted=["Boxed"])


def test_part_names_do_not_collide_with_keys():
    state = {"w": TwoTensor(torch.ones(2), torch.zeros(2)), "w.a": torch.full((2,), 5.0)}
    assert digests(roundtrip(state, trusted=[TwoTensor])) == digests(state)


class Opaque(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.empty(2, device="meta"), "meta tensor"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.zeros(2, dtype=torch.complex128), "complex128"),
        (torch.zeros(2).as_subclass(Opaque), "Opaque, which no adapter covers"),
        ([len], "without pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_stored_is_named_before_anything_is_written(value, cause):
    qk.save({"w": torch.ones(1)}, "saved")
    before = files_of("saved")
    with pytest.raises(qk.UnsupportedError, match=cause) as caught:
        qk.save({"fine": torch.ones(1), "bad": value}, "saved")
    assert "'bad" in str(caught.value)
    assert files_of("saved") == before


def test_progress_reaches_the_total():
    calls, state = [], {"w": torch.zeros(5 << 20)}
    qk.save(state, "saved", progress=lambda *counts: calls.append(counts))
    assert len(calls) > 1
    assert calls[-1] == (state["w"].nbytes, state["w"].nbytes)


def test_an_empty_state_dict():
    assert roundtrip({}) == {}
    assert qk.load_extra("saved") == {}
