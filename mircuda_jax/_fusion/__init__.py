"""Moves the elementwise work around our products and quantizers into their kernels.

`primitive.py` holds a whole program until it is lowered. Then `graph.py` writes it out, and
`schedule.py` walks it in order. At each product or quantizer, `reach.py` finds what could be
computed there, `regions.py` makes tails of that, and `costs.py` says which pays. `replay.py` runs
the outcome.
"""
