"""torch.compile. Most tests stop after autograd's tracing, and leave Inductor's code generation to a few."""

import operator

import pytest
import torch
from support import assert_close, dense_gauss, dense_sqdist, exact, lazy_gauss, lazy_sqdist, random, run_python
from torch._dynamo.testing import CompileCounterWithBackend
from traced_cases import (
    PAIR_SETS,
    PROGRAMS,
    assert_same_results,
    densely,
    inputs,
    on_arrays,
    over_counts,
    over_pairs,
)

import kernfold as kf
from kernfold.keops.torch import Genred, LazyTensor
from kernfold.runtime.launch import Launch
from kernfold.runtime.settings import current

pytestmark = pytest.mark.filterwarnings("error:Dynamo")


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()


def compiled(function, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, **{"fullgraph": True, **options}), counter


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph_serves_all_sizes_forward_and_backward(name, device):
    function, _ = compiled(on_arrays(name), dynamic=True)
    for m, n, batch in [(11, 13, (5,)), (40, 17, (4,)), (9, 70, (6,))]:
        tensors = inputs(m, n, batch, device)
        with torch.compiler.set_stance("default" if m == 11 else "fail_on_recompile"):
            assert_same_results(function(*tensors), densely(name, *tensors), tensors)


@pytest.mark.parametrize("name", ["product", "attention", "nearest"])
def test_inductor(name, device):
    function, counter = compiled(on_arrays(name), "inductor", dynamic=True)
    for m, n in [(11, 13), (140, 17)]:
        tensors = inputs(m, n, (), device, torch.float32)
        assert_same_results(function(*tensors), densely(name, *tensors), tensors, 1e-4)
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_twenty_bandwidths_take_two_graphs(backend, device):
    function, counter = compiled(on_arrays("product"), backend)
    tensors = inputs(11, 13, (), device)[:3]
    for step in range(20):
        s = 0.3 + step / 7
        assert_same_results(function(*tensors, s), densely("product", *tensors, s), tensors)
    assert counter.frame_count == 2


def test_a_float_keeps_the_dtype_of_the_formula(device):
    function, _ = compiled(lambda x, s: ((kf.rows(x) < kf.cols(x)) * s + kf.rows(x) ** s / x.shape[0]).sum(1))
    for count, s in [(5, 0.3), (6, 0.7), (7, 1.9)]:
        x = random(count, dtype=torch.float32, device=device)
        got = function(x, s)
        assert got.dtype == torch.float32
        assert_close(got, ((exact(x)[:, None] < exact(x)) * s + exact(x)[:, None] ** s / count).sum(1))


def test_imported_before_torch_and_first_called_while_compiling(device):
    run_python(f"""
        import kernfold as kf
        import torch

        @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
        def conv(x, b, s):
            return kf.exp(-((kf.rows(x) - kf.cols(x)) ** 2).sum(-1) / s) @ b

        x, b = (torch.rand(9, size, dtype=torch.float64, device="{device}", requires_grad=True) for size in (3, 9))
        got, want = conv(x, b, 0.3), (-((x[:, None] - x) ** 2).sum(-1) / 0.3).exp() @ b
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), [x, b]) for each in (got, want)))
    """)


ON_BITS = ["and_", "or_", "xor", "lshift", "rshift"]
OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("name", OPERATORS + ON_BITS)
def test_operators_with_a_tensor_keep_their_order(name, device):
    """The shapes are square, so that a swap would raise no error."""
    function, is_whole = getattr(operator, name), name in ON_BITS
    x, t = (random(*shape, device=device) * 3 + 1 for shape in [(4,), (4, 4)])
    x, t = (x.long(), t.long()) if is_whole else (x, t)

    def both(K, stored):
        return stored(function(K, t)), stored(function(t, K))

    got = compiled(lambda: both(kf.rows(x) * 2 + kf.cols(x), lambda K: K if torch.is_tensor(K) else K.dense()))[0]()
    assert_same_results(got, both(x[:, None] * 2 + x, lambda K: K))


@pytest.mark.parametrize("name", [name for name in OPERATORS if name != "matmul"])
def test_operators_with_a_changing_number_and_in_place(name):
    function = getattr(operator, name)
    in_place = getattr(operator, f"i{name}", function)

    def program(K, t, s):
        return [function(K, s), function(s, K), in_place(K * 1, s), in_place(t * 1, K)]

    x, t = torch.tensor([0.5, 1.25, 2.0], dtype=torch.float64), random(3, 3)
    lazy, _ = compiled(lambda s: [each.sum(1) for each in program(kf.rows(x) * kf.cols(x), t, s)])
    for s in (0.7, 1.3, 2.5):
        with torch.compiler.set_stance("fail_on_recompile" if s == 2.5 else "default"):
            assert_same_results(lazy(s), [each.sum(1) for each in program(x[:, None] * x, t, s)])


