"""Plain rounding: each weight to the nearest code. `data_free` does it, as it does under every method."""

from mlxq.methods.protocol import Method


class PlainRounding(Method):
    pass


METHOD = PlainRounding
