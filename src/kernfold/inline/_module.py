"""The kernels of one source, by name."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, Final

import numpy as np

from kernfold.backends.cuda import driver
from kernfold.backends.cuda.bindings import CudaUnavailableError
from kernfold.frameworks import symbolic_kind
from kernfold.frameworks.dynamo import methods_never_traced
from kernfold.inline._arrays import current_place, dtype_name
from kernfold.inline._build import Build
from kernfold.inline._kernel import INSTEAD, Kernel
from kernfold.inline._source import Source, literal

_C_TYPES: Final = {
    **{"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float", "float64": "double", "bool": "bool"},
    **{"float8_e4m3fn": "__nv_fp8_e4m3", "float8_e5m2": "__nv_fp8_e5m2"},
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def _architecture(arch: Any) -> int:
    if arch is not None:
        if not (found := re.fullmatch(r"sm_([1-9]\d{1,2})a?", str(arch))):
            raise ValueError(f"arch must name one architecture, such as 'sm_90', not {arch!r}.")
        return int(found[1])
    try:
        driver.device_count()
        return driver.device(current_place()[1]).architecture
    except CudaUnavailableError as error:
        raise CudaUnavailableError(f"{error} To compile without a GPU, pass an arch such as 'sm_90'.") from error


def _template_argument(value: Any) -> str:
    if isinstance(value, str | int | np.integer | np.bool_):
        return literal(value)
    name = dtype_name(np.dtype(value) if isinstance(value, type) and issubclass(value, np.generic) else value)
    if name not in _C_TYPES:
        raise TypeError(f"A template takes integers, real dtypes, and C++ as a string, not {value!r}.")
    return _C_TYPES[name]


def _compact(name: str) -> str:
    return re.sub(r"\s*([^\w\s])\s*", r"\1", name.strip())


def _spellings(name: str) -> set[str]:
    """With and without the namespaces, and the template arguments."""
    base, bracket, arguments = _compact(name).partition("<")
    return {start + end for start in (base, base.rpartition("::")[2]) for end in ("", bracket + arguments)}


class KernelFamily:
    """The kernels of a module that share a name: overloads, or the instances of a template.

    Call it as a `Kernel`, and it launches the one that takes those arguments, or raises if none or several do. Index it
    with dtypes, integers or C++ as strings for an instance of the template, as in `module.add[torch.float32]`.
    """

    def __init__(self, module: "Module", name: str, kernels: list[Kernel]) -> None:
        self._module, self._name, self._kernels = module, name, kernels
        self._instances: dict[Any, Any] = {}

    def __repr__(self) -> str:
        return " or ".join(map(repr, self._kernels)) or f"{self._name}<...>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, self._name)

    def __getitem__(self, arguments: Any) -> Any:
        given = arguments if isinstance(arguments, tuple) else (arguments,)
        # Under torch.compile, a graph then serves this length alone.
        given = (*[int(each) if symbolic_kind(each) is int else each for each in given],)
        # 1 and True are equal keys.
        if (key := (*given, *map(type, given))) not in self._instances:
            self._instances[key] = self._module[f"{self._name}<{', '.join(map(_template_argument, given))}>"]
        return self._instances[key]

    def __call__(self, *arguments: Any, **sizes: Any) -> None:
        if not self._kernels:
            raise TypeError(f"{self._name} is a template. Name an instance, as in module.{self._name}['float'].")
        if (instead := INSTEAD.get()) is not None:
            return instead()
        fitting, refusals = [], []
        for kernel in self._kernels:
            try:
                kernel.arguments.packed(arguments)
                fitting.append(kernel)
            except (TypeError, ValueError) as error:
                refusals.append(error)
        if not fitting:
            kind = ValueError if any(isinstance(each, ValueError) for each in refusals) else TypeError
            raise kind("\n".join([f"No kernel named {self._name} takes these arguments.", *map(str, refusals)]))
        if len(fitting) > 1:
            choices = ", ".join(f"module[{repr(each)!r}]" for each in fitting)
            raise TypeError(f"Several kernels named {self._name} take these arguments. Call one of {choices}.")
        return fitting[0](*arguments, **sizes)


class Module:
    """What `cuda` returns. Its only attributes are its kernels, and iterating over it gives their names.

    `module["name"]` also takes namespaces and template arguments, and compiles an instance that is new.
    """

    def __init__(self, source: Source, arch: str | None) -> None:
        self.__source, self.__arch = source, arch
        self.__build = build = Build(source, _architecture(arch))
        self.__found: dict[str, Any] = {}
        self.__named: dict[str, list[Kernel]] = {}
        for symbol, signature in build.signatures.items():
            kernel = Kernel(symbol, build, (self, str(signature)))
            asked = {_compact(name) for name, own in build.instances.items() if own == symbol}
            for name in {*_spellings(signature.name), *asked, _compact(str(signature))}:
                self.__named.setdefault(name, []).append(kernel)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({each.name for each in self.__build.signatures.values()}))

    def __dir__(self) -> list[str]:
        return [name for name in self.__named if name.isidentifier()]

    def __repr__(self) -> str:
        kernels = "; ".join(sorted(map(str, self.__build.signatures.values())))
        return f"<CUDA module for sm_{self.__build.architecture}: {kernels or 'no kernels'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """By the public function, which later releases keep."""
        from kernfold.inline import cuda

        options = self.__source._asdict()
        del options["file"]
        return partial(cuda, options.pop("text"), arch=self.__arch, **options), ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_Module__")):
            raise AttributeError(name)
        try:
            return vars(self).setdefault(name, self[name])
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str):
            raise TypeError(f"A kernel is named by a string, not {name!r}.")
        if name not in self.__found:
            self.__found.setdefault(name, self.__look_up(_compact(name)))
        return self.__found[name]

    def __look_up(self, name: str) -> Kernel | KernelFamily:
        kernels, base = self.__named.get(name, []), name.partition("<")[0]
        if kernels:
            templates = {repr(each).partition("<")[0] for each in kernels if re.match(r"[\w:]+<", repr(each))}
            if len(kernels) == 1 and not (templates and name == base):
                return kernels[0]
            # A new instance needs the namespace.
            return KernelFamily(self, templates.pop() if len(templates) == 1 else name, kernels)
        if name != base:
            return self.__instance(name)
        # The compiler says nothing of a template until it has an instance.
        own = re.escape(name.rpartition("::")[2])
        declared = rf"\btemplate\s*<(?:(?!__device__)[^;{{])*\b{own}\s*\("
        if name and re.search(declared, self.__build.code):
            return KernelFamily(self, name, [])
        raise KeyError(f"The source has no kernel named {name!r}. It has: {', '.join(self) or 'none'}.")

    def __instance(self, name: str) -> Kernel:
        if self.__build.has_variables:
            raise ValueError(
                f"{name} would be compiled apart, with its own copy of the source's __device__ variables. "
                f"Pass templates=[{name!r}] to kf.inline.cuda."
            )
        build = Build(self.__source._replace(templates=(name,)), self.__build.architecture, self.__build)
        return self.__named.setdefault(name, [Kernel(build.instances[name], build, (self, name))])[0]


methods_never_traced(Module)
methods_never_traced(KernelFamily)