def test_numbers_that_shape_the_code_or_scale_an_operator_may_change():
    def function(x, at, nu, s):
        K = kf.matern(lazy_sqdist(x, x), nu)
        return K[at].sort()[0], (s * (K @ K) / 2).mH @ x, K.sum(1, rtol=s * 1e-20)

    x = random(6, 3)
    for numbers in [(0, 0.5, 0.3), (3, 1.5, 0.7), (-2, 2.5, 0.9)]:
        r = (2 * numbers[1] * dense_sqdist(x, x)).sqrt()
        K = (-r).exp() * (1 + r * (numbers[1] > 1) + r**2 / 3 * (numbers[1] > 2))
        want = K[numbers[0]].sort()[0], numbers[2] * K @ K @ x / 2, K.sum(1)
        assert_same_results(compiled(function)[0](x, *numbers), want)


def test_a_set_keeps_the_pairs_that_it_was_built_with_and_counts_them(device):
    def function(x):
        pairs = kf.pairs.within(x, x, 0.5)
        x *= 2
        K = lazy_gauss(x, x).on(pairs)
        return K.sum(1) / len(pairs), pairs, K, kf.pairs.band(0, 1).shape

    x = random(9, 3, device=device)
    near = dense_sqdist(x, x) <= 0.25
    got, pairs, K, shape = compiled(function)[0](x)
    assert_close(got, (dense_gauss(x, x) * near).sum(1) / near.sum())
    assert len(pairs) == near.sum() and shape is None
    assert_close((K * pairs.data(x.new_ones(len(pairs)))).sum(1), got * len(pairs))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lazy_sqdist(x.numpy(), x.numpy()).var(1),
        lambda x: lazy_sqdist(x, x)[x[:, 0].argsort()[:2]].sum(1),
        lambda x: (kf.row_index(4) + kf.col_index(5)).sum(1),
        lambda x: torch.tensor(lazy_sqdist(x, x).requires_grad),
    ],
    ids=["NumPy", "an index", "no tensor", "requires_grad"],
)
def test_what_needs_values_or_other_rules_breaks_the_graph(function):
    x = random(5, 3)
    assert_close(compiled(function, fullgraph=False)[0](x), function(x))


def test_a_second_process_differentiates_a_compiled_frozen_module_on_a_warm_cache(tmp_path):
    code = """
        import torch, kernfold as kf

        module = kf.torch.freeze(lambda x: (kf.rows(x) * kf.cols(x)).sum(1))
        x = torch.arange(3.0, requires_grad=True)
        torch.compile(module, fullgraph=True)(x).backward(torch.ones(3))
        assert x.grad.tolist() == [6, 6, 6]
    """
    for _ in range(2):
        run_python(code, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))


def test_the_functions_of_torch_and_the_facts_of_an_array(device):
    def function(x, y):
        K = torch.exp(-torch.linalg.vector_norm(kf.rows(x) - kf.cols(y), dim=-1))
        assert isinstance(K, kf.LazyArray) and K.ndim == 2 and K.dtype == x.dtype and K.device == x.device
        best = torch.topk(torch.where(K > 0.5, K, 0.1 * K), 2, dim=1)
        return torch.einsum("ij,jd->id", K, y) / len(K), best.values, best.indices, K[2:5, 1], K.T.sum(1) * K.size(1)

    x, y = inputs(11, 13, (), device)[:2]
    K = (-dense_sqdist(x, y).sqrt()).exp()
    want = K @ exact(y) / 11, *torch.where(K > 0.5, K, 0.1 * K).topk(2, 1), K[2:5, 1], K.sum(0) * 13
    assert_same_results(compiled(function)[0](x, y), want, [x, y])


def test_a_module_with_parameters_and_transforms_within(device):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.centres = torch.nn.Parameter(random(13, 3, device=device))

        def forward(self, x):
            return torch.vmap(torch.func.grad(lambda x: lazy_gauss(x, self.centres).sum()))(x)

    layer, x = Layer(), random(4, 11, 3, seed=1, device=device, grad=True)
    want = torch.autograd.grad(dense_gauss(x, layer.centres).sum(), x, create_graph=True)[0]
    assert_same_results(compiled(layer)[0](x), want, [x, layer.centres])


def test_a_prepared_reduction(device):
    prepared = kf.prepare(lambda x, y, s: (-lazy_sqdist(x, y) / s).exp(), "sum", 1)
    x, y = inputs(11, 13, (), device)[:2]
    got = compiled(lambda x, y: prepared(x, y, 0.5))[0](x, y)
    assert_same_results(got, (-dense_sqdist(x, y) / 0.5).exp().sum(1), [x, y])


