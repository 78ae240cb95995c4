"""Reading JAX's equations, and registering the rules of our own primitives."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import partial_eval

from mircuda_jax._jax.versions import INLINE_LATE

# The names of JAX's own products. It does not export the ragged one's primitive.
DENSE, RAGGED = "dot_general", "ragged_dot_general"


def mark(kind: str, text: str) -> Any:
    """A scope that tells `explain` of a choice. A product's derivatives inherit it."""
    return jax.named_scope(f"mircuda_{kind}[{text}]")


def is_library_wrapper(equation: core.JaxprEqn) -> bool:
    """Whether this is the `jit` around a `jax.numpy` function, whose trace all callers share."""
    if equation.primitive is not primitives.jit_p or equation.params["inline"] is not INLINE_LATE:
        return False
    # A user's `jit` may be inlined too, but then only the equation holds its shardings.
    shardings = *equation.params["in_shardings"], *equation.params["out_shardings"]
    return not any(isinstance(x, jax.sharding.Sharding) for x in shardings)


def only_retypes(primitive: core.Primitive) -> bool:
    """`shard_map` marks operands as varying with primitives that JAX does not export."""
    return primitive.name in ("pvary", "reduced_vary_cast_p")


def unknown_dot_parameters(parameters: dict[str, Any]) -> list[str]:
    """What a newer JAX asks of a `dot_general` that we cannot honour, such as `reduction_order`."""
    known = ("dimension_numbers", "precision", "preferred_element_type", "out_sharding", "options")
    return [name for name, value in parameters.items() if name not in known and value is not None]


def through_jit(primitive: core.Primitive) -> Callable[..., Any]:
    """An implementation for a primitive outside `jit`. JAX's own way to make one is private."""

    def bind(*operands: Any, parameters: tuple[tuple[str, Any], ...]) -> Any:
        return primitive.bind(*operands, **dict(parameters))

    jitted = jax.jit(bind, static_argnames="parameters")

    def run(*operands: Any, **parameters: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(*operands, parameters=tuple(parameters.items()))

    return run


def on_dead_results(
    primitive: core.Primitive, prune: Callable[[list[bool], core.JaxprEqn], core.JaxprEqn]
) -> None:
    """Lets dead-code elimination `prune` an equation of which some results are used."""

    def rule(used: list[bool], *rest: Any) -> Any:
        equation = rest[-1]  # jax 0.12 passes one more argument before it
        pruned = prune(used, equation) if any(used) else None
        read = set(map(id, pruned.invars)) if pruned else set()
        return [id(x) in read for x in equation.invars], pruned

    partial_eval.dce_rules[primitive] = rule
