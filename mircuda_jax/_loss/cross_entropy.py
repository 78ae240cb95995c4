"""`linear_cross_entropy`: its arguments, and the rules that give its gradients.

Chunks are of tokens. A token's gradient needs the sum over its whole row of logits, so chunks of
the vocabulary would need a fourth product. A summed loss makes its gradients beside its value, and
the backward pass only scales them. Each token's loss may get a cotangent of its own, so there the
backward pass multiplies again, and keeps two numbers for each token.
"""

import functools
import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from mircuda_jax import _options
from mircuda_jax._jax.avals import mesh_of, spec_entries, with_auto_axes
from mircuda_jax._jax.tracers import is_transposed, varying_alike
from mircuda_jax._loss.chunks import chunking, gradients_of, losses_of
from mircuda_jax._loss.head import Arrays, Head, live_rows
from mircuda_jax._products import Factor, unwrapped
from mircuda_jax._quantized_array import dequantized, is_quantized
from mircuda_jax._recipes import RecipeLike, as_recipe


def linear_cross_entropy(
    x: ArrayLike,
    w: Factor,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    ignore_index: int | None = -100,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: Literal["none", "sum", "mean"] = "none",
    recipe: RecipeLike = None,
) -> jax.Array:
    """The softmax cross-entropy of `x @ w + bias`, in f32, without all the logits in memory.

    Args:
        x: the activations, `[..., K]`.
        w: the weight, `[K, V]`; an array, `table.T` or a `QuantizedArray`.
        labels: `[...]` integers. One outside `[0, V)` gives a loss of NaN, and no gradient.
        bias: `[V]`.
        ignore_index: the label of tokens that have a loss of 0, and no gradient.
        soft_cap: makes the logits `soft_cap * tanh(logits / soft_cap)`.
        label_smoothing: the share of the target that is spread evenly over the vocabulary.
        z_loss: adds `z_loss * logsumexp(logits) ** 2`.
        reduction: `"none"` for each token's loss; `"sum"`; or `"mean"` over the tokens that are not
            ignored, and 0 if there is none. The last two have faster gradients.
        recipe: as in `dot`.

    Example:
        >>> loss = mx.linear_cross_entropy(h, table.T, labels, reduction="mean")
    """
    x, labels = jnp.asarray(dequantized(unwrapped(x))), _as_labels(unwrapped(labels))
    w = w if is_quantized(w := unwrapped(w)) else jnp.asarray(w)
    bias = None if bias is None else jnp.asarray(unwrapped(bias))
    _check_arrays(x, w, labels, bias)
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    if not isinstance(ignore_index, numbers.Integral | None):
        raise TypeError(f"ignore_index must be an integer or None, not {ignore_index!r}")
    head = Head(
        soft_cap=None if soft_cap is None else _number("soft_cap", soft_cap),
        label_smoothing=_number("label_smoothing", label_smoothing, most=1),
        z_loss=_number("z_loss", z_loss),
        recipe=as_recipe(recipe),
        is_table=is_transposed(w),
        precision=jax.config.jax_default_matmul_precision,
        options=_options.current(),
    )
    if head.soft_cap == 0:
        raise ValueError("soft_cap must be positive, or None for no cap")
    return _loss(head, ignore_index, reduction, x, w.T if head.is_table else w, bias, labels)


def _as_labels(labels: Any) -> jax.Array:
    """JAX would cut NumPy's 64 bits to 32, and so might wrap a bad label to a good one."""
    if isinstance(labels, np.ndarray | np.generic) and labels.dtype.kind in "iu":
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(labels.dtype))
        labels = np.clip(labels, limits.min, limits.max)
    return jnp.asarray(labels)


def _check_arrays(x: jax.Array, w: Any, labels: jax.Array, bias: jax.Array | None) -> None:
    if w.ndim != 2 or x.shape[-1:] != w.shape[:1] or not w.shape[1]:
        raise ValueError(
            f"x must be [..., K] and w [K, V] with V > 0, not {x.shape} and {w.shape}."
            " Pass an embedding table [V, K] as table.T."
        )
    if labels.shape != x.shape[:-1]:
        raise ValueError(f"labels must have the tokens' shape {x.shape[:-1]}, not {labels.shape}")
    if bias is not None and bias.shape != w.shape[1:]:
        raise ValueError(f"bias must have shape {w.shape[1:]}, not {bias.shape}")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    if not jnp.issubdtype(jnp.result_type(x.dtype, w.dtype), jnp.floating):
        raise TypeError(f"x @ w must be floating-point, and they are {x.dtype} and {w.dtype}")


