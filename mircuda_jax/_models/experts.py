"""For `explain`: the products inside one of `moe`'s equations."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._experts.layer import MATRICES, Layer
from mircuda_jax._experts.lowering import products_of
from mircuda_jax._experts.primitives import forward_p
from mircuda_jax._experts.views import Views, find_views
from mircuda_jax._jax.avals import shapes_of, spans_devices
from mircuda_jax._jax.producers import View
from mircuda_jax._models.flow import Value

_TOO_SLOW = "at these sizes, quantizing would take longer than it saves"
_TAILS = {
    "down": "the bias",
    "gradient of h": "the gating and its derivative",
    "gradient of x": "the sum with the gate's part",
}


@dataclasses.dataclass(frozen=True)
class Step:
    """One product of a pass, and the copies that XLA makes of its matrices beforehand."""

    name: str
    inputs: Inputs
    spec: Spec
    copies: tuple[str, ...]
    why_no_recipe: str | None

    @property
    def fused(self) -> str:
        """What its tail does."""
        return _TAILS.get(self.name, "any biases, and the gating")


def steps_of(value: Value) -> Iterator[Step]:
    parameters, avals = value.parameters, [x.aval for x in value.inputs]
    types, values = map(parameters["tree"].unflatten, (shapes_of(avals), value.inputs))
    views, wholes = find_views(types.layer, values.layer, _view_of)
    if spans_devices(avals):
        views, wholes = Views(views.flipped), []
    task = parameters["keeps" if value.equation.primitive is forward_p else "wanted"]
    shapes = shapes_of([x.aval for x in wholes])
    copies = tuple(_copies(types.layer, values.layer, views))
    settings = parameters["settings"]
    recipes = [x for x in settings.recipes if x]
    for name, inputs, spec in products_of(types, shapes, views, settings, task):
        has_gradients = any(x.gradient_storage is not None for x in recipes) and "of b_" not in name
        is_asked = has_gradients if name.startswith("gradient") else bool(recipes)
        is_dropped = is_asked and spec.recipe is None and all(settings.recipes[1:])
        yield Step(name, inputs, spec, copies, _TOO_SLOW if is_dropped else None)
        copies = ()


def _copies(types: Layer, values: Layer, views: Views) -> Iterator[str]:
    for name in MATRICES:
        if (matrix := types.matrix(name)) is None:
            continue
        view = _view_of(values.matrix(name).values)
        is_part = views.parts is not None and name != "down"
        is_a_run = view.cut is None or (view.cut.axis == 0 and view.cut.indices.step == 1)
        if not (is_a_run or is_part) or view.base.operation in ("slice", "gather"):
            yield f"w_{name} is copied out of a larger array"
        elif view.order[0] != 0:
            yield f"w_{name} is transposed"
        if not matrix.is_quantized and matrix.values.dtype != types.x.dtype:
            yield f"w_{name} is converted to {types.x.dtype} for any product with no recipe"


def _view_of(value: Value) -> View:
    """As the lowering will see it; compare `producers.view_of`."""
    value = value.origin({"stop_gradient", "pvary", "name"})[-1]
    if value.operation == "transpose":
        return _view_of(value.inputs[0]).transposed(value.parameters["permutation"])
    if value.operation in ("slice", "split"):
        whole = value.inputs[0]
        if view := _view_of(whole).sliced(whole.aval.shape, _ranges(value)):
            return view
    is_reshape = value.operation in ("squeeze", "reshape")
    if is_reshape and (view := _view_of(value.inputs[0]).reshaped(value.aval.shape)):
        return view
    return View.whole(value, value.aval.shape)


def _ranges(value: Value) -> list[range]:
    parameters: Any = value.parameters
    if value.operation == "slice":
        strides = parameters["strides"] or [1] * value.aval.ndim
        return list(map(range, parameters["start_indices"], parameters["limit_indices"], strides))
    parts = [x for x in value.inputs[0].readers if x.equation is value.equation]
    axis, start = parameters["axis"], sum(parameters["sizes"][: parts.index(value)])
    ranges = list(map(range, value.aval.shape))
    ranges[axis] = range(start, start + value.aval.shape[axis])
    return ranges
