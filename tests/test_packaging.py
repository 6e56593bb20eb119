"""Installed away from the checkout and run with an empty PATH, so with no compiler, kernfold does its job."""

import importlib.util
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
JOB = """
import sys, numpy as np, kernfold as kf
assert kf.__file__.startswith(sys.argv[1]), kf.__file__
x, y = np.random.default_rng(0).random((2, 300, 3))
got = (-((kf.rows(x) - kf.cols(y)) ** 2).sum(-1)).exp() @ y
np.testing.assert_allclose(got, np.exp(-((x[:, None] - y) ** 2).sum(-1)) @ y, rtol=1e-12)
"""


def _run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


def _install_and_work(requirement, folder):
    site = folder / "site"
    _run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement)
    # The declared dependencies and nothing else: `-S` leaves out this environment's other packages.
    for name in ("numpy", "llvmlite", "platformdirs"):
        package = Path(importlib.util.find_spec(name).origin).parent
        for part in (package, package.with_name(f"{name}.libs")):
            if part.exists():
                (site / part.name).symlink_to(part)
    environment = {"PATH": "", "PYTHONPATH": str(site), "KERNFOLD_CACHE_DIR": str(folder / "cache")}
    _run(sys.executable, "-S", "-c", JOB, site, env=environment, cwd=folder)
    report = _run(sys.executable, "-S", site / "bin" / "kernfold", "doctor", env=environment, cwd=folder)
    assert "a Gaussian sum is right" in report


def test_the_wheel(tmp_path):
    _run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("kernfold-*-py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "kernfold/py.typed" in names and any(name.endswith("/LICENSE") for name in names)
    _install_and_work(wheel, tmp_path)


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs a git checkout")
def test_an_install_from_a_git_url(tmp_path):
    _install_and_work(f"git+{ROOT.as_uri()}", tmp_path)
