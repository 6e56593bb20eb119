"""The three ways in, and the modules that they lead to."""

import importlib
import os
import subprocess
import sys
import textwrap

import pykeops
import pytest
from support import run_python

import kernfold as kf

# A stand-in for the original, which must never be imported.
ORIGINAL = "raise SystemExit('the original was imported')"
WORK = """
import importlib.util, sys
assert importlib.util.find_spec("pykeops") and importlib.util.find_spec("pykeops.numpy.cluster")
import numpy, keopscore, pykeops.numpy
assert pykeops.numpy.Vi(numpy.ones((3, 1))).sum(0) == 3 and keopscore.auto_factorize is False
assert pykeops is sys.modules["kernfold.keops"] and "torch" not in sys.modules
"""


@pytest.fixture
def run(tmp_path):
    """Runs Python in a folder of its own, with the stand-ins on its path."""
    for name in ("pykeops", "keopscore"):
        (tmp_path / "site" / name).mkdir(parents=True)
        (tmp_path / "site" / name / "__init__.py").write_text(ORIGINAL)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))

    def python(*args, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": path}, "timeout": 300}
        return subprocess.run([sys.executable, *args], capture_output=True, text=True, check=False, **options)

    return python


def test_importing_shadows_nothing_and_is_quiet(run):
    code = """
        import sys, kernfold.keops.numpy
        assert not {"pykeops", "keopscore", "torch", "cuda.bindings.driver"} & set(sys.modules)
        import pykeops
    """
    done = run("main.py", main=code)
    assert (done.stdout, done.stderr) == ("", "the original was imported\n")


def test_install(run):
    done = run("-c", "import kernfold as kf; kf.keops.install(); kf.keops.install()" + WORK + "kf.keops.install()")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("name", ["pykeops", "keopscore"])
def test_install_comes_too_late_after_the_original(name, run):
    done = run("-c", f"import {name}, kernfold.keops; kernfold.keops.install()", **{name: ""})
    assert f"RuntimeError: The original {name} is already imported" in done.stderr


PROGRAM = """
import atexit, multiprocessing, pickle, subprocess, sys

def work():
    import work

if __name__ == "__main__":
    work()
    for method in set(multiprocessing.get_all_start_methods()):
        child = multiprocessing.get_context(method).Process(target=work)
        child.start()
        child.join()
        assert child.exitcode == 0, method
    subprocess.run([sys.executable, "work.py"], check=True)
    subprocess.run([sys.executable, "-c", "from keopscore.config import config; import work"], check=True)
    atexit.register(lambda: print(pickle.loads(pickle.dumps(work)).__name__))
    print(sys.argv[1:], sys.argv[0].endswith("program.py"), __file__.endswith("program.py"))
    sys.exit(7)
"""


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"]])
def test_the_runner_and_its_children(how, run):
    done = run("-m", "kernfold.keops", *how, "-m", "--help", program=PROGRAM, work=WORK)
    assert (done.returncode, done.stdout, done.stderr) == (7, "['-m', '--help'] True True\nwork\n", "")


def test_the_runner_finds_modules_as_python_does(run, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "__main__.py").write_text("import sys; print(sys.path[0], sys.argv, __name__, __builtins__)")
    for target in ("folder", os.path.join("folder", "__main__.py")):
        assert run("-m", "kernfold.keops", target, "1").stdout == run(target, "1").stdout != ""


@pytest.mark.parametrize(
    ("args", "words"),
    [([], "usage"), (["-m"], "usage"), (["-x"], "usage"), (["lost.py"], "no such file"), (["-m", "lost"], "No module")],
)
def test_the_runner_refuses(args, words, run):
    done = run("-m", "kernfold.keops", *args)
    assert done.returncode and words in done.stderr and "Traceback" not in done.stderr


DEEP_PATHS = {
    "lazytensor.LazyTensor": "LazyTensor ComplexLazyTensor Var Vi Vj Pm",
    "generic.generic_red": "Genred",
    "generic.generic_ops": "generic_sum generic_logsumexp generic_argmin generic_argkmin",
    "operations": "KernelSolve",
    "cluster.grid_cluster": "grid_cluster",
    "cluster.matrix": "from_matrix",
    "cluster.utils": "sort_clusters cluster_ranges cluster_centroids cluster_ranges_centroids swap_axes",
}


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_deep_paths_lead_to_the_same_objects(framework):
    for path, names in DEEP_PATHS.items():
        module = importlib.import_module(f"pykeops.{framework}.{path}")
        home = importlib.import_module(f"kernfold.keops.{framework}" + ".cluster" * ("cluster" in path))
        assert all(
            callable(getattr(module, name)) and getattr(module, name) is getattr(home, name) for name in names.split()
        )
    names = {}
    exec(f"from pykeops.{framework} import *", names)
    assert {"LazyTensor", "ComplexLazyTensor", "generic_sum"} <= names.keys()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"pykeops.{framework}.lost")


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_the_tools_and_the_self_test(framework, capsys):
    tools = pykeops.common.utils.get_tools(framework)
    assert type(tools) is getattr(getattr(pykeops, framework).utils, f"{framework}tools")
    x = tools.array([[2, 1], [0, 4]], "float64", "cpu")
    assert tools.is_tensor(x) and tools.dtypename(tools.dtype(x)) == "float64" and tools.size(x) == 4
    assert tools.numpy(tools.solve(x, tools.eye(2, "float64"))).tolist() == [[0.5, -0.125], [0, 0.25]]
    assert tools.permute(x, 1, 0).tolist() == tools.contiguous(tools.transpose(x)).tolist() == [[2, 0], [1, 4]]
    assert tools.long(tools.arraysum(tools.tile(tools.view(x, (1, 4)), (2, 1)), 0)).tolist() == [4, 2, 0, 8]
    assert tools.norm(tools.log(tools.exp(tools.copy(x)))) == pytest.approx(21**0.5)
    assert tools.rand(2, 3).shape == tools.randn(2, 3).shape == tools.zeros((2, 3), "float32").shape
    assert getattr(pykeops, f"test_{framework}_bindings")() is None
    assert capsys.readouterr().out == f"pyKeOps with {framework} bindings is working!\n"


def test_what_clients_read_and_set():
    import keopscore.config.config

    assert (pykeops.__version__, pykeops.default_device_id, pykeops.common.utils.axis2cat(1)) == ("2.3", 0, 0)
    assert pykeops.numpy_found and pykeops.torch_found and pykeops.config.torch_found
    assert pykeops.common.gpu_utils.get_gpu_number() == kf.gpu_count()
    assert keopscore.config.config.use_cuda is pykeops.show_cuda_status is (kf.gpu_count() > 0)


def test_the_build_folder_and_the_environment(tmp_path):
    code = f"""
        import os, pathlib
        del os.environ["KERNFOLD_CACHE_DIR"]
        import kernfold.keops as pykeops
        assert not pykeops.verbose and pykeops.get_build_folder() == {str(tmp_path / "kernfold")!r}
        pykeops.set_build_folder(folder := pathlib.Path({str(tmp_path)!r}))
        pykeops.test_numpy_bindings()
        assert list(folder.glob("*.kernel"))
        (folder / "mine.kernel").touch()
        pykeops.clean_pykeops()
        assert [path.name for path in folder.iterdir()] == ["mine.kernel"]
        pykeops.check_health()
    """
    assert "a Gaussian sum is right" in run_python(code, KEOPS_CACHE_FOLDER=str(tmp_path), KEOPS_VERBOSE="0").stdout
