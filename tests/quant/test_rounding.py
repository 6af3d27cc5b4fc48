"""Every width of the C kernel rounds to the codes that torch rounds to."""

import pytest
import torch
from hypothesis import given, settings, strategies as st

import quantkeep as qk
from quantkeep.quant.packed import parts_of
from quantkeep.quant.packing import pack
from quantkeep.weights.kernels import decode as kernel
from quantkeep.weights.schemes import NF4_MIDPOINTS, SCHEMES, Grids, find_scheme
from tests.support import digest

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
WIDTHS = [width for width in (1, 8, 16) if width <= kernel.WIDTH]


def parts_at(width, weight, scheme, transposed=False, grids=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "WIDTH", width)
        return [*map(digest, parts_of(pack(weight, scheme, transposed, "weight", grids)))]


def assert_all_agree(*arguments):
    expected = parts_at(0, *arguments)
    assert [parts_at(width, *arguments) for width in WIDTHS] == [expected] * max(1, len(WIDTHS))


@settings(max_examples=300)
@given(
    name=st.sampled_from(sorted(SCHEMES)),
    group_size=st.sampled_from([None, -1, 1, 7, 32, 1500]),
    shape=st.tuples(st.integers(1, 9), st.sampled_from([1, 15, 64, 97, 2100])),
    dtype=st.sampled_from(DTYPES),
    exponent=st.sampled_from([-42, -37, -7, -2, 0, 4, 37]),
    kind=st.sampled_from(["any", "positive", "negative", "sparse", "zeros"]),
    transposed=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_all_ways_agree(name, group_size, shape, dtype, exponent, kind, transposed, seed):
    torch.manual_seed(seed)
    values, limit = torch.randn(shape) * 10.0**exponent, torch.finfo(dtype).max
    weight = {
        "any": values,
        "positive": values.abs(),
        "negative": -values.abs(),
        "sparse": values * (torch.rand(shape) < 0.05),
        "zeros": values * 0,
    }[kind]
    scheme = find_scheme(name, None if SCHEMES[name].has_own_groups else group_size)
    assert_all_agree(weight.clamp(-limit, limit).to(dtype), scheme, transposed)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["int8", "int4", "fp8", "nf4", "mxfp4"])
def test_every_16_bit_value_and_its_neighbours_round_alike(name, dtype):
    """Under a scale of one these hold every tie, and values far past the range."""
    patterns = torch.arange(-(2**15), 2**15).short()
    values = [patterns.view(torch.bfloat16), patterns.view(torch.float16), NF4_MIDPOINTS]
    values = torch.cat([x.float() for x in values])
    values = torch.cat([values, values.nextafter(values * 2), values.nextafter(values / 2)])
    weight = values.to(dtype).nan_to_num(0)[None]
    one = torch.tensor([[127]], dtype=torch.uint8) if name == "mxfp4" else weight.new_ones(1, 1)
    zero = torch.tensor([[-3]], dtype=torch.int8) if name == "int4" else None
    assert_all_agree(weight, SCHEMES[name], False, Grids(one, zero))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_weight_of_several_runs(name):
    torch.manual_seed(0)
    assert_all_agree(torch.randn(600, 2048).bfloat16(), SCHEMES[name])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_one_value_that_is_not_finite_is_refused(value, dtype):
    weight = torch.ones(3, 200, dtype=dtype)
    weight[2, 133] = value
    for scheme in SCHEMES.values():
        for width in (0, *WIDTHS):
            with pytest.raises(qk.UnsupportedError, match="NaN or infinite"):
                parts_at(width, weight, scheme)