def _number(name: str, value: Any, most: float = math.inf) -> float:
    if isinstance(value, jax.core.Tracer | str) or value is None or np.ndim(value):
        raise TypeError(f"{name} must be a number that is known while tracing, not {value!r}")
    if not (0 <= value <= most and math.isfinite(value)):
        raise ValueError(f"{name} must be finite, and from 0 to {most}, not {value!r}")
    return float(value)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _loss(head: Head, ignore_index: int | None, reduction: str, *arrays: Any) -> jax.Array:
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arrays)]
    like = next((x for x in types if x.sharding.mesh.explicit_axes), types[0])
    of_x, of_labels = spec_entries(types[0])[:-1], spec_entries(types[-1])
    spec = jax.P(*(of_x if any(of_x) else of_labels)) if reduction == "none" else jax.P()
    reduced = functools.partial(_reduced, head, ignore_index, reduction, mesh_of(types))
    return with_auto_axes(reduced, like, spec)(*varying_alike(arrays))


def _reduced(
    head: Head, ignore_index: int | None, reduction: str, mesh: Any, *arrays: Any
) -> jax.Array:
    x, w, bias, labels = arrays
    vocabulary, limits = w.shape[0 if head.is_table else 1], jnp.iinfo(labels.dtype)
    counts = jnp.ones(labels.shape, bool)
    if ignore_index is not None and limits.min <= ignore_index <= limits.max:
        counts = labels != np.asarray(ignore_index, labels.dtype)
    is_live = counts & (labels >= 0) & (labels <= min(vocabulary - 1, limits.max))
    labels = jnp.where(is_live, labels.astype(np.int32), -1)

    dtype = jnp.result_type(x.dtype, w.dtype)
    w = (jax.tree.map(lax.stop_gradient, w) if is_quantized(w) else w).astype(dtype)
    bias = None if bias is None else bias.astype(np.float32)
    split, join = chunking(labels.shape, x.shape[-1], vocabulary, mesh)
    chunked = Arrays(split(x.astype(dtype), 0), w, bias), split(labels, -1)
    faults = jnp.where(counts & ~is_live, np.float32(np.nan), 0)
    if reduction == "none":
        return join(_each(head, *chunked)) + faults
    total = _total(head, *chunked) + faults.sum()
    return total if reduction == "sum" else total / jnp.maximum(counts.sum(dtype=np.float32), 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(head: Head, arrays: Arrays, labels: jax.Array) -> jax.Array:
    return losses_of(head, arrays, labels)[0].sum()


def _total_jvp(head: Head, primals: Any, tangents: Any) -> Any:
    (arrays, labels), (changes, _) = primals, tangents
    wanted = Arrays(*(isinstance(t, jax.Array) and type(t) is not SymbolicZero for t in changes))
    losses, gradients = gradients_of(head, wanted, arrays, labels)
    if wanted.x:
        changes = changes._replace(x=live_rows(changes.x, labels))
    pairs = zip(gradients, changes, strict=True)
    terms = [(g.astype(np.float32) * t.astype(np.float32)).sum() for g, t in pairs if g is not None]
    return losses.sum(), sum(terms, jnp.zeros_like(losses.sum()))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _each(head: Head, arrays: Arrays, labels: jax.Array) -> jax.Array:
    return losses_of(head, arrays, labels)[0]


def _each_forward(head: Head, *primals: Any) -> Any:
    arrays, labels = custom_vjp_primal_tree_values(primals)
    losses, sums = losses_of(head, arrays, labels)
    # Only arrays are kept for the backward pass, so this is told by a tree's structure.
    marks = [() if getattr(x, "perturbed", False) else None for x in primals[0]]
    return losses, (marks, arrays, labels, sums)


def _each_backward(head: Head, kept: Any, cotangents: Any) -> Any:
    marks, arrays, labels, sums = kept
    if isinstance(cotangents, SymbolicZero):
        return None, None
    wanted = Arrays(*(mark is not None for mark in marks))
    _, (dx, dw, db) = gradients_of(head, wanted, arrays, labels, sums, cotangents)
    return Arrays(dx, None if dw is None else dw.astype(arrays.w.dtype), db), None


_total.defjvp(_total_jvp, symbolic_zeros=True)
_each.defvjp(_each_forward, _each_backward, symbolic_zeros=True)
