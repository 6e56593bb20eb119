"""The reductions of a LazyTensor, which complete the class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Final

from kernfold.keops._core import frames
from kernfold.keops._core.arrays import Array
from kernfold.keops._core.frames import Frame
from kernfold.keops._core.nodes import COLS, COMPLEX, PARAMETER, ROWS, SYMBOLIC, Node, Variable, lifted
from kernfold.keops._core.operations import OPS
from kernfold.keops._core.options import DEFAULTS, Options
from kernfold.keops._core.solving import UNKNOWN, in_the_unknown
from kernfold.keops._core.tasks import SOLVE, task_for, with_options
from kernfold.keops._core.tensor import storage
from kernfold.keops._core.tensor.algebra import Algebra, Method, unary

_MULT: Final = OPS["Mult"]


def _along_pairs(name: str) -> Method:
    def method(self: GenericLazyTensor, axis: int | None = None, dim: int | None = None, **kwargs: Any) -> Any:
        return self.reduction(name, axis=axis, dim=dim, **kwargs)

    return method


def _along_any_axis(name: str) -> Method:
    within = unary(name, is_scalar=True)

    def method(self: GenericLazyTensor, axis: int = -1, dim: int | None = None, **kwargs: Any) -> Any:
        axis = axis if dim is None else dim
        if axis == -1 or axis == len(self._frame.batch) + 2:
            return within(self)
        return self.reduction(name, axis=axis, **kwargs)

    return method


def _smallest(name: str) -> Method:
    def method(self: GenericLazyTensor, K: int, axis: int | None = None, dim: int | None = None, **kwargs: Any) -> Any:
        return self.reduction(name, opt_arg=K, axis=axis, dim=dim, **kwargs)

    return method


class GenericLazyTensor(Algebra):
    """A formula of shape (batch axes, M, N, D), computed when it is reduced over i or over j.

    `x` is an array of shape (..., M, 1, D), (..., 1, N, D) or (..., 1, 1, D); a 2-D array with `axis` 0 for i or 1 for
    j; a 1-D array, list or number; or (position, size, category) for an array that is given later.
    """

    _options: Options = DEFAULTS
    _held: list[Node]

    sum, sum_reduction = _along_any_axis("Sum"), _along_pairs("Sum")
    min, min_reduction = _along_any_axis("Min"), _along_pairs("Min")
    max, max_reduction = _along_any_axis("Max"), _along_pairs("Max")
    argmin, argmin_reduction = _along_any_axis("ArgMin"), _along_pairs("ArgMin")
    argmax, argmax_reduction = _along_any_axis("ArgMax"), _along_pairs("ArgMax")
    min_argmin = min_argmin_reduction = _along_pairs("Min_ArgMin")
    max_argmax = max_argmax_reduction = _along_pairs("Max_ArgMax")
    Kmin = Kmin_reduction = _smallest("KMin")
    argKmin = argKmin_reduction = _smallest("ArgKMin")  # noqa: N815
    Kmin_argKmin = Kmin_argKmin_reduction = _smallest("KMin_ArgKMin")

    def logsumexp(self, axis: int | None = None, dim: int | None = None, weight: Any = None, **kwargs: Any) -> Any:
        """`log(sum(weight * exp(self)))`, without overflow."""
        weighted = {} if weight is None else {"other": weight}
        return self.reduction("LogSumExp", axis=axis, dim=dim, **weighted, **kwargs)

    def sumsoftmaxweight(self, weight: Any, axis: int | None = None, dim: int | None = None, **kwargs: Any) -> Any:
        """The average of `weight` under the softmax of this scalar."""
        return self.reduction("SumSoftMaxWeight", weight, None, axis, dim, **kwargs)

    logsumexp_reduction, sumsoftmaxweight_reduction = logsumexp, sumsoftmaxweight

    def reduction(
        self,
        reduction_op: str,
        other: Any = None,
        opt_arg: int | None = None,
        axis: int | None = None,
        dim: int | None = None,
        call: bool = True,
        **kwargs: Any,
    ) -> Any:
        """A reduction by its name in Genred, with the weight `other`. It is deferred unless it has all its arrays."""
        joint, roots = self, [self._node]
        if other is not None:
            joint, (weight,) = self._joined([other])
            roots.append(lifted(weight))
        axis, first = axis if dim is None else dim, len(joint._frame.batch)
        if axis != first and axis != first + 1:
            raise ValueError(
                f"Cannot reduce a LazyTensor of shape {joint._shape} along axis {axis}. "
                f"Pass axis={first} to reduce over i, or axis={first + 1} over j."
            )
        return joint._done(reduction_op, roots, int(axis != first), opt_arg, kwargs, call)

    def _chosen(self, given: Mapping[str, Any], name: str) -> Options:
        options = self._options
        if self.ranges is not None or self.backend is not None:
            options = options._replace(ranges=self.ranges, backend=self.backend or "auto")
        return with_options(options, given, name) if given else options

    def _done(self, name: str, roots: list[Node], axis: int, k: Any, given: Mapping[str, Any], call: bool) -> Any:
        options = self._chosen(given, name)
        task, held = task_for(name, roots, axis, k)
        if call and self._frame.gpu is not None and not task.takes_arguments:
            return task.run(self._arrays, self._frame, held, (), options)
        deferred = self._with(roots[0], self._frame)
        del deferred._node
        deferred._task, deferred._held, deferred._roots = task, held, roots
        deferred._options, deferred.ranges, deferred.backend = (
            options._replace(ranges=None),
            options.ranges,
            options.backend,
        )
        return deferred

    def __call__(self, *args: Array, **kwargs: Any) -> Any:
        """Runs a deferred reduction on the arrays of its symbolic variables. Options hold for this call alone."""
        if self._task is None:
            raise ValueError("Only a reduction or a solve can be called. Reduce this LazyTensor first.")
        return self._task.run(self._arrays, self._frame, self._held, args, self._chosen(kwargs, self._task.name))

    def __matmul__(self, v: Array, **kwargs: Any) -> Any:
        """The product with an array of shape (N,) or (..., N, E)."""
        if not self._arrays.holds(v):
            raise self._arrays.refusal(v, "The second factor of K @ v")
        if self._node.dim != 1 or not (rank := v.ndim):
            raise ValueError(
                f"Cannot take the matrix product of shapes {self.shape} and {tuple(v.shape)}. "
                "The LazyTensor must be a scalar for each pair, and the array must have an axis."
            )
        values, frame = self._points(v if rank > 1 else v[:, None], COLS)
        if self._frame.cols not in (None, frame.cols):
            raise ValueError(f"Cannot take the matrix product of shapes {self.shape} and {tuple(v.shape)}.")
        node = Node(_MULT, (self._node, values), (), values.dim, self._node.flags | values.flags)
        result = self._with(node, frames.joined(self._frame, frame))._done("Sum", [node], COLS, None, kwargs, True)
        return result if rank > 1 or isinstance(result, GenericLazyTensor) else result[..., 0]

    def _points(self, array: Array, category: int) -> tuple[Variable, Frame]:
        """For an array of shape (batch axes, points, size)."""
        arrays, shape = self._arrays, tuple(array.shape)
        dtype, has_parts = arrays.dtypes.get(array.dtype) or self._integers(array)
        frame = frames.along(category, shape[:-2], shape[-2], dtype, arrays.gpu(array))
        return Variable(array, shape[-1], category, COMPLEX * has_parts), frame

    def matvec(self, v: Array) -> Any:
        return self @ v

    def rmatvec(self, v: Array) -> Any:
        return self.t() @ v

    def solve(self, other: Any, var: Any = None, call: bool = True, **kwargs: Any) -> Any:
        """The `a` with `alpha * a + K @ a = other`, to a residual of `eps`. `other` is an array or a variable.

        With the symbolic variable `var`, this formula is linear in that, and its sum stands for `K @ a`.
        """
        is_array = self._arrays.holds(other)
        is_vector = is_array and other.ndim == 1
        if is_array and other.ndim:
            other = self._with(*self._points(other[:, None] if is_vector else other, ROWS))
        joint, (rhs,) = self._joined([other])
        if isinstance(rhs, Variable) and rhs.spare_axis and rhs.category == PARAMETER and joint._frame.shape[-1] == 1:
            # One point looks like a parameter.
            rhs = Variable(rhs.source, rhs.dim, ROWS, rhs.flags, rhs.spare_axis)
        if not isinstance(rhs, Variable) or rhs.category == PARAMETER:
            raise ValueError("The right-hand side must be an array of shape (M, E), or a variable indexed by i or j.")
        if var is None:
            unknown: Node = Variable(UNKNOWN, rhs.dim, ROWS + COLS - rhs.category, SYMBOLIC)
            formula = (self * self._with(unknown, frames.OPEN))._node
        else:
            unknown, formula = self._operand(var)._node, self._node
        if not (isinstance(unknown, Variable) and unknown.flags & SYMBOLIC and unknown.category != PARAMETER):
            raise ValueError("var must be a symbolic variable indexed by i or j, such as Vj(0, 3).")
        if rhs.dim != unknown.dim:
            raise ValueError(
                f"The right-hand side has the size {rhs.dim}, and the unknown {unknown.dim}. They must match."
            )
        axis = unknown.category
        result = joint._done(SOLVE, [in_the_unknown(formula, unknown, axis), rhs], axis, None, kwargs, call)
        return result[..., 0] if is_vector and not isinstance(result, GenericLazyTensor) else result

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value
            for name, value in vars(self).items()
            if name not in ("_node", "_task", "_held", "_roots", "_options")
        }
        task = self._task
        roots: Sequence[Node] = self._roots or [self._node]
        deferred = task and (task.name, task.axis, task.k, self._options._asdict())
        return state | {"_frame": tuple(self._frame), "_graph": storage.flattened(roots), "_deferred": deferred}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        roots, deferred = storage.restored(*state.pop("_graph")), state.pop("_deferred")
        vars(self).update(state, _frame=Frame(*state["_frame"]))
        if deferred:
            name, axis, k, options = deferred
            (self._task, self._held), self._roots, self._options = (
                task_for(name, roots, axis, k),
                roots,
                Options(**options),
            )
        else:
            self._node = roots[0]


class ComplexGenericLazyTensor(GenericLazyTensor):
    """A LazyTensor of complex numbers. `ndim` and `_shape` count their two parts, and `shape` counts them once."""

    def __init__(self, x: Any = None, axis: int | None = None) -> None:
        super().__init__(x, axis, is_complex=True)

    real, imag = property(unary("ComplexReal")), property(unary("ComplexImag"))
    angle, conj = unary("ComplexAngle"), unary("Conj")


def variable_makers(lazy: type[GenericLazyTensor]) -> tuple[Method, Method, Method, Method]:
    """`Var`, `Vi`, `Vj` and `Pm` for that class."""

    def var(x_or_ind: Any, dim: int | None = None, cat: int | None = None) -> Any:
        """An array indexed by i (`cat` 0) or j (1), or a parameter (2). With `dim`, a later argument's position."""
        return lazy(x_or_ind, cat) if dim is None else lazy((x_or_ind, dim, cat))

    def of_category(category: int) -> Method:
        def make(x_or_ind: Any, dim: int | None = None) -> Any:
            """The variable of an array, or with `dim` that of the argument at this position in a later call."""
            return var(x_or_ind, dim, category)

        return make

    made = var, of_category(ROWS), of_category(COLS), of_category(PARAMETER)
    for function, name in zip(made, ("Var", "Vi", "Vj", "Pm"), strict=True):
        function.__name__, function.__qualname__, function.__module__ = name, name, lazy.__module__
    return made
