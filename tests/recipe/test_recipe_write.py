import json
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st
from recipe_layouts import changed, decoder, planned

from mlxq.grid import Grid
from mlxq.recipe import (
    Plan,
    Row,
    dump_recipe,
    fold_paths,
    folded_recipe,
    folded_rows,
    resolved_recipe,
    saliency_report,
)

OUTCOMES = [
    (None, False, False, False),
    (Grid(2), False, False, False),
    (Grid(4, 32), False, False, False),
    (Grid(4, 128, symmetric=True), True, False, False),
    (Grid(4, 32, "mxfp4"), False, False, False),
    (Grid(8, 32), True, True, True),
]


@st.composite
def plans(draw):
    layout = decoder(draw(st.integers(1, 5)), draw(st.sampled_from([0, 4])), tied=draw(st.booleans()))
    stored = draw(st.sampled_from([None, Grid(4, 32, "mxfp4")]))
    layout = changed(layout, "mlp", stored=stored)
    palette = draw(st.lists(st.sampled_from(OUTCOMES[:-1] if stored else OUTCOMES), min_size=1, max_size=3))
    random = draw(st.randoms(use_true_random=True))
    rows = []
    for module in layout.modules:
        grid, lossless, open_bits, open_group = random.choice(palette)
        rows.append(Row(module, grid, lossless, None, open_bits, open_group))
    return Plan(layout, tuple(rows))


@settings(derandomize=True, deadline=None, max_examples=120, database=None)
@given(plans())
def test_whatever_is_written_plans_to_the_same_rows(plan):
    written = [resolved_recipe(plan), folded_recipe(plan)]
    if plan.settled:
        written.append(saliency_report(plan, {}, 4, "m"))
    for recipe in written:
        again = planned(json.loads(dump_recipe(recipe)), plan.layout)
        assert tuple(replace(row, rule=None) for row in again.rows) == plan.rows
    assert sum(row.count for row in folded_rows(plan)) == len(plan.rows)


def test_indices_fold_to_ranges_or_to_n():
    paths = [f"l.{i}.up" for i in (0, 1, 2, 3, 7)]
    assert fold_paths([*paths, "head", "l.4.down"]) == ["l.[0-3,7].up", "head", "l.4.down"]
    assert fold_paths(paths, among=paths) == ["l.N.up"]
    nested = [f"l.{i}.e.{j}" for i in range(3) for j in range(2)]
    assert fold_paths(nested[:-1], among=nested) == ["l.[0-1].e.N", "l.2.e.0"]


def test_a_folded_recipe_is_short():
    plan = planned({"*": 4, "*.[0,-1].*.{gate,up}_proj": 6}, decoder(8, 4))
    assert dump_recipe(folded_recipe(plan)) == (
        "{\n"
        '  "*": {"bits": 4, "group_size": 64},\n'
        '  "@router": {"bits": 16},\n'
        '  "model.layers.[0,7].mlp.switch_mlp.{gate,up}_proj": {"bits": 6, "group_size": 64}\n'
        "}\n"
    )


def test_table_rows_fold_exact_keys_too():
    layout = decoder(8)
    recipe = resolved_recipe(planned({"*": 4, "*.[6-7].*.q_proj": 8}, layout))
    assert recipe["lm_head"] == {"bits": 4, "group_size": 64, "lossless": False}
    rows = folded_rows(planned(recipe, layout))
    assert [(row.path, row.count, row.nbytes) for row in rows[1:4]] == [
        ("model.layers.[0-5].self_attn.q_proj", 6, 6 * 9216),
        ("model.layers.[6-7].self_attn.q_proj", 2, 2 * 17408),
        ("model.layers.N.self_attn.k_proj", 8, 8 * 9216),
    ]
    assert all(row.rule == row.path for row in rows)
