"""The examples of hand-written kernels. They are compiled anywhere, and run on a GPU."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from support import run_python

import kernfold as kf
from kernfold.inline._source import Program, Source

pytest.importorskip("cuda.bindings")

ROOT = Path(__file__).parent.parent
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16", torch.float32: "float"}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("inline_conv2d")


@pytest.mark.parametrize("name", ["inline_add", "inline_conv2d"])
def test_each_compiles_and_checks_itself_on_a_gpu(name):
    done = run_python(f"import runpy; runpy.run_path({str(ROOT / 'examples' / name)!r} + '.py', run_name='__main__')")
    assert ("torch's" if torch.cuda.is_available() else "Compiled") in done.stdout


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_form_of_the_convolution_compiles_to_tensor_core_instructions(example, architecture):
    names = [f"convolve<{kind}, {tile}>" for kind in TYPES.values() for tile in example.FILTER_TILES]
    path = ROOT / "examples" / "inline_conv2d.cu"
    module = kf.inline.cuda(path, arch=f"sm_{architecture}", defines=example.TILE, templates=names)
    assert len([*module]) == len(names)
    ptx = Program(Source.of(path, example.TILE, (), (), names)).compile(architecture, "compute").code.decode()
    assert ["wmma.mma.sync" in kernel for kernel in ptx.split(".entry")[1:]] == [True] * len(names)


def assert_as_torch(example, dtype, batch, channels, image, filters, window, has_bias, **geometry):
    torch.manual_seed(0)
    shapes = (batch, channels, *image), (filters, channels, *window), (filters,)
    operands = [torch.randn(shape, device="cuda").to(dtype) for shape in shapes[: 2 + has_bias]]
    # The allocator hands this memory out again.
    torch.full((1 << 18,), torch.nan, dtype=dtype, device="cuda")
    got = example.conv2d(*operands, **geometry)
    want = torch.nn.functional.conv2d(*(each.double() for each in operands), **geometry)
    terms = torch.nn.functional.conv2d(*(each.double().abs() for each in operands), **geometry)
    # The result is rounded once. Products are exact, but for those of TF32, whose factors are rounded to 11 bits.
    bound = torch.finfo(dtype).eps / 2 * want.abs() + (2**-10 if dtype is torch.float32 else 2**-18) * terms + 1e-7
    assert got.dtype == dtype and got.shape == want.shape and ((got - want).abs() <= bound).all()


@pytest.mark.parametrize("dtype", TYPES)
def test_the_first_layer_of_alexnet(gpu, example, dtype):
    assert_as_torch(example, dtype, 100, 3, (224, 224), 96, (11, 11), True, stride=4, padding=2)


@pytest.mark.parametrize("dtype", TYPES)
def test_drawn_convolutions(gpu, example, dtype):
    draw = np.random.default_rng(0).integers
    for case in range(80):
        window, stride, dilation, padding = draw([[1], [1], [1], [0]], [[8], [5], [4], [9]], (4, 2))
        image = np.maximum(dilation * (window - 1) + 1 - 2 * padding, 1) + draw(0, 30, 2) * (case % 8 > 0)
        filters = [1, 31, 32, 33, 64, 96, 97, 128, 200, 257][case % 10]
        geometry = {"stride": stride.tolist(), "padding": padding.tolist(), "dilation": dilation.tolist()}
        batch, channels = draw(case > 0, 6), draw(1, 20)
        assert_as_torch(example, dtype, batch, channels, image, filters, window, case % 3 > 0, **geometry)


def test_a_nan_reaches_only_the_windows_that_hold_it(gpu, example):
    x, weight = (torch.ones(shape, dtype=torch.float16, device=gpu) for shape in [(2, 3, 9, 9), (5, 3, 3, 3)])
    x[0, 0, 0, 0] = torch.nan
    got = example.conv2d(x.transpose(2, 3), weight, padding=1)
    want = torch.nn.functional.conv2d(x.cpu().double(), weight.cpu().double(), padding=1)
    torch.testing.assert_close(got.cpu().double(), want, equal_nan=True, rtol=0, atol=0)


def test_a_batch_of_more_than_2_to_the_31_entries(gpu, example):
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB")
    x = torch.ones(2100, 1, 1024, 1024, dtype=torch.float16, device=gpu)
    x[-1] = 3
    got = example.conv2d(x, x.new_ones(5, 1, 2, 2), stride=2)
    assert got.numel() > 2**31 and (got[-1] == 12).all() and (got[-2] == 4).all() and (got[0] == 4).all()
