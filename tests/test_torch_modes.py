"""Eager calls within torch's modes. Streams and CUDA graphs are in test_gpu.py."""

import pytest
import torch
from support import assert_close, dense_gauss, lazy_gauss, random
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from traced_cases import PAIR_SETS, PROGRAMS, as_tuple, assert_same_results, densely, inputs, on_arrays, over_pairs

import kernfold as kf


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", PROGRAMS)
def test_autocast_leaves_a_reduction_its_precision(name, half, device):
    tensors = inputs(11, 13, (), device, torch.float32)
    with torch.autocast(device, half):
        got = on_arrays(name)(*tensors)
        assert_same_results(got, densely(name, *tensors), tensors, 1e-4)
    assert as_tuple(got)[0].dtype in (torch.float32, torch.bool)


def test_what_autocast_has_narrowed_joins_a_formula(device):
    layer, x = torch.nn.Linear(3, 3, device=device), random(9, 3, dtype=torch.float32, device=device)
    with torch.autocast(device, torch.bfloat16):
        features = layer(x)
        got = lazy_gauss(features, x) @ x
    assert (features.dtype, got.dtype) == (torch.bfloat16, torch.float32)
    assert_close(got, dense_gauss(features, x) @ x.cpu().double())
    assert torch.autograd.grad(got.sum(), layer.weight)[0].abs().sum() > 0


@pytest.mark.parametrize("name", PAIR_SETS)
def test_a_set_from_inference_mode_serves_training(name, device):
    arrays, build, _ = PAIR_SETS[name]
    x, y, b, s = inputs(11, 13, (), device)
    with torch.inference_mode():
        pairs = build(x, y, *(torch.tensor(each, device=device) for each in arrays(11, 13)))
        inferred = over_pairs(pairs, x * 1, y, b)
        assert_close(on_arrays("attention")(x * 1, y, b, s), densely("attention", x, y, b, s))
    trained = over_pairs(pairs, x, y, b)
    assert all(each.is_inference() for each in inferred)
    assert_same_results(trained, inferred)
    assert torch.autograd.grad(trained[0].sum(), y)[0].abs().sum() > 0


def _saving_everything():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_SAVE)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": _saving_everything}],
    ids=["reentrant", "plain", "selective"],
)
@pytest.mark.parametrize("name", ["product", "attention", "softmax within"])
def test_activation_checkpointing(name, options, device):
    tensors = inputs(11, 13, (), device)
    got = checkpoint(lambda x, *rest: on_arrays(name)(x.sin(), *rest).cos(), *tensors, **options)
    got.sum().backward()
    want = densely(name, tensors[0].sin(), *tensors[1:]).cos()
    assert_close(got, want)
    for tensor, gradient in zip(tensors, torch.autograd.grad(want.sum(), tensors, materialize_grads=True), strict=True):
        assert_close(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad, gradient, 1e-10)


def _kinds(results):
    return [(each.shape, each.dtype) for each in as_tuple(results)]


@pytest.mark.parametrize("kind", ["meta", "fake"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_tensors_without_values_give_shapes_and_launch_nothing(name, kind, launches):
    tensors = inputs(11, 13, (5,))
    with FakeTensorMode() if kind == "fake" else torch.device("meta"):
        own = [torch.empty(each.shape, dtype=each.dtype, requires_grad=True) for each in tensors]
        got = as_tuple(on_arrays(name)(*own))
        if got[0].requires_grad:
            assert _kinds(torch.autograd.grad(got[0].sum(), own[:2])) == _kinds(own[:2])
    assert _kinds(got) == _kinds(densely(name, *tensors)) and not launches
    assert all(each.is_meta == (kind == "meta") for each in got)


@pytest.mark.parametrize("name", PAIR_SETS)
def test_pair_sets_of_meta_tensors(name):
    arrays, build, _ = PAIR_SETS[name]
    x, y, b, _ = inputs(11, 13, (), "meta")
    pairs = build(x, y, *(torch.tensor(each, device="meta") for each in arrays(11, 13)))
    assert [each.shape for each in over_pairs(pairs, x, y, b)] == [(11, 2), (13,), (11,)]


def test_meta_tensors_cannot_count_neighbours():
    x = torch.empty(5, 3, device="meta")
    with pytest.raises(NotImplementedError, match="depends on values"):
        lazy_gauss(x, x).on(kf.pairs.within(x, x, 0.1)).values()
