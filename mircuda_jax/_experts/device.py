"""Runs one device's products and quantizers, for the passes of a layer that is being lowered."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from mircuda_jax._core.groups import Groups
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._core.quantization import Copies, Quantization
from mircuda_jax._core.tail import Domain, Tail
from mircuda_jax._cuda.choice import Choice, choose
from mircuda_jax._cuda.problems import NoKernel
from mircuda_jax._cuda.product import Place
from mircuda_jax._cuda.quantizer import quantize_on_cuda
from mircuda_jax._cuda.two_terms import call_sum, choose_for_sum
from mircuda_jax._options import Options
from mircuda_jax._primitives.pointwise import apply_tail
from mircuda_jax._primitives.product.lowering import multiply_on_device
from mircuda_jax._xla.quantizer import quantize_in_xla
from mircuda_jax._xla.tail import with_lines_for_rows


@dataclasses.dataclass(frozen=True)
class Device:
    """With no `kernels`, XLA does everything. It lists its `products`, by name and type.

    If it `may_overlap`, a collective may follow the tokens' gradient, and barriers would expose it.
    """

    kernels: Options | None
    may_overlap: bool = False
    products: list[tuple[str, Inputs, Spec]] = dataclasses.field(default_factory=list)

    def choice(self, inputs: Inputs, spec: Spec) -> Choice | None:
        try:
            return choose(inputs, spec) if self.kernels else None
        except NoKernel:
            return None

    def multiply(
        self, name: str, inputs: Inputs, spec: Spec, places: Sequence[Place] = (None, None)
    ) -> list[jax.Array]:
        self._list(name, inputs, spec)
        choice = self.choice(inputs, spec)
        return multiply_on_device(inputs, spec, choice, bool(self.kernels), inputs.domain, places)

    def multiply_within(self, name: str, inputs: Inputs, spec: Spec) -> list[jax.Array]:
        """For results that only the pass itself reads, and so nothing updates."""
        return self.multiply(name, inputs, self._within(spec))

    def sum_within(self, name: str, terms: Sequence[Inputs], spec: Spec) -> jax.Array | None:
        """The same for the sum of two products, if one kernel can make it."""
        spec = self._within(spec)
        if not (self.kernels and len(terms) == 2 and (choice := choose_for_sum(terms, spec))):
            return None
        for inputs in terms:
            self._list(name, inputs, spec)
        return call_sum(terms, spec, choice)

    def _within(self, spec: Spec) -> Spec:
        return spec.replace(is_unguarded=self.may_overlap)

    def _list(self, name: str, inputs: Inputs, spec: Spec) -> None:
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
        self.products.append((name, types, spec))

    def finish(
        self, tail: Tail, products: Sequence[jax.Array], extras: Sequence[Any], groups: Groups
    ) -> list[jax.Array]:
        """Runs a tail on products that have been stored."""
        domain = Domain((), products[0].shape[:1], products[0].shape[1:])
        tail, extras = with_lines_for_rows(tail, extras, groups)
        return apply_tail(tail, domain, products, extras, self.kernels)

    def quantize(self, request: Quantization, sizes: jax.Array | None = None) -> Copies:
        """With `sizes`, experts that have no rows may be left out."""
        if self.kernels is None:
            return quantize_in_xla(request)
        return quantize_on_cuda(request, self.kernels, sizes)
