"""Checks that need the original pykeops installed. It is never imported in this process."""

import os
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from importlib import metadata
from xml.etree import ElementTree

import numpy as np
import pytest
import surface

import kernfold as kf


def test_the_tests_in_the_pykeops_wheel_pass(tmp_path):
    wheel = metadata.distribution("pykeops")
    assert wheel.version == "2.3"
    for path in wheel.locate_file("pykeops/test").glob("test_*.py"):
        shutil.copy(path, tmp_path)
    (tmp_path / "conftest.py").write_text("import pykeops\nassert pykeops.__name__ == 'kernfold.keops'\n")
    command = [sys.executable, "-m", "kernfold.keops", "-m", "pytest", "--tb=short", "--junitxml=report.xml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stdout + done.stderr
    cases = ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    outcomes = Counter(next((child.tag for child in case), "passed") for case in cases)
    assert outcomes == ({"passed": 75} if kf.gpu_count() else {"passed": 72, "skipped": 3})


@pytest.mark.full
def test_every_name_gives_what_the_original_gives(tmp_path):
    """The original needs a C++ compiler, and takes about 10 minutes on an empty cache."""
    environment = {"KEOPS_CACHE_FOLDER": str(tmp_path), **os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, surface.__file__, tmp_path / "results"], env=environment, check=True)
    name, wanted = pickle.loads((tmp_path / "results").read_bytes())
    found = surface.results()
    assert name == "pykeops" and found.keys() == wanted.keys()
    for case, parts in wanted.items():
        for got, want in zip(found[case], parts, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), case
            # The original takes powers in float32.
            tolerance = 2e-6 if "Powf" in case or "x**y" in case or want.dtype == np.float32 else 1e-10
            np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=case)


def test_that_comparison_covers_every_name():
    from pykeops.torch import ComplexLazyTensor

    from kernfold.keops._core.vocabulary import WORDS

    with open(surface.__file__) as file:
        words = set("".join(c if c.isalnum() or c == "_" else " " for c in file.read()).split())
    words |= {f"Complex{word}" for word in words} | {f"{word}_reduction" for word in words}
    methods = {name for name in dir(ComplexLazyTensor) if callable(getattr(ComplexLazyTensor, name, None))}
    # The last two always fail in the original.
    left_out = {"reduction", "grad_matrix", "difference_matrix"}
    assert {name for name in methods | set(WORDS) if name[0] != "_"} - words == left_out