@pytest.mark.parametrize("built", ["within", "outside"])
@pytest.mark.parametrize("name", PAIR_SETS)
def test_pair_sets_of_other_sizes_need_no_new_graph(name, built, device):
    arrays, build, counts = PAIR_SETS[name]
    within, outside = (
        compiled(function, dynamic=True)
        for function in (lambda x, y, b, *own: over_pairs(build(x, y, *own), x, y, b), over_pairs)
    )
    for m, n in [(11, 13), (40, 17), (14, 70)]:
        x, y, b, _ = inputs(m, n, (), device)
        own = [torch.tensor(each, device=device) for each in arrays(m, n)]
        # Nothing else holds the set until the backward pass.
        got = within[0](x, y, b, *own) if built == "within" else outside[0](build(x, y, *own), x, y, b)
        assert_same_results(got, over_counts(counts(x, y), x, y, b), [x, y, b])
    assert within[1].frame_count + outside[1].frame_count == 1


def test_a_set_is_built_again_only_when_its_arrays_change(device, monkeypatch):
    built, checked = [], kf.pairs.checked_edges
    monkeypatch.setattr(kf.pairs, "checked_edges", lambda *args: built.append(1) or checked(*args))
    function, _ = compiled(lambda x, i, j: lazy_gauss(x, x).on(kf.pairs.edges(i, j)).sum(1))
    x, i, j = random(6, 3, device=device, grad=True), *torch.tensor([[0, 2, 2, 5], [4, 1, 3, 0]], device=device)
    for count in (1, 1, 2):
        i[0] = count
        want = torch.zeros(6, dtype=x.dtype).index_add(0, i.cpu(), dense_gauss(x, x)[i.cpu(), j.cpu()])
        assert_same_results(function(x, i, j), want, [x])
        assert len(built) == count
    i[0] = 6
    with pytest.raises(ValueError, match="row index 6"):
        function(x, i, j)


@pytest.mark.parametrize("built", ["within", "outside"])
def test_values_and_data_of_a_set(built, device):
    def function(x, w, pairs):
        K = lazy_gauss(x, x).on(pairs) * pairs.data(w)
        return K.values(), K.sum(1), K.indices()[0], pairs.T.indices()[0]

    x, w = random(6, 3, device=device, grad=True), random(4, device=device, grad=True)
    i, j = torch.tensor([[0, 2, 2, 5], [4, 1, 3, 0]], device=device)
    if built == "within":
        got = compiled(lambda x, w: function(x, w, kf.pairs.edges(i, j, shape=6)))[0](x, w)
    else:
        got = compiled(function)[0](x, w, kf.pairs.edges(i, j, shape=6))
    assert all(each.device == x.device for each in got)
    values = dense_gauss(x, x)[i.cpu(), j.cpu()] * exact(w)
    assert_same_results(got, (values, torch.zeros(6, dtype=x.dtype).index_add(0, i.cpu(), values), i, j), [x, w])


@pytest.mark.parametrize("cells", [1, 2])
def test_a_periodic_set_and_its_shift(cells, device):
    def energy(x, cell, labels):
        pairs = kf.pairs.within(x, None, 0.7, cell, batch_x=labels, self_pairs=False)
        return (-((kf.rows(x) - kf.cols(x) - pairs.shift()) ** 2).sum(-1)).exp().sum(1)

    x, labels = random(12, 2, device=device, grad=True), torch.arange(12, device=device) % cells
    cell = (torch.eye(2, device=device) + random(cells, 2, 2, device=device) / 5).requires_grad_()
    steps = torch.cartesian_prod(*[torch.arange(-2.0, 3, dtype=x.dtype)] * 2)
    shifts = (steps @ exact(cell))[labels.cpu()]
    d2 = ((exact(x)[:, None, None] - exact(x)[:, None] - shifts[:, None]) ** 2).sum(-1)
    counts = (d2 <= 0.49) & (d2 > 0) & (labels[:, None] == labels).cpu()[..., None]
    assert_same_results(compiled(energy)[0](x, cell, labels), ((-d2).exp() * counts).sum((1, 2)), [x, cell])


def test_settings_come_from_the_function_or_else_from_its_caller(monkeypatch):
    seen, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda *args: seen.append(current()[:3]) or run(*args))

    def function(x):
        with kf.pruning(False):
            return lazy_gauss(x, x).sum(1) + lazy_gauss(x, x).sum(0, precision="direct")

    function, counter = compiled(function)
    for rtol in (0.1, 0.0):
        seen.clear()
        with kf.pruning(True, rtol=rtol):
            function(random(5, 3))
        assert seen == [(False, rtol, "full"), (False, rtol, "direct")]
    assert counter.frame_count == 1


