"""Atomic environment vectors against torchani, and against their definition where torchani is no reference."""

import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from aev_reference import dense_aev
from support import NAN, assert_close, assert_same_derivatives, exact, random, run_python
from torch import func
from torch.utils.flop_counter import FlopCounterMode

import kernfold as kf
from kernfold.ops import AEV
from kernfold.ops.aev import derivatives
from kernfold.runtime.launch import Launch

# Two of its heights are below the cutoffs.
SMALL_CELL = [[3.1, 0.0, 0.0], [1.2, 4.4, 0.0], [-0.7, 0.9, 7.5]]
CONSTANTS = {
    "radial_cutoff": 3.0,
    "radial_eta": 4.0,
    "radial_shifts": [0.5, 1.5, 2.5],
    "angular_cutoff": 3.4,
    "angular_eta": 2.0,
    "angular_shifts": [1.0, 2.0],
    "zeta": 2.5,
    "angles": [0.0, 1.0, 3.0],
}


def custom(num_species=2, **changes):
    """Its angular cutoff is the longer one, and its kernels are quick to compile."""
    return AEV(num_species, **CONSTANTS | changes)


def system(aev, molecules, atoms, side, device, dtype=torch.float64, seed=0):
    species = (random(molecules, atoms, seed=seed + 1) * aev.num_species).long().to(device)
    return species, (random(molecules, atoms, 3, seed=seed) * side).to(device, dtype).requires_grad_()


def cell_of(rows, device, dtype=torch.float64):
    return torch.tensor(rows, dtype=dtype, device=device, requires_grad=True)


def assert_near(got, want, tolerance):
    """Relative to the largest entry."""
    assert got.shape == want.shape and want.abs().max() > 0
    assert (exact(got) - exact(want)).abs().max() <= tolerance * want.abs().max().item()


@pytest.fixture
def torchani(monkeypatch):
    monkeypatch.setenv("TORCHANI_NO_WARN_EXTENSIONS", "1")
    import torchani

    return torchani


@pytest.mark.parametrize("model", ["1x", "2x"])
@pytest.mark.parametrize("pbc", [None, (True, True, True), (True, True, False)], ids=["open", "crystal", "slab"])
def test_values_forces_and_stress_agree_with_torchani(model, pbc, dtype, device, torchani):
    aev, peer = getattr(AEV, f"ani{model}")(), getattr(torchani.AEVComputer, f"like_{model}")().double()
    species, x = system(aev, 1, 12, 5, device, dtype) if pbc else system(aev, 3, 30, 6, device, dtype)
    inputs, periodic = [x], []
    if pbc:
        inputs.append(cell_of(SMALL_CELL if all(pbc) else [*SMALL_CELL[:2], [0, 0, 9]], device, dtype))
        periodic.append(torch.tensor(pbc))
    else:
        species[1, 20:] = species[2, ::3] = -1
    got = aev(species, *inputs, *(each.to(device) for each in periodic))
    want = peer(species.cpu(), *map(exact, inputs), *periodic)
    assert (got.dtype, got.device, got.shape[-1]) == (dtype, x.device, aev.out_features)
    assert_close(got, want)
    weight = random(*want.shape, seed=7) - 0.5
    gradients, wanted = ([*torch.autograd.grad(exact(each), inputs, weight)] for each in (got, want))
    if pbc and not all(pbc):
        # The derivative in the cell tilts the slab against its open axis, and torchani is then no reference.
        (wanted[1],) = torch.autograd.grad(dense_aev(aev, species, *inputs, pbc), inputs[1], weight)
    for own, its in zip(gradients, wanted, strict=True):
        assert_near(own, its, 1e-5 if dtype == torch.float32 else 1e-12)


def test_many_atoms_agree_with_torchani(device, torchani):
    aev, peer = AEV.ani2x(), torchani.AEVComputer.like_2x(neighborlist="cell_list").double()
    species, x = system(aev, 1, 1500, 25, device, torch.float32)
    cell, pbc = 25 * torch.eye(3), torch.ones(3, dtype=torch.bool)
    got, want = aev(species, x, cell.to(device), pbc.to(device)), peer(species.cpu(), exact(x), cell.double(), pbc)
    assert_close(got, want)
    assert_near(*(torch.autograd.grad(exact(each).square().sum(), x)[0] for each in (got, want)), 1e-5)


