"""The public names and signatures are frozen: `public_interface.txt` lists them, and each has a docstring.

After adding to the interface, rewrite the list with `python tests/test_public_interface.py`. No line may go or change,
except to gain an optional argument: a new name comes beside the old one.
"""

import argparse
import difflib
import importlib
import inspect
import pickle
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import kernfold as kf
from kernfold.cli import main
from kernfold.keops.__main__ import USAGE

LIST = Path(__file__).with_name("public_interface.txt")
MODULES = ["", ".pairs", ".linalg", ".ops", ".ops.aev", ".inline", ".distributed", ".torch", ".keops"]
# Programs get any other class from a function, so its constructor is free to change.
CONSTRUCTED = (tuple, Exception, kf.ops.AEV)
# Python writes some of these itself, and not the same in each version.
PLUMBING = re.compile(r"__(init|new|repr|reduce|[gs]etstate|getnewargs|deepcopy|replace|annotate\w*)__")
REDUCTIONS = ["all", "any", "argmax", "argmin", "logsumexp", "max", "mean", "min", "prod", "sum"]
OPTIONS = {"acc_dtype": "float64", "compensated": True, "device": "cpu", "dtype": "float64", "k": 1}
OPTIONS |= {"precision": "full", "prune": False, "rtol": 0.0, "weights": 1.0}


