"""Many paths as a few patterns."""

import re
from collections import defaultdict
from collections.abc import Iterable

from mlxq.recipe.pattern import MAX_ALTERNATIVES, MAX_KEY

_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")


def template(path: str) -> str:
    """`path` with `N` for each index."""
    return _INDEX.sub("N", path)


def fold_indices(indices: Iterable[int]) -> str:
    """`[0-3,7]`, or a bare number for one index."""
    runs: list[list[int]] = []
    for index in sorted(set(indices)):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    text = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return text if text.isdigit() else f"[{text}]"


def fold_groups(paths: Iterable[str], among: Iterable[str] = ()) -> dict[str, list[str]]:
    """Keys that together match exactly `paths`, each with the paths that it matches.

    Indices become `N` where they are all that `among`, the model's paths, has there, and else ranges.
    """
    every: dict[tuple[str, int], set[int]] = defaultdict(set)
    for path in among:
        shape = template(path)
        for position, part in enumerate(path.split(".")):
            if _INDEX.fullmatch(part):
                every[shape, position].add(int(part))

    groups = {path: [path] for path in paths}
    for position in reversed(range(max((path.count(".") + 1 for path in groups), default=0))):
        alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for key in groups:
            parts = key.split(".")
            if position < len(parts) and _INDEX.fullmatch(parts[position]):
                parts[position] = ""
            alike[tuple(parts)].append(key)
        merged = {}
        for blanked, keys in alike.items():
            members = [path for key in keys for path in groups[key]]
            if len(keys) == 1:
                merged[keys[0]] = members
                continue
            indices = {int(key.split(".")[position]) for key in keys}
            folded = "N" if indices == every[template(members[0]), position] else fold_indices(indices)
            merged[".".join((*blanked[:position], folded, *blanked[position + 1 :]))] = members
        groups = merged
    return groups


def fold_paths(paths: Iterable[str], among: Iterable[str] = ()) -> list[str]:
    """The keys of `fold_groups`.

    >>> fold_paths(["layers.0.up", "layers.1.up", "layers.3.up"])
    ['layers.[0-1,3].up']
    """
    return list(fold_groups(paths, among))


def join_siblings(keys: Iterable[str]) -> list[str]:
    """Keys that differ only in their last part, joined as `attn.{q,k}_proj`."""
    leaves: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        leaf = key.rpartition(".")[2]
        leaves[key.removesuffix(leaf)].append(leaf)
    joined = []
    for parent, names in leaves.items():
        suffix = "_proj" if all(name.endswith("_proj") for name in names) else ""
        key = f"{parent}{{{','.join(name.removesuffix(suffix) for name in names)}}}{suffix}"
        if parent and 1 < len(names) <= MAX_ALTERNATIVES and len(key) <= MAX_KEY:
            joined.append(key)
        else:
            joined += [parent + name for name in names]
    return joined


def name_paths(paths: Iterable[str], among: Iterable[str] = (), limit: int = 4) -> str:
    """Paths for a message: folded, and cut short after `limit` patterns."""
    keys = join_siblings(fold_paths(paths, among))
    return ", ".join(keys[:limit]) + (f" and {len(keys) - limit} more" if len(keys) > limit else "")
