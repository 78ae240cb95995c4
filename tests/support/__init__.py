"""What most tests need. Those of ragged products, meshes and Flax add the module of that name."""

from support.arrays import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    INT8,
    f64,
    normal,
    signs,
    spec,
    stored,
    uneven,
)
from support.checks import TOLERANCE, assert_all_close, assert_rows_close, assert_same_bits
from support.processes import alone, output_of, start_python
from support.programs import (
    GRAPHS,
    ON_HOPPER,
    STREAM,
    count_products,
    families,
    kernels,
    launching,
    lower_for_cuda,
    some_recipes,
    training_step,
    with_gradients,
)
from support.reference import (
    RECIPES,
    dequantized,
    expected_dense_step,
    numpy_quantize,
    quantizers,
    recipe_product,
    rounded,
    spread,
)
from support.thinning import seeds