def _signature(function):
    """Without annotations, which name private modules and print differently in each version."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))


def _members(cls):
    """With those of its bases in kernfold, and the attributes that they declare."""
    names = set()
    for owner in cls.__mro__:
        if owner.__module__.startswith("kernfold"):
            names |= {*vars(owner), *inspect.get_annotations(owner)}
    for name in sorted(names):
        member = inspect.getattr_static(cls, name, None)
        is_special = name.startswith("__") and inspect.isroutine(member) and not PLUMBING.fullmatch(name)
        if is_special or not name.startswith("_"):
            yield name, getattr(cls, name, None)


def _everything():
    for suffix in MODULES:
        module = importlib.import_module(f"kernfold{suffix}")
        yield module.__name__, module
        for name in sorted(module.__all__):
            if not inspect.ismodule(value := getattr(module, name)) or value.__name__[8:] not in MODULES:
                yield f"{module.__name__}.{name}", value
            if inspect.isclass(value):
                yield from ((f"{module.__name__}.{name}.{own}", member) for own, member in _members(value))


def _line(path, value):
    if inspect.ismodule(value):
        return f"\nmodule {path}"
    if inspect.isclass(value):
        bases = [each.__name__ for each in value.__mro__ if each in (tuple, RuntimeError, torch.nn.Module)]
        bases += ["Operator"] * (kf.linalg.Operator in value.__mro__[1:])
        is_constructed = issubclass(value, CONSTRUCTED) and vars(value).keys() & {"__init__", "__new__"}
        arguments = _signature(value) if is_constructed else ""
        return f"class {path}{arguments}" + "".join(f" extends {base}" for base in bases)
    if not inspect.isroutine(value):
        return path
    # A method that passes its arguments on to the dense function of its name spells them out in its docstring.
    spelled = re.match(rf"`{path.rpartition('.')[2]}(\(.*?\))`: ", value.__doc__ or "")
    signature = _signature(value)
    return f"{path}{signature}" + (f", as {spelled[1]}" if spelled and "**kwargs" in signature else "")


def _attributes():
    examples = [kf.ops.AEV.ani1x(), kf.linalg.ConvergenceError(""), kf.inline.CompileError("")]
    for each in examples:
        own = vars(each).keys() - vars(torch.nn.Module()).keys()
        yield f"{type(each).__name__}: {', '.join(sorted(name for name in own if name[0] != '_'))}"


def _takes(reduction, option):
    try:
        getattr(kf.rows(np.ones((2, 3))), reduction)(axis=-1, **{option: OPTIONS[option]})
    except TypeError:
        return False
    return True


def _commands(parser):
    arguments = [each for each in parser._actions if not isinstance(each.choices, dict)]
    words = ["|".join(each.option_strings or each.choices or [each.dest]) for each in arguments]
    yield " ".join([parser.prog, *(f"[{word}]" for word in words)])
    for action in parser._actions:
        for command in action.choices.values() if action not in arguments else ():
            yield from _commands(command)


def _parser():
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        pytest.raises(SystemExit),
    ):
        main([])
    return parse.call_args.args[0]


def _variables():
    sources = (path.read_text(encoding="utf-8") for path in Path(kf.__file__).parent.rglob("*.py"))
    return sorted({name for text in sources for name in re.findall(r'"((?:KERNFOLD|KEOPS|PYKEOPS)_[A-Z_]+)"', text)})


def listing():
    lines = ["# Names", *(_line(*each) for each in _everything())]
    lines += ["\n# Attributes of instances\n", *_attributes()]
    lines += ["\n# The **options of reductions\n"]
    lines += [f"{name}: {', '.join(option for option in OPTIONS if _takes(name, option))}" for name in REDUCTIONS]
    lines += ["\n# Operators in saved torch graphs\n"]
    lines += [str(getattr(torch.ops.kernfold, name).default._schema) for name in ("aev", "replay")]
    lines += ["\n# Commands\n", *_commands(_parser()), *re.findall(r"python -m .*\]", USAGE)]
    lines += ["\n# Environment variables\n", *_variables()]
    return "\n".join(lines) + "\n"


def test_the_interface_is_the_one_that_is_listed():
    listed, live = LIST.read_text(encoding="utf-8").splitlines(), listing().splitlines()
    changes = [*difflib.unified_diff(listed, live, "listed", "live", n=0, lineterm="")]
    assert not changes, "\n".join([*changes, __doc__])


def _is_documented(path, value):
    name = path.rpartition(".")[2]
    if inspect.isclass(value):
        # A named tuple without a docstring is given its signature for one.
        return bool(value.__doc__) and not value.__doc__.startswith(f"{name}(")
    needs_one = inspect.ismodule(value) or inspect.isroutine(value) or isinstance(value, property)
    return not needs_one or name.startswith("__") or bool(inspect.getdoc(value))


def test_every_public_name_has_a_docstring():
    assert [path for path, value in _everything() if not _is_documented(path, value)] == []


def test_every_function_and_class_can_be_sent_to_another_process():
    modules = [importlib.import_module(f"kernfold{suffix}") for suffix in MODULES]
    found = [value for module in modules for name in module.__all__ if callable(value := getattr(module, name))]
    assert kf.linalg.solve in found and pickle.loads(pickle.dumps(found)) == found


def test_a_pickled_method_is_the_same_method():
    lazy = kf.rows(np.ones((2, 3)))
    for name, member in _members(kf.LazyArray):
        if inspect.isfunction(member) and not name.startswith("_"):
            found = pickle.loads(pickle.dumps(getattr(lazy, name)))
            # These are other names for `matmul`.
            assert found.__func__ is (kf.LazyArray.matmul if name in ("bmm", "mm", "mv") else member), name


def test_every_public_module_is_listed_and_is_an_attribute():
    assert all(getattr(kf, name[1:]).__name__ == f"kernfold{name}" for name in MODULES if name.count(".") == 1)
    assert kf.ops.AEV is kf.ops.aev.AEV


def test_every_class_that_an_annotation_returns_can_be_named():
    everything = dict(_everything())
    exported = {value.__name__ for value in everything.values() if inspect.isclass(value)}
    sources = (path.read_text(encoding="utf-8") for path in Path(kf.__file__).parent.rglob("*.py"))
    classes = {name for text in sources for name in re.findall(r"^class (\w+)", text, re.MULTILINE)}
    returned = {
        name
        for value in everything.values()
        if inspect.isroutine(value) and not (inspect.getdoc(value) or "").startswith("For solvers")
        for name in re.findall(r"\w+", str(inspect.signature(value).return_annotation))
    }
    assert {"LazyArray", "Softmax"} <= returned & classes <= exported


if __name__ == "__main__":
    LIST.write_text(listing(), encoding="utf-8", newline="\n")
