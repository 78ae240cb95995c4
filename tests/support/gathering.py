"""Ragged products as a layer of experts makes them, each as a function with a check."""

import dataclasses

import numpy as np

from mircuda_jax import _options
from mircuda_jax._core.groups import Groups
from mircuda_jax._core.operands import Operand, Picks, activation_format, weight_format
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._core.tail import Domain, Sums
from mircuda_jax._primitives.product import product
from mircuda_jax._recipes import as_recipe
from support.arrays import BF16, f64, signs
from support.checks import assert_rows_close
from support.ragged import is_live, spans
from support.tails import Sample, reference, store, sums


def _gated(gate, up, gate_bias, up_bias):
    return store((gate + gate_bias).then("tanh") * (up + up_bias)), store(gate), store(up)


def _backward(dh, gate, up, weight):
    return store(dh * weight * up), store(dh * weight * gate), sums(dh * gate * up, "row")


GATED = Sample(_gated, 2, "column column.f32", rough=False)
BACKWARD = Sample(_backward, 1, "tile tile row.f32", rough=False)


def _exact(rng, *shape, dtype):
    """FP8 keeps these exactly, and each 128 values of a line have a scale of their own."""
    scales = 2.0 ** rng.integers(-4, -1, (*shape[:-1], -(-shape[-1] // 128)))
    return (signs(rng, *shape) * scales.repeat(128, -1)[..., : shape[-1]]).astype(dtype)


@dataclasses.dataclass
class Gathering:
    """`rows` picks of 70 tokens, some out of range. Only rows in no group pick the one that is NaN.

    The `form` is "rows", or "a" or "b" for the gathered operand of a ragged contraction.
    """

    form: str
    rows: int
    depth: int
    n: int
    sizes: tuple
    recipe: str | None = None
    sample: Sample | None = None
    dtype: type = BF16

    def __post_init__(self):
        rng, count = np.random.default_rng(0), len(self.sizes)
        self.spans, self.domain = spans(self.sizes, self.rows), Domain((), (self.rows,), (self.n,))
        self.live = is_live(self.spans, self.rows)
        x = _exact(rng, 70, self.depth, dtype=self.dtype)
        x[-2] = np.nan
        picks = rng.choice([*range(68), -1, 70, -(2**31), 2**31 - 1], self.rows)
        picks = np.where(self.live, picks, 68).astype(np.int32)
        if self.form == "rows":
            shape = self.sample.products if self.sample else 1, count, self.depth, self.n
            other = _exact(rng, *shape, dtype=self.dtype)
        else:
            other = _exact(rng, self.rows, self.n, dtype=self.dtype)
            other[~self.live] = np.nan
        types = self.sample.types(self.domain) if self.sample else []
        shapes = [(count, self.n) if x.shape == (self.n,) else x.shape for x in types]
        extras = [
            rng.standard_normal(s).astype(x.dtype) for s, x in zip(shapes, types, strict=True)
        ]
        self.arrays = x, picks, other, np.array(self.sizes, np.int32), *extras

    def __call__(self, x, picks, other, sizes, *extras):
        recipe, tail = as_recipe(self.recipe), self.sample and self.sample.tail(self.domain)
        format = recipe and activation_format(recipe)
        if self.form == "rows":
            of_weights = recipe and weight_format(recipe)
            a = Operand(x, format=format, picks=Picks(picks))
            b = [Operand(w, format=of_weights, k_major=False) for w in other]
        else:
            pair = Operand(x, picks=Picks(picks)).T, Operand(other).T
            a, *b = (y.replace(format=format) for y in (pair if self.form == "a" else pair[::-1]))
        spec = Spec(np.dtype(self.dtype), _options.current(), recipe, epilogue=tail)
        return product(Inputs(a, tuple(b), Groups(sizes, None, self.rows), extras), spec)

    def expected(self):
        x, picks, other, _, *extras = self.arrays
        tokens = f64(x)[picks.clip(0, len(x) - 1)]
        if self.form != "rows":
            y = np.stack([tokens[span].T @ f64(other[span]) for span in self.spans])
            return [y if self.form == "a" else y.mT]
        group, products = np.zeros(self.rows, int), []
        for w in other:
            products.append(np.zeros(self.domain.shape))
            for i, span in enumerate(self.spans):
                group[span], products[-1][span] = i, tokens[span] @ f64(w[i])
        if self.sample is None:
            return products
        by_rows = dataclasses.replace(
            self.sample, inputs=self.sample.inputs.replace("column", "tile")
        )
        extras = [y[group] if y.shape == (len(self.sizes), self.n) else y for y in extras]
        return reference(by_rows.tail(self.domain), self.domain, products, extras)

    def check(self, results):
        outputs = self.sample.tail(self.domain).outputs if self.sample else [None]
        for output, actual, wanted in zip(outputs, results, self.expected(), strict=True):
            try:
                if isinstance(output, Sums):
                    np.testing.assert_allclose(actual, wanted, atol=5e-3 * np.abs(wanted).max())
                else:
                    assert_rows_close(actual, wanted, 2e-2 if self.recipe == "int8" else 1e-2)
            except AssertionError as error:
                is_wrong = ~(np.abs(f64(actual) - wanted) <= 0.02 * np.abs(wanted).max())
                along = [np.unique(index) for index in np.nonzero(is_wrong)]
                where = [f"{x.size} from {x.min()} to {x.max()}" for x in along if x.size]
                error.add_note(f"{output or 'the product'}, along each axis: {where}")
                error.add_note(f"the groups are {self.spans}")
                raise
