"""Tracing a program, and saying where in it an equation is, for `accelerate` and `explain`."""

import dataclasses
import os
import re
import sys
import sysconfig
from typing import Any

import jax
from jax.extend import core, source_info_util

from mircuda_jax._jax.equations import is_library_wrapper

# By name, since JAX exports only some. Any other body, such as a Pallas kernel, is left alone.
WITH_RULES = ("custom_jvp_call", "custom_vjp_call")
_WITH_BODIES = (
    *("jit", "scan", "while", "cond", "remat2", "checkpoint", "shard_map", "custom_linear_solve"),
    *("call", "closed_call", "eval_jaxpr", "custom_vmap_call", "linear_call", "remat_opt"),
    *("compute_on", "xla_metadata_call", "run_state", "mircuda_fuse", *WITH_RULES),
)

# A product inside one of their layers is listed under the line that called the layer.
_LIBRARIES = ("jax", "mircuda_jax", "flax", "equinox", "haiku")

_MARK = re.compile(r"/?mircuda_(\w+)\[(.*?)\]")


@dataclasses.dataclass(frozen=True)
class Site:
    """Where an equation is in the program."""

    names: str = ""  # the name stack, with our marks
    # Set inside a body that JAX traced once for all callers, whose own lines are the first one's.
    caller: source_info_util.SourceInfo | None = None
    closed_by: str | None = None  # an enclosing primitive whose bodies are not rewritten
    on_host: bool = False

    def of(self, equation: core.JaxprEqn) -> "Site":
        names = "/".join(filter(None, (self.names, str(equation.source_info.name_stack))))
        places = equation.params.get("compute_type"), getattr(equation.ctx, "compute_type", None)
        on_host = self.on_host or "device_host" in places
        return Site(names, self.caller or equation.source_info, self.closed_by, on_host)

    def inside(self, equation: core.JaxprEqn) -> "Site":
        here, name = self.of(equation), equation.primitive.name
        caller = here.caller if is_library_wrapper(equation) else self.caller
        closed_by = self.closed_by or (None if name in _WITH_BODIES else name)
        return Site(here.names, caller, closed_by, here.on_host)

    @property
    def scope(self) -> str:
        return _MARK.sub("", self.names).lstrip("/")

    def marked(self, kind: str) -> str | None:
        return dict(_MARK.findall(self.names)).get(kind)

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


def hiding_flags() -> list[str]:
    """The experimental flags now set that turn a body into a Python object, which stays closed."""
    names = "jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"
    return [name for name in names if getattr(jax.config, name, False)]
