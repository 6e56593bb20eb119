"""What a problem packs for the tensor cores, and the sweeps over the columns in which it uses that."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Final, NamedTuple

from kernfold.formula import node as graph
from kernfold.formula.dtypes import FLOAT64, FLOATS, HALVES, INT64, ITEMSIZE
from kernfold.formula.enclosure import RULES
from kernfold.formula.node import COL, ROW, Node
from kernfold.formula.scalars import scalarise
from kernfold.problem.matrix_form import Contraction, WideSum, matrix_form
from kernfold.problem.problem import Problem, formulas_of
from kernfold.problem.reductions import Dense, LogSumExp, Reduction, Selection, SoftmaxSum, Sum
from kernfold.schedule.body import Body, body_of, flat, words
from kernfold.schedule.tensor_cores import hazards
from kernfold.schedule.tensor_cores.sheets import GROUP, SLAB_BYTES, Format, Scalars, Sheet, Sheets

# The components of a wide sum that one sweep takes, in 32-bit words.
_PANEL_WORDS: Final = 64
# A longer contraction would lose digits in its plain sum of chains.
_LONGEST_CONTRACTION: Final = 1 << 15
# Of what is left of the formula. A lane repeats its code for 32 pairs, and holds several rows and columns.
_LONGEST_FORMULA: Final = 160
_MOST_WORDS: Final = 24
_MOST_CONTRACTIONS: Final = 4


class Note(Enum):
    """What is kept of a point beside its components."""

    SCALE = auto()  # that it was divided by
    SIZE = auto()  # its squared norm for a distance, and a bound on its norm for a dot product
    LOSS = auto()  # a smaller dot product of scaled points may miss digits of this one's small components
    OFFSET = auto()  # its dot product with its mean


class Packed(NamedTuple):
    """A contraction. In what is left of the formula, the `leaf` stands for its value."""

    contraction: Contraction
    format: Format
    leaf: Node
    points: dict[int, Sheet]  # of each side, with a section for each slab
    centre: Sheet | None
    notes: dict[int, list[Note]]

    @property
    def slabs(self) -> int:
        return self.points[ROW].sections


class PackedSum(NamedTuple):
    """A wide sum. Its sheet has a section for each panel of components. Each group has `planes` parts of those."""

    position: int  # among the reductions
    term: WideSum
    is_softmax: bool
    panel: int
    planes: int
    values: Sheet
    centre: Sheet | None


class Sweep(NamedTuple):
    """`body` has the `narrow` reductions; then the weight, and any score, of the `wide` one; then the `hazards`."""

    contractions: list[Packed]
    narrow: list[int]
    wide: PackedSum | None
    body: Body
    hazards: hazards.Hazards

    def formula(self, place: int) -> Node:
        return self.body.fast[place][0][0]


class Study(NamedTuple):
    sheets: Sheets
    contractions: list[Packed]
    sweeps: list[Sweep]
    scalars: dict[int, Scalars]  # of each side
    selects: bool


def _format(contraction: Contraction, is_rough: bool) -> Format:
    if contraction.node.dtype == FLOAT64:
        return Format.DOUBLE
    stored = {node.attr[2] if node.size > 1 and not divides else None for node, divides in contraction.factors}
    if not contraction.difference and len(contraction.factors) == 2 and len(stored) == 1 and stored <= HALVES:
        return Format.BFLOAT16 if "bfloat16" in stored else Format.FLOAT16
    return Format.ROUNDED if is_rough else Format.SPLIT


def _planes(term: WideSum, is_fast: bool) -> int:
    """float64 has a plane for each 8 columns, and float32 one for each bfloat16 part."""
    if term.weight.dtype == FLOAT64:
        return GROUP // 8
    stored = [None if divides else node.attr[2] for node, divides in term.factors if node.depends == COL]
    return 1 if is_fast or stored == ["bfloat16"] else 2 if stored == ["float16"] else 3


def _reading(formulas: Sequence[Node], leaves: dict[Node, Node]) -> list[Node]:
    new = {node: graph.reshape(leaf, node.shape) for node, leaf in leaves.items()}
    for node in graph.walk(formulas, lambda node: node not in leaves):
        new[node] = graph.make(
            node.op, [new[arg] for arg in node.args], node.attr, node.shape, node.dtype, node.depends
        )
    return [new[formula] for formula in formulas]


class _Planner:
    def __init__(self, problem: Problem, contractions: Sequence[Contraction], is_fast: bool) -> None:
        self._problem, self._is_fast, self.sheets = problem, is_fast, Sheets()
        self.selects = isinstance(problem.reductions[0], Selection)
        self._centres: dict[Node, Sheet] = {}
        self._leaves = {
            each.node: graph.array(slot, (ROW, COL), (), each.node.dtype)
            for slot, each in enumerate(contractions, start=len(problem.operands))
        }
        self._contractions = {self._leaves[each.node]: each for each in contractions}
        self.packed: dict[Node, Packed] = {}

    def _centre(self, columns: Node) -> Sheet:
        if columns not in self._centres:
            self._centres[columns] = self.sheets.new(0, -(-columns.size * ITEMSIZE[columns.dtype] // 8) * 8)
        return self._centres[columns]

    def _packed(self, leaf: Node) -> Packed:
        if leaf not in self.packed:
            contraction = self._contractions[leaf]
            form, difference = _format(contraction, self._is_fast or self.selects), contraction.difference
            slabs = -(-contraction.width // form.slab)
            # Long ones go two at a time.
            slabs += slabs % 2 * (slabs > 8)
            points = {side: self.sheets.new(side, SLAB_BYTES, slabs) for side in (ROW, COL)}
            notes = [Note.SIZE, *[Note.SCALE] * form.is_scaled]
            notes += [Note.LOSS] * (form.is_scaled and not difference and not self.selects)
            own = {side: list(notes) for side in (ROW, COL)}
            if contraction.mean:
                own[contraction.mean.depends].append(Note.OFFSET)
            centre = self._centre(difference.col) if difference else None
            self.packed[leaf] = Packed(contraction, form, scalarise([leaf])[0][0], points, centre, own)
        return self.packed[leaf]

    def _packed_sum(self, position: int, term: WideSum) -> PackedSum:
        widest = _PANEL_WORDS // words([term.weight])
        panels = -(-term.width // widest)
        panel, planes = -(-term.width // (8 * panels)) * 8, _planes(term, self._is_fast)
        values = self.sheets.new(COL, planes * panel * SLAB_BYTES // GROUP, panels)
        centre = self._centre(term.difference.col) if term.difference else None
        is_softmax = isinstance(self._problem.reductions[position], SoftmaxSum)
        return PackedSum(position, term, is_softmax, panel, planes, values, centre)

    def sweep(self, narrow: list[int], wide: tuple[int, WideSum] | None) -> Sweep:
        # The owner of a row applies the factor of its sum.
        reductions = [self._problem.reductions[at] for at in narrow]
        reductions = [each.over(each.formulas[:1]) if isinstance(each, Sum) else each for each in reductions]
        packed_sum = wide and self._packed_sum(*wide)
        if packed_sum:
            reductions.append(LogSumExp((packed_sum.term.weight,)))
            if packed_sum.is_softmax:
                softmax = self._problem.reductions[packed_sum.position]
                reductions.append(LogSumExp(softmax.formulas[:1], softmax.keep))
        reductions = [each.over(_reading(each.formulas, self._leaves)) for each in reductions]
        nodes = graph.walk(formulas_of(reductions))
        leaves = [node for node in nodes if node in self._contractions]
        found = hazards.Hazards() if self.selects else hazards.find(reductions, leaves)
        watched: list[Reduction] = [*(LogSumExp((each,)) for each in found.scores), *(Dense((e,)) for e in found.steps)]
        return Sweep([*map(self._packed, leaves)], narrow, packed_sum, Body(reductions + watched), found)


def _scalar_keys(sweeps: Sequence[Sweep], side: int) -> Iterator[tuple[Hashable, str]]:
    for sweep in sweeps:
        for packed in sweep.contractions:
            yield from (((packed.leaf, note), packed.leaf.dtype) for note in packed.notes[side])
        if side == COL:
            yield from ((node, node.dtype) for node in sweep.body.columns.values)


def _has_bounds(roots: Sequence[Node], leaves: Sequence[Node]) -> bool:
    return all(node.op in RULES for node in hazards.above(roots, leaves) if node.args)


def _fits(sweep: Sweep, selects: bool) -> bool:
    body, leaves = sweep.body, [packed.leaf for packed in sweep.contractions]
    if body.has_loops or body.is_long or body.code_size > _LONGEST_FORMULA or len(leaves) > _MOST_CONTRACTIONS:
        return False
    results = sum(words(inputs[-1]) for inputs in body.fast[: len(sweep.narrow)])
    bounded = flat(body.fast) if selects else flat(body.fast[len(body.fast) - len(sweep.hazards.steps) :])
    return max(body.row_words, words(body.columns.values), results) <= _MOST_WORDS and _has_bounds(bounded, leaves)


def _suits(problem: Problem, wide_sums: Sequence[Sequence[WideSum]]) -> bool:
    first, *others = problem.reductions
    if problem.numbers_pairs or body_of(problem).is_long:
        return False
    if isinstance(first, Selection):
        return not others and first.formulas[0].size == 1 and first.formulas[0].dtype in FLOATS
    # The derivative of a selection has so few terms that a sum of differences could not be trusted.
    reads_picks = any(leaf.dtype == INT64 and leaf.op == "array" for leaf in problem.leaves)
    if reads_picks and any(each.difference for terms in wide_sums for each in terms):
        return False
    return not any(isinstance(each, Dense | Selection) for each in problem.reductions)


@lru_cache(maxsize=256)
def study(problem: Problem, is_fast: bool) -> Study | None:
    """None if the problem is narrow, or wide in some other way."""
    form = matrix_form(problem)
    if not (form and _suits(problem, form.wide_sums)):
        return None
    if any(each.width > _LONGEST_CONTRACTION for each in form.contractions):
        return None
    planner = _Planner(problem, form.contractions, is_fast)
    narrow = [at for at, terms in enumerate(form.wide_sums) if not terms]
    wide = [(at, term) for at, terms in enumerate(form.wide_sums) for term in terms]
    # Narrow reductions join the first sweep, unless each of its many panels would repeat them.
    stand_apart = narrow and (not wide or wide[0][1].width > 2 * _PANEL_WORDS)
    terms = [None, *wide] if stand_apart else wide
    sweeps = [planner.sweep([] if number else narrow, each) for number, each in enumerate(terms)]
    if not all(_fits(sweep, planner.selects) for sweep in sweeps):
        return None
    scalars = {side: planner.sheets.new_scalars(side, dict(_scalar_keys(sweeps, side))) for side in (ROW, COL)}
    return Study(planner.sheets, [*planner.packed.values()], sweeps, scalars, planner.selects)
