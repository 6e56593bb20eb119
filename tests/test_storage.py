"""Operands in types that exist in memory alone, read bit pattern by bit pattern."""

import pytest
import torch

from kernfold import frameworks
from kernfold.formula import node as graph
from kernfold.formula.node import COL, ROW
from kernfold.problem.problem import Extent, pose
from kernfold.problem.reductions import Dense

WIDER = dict.fromkeys(["int8", "uint8", "int16", "uint16"], "int32")
WIDER |= {"float16": "float32", "bfloat16": "float32", "uint32": "int64"}


@pytest.mark.parametrize("axis", [ROW, COL])
@pytest.mark.parametrize("stored", WIDER)
def test_every_bit_pattern_is_read_exactly(stored, axis, device):
    data = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(getattr(torch, stored))
    expected = data.to(getattr(torch, WIDER[stored]))
    problem, _ = pose([Dense((graph.array(0, (axis,), (), WIDER[stored], stored),))])
    extent = Extent((), *((len(data), 1) if axis == ROW else (1, len(data))), ((),))
    place = frameworks.inspect(expected.to(device))[0]
    (result,) = place.fold(problem, extent, [data.to(device)], place.gpu)
    torch.testing.assert_close(result.cpu().ravel(), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(result.cpu().ravel().signbit(), expected.signbit())
