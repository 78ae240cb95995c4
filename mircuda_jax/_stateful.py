"""Lets a traced call update Flax NNX objects, which may only change in the trace that made them."""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import jax

from mircuda_jax._tracing import split_leaves


class Wrapper:
    """A function or method that hands each `Call` of `function` to `run`."""

    def __init__(self, function: Callable[..., Any], run: Callable[["Call"], Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.run = function, run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(Call.of(self.function, args, kwargs))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


@jax.tree_util.register_pytree_node_class
class Call:
    """A call as a pytree, whose leaves include what methods and partial functions are bound to."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> "Call":
        while True:
            if isinstance(function, types.MethodType):
                function, args = function.__func__, (function.__self__, *args)
            elif type(function) is functools.partial:
                args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
                function = function.func
            elif isinstance(function, Wrapper):
                function, args = function.run, (cls.of(function.function, args, kwargs),)
                return cls(function, args, {})
            else:
                return cls(function, args, kwargs)

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.function, self.args, list(self.kwargs.values())), tuple(self.kwargs)

    @classmethod
    def tree_unflatten(cls, names: Any, children: Any) -> "Call":
        function, args, values = children
        return cls(function, args, dict(zip(names, values, strict=True)))


def keeping_updates(transform: Callable[[Callable[[], Any]], Any], call: Call) -> Any:
    """`transform(call)`, for a transform that traces a function of no arguments and runs it."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return transform(call)

    def is_node(x: Any) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    def snapshot(nodes: list[Any]) -> tuple[list[Any], Any]:
        with nnx.split_context() as context:
            return jax.tree.flatten(context.split(nodes))

    nodes, rebuild_call = split_leaves(call, is_node)
    variables = [x for _, x in nnx.iter_graph(nodes) if isinstance(x, nnx.Variable)]
    # References may change in any trace, and copies of them would take their updates.
    if not nodes or any(getattr(x, kind, False) for x in variables for kind in ("ref", "hijax")):
        return transform(call)
    tag = object()

    def on_copies() -> Any:
        with nnx.merge_context(tag, True) as context:
            copies = context.merge(*given)
        before, structure = snapshot(copies)
        result = rebuild_call(copies)()
        after, new_structure = snapshot(copies)
        returned, rebuild = split_leaves(result, is_node)
        # A model that is only read may belong to an outer trace, as in `jit(accelerate(model))`.
        is_unchanged = structure == new_structure and all(map(operator.is_, before, after))
        if is_unchanged and all(isinstance(x, nnx.Variable) for x in returned):
            return result, None
        with nnx.split_context(tag) as context:
            return rebuild([_Returned()] * len(returned)), context.split((copies, returned))

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            given = context.split(nodes)
        result, updates = transform(on_copies)
        if updates is None:
            return result
        # If the objects may not change here, fail now: merging would first empty them.
        for variable in variables:
            variable.set_raw_value(variable.get_raw_value())
        with nnx.merge_context(tag, False) as context:
            _, returned = context.merge(*updates)
    return split_leaves(result, lambda x: isinstance(x, _Returned))[1](returned)


class _Returned:
    """Holds the place of an NNX object in a result."""
