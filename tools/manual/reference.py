"""A Griffe extension. Functions that kernfold makes from tables look like plain attributes in its source."""

import importlib
import inspect

import griffe

MODULES = ["", ".pairs", ".linalg", ".ops", ".ops.aev", ".inline", ".distributed", ".torch", ".keops"]


def _function(name: str, function: object) -> griffe.Function:
    parameters = [
        griffe.Parameter(
            each.name,
            kind=griffe.ParameterKind[each.kind.name.lower()],
            default=None if each.default is each.empty else repr(each.default),
        )
        for each in inspect.signature(function).parameters.values()
    ]
    described = griffe.Function(name, parameters=griffe.Parameters(*parameters))
    if text := inspect.getdoc(function):
        described.docstring = griffe.Docstring(text, parent=described)
    return described


def _complete(parent: griffe.Module | griffe.Class, live: object, names: list[str]) -> None:
    for name in names:
        value, known = getattr(live, name, None), parent.all_members.get(name)
        if inspect.isfunction(value) and (known is None or known.is_attribute or not known.docstring):
            parent.set_member(name, _function(name, value))
        elif inspect.isclass(value) and known is not None and known.is_class:
            own = [each for each in dir(value) if _is_ours(getattr(value, each, None))]
            _complete(known.final_target if known.is_alias else known, value, own)


def _is_ours(member: object) -> bool:
    return inspect.isfunction(member) and member.__module__.startswith("kernfold")


class FunctionsFromTables(griffe.Extension):
    """Takes their signatures and docstrings from the imported package, and so those that a method inherits."""

    def on_package(self, *, pkg: griffe.Module, loader: griffe.GriffeLoader, **options: object) -> None:
        if pkg.name == "kernfold":
            for suffix in MODULES:
                live = importlib.import_module(f"kernfold{suffix}")
                _complete(pkg.modules_collection[live.__name__], live, live.__all__)
