"""Make the names `pykeops` and `keopscore` lead to this package."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Final

_HOMES: Final = {"pykeops": "kernfold.keops", "keopscore": "kernfold.keops.keopscore"}
# Holds a `pykeops` and a `keopscore` that call `install`, for interpreters that have it on their path.
_SHIMS: Final = str(Path(__file__).parent.parent / "_shims")


def _own_name(name: str) -> str | None:
    top, dot, rest = name.partition(".")
    return _HOMES[top] + dot + rest if top in _HOMES else None


class _Switch:
    """A finder and loader. A module is the same object under both its names, so that its state is too."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if (own := _own_name(name)) is None:
            return None
        if (found := importlib.util.find_spec(own)) is None:
            return None
        spec = ModuleSpec(name, self, origin=found.origin, loader_state=own)  # type: ignore[arg-type]
        spec.submodule_search_locations = found.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        name, own = module.__spec__.name, module.__spec__.loader_state
        sys.modules[name] = importlib.import_module(own)
        # Importing one of these again would bind it over a function of the same name in its package.
        for inner in [each for each in [*sys.modules] if each.rpartition(".")[0] == own and own.endswith(".cluster")]:
            sys.modules[name + inner.removeprefix(own)] = sys.modules[inner]


_SWITCH: Final = _Switch()


def _is_foreign(name: str) -> bool:
    module = sys.modules.get(name)
    origin = getattr(module, "__file__", None) or ""
    return module is not None and module.__name__ != _HOMES[name] and os.path.dirname(origin) != _SHIMS


def install(*, children: bool = False) -> None:
    """From now on `import pykeops` and `import keopscore` give kernfold's, whether or not the originals are installed.

    With `children`, so they do in Python processes that this one starts, by way of PYTHONPATH.
    """
    for name in filter(_is_foreign, _HOMES):
        origin = getattr(sys.modules[name], "__file__", "an unknown place")
        raise RuntimeError(
            f"The original {name} is already imported, from {origin}. "
            "Modules that imported it would keep using it. Call kernfold.keops.install() before those imports, "
            "or start the program with `python -m kernfold.keops`."
        )
    if _SWITCH in sys.meta_path:
        sys.meta_path.remove(_SWITCH)
    sys.meta_path.insert(0, _SWITCH)
    if children:
        others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", _SHIMS)]
        os.environ["PYTHONPATH"] = os.pathsep.join([_SHIMS, *others])
        # multiprocessing gives its children this path instead.
        if _SHIMS not in sys.path:
            sys.path.insert(0 if sys.flags.safe_path else 1, _SHIMS)


def replace_shim(name: str) -> None:
    install()
    del sys.modules[name]
    importlib.import_module(name)
