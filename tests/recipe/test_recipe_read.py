import json
from dataclasses import replace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recipe_layouts import bits, changed, decoder, planned, row_of

from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.layout import Layout, ModuleInfo
from mlxq.recipe import bundled_recipes, dump_recipe, read_recipe, recipe_header
from mlxq.recipe.jsontext import parse_json
from mlxq.recipe.read import MAX_BYTES

CLEAN = {"$description": "Größe 大小", "*": {"bits": 4}, "lm_head": {"bits": 8, "lossless": True}}


def from_text(tmp_path, text):
    (tmp_path / "r.json").write_text(text, "utf-8")
    return read_recipe(tmp_path / "r.json")


def test_a_typed_recipe_means_the_same_as_a_clean_one(tmp_path):
    typed = """```json
    // mine
    { 'lm_head ': {lossless: "True", "bits": 8.0, "mode": null,}, /* the
    rest */ "*":\u00a0"4", # done
      "$description": "\\u001b[32mGr\\u00f6ße\\t大小", }
    ```"""
    assert from_text(tmp_path, typed) == from_text(tmp_path, json.dumps(CLEAN))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text().map(str.strip), inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(JSON, st.booleans())
def test_the_parser_agrees_with_the_standard_one(value, escaped):
    assert parse_json(json.dumps(value, ensure_ascii=escaped), "x") == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"*": 4,\n"*": 8}', r"line 2: the key '\*' is repeated; it first stands on line 1"),
        ('{\n\n"*": {"bitz": 4}}', "line 3: .* unknown field 'bitz'. Did you mean 'bits'"),
        ('{"$modle": "a", "*": 4}', r"Did you mean '\$model'"),
        ('{"model": "a/b", "*": 4}', r"Did you mean '\$model'"),
        ('{"@expert": 4}', "Did you mean '@experts'"),
        ('{"$method": "gptq", "*": 4}', "rtn, calibrated, tuned"),
        ('{"bits": 4}', "is a setting, not a module"),
        ('{"*": 7}', "no 7-bit format"),
        ('{"*": 3.5}', "whole number"),
        ('{"*": true}', "number of bits"),
        ('{"remarks": "checked"}', "number of bits"),
        ('{"*": NaN}', "Give a number"),
        ('{"*": {"group_size": 32}}', "has no bits"),
        ('{"*": {"bits": 4, "group_size": 48}}', "32, 64, 128"),
        ('{"*": {"bits": 4, "lossless": "maybe"}}', "true or false"),
        ('{"*": {"bits": 8, "mode": "mxfp4"}}', "always 4 bits in groups of 32"),
        ('{"a.[3-1].b": 4}', "Write 1-3"),
        ('{"a.[1.b": 4}', "no partner"),
        ('{"' + "{a,b}" * 9 + '": 4}', "more than 256 alternatives"),
        ('{"*": 4\n "a": 4}', "line 2, column 2: expected ','"),
        ("{“*”: 4}", "typographic quote"),
        ('{"*": 4', "the file ends"),
        ('{"*": 4} {}', "end of the file"),
        ("[" * 5000, "more than 32 levels"),
        ("[4]", "is a JSON object"),
        ("{}", "has no rules"),
        (" ", "is empty"),
        ('{"model_type": "llama"}', "not a recipe"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(MlxqError, match=rf"r\.json.*{message}"):
        from_text(tmp_path, text)


def test_an_oversized_recipe_is_refused(tmp_path):
    with pytest.raises(MlxqError, match="larger than the limit"):
        from_text(tmp_path, " " * (MAX_BYTES + 1))


def test_the_header_is_read_and_written_back(tmp_path):
    header = {
        "$model": "org/name",
        "$revision": "abc",
        "$method": "tuned",
        "$tuning": {"iters": 10, "lr": 0.5},
        "$calibration": {"tokens": 512, "text": "self", "sha256": "ab"},
    }
    recipe = from_text(tmp_path, dump_recipe({"*": 4} | header))
    assert (recipe.name, recipe.model, recipe.tuning) == ("r.json", "org/name", {"iters": 10, "lr": 0.5})
    assert recipe_header(recipe) == header


def test_a_file_hides_a_bundled_name_and_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "4bit").mkdir()
    (tmp_path / "3bit.json").write_text('{"*": 6}')
    assert read_recipe("4bit") == read_recipe("4bit.json")
    assert read_recipe("4bit").name == "4bit"
    assert str(read_recipe("3bit.json").rules[0].settings) == "6-bit"
    with pytest.raises(MlxqError, match="Did you mean '2bit-moe'"):
        read_recipe("2-bit-moe")


@pytest.mark.parametrize(
    ("name", "experts", "rest"),
    [("ternary-moe", 2, 2), ("mxfp4", 4, 4)] + [(f"{n}bit", n, n) for n in (2, 3, 4, 5, 6, 8)],
)
def test_bundled_recipes_fit_every_shape_of_model(name, experts, rest):
    only_embedding = Layout((ModuleInfo("wte", (64, 64), role="embedding", tied=True),))
    no_roles = Layout((ModuleInfo("a", (64, 64)),))
    wanted = {"embedding": 8, "head": 8, "experts": experts}
    for layout in (decoder(1), decoder(1, tied=True), decoder(2, 4), only_embedding, no_roles):
        quantized = [module for module in layout.modules if module.role != "router"]
        assert bits(planned(name, layout)) == {m.path: wanted.get(m.role, rest) for m in quantized}


