"""From terms to a call of the runtime."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernfold import frameworks
from kernfold.formula.node import COL
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import Place
from kernfold.lazy import terms
from kernfold.lazy.layout import Layout
from kernfold.lazy.terms import Step, Term
from kernfold.lazy.translate import Request, Steps, translate
from kernfold.problem.problem import Extent, Problem
from kernfold.problem.reductions import LogSumExp


class Call(NamedTuple):
    place: Place
    problem: Problem
    extent: Extent
    operands: list[Any]
    gpu: int | None

    def run(self) -> Sequence[Any]:
        return self.place.fold(self.problem, self.extent, self.operands, self.gpu)


def _chosen_gpu(place: Place, device: object) -> int | None:
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", str(device))
    if match is None:
        raise ValueError(f"Unknown device {device!r}. Pass 'cpu', 'cuda' or one such as 'cuda:1'.")
    gpu = None if match[0] == "cpu" else int(match[1]) if match[1] else place.default_gpu()
    if place.gpu not in (None, gpu):
        raise ValueError(f"Cannot run on {device}: the arrays are {place}. Move them first, or leave `device` out.")
    return gpu


def _softmax_weights(term: Term, device: object, normalised: dict[Term, Term]) -> Term:
    """A softmax that is not simply multiplied by values takes a pass of its own to normalise."""
    # Both passes must round the score alike, or at a low temperature the weights would be far off.
    score, axis = terms.unary("exactly", term.args[0]), term.step[2]
    layout = score.layout.reduced(axis)
    request = Request(LogSumExp, axis, ("shift", "total"))
    residuals = prepare([score], score.layout, score.place, request, device, normalised).run()
    shift, total = (terms.array_term(*terms.as_array(array), layout) for array in residuals)
    weights = Term(("shifted_exp", term.dtype, None), (score, shift), term.layout, term.dtype, term.place)
    return Term(("div", term.dtype, None), (weights, total), term.layout, term.dtype, term.place)


def _flatten(formulas: Sequence[Term], device: object, normalised: dict[Term, Term]) -> tuple[Steps, list[Term]]:
    """The steps, breadth first, and the term of each."""
    order = list(formulas)
    positions = {term: position for position, term in enumerate(order)}
    steps: list[Step | int] = []
    for term in order:
        if term.step[0] == "softmax":
            if term not in normalised:
                normalised[term] = _softmax_weights(term, device, normalised)
            term = normalised[term]  # noqa: PLW2901
        steps.append(term.step)
        for arg in term.args:
            if arg not in positions:
                positions[arg] = len(order)
                order.append(arg)
            steps.append(positions[arg])
    return tuple(steps), order


def prepare(
    formulas: Sequence[Term],
    layout: Layout,
    place: Place | None,
    request: Request,
    device: object,
    normalised: dict[Term, Term] | None = None,
) -> Call:
    """`layout` gives the batch and pair axes that the formulas broadcast to. `normalised` holds softmaxes done."""
    place = place or NUMPY
    gpu = place.gpu if device is None else _chosen_gpu(place, device)
    steps, order = _flatten(formulas, device, {} if normalised is None else normalised)
    problem, sources = translate(steps, len(formulas), request)  # type: ignore[arg-type]
    leaves = [order[source] for source in sources]
    for slot in problem.array_slots:
        leaf = leaves[slot]
        if frameworks.inspect(leaf.held) != leaf.info:
            home, shape, dtype = leaf.info
            raise ValueError(
                f"An array that was {dtype} of shape {shape} ({home}) when the formula was built has changed its "
                "shape, dtype or device since. Build the formula again."
            )
    rows, cols = (layout.rows, layout.cols) if request.pair_axis == COL else (layout.cols, layout.rows)
    extent = Extent(layout.batch, rows, cols, tuple([leaf.layout.batch for leaf in leaves]))
    return Call(place, problem, extent, [leaf.held for leaf in leaves], gpu)
