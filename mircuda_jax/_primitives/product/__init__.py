"""The one primitive for dense, quantized, ragged and fused products, and the table of its rules."""

from jax.interpreters import ad, batching, mlir

from mircuda_jax._jax import unreduced
from mircuda_jax._jax.equations import on_dead_results
from mircuda_jax._jax.remat import treat_as_dot
from mircuda_jax._primitives.product import derivatives, mapping, primitive
from mircuda_jax._primitives.product.lowering import lower_product
from mircuda_jax._primitives.product.primitive import product, product_p

__all__ = ["product", "product_p"]

product_p.def_abstract_eval(primitive.result_types)
product_p.def_impl(primitive.run_eagerly)
on_dead_results(product_p, primitive.drop_unused)
treat_as_dot(product_p, primitive.as_dot_general, derivatives.unfused)
ad.primitive_jvps[product_p] = derivatives.jvp
ad.primitive_transposes[product_p] = derivatives.transpose
batching.primitive_batchers[product_p] = mapping.batch
unreduced.allow(product_p, lambda parameters: parameters["spec"].sharding, lower_product)
mlir.register_lowering(product_p, lower_product, cacheable=False)
