"""Which modules each rule claims, and what to say of the rules that claim none."""

import difflib
import math
import time
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from mlxq.errors import MlxqError
from mlxq.layout import PART_ROLES, Layout
from mlxq.recipe import pattern
from mlxq.recipe.fold import fold_groups, name_paths, template
from mlxq.recipe.names import HEAD, WEIGHT, Found, Hit, Names, ends_with
from mlxq.recipe.regexes import search_modules
from mlxq.recipe.rules import AS_IS, UNTIED_HEAD, Recipe, Rule

MAX_SECONDS = 30.0
"""Of processor time, so that a busy machine does not fail a sound recipe."""


class Claim(NamedTuple):
    rule: Rule
    rank: tuple[int, float]
    """The lowest wins: names and patterns by how many modules they match, then regexes, then scopes."""
    part: str


def match_rules(recipe: Recipe, layout: Layout) -> tuple[list[list[Claim]], list[str]]:
    """The claims on each module of `layout`, and notes on everything that was not taken as written."""
    matcher = _Matcher(recipe, layout)
    # Regexes are searched inside the scope, so scopes go first.
    for order, rule in enumerate(sorted(recipe.rules, key=lambda rule: rule.kind != "scope")):
        try:
            matcher.add(rule, order)
        except TimeoutError:
            raise MlxqError(
                f"{rule.place}: matching takes too long at {rule.key!r}. Use fewer or simpler patterns."
            ) from None
    matcher.check()
    return matcher.claims, matcher.notes()


