import json
from dataclasses import replace

import pytest
from recipe_layouts import bits, changed, decoder, planned, row_of

from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.layout import TensorInfo
from mlxq.recipe import make_plan, match, resolved_recipe

UP = "model.layers.{}.mlp.up_proj"


@pytest.mark.parametrize(
    ("key", "layers"),
    [
        (UP.format("N"), range(12)),
        (UP.format("[0-1,7,-1]"), [0, 1, 7, 11]),
        (UP.format("[-3--2]"), [9, 10]),
        (UP.format("[10--1]"), [10, 11]),
        (UP.format("{1,[3,5]}"), [1, 3, 5]),
        ("*[1]*up_proj", [1]),
        ("*.1*.up*", [1, 10, 11]),
    ],
)
def test_patterns(key, layers):
    assert set(bits(planned({key: 4}, decoder(12)))) == {UP.format(layer) for layer in layers}


def test_the_rule_with_the_fewest_modules_wins_in_any_order():
    recipe = {"*": 4, "@mlp": 3, UP.format("N"): 2, UP.format(1): 16, "*.[0].*.down_proj": 6}
    plan = planned(recipe, decoder())
    assert plan == planned(dict(reversed(recipe.items())), decoder())
    found = [
        row_of(plan, path) for path in ("o_proj", "gate_proj", "0.mlp.up_proj", UP.format(1), "down_proj")
    ]
    assert [row.grid and row.grid.bits for row in found] == [4, 3, 2, None, 6]
    assert [row.rule for row in found] == list(recipe)


def test_a_tie_is_an_error_only_if_the_rules_disagree():
    with pytest.raises(MlxqError, match=r"'\*\.mlp\.\*' \(3-bit\) and '@mlp' \(4-bit\)"):
        planned({"@mlp": 4, "*.mlp.*": 3}, decoder())
    assert len(bits(planned({"@mlp": 4, "*.mlp.*": {"bits": 4, "group_size": 64}}, decoder()))) == 12


def test_routers_are_quantized_only_by_name_or_role():
    layout = decoder(2, 4)
    plan = planned({"*": 4}, layout)
    assert row_of(plan, "mlp.gate").grid is None
    assert plan.notes == ("A pattern that ends in * passes over the routers: model.layers.N.mlp.gate.",)
    for key in ("@router", "*.gate"):
        assert set(bits(planned({key: 8}, layout))) == {"model.layers.0.mlp.gate", "model.layers.1.mlp.gate"}
    with pytest.raises(MlxqError, match="use @router"):
        planned({"*.mlp.gate*": 8}, layout)


def test_a_rule_that_matches_nothing_suggests_real_paths():
    with pytest.raises(MlxqError, match=r"nearest paths are model\.layers\.\[0-3\]\.mlp\.up_proj"):
        planned({UP.format(9): 4}, decoder())
    with pytest.raises(MlxqError, match=r"nearest paths are model\.layers\.\[0-3\]\.self_attn\.q_proj"):
        planned({"q_proj": 4}, decoder())
    with pytest.raises(MlxqError, match="Its roles are @attention, @embedding, @head, @mlp"):
        planned({"@experts": 4}, decoder())
    notes = planned({"*.{q,kk}_proj": 4, "nope": {"bits": 4, "optional": True}}, decoder()).notes
    assert notes == (
        "In '*.{q,kk}_proj', nothing matches *.kk_proj.",
        "Optional, and matching nothing in this model: nope.",
    )


@pytest.mark.parametrize(
    ("key", "layout", "path"),
    [
        ("lm_head.weight", decoder(1), "lm_head"),
        (UP.format(0), decoder(1, root="language_model.model"), "language_model." + UP.format(0)),
        ("model.word_embeddings", decoder(1), "model.embed_tokens"),
        ("model.embed_tokens", decoder(1, root="transformer", embed="wte"), "transformer.wte"),
        ("model.layers.N.mlp.experts.N.up_proj", decoder(1, 4), "model.layers.0.mlp.switch_mlp.up_proj"),
        ("*.block_sparse_moe.experts.3.w2.weight", decoder(1, 4), "model.layers.0.mlp.switch_mlp.down_proj"),
        ("*.self_attn.k_proj", decoder(1, fused=True), "model.layers.0.self_attn.qkv_proj"),
        ("lm_head", decoder(1, tied=True), "model.embed_tokens"),
    ],
)
def test_other_names_of_the_same_weights(key, layout, path):
    plan = planned({key: 3}, layout)
    assert bits(plan) == {path: 3}
    assert plan.notes


def test_keys_that_land_on_one_module_must_agree():
    fused = decoder(fused=True)
    assert len(bits(planned({"*.{q,k,v,o}_proj": 4}, fused))) == 8
    assert row_of(planned({"*.{q,k,v}_proj": 4, "*.0.*.qkv_proj": 8}, fused), "qkv_proj").grid.bits == 8
    with pytest.raises(MlxqError, match=r"name parts of model\.layers\.0\.self_attn\.qkv_proj"):
        planned({"*.{q,k,v}_proj": 4, "model.layers.0.self_attn.k_proj": 8}, fused)
    with pytest.raises(MlxqError, match="disagree"):
        planned({"*.experts.0.up_proj": 2, "*.experts.1.up_proj": 4}, decoder(1, 4))
    with pytest.raises(MlxqError, match="matches no module"):
        planned({"*.experts.4.up_proj": 2}, decoder(1, 4))


