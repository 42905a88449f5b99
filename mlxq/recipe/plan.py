"""A recipe and a model's shapes make a plan: the grid of every module, and the exact size."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlxq.errors import MlxqError
from mlxq.grid import AFFINE_BITS, AFFINE_GROUPS, FLOAT_MODES, Grid
from mlxq.layout import PART_ROLES, Layout, ModuleInfo
from mlxq.recipe.fold import name_paths
from mlxq.recipe.match import Claim, match_rules
from mlxq.recipe.names import HEAD
from mlxq.recipe.pattern import is_exact
from mlxq.recipe.rules import AS_IS, Recipe, Rule, RuleSettings
from mlxq.wording import argument, command, size_text


@dataclass(frozen=True)
class Row:
    module: ModuleInfo
    grid: Grid | None
    """None: unquantized."""
    lossless: bool = False
    rule: str | None = None
    """The key that won."""
    open_bits: bool = False
    """Lossless with no `bits`: the weights will decide. Until then `grid` has the most."""
    open_group: bool = False
    """Lossless with no `group_size`. Until the weights decide, `grid` has the smallest."""

    @property
    def nbytes(self) -> int:
        return self.module.nbytes(self.grid)

    @property
    def outcome(self) -> tuple[Grid | None, bool, bool, bool]:
        """What happens to the module, whichever rule asked for it."""
        return self.grid, self.lossless, self.open_bits, self.open_group


@dataclass(frozen=True, repr=False)
class Plan:
    layout: Layout
    rows: tuple[Row, ...]
    """One for each module of `layout`, in its order."""
    notes: tuple[str, ...] = ()
    """Everything that was not taken as written, for the caller to show."""

    @property
    def nbytes(self) -> int:
        """Bytes of all tensors, quantized or not, without file headers."""
        return sum(row.nbytes for row in self.rows) + sum(tensor.nbytes for tensor in self.layout.others)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / max(self.layout.size, 1)

    @property
    def part_bytes(self) -> dict[str, int]:
        """The bytes of each tower and of the MTP head, by role. They are part of `nbytes`."""
        sizes = Counter[str]()
        for role, nbytes in (
            *((r.module.role, r.nbytes) for r in self.rows),
            *((t.role, t.nbytes) for t in self.layout.others),
        ):
            if role in PART_ROLES:
                sizes[role] += nbytes
        return dict(sizes)

    @property
    def grids(self) -> dict[str, Grid]:
        """By path, of the modules that are quantized."""
        return {row.module.path: row.grid for row in self.rows if row.grid}

    @property
    def settled(self) -> bool:
        """Whether every grid is known without reading the weights."""
        return not any(row.open_bits or row.open_group for row in self.rows)

    def __repr__(self) -> str:
        quantized = sum(row.grid is not None for row in self.rows)
        return (
            f"<Plan: {quantized} of {len(self.rows)} modules quantized, {self.nbytes:,} bytes, "
            f"{self.bits_per_weight:.3f} bits a weight>"
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "bytes": self.nbytes,
            "weights": self.layout.size,
            "bits_per_weight": self.bits_per_weight,
            "settled": self.settled,
            "other_bytes": sum(tensor.nbytes for tensor in self.layout.others),
            "part_bytes": self.part_bytes,
            "notes": list(self.notes),
            "modules": [
                {
                    "path": row.module.path,
                    "shape": list(row.module.shape),
                    "role": row.module.role,
                    **(row.grid.entry() if row.grid else {"group_size": None, "bits": AS_IS, "mode": None}),
                    "symmetric": bool(row.grid and row.grid.symmetric),
                    "lossless": row.lossless,
                    "open": ["bits"] * row.open_bits + ["group_size"] * row.open_group,
                    "rule": row.rule,
                    "bytes": row.nbytes,
                }
                for row in self.rows
            ],
        }


def make_plan(recipe: Recipe | None, layout: Layout) -> Plan:
    """Give every module its grid. With no recipe, each keeps the one that it is stored on."""
    if recipe is None and not any(module.stored for module in layout.modules):
        raise MlxqError(
            f"Say how small the model should be: {argument('fit', '16GB')} for the best that runs on such a "
            f"Mac, {argument('bits', 4)} for one width, or {argument('recipe', '2bit-moe')} for a recipe. "
            f"{command('recipes')} lists the bundled ones."
        )
    claims, notes = match_rules(recipe, layout) if recipe else ([[] for _ in layout.modules], [])
    rows = []
    remarks: dict[str, list[str]] = defaultdict(list)
    for module, rivals in zip(layout.modules, claims, strict=True):
        row, said = _decide(module, rivals)
        if recipe and not rivals and row.grid:
            said.append("No rule names it, so it keeps the grid that it is stored on")
        rows.append(row)
        for remark in said:
            remarks[remark].append(module.path)
    paths = [module.path for module in layout.modules]
    notes += [f"{remark}: {name_paths(named, paths)}." for remark, named in remarks.items()]
    notes += [*_overlap_notes(rows, claims), *_stack_notes(rows, claims), *row_notes(recipe, layout, rows)]
    return Plan(layout, tuple(rows), (*(recipe.notes if recipe else ()), *notes))


def row_notes(recipe: Recipe | None, layout: Layout, rows: Sequence[Row]) -> list[str]:
    """What the user should know of these rows, however they were chosen."""
    notes = list(_requantized_notes(rows))
    for role in PART_ROLES:
        notes += _part_notes(role, recipe, layout, [row for row in rows if row.module.role == role])
    return notes + ["This plan quantizes nothing."] * (not any(row.grid for row in rows))


def _overlap_notes(rows: list[Row], claims: list[list[Claim]]) -> Iterator[str]:
    """Where two rules disagree and neither is a special case of the other, so that a count decides."""
    reach: dict[str, set[str]] = defaultdict(set)
    for row, rivals in zip(rows, claims, strict=True):
        for claim in rivals if not row.module.is_part else ():
            reach[claim.rule.key].add(row.module.path)
    contested: dict[tuple[Rule, Rule], list[str]] = defaultdict(list)
    for row, rivals in zip(rows, claims, strict=True):
        rules = [claim.rule for claim in rivals if not claim.part and claim.rank[0] == 0]
        if winner := next((rule for rule in rules if rule.key == row.rule), None):
            for rule in rules:
                if rule.settings != winner.settings and not reach[winner.key] <= reach[rule.key]:
                    contested[winner, rule].append(row.module.path)
    among = [row.module.path for row in rows]
    for (winner, loser), paths in contested.items():
        yield (
            f"{winner.key!r} ({winner.settings}) and {loser.key!r} ({loser.settings}) overlap in "
            f"{name_paths(paths, among)}. {winner.key!r} wins there, since it matches fewer modules."
        )


def _stack_notes(rows: list[Row], claims: list[list[Claim]]) -> Iterator[str]:
    """What it costs that a rule for some experts sets all of their stack."""
    growth = Counter[str]()
    for row, rivals in zip(rows, claims, strict=True):
        others = [claim for claim in rivals if not re.search(r"expert [^N]", claim.part)]
        if row.rule and all(claim.rule.key != row.rule for claim in others) and len(others) < len(rivals):
            growth[row.rule] += row.nbytes - _decide(row.module, others)[0].nbytes
    for key, nbytes in growth.items():
        if nbytes:
            yield (
                f"{key!r} names some experts, but sets all those of their stack. That takes "
                f"{size_text(abs(nbytes))} ({abs(nbytes):,} bytes) {'more' if nbytes > 0 else 'less'} "
                "than the plan without it."
            )


def _requantized_notes(rows: Sequence[Row]) -> Iterator[str]:
    """What it costs and saves to round weights that are quantized already."""
    again = [
        r for r in rows if r.grid and r.module.stored and not (r.lossless or r.grid.holds(r.module.stored))
    ]
    if coarser := [row for row in again if row.nbytes < row.module.nbytes(row.module.stored)]:
        saved = sum(row.module.nbytes(row.module.stored) - row.nbytes for row in coarser)
        # A group of normal weights spans about 4.7 deviations, and rounding errs by a step over √12.
        widths = sorted({row.grid.bits for row in coarser if row.grid and row.grid.bits > 1})
        costs = ", ".join(f"{4.7 / 12**0.5 / (2**bits - 1):.0%} at {bits} bits" for bits in widths)
        stored = ", ".join(sorted({str(row.module.stored) for row in coarser}))
        yield (
            f"Already quantized ({stored}), and to be rounded again, so the errors add up: "
            f"{name_paths([row.module.path for row in coarser], [row.module.path for row in rows])}. "
            f"That saves {size_text(saved)}. Before calibration, it moves the weights by about "
            f"{costs or 'their whole size'}."
        )


def _part_notes(role: str, recipe: Recipe | None, layout: Layout, rows: list[Row]) -> list[str]:
    """What a tower or MTP head costs if no rule names it. Refuses its role's rule if that can do nothing."""
    name = {"vision": "vision tower", "audio": "audio tower", "mtp": "MTP head"}[role]
    obstacles = [row.module.obstacle for row in rows]
    for rule in recipe.rules if recipe and rows and all(obstacles) else ():
        if rule.key.lower() == f"@{role}" and rule.settings.bits != AS_IS and not rule.optional:
            raise MlxqError(
                f"{rule.place}: the {name} cannot be quantized, since {obstacles[0]}. "
                f"Fix that, or remove the rule {rule.key!r} to keep the {name} as it is."
            )
    nbytes = sum(row.nbytes for row in rows) + sum(t.nbytes for t in layout.others if t.role == role)
    if not nbytes or any(row.rule or row.grid for row in rows):
        return []
    return [f"The {name} is kept as it is, in {nbytes / 1e6:,.1f} MB. A rule for @{role} gives it bits."]


