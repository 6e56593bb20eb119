"""Launch functions as torch operators."""

import io
import itertools

import inline_card
import pytest
import torch
from support import assert_close, random
from torch import Tensor

import kernfold as kf

pytest.importorskip("cuda.bindings")
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

_numbers = itertools.count()


def register(launch, **options):
    return kf.inline.torch_op(f"tests::op{next(_numbers)}", launch, **options)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def product(card):
    """scale * x * y"""
    module = inline_card.module(card)

    def launch(x: Tensor, y: Tensor | None = None, scale: float = 1.0) -> Tensor:
        out, n = x.new_empty(x.shape), x.numel()
        module.product(x, y, out, scale, n, grid=(n + 63) // 64, block=64)
        return out

    return launch


@pytest.fixture(params=["kernels", "itself", "torch"])
def op(request, product):
    """With a backward that uses the one or the other."""

    def backward(grad, x, y, scale):
        times = {"kernels": product, "itself": op, "torch": lambda a, b, s: s * a * (1 if b is None else b)}
        return times[request.param](grad, y, scale), times[request.param](grad, x, scale)

    op = register(product, backward=backward)
    return op


def inputs(card, n=100):
    return [random(n, seed=seed, dtype=torch.float32, device=card, grad=True) for seed in range(2)]


def model(op):
    def function(x: Tensor, y: Tensor) -> Tensor:
        return op(op(x.sin(), y, 3.0), scale=0.5).sum() + op(x, x).square().sum()

    return function


def reference(x, y):
    return (1.5 * x.sin() * y).sum() + (x**4).sum()


def assert_as_reference(function, x, y):
    exact = [each.detach().double().requires_grad_() for each in (x, y)]
    got, want = function(x, y), reference(*exact)
    for own, true in zip(
        (got, *torch.autograd.grad(got, (x, y))), (want, *torch.autograd.grad(want, exact)), strict=True
    ):
        assert_close(own, true, 1e-5)


def test_eager(op, card):
    assert_as_reference(model(op), *inputs(card))
    with torch.no_grad():
        assert not op(*inputs(card)).requires_grad
    with torch.inference_mode():
        assert op(torch.ones(3, device=card), scale=2).tolist() == [2, 2, 2]


def test_compiled_as_one_graph_for_all_sizes(op, card):
    compiled = torch.compile(model(op), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_as_reference(compiled, *inputs(card))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_reference(compiled, *inputs(card, 300))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(op, card, mode):
    if mode != "default" and card == "cpu":
        pytest.skip("needs a GPU")
    compiled = torch.compile(model(op), fullgraph=True, mode=mode)
    for _ in range(4):
        assert_as_reference(compiled, *inputs(card))


def test_scripted_traced_saved_and_exported(op, card):
    class Model(torch.nn.Module):
        def forward(self, x, y):
            return model(op)(x, y)

    x, y = inputs(card)
    for module in (torch.jit.script(model(op)), torch.jit.trace(Model(), (x, y))):
        torch.jit.save(module, file := io.BytesIO())
        loaded = torch.jit.load(io.BytesIO(file.getvalue()))
        for n in (100, 70, 70):
            assert_as_reference(loaded, *inputs(card, n))
    assert_as_reference(torch.export.export(Model(), (x, y)).module(), x, y)


def test_torchs_own_checks(op, card):
    assert set(torch.library.opcheck(op, (*inputs(card), 2.0)).values()) == {"SUCCESS"}


def test_torch_func(op, card):
    x, y = (each.detach() for each in inputs(card, 6))
    got = torch.func.vmap(torch.func.grad(model(op)), (1, None))(torch.stack((x, y), 1), y)
    assert_close(got, torch.stack([torch.func.grad(reference)(each.double(), y.double()) for each in (x, y)]), 1e-5)
    assert_close(torch.func.jacrev(op)(x, y), y.double().diag(), 1e-6)


def test_a_second_derivative_is_right_or_refused(op, card, request):
    x, _ = inputs(card)
    (first,) = torch.autograd.grad(op(x, x).sum() + x.square().sum(), x, create_graph=True)
    if "kernels" in request.node.name:
        with pytest.raises(NotImplementedError, match="let it call registered operators"):
            first.sum().backward()
    else:
        assert torch.autograd.grad(first.sum(), x)[0].tolist() == [4] * len(x)


def test_missing_derivatives_raise(product, card):
    op, (x, y) = register(product), inputs(card)
    result = op(x, y)
    with pytest.raises(NotImplementedError, match=r"has no derivative\. Pass backward="):
        result.sum().backward()
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(op, (x,), (y,))
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        with torch.enable_grad():
            dual = torch.autograd.forward_ad.make_dual(x, y)
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            op(dual)


def test_only_what_backward_names_is_saved(product, card):
    x, y = inputs(card)
    op, saved = register(product, backward=lambda grad, y: (grad * y, None, None)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        result = op(x, y.detach())
    result.mul_(2).sum().backward()
    assert [each.data_ptr() for each in saved] == [y.data_ptr()] and torch.equal(x.grad, 2 * y)


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile(fullgraph=True, backend="aot_eager")])
def test_lists_several_results_and_the_result_in_backward(product, card, wrap):
    def launch(factors: list[Tensor], fixed: Tensor, *, times: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        return product(*factors, times), factors[0], fixed.argmax()

    def backward(grads, result, factors):
        return [product(grads[0], result[0] / factors[0]) + grads[1], product(grads[0], result[0] / factors[1])], None

    op, (x, y) = register(launch, backward=backward), inputs(card)
    total, copy, top = wrap(lambda x, y: op([x, y], y, times=3))(x, y)
    assert copy.data_ptr() != x.data_ptr() and top == y.argmax()
    (total + copy).sum().backward()
    assert_close(torch.stack((x.grad, y.grad)), torch.stack((3 * y + 1, 3 * x)).detach().double(), 1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile(fullgraph=True, backend="aot_eager"), torch.jit.script])
def test_an_operator_that_writes_to_an_argument(card, wrap):
    module = inline_card.module(card)

    def launch(x: Tensor, out: Tensor) -> None:
        module.product(x, x, out, 1, 4, grid=1, block=4)

    op = register(launch, mutates=["out"])

    def function(x):
        out = torch.zeros_like(x)
        op(x, out)
        return out + 1

    x, out = torch.arange(4.0, device=card), torch.ones(4, device=card)
    assert wrap(function)(x).tolist() == [1, 2, 5, 10]
    loss = (torch.ones_like(x, requires_grad=True) * out).sum()
    with torch.inference_mode():
        op(x, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="writes to its arguments, so it has no derivatives"):
        op(x.requires_grad_(), out)


def test_a_launch_that_reads_values_needs_a_fake(product, card):
    def launch(x: Tensor) -> Tensor:
        return product(x, None, x.tolist()[1])

    op = register(launch, fake=torch.empty_like)
    assert torch.compile(lambda x: op(x + 1), fullgraph=True, backend="aot_eager")(torch.ones(2, device=card))[0] == 4


def test_an_operator_can_be_defined_again(product, card):
    """Neither a compiled function nor torch's cache may keep the old backward."""
    x, _ = inputs(card)
    for factor in (2, 3):
        op = kf.inline.torch_op("tests::again", backward=(lambda k: lambda grad: (k * grad, None))(factor))(product)
        compiled = torch.compile(lambda x: torch.ops.tests.again(x).sum(), fullgraph=True)
        for function in (compiled, lambda x, op=op: op(x).sum()):
            assert torch.autograd.grad(function(x), x)[0].tolist() == [factor] * len(x)


def test_bad_definitions(product, card):
    def writes(out: Tensor) -> None:
        pass

    def counts(x: Tensor) -> int:
        return 1

    with pytest.raises(ValueError, match="namespace of your own"):
        kf.inline.torch_op("add", product)
    with pytest.raises(ValueError, match="type annotation"):
        register(lambda x: x)
    with pytest.raises(TypeError, match="must return a tensor"):
        register(counts)
    with pytest.raises(ValueError, match="Name what it writes to"):
        register(writes)
    with pytest.raises(ValueError, match="cannot have a backward"):
        register(writes, mutates=["out"], backward=lambda grad: grad)
    with pytest.raises(TypeError, match=r"any of x, y, scale and result. It cannot take \(ctx, grad\)"):
        register(product, backward=lambda ctx, grad: grad)
    with pytest.raises(TypeError, match=r"must return 2 gradient\(s\)"):
        register(product, backward=lambda grad: grad)(*inputs(card)).sum().backward()


def test_old_graphs_do_not_mix_two_definitions(product, card):
    x, _ = inputs(card)
    old = kf.inline.torch_op("tests::twice", product, backward=lambda grad: (2 * grad, None))
    pending = old(x).sum()
    compiled = torch.compile(lambda x: torch.ops.tests.twice(x).sum(), fullgraph=True, backend="aot_eager")
    compiled(x)
    kf.inline.torch_op("tests::twice", product, backward=lambda grad: (3 * grad, None))
    assert torch.autograd.grad(compiled(x), x)[0][0] == 3
    with pytest.raises(RuntimeError, match="registered again since this forward pass"):
        pending.backward()


@pytest.mark.parametrize("wrap", [torch.func.grad, torch.compile(fullgraph=True, backend="aot_eager")])
def test_a_backward_is_not_run_twice_on_what_it_has_changed(product, card, wrap):
    op = register(product, backward=lambda grad: (product(grad.mul_(2)), None))
    with pytest.raises(RuntimeError, match="changes an argument in place"):
        wrap(lambda x: op(x).sum())(inputs(card)[0]).backward()


@pytest.mark.parametrize("kind", [list, tuple, lambda both: ([*both], None)])
def test_the_gradients_of_a_list_may_hold_none(product, card, kind):
    def launch(factors: list[Tensor], scale: float) -> Tensor:
        return product(*factors, scale)

    x, y = inputs(card)
    register(launch, backward=lambda grad, factors: kind([grad * factors[1], None]))([x, y], 1.0).sum().backward()
    assert torch.equal(x.grad, y) and y.grad is None


def test_a_length_as_a_template_argument_when_compiled(card):
    module = inline_card.module(card)

    def launch(x: Tensor) -> Tensor:
        out = x.new_empty(1, dtype=torch.int64)
        module.echo["int64_t", x.shape[0]](x.shape[0], out, 8, grid=1, block=1)
        return out

    compiled = torch.compile(register(launch), fullgraph=True, backend="aot_eager", dynamic=True)
    assert [compiled(torch.ones(n, device=card)).item() for n in (3, 5)] == [3, 5]
