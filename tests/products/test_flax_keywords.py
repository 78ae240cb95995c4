"""`mx.dot_general` as the `dot_general` of Flax's own layers, which pass it keywords."""

import jax
import numpy as np
import pytest
from flax import linen
from jax import P
from support import (
    BF16,
    F32,
    f64,
    lower_for_cuda,
    normal,
)
from support.flax import INIT, import_nnx
from support.meshes import (
    EXPLICIT,
    assert_close_in_f32,
    cpu_mesh,
    place,
)

import mircuda_jax as mx


def test_nnx_hands_on_its_result_type_and_sharding(rng):
    nnx, mesh = import_nnx(), cpu_mesh(EXPLICIT, x=2, y=2)
    keywords = {"param_dtype": BF16, "preferred_element_type": F32, "use_bias": False, **INIT}
    layer = nnx.Linear(128, 128, dot_general=mx.dot_general, rngs=nnx.Rngs(0), **keywords)
    x, w = place(mesh, (normal(rng, 8, 128), layer.kernel[...]), (P("x"), P()))
    layer.kernel = nnx.Param(w)
    with jax.set_mesh(mesh):
        y = layer(x, out_sharding=P(None, "y"))
    assert (y.dtype, y.sharding.spec) == (F32, P(None, "y"))
    assert_close_in_f32(y, f64(x) @ f64(w))


@pytest.mark.interpreted
@pytest.mark.parametrize("layer", [linen.Dense, linen.DenseGeneral])
def test_linen_hands_on_its_precision(layer):
    x, variables = np.full((128, 128), 1 + 2**-12, F32), {"params": {"kernel": np.eye(128)}}
    exact = layer(128, use_bias=False, precision="highest", dot_general=mx.dot_general)
    np.testing.assert_array_equal(exact.apply(variables, x), x)
    assert "tensor_cores=false" in lower_for_cuda(exact.apply, variables, x)