@pytest.mark.parametrize(
    ("cells", "pbc"),
    [
        (SMALL_CELL, None),
        ([SMALL_CELL, [[9, 0, 0], [0, 2, 0], [0, 0, 8]], [[4, 1, 0], [0, 5, 1], [2, 0, 6]]], [True] * 3),
        ([[3, 0.5, 1], [0.2, 4, -1], [3, 3, 5]], [True, True, False]),
        ([[0, 0, 0], [1, 2, 1], [0, 0, 0]], [False, True, False]),
        ([SMALL_CELL] * 3, [[False, True, True]]),
        (SMALL_CELL, [[True, False, True], [False] * 3, [True] * 3]),
    ],
    ids=["one cell", "a cell for each", "a tilted open axis", "a wire", "one row of axes", "axes for each"],
)
def test_periodic_batches_to_the_second_derivative(cells, pbc, device):
    aev = custom()
    species, x = system(aev, 3, 6, 6, device)
    species[0, 4:] = -1
    cell = cell_of(cells, device)
    assert_same_derivatives(aev(species, x, cell, pbc), dense_aev(aev, species, x, cell, pbc), [x, cell], order=2)


def test_training_on_forces(device):
    aev, layer = AEV.ani2x(), random(1008, seed=3, grad=True)
    species, x = system(aev, 2, 8, 4, device, torch.float32)

    def gradients(vectors):
        (forces,) = torch.autograd.grad((exact(vectors) @ layer).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(forces.square().sum(), [layer, x])

    for got, want in zip(gradients(aev(species, x) / 10), gradients(dense_aev(aev, species, x) / 10), strict=True):
        assert_near(got, want, 1e-5)


def test_stress_is_the_derivative_in_a_strain(device):
    aev, cell = custom(), cell_of(SMALL_CELL, device).detach()
    species, x = system(aev, 1, 6, 9, device)

    def energy(strain):
        return aev(species, x.detach() + x.detach() @ strain, cell + cell @ strain).square().sum()

    assert torch.autograd.gradcheck(energy, torch.zeros_like(cell).requires_grad_())


def test_torch_func(device):
    aev = custom()
    species, x = system(aev, 1, 4, 3, device)
    cell = cell_of(SMALL_CELL, device).detach()
    want = torch.autograd.functional.hessian(lambda x: dense_aev(aev, species, x, cell).square().sum(), x)
    assert_close(func.hessian(lambda x: aev(species, x, cell).square().sum())(x.detach()), want, 1e-10)


@pytest.mark.parametrize("changes", [{}, {"angular_cutoff": 2.0, "zeta": 1}, {"angles": [k / 11 for k in range(35)]}])
def test_other_constants(changes, device):
    aev = custom(3, **changes)
    species, x = system(aev, 2, 15, 4, device)
    assert_same_derivatives(aev(species, x), dense_aev(aev, species, x), [x])


def test_float32_keeps_its_digits_far_outside_the_cell(device):
    aev, cell = custom(), cell_of(SMALL_CELL, device, torch.float32)
    species, x = system(aev, 1, 6, 4, device, torch.float32)
    steps = (random(1, 6, 3, seed=5) * 2000).round()
    far = (exact(x) + steps @ exact(cell)).to(x)
    assert_close(aev(species, far, cell), dense_aev(aev, species, exact(far) - steps @ exact(cell), cell), 3e-6)


def test_padding_may_hold_anything_and_takes_no_part(device):
    aev = custom()
    species, x = system(aev, 2, 7, 3, device)
    species[0, 3:] = species[1] = -1
    got = aev(species, torch.where(species[..., None] < 0, NAN, x))
    assert_same_derivatives(got, dense_aev(aev, species, x), [x])
    assert got[0, :3].any() and not got[species < 0].any()


def test_one_atom_sees_its_own_images(device):
    aev, cell = custom(), cell_of([[2, 0, 0], [0.3, 2.2, 0], [0, 0, 2.5]], device)
    species, x = system(aev, 1, 1, 1, device)
    assert_same_derivatives(aev(species, x, cell), dense_aev(aev, species, x, cell), [x, cell], order=2)
    assert aev(species, x, cell).any() and not aev(species, x).any()


def test_straight_angles_and_coincident_atoms_have_finite_forces(device):
    aev, species = AEV.ani2x(), torch.tensor([[3, 1, 3, 0]], device=device)
    x = torch.tensor([[[-1.16, 0, 0], [0, 0, 0], [1.16, 0, 0], [0, 0, 0]]], device=device, requires_grad=True)
    assert_close(got := aev(species, x), dense_aev(aev, species, x))
    assert torch.autograd.grad(got.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (0,)])
