"""Which component of its argument a node reads for one of its own."""

from kernfold.formula.loops import Index, Offset, combined, divided, flat
from kernfold.formula.node import Node, Shape
from kernfold.formula.tensors import Strides


def unbroadcast(index: Index, shape: Shape) -> Index:
    return tuple([at if length > 1 else 0 for at, length in zip(index[len(index) - len(shape) :], shape, strict=True)])


def strided_index(index: Index, strides: Strides) -> Index:
    return tuple(combined([(at, step)], start) for at, (start, step) in zip(index, strides, strict=True))


def _reshaped(index: Index, shape: Shape, source: Shape) -> Index:
    """Axes are matched in runs of equal size, so that only those that were merged need a division."""
    own = [(at, length) for at, length in zip(index, shape, strict=True) if length > 1]
    theirs = [axis for axis, length in enumerate(source) if length > 1]
    result: list[Offset] = [0] * len(source)
    while own:
        run, axes = [own.pop()], [theirs.pop()]
        size, source_size = run[0][1], source[axes[0]]
        while size != source_size:
            if size < source_size:
                run.insert(0, own.pop())
                size *= run[0][1]
            else:
                axes.append(theirs.pop())
                source_size *= source[axes[-1]]
        rest = flat(*zip(*run, strict=True))
        for axis in axes[:-1]:
            rest, result[axis] = divided(rest, source[axis])
        result[axes[-1]] = rest
    return tuple(result)


def viewed(view: Node, index: Index) -> Index:
    source = view.args[0].shape
    if view.op == "reshape":
        return _reshaped(index, view.shape, source)
    if view.op == "permute":
        return tuple(index[view.attr.index(axis)] for axis in range(len(source)))
    return strided_index(index, view.attr) if view.op == "slice" else unbroadcast(index, source)


def placements(node: Node) -> list[Strides]:
    """Where each argument of a `concat` or a `pad` lies in it."""
    if node.op == "pad":
        return [node.attr]
    places, start = [], 0
    for arg in node.args:
        places.append(tuple((start if axis == node.attr else 0, 1) for axis in range(len(node.shape))))
        start += arg.shape[node.attr]
    return places


def within(index: Index, strides: Strides, shape: Shape) -> Index | None:
    """The component at the fixed `index` of a part of `shape` that was placed by `strides`, if there is one."""
    inner = []
    for at, (start, step), length in zip(index, strides, shape, strict=True):
        assert isinstance(at, int)
        position, between = divmod(at - start, step)
        if between or not 0 <= position < length:
            return None
        inner.append(position)
    return tuple(inner)
