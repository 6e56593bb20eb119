"""A launch function as a torch operator.

Its derivative is an autograd function within the operator. With `torch.library.register_autograd` in its place,
`torch.func.grad` would raise, and forward mode would be silently wrong.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Final

import torch

from kernfold.frameworks.dynamo import methods_never_traced
from kernfold.frameworks.torch_autograd import is_tracked
from kernfold.frameworks.torch_op import TRANSFORMS_KEY, keep_out_of_cache
from kernfold.frameworks.torch_state import is_traced
from kernfold.inline._kernel import in_place_of_launches
from kernfold.inline._source import strings

Function = Callable[..., Any]

_RESULTS: Final = re.compile(r"-> (Tensor|Tensor\[\]|\((Tensor(, )?)*\)|\(\(Tensor\)\))$")
_REGISTERED: Final[dict[str, tuple["_Operator", Any]]] = {}
_is_alias: Final = torch._C._is_alias_of  # type: ignore[attr-defined]


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _tensors(value: Any) -> list[torch.Tensor]:
    return [each for each in _listed(value) if isinstance(each, torch.Tensor)]


def _substituted(value: Any, substitute: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_substituted(each, substitute, kind) for each in value)
    return substitute(value) if isinstance(value, kind) else value


class _Operator:
    def __init__(self, name: str, launch: Function, mutates: Sequence[str] = (), fake: Function | None = None) -> None:
        self.name, self._launch, self._mutates, self._fake = name, launch, mutates, fake or launch
        self.schema = torch.library.infer_schema(launch, mutates_args=mutates)
        self.signature = inspect.signature(launch)
        self.backward: _Backward | None = None

    def register(self) -> Any:
        namespace, own = self.name.split("::")
        if self.name in _REGISTERED:
            # A notebook runs a cell again. Compiled functions would keep the old backward.
            _REGISTERED.pop(self.name)[1]._destroy()
            if "torch._dynamo" in sys.modules:
                torch.compiler.reset()
        library: Any = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
        library.define(own + self.schema, tags=(torch.Tag.pt2_compliant_tag,))
        _REGISTERED[self.name] = self, library
        library.impl(own, partial(self._run, self._launch, None), "CompositeExplicitAutograd")
        for key in ("Autograd", TRANSFORMS_KEY):
            library.impl(own, self._differentiated, key)
        if self._mutates:
            library.impl(own, self._written, "ADInplaceOrView")
        torch.library.register_fake(self.name, partial(self._run, self._fake, lambda: None), lib=library)
        self.op = getattr(getattr(torch.ops, namespace), own)
        return self.op

    def _run(self, function: Function, instead: Callable[[], None] | None, /, *args: Any, **kwargs: Any) -> Any:
        with in_place_of_launches(instead):
            results = function(*args, **kwargs)
        seen = [each for value in args for each in _tensors(value)]

        def own(result: torch.Tensor) -> torch.Tensor:
            """Compilers assume that a result shares no memory."""
            seen.append(result.clone() if any(_is_alias(result, each) for each in seen) else result)
            return seen[-1]

        return _substituted(results, own)

    def below_autograd(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.op.default(*args, **kwargs)

    def _differentiated(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            # The cache would keep a backward pass that has since been edited.
            keep_out_of_cache(self.name.replace("::", "."))
        tensors = [each for value in args for each in _tensors(value)]
        is_watched = torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0
        is_plain = not (torch._C._are_functorch_transforms_active() or (is_watched and any(map(is_tracked, tensors))))
        if is_plain:
            return self.below_autograd(*args, **kwargs)
        if self._mutates:
            raise RuntimeError(f"{self.name} writes to its arguments, so it has no derivatives. Pass detached tensors.")
        call = _Call(self, self._bound(args, kwargs))
        return self.shaped(_Function.apply(call, *tensors))  # type: ignore[no-untyped-call]

    def _bound(self, args: Any, kwargs: Any) -> dict[str, Any]:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def _written(self, /, *args: Any, **kwargs: Any) -> Any:
        """Autograd learns that tensors which it may have saved have changed."""
        arguments = self._bound(args, kwargs)
        torch.autograd.graph.increment_version([each for name in self._mutates for each in _tensors(arguments[name])])
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self.op.default(*args, **kwargs)

    def shaped(self, results: Sequence[Any]) -> Any:
        """As `launch` returns them."""
        return results[0] if self.schema.endswith("Tensor") else [*results] if self.schema[-1] == "]" else (*results,)


class _Call:
    """The arguments, with the position of each tensor in its place. Not a tuple, which torch.func would take apart."""

    class Position(int):
        pass

    def __init__(self, operator: _Operator, arguments: dict[str, Any]) -> None:
        self.operator, self.counts = operator, [len(_tensors(value)) for value in arguments.values()]
        positions = map(self.Position, range(sum(self.counts)))
        self._arguments = {name: _substituted(value, lambda _: next(positions)) for name, value in arguments.items()}

    def arguments(self, tensors: Sequence[Any], names: Iterable[str] | None = None) -> dict[str, Any]:
        chosen = self._arguments if names is None else names
        return {name: _substituted(self._arguments[name], tensors.__getitem__, self.Position) for name in chosen}


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[torch.Tensor, ...]:
        return tuple(_tensors(call.operator.below_autograd(**call.arguments(tensors))))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.call, *tensors = inputs
        if backward := ctx.call.operator.backward:
            read = {id(e) for value in ctx.call.arguments(tensors, backward.names).values() for e in _tensors(value)}
            ctx.save_for_backward(*(e if id(e) in read else None for e in tensors), *output * backward.reads_result)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[Any, ...]:
        if not (backward := ctx.call.operator.backward):
            raise NotImplementedError(
                f"{ctx.call.operator.name} has no derivative. Pass backward= to kf.inline.torch_op. "
                "For higher orders, let it call registered operators rather than launch kernels itself."
            )
        if _REGISTERED[name := ctx.call.operator.name][0] is not ctx.call.operator:
            raise RuntimeError(f"{name} has been registered again since this forward pass. Run that again.")
        saved, counts = ctx.saved_tensors, ctx.call.counts
        named = ctx.call.arguments(saved, backward.names).values()
        found = backward([each.contiguous() for each in cotangents], [*saved[sum(counts) :]], counts, *named)
        return None, *(
            each if is_needed else None for each, is_needed in zip(found, ctx.needs_input_grad[1:], strict=True)
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(f"{ctx.call.operator.name} has no forward-mode derivative. Use reverse mode.")

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], call: _Call, *tensors: Any) -> tuple[tuple[Any, ...], int]:
        """One call for each entry."""
        parts = [
            [each] * info.batch_size if axis is None else each.movedim(axis, 0).contiguous().unbind()
            for each, axis in zip(tensors, axes[1:], strict=True)
        ]
        results = [_Function.apply(call, *entry) for entry in zip(*parts, strict=True)]  # type: ignore[no-untyped-call]
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


class _Launches(BaseException):
    """A backward function has come to a kernel, which torch cannot see."""


def _interrupt() -> None:
    raise _Launches


class _Backward:
    """The user's function. Where torch must see all that it does and it launches kernels, it is an operator too."""

    def __init__(self, forward: _Operator, function: Function, launch: Function) -> None:
        self._forward, self._function = forward, function
        parameters, wanted = (
            inspect.signature(launch, eval_str=True).parameters,
            [*inspect.signature(function).parameters],
        )
        self.reads_result = "result" in wanted[1:] and "result" not in parameters
        self.names = [name for name in wanted[1:] if not (name == "result" and self.reads_result)]
        if not wanted or not {*self.names} <= {*parameters}:
            raise TypeError(
                f"The backward of {forward.name} takes the result's gradient, then any of "
                f"{', '.join(parameters)} and result. It cannot take ({', '.join(wanted)})."
            )
        self._holds_tensors = ["Tensor" in str(each.annotation) for each in parameters.values()]

        def opaque(*args: Any) -> list[torch.Tensor]:
            # No gradient has this dtype.
            return [torch.empty(0, dtype=torch.bool) if each is None else each for each in self._gradients(*args)]

        kinds = {"_grads": list[torch.Tensor], "_results": list[torch.Tensor], "_counts": list[int]}
        kinds |= {name: parameters[name].annotation for name in self.names}
        positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
        own = [inspect.Parameter(name, positional, annotation=kind) for name, kind in kinds.items()]
        vars(opaque)["__signature__"] = inspect.Signature(own, return_annotation=list[torch.Tensor])
        self._opaque = _Operator(f"{forward.name}_backward_", opaque).register()

    def _gradients(self, cotangents: Any, results: Any, counts: Sequence[int], *named: Any) -> list[Any]:
        """One for each tensor among the arguments, of which each parameter holds `counts`."""
        shaped, arguments = self._forward.shaped, dict(zip(self.names, named, strict=True))
        found = self._function(shaped(cotangents), **arguments, **{"result": shaped(results)} if results else {})
        own = [count for count, holds in zip(counts, self._holds_tensors, strict=True) if holds]
        found = _listed(found)
        if own == [len(found)] and not any(isinstance(each, list | tuple) for each in found):
            # They are all for the one parameter.
            found = [found]
        # torch's own convention has one for every parameter.
        counts = counts if len(found) == len(counts) else own
        flat = [
            each
            for gradient, count in zip(found, counts, strict=False)
            for each in ([None] * count if gradient is None or not count else _listed(gradient))
        ]
        if len(found) != len(counts) or len(flat) != sum(counts):
            raise TypeError(
                f"The backward of {self._forward.name} must return {len(own)} gradient(s), or None for each."
            )
        return flat

    def __call__(self, *args: Any) -> list[Any]:
        if not (torch.is_grad_enabled() or is_traced() or torch._C._are_functorch_transforms_active()):
            return self._gradients(*args)
        tensors = [each for value in args for each in _tensors(value) if not each.is_inference()]
        versions = [each._version for each in tensors]
        with suppress(_Launches), in_place_of_launches(_interrupt):
            return self._gradients(*args)
        if versions != [each._version for each in tensors]:
            raise RuntimeError(f"The backward of {self._forward.name} changes an argument in place. Change a copy.")
        return [None if each.dtype == torch.bool else each for each in self._opaque(*args)]


def operator_for(name: str, launch: Function, backward: Function | None, mutates: Any, fake: Function | None) -> Any:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"An operator's name has a namespace of your own, as in 'mylib::add', not {name!r}.")
    mutates = strings(mutates, "mutates")
    operator = _Operator(name, launch, mutates, fake)
    if not _RESULTS.search(operator.schema):
        raise TypeError(f"{name} must return a tensor, a tuple or a list of tensors, or None.")
    if operator.schema.endswith("()") and not mutates:
        raise ValueError(f"{name} returns nothing, so compilers would drop it. Name what it writes to in mutates=.")
    if backward and mutates:
        raise ValueError(f"{name} writes to its arguments, so it cannot have a backward. Return new tensors instead.")
    operator.backward = _Backward(operator, backward, launch) if backward else None
    return operator.register()


methods_never_traced(_Operator)
