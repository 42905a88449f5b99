"""Which columns share a scale, in the formats that descend from GPTQ."""

import numpy as np

from mlxq.source.readers.encoded import Headers, QuantConfig, ceil_div


def module_setting(settings: QuantConfig, module: str, field: str) -> list[object]:
    """The values that a module's field may have: the one stated under its name, else all that are stated.

    The other overrides are keyed by regexes. Shapes tell more safely which of them took effect.
    """
    tables = [table for key in ("extra_config", "dynamic") if isinstance(table := settings.get(key), dict)]
    overrides = {key: value for table in tables for key, value in table.items() if isinstance(value, dict)}
    if module in overrides:
        return [overrides[module].get(field, settings.get(field))]
    return [settings.get(field), *(value[field] for value in overrides.values() if field in value)]


def is_symmetric(settings: QuantConfig, module: str) -> bool:
    return all(value is True for value in module_setting(settings, module, "sym"))


def group_size(settings: QuantConfig, headers: Headers, module: str, width: int, groups: int) -> int | None:
    """None for one scale a row."""
    stated = {size for size in module_setting(settings, module, "group_size") if isinstance(size, int)}
    fitting = [size for size in stated if size > 0 and ceil_div(width, size) == groups]
    if groups == 1:
        return min(fitting, default=None)
    if len(fitting) != 1:
        raise headers.damaged(
            module, f"has {groups} scales for {width} inputs, and the config's group_size is {sorted(stated)}"
        )
    return fitting[0]


def is_shuffled(headers: Headers, name: str, width: int, group: int, expected: bool) -> bool:
    """Whether a `g_idx` departs from the natural order. Until it is downloaded, the config's word stands."""
    if headers.need(name, ("I32", "I64"), 1) != (width,):
        raise headers.damaged(name, f"does not have one entry for each of {width} inputs")
    if (stored := headers.peek(name)) is None:
        return expected
    order = np.asarray(stored)
    if order.min() < 0 or order.max() >= ceil_div(width, group):
        raise headers.damaged(name, "names a group that has no scale")
    return not np.array_equal(order, np.arange(width) // group)