@pytest.mark.parametrize(
    ("recipe", "wanted"),
    [
        ({"@embedding": 4, "@head": 6}, 6),
        ({"model.embed_tokens": 8, "lm_head": 4}, 8),
        ({"*": 4, "@embedding": 2}, 2),
        ({"*": 4, "lm_head": 16}, None),
    ],
)
def test_on_tied_embeddings_more_bits_win(recipe, wanted):
    assert bits(planned(recipe, decoder(tied=True))).get("model.embed_tokens") == wanted


def test_a_ternary_recipe_of_exact_keys_fits_a_fused_model_too():
    names = [f"self_attn.{n}_proj" for n in "qkvo"] + [
        f"mlp.switch_mlp.{n}_proj" for n in ("gate", "up", "down")
    ]
    recipe = {f"model.layers.{i}.{name}": {"bits": 2, "lossless": True} for i in range(24) for name in names}
    recipe |= {"model.word_embeddings": 8, "lm_head": 8}
    for fused, count, notes in ((False, 168, 1), (True, 120, 2)):
        plan = planned(recipe, decoder(24, 4, fused=fused))
        assert sum(row.lossless and row.grid.bits == 2 for row in plan.rows) == count
        assert (len(bits(plan)), len(plan.notes)) == (count + 2, notes)


def test_group_sizes_follow_the_width():
    assert {row.grid for row in planned({"*": 4}, decoder(width=96)).rows} == {Grid(4, 32)}
    assert row_of(planned({"*": {"mode": "nvfp4"}}, decoder(width=48)), "lm_head").grid == Grid(
        4, 16, "nvfp4"
    )
    with pytest.raises(MlxqError, match=r"does not divide the width 192 .* Use 32 or 64"):
        planned({"*": {"bits": 4, "group_size": 128}}, decoder(width=192))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"shape": (8, 40)}, "its width 40 is not a multiple of 32"),
        ({"obstacle": "it is read raw"}, "it is read raw"),
    ],
)
def test_a_module_that_cannot_be_quantized(fields, reason):
    layout = changed(decoder(), "up_proj", **fields)
    plan = planned({"@mlp": 4}, layout)
    assert (len(bits(plan)), plan.notes) == (8, (f"Left unquantized, since {reason}: {UP.format('N')}.",))
    with pytest.raises(MlxqError, match=reason):
        planned({UP.format(0): 4}, layout)


def test_bare_arrays_can_only_be_left_as_they_are():
    layout = replace(decoder(1), others=(TensorInfo("model.layers.0.mlp.gate.weight", 8, 16, "router"),))
    for key in ("@router", "model.layers.N.mlp.gate", "model.layers.0.mlp.gate.weight"):
        assert planned({"*": 4, key: 16}, layout).notes == ()
        with pytest.raises(MlxqError, match="MLX cannot quantize"):
            planned({"*": 4, key: 8}, layout)


def test_lossless_leaves_open_what_it_does_not_state():
    plan = planned({"@mlp": {"lossless": True}, "@attention": {"bits": 2, "lossless": True}}, decoder())
    assert row_of(plan, "up_proj").outcome == (Grid(8, 32), True, True, True)
    assert row_of(plan, "q_proj").outcome == (Grid(2, 32), True, False, True)
    assert not plan.settled
    assert planned({"*": {"bits": 2, "group_size": 64, "lossless": True}}, decoder()).settled


def test_stored_grids_are_kept_where_the_recipe_leaves_room():
    layout = changed(changed(decoder(), "mlp", stored=Grid(4, 32, "mxfp4")), "attn", stored=Grid(4, 128))
    assert [row.grid for row in make_plan(None, layout).rows] == [module.stored for module in layout.modules]
    plan = planned({"*.up_proj": 4, "*.down_proj": 8, "*.q_proj": 3, "*.k_proj": 16}, layout)
    grids = [row_of(plan, f"{name}_proj").grid for name in ("up", "down", "q", "k", "v")]
    assert grids == [Grid(4, 32, "mxfp4"), Grid(8, 32), Grid(3, 128), None, Grid(4, 128)]
    with pytest.raises(MlxqError, match="Say how small"):
        make_plan(None, decoder())


def test_the_size_counts_codes_scales_and_other_tensors():
    plan = planned({"@mlp": 4}, decoder(1, tied=True))
    weights = 512 * 128 + 7 * 128 * 128 + 256
    assert plan.nbytes == 2 * (weights - 3 * 128 * 128) + 3 * (8192 + 256 * 4)
    assert plan.bits_per_weight == 8 * plan.nbytes / weights
    data = json.loads(json.dumps(plan.to_json()))
    assert data["bytes"] == data["other_bytes"] + sum(module["bytes"] for module in data["modules"])


def test_a_thousand_exact_keys_and_a_backtracking_pattern_are_matched():
    layout = decoder(150)
    recipe = resolved_recipe(planned({"*": 4}, layout))
    recipe["*" + "l*" * 400 + "x"] = {"bits": 2, "optional": True}
    assert len(bits(planned(recipe, layout))) == 1052


def test_matching_has_a_deadline(monkeypatch):
    monkeypatch.setattr(match, "MAX_SECONDS", -1)
    with pytest.raises(MlxqError, match="takes too long"):
        planned({"*": 4}, decoder())
