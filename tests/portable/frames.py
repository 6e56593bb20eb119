"""A formula whose kernel needs more than a page of stack, and how such a kernel must claim it."""

import re

import kernfold as kf

from .dense import random, softmax

PAGE = 4096
# A step down the stack on x86-64 or Arm, and the store there that follows it, after the test of a loop on Arm.
_STEPS = re.compile(
    r"(?:subq\s+\$(\d+), %rsp|sub\s+sp, sp, #(\d+)(, lsl #12)?)\b.*\n"
    r"(\s+movq\s+\$0, \(%rsp\)|(?:\s+cmp.*\n.*\n)?\s+(?:str|ldr)\s+xzr, \[sp\])?"
)


def spilling():
    """Lazy and dense. The 60 weights of a softmax are all alive at once, and so are their sums."""
    x, y = random(2, 37, 60), random(50, seed=1)
    lazy = sum(((kf.rows(part) + 1) * kf.cols(y)[..., None]).softmax(-1) for part in x)
    return lazy, softmax((x[:, :, None] + 1) * y[:, None], -1).sum(0)


def assert_probes_each_page(assembly):
    """Windows ends a process that steps over the page which guards its stack."""
    steps = [(int(a or b) * (PAGE if by_pages else 1), probe) for a, b, by_pages, probe in _STEPS.findall(assembly)]
    assert any(size > PAGE - 128 for size, _ in steps), steps
    assert all(size < PAGE or (size == PAGE and probe) for size, probe in steps), steps
