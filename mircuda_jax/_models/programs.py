"""Reading a traced program: its bodies, its products, and where in the user's code they are.

With `_rewriting.py`, this holds all that `accelerate` and `explain` assume of JAX's equations.
"""

import dataclasses
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from mircuda_jax._jax.equations import DENSE, RAGGED, is_library_wrapper

# By name, since JAX exports only some. Any other body, such as a Pallas kernel, is left alone.
WITH_RULES = ("custom_jvp_call", "custom_vjp_call")
_WITH_BODIES = (
    *("jit", "scan", "while", "cond", "remat2", "checkpoint", "shard_map", "custom_linear_solve"),
    *("call", "closed_call", "eval_jaxpr", "custom_vmap_call", "linear_call", "remat_opt"),
    *("compute_on", "xla_metadata_call", "run_state", *WITH_RULES),
)

# A product inside one of their layers is listed under the line that called the layer.
_LIBRARIES = ("jax", "mircuda_jax", "flax", "equinox", "haiku")


@dataclasses.dataclass(frozen=True)
class Site:
    """Where an equation is in the program."""

    scope: str = ""
    # Set inside a body that JAX traced once for all callers, whose own lines are the first one's.
    caller: source_info_util.SourceInfo | None = None

    def of(self, equation: core.JaxprEqn) -> "Site":
        names = self.scope, str(equation.source_info.name_stack)
        return Site("/".join(filter(None, names)), self.caller or equation.source_info)

    def inside(self, equation: core.JaxprEqn) -> "Site":
        here = self.of(equation)
        return here if is_library_wrapper(equation) else Site(here.scope, self.caller)

    @property
    def source(self) -> str:
        """`file:line` of the innermost frame that is the user's."""
        traceback: Any = self.caller and self.caller.traceback
        modules = filter(None, map(sys.modules.get, _LIBRARIES))
        libraries = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in modules)
        standard = sysconfig.get_path("stdlib")
        for frame in traceback.frames if traceback else ():
            file = frame.file_name
            if not file.startswith(libraries) and os.path.dirname(file) != standard:
                return f"{file}:{frame.line_num}"
        return "unknown"


def enters(equation: core.JaxprEqn) -> bool:
    """Whether the products in this equation's bodies get rewritten."""
    return equation.primitive.name in _WITH_BODIES


def bodies(equation: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    return iter(core.jaxprs_in_params(equation.params))


def may_hold_products(equation: core.JaxprEqn) -> bool:
    """Whether there may be anything to rewrite. A derivative rule has not been traced yet."""
    if equation.primitive.name in (DENSE, RAGGED, *WITH_RULES):
        return True
    inner = bodies(equation) if enters(equation) else ()
    return any(may_hold_products(e) for body in inner for e in body.eqns)


def holds_products(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name in (DENSE, RAGGED):
        return True
    return any(holds_products(e) for body in bodies(equation) for e in body.eqns)


def hiding_flags() -> list[str]:
    """The experimental flags now set that turn a body into a Python object, which stays closed."""
    names = "jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"
    return [name for name in names if getattr(jax.config, name, False)]


def plain_jaxpr(function: Callable[..., Any], arguments: Sequence[Any]) -> core.Jaxpr:
    """A function's trace, with the bodies that those flags hide written out."""
    return jax.jit(function).trace(*arguments).lojax.jaxpr.jaxpr
