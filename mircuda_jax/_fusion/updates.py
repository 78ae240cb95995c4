"""Finds the values of a `shard_map`'s body that XLA cannot fuse with an update of an array.

A kernel that gives only such values needs no `safe_to_update`. That barrier is not free on a mesh:
XLA's scheduler fills the wait that it assumes after it with a product that could have hidden a
collective.
"""

import math

from mircuda_jax._fusion.graph import Graph, Node, Value
from mircuda_jax._primitives.plain_dot import plain_dot_p
from mircuda_jax._primitives.product import product_p

_PRODUCTS = plain_dot_p.name, product_p.name
# With the parameter that names the mesh axes of each.
_COLLECTIVES = {
    **dict.fromkeys(("all_to_all", "reduce_scatter"), "axis_name"),
    **dict.fromkeys(("psum", "psum_invariant"), "axes"),
}


def never_updated(graph: Graph) -> set[Value]:
    """Those that end in products, quantizers and collectives. XLA may simplify any elementwise work
    on the way to nothing, so what follows that work counts too."""
    found: set[Value] = set()

    def is_safe(reader: Node) -> bool:
        if reader.is_view or reader.is_step or reader.name in ("transpose", "pvary"):
            return found.issuperset(reader.outputs)
        return bool(reader.request) or reader.name in _PRODUCTS or _communicates(reader)

    for node in reversed(graph.nodes):
        found.update(x for x in node.outputs if all(map(is_safe, x.readers)))
    return found


def _communicates(node: Node) -> bool:
    """XLA removes a collective among groups of one device."""
    if node.name not in _COLLECTIVES or node.parameters.get("axis_index_groups"):
        return False
    axes, sizes = node.parameters[_COLLECTIVES[node.name]], node.inputs[0].aval.sharding.mesh.shape
    return math.prod(sizes.get(x, 1) for x in (axes if type(axes) is tuple else [axes])) > 1
