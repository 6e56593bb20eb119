"""Graphs that are stored: torch.export, torch.jit.trace, and frozen modules under torch.jit.script."""

import copy
import json
import pickle
import random as drawing
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_derivatives, dense_gauss, exact, lazy_gauss, random, run_python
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
from kernfold.keops.torch import LazyTensor
from kernfold.lazy.traced import storage
from kernfold.torch import freeze

pytestmark = [
    pytest.mark.filterwarnings("ignore:`torch.jit"),
    pytest.mark.filterwarnings("error:The TorchScript type system"),
    pytest.mark.filterwarnings("error::torch.jit.TracerWarning"),
]

FORMAT_1 = Path(__file__).with_name("formula_format_1.json")


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def exported(function, tensors, strict=False):
    shapes = tuple([torch.export.Dim.AUTO] * each.ndim for each in tensors)
    return torch.export.export(Wrapped(function), tuple(tensors), dynamic_shapes=(shapes,), strict=strict)


WAYS = {
    "export": lambda function, tensors: exported(function, tensors).module(),
    "strict export": lambda function, tensors: exported(function, tensors, strict=True).module(),
    "trace": lambda function, tensors: torch.jit.trace(function, tuple(tensors)),
    "script": lambda function, tensors: torch.jit.script(freeze(function)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_stored_graph_serves_other_sizes_with_gradients(name, way, device):
    graph = WAYS[way](on_arrays(name), inputs(11, 13, (5,), device))
    for m, n, batch in [(11, 13, (5,)), (40, 17, (4,))]:
        tensors = inputs(m, n, batch, device)
        assert_same_results(graph(*tensors), densely(name, *tensors), tensors)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", PAIR_SETS)
def test_pair_sets_in_a_stored_graph(name, way, device):
    arrays, build, counts = PAIR_SETS[name]

    def tensors(m, n):
        own = [torch.tensor(each, device=device) for each in arrays(m, n)]
        return [*inputs(m, n, (), device)[:3], *own, *(torch.zeros(()) for _ in range(3 - len(own)))]

    def function(x, y, b, first, second, third):
        return over_pairs(build(x, y, *[first, second, third][:count]), x, y, b)

    count = len(arrays(9, 9))
    graph = WAYS[way](function, tensors(11, 13))
    x, y, b, *own = tensors(40, 17)
    assert_same_results(graph(x, y, b, *own), over_counts(counts(x, y), x, y, b), [x, y, b])


def test_an_exported_program_can_be_decomposed(device):
    program = exported(on_arrays("attention"), inputs(11, 13, (), device)).run_decompositions()
    assert "kernfold.fold" in str(program.graph)
    tensors = inputs(40, 17, (), device)
    assert_same_results(program.module()(*tensors), densely("attention", *tensors), tensors)


def test_a_frozen_module_serves_any_width_and_dtype_and_all_derivatives(device):
    module = torch.jit.script(freeze(lambda x, y: lazy_gauss(x, y).logsumexp(-1)))
    for width, dtype in [(2, torch.float32), (7, torch.float64)]:
        x, y = (random(count, width, seed=count, dtype=dtype, device=device, grad=True) for count in (5, 6))
        assert_same_derivatives(module(x, y), dense_gauss(x, y).logsumexp(1), [x, y], order=2)
    for transform in (torch.func.hessian, lambda f: torch.func.jacfwd(torch.func.jacfwd(f))):
        got = transform(lambda x: module(x, y).sum())(x)
        assert_close(got, transform(lambda x: dense_gauss(x, y).logsumexp(1).sum())(x), 1e-10)
    assert_close(torch.vmap(module, (0, None))(torch.stack([x, 2 * x]), y)[1], dense_gauss(2 * x, y).logsumexp(1))


class Layer(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(0.7, dtype=torch.float64, device=device))
        self.conv = freeze(on_arrays("product"))
        self.nearest = freeze(on_arrays("nearest"))

    def forward(self, x: torch.Tensor, y: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        distances, _ = self.nearest(x, y, b, self.scale)
        return self.conv(x, y, b, self.scale) * distances[:, :2]


def test_saved_graphs_run_in_a_fresh_process(tmp_path, device):
    x, y, b, _ = inputs(11, 13, (), device)
    layer = Layer(device)
    torch.jit.script(layer).save(tmp_path / "scripted.pt")
    torch.jit.trace(layer, (x, y, b)).save(tmp_path / "traced.pt")
    torch.export.save(exported(layer, [x, y, b]), tmp_path / "exported.pt2")
    x, y, b, _ = inputs(40, 17, (), device)
    want = densely("product", x, y, b, 0.7) * densely("nearest", x, y, b, 0.7)[0][:, :2]
    torch.save([x, y, b, want, *torch.autograd.grad(want.sum(), [x, y, b])], tmp_path / "tensors.pt")
    run_python(f"""
        import os
        import kernfold.torch
        import torch

        os.chdir({str(tmp_path)!r})
        x, y, b, *wanted = torch.load("tensors.pt")
        modules = torch.jit.load("scripted.pt"), torch.jit.load("traced.pt"), torch.export.load("exported.pt2").module()
        for module in modules:
            got = module(x, y, b)
            torch.testing.assert_close([got, *torch.autograd.grad(got.sum(), [x, y, b])], wanted, check_device=False)
    """)


def test_a_frozen_module_can_be_copied_pickled_and_compiled(device):
    module, tensors = freeze(on_arrays("masked")), inputs(11, 13, (), device)
    for each in (
        module,
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True),
    ):
        assert_same_results(each(*tensors), densely("masked", *tensors), tensors)


def test_tensors_that_a_frozen_function_reads_belong_to_the_module(device):
    centres, offset = torch.nn.Parameter(random(6, 3, device=device)), random(6, device=device)
    module = torch.jit.script(freeze(lambda x, s: (lazy_gauss(x * torch.exp(s), centres) + offset).sum(1)))
    assert [*module.parameters()] == [centres] and len([*module.buffers()]) == 1
    x, s = random(5, 3, seed=1, device=device), random(device=device)
    assert_same_results(module(x, s), (dense_gauss(x * s.exp(), centres) + exact(offset)).sum(1), [centres])
    with pytest.raises(ValueError, match="computed from a parameter"):
        freeze(lambda x: lazy_gauss(x, centres * 2).sum(1))


def test_a_frozen_function_keeps_its_blocks_without_gradients():
    def function(x, gauss=lazy_gauss):
        with torch.no_grad():
            level = gauss(x, x).mean()
        return (gauss(x, x) / level).sum(1) / x.size(0)

    x = random(5, 3, grad=True)
    with torch.no_grad():
        module = torch.jit.script(freeze(function))
    assert_same_results(module(x), function(x, dense_gauss), [x])


@pytest.mark.parametrize("way", ["export", "trace"])
def test_a_stored_set_is_of_the_points_as_they_were(way):
    def function(x, cell):
        x = x * 1
        pairs = kf.pairs.within(x, None, 0.4, cell)
        x *= 2
        return ((kf.rows(x) - kf.cols(x) - pairs.shift()) ** 2).sum((1, 2))

    x, cell = random(9, 2, grad=True), torch.eye(2, dtype=torch.float64, requires_grad=True)
    d = x[:, None] - x
    want = (((2 * d - d.round() @ cell) ** 2).sum(-1) * ((d - d.round()).norm(dim=-1) <= 0.4)).sum(1)
    assert_same_results(WAYS[way](function, [x.detach() / 2, cell])(x, cell), want, [x, cell])


def test_a_trace_does_not_fix_a_length():
    with pytest.raises(TypeError, match=r"shape\[0\]"):
        torch.jit.trace(lambda x: kf.rows(x).sum(1) / len(kf.rows(x)), torch.ones(3))


def test_a_solve_and_settings_in_a_scripted_module(device, visited):
    def function(x, b):
        with kf.pruning(True):
            return kf.linalg.solve(lazy_gauss(x, x), b, 0.5, rtol=1e-13, precond=None)

    x, b = random(70, 3, device=device, grad=True), random(70, device=device, grad=True)
    got = torch.jit.script(freeze(function))(x, b)
    assert_same_results(got, torch.linalg.solve(dense_gauss(x, x) + torch.eye(70) / 2, exact(b)), [x, b], 1e-9)
    assert visited


def test_opcheck(device):
    tensors = inputs(11, 13, (), device)
    text = next(node.args[0] for node in freeze(on_arrays("nearest")).graph.nodes if node.args)
    assert set(torch.library.opcheck(torch.ops.kernfold.replay.default, (text, tensors, [])).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda *points: points[0], TypeError, "one named parameter"),
        (lambda x: 3.0, TypeError, "results of its inputs"),
        (lambda x: (x, (x, x)), TypeError, "flat tuple"),
        (lambda x: kf.row_index(len(x)).sum(0), TypeError, r"shape\[0\]"),
        (lambda x: x if x.sum() else -x, TypeError, "no truth value"),
        (lambda x: kf.rows(x) * object(), TypeError, "Cannot store a object"),
        (lambda x: kf.rows(x) * 2, TypeError, "Reduce it within"),
    ],
)
def test_what_cannot_be_frozen(function, error, words):
    with pytest.raises(error, match=words):
        freeze(function)(torch.ones(3))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("way", ["export", "trace", "script"])
