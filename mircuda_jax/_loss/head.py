"""One chunk of the loss, written so that the fusion pass can make epilogues of its work.

The logits stay in the product's type. Each use widens them, adds the bias and caps them anew. A
token that does not count has the label -1.

`grad` hoists out of a loop whatever does not change in it, and XLA then stores that. So no constant
here has the shape of the logits, as the 0 of a `where` would, and the weight is not transposed.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax import _options
from mircuda_jax._core import steps
from mircuda_jax._core.layer import layer_tail
from mircuda_jax._core.operands import Operand, activation_format
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._primitives.product import product
from mircuda_jax._products import dot_general
from mircuda_jax._recipes import Recipe

_F32 = np.dtype(np.float32)
# If a row's logsumexp is this near to 0, f32 holds the sum of the row's exponentials.
_NEAR = 63


class Arrays(NamedTuple):
    """What the loss is differentiated by, or something for each of them."""

    x: Any
    w: Any
    bias: Any


class Sums(NamedTuple):
    """A row's logsumexp is `shift + log(total)`, in two parts since a huge one would swallow the
    other. `others` is the total without the label's term: a confident token's gradient is made of
    that, and not of a difference that would show how each kernel rounds."""

    shift: jax.Array
    total: jax.Array
    others: jax.Array


@dataclasses.dataclass(frozen=True)
class Head:
    """All that is no array. A backward pass is traced after the caller's `with` blocks have ended.

    If `is_table`, the weight and its gradient are `[V, K]`.
    """

    soft_cap: float | None
    label_smoothing: float
    z_loss: float
    recipe: Recipe | None
    is_table: bool
    precision: Any
    options: _options.Options

    def losses(self, arrays: Arrays, labels: jax.Array) -> tuple[jax.Array, Sums]:
        y = self._multiply(live_rows(arrays.x, labels), arrays.w)
        return self._losses(y, arrays.bias, labels)

    def gradients(
        self,
        wanted: Arrays,
        dw: jax.Array | None,
        arrays: Arrays,
        labels: jax.Array,
        sums: Sums | None = None,
        cotangents: jax.Array | None = None,
    ) -> tuple[jax.Array | None, Arrays]:
        """The losses, unless their `sums` are known, and the gradients. The weight's joins `dw`."""
        x, w, bias = live_rows(arrays.x, labels), arrays.w, arrays.bias
        if wanted.x:
            y, pull_back = jax.vjp(lambda x: self._multiply(x, w), x)
        else:
            y = self._multiply(x, w)
        losses = None
        if sums is None:
            # Otherwise XLA stores f32 logits for both passes, or sums in the one that writes.
            y, (losses, sums) = lax.optimization_barrier((y, self._losses(y, bias, labels)))
        weights = jnp.where(labels >= 0, np.float32(1) if cotangents is None else cotangents, 0)
        dy = self._slopes(self._capped(_biased(y, bias)), labels, sums, weights)
        dy = dy.astype(y.dtype)
        gradients = Arrays(
            pull_back(dy)[0] if wanted.x else None,
            self._added_to(dw, x, dy) if wanted.w else None,
            dy.sum(range(labels.ndim), _F32) if wanted.bias else None,
        )
        # Otherwise XLA may round the weight's gradient while `dy` still fills that buffer.
        return losses, lax.optimization_barrier(gradients)

    def _multiply(self, x: jax.Array, w: Any) -> jax.Array:
        axes = ((x.ndim - 1,), (1 if self.is_table else 0,)), ((), ())
        with _options.override(**vars(self.options)), jax.default_matmul_precision(self.precision):
            return dot_general(x, w, axes, recipe=self.recipe)

    def _capped(self, z: jax.Array) -> jax.Array:
        return z if self.soft_cap is None else self.soft_cap * jnp.tanh(z * (1 / self.soft_cap))

    def _losses(self, y: jax.Array, bias: Any, labels: jax.Array) -> tuple[jax.Array, Sums]:
        """Row sums, which an epilogue can make. It has no row maximum, so the logits are read
        again, less their largest, if the sums show that a row is too far from 0.

        No two sums share a `tanh`, which XLA would store rather than repeat.
        """
        z, is_label = _biased(y, bias), _one_hot(labels, y.shape[-1])
        target = self._capped(jnp.where(is_label, z, is_label.astype(_F32)).sum(-1))
        others = (_exp(jnp.minimum(self._capped(z), _NEAR + 1)) * ~is_label).sum(-1)
        shift = jnp.maximum(lax.stop_gradient(target), jnp.log(lax.stop_gradient(others)))
        is_near = abs(shift) < _NEAR
        near = shift, others / jnp.exp(shift.clip(-_NEAR, _NEAR))

        def read_again() -> tuple[jax.Array, jax.Array]:
            z, is_label = _biased(y, bias), _one_hot(labels, y.shape[-1])
            largest = self._capped(lax.stop_gradient(z).max(-1))
            largest = jnp.maximum(largest, lax.stop_gradient(target))  # an ignored token's is 0
            far = (jnp.exp(self._capped(z) - largest[..., None]) * ~is_label).sum(-1)
            return jnp.where(is_near, near[0], largest), jnp.where(is_near, near[1], far)

        shift, others = lax.cond(is_near.all(), lambda: near, read_again)
        total = others + jnp.exp(target - shift)
        if self.label_smoothing:
            mean = -self._capped(-z).mean(-1)
            target = (1 - self.label_smoothing) * target + self.label_smoothing * mean
        losses = shift - target + jnp.log(total)
        if self.z_loss:
            losses += self.z_loss * (shift + jnp.log(total)) ** 2
        return jnp.where(labels >= 0, losses, 0), Sums(shift, total, others)

    def _slopes(
        self, logits: jax.Array, labels: jax.Array, sums: Sums, weights: jax.Array
    ) -> jax.Array:
        """Of the weighted losses, by the logits before the cap."""
        shift, total, others, weights = (x[..., None] for x in (*sums, weights))
        scale, of_label = weights / total, weights * (self.label_smoothing - others / total)
        if self.z_loss:
            more = scale * 2 * self.z_loss * (shift + jnp.log(total))
            scale, of_label = scale + more, of_label + more * (total - others)
        # A subtraction would tell the fusion pass to store the logits, lest it round them anew.
        slopes = _exp(logits + -shift) * scale
        slopes = jnp.where(_one_hot(labels, logits.shape[-1]), of_label, slopes)
        if self.label_smoothing:
            slopes -= weights * (self.label_smoothing / logits.shape[-1])
        if self.soft_cap is None:
            return slopes
        return slopes * (1 - (logits * (1 / self.soft_cap)) ** 2)

    def _added_to(self, dw: jax.Array | None, x: jax.Array, dy: jax.Array) -> jax.Array:
        """`dw + x.T @ dy` in f32 and in place, quantized as `dot`'s weight gradient is."""
        a, b = (Operand(y, row_axes=y.ndim - 1).T for y in (x, dy))
        if self.recipe and self.recipe.gradient_storage and x.size and x.dtype.itemsize <= 4:
            format, storage = activation_format(self.recipe), self.recipe.gradient_storage
            a = a.replace(format=format)
            b = b.replace(format=dataclasses.replace(format, storage=np.dtype(storage)))
            spec = Spec(_F32, self.options, self.recipe)
        else:
            with jax.default_matmul_precision(self.precision):
                (dot,) = jax.make_jaxpr(jnp.dot)(*[np.ones(2, _F32)] * 2).eqns
            spec = Spec(_F32, self.options, precision=dot.params["precision"])
        if dw is not None:
            program = steps.Program()
            added = program.ending_in(program.apply("add", steps.PRODUCT, steps.RESIDUAL))
            spec = spec.replace(epilogue=layer_tail(added, _F32, False, True, in_place=True))
        rows, columns = (b, a) if self.is_table else (a, b)
        return product(Inputs(rows, (columns,), extras=() if dw is None else (None, dw)), spec)[0]


def _biased(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    """An epilogue rounds only what is stored or converted, and every use must see the same."""
    y = y.astype(_F32).astype(y.dtype).astype(_F32)
    return y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim)


def _one_hot(labels: jax.Array, size: int) -> jax.Array:
    """Unlike a gather, it needs nothing from another shard. An epilogue compares only floats."""
    dtype = _F32 if size <= 2**24 else labels.dtype
    columns = lax.broadcast_to_rank(lax.iota(labels.dtype, size).astype(dtype), labels.ndim + 1)
    return labels.astype(dtype)[..., None] == columns


def _exp(z: jax.Array) -> jax.Array:
    """It errs as much as rounding `z` does. The exact one would spill an epilogue's registers."""
    return jnp.exp2(z * np.float32(np.log2(np.e)))


def live_rows(x: jax.Array, labels: jax.Array) -> jax.Array:
    """With zeros for the tokens that do not count, so that a NaN there spoils nothing."""
    return jnp.where(labels[..., None] >= 0, x, 0)