def test_no_atoms(shape, device):
    species, x = torch.zeros(shape, dtype=torch.long, device=device), random(*shape, 3, device=device, grad=True)
    got = custom()(species, x)
    assert got.shape == (*shape, 24) and torch.autograd.grad(got.sum(), x)[0].shape == x.shape


def test_one_molecule_narrow_dtypes_strides_and_modes(device):
    aev = custom()
    species, x = system(aev, 1, 9, 3, device, torch.float16)
    want = dense_aev(aev, species, x)
    with torch.inference_mode():
        assert_close(aev(species[0].to(torch.int8), x[0].double().T.contiguous().T), want[0])
    with torch.autocast(device, torch.bfloat16):
        assert_close(aev(species, x.float()), want)
    got = aev(species, x)
    assert got.dtype == torch.float16
    assert_same_derivatives(got, want, [x], tolerance=2e-2)
    assert aev(species.to("meta"), x.to("meta")).shape == want.shape
    for twin in (copy.deepcopy(aev), pickle.loads(pickle.dumps(aev))):
        assert torch.equal(twin(species, x), got)


def test_it_repeats_itself_to_the_bit(device):
    aev = custom()
    species, x = system(aev, 1, 3000, 30, device, torch.float32)

    def step(threads):
        kf.set_num_threads(threads)
        return [got := aev(species, x), *torch.autograd.grad(got.square().sum(), x)]

    try:
        assert all(map(torch.equal, step(1), step(3)))
    finally:
        kf.set_num_threads(None)


def test_a_step_takes_eight_passes_and_plans_none_again(device, launches, monkeypatch):
    aev, cell = custom(), 12 * torch.eye(3, device=device)
    species, x = system(aev, 1, 200, 12, device, torch.float32)
    torch.autograd.grad(aev(species, x, cell).sum(), x)
    assert len(launches) == 8 and all(launch.plan.schedule.walk.by_offsets for launch in launches)
    monkeypatch.setattr(Launch, "__init__", lambda *_: pytest.fail("it plans again"))
    moved = x + 1e-3 * random(1, 200, 3, seed=9).to(x)
    assert_same_derivatives(aev(species, moved, cell), dense_aev(aev, species, moved, cell), [x])


def _allocated_bytes(atoms, device):
    """Of a forward and a backward pass at the density of water. With the number of angles."""
    aev, side = AEV.ani1x(), (10 * atoms) ** (1 / 3)
    species, x = system(aev, 1, atoms, side, device, torch.float32)
    cell = side * torch.eye(3, device=device)
    angles = len(kf.pairs.neighbourhoods(x, 5.2, cell, angle_radius=3.5).angles)
    aev(species, x, cell).sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        tracemalloc.start()
        aev(species, x, cell).sum().backward()
        tables = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    sizes = (max(event.self_cpu_memory_usage, event.self_device_memory_usage, 0) for event in profile.events())
    return tables + sum(sizes), angles


def test_memory_is_linear_and_holds_no_features_of_angles(device):
    (small, _), (large, angles) = (_allocated_bytes(atoms, device) for atoms in (1000, 8000))
    assert 6 * small < large < 9 * small
    # All that is ever allocated is less than one float for each angle and feature.
    assert large < angles * 32 * 4


