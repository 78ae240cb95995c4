"""One chunk of the loss: its products, and XLA's passes over its logits.

The logits stay in the product's type. Each pass widens them, adds the bias and caps them anew, and
the last one overwrites them with their gradient. A token that does not count has the label -1.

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
from mircuda_jax._primitives.one_hot import one_hot
from mircuda_jax._primitives.product import product
from mircuda_jax._products import dot_general
from mircuda_jax._recipes import Recipe

_F32 = np.dtype(np.float32)
# If a row's largest logit is this near to 0, f32 holds the sum of the row's exponentials.
_NEAR = 64


class Arrays(NamedTuple):
    """What the loss is differentiated by, or something for each of them."""

    x: Any
    w: Any
    bias: Any


class Sums(NamedTuple):
    """A row's logsumexp in two parts, since a huge `largest` would swallow the `rest`."""

    largest: jax.Array
    rest: jax.Array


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
        dy = self._slopes(self._capped(_biased(y, bias)), labels, sums) * weights[..., None]
        dy = dy.astype(y.dtype)
        return losses, Arrays(
            pull_back(dy)[0] if wanted.x else None,
            self._added_to(dw, x, dy) if wanted.w else None,
            dy.sum(range(labels.ndim), _F32) if wanted.bias else None,
        )

    def _multiply(self, x: jax.Array, w: Any) -> jax.Array:
        axes = ((x.ndim - 1,), (1 if self.is_table else 0,)), ((), ())
        with _options.override(**vars(self.options)), jax.default_matmul_precision(self.precision):
            return dot_general(x, w, axes, recipe=self.recipe)

    def _capped(self, z: jax.Array) -> jax.Array:
        return z if self.soft_cap is None else self.soft_cap * jnp.tanh(z / self.soft_cap)

    def _losses(self, y: jax.Array, bias: Any, labels: jax.Array) -> tuple[jax.Array, Sums]:
        """One read of the logits; and a second, less its largest, if a row is too far from 0.

        No two sums share a `tanh`, which XLA would store rather than repeat.
        """
        z, is_label = _biased(y, bias), one_hot(labels, y.shape[-1])
        largest = self._capped(lax.stop_gradient(z).max(-1))
        is_near = abs(largest) < _NEAR
        total = jnp.exp(jnp.minimum(self._capped(z), _NEAR)).sum(-1)
        total /= jnp.exp(largest.clip(-_NEAR, _NEAR))

        def read_again() -> jax.Array:
            shifted = self._capped(_biased(y, bias)) - largest[..., None]
            return jnp.where(is_near, total, jnp.exp(shifted).sum(-1))

        rest = jnp.log(lax.cond(is_near.all(), lambda: total, read_again))
        target = self._capped(jnp.where(is_label, z, is_label.astype(_F32)).sum(-1))
        if self.label_smoothing:
            mean = -self._capped(-z).mean(-1)
            target = (1 - self.label_smoothing) * target + self.label_smoothing * mean
        losses = largest - target + rest
        if self.z_loss:
            losses += self.z_loss * (largest + rest) ** 2
        return jnp.where(labels >= 0, losses, 0), Sums(largest, rest)

    def _slopes(self, logits: jax.Array, labels: jax.Array, sums: Sums) -> jax.Array:
        """Of each token's loss, by its logits before the cap."""
        largest, rest = (x[..., None] for x in sums)
        slopes = jnp.exp(logits - largest - rest)
        if self.z_loss:
            slopes *= 1 + 2 * self.z_loss * (largest + rest)
        is_label = one_hot(labels, logits.shape[-1])
        slopes = jnp.where(is_label, slopes - (1 - self.label_smoothing), slopes)
        slopes -= self.label_smoothing / logits.shape[-1]
        return slopes if self.soft_cap is None else slopes * (1 - (logits / self.soft_cap) ** 2)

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
    y = y.astype(_F32)
    return y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim)


def live_rows(x: jax.Array, labels: jax.Array) -> jax.Array:
    """With zeros for the tokens that do not count, so that a NaN there spoils nothing."""
    return jnp.where(labels[..., None] >= 0, x, 0)
