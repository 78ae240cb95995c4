"""For `explain`: what the pass would do with each product of a program."""

import dataclasses
from collections.abc import Iterator

from jax.extend import core

from mircuda_jax._core.product import Spec
from mircuda_jax._core.tail import Quantized, Sums
from mircuda_jax._cuda.choice import Choice
from mircuda_jax._fusion import bodies
from mircuda_jax._fusion.graph import CONSTRAINT, Node
from mircuda_jax._fusion.primitive import fuse_p, scheduled, with_fused_bodies
from mircuda_jax._fusion.products import Bare, choice_for
from mircuda_jax._fusion.regions import Region
from mircuda_jax._fusion.schedule import Epilogue, SideBySide
from mircuda_jax._jax.avals import spans_devices, types_of


@dataclasses.dataclass
class Note:
    fused: list[str] = dataclasses.field(default_factory=list)
    why_not: str | None = None
    kernel: tuple[Choice, Spec] | None = None  # if it is not the product's own


Notes = dict[int, Note]


def key_of(equation: core.JaxprEqn) -> int:
    return id(equation.source_info)


def with_notes(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, Notes]:
    """A copy of the program that shares no body, and the notes on its equations by `key_of`."""
    copy = bodies.everywhere(jaxpr, lambda x: x.replace(source_info=x.source_info.replace()))
    notes: Notes = {}
    for equation in _outermost(copy):
        _annotate(equation, notes)
    return copy, notes


def _outermost(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive is fuse_p:
            yield equation
        else:
            for body in core.jaxprs_in_params(equation.params):
                yield from _outermost(body)


def _annotate(call: core.JaxprEqn, notes: Notes) -> None:
    def note(node: Node) -> Note:
        return notes.setdefault(key_of(node.equation), Note())

    is_partitioned = spans_devices(types_of(call.invars))
    setting = dataclasses.replace(call.params["setting"], is_partitioned=is_partitioned)
    _, schedule = scheduled(call.params["jaxpr"], setting)
    for node, reason in schedule.why_not.items():
        note(node).why_not = reason
    for task in schedule.tasks:
        if isinstance(task, Epilogue):
            for node in task.region.products:
                note(node).fused.append(described(task.region))
                note(node).kernel = task.choice, task.products[0].spec
        elif isinstance(task, Bare):
            note(task.node).kernel = choice_for([task]), task.spec
        elif isinstance(task, SideBySide):
            for product in task.products:
                note(product.node).fused.append(f"{len(task.products)} products in one launch")
                note(product.node).why_not = None
                note(product.node).kernel = choice_for([product]), product.spec
        elif isinstance(task, Region):
            copies = [y for x in task.absorbed if x.request for y in x.outputs]
            for reader in dict.fromkeys(x for y in copies for x in y.readers if x.equation):
                note(reader).fused.append(f"in an operand's quantizer: {described(task)}")
        elif task.name in bodies.ENTERED:
            for body in core.jaxprs_in_params(with_fused_bodies(task, setting).params):
                for inner in _outermost(body):
                    _annotate(inner, notes)


def described(region: Region) -> str:
    names = {"add_any": "add", "convert_element_type": "convert", "select_n": "select"}
    parts = ["a second product"] if len(region.products) == 2 else []
    parts += [names.get(x.name, x.name) for x in region.operations if x.name != CONSTRAINT]
    for output in region.tail.outputs:
        if isinstance(output, Sums):
            parts.append(f"{output.per} sums")
        elif isinstance(output, Quantized) and region.products:
            is_both = output.straight and output.transposed
            parts.append("quantizing both ways" if is_both else "quantizing")
    return ", ".join(dict.fromkeys(parts))
