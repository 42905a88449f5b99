import json

import pytest
from recipe_layouts import bits, decoder, planned, row_of

from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.recipe import describe_recipe, read_recipe, regexes, saliency_report

AUTOROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": True}
KEEP = {"bits": 16, "data_type": "float"}


def described(tmp_path, data):
    (tmp_path / "r.json").write_text(json.dumps(data))
    return describe_recipe(tmp_path / "r.json")


def report(layout, divisor=1):
    counts = {f"{m.path}.weight": m.size for m in layout.modules} | {t.name: t.size for t in layout.others}
    blocks = [
        {"name": name, "saliency": 0.1, "bits": 4, "params": n // divisor} for name, n in counts.items()
    ]
    return {"model_name": "org/m", "achieved_bits": 4, "majority_bits": 4, "block_cols": 32, "blocks": blocks}


def test_autoround_takes_the_blocks_and_passes_over_what_the_model_lacks():
    extra = {f"model.{part}.layers.{i}.mlp.gate": KEEP for part in ("encoder", "decoder") for i in range(3)}
    config = AUTOROUND | {"block_name_to_quantize": "model.encoder.layers, model.decoder.layers"}
    plan = planned(
        {"quantization_config": config | {"extra_config": extra}}, decoder(3, 4, root="model.decoder")
    )
    for row in plan.rows:
        assert row.grid == (
            Grid(4, 64, symmetric=True) if row.module.role in ("attention", "experts") else None
        )
    assert plan.notes[0].startswith("Passed over 4 of the keys")
    with pytest.raises(MlxqError, match="nothing in it applies"):
        planned(config, decoder())


def test_autoround_precedence_is_name_then_first_regex_then_scope():
    extra = {
        r"experts\.\d+\.(up|down)": {"bits": 2, "sym": False},
        "down_proj": {"bits": 3},
        "model.layers.0.mlp.switch_mlp.up_proj": {"group_size": 32},
        "lm_head": {"bits": 8},
        ".*embed.*": {"bits": 8},
    }
    plan = planned(AUTOROUND | {"extra_config": extra}, decoder(2, 4))
    assert row_of(plan, "down_proj").grid == Grid(2, 64)
    assert row_of(plan, "up_proj").grid == Grid(4, 32, symmetric=True)
    assert (bits(plan)["lm_head"], row_of(plan, "embed_tokens").grid) == (8, None)
    assert any("routers in scope are quantized" in note for note in plan.notes)


def test_autoround_settings():
    recipe = read_recipe(AUTOROUND | {"lr": "1e-3", "nsamples": 512})
    assert (recipe.dialect, recipe.method, recipe.tuning) == (
        "auto-round",
        "tuned",
        {"lr": 1e-3, "nsamples": 512},
    )
    assert [read_recipe(AUTOROUND | more).method for more in ({}, {"iters": 0})] == [None, "rtn"]
    per_row = planned(AUTOROUND | {"group_size": -1}, decoder(width=192))
    assert (row_of(per_row, "q_proj").grid.group_size, len(per_row.notes)) == (64, 2)
    assert row_of(planned(AUTOROUND | {"data_type": "mx_fp"}, decoder()), "q_proj").grid.mode == "mxfp4"
    with pytest.raises(MlxqError, match="no format for the data_type 'fp8'"):
        read_recipe(AUTOROUND | {"data_type": "fp8"})


@pytest.mark.parametrize(
    ("key", "message"),
    [(r"(.|.)*\1\d{9}", "takes too long"), ("((a{999}){999}){999}", "repeat counts"), ("(", "valid regex")],
)
def test_a_regex_cannot_hang_or_crash_the_run(key, message, monkeypatch):
    monkeypatch.setattr(regexes, "MAX_SEARCH_SECONDS", 0.05)
    with pytest.raises(MlxqError, match=message):
        planned(AUTOROUND | {"extra_config": {key: KEEP}}, decoder())


def test_a_saliency_report_leaves_norms_and_says_so():
    plan = planned(report(decoder(32)), decoder(32))
    assert {row.grid for row in plan.rows} == {Grid(4, 32)}
    assert "model.layers.N.input_layernorm.weight" in plan.notes[1]
    with pytest.raises(MlxqError, match=r"layers\.30.*matches no module"):
        planned(report(decoder(32)), decoder(30))


def test_our_own_report_has_true_counts(tmp_path):
    plan = planned({"*": 4, "@experts": 2, "@embedding": 8, "@head": 8}, decoder(4, 8))
    data = saliency_report(plan, {"lm_head": 0.5}, 3, "org/m")
    assert data["blocks"][-1] == {
        "name": "lm_head.weight",
        "saliency": 0.5,
        "bits": 8,
        "params": 512 * 128,
        "group_size": 64,
    }
    assert (data["majority_bits"], data["achieved_bits"]) == (2, plan.bits_per_weight)
    assert described(tmp_path, data)["findings"] == []


def test_an_inconsistent_report_gets_findings(tmp_path):
    data = report(decoder(), divisor=8) | {"achieved_bits": 3, "majority_bits": 2}
    data["blocks"] = [block for block in data["blocks"] if ".2." not in block["name"]]
    facts = described(tmp_path, data)
    assert (facts["kind"], facts["rules"], facts["norms"]) == ("saliency report", 27, 4)
    wanted = ("average 4.000", "most weights have 4", "divided by 8", "model.layers.2.")
    assert all(word in finding for word, finding in zip(wanted, facts["findings"], strict=True))
    assert described(tmp_path, report(decoder()))["findings"] == []


def test_an_mlx_config_repeats_its_mix(tmp_path):
    block = {
        "group_size": 32,
        "bits": 4,
        "mode": "mxfp4",
        "lm_head": {"group_size": 128, "bits": 6},
        "model.embed_tokens": False,
        "model.layers.0.mlp.gate": {"group_size": 64, "bits": 8},
        "model.layers.9.mlp.gate": True,
    }
    config = {"model_type": "x", "quantization": block, "quantization_config": {"bits": 4}}
    plan = planned(config, decoder(2, 4))
    grids = [
        row_of(plan, path).grid for path in ("q_proj", "lm_head", "embed_tokens", "0.mlp.gate", "1.mlp.gate")
    ]
    assert grids == [Grid(4, 32, "mxfp4"), Grid(6, 128), None, Grid(8, 64), None]
    assert plan.notes[-1].startswith("Passed over 1 of the keys")
    assert "differ" in described(tmp_path, config)["findings"][0]
    with pytest.raises(MlxqError, match="nothing in it applies"):
        planned({"quantization": {"bits": 4, "vision.proj": False}}, decoder())
    with pytest.raises(MlxqError, match="not a recipe"):
        read_recipe({"quantization_config": {"quant_method": "gptq", "bits": 4}})