def _decide(module: ModuleInfo, claims: list[Claim]) -> tuple[Row, list[str]]:
    """The module's row, and remarks on it."""
    if not claims:
        if module.stored and module.obstacle:
            return Row(module, None), [f"Left unquantized, since {module.obstacle.rstrip('.')}"]
        return Row(module, module.stored), []

    whole = [claim for claim in claims if not claim.part]
    parts: dict[str, list[Claim]] = defaultdict(list)
    for claim in claims:
        if claim.part:
            parts[claim.part].append(claim)
    head = _winner(module, parts.pop(HEAD)) if HEAD in parts else None
    # A fused module or an expert stack has one grid, so the winners of its parts must agree.
    winners = [_winner(module, whole + named) for named in parts.values()]
    rule = _agreed(module, winners, "name parts of") if winners else _winner(module, whole) if whole else None

    if rule and head and rule.settings != head.settings:
        lost, won = sorted((rule, head), key=lambda rival: _fineness(rival.settings))
        row, said = _apply(module, won)
        return row, [
            *said,
            f"Tied embeddings: {won.key!r} ({won.settings}) wins over {lost.key!r} ({lost.settings})",
        ]
    if head and not rule:
        row, said = _apply(module, head)
        return row, [*said, f"Tied embeddings: {head.key!r} sets the embedding too"]
    assert rule
    return _apply(module, rule)


