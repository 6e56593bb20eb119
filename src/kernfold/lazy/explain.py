"""What a reduction would do."""

from typing import Any

from kernfold.lazy import reduce
from kernfold.lazy.array import Array, LazyArray, either_axis
from kernfold.lazy.layout import pair_axis
from kernfold.lazy.operators import unwrap
from kernfold.runtime.dispatch import launch_for
from kernfold.runtime.report import describe


def explain(
    lazy: LazyArray,
    axis: int | None = None,
    *,
    reduction: str = "sum",
    k: int | None = None,
    times: Array | None = None,
    dim: int | None = None,
    device: Any = None,
    source: bool = False,
) -> str:
    """The plan for reducing `lazy` along `axis`: back end, tiles, tasks and cost.

    `reduction` names a method such as "logsumexp" or "kmin" (with `k`). `times=b` explains `lazy @ b` instead.
    `source=True` appends the generated code. Nothing is compiled or run, except to normalise a softmax that is not
    simply multiplied by `times`.
    """
    if not isinstance(lazy, LazyArray):
        raise TypeError(
            f"explain takes a lazy array, not a {type(lazy).__name__}. Pass the formula before reducing it."
        )
    term, chosen = unwrap(lazy), either_axis(axis, dim)
    if times is not None:
        if chosen is not None or reduction != "sum":
            raise TypeError("`times` explains a matrix product, which has its own axis. Leave out axis and reduction.")
        call = reduce.product_call(term, unwrap(times), device)
    elif reduction in reduce.ALONG_ONE_AXIS:
        which = pair_axis(term.layout, chosen, reduction)
        call = reduce.reduction_call(term, reduction, which, device, k if reduction == "kmin" else 0)
    else:
        raise ValueError(f"Unknown reduction {reduction!r}. Choose one of: {', '.join(reduce.ALONG_ONE_AXIS)}.")
    launch = launch_for(call.problem, call.extent, call.gpu)
    return describe(launch) + (f"\n\n{launch.source()}" if source else "")
