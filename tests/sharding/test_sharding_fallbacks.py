"""Which sharded products keep our kernels, as `explain`, errors and exports tell it."""

import functools
import itertools

import jax
import numpy as np
import pytest
from jax import P
from support import (
    lower_for_cuda,
    some_recipes,
    spec,
)
from support.meshes import (
    AUTO,
    EXPLICIT,
    cpu_mesh,
    place,
)

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import H100


def sharded_specs(kind, dtype="bfloat16"):
    mesh = cpu_mesh(kind, x=4)
    return [spec(256, 256, dtype=dtype).update(sharding=jax.NamedSharding(mesh, P("x")))] * 2


@pytest.mark.parametrize(
    ("kind", "recipe"), list(itertools.product([AUTO, EXPLICIT], [None, "fp8"]))
)
def test_explain_says_that_each_device_plans(kind, recipe):
    with _options.override(device=H100):
        (product,) = mx.explain(functools.partial(mx.dot, recipe=recipe), *sharded_specs(kind))
    assert product.reason is None and "each device plans for its own shard" in product.kernel


def test_what_has_no_kernel_is_still_reported():
    arguments = sharded_specs(AUTO, np.int32)
    assert "int32" in mx.explain(mx.dot, *arguments)[0].reason
    with pytest.raises(mx.FallbackError, match="int32"):
        lower_for_cuda(mx.dot, *arguments)


@some_recipes
def test_an_export_needs_explicit_axes_to_keep_our_kernels(recipe):
    def module(kind):
        function = jax.jit(functools.partial(mx.dot, recipe=recipe))
        export = jax.export.export(function, platforms=["cuda"], disabled_checks=mx.export_checks())
        return export(*sharded_specs(kind)).mlir_module()

    assert "stablehlo.dot_general" not in module(EXPLICIT)
    with pytest.raises(mx.FallbackError, match="exported program"):
        module(AUTO)
    with mx.options(fallback="warn"), pytest.warns(mx.FallbackWarning, match="Auto mesh axes"):
        assert "stablehlo.dot_general" in module(AUTO)


def test_a_shard_map_is_exported_for_two_platforms():
    mesh, specs = cpu_mesh(data=2), (P("data"), P())
    arrays = place(mesh, (np.ones((8, 128), np.float32), np.ones((128, 128), np.float32)), specs)
    product = jax.jit(jax.shard_map(mx.dot, mesh=mesh, in_specs=specs, out_specs=P("data")))
    how = {"platforms": ("cpu", "cuda"), "disabled_checks": mx.export_checks()}
    exported = jax.export.export(product, **how)(*arrays)
    assert "@mircuda_" in exported.mlir_module()
    np.testing.assert_array_equal(jax.jit(exported.call)(*arrays), 128)