class Potential(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.aev, self.weights = custom(), torch.nn.Parameter(random(24))

    def forward(self, species, x, cell: torch.Tensor | None = None, pbc: torch.Tensor | None = None):
        return (self.aev(species, x, cell, pbc) @ self.weights).tanh().sum(1)

    def densely(self, *inputs):
        return (dense_aev(self.aev, *inputs) @ exact(self.weights)).tanh().sum(1)


def _crystal(molecules, atoms, device, seed=0):
    species, x = system(custom(), molecules, atoms, 5, device, seed=seed)
    return species, x, cell_of(SMALL_CELL, device), torch.tensor([True, True, False], device=device)


def _exported(model, inputs):
    sizes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    return torch.export.export(model, inputs, dynamic_shapes=[sizes, sizes, None, None])


GRAPHS = {
    "script": lambda model, inputs: torch.jit.script(model),
    "trace": torch.jit.trace,
    "export": lambda model, inputs: _exported(model, inputs).module(),
    "decomposed": lambda model, inputs: _exported(model, inputs).run_decompositions().module(),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graphs_serve_other_sizes_with_second_derivatives(name, device):
    model, inputs = Potential().to(device), _crystal(3, 4, device, seed=4)
    graph = GRAPHS[name](model, _crystal(2, 5, device))
    # TorchScript optimises after some calls.
    for _ in range(3):
        got = graph(*inputs)
    assert_same_derivatives(got, model.densely(*inputs), inputs[1:3], order=2)


def test_saved_modules_run_in_a_fresh_process(device, tmp_path):
    model, inputs = Potential().to(device), _crystal(2, 5, device)
    torch.jit.script(model).save(tmp_path / "script.pt")
    torch.export.save(_exported(model, inputs), tmp_path / "export.pt2")
    want = model.densely(*inputs).to(device)
    torch.save([inputs, want.detach(), torch.autograd.grad(want.sum(), inputs[1:3])], tmp_path / "case.pt")
    run_python(f"""
        import os, torch, kernfold.torch
        os.chdir({str(tmp_path)!r})
        inputs, want, gradients = torch.load("case.pt")
        for model in (torch.jit.load("script.pt"), torch.export.load("export.pt2").module()):
            torch.testing.assert_close(got := model(*inputs), want)
            torch.testing.assert_close(torch.autograd.grad(got.sum(), inputs[1:3]), gradients)
    """)


def test_the_operator_that_saved_modules_name_keeps_its_schema():
    assert str(torch.ops.kernfold.aev.default._schema) == (
        "kernfold::aev(Tensor species, Tensor coordinates, Tensor? cell, Tensor? pbc, int num_species, "
        "float[] numbers, float[] radial_shifts, float[] angular_shifts, float[] angles) -> Tensor"
    )
    species, x = system(aev := custom(), 1, 5, 3, "cpu")
    spelled = 2, [3.0, 4.0, 3.4, 2.0, 2.5], [0.5, 1.5, 2.5], [1.0, 2.0], [0.0, 1.0, 3.0]
    assert_close(torch.ops.kernfold.aev(species, x, None, None, *spelled), dense_aev(aev, species, x))
    with pytest.raises(ValueError, match="5 numbers"):
        torch.ops.kernfold.aev(species, x, None, None, 2, [3.0], *spelled[2:])
    inputs = [x, random(1, 5, 24, grad=True)]
    torch.library.opcheck(torch.ops.kernfold.aev_derivative, (inputs, 1, 1, species, None, None, *spelled))


def test_it_compiles_once_for_any_size_and_runs_no_pass_twice(device, launches):
    torch._dynamo.reset()
    gc.collect()
    model = Potential().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for seed, (molecules, atoms) in enumerate([(2, 5), (4, 7)]):
        inputs = _crystal(molecules, atoms, device, seed)
        launches.clear()
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            got = compiled(*inputs)
        leaves = [*inputs[1:3], model.weights]
        want = torch.autograd.grad(model.densely(*inputs).sum(), leaves)
        # Another call in between must not be taken for this one.
        compiled(*_crystal(molecules, atoms, device, seed + 5))
        torch.testing.assert_close(torch.autograd.grad(got.sum(), leaves), want)
        assert sum(bool(launch.itinerary) for launch in launches) == 3 + 8 and not derivatives._living
    with torch.inference_mode():
        assert_close(compiled(*inputs[:2]), model.densely(*inputs[:2]))
        with pytest.raises(ValueError, match="species are out of range"):
            compiled(inputs[0] + 5, inputs[1])


def test_forces_within_a_compiled_function_can_be_trained_on(device):
    torch._dynamo.reset()
    model, (species, x, cell, _) = Potential().to(device), _crystal(2, 5, device)
    pbc, x, cell = [True, False, True], x.detach(), cell.detach()

    def loss(x):
        return func.grad(lambda x: model(species, x, cell, pbc).sum())(x).square().sum()

    own = x.clone().requires_grad_()
    (forces,) = torch.autograd.grad(model.densely(species, own, cell, pbc).sum(), own, create_graph=True)
    got = torch.compile(loss, fullgraph=True, backend="aot_eager")(x)
    assert_same_derivatives(got, forces.square().sum(), [model.weights])


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_a_cell_of_integers_in_any_form_is_traced(form):
    torch._dynamo.reset()
    (species, x), cell = system(aev := custom(), 1, 3, 2, "cpu"), [[4, 0, 0], [1, 3, 0], [0, 0, 5]]
    want = dense_aev(aev, species, x, torch.tensor(cell))
    with FlopCounterMode(display=False):
        assert_close(aev(species, x, form(cell)), want)
    compiled = torch.compile(aev, fullgraph=True, backend="aot_eager")
    assert_same_derivatives(compiled(species, x, form(cell)), want, [x])


def test_linearize():
    (species, x), tangent = system(aev := custom(), 1, 3, 2, "cpu"), random(1, 3, 3, seed=8)
    _, want = torch.autograd.functional.jvp(lambda x: dense_aev(aev, species, x), x, tangent)
    assert_close(func.linearize(lambda x: aev(species, x), x.detach())[1](tangent), want)


def test_forward_mode_within_a_compiled_function(device):
    torch._dynamo.reset()
    species, x = system(aev := custom(), 1, 3, 2, device)
    jacobian = torch.compile(func.jacfwd(lambda x: aev(species, x)), fullgraph=True, backend="aot_eager")
    assert_close(jacobian(x.detach()), torch.autograd.functional.jacobian(lambda x: dense_aev(aev, species, x), x))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"species": torch.tensor([[0, 2, 1]])}, ValueError, "from 0 to 1, and mark padding with -1"),
        ({"species": torch.tensor([[0, -2, 1]])}, ValueError, "species are out of range"),
        ({"species": torch.tensor([[0, 2**40, 1]])}, ValueError, "species are out of range"),
        ({"species": torch.zeros(1, 3)}, TypeError, "species must hold integers"),
        ({"species": [[0, 1, 1]]}, TypeError, "takes tensors"),
        ({"species": torch.tensor([[0, 1]])}, ValueError, r"not \(1, 2\) and \(1, 3, 3\)"),
        ({"coordinates": torch.full((1, 3, 3), NAN)}, ValueError, "NaN or infinite"),
        ({"coordinates": torch.ones(1, 3, 3, dtype=torch.long)}, TypeError, "must hold floats"),
        ({"cell": torch.zeros(3, 3)}, ValueError, "singular"),
        ({"cell": torch.tensor([[1.0, 2, 0], [2, 4, 0], [0, 0, 9]])}, ValueError, "singular"),
        ({"cell": torch.eye(3).expand(2, 3, 3)}, ValueError, "2 cells"),
        ({"cell": torch.ones(3)}, ValueError, "diagonal matrix"),
        ({"cell": torch.eye(3) * 1e-9}, ValueError, "same units"),
        ({"pbc": torch.ones(3, dtype=torch.bool)}, ValueError, "no cell"),
    ],
)
def test_bad_input(change, error, message, device):
    given = {"species": torch.tensor([[0, 1, 1]]), "coordinates": torch.eye(3)[None]} | change
    with pytest.raises(error, match=message):
        custom()(**{name: each.to(device) if torch.is_tensor(each) else each for name, each in given.items()})


@pytest.mark.parametrize(
    "change", [{"num_species": 0}, {"radial_cutoff": 0}, {"zeta": NAN}, {"angles": []}, {"radial_shifts": [NAN]}]
)
def test_bad_constants(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        custom(**change)
