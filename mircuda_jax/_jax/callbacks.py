"""What it takes to call `custom_partitioning` from inside a lowering rule."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from mircuda_jax._jax.lowering import device_count


def uses_shardy() -> bool:
    return getattr(jax.config, "jax_use_shardy_partitioner", True)


def partly_manual_mesh(context: mlir.LoweringRuleContext) -> jax.sharding.AbstractMesh | None:
    """The mesh of the `shard_map` that is being lowered, with all its manual axes marked."""
    axes = context.module_context.axis_context
    if not isinstance(axes, mlir.SPMDAxisContext):
        return None
    manual = dict.fromkeys(axes.manual_axes, jax.sharding.AxisType.Manual)
    return axes.mesh.abstract_mesh.update_axis_types(manual)


def with_device_assignment(context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """`custom_partitioning` asserts that there are devices, which JAX supplies only if it sees that
    primitive before lowering. Nothing reads more than their number."""
    count = device_count(context)
    axes = mlir.ShardingContext(count, (jax.devices()[0],) * count)
    return context.replace(module_context=context.module_context.replace(axis_context=axes))


def set_factor_sizes(result: Any, sizes: Sequence[int]) -> None:
    """For the `custom_partitioning` call that made `result`, in the order that its rule names them.

    JAX gives a factor the least of its sizes, which is that of the scales. But Shardy settles a
    conflict in favour of the larger array, and works that out from the factors.
    """
    attributes, remaining = result.owner.attributes, iter(sizes)
    text = re.sub(r"=\d+", lambda _: f"={next(remaining)}", str(attributes["sdy.sharding_rule"]))
    attributes["sdy.sharding_rule"] = mlir.ir.Attribute.parse(text)


def tiling(x: jax.ShapeDtypeStruct, devices: int) -> np.ndarray:
    """The numbers of the devices that hold each tile of a partitioning callback's array."""
    sharding = x.sharding._to_xla_hlo_sharding(x.ndim)
    if not sharding.is_tiled():
        return np.arange(devices).reshape(*[1] * x.ndim, -1)
    tiles = sharding.tile_assignment_dimensions()[: x.ndim]
    return np.reshape(sharding.tile_assignment_devices(), (*tiles, -1))
