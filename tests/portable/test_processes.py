"""Threads, spawned workers, Ctrl-C and the console."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from interpreter import run_python

import kernfold as kf
from kernfold.backends.cpu import jit
from kernfold.backends.cuda import bindings
from kernfold.runtime import cores, cpu_launch, dispatch, threads

from .dense import assert_close, clouds, dense_sqdist, lazy_sqdist
from .frames import spilling


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    monkeypatch.delenv("KERNFOLD_NUM_THREADS", raising=False)
    yield
    kf.set_num_threads(None)


def gauss(x, y):
    return (-lazy_sqdist(x, y)).exp().sum(1, prune=False)


def test_the_same_bits_on_any_number_of_threads(monkeypatch):
    (x, y), helpers, work = clouds(2000, 2000, dtype=np.float32), [], threads._help
    monkeypatch.setattr(threads, "_help", lambda *args: (helpers.append(threading.get_ident()), work(*args)))
    kf.set_num_threads(1)
    alone = gauss(x, y)
    assert not helpers
    kf.set_num_threads(5)
    attempts = 500
    # On a busy machine, the caller may finish before a helper starts.
    while len(helpers) < 4 and (attempts := attempts - 1):
        assert np.array_equal(gauss(x, y), alone)
    assert helpers
    assert_close(alone[:50], np.exp(-dense_sqdist(x[:50], y)).sum(1))


def test_callers_compile_and_run_in_several_threads():
    jobs = [clouds(300, 200, 4 + job % 2) for job in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for got, job in zip(pool.map(gauss, *zip(*jobs, strict=True)), jobs, strict=True):
            assert_close(got, np.exp(-dense_sqdist(*job)).sum(1))


def test_a_large_frame_on_a_new_and_small_stack():
    """Windows has not yet committed the pages of a new thread's stack."""
    lazy, dense = spilling()
    lazy.sum(1)
    before = threading.stack_size(256 * 1024)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert_close(pool.submit(lazy.sum, 1).result(), dense.sum(1), slack=10)
    finally:
        threading.stack_size(before)


def test_a_lazy_array_goes_to_a_spawned_worker():
    x, y = clouds(300, 200)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        got = pool.submit(kf.sum, (-lazy_sqdist(x, y)).exp(), 1).result(timeout=300)
    assert np.array_equal(got, gauss(x, y))
    assert_close(got, np.exp(-dense_sqdist(x, y)).sum(1))


def test_ctrl_c_stops_a_long_reduction():
    x, y = clouds(4 * 10**6, 10**6, dtype=np.float32)
    want, started, run = gauss(x[:900], y[:900]), threading.Event(), threads.threads_for

    def interrupt():
        started.wait()
        time.sleep(0.3)
        signal.raise_signal(signal.SIGINT)

    # A shell starts a background job with the signal ignored.
    before, start = signal.signal(signal.SIGINT, signal.default_int_handler), time.monotonic()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threads, "threads_for", lambda *args: (started.set(), run(*args))[1])
        threading.Thread(target=interrupt, daemon=True).start()
        gauss(x, y)
    signal.signal(signal.SIGINT, before)
    assert time.monotonic() - start < 90 and np.array_equal(gauss(x[:900], y[:900]), want)


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_threads_follow_the_affinity_mask_of_windows():
    kernel32, this_process = ctypes.windll.kernel32, ctypes.c_void_p(-1)
    own, every = ctypes.c_size_t(), ctypes.c_size_t()
    assert kernel32.GetProcessAffinityMask(this_process, ctypes.byref(own), ctypes.byref(every))
    assert kernel32.SetProcessAffinityMask(this_process, ctypes.c_size_t(own.value & -own.value))
    try:
        assert kf.get_num_threads() == 1
    finally:
        kernel32.SetProcessAffinityMask(this_process, own)


def test_macos_has_no_affinity_and_no_cuda(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.setattr(cores, "quota_cores", lambda: None)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert kf.get_num_threads() == 10
    with pytest.raises(kf.CudaUnavailableError, match="does not exist for macOS"):
        bindings.load("nvrtc")


@pytest.mark.parametrize(("platform", "quote"), [("win32", '"'), ("linux", "'")])
def test_pip_commands_suit_the_shell(platform, quote, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    assert bindings.pip_command("a>=1,<2", "b-c") == f"pip install {quote}a>=1,<2{quote} b-c"


def test_a_ban_on_generated_code_is_an_error(monkeypatch):
    def refuse():
        raise PermissionError

    monkeypatch.setattr(jit.llvm, "check_jit_execution", refuse)
    monkeypatch.setattr(jit, "_check_execution", jit._check_execution.__wrapped__)
    dispatch.launch_for.cache_clear()
    cpu_launch._loaded.cache_clear()
    with pytest.raises(RuntimeError, match="may not execute"):
        gauss(*clouds(3, 4))


def test_nothing_needs_posix_or_a_default_encoding(tmp_path):
    """The doctor's output goes to a pipe whose code page lacks some letters of the cache's path."""
    code = """
        import os, sys, warnings
        import numpy
        sys.modules.update(fcntl=None, resource=None, pwd=None, torch=None)
        for name in ("fork", "register_at_fork", "sched_getaffinity"):
            vars(os).pop(name, None)
        warnings.filterwarnings("error", category=EncodingWarning, module="kernfold")
        import kernfold.inline, kernfold.keops.numpy, kernfold.ops
        from kernfold.cli import main
        sys.exit(main(["doctor"]))
    """
    folder = tmp_path / "Zoë 数据"
    done = run_python(code, KERNFOLD_CACHE_DIR=str(folder), PYTHONIOENCODING="ascii", PYTHONWARNDEFAULTENCODING="1")
    assert r"Zo\xeb \u6570\u636e" in done.stdout and "a Gaussian sum is right" in done.stdout
    assert list(folder.glob("*.kernel"))