def _fineness(settings: RuleSettings) -> tuple[int, bool, int, bool]:
    return settings.bits or AS_IS - 1, settings.lossless, -(settings.group_size or 64), not settings.symmetric


def _winner(module: ModuleInfo, claims: list[Claim]) -> Rule:
    best = min(claim.rank for claim in claims)
    return _agreed(
        module, [claim.rule for claim in claims if claim.rank == best], "match equally many modules, such as"
    )


def _agreed(module: ModuleInfo, rules: list[Rule], relation: str) -> Rule:
    first, *rest = sorted(rules, key=lambda rule: rule.key)
    for other in rest:
        if (
            other.settings != first.settings
            and _apply(module, other)[0].outcome != _apply(module, first)[0].outcome
        ):
            raise MlxqError(
                f"{first.place}: {first.key!r} ({first.settings}) and {other.key!r} ({other.settings}) "
                f"{relation} {module.path}, and disagree. Make them agree, or keep only one of them for it."
            )
    return first


def _apply(module: ModuleInfo, rule: Rule) -> tuple[Row, list[str]]:
    """What `rule` alone makes of `module`."""
    settings, width, stored = rule.settings, module.shape[-1], module.stored
    key = rule.key or "*"
    if settings.bits == AS_IS:
        return Row(module, None, rule=key), []

    # Where the rule leaves room, stay on the stored grid, so that its codes can carry over.
    if (
        stored
        and (settings.mode, settings.bits, settings.symmetric) == (None, stored.bits, False)
        and settings.group_size in (None, stored.group_size)
    ):
        settings = replace(settings, mode=stored.mode)
    mode = settings.mode or "affine"
    sizes = (FLOAT_MODES[mode][1],) if mode in FLOAT_MODES else AFFINE_GROUPS
    fitting = [size for size in sizes if width % size == 0]

    obstacle = module.obstacle or ("" if fitting else f"its width {width} is not a multiple of {min(sizes)}")
    # Other tools' files name towers whether or not they can be quantized here.
    is_named = rule.kind == "key" or (rule.kind == "tensor" and not module.is_part)
    if obstacle and is_named and is_exact(rule.key):
        raise MlxqError(
            f"{rule.place}: {module.path} cannot be quantized: {obstacle.rstrip('.')}. "
            f"Remove the rule {rule.key!r}, or give it 16 bits."
        )
    if obstacle:
        return Row(module, None, rule=key), [f"Left unquantized, since {obstacle.rstrip('.')}"]

    group, open_group, said = settings.group_size, False, []
    if (largest := settings.max_group_size) and not (stored and stored.bits == settings.bits):
        group = max(size for size in fitting if size <= largest)
    elif group is None and stored and stored.group_size in fitting:
        group = stored.group_size
    elif group is None:
        open_group = settings.lossless and len(fitting) > 1
        group = 64 if 64 in fitting and not open_group else min(fitting)
    elif group not in fitting and settings.group_may_shrink:
        said.append(f"Groups of {max(fitting)}, since {group} does not divide the width {width}")
        group = max(fitting)
    elif group not in fitting:
        raise MlxqError(
            f"{rule.place}: the group_size {group} of {rule.key!r} does not divide the width {width} of "
            f"{module.path}. Use {' or '.join(map(str, fitting))}, or leave group_size out."
        )
    grid = Grid(settings.bits or max(AFFINE_BITS), group, mode, settings.symmetric)
    return Row(module, grid, settings.lossless, key, settings.bits is None, open_group), said
