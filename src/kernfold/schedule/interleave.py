"""The pass that gives each lane several rows, so that they share column loads and hide each other's latency."""

from collections.abc import Iterator, Sequence

from kernfold.schedule.ir import Do, Loop, Ref, Statement, When, defined_in

_BY_LANE = ("lane", "load_lanes", "store_lanes")


def _copied(body: list[Statement], copies: Sequence[int], lanes: int, private: frozenset[Ref]) -> Iterator[Statement]:
    """`private` holds the uniform values that each copy has to itself, because its branch is its own."""

    def of(ref: Ref, copy: int) -> Ref:
        return Ref(f"{ref.name}_{copy}", ref.dtype, ref.varying) if ref.varying or ref in private else ref

    first = copies[0]
    for statement in body:
        if isinstance(statement, Loop):
            bounds = (of(ref, first) for ref in (statement.index, statement.start, statement.stop))
            index, start, stop = bounds
            inner = list(_copied(statement.body, copies, lanes, private))
            yield Loop(index, start, stop, statement.step, statement.unroll, inner, statement.is_long)
        elif isinstance(statement, When):
            apart = statement.condition.varying
            own = private | defined_in(statement.body) if apart else private
            for group in [[copy] for copy in copies] if apart else [copies]:
                inner = list(_copied(statement.body, group, lanes, own))
                yield When(of(statement.condition, group[0]), inner, statement.is_segment, statement.is_rare)
        elif statement.op in ("on_all_rows", "on_any_row", "middle_on_rows"):
            yield Do(statement.op, tuple(of(statement.args[0], copy) for copy in copies), statement.result)
        else:
            op, args, result, attr = statement.op, statement.args, statement.result, statement.attr
            varying = result.varying if result else op in _BY_LANE or any(arg.varying for arg in args)
            for copy in copies if varying else [first]:
                shifted = attr + copy * lanes if op in _BY_LANE else attr
                yield Do(op, tuple([of(arg, copy) for arg in args]), result and of(result, copy), shifted)


def interleave(body: list[Statement], copies: int, lanes: int) -> list[Statement]:
    """Turn code for `copies * lanes` lanes into code for `lanes`, repeating each varying operation."""
    return body if copies == 1 else list(_copied(body, range(copies), lanes, frozenset()))
