"""Chooses, for each product of a traced program, between XLA, our plain kernels and a recipe."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from mircuda_jax._jax.equations import DENSE, RAGGED
from mircuda_jax._models import neighbours, short_steps
from mircuda_jax._models.flow import Outline, Program, Value
from mircuda_jax._models.listing import Product
from mircuda_jax._models.programs import WITH_RULES
from mircuda_jax._models.roles import NARROWEST, Role, Roles, is_wide
from mircuda_jax._options import Options
from mircuda_jax._recipes import Recipe

_ON_HOST = "it runs on the host"


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the user asked `accelerate` for."""

    recipe: Recipe | None
    where: Callable[[Product], bool] | None
    options: Options


@dataclasses.dataclass(frozen=True)
class Choice:
    """What becomes of a product. For a call with derivative rules: what their products inherit."""

    roles: tuple[Role, ...] = ()  # of the operands
    why_xla: str | None = None
    why_no_recipe: str | None = None
    recipe: Recipe | None = None
    weight_side: int = 1
    uncast: bool = False  # whether to read the weight as before its convert; with no recipe, both
    in_f32: bool = False  # whether a 16-bit product's kernel writes f32
    copy: str | None = None  # a pass that XLA would not have needed


# For a body: the index of each equation to rewrite, its choice, and the plans of its own bodies.
Plan = tuple[tuple[int, Choice, tuple["Plan", ...]], ...]


class Chooser:
    """`given` is as for `Roles`. A derivative rule's program has its function's choice."""

    def __init__(
        self,
        program: Program,
        given: Sequence[Hashable],
        settings: Settings,
        inherited: Choice | None = None,
    ) -> None:
        self.roles, self._attention = Roles(program, given), neighbours.long_attention(program)
        self._settings, self._inherited = settings, inherited
        self._short = short_steps.bound_by_host(program)
        self._chosen: list[Choice] = []
        self.plan = self._plan(program.outline)

    def _plan(self, outline: Outline) -> Plan:
        steps = []
        for index, value in outline.items():
            start, bodies = len(self._chosen), tuple(map(self._plan, value.bodies))
            choice, inner = Choice(), self._chosen[start:]
            if value.operation in (DENSE, RAGGED):
                self._chosen.append(choice := self.choose(value))
            elif value.operation in (*WITH_RULES, "remat_opt"):
                choice = Choice(
                    tuple(map(self.roles.of, value.inputs)),
                    _shared([x.why_xla for x in inner]),
                    _shared([x.why_no_recipe for x in inner]),
                )
            steps.append((index, choice, bodies))
        return tuple(steps)

    def choose(self, product: Value) -> Choice:
        site, roles = product.site, tuple(map(self.roles.of, product.inputs[:2]))
        if site.marked("xla"):  # by an inner `accelerate`, whose reasons stand
            return Choice(roles, site.marked("xla"))
        side = self.roles.weight_side(product) if product.operation == DENSE else 1
        choice = Choice(roles, weight_side=side)
        if site.on_host:
            return Choice(roles, _ON_HOST, _ON_HOST if self._settings.recipe else None)
        if self._settings.recipe:
            if not (reason := self._why_no_recipe(product, side)):
                return self._quantized(product, choice)
            choice = dataclasses.replace(choice, why_no_recipe=reason)
        # XLA multiplies by every group, and its bits depend on the number of rows.
        is_needed = product.operation == RAGGED or self._settings.options.batch_invariant
        if is_needed or product in self._attention:
            return choice
        inherited = self._inherited and self._inherited.why_xla
        if reason := inherited or neighbours.why_xla(product, side):
            return dataclasses.replace(choice, why_xla=reason)
        if product in self._short:
            return dataclasses.replace(choice, why_xla=short_steps.REASON)
        uncast, in_f32 = neighbours.is_widened(product), neighbours.gives_f32(product)
        return dataclasses.replace(choice, uncast=uncast, in_f32=in_f32)

    def _quantized(self, product: Value, choice: Choice) -> Choice:
        """The quantizer reads a weight as it is stored, with no converted copy between."""
        weight = product.inputs[choice.weight_side]
        source = neighbours.uncast(weight) if product.operation == DENSE else None
        stored = source or weight.origin({"transpose"})[-1]
        made_by = neighbours.folded_before(stored, is_weight=True)
        is_copied = made_by and not neighbours.cut_from_stack(stored)
        return dataclasses.replace(
            choice,
            recipe=self._settings.recipe,
            uncast=source is not None,
            copy=f"the weight's {made_by} is stored before it is quantized" if is_copied else None,
        )

    def _why_no_recipe(self, product: Value, side: int) -> str | None:
        if not neighbours.is_fast(product.parameters):
            return "it asks for more precision than tf32, or for an order of summing"
        types = {x.aval.dtype.name for x in (*product.inputs[:2], product)}
        if others := types - neighbours.FLOATS:
            return f"it is a product in {min(others)}"
        is_dense, p = product.operation == DENSE, product.product
        if side == 0:
            p = dataclasses.replace(p, m=p.n, n=p.m)
        if p.batch and not (is_dense and self.roles.may_have_weight(product)):
            return "it has a batch axis and no weight, as attention does"
        if self._settings.where:
            return None if self._settings.where(p) else "`where` left it out"
        if self._inherited and self._inherited.why_no_recipe:
            return self._inherited.why_no_recipe
        if p.batch and not self.roles.is_of_ensemble(product):
            return "it has a batch axis, so only `where` picks it"
        if is_dense and (reason := self.roles.why_no_layer(product, p.n, not self._inherited)):
            return reason
        return None if is_wide(p.k) and is_wide(p.n) else f"its K or N is under {NARROWEST}"


def _shared(reasons: list[str | None]) -> str | None:
    """The first product's reason, if every product has one."""
    return reasons[0] if reasons and all(reasons) else None
