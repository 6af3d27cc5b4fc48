"""Every width of the C kernel gives the bits that torch gives."""

import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings, strategies as st

from quantkeep.weights.description import E2M1, Affine, Codes, floats, integers
from quantkeep.weights.kernels import decode as kernel

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
WIDTHS = [width for width in (1, 8, 16) if width <= kernel.WIDTH]
PACKINGS = [
    {"table": integers(8, signed=True)},
    {"table": integers(8)},
    {"table": floats(torch.float8_e4m3fn)},
    {"table": floats(torch.float8_e5m2)},
    {"table": integers(6, bias=32), "shift": 1},
    {"table": integers(4), "shift": 4},
    {"table": integers(2), "shift": 6},
    {"table": integers(4, bias=8), "pairs": "low"},
    {"table": E2M1 / 7, "pairs": "high"},
]


def test_the_kernel_was_built():
    assert WIDTHS


def decoded(affine, dtype, width):
    out = torch.full(affine.codes.shape, 7, dtype=dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "WIDTH", width)
        kernel.decode_into(affine, out)
    # Torch's own NaNs differ between its scalar and vector paths.
    return out.masked_fill(out.isnan(), 12345).view(torch.uint8)


@settings(max_examples=400)
@given(
    packing=st.sampled_from(PACKINGS),
    shape=st.tuples(st.integers(1, 5), st.integers(1, 100)),
    block=st.tuples(st.integers(1, 3), st.sampled_from([1, 7, 16, 32, 33, 64, 1000])),
    dtypes=st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
    steps=st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
    exponent=st.sampled_from([-40, -7, -5, -2, 0, 3, 36]),
    seed=st.integers(0, 1000),
)
def test_all_ways_agree(packing, shape, block, dtypes, steps, exponent, seed):
    torch.manual_seed(seed)
    codes = Codes(torch.randint(256, (shape[0], shape[1] + 3), dtype=torch.uint8)[:, 3:], **packing)
    grid = [-(-size // step) for size, step in zip(codes.shape, block, strict=True)]
    scale, zero, offset = torch.randn(3, *grid)
    affine = Affine(
        codes,
        block,
        scale * 10.0**exponent,
        dtypes[0],
        zero=zero if steps[0] else None,
        offset=offset * 10.0**exponent if steps[1] else None,
        divide=steps[2],
        post=1 / 127 if steps[3] else None,
    )
    expected = decoded(affine, dtypes[1], 0)
    for width in WIDTHS:
        assert torch.equal(decoded(affine, dtypes[1], width), expected), width


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("wide", [16, 32, 64, 128])
@pytest.mark.parametrize("compute", DTYPES)
def test_whole_blocks_with_scales_that_repeat_collide_or_are_no_numbers(packing, wide, compute):
    """The kernel has loops of their own for these, and remembers levels by a scale's high bits."""
    torch.manual_seed(0)
    codes = Codes(torch.randint(256, (24, 1024), dtype=torch.uint8), **packing)
    near = torch.tensor([1, 1.001, 256, 2**-8, -1, 0, -0.0, 1e-40, 3e38, torch.inf, torch.nan])
    choices = torch.cat([near, torch.randn(40)])
    scale, zero = choices[torch.randint(len(choices), (2, 24, codes.shape[1] // wide))]
    for grids in ({}, {"zero": zero}, {"zero": torch.randint_like(zero, -8, 8).char()}):
        affine = Affine(codes, (1, wide), scale, compute, **grids)
        for dtype in DTYPES:
            expected = decoded(affine, dtype, 0)
            for width in WIDTHS:
                assert torch.equal(decoded(affine, dtype, width), expected), (dtype, width)


def test_a_grid_that_is_too_small_never_reaches_the_kernel():
    codes = Codes(torch.zeros(4, 64, dtype=torch.uint8), integers(8))
    with pytest.raises(RuntimeError, match="size"):
        kernel.decode_into(
            Affine(codes, (1, 16), torch.ones(4, 3), torch.float32), torch.empty(4, 64)
        )


def test_the_compiler_is_asked_only_for_features_that_gcc_10_knows():
    source = Path(kernel.__file__).with_name("_kernel.c").read_text()
    assert set(re.findall(r'__builtin_cpu_supports\("(\w+)"\)', source)) <= {"avx2", "avx512f"}