def test_what_was_built_outside_is_refused_but_a_band(way):
    x = random(5, 3)
    K, edges, band = lazy_gauss(x, x), kf.pairs.edges([0], [1]), kf.pairs.band(0, 1).T
    for function in (lambda x: (K * lazy_gauss(x, x)).sum(1), lambda x: lazy_gauss(x, x).on(edges).sum(1)):
        with pytest.raises(NotImplementedError, match="built outside"):
            WAYS[way](function, [x])
    graph = WAYS[way](lambda x: lazy_gauss(x, x).on(band).sum(1), [x])
    assert_close(graph(x * 2), dense_gauss(x * 2, x * 2).tril().triu(-1).sum(1))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("way", ["export", "trace"])
def test_the_pykeops_interface_is_refused(way):
    with pytest.raises(NotImplementedError, match=r"kf\.rows"):
        WAYS[way](lambda x: (LazyTensor(x[:, None]) * LazyTensor(x[None])).sum(1), [random(5, 3)])


def _with_every_kind_of_argument(x, y):
    d = (kf.rows(x) - kf.cols(y))[..., ::2].astype(torch.float64) * [1.0, 2.0] + np.float32(0.5)
    with kf.precision("direct"):
        K = torch.sum(d * d, dim=-1).clip(None, float("inf")).on(kf.pairs.band(None, 2))
        return (K * 1j + [0, 1, 2, 3, 4]).exp().sum((1,)), K.kmin(2, axis=1)[0]


