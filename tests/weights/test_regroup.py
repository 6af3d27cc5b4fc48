"""``as_matrix`` changes how a weight is cut into rows, and nothing that a writer may want."""

from dataclasses import replace

import pytest
import torch

from quantkeep.weights.description import Affine, Codes, Description, integers
from quantkeep.weights.kernels.reference import evaluate
from quantkeep.weights.regroup import as_matrix


def described(rows, columns, group, **more):
    data = torch.randint(16, (rows, columns), dtype=torch.uint8)
    scale, offset = torch.randn(2, rows, columns // group)

    def read(start, stop):
        codes, some = Codes(data[start:stop], integers(4)), slice(start, stop)
        return Affine(codes, (1, group), scale[some], torch.float32, offset=offset[some], **more)

    return Description(rows, columns, read)


@pytest.mark.parametrize("shape", [(12, 16), (6, 32), (8, 24), (5, 36), (48, 4)])
def test_any_rows_have_the_same_values_and_keep_their_offsets(shape):
    source = replace(described(12, 16, 8, divide=True), breaks=(5,))
    values = evaluate(source.read(0, 12)).flatten()[: shape[0] * shape[1]].view(shape)
    matrix = as_matrix(source, shape)
    assert (matrix.rows, matrix.columns, matrix.element, matrix.bits) == (*shape, "int", 4)
    for start in range(0, matrix.rows, matrix.step):
        rows = matrix.read(start, matrix.rows)
        assert rows.zero is None
        assert torch.equal(evaluate(rows), values[start:])


def test_the_group_index_stays():
    index = torch.randperm(16) // 4
    source = replace(described(12, 16, 4, group_index=index), breaks=(5,))
    rows = as_matrix(source, (12, 16)).read(2, 9)
    assert rows.group_index is index
    assert torch.equal(evaluate(rows), evaluate(source.read(2, 9)))