@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize(
    ("stack", "down"), [("switch_mlp", "down_proj"), ("switch_mlp", "fc2"), ("experts", "w2")]
)
@pytest.mark.parametrize(("width", "group"), [(256, 128), (192, 64), (96, 32)])
def test_the_moe_recipes_follow_roles_under_any_name_and_width(n, stack, down, width, group):
    shared = ModuleInfo("model.layers.0.mlp.shared_expert.down_proj", (width, width), role="shared_experts")
    renamed = [
        replace(m, path=m.path.replace("switch_mlp", stack).replace("down_proj", down))
        for m in decoder(2, 4, width=width).modules
    ]
    plan = planned(f"{n}bit-moe", Layout((*renamed, shared)))
    assert row_of(plan, f"0.mlp.{stack}.{down}").grid == Grid(n + 1, group)
    assert row_of(plan, "up_proj").grid == row_of(plan, "gate_proj").grid == Grid(n, group)
    names = ("q_proj", "k_proj", "v_proj", "shared_expert.down_proj", "embed_tokens", "lm_head")
    assert [row_of(plan, name).grid.bits for name in names] == [4, 5, 6, 4, 5, 6]


def test_the_4_bit_moe_recipe_widens_every_down_projection():
    plan = planned("4bit-moe", decoder(5, 4, width=192))
    experts = {row.module.path: row.grid for row in plan.rows if row.module.role == "experts"}
    assert experts == {path: Grid(4 + ("down" in path or ".4." in path), 64) for path in experts}
    assert [row_of(plan, name).grid.bits for name in ("q_proj", "v_proj", "lm_head")] == [5, 6, 6]


def test_the_moe_recipes_widen_the_same_share_of_layers_at_any_depth():
    for depth, down, up in (
        (10, "3332222333", "2222222233"),
        (20, "33333332222223333333", "2" * 16 + "3333"),
    ):
        rows = planned("2bit-moe", decoder(depth, 4)).rows
        for name, widths in (("down_proj", down), ("up_proj", up)):
            assert "".join(str(row.grid.bits) for row in rows if row.module.path.endswith(name)) == widths
    by_path = planned({"model.layers.[50%-100%].self_attn.q_proj": 3, "@attention[0].q_proj": 2}, decoder(4))
    assert {path.split(".")[2]: grid.bits for path, grid in by_path.grids.items()} == {"0": 2, "2": 3, "3": 3}


def test_the_moe_recipes_leave_tied_fused_and_stored_modules_sensible():
    stored = changed(decoder(2, 4, tied=True, fused=True), "switch_mlp", stored=Grid(4, 32, "mxfp4"))
    plan = planned("3bit-moe", stored)
    assert [row_of(plan, name).grid.bits for name in ("embed_tokens", "qkv_proj")] == [5, 4]
    assert [row_of(plan, name).grid for name in ("up_proj", "down_proj")] == [
        Grid(3, 128),
        Grid(4, 32, "mxfp4"),
    ]


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ({"@experts.down": 3}, "named down_proj, gate_proj, up_proj"),
        ({"@experts[90%-10%]": 3}, "Write them like"),
        ({"@experts[1": 3}, "the role"),
        ({"@expert.down_proj": 3}, "@experts"),
        ({"*": {"bits": 3, "max_group_size": 100}}, "max_group_size must be one of"),
        ({"*": {"bits": 3, "max_group_size": 128, "group_size": 64}}, "has no group_size"),
    ],
)
def test_a_wrong_name_after_a_role_or_a_wrong_largest_group_is_refused(recipe, words):
    with pytest.raises(MlxqError, match=words):
        planned(recipe, decoder(1, 4))


def test_a_recipe_for_experts_says_that_a_dense_model_has_none():
    assert "has no experts" in planned("2bit-moe", decoder()).notes[0]
    assert planned("4bit", decoder(tied=True)).notes == planned("2bit-moe", decoder(4, 4)).notes == ()


def test_the_schema_agrees_with_the_reader(request):
    schema = json.loads((request.config.rootpath / "recipes/recipe.schema.json").read_text())
    validator = jsonschema.Draft202012Validator(schema)
    assert len(bundled_recipes()) == 11
    good = [CLEAN, {"*": {"lossless": True}}, {"@mlp": {"mode": "nvfp4"}}, {"a": 16}]
    for recipe in [*good, *map(json.loads, bundled_recipes().values())]:
        validator.validate(recipe)
        read_recipe(recipe)
    for recipe in ({"*": 7}, {"@expert": 4}, {"*": {"bitz": 4}}, {"*": {}}, {"$x": 1, "*": 4}):
        assert not validator.is_valid(recipe)
        with pytest.raises(MlxqError):
            read_recipe(recipe)
