"""Lets a traced call update Flax NNX objects, which may only change in the trace that made them."""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import jax

from mircuda_jax._jax.tracing import split_leaves

# Takes a tree of a call's arguments, inside its trace, and gives the tree to call it with.
Substitute = Callable[[Any], Any]


@jax.tree_util.register_pytree_node_class
class Wrapper:
    """A function or method that adds its arguments to a `bound` call, which it hands to `run`.

    `run` is also told how many positional arguments the caller gave. As a pytree this holds the
    bound call, so that a wrapped model can be the argument of a transformation.
    """

    def __init__(self, bound: "Call", run: Callable[["Call", int], Any]) -> None:
        self.bound, self.run = bound, run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, first, keywords = self.bound.function, self.bound.args, self.bound.kwargs
        return self.run(Call(function, (*first, *args), {**keywords, **kwargs}), len(args))

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.bound,), self.run

    @classmethod
    def tree_unflatten(cls, run: Any, children: Any) -> "Wrapper":
        return cls(children[0], run)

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
            else:
                return cls(function, args, kwargs)

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def tree_flatten(self) -> tuple[Any, Any]:
        # `jit` would refuse a plain function as a leaf.
        plain = self.function if isinstance(self.function, types.FunctionType) else None
        children = None if plain else self.function, self.args, list(self.kwargs.values())
        return children, (plain, tuple(self.kwargs))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Call":
        (plain, names), (function, args, values) = static, children
        return cls(plain or function, args, dict(zip(names, values, strict=True)))


def is_node(x: Any) -> bool:
    """Whether this is an NNX object, which must not be flattened: its copy would take updates."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)


def without_nodes(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """A tree with NNX's state in place of its objects, and what makes new objects from one."""
    nodes, rebuild = split_leaves(tree, is_node)
    if not nodes:
        return tree, lambda tree: tree
    nnx = sys.modules["flax.nnx"]
    graph, state = nnx.split(nodes)

    def restore(parts: Any) -> Any:
        return _with_nodes(parts[0], nnx.merge(graph, parts[1], copy=True))

    return (rebuild([_Node()] * len(nodes)), state), restore


def keeping_updates(transform: Callable[[Callable[..., Any]], Any], call: Call) -> Any:
    """`transform(call)`, for a transform that traces a function and runs it.

    That function takes no arguments, or a `Substitute` for the call's arrays.
    """
    nnx: Any = sys.modules.get("flax.nnx")

    def snapshot(nodes: list[Any]) -> tuple[Any, dict[Any, Any], dict[Any, list[Any]]]:
        """The structure, and for each path in the state its entry and that entry's arrays."""
        with nnx.split_context() as context:
            graph, state = context.split(nodes)
        entries = dict(nnx.to_flat_state(state))
        arrays = {path: jax.tree.leaves(entry) for path, entry in entries.items()}
        return (graph, jax.tree.structure(state)), entries, arrays

    nodes, rebuild_call = split_leaves(call, is_node)
    graph = nnx.iter_graph(nodes) if nodes else ()
    variables = [x for _, x in graph if isinstance(x, nnx.Variable)]

    def with_nodes(nodes: list[Any], substitute: Substitute | None) -> Call:
        if substitute is None:
            return rebuild_call(nodes)
        return _with_nodes(substitute(rebuild_call([_Node()] * len(nodes))), nodes)

    # References may change in any trace, and copies of them would take their updates.
    if not nodes or any(getattr(x, kind, False) for x in variables for kind in ("ref", "hijax")):
        return transform(lambda substitute=None: with_nodes(nodes, substitute)())
    tag = object()

    def on_copies(substitute: Substitute | None = None) -> Any:
        with nnx.merge_context(tag, True) as context:
            copies = context.merge(*(substitute(given) if substitute else given))
        structure, _, before = snapshot(copies)
        result = with_nodes(copies, substitute)()
        new_structure, entries, after = snapshot(copies)
        returned, rebuild = split_leaves(result, is_node)
        if structure == new_structure and all(isinstance(x, nnx.Variable) for x in returned):
            # Only what changed goes back: a model that is only read may belong to an outer trace.
            changed = [p for p in after if any(map(operator.is_not, before[p], after[p]))]
            return result, {path: entries[path] for path in changed}, None
        with nnx.split_context(tag) as context:
            return rebuild([_Node()] * len(returned)), None, context.split((copies, returned))

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            given = context.split(nodes)
        result, changes, everything = transform(on_copies)
        if everything is None:
            nnx.update(nodes, nnx.from_flat_state(changes))
            return result
        # If the objects may not change here, fail now: merging would first empty them.
        for variable in variables:
            variable.set_raw_value(variable.get_raw_value())
        with nnx.merge_context(tag, False) as context:
            _, returned = context.merge(*everything)
    return _with_nodes(result, returned)


def _with_nodes(tree: Any, nodes: list[Any]) -> Any:
    return split_leaves(tree, lambda x: isinstance(x, _Node))[1](nodes)


class _Node:
    """Holds the place of an NNX object in a tree."""