def test_a_lazy_array_outlives_a_graph_break_and_the_function(device):
    def function(x, y, b):
        K = lazy_gauss(x * 2, y)
        torch._dynamo.graph_break()
        return K @ b, K * 2

    x, y, b, _ = inputs(11, 13, (), device)
    got, K = compiled(function, fullgraph=False)[0](x, y, b)
    want = dense_gauss(x * 2, y)
    assert repr(K).startswith("LazyArray(shape=(11, 13)")
    assert_same_results((got, kf.LazyArray.exp(K).sum(1)), (want @ exact(b), (2 * want).exp().sum(1)), [x, y, b])


def _outsiders(x, b):
    K, genred = lazy_gauss(x, x), Genred("Exp(-SqDist(x, y)) * b", ["x=Vi(3)", "y=Vj(3)", "b=Vj(7)"], axis=1)
    want = dense_gauss(x, x) * torch.arange(7)
    return {
        "built outside": (lambda b: (K * kf.col_index(7)) @ b, want @ exact(b)),
        "a solve": (
            lambda b: kf.linalg.solve(lazy_gauss(x, x), b, 1.0, rtol=1e-13),
            torch.linalg.solve(dense_gauss(x, x) + torch.eye(7), exact(b)),
        ),
        "LazyTensor": (
            lambda b: (-((LazyTensor(x[:, None]) - LazyTensor(x[None] * 2)) ** 2).sum(-1)).exp() @ b,
            dense_gauss(x, x * 2) @ exact(b),
        ),
        "Genred": (lambda b: genred(x, x * 2, b), dense_gauss(x, x * 2) @ exact(b)),
    }


@pytest.mark.parametrize("name", ["built outside", "a solve", "LazyTensor", "Genred"])
def test_what_cannot_be_traced_runs_eagerly_between_two_graphs(name, device):
    x, b = random(7, 3, device=device), random(7, 7, device=device, grad=True)
    function, want = _outsiders(x, b)[name]
    outer, counter = compiled(lambda b: function(b + 0) + 0, fullgraph=False)
    assert_same_results(outer(b), want, [b])
    traced = {node.meta.get("stack_trace", "") for graph in counter.graphs for node in graph.graph.nodes}
    assert counter.frame_count >= 2 and not any("kernfold/runtime" in each or "/keops/" in each for each in traced)
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(function)[0](b)


def test_an_error_keeps_its_words():
    with pytest.raises(Exception, match="trailing axes must match"):
        compiled(lambda x, y: lazy_gauss(x, y).sum(1))[0](random(4, 3), random(4, 2))


@pytest.mark.parametrize("with_pairs", [False, True])
def test_opcheck_of_the_operators_in_a_compiled_graph(with_pairs, device):
    calls = []

    class Watcher(torch.fx.Interpreter):
        def call_function(self, op, args, kwargs):
            if getattr(op, "namespace", "") == "kernfold":
                calls.append((op, args))
            return op(*args, **kwargs)

    def function(x, y, b, i):
        K = lazy_sqdist(x, y)
        return (K.on(kf.pairs.edges(i, i)) if with_pairs else K).softmax(1) @ b

    tensors = [*inputs(11, 13, (), device, grad=False)[:3], torch.arange(20, device=device) % 11]
    graph = torch.fx.experimental.proxy_tensor.make_fx(function, tracing_mode="fake")(*tensors)
    assert_close(Watcher(graph).run(*tensors), function(*tensors))
    ((op, (key, own, sizes)),) = calls
    own = [each.clone().requires_grad_(each.is_floating_point()) for each in own]
    assert set(torch.library.opcheck(op, (key, own, sizes)).values()) == {"SUCCESS"}
    with pytest.raises(ValueError, match="Trace it again"):
        op(key, [each[:-1] for each in own], sizes)
    with pytest.raises(ValueError, match="another process"):
        op("0" * 32, own, sizes)


def test_cuda_graphs_follow_the_points_and_the_bandwidth(gpu):
    function = torch.compile(on_arrays("product"), fullgraph=True, mode="reduce-overhead")
    for step in range(8):
        tensors, s = [each.detach().add(step / 9).requires_grad_() for each in inputs(40, 50, (), gpu)[:3]], 0.3 + step
        assert_same_results(function(*tensors, s), densely("product", *tensors, s), tensors)
    assert torch._inductor.cudagraph_trees.get_manager(0, False).get_roots().__next__()