class _Matcher:
    def __init__(self, recipe: Recipe, layout: Layout) -> None:
        self.recipe, self.layout = recipe, layout
        self.paths = [module.path for module in layout.modules]
        self.names = Names(layout, time.thread_time() + MAX_SECONDS)
        self.claims: list[list[Claim]] = [[] for _ in layout.modules]
        self.scope: dict[int, str] = {}
        self.unmatched: list[Rule] = []
        self.unquantizable: list[str] = []
        self.spared_routers: set[int] = set()
        self.aliases: dict[tuple[str, str], tuple[list[str], set[int]]] = defaultdict(lambda: ([], set()))
        self.remarks: list[str] = []

    def add(self, rule: Rule, order: int) -> None:
        found = self._find(rule)
        hits = found.hits
        modules = {hit.module for hit in hits}
        # The text model's widths must not depend on its towers, so those count only where they are all.
        count: float = sum(not self.layout.modules[at].is_part for at in modules) or len(modules)
        # A role says more than a bare `*` even where the two match the same modules.
        rank = (0, count - 0.5 if rule.key.startswith("@") and self._only_star_ties(count) else count)
        if rule.kind == "scope":
            rank = (2, order)
            self.scope |= {hit.module: self.paths[hit.module] for hit in hits}
        elif rule.kind == "regex" and not hits and not found.others:
            rank = (1, order)
            hits = [Hit(at) for at in search_modules(rule, self.scope, self.names.deadline)]
        for hit in dict.fromkeys(hits):
            self.claims[hit.module].append(Claim(rule, rank, hit.part))

        if hits or (found.others and rule.settings.bits == AS_IS):
            return
        if not found.others:
            self.unmatched.append(rule)
        elif rule.optional or rule.kind == "tensor":
            self.unquantizable += found.others
        else:
            raise MlxqError(
                f"{rule.place}: {rule.key!r} names {name_paths(found.others)}, which MLX cannot quantize: "
                "it takes only linear layers, embeddings and experts. Remove the rule, or give it 16 bits."
            )

    def _only_star_ties(self, count: float) -> bool:
        everything = sum(module.role not in ("router", *PART_ROLES) for module in self.layout.modules)
        return count == everything and any(rule.key == "*" for rule in self.recipe.rules)

    def _find(self, rule: Rule) -> Found:
        modules = self.layout.modules
        if rule.kind == "scope":
            # With no prefix, the scope is every block: all that has an index in its path.
            keys = pattern.alternatives(f"{rule.key}.*" if rule.key else "*.N.*")
            hits = [hit for key in keys for hit in self._find_key(key, rule).hits]
            return Found([hit for hit in hits if modules[hit.module].role != "embedding"], [])
        if rule.kind != "key":
            plain = pattern.is_exact(rule.key) and "[" not in rule.key
            return self._find_key(rule.key, rule) if plain else Found([], [])
        if rule.key.startswith("@"):
            return self._find_role(rule.key)

        each = {key: self._find_key(key, rule) for key in pattern.alternatives(rule.key)}
        missing = [key for key, found in each.items() if not found.hits and not found.others]
        hits = [hit for found in each.values() for hit in found.hits]
        others = [name for found in each.values() for name in found.others]
        if missing and len(missing) < len(each):
            self.remarks.append(f"In {rule.key!r}, nothing matches {name_paths(missing)}.")
        if hits and rule.settings.bits != AS_IS:
            self.unquantizable += others
        return Found(hits, others)

    @cached_property
    def _lengths(self) -> dict[str, int]:
        return pattern.list_lengths(self.paths)

    def _find_role(self, key: str) -> Found:
        """`@role`, narrowed by `[layers]`, and by `.name` to the modules that have it or a synonym of it."""
        (role, layers, name), modules = pattern.role_parts(key), self.layout.modules
        wanted = "head" if role == UNTIED_HEAD else role
        hits = [Hit(at) for at, module in enumerate(modules) if module.role == wanted]
        if layers:
            hits = [hit for hit in hits if pattern.in_layers(self.paths[hit.module], layers, self._lengths)]
        if layers or name:
            return Found([hit for hit in hits if not name or ends_with(self.paths[hit.module], name)], [])
        hits += [Hit(at, HEAD) for at, module in enumerate(modules) if module.tied and role == "head"]
        return Found(hits, [tensor.name for tensor in self.layout.others if tensor.role == wanted])

    def _find_key(self, key: str, rule: Rule) -> Found:
        found = self.names.find(key)
        if rule.kind == "key" and key.removesuffix(".weight").endswith("*"):
            routers = {hit.module for hit in found.hits if self.layout.modules[hit.module].role == "router"}
            self.spared_routers |= routers
            found = found._replace(hits=[hit for hit in found.hits if hit.module not in routers])
            if routers and not found.hits and rule.settings.bits == AS_IS:
                return Found([], [self.paths[at] for at in routers])
        if found.step and found.hits:
            parent = template(self.paths[found.hits[0].module]).rpartition(".")[0]
            keys, modules = self.aliases[found.step, "" if found.step == WEIGHT else parent]
            keys.append(key)
            modules.update(hit.module for hit in found.hits)
        return found

    def check(self) -> None:
        required = [rule for rule in self.unmatched if not rule.optional]
        if required:
            rule = required[0]
            more = f" Nor do {len(required) - 1} more rules." if len(required) > 1 else ""
            optional = ', or mark the rule "optional": true' if self.recipe.dialect == "mlxq" else ""
            raise MlxqError(
                f"{rule.place}: {rule.key!r} matches no module of this model.{more} {self._advice(rule.key)} "
                f"Fix the key{optional}."
            )
        # An MLX config's top level fits any model, but its mix is in the entries.
        entries = sum(rule.kind == "tensor" for rule in self.recipe.rules)
        no_entry_fits = 0 < entries == len(self.unmatched)
        if self.recipe.dialect != "mlxq" and (no_entry_fits or not any(self.claims)):
            keys = [rule.key or "every block" for rule in self.unmatched or self.recipe.rules]
            raise MlxqError(
                f"{self.recipe.name}: nothing in it applies to this model. It names "
                f"{name_paths(keys)}, and the model has "
                f"{name_paths(self.paths, self.paths)}. Use a recipe that was written for this architecture."
            )

    def _advice(self, key: str) -> str:
        if key.startswith("@"):
            role = pattern.role_parts(key)[0]
            if names := sorted({m.path.rpartition(".")[2] for m in self.layout.modules if m.role == role}):
                return f"Its @{role} modules are named {', '.join(names)}."
            roles = sorted({f"@{module.role}" for module in self.layout.modules if module.role})
            return f"Its roles are {', '.join(roles) or 'none'}."
        self.names.deadline = math.inf
        if any(self.names.find(alternative).hits for alternative in pattern.alternatives(key)):
            return "A pattern that ends in * passes over routers: name them in full, or use @router."
        folded = {template(paths[0]): shown for shown, paths in fold_groups(self.paths).items()}
        tail = "." + key.strip("*.")
        near = [shape for shape in folded if template(tail) + "." in f".{shape}."][:3]
        near = near or difflib.get_close_matches(template(key), folded, n=3, cutoff=0)
        return f"The nearest paths are {', '.join(folded[shape] for shape in near)}."

    def notes(self) -> list[str]:
        notes = []
        for (step, _), (keys, modules) in self.aliases.items():
            if step == WEIGHT:
                notes.append(f"A trailing .weight is dropped from {len(keys)} of the keys.")
            else:
                notes.append(f"{name_paths(keys)} is taken as {self._name(modules)} ({step}).")
        notes += self.remarks
        if self.unquantizable:
            among = [tensor.name for tensor in self.layout.others]
            notes.append(
                f"Left as is, since MLX cannot quantize it: {name_paths(self.unquantizable, among)}."
            )
        if routers := {at for at in self.spared_routers if not self.claims[at]}:
            notes.append(f"A pattern that ends in * passes over the routers: {self._name(routers)}.")
        scoped = {
            at
            for at in self.scope
            if self.layout.modules[at].role == "router"
            and all(c.rule.kind == "scope" for c in self.claims[at])
        }
        if scoped:
            notes.append(f"As in AutoRound, routers in scope are quantized too: {self._name(scoped)}.")
        return notes + self._unmatched_notes()

    def _unmatched_notes(self) -> list[str]:
        if self.recipe.dialect != "mlxq":
            keys = [rule.key for rule in self.unmatched]
            note = f"Passed over {len(keys)} of the keys, which this model lacks: {name_paths(keys)}."
            return [note] if keys else []
        # A rule that would have left its modules as they are is no loss.
        missed = {rule.key: rule for rule in self.unmatched if rule.settings.bits != AS_IS}
        missed.pop(f"@{UNTIED_HEAD}", None)
        notes = []
        if experts := missed.pop("@experts", None):
            missed = {key: rule for key, rule in missed.items() if not key.startswith("@experts.")}
            notes.append(
                f"This model has no experts, so nothing gets the {experts.settings} of '@experts'. "
                "A recipe for dense models may suit it better."
            )
        if missed:
            notes.append(f"Optional, and matching nothing in this model: {name_paths(missed)}.")
        return notes

    def _name(self, modules: set[int]) -> str:
        return name_paths((self.paths[at] for at in sorted(modules)), self.paths)