def test_the_first_format_is_read():
    """The file must never change. A new format comes with a file of its own, and a way to read this one."""
    text = FORMAT_1.read_text().strip()
    x, y = inputs(4, 5)[:2]
    d = (x[:, None] - y)[..., ::2] * torch.tensor([1.0, 2.0]) + 0.5
    K, kept = (d * d).sum(-1), torch.ones(4, 5).tril(2) > 0
    want = ((K * 1j + torch.arange(5)).exp() * kept).sum(1), K.where(kept, torch.inf).topk(2, 1, largest=False)[0]
    assert_same_results(torch.ops.kernfold.replay(text, [x, y], []), want)
    assert_same_results(freeze(_with_every_kind_of_argument)(x, y), want)


def _stored(*calls, **parts):
    return json.dumps({"kernfold": 1, "tensors": 1, "sizes": 0, "calls": calls, **parts})


ROWS = ["rows", [{"tensor": 0}], {}, [], {}]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "Expecting value"),
        ("[]", "no format version"),
        ("[" * 100_000, "recursion|nested"),
        (_stored(ROWS, kernfold=2), "format 2.*Upgrade"),
        (_stored(ROWS, more=1), "other parts"),
        (_stored(ROWS, tensors=2), "takes 2 tensors"),
        (_stored(), "calls nothing"),
        (_stored(["clear_cache", [], {}, [], {}]), "clear_cache"),
        (_stored(ROWS, [".__class__", [{"use": 0}], {}, [0], {}]), "__class__"),
        (_stored([".numpy", [{"tensor": 0}], {}, [], {}]), "numpy"),
        (_stored([".split", ["a b"], {}, [], {}]), "on a constant"),
        (_stored(["pairs.held", [], {}, [], {}]), "pairs.held"),
        (_stored(["rows", [{"tensor": 1}], {}, [], {}]), "tensor 1"),
        (_stored(["rows", [{"use": 0}], {}, [0], {}]), "does not come before"),
        (_stored(["rows", [{"numpy": ["object", [], [0]]}], {}, [], {}]), "unknown dtype"),
        (_stored(["rows", [{"pickle": []}], {}, [], {}]), "unknown kind"),
        (_stored([*ROWS[:4], {"threads": 1}]), "unknown setting"),
    ],
    ids=lambda each: each[:20],
)
def test_a_stored_formula_is_checked(text, words):
    with pytest.raises(ValueError, match=words):
        torch.ops.kernfold.replay(text, [torch.ones(3)], [])


def test_a_stored_formula_cannot_reach_other_functions_of_torch():
    with pytest.raises(TypeError, match="`load`"):
        torch.ops.kernfold.replay(
            _stored(["override", ["load", ["file"], {"named": []}], {}, [], {}]), [torch.ones(3)], []
        )


def test_damaged_formulas_load_or_raise_value_error():
    text, rng, refused = FORMAT_1.read_text(), drawing.Random(0), 0
    pieces = ["", "0", "-1", "null", "[]", "{}", '"x"', "1e999", "[[]]", ",", '{"use":0}', '{"tuple":0}']
    for _ in range(3000):
        at = rng.randrange(len(text))
        try:
            storage.read(text[:at] + rng.choice(pieces) + text[at + rng.randrange(12) :])
        except ValueError:
            refused += 1
    assert 2000 < refused < 3000
