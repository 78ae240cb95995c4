"""Puts products side by side without `fuse`, and so whether or not that pays."""

import functools

import jax
from jax.extend import core

from mircuda_jax._primitives.plain_dot import as_product, inputs_of, plain_dot_p
from mircuda_jax._primitives.side_by_side import side_by_side_p


def taken_apart(function, *arguments):
    """The `Inputs` and the `Spec` of the product in which a function ends."""
    traced = jax.make_jaxpr(function)(*arguments)
    *before, last = traced.jaxpr.eqns
    head = core.ClosedJaxpr(traced.jaxpr.replace(eqns=before, outvars=last.invars), traced.consts)
    operands = core.jaxpr_as_fun(head)(*jax.tree.leaves(arguments))
    if last.primitive is plain_dot_p:
        return inputs_of(last.params["dimension_numbers"], *operands), as_product(last)[1]
    return last.params["tree"].unflatten(operands), last.params["spec"]


def side_by_side(product):
    """A function of tokens and a list, which gives `product(tokens, entry)` for each entry."""

    def run(x, entries):
        each, specs = zip(*map(functools.partial(taken_apart, product, x), entries), strict=True)
        shared = tuple(inputs._replace(tokens=each[0].tokens) for inputs in each)
        leaves, tree = jax.tree.flatten(shared)
        return side_by_side_p.bind(*leaves, tree=tree, spec=specs[0])

    return run
