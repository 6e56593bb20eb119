"""The many small modules from which pykeops programs import what a package itself offers."""

import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Final

FRAMEWORK: Final = {
    "lazytensor": "",
    "lazytensor.LazyTensor": "LazyTensor ComplexLazyTensor Var Vi Vj Pm",
    "generic": "",
    "generic.generic_red": "Genred",
    "generic.generic_ops": "Genred generic_sum generic_logsumexp generic_argmin generic_argkmin",
    "operations": "KernelSolve",
}
CLUSTER: Final = {
    "grid_cluster": "grid_cluster",
    "matrix": "from_matrix",
    "utils": "sort_clusters cluster_ranges cluster_centroids cluster_ranges_centroids swap_axes",
}


def add_deep_paths(package: str, contents: Mapping[str, str]) -> None:
    """Each key becomes a module under `package`, with those of its names. One without names is a package."""
    for path, names in contents.items():
        spec = ModuleSpec(f"{package}.{path}", None, is_package=not names)
        module = sys.modules[spec.name] = module_from_spec(spec)
        vars(module).update({name: getattr(sys.modules[package], name) for name in names.split()})
        parent, _, last = spec.name.rpartition(".")
        # A function keeps its name from the module that holds it.
        vars(sys.modules[parent]).setdefault(last, module)
