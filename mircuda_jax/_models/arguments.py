"""What the arguments of an accelerated function say about which of their arrays are weights."""

import inspect
import numbers
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from mircuda_jax._models.flow import Program, upstream
from mircuda_jax._models.roles import Role, Roles
from mircuda_jax._models.stateful import Call, is_node
from mircuda_jax._quantized_array import is_quantized

_LINEN_KEYS = {"params", "kernel"}


def positions_of(weights: Any) -> tuple[int, ...]:
    if weights is None:
        return ()
    positions = tuple(weights) if isinstance(weights, tuple | list) else (weights,)
    if not all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in positions):
        raise TypeError(f"weights must be an argument's position, or a tuple of them: {weights!r}")
    if not positions:
        raise ValueError("weights=() matches nothing: name an argument's position, or leave it out")
    return positions


class Arguments:
    """A call whose last `count` positional arguments are the caller's, which `positions` index."""

    def __init__(self, call: Call, count: int, positions: tuple[int, ...]) -> None:
        args, first = list(call.args), len(call.args) - count
        self._named = {i: first + i % count for i in positions if -count <= i < count}
        for position in positions:
            if position not in self._named or not any(_arrays(args[self._named[position]])):
                raise ValueError(
                    f"weights={position} matches nothing: the call has {count} positional"
                    " arguments, and none that holds an array is at that position"
                )
        others = [args[i] for i in range(first, len(args)) if i not in self._named.values()]
        self._data = {id(x): x for x, _ in _arrays([others, call.kwargs])} if positions else {}
        for i in self._named.values():  # a trace could not tell two uses of one array apart
            if any(id(x) in self._data for x, _ in _arrays(args[i])):
                args[i] = jax.tree.map(lambda x: x.copy() if id(x) in self._data else x, args[i])
        self.call = Call(call.function, tuple(args), call.kwargs)

    def roles(self, arrays: Sequence[Any]) -> list[Hashable]:
        """For each array that the trace of the call used: what `Roles` is given."""
        trees = inspect.unwrap(self.call.function), *self.call.args, *self.call.kwargs.values()
        if not self._named:
            known = {
                id(x): Role.WEIGHT if is_parameter else key
                for key, tree in zip(self._keys(), trees, strict=True)
                for x, is_parameter in _arrays(tree)
            }
            return [known.get(id(x), Role.UNKNOWN) for x in arrays]
        known = {id(x): Role.WEIGHT for i in self._named.values() for x, _ in _arrays(trees[1 + i])}
        known |= dict.fromkeys(self._data, Role.ACTIVATION)
        # JAX copies NumPy's integers, so a trace cannot tell such an argument from a constant.
        has_numpy = any(isinstance(x, np.ndarray) for x in self._data.values())

        def of_constant(x: Any) -> Role:
            is_copy = has_numpy and not isinstance(x, jax.Array) and x.dtype.kind in "biu"
            return Role.ACTIVATION if is_copy or not self._data else Role.WEIGHT

        return [known.get(id(x)) or of_constant(x) for x in arrays]

    def _keys(self) -> list[Hashable]:
        """For the function and each argument: its name, or else its number."""
        code = getattr(inspect.unwrap(self.call.function), "__code__", None)
        names, count = code.co_varnames[: code.co_argcount] if code else (), len(self.call.args)
        return [-1, *names[:count], *range(len(names), count), *self.call.kwargs]

    def check_weights(self, program: Program, arrays: Sequence[Any], roles: Roles) -> None:
        if not self._named:
            return
        operands = (x for product in program.values if product.multiplies for x in product.inputs)
        feeding = upstream(x for x in operands if roles.of(x) is Role.WEIGHT)
        used = {id(x) for x, value in zip(arrays, program.inputs, strict=True) if value in feeding}
        for position, index in self._named.items():
            own = _arrays(self.call.args[index])
            if all(isinstance(x, jax.Array) and id(x) not in used for x, _ in own):
                raise ValueError(
                    f"weights={position} names an argument that is not an operand of any product:"
                    " none is computed from it without the other arguments"
                )


def holds_quantized(tree: Any) -> bool:
    def is_whole(x: Any) -> bool:
        return is_node(x) or is_quantized(x)

    parts = jax.tree.leaves(tree, is_leaf=is_whole)
    if nodes := list(filter(is_node, parts)):
        nnx = sys.modules["flax.nnx"]
        variables = [x for _, x in nnx.iter_graph(nodes) if isinstance(x, nnx.Variable)]
        parts += jax.tree.leaves(variables, is_leaf=is_quantized)
    return any(map(is_quantized, parts))


def _arrays(tree: Any) -> Iterator[tuple[Any, bool]]:
    """Each array of a tree, and whether Flax or Equinox says that it is a parameter."""
    nnx: Any = sys.modules.get("flax.nnx")
    module = getattr(sys.modules.get("equinox"), "Module", ())

    def is_whole(x: Any) -> bool:
        return is_node(x) or isinstance(x, module)

    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_whole):
        if is_node(leaf):  # a graph, which may have cycles
            for _, x in nnx.iter_graph(leaf):
                if isinstance(x, nnx.Variable | jax.Array):
                    yield from ((y, isinstance(x, nnx.Param)) for y in jax.tree.leaves(x))
        elif isinstance(leaf, module):
            yield from ((x, True) for x in jax.tree.leaves(leaf) if isinstance(x, jax.Array))
        elif isinstance(leaf, jax.Array | np.ndarray):
            names = (getattr(key, "key", getattr(key, "name", None)) for key in path)
            yield leaf, not _LINEN_KEYS.isdisjoint(names)
