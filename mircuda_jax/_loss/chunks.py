"""How the loss cuts its tokens into chunks, and the loop that gathers their gradients.

Each chunk reads and writes the weight's f32 gradient, which only a long contraction hides. So a
chunk has as many tokens as the model is wide, or more. Its logits are then as large as the weight,
and XLA keeps them in the buffer that the rounded gradient will fill.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mircuda_jax import _options
from mircuda_jax._fusion.primitive import call_fused
from mircuda_jax._jax.avals import mesh_of
from mircuda_jax._loss.head import Arrays, Head, Sums
from mircuda_jax._quantized_array import is_quantized


def chunk_tokens(tokens: int, width: int, vocabulary: int) -> int:
    """For one device. A narrow model makes eight chunks, unless they would be tiny or very long."""
    return max(min(width, 4096), min(tokens // 8, 2048), 2**22 // vocabulary, 1)


def chunking(
    shape: tuple[int, ...], width: int, vocabulary: int, mesh: Any
) -> tuple[Callable[[jax.Array, int], jax.Array], Callable[[jax.Array], jax.Array]]:
    """Functions that stack the chunks of tokens of this shape, padded with a value, and undo that.

    An Auto mesh does not tell how the tokens are split. So their longest axis is cut into as many
    runs as it could have shards, and a chunk takes a piece of each run: no token changes device.
    """
    sides = shape or (1,)
    axis = max(range(len(sides)), key=sides.__getitem__)
    before, length, after = sides[:axis], sides[axis], sides[axis + 1 :]
    devices = math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)
    runs = math.gcd(length, jax.device_count() if mesh.empty else devices)
    tokens, run = math.prod(shape) // devices, length // runs
    wanted = math.ceil(tokens / chunk_tokens(tokens, width, vocabulary))
    piece = math.ceil(run / max(wanted, 1))
    count = math.ceil(run / piece) if piece else 1

    def split(x: jax.Array, padding: int) -> jax.Array:
        rest = *after, *x.shape[len(shape) :]
        widths = [(0, 0)] * (axis + 1) + [(0, count * piece - run)] + [(0, 0)] * len(rest)
        x = jnp.pad(x.reshape(*before, runs, run, *rest), widths, constant_values=padding)
        x = jnp.moveaxis(x.reshape(*before, runs, count, piece, *rest), axis + 1, 0)
        return x.reshape(count, *before, runs * piece, *rest)

    def join(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x.reshape(count, *before, runs, piece, *after), 0, axis + 1)
        x = x.reshape(*before, runs, count * piece, *after)
        return lax.slice_in_dim(x, 0, run, axis=axis + 1).reshape(shape)

    return split, join


def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Around a whole loop: `grad` takes a loop's body apart, and would undo a fusion inside it."""

    @functools.wraps(function)
    def fused(head: Head, *arguments: Any) -> Any:
        with _options.override(**vars(head.options)):
            return call_fused(lambda: function(head, *arguments))

    return fused


@_fused
def losses_of(head: Head, arrays: Arrays, labels: jax.Array) -> tuple[jax.Array, Sums]:
    """`arrays.x` and `labels` are stacks of chunks, here and below."""
    arrays = _with_whole_width(head, arrays)
    return lax.map(lambda c: head.losses(arrays._replace(x=c[0]), c[1]), (arrays.x, labels))


@_fused
def gradients_of(head: Head, wanted: Arrays, arrays: Arrays, *others: Any) -> tuple[Any, Arrays]:
    """`Head.gradients` over all chunks. `others` are its last arguments."""
    arrays = _with_whole_width(head, arrays)

    def step(dw: jax.Array | None, chunk: Any) -> Any:
        losses, found = head.gradients(wanted, dw, arrays._replace(x=chunk[0]), *chunk[1:])
        return found.w, (losses, found.x, found.bias)

    chunks = arrays.x, *others
    if wanted.w:  # the first chunk starts the sum, which saves writing and reading zeros
        dw, first = step(None, jax.tree.map(lambda x: x[0], chunks))
        stacks = jax.tree.map(lambda x: x[None], first)
        if len(arrays.x) > 1:
            dw, stacks, chunks = lax.optimization_barrier((dw, stacks, chunks))  # one at a time
            dw, rest = lax.scan(step, dw, jax.tree.map(lambda x: x[1:], chunks))
            stacks = jax.tree.map(lambda *xs: jnp.concatenate(xs), stacks, rest)
    else:
        dw, stacks = lax.scan(step, None, chunks)
    losses, dx, db = stacks
    return losses, Arrays(dx, dw, None if db is None else db.sum(0))


def _with_whole_width(head: Head, arrays: Arrays) -> Arrays:
    """Gathers a weight that is split along K, as FSDP's is, once and not for every chunk."""
    mesh = mesh_of([jax.typeof(x) for x in jax.tree.leaves(arrays)])
    if not mesh.auto_axes or len(arrays.x) == 1 or is_quantized(arrays.w):
        return arrays
    spec = jax.P(jax.P.UNCONSTRAINED, None) if head.is_table else jax.P(None, jax.P.UNCONSTRAINED)
    return arrays._replace(w=lax.with_sharding_constraint(arrays.w, jax.NamedSharding(mesh, spec)))
