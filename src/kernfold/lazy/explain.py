"""What a reduction would do."""

from collections.abc import Sequence
from typing import Any

from kernfold.frameworks.dynamo import never_traced
from kernfold.lazy import products, reduce
from kernfold.lazy.array import Array, Axis, LazyArray, either_axis
from kernfold.lazy.jobs import Options
from kernfold.lazy.operators import unwrap
from kernfold.runtime.report import describe
from kernfold.runtime.settings import Precision, Prune, Using, changed


@never_traced
def explain(
    lazy: LazyArray,
    axis: Axis = None,
    *,
    reduction: str | Sequence[str] = "sum",
    k: int | None = None,
    times: Array | None = None,
    weights: Any = None,
    dtype: Any = None,
    acc_dtype: Any = None,
    compensated: bool | None = None,
    dim: Axis = None,
    device: Any = None,
    prune: Prune | None = None,
    rtol: float | None = None,
    precision: Precision | None = None,
    source: bool = False,
) -> str:
    """The plan for reducing `lazy` along `axis`: back end, tiles, tasks, pruning and cost.

    `reduction` names a method such as "logsumexp" or "kmin", or several as for `LazyArray.reduce`, with its options.
    `times=b` explains `lazy @ b` instead. `source=True` appends the generated code. Over several axes, this is the pass
    over the pairs. A call that prunes or uses tensor cores is run, to see how that went. Any other is at most
    sampled, unless a softmax that is not simply multiplied by `times` must be normalised.
    """
    if not isinstance(lazy, LazyArray):
        raise TypeError(
            f"explain takes a lazy array, not a {type(lazy).__name__}. Pass the formula before reducing it."
        )
    term, chosen = unwrap(lazy), either_axis(axis, dim)
    if times is not None:
        if chosen is not None or reduction != "sum":
            raise TypeError("`times` explains a matrix product, which has its own axis. Leave out axis and reduction.")
        if compensated is not None:
            raise TypeError("`compensated` means nothing to a matrix product. It is for sum, mean.")
        call, _ = products.product_call(term, unwrap(times), device, acc_dtype)
    else:
        names = [reduction] if isinstance(reduction, str) else reduction
        options = Options(device, dtype, acc_dtype, unwrap(weights), k, compensated)
        _, call = reduce.first_pass(term, names, chosen, options)
    if not call.place.is_direct():
        raise TypeError(
            f"explain needs values to look at, and cannot take these arrays ({call.place}) or run within a transform. "
            "Pass NumPy arrays, CuPy arrays or plain tensors."
        )
    launch = call.place.launch(call.problem, call.extent, call.gpu, call.pairs)
    count = call.pairs.length(call.extent[1:3]) if call.pairs else 0
    with Using(changed(prune, rtol, precision)):
        return describe(launch, count, call.operands, call.place, source)
