"""GPTQ and AutoRound exports, read with NumPy by the formats' descriptions."""

import json
import re

import foreign_checkpoints as make
import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner
from models import contents, make_model, make_own_model, ternary

import mlxq
from mlxq import MlxqError
from mlxq.cli import main
from mlxq.exporting.writers.integers import joined_name

pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")  # within huggingface_hub

FORMATS = ["gptq", "auto-round"]
MIXED = {
    "*": 4,
    "@attention": {"bits": 8, "group_size": 32},
    "model.layers.0.self_attn.o_proj": 16,
    "model.layers.0.*down_proj": 3,
    "model.layers.1.*down_proj": 2,
}
SYMMETRIC = {
    key: value
    if value == 16
    else ({"bits": value} if isinstance(value, int) else value) | {"symmetric": True}
    for key, value in MIXED.items()
}
RTN_ERROR = {2: 0.25, 3: 0.06, 4: 0.012, 8: 1e-4}
"""What nearest rounding of Gaussian groups stays under. A zero that is off by one gives 13 times as much."""


def tensors_of(folder):
    return {n: a for file in folder.glob("*.safetensors") for n, a in mx.load(str(file)).items()}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def stated(settings, layer):
    """A layer's bits, group size and symmetry by its loader's rules, or None if it is not quantized."""
    if settings["quant_method"] == "gptq":
        keys = [key for key in settings.get("dynamic", {}) if re.match(key[2:], layer)]
        if (keys and keys[0][0] == "-") or (".layers." not in layer and not settings["lm_head"]):
            return None
        found = settings | (settings["dynamic"][keys[0]] if keys else {})
    else:
        extra = settings["extra_config"]
        keys = [layer] if layer in extra else [key for key in extra if re.search(key, layer)]
        if not keys and not layer.startswith(tuple(settings["block_name_to_quantize"].split(","))):
            return None
        found = settings | (extra[keys[0]] if keys else {})
    return (found["bits"], found["group_size"], found["sym"]) if found["bits"] < 16 else None


def unstream(words, bits):
    flat = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little")
    return flat.reshape(len(words), -1, bits) @ 2 ** np.arange(bits)


def decoded(folder):
    """By layer, the weights [outputs, inputs] that the tensors and the settings mean."""
    tensors, settings, weights = tensors_of(folder), settings_of(folder), {}
    layout = settings.get("checkpoint_format") or settings["packing_format"]
    for layer in (name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")):
        bits, group, symmetric = stated(settings, layer)
        words, zeros, scales = (np.array(tensors[f"{layer}.{n}"]) for n in ("qweight", "qzeros", "scales"))
        assert (words.dtype, zeros.dtype, scales.dtype) == (np.int32, np.int32, np.float16)
        codes = unstream(words.T, bits)
        zeros = unstream(zeros, bits) + (layout in ("gptq", "auto_round:auto_gptq"))
        assert not symmetric or (zeros == 2 ** (bits - 1)).all()
        order = np.arange(codes.shape[1]) // group
        assert settings["quant_method"] != "gptq" or np.array_equal(tensors[f"{layer}.g_idx"], order)
        weights[layer] = (codes - zeros[order].T) * scales[order].T.astype(np.float32)
    return weights


def widths(folder):
    return {layer: stated(settings_of(folder), layer)[0] for layer in decoded(folder)}


def floats(array):
    return np.array(array.astype(mx.float32))


def error(found, expected):
    return ((found - floats(expected)) ** 2).sum() / (floats(expected) ** 2).sum()


def assert_is_the_source_rounded(export, own):
    """`own` has each tensor that a loader will look for, as floats."""
    weights, kept, settings = decoded(export), tensors_of(export), settings_of(export)
    assert weights
    for name, array in own.items():
        layer = name.removesuffix(".weight")
        if layer in weights:
            assert error(weights.pop(layer), array) < RTN_ERROR[stated(settings, layer)[0]], layer
        else:
            assert kept[name].dtype == array.dtype and mx.array_equal(kept.pop(name), array), name
            assert array.ndim != 2 or "embed" in name or stated(settings, layer) is None, name
    assert not weights and all(name.endswith(("qweight", "qzeros", "scales", "g_idx")) for name in kept)


def export(source, format="gptq", name="export", **options):
    options = {"recipe": MIXED, "method": "rtn"} | options
    return mlxq.export(source, source.with_name(name), format=format, **options)


@pytest.fixture
def llama(tmp_path):
    return make_model(tmp_path / "source")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("symmetric", [False, True])
def test_every_width_lands_in_the_sources_own_layers(tmp_path, format, symmetric):
    source = make_model(tmp_path / "source", "qwen3_moe")
    folder = export(source, format, recipe=SYMMETRIC if symmetric else MIXED)
    assert_is_the_source_rounded(folder, tensors_of(source))
    found = widths(folder)
    assert [found[f"model.layers.{i}.mlp.experts.3.down_proj"] for i in (0, 1)] == [3, 2]
    assert (found["model.layers.0.mlp.experts.0.up_proj"], found["lm_head"]) == (4, 4)
    assert stated(settings_of(folder), "model.layers.1.self_attn.o_proj") == (8, 32, symmetric)
    assert not {"model.layers.0.self_attn.o_proj", "model.layers.0.mlp.gate"} & set(found)


def test_symmetric_and_asymmetric_layers_share_a_checkpoint(llama):
    folder = export(llama, "auto-round", recipe={"*": 4, "@attention": {"bits": 3, "symmetric": True}})
    assert_is_the_source_rounded(folder, tensors_of(llama))
    assert stated(settings_of(folder), "model.layers.1.self_attn.o_proj") == (3, 64, True)
    assert mlxq.verify(folder, source=llama).findings == []


def takers(folder):
    return set(re.findall(r"^\| (\w+) \| Loads \| run with", (folder / "README.md").read_text(), re.M))


def test_fused_stacks_of_experts_come_apart(tmp_path, monkeypatch):
    """gpt-oss stores [experts, inputs, outputs], with the columns of gate and up interleaved."""
    source = make_model(tmp_path / "source", "gpt_oss")
    parts = tensors_of(source)
    mx.eval(parts)
    expected = {name: array for name, array in parts.items() if ".experts." not in name}
    fused = dict(expected)
    for block in (f"model.layers.{i}.mlp.experts" for i in (0, 1)):
        for kind, suffix in (("weight", ""), ("bias", "_bias")):
            stacks = {name: parts[f"{block}.{name}_proj.{kind}"] for name in ("gate", "up", "down")}
            expected |= {f"{block}.{e}.{n}_proj.{kind}": s[e] for n, s in stacks.items() for e in range(4)}
            gate, up, down = (mx.moveaxis(stack, 1, -1) for stack in stacks.values())
            fused[f"{block}.gate_up_proj{suffix}"] = mx.stack([gate, up], -1).flatten(-2)
            fused[f"{block}.down_proj{suffix}"] = down
    make.save(source / "model.safetensors", fused)
    monkeypatch.setattr("mlxq.exporting.gptq_sink.require_loader", lambda *_: None)
    folder = export(source, "auto-round", recipe={"*": 4, "model.layers.1.mlp.experts.up_proj": 16})
    assert_is_the_source_rounded(folder, expected)
    assert mlxq.verify(folder, source=source).findings == []


def test_a_tower_stays_as_it_is_and_names_keep_their_prefix(tmp_path):
    pytest.importorskip("torch")
    from multimodal import save_with_transformers

    save_with_transformers(source := tmp_path / "source", "qwen3_vl")
    folder = export(source, "auto-round", recipe="4bit")
    assert_is_the_source_rounded(folder, tensors_of(source))
    assert settings_of(folder)["block_name_to_quantize"] == "model.language_model.layers"
    assert mlxq.verify(folder, source=source).findings == []


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "qwen2_5_vl"])
def test_the_settings_name_the_layers_as_transformers_does_once_it_has_moved_them(tmp_path, family):
    torch = pytest.importorskip("torch")
    from multimodal import save_with_transformers

    model = save_with_transformers(source := tmp_path / "source", family)
    linear = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    inner = {name for name in linear if ".language_model.layers." in name}
    kept = "model.language_model.layers.1.self_attn.o_proj"
    recipe = {"*": 4, "@head": 16, "*layers.1.self_attn.o_proj": 16}

    folder = export(source, "auto-round", recipe=recipe | {"@attention": 8})
    settings = settings_of(folder)
    bits = {name: found[0] for name in linear if (found := stated(settings, name))}
    assert bits == {name: 8 if "self_attn" in name else 4 for name in inner - {kept}}
    again = export(source, "auto-round", "again", recipe=folder / "config.json")
    assert settings_of(again) == settings

    folder = export(source, "gptq", "gptq", recipe=recipe)
    (listed,) = settings_of(folder)["modules_in_block_to_quantize"]
    assert {name for name in linear if name.endswith(tuple(listed))} == inner - {kept}
    assert set(decoded(folder)) == inner - {kept}
    assert takers(folder) == {"GPTQModel", "transformers"}


@pytest.mark.parametrize("format", FORMATS)
def test_codes_survive_the_way_to_mlx_and_to_the_other_format(tmp_path, format):
    folder = export(make_model(tmp_path / "source", "qwen3_moe", dtype=mx.float16, num_experts=11), format)
    mlxq.quantize(folder, output=tmp_path / "mlx")
    ours, theirs = tensors_of(tmp_path / "mlx"), tensors_of(folder)
    for layer in decoded(folder):
        expert = re.search(r"experts\.(\d+)", layer)
        words = ours[f"{layer.replace(expert[0], 'switch_mlp') if expert else layer}.weight"]
        assert mx.array_equal(
            words[int(expert[1])] if expert else words, theirs[f"{layer}.qweight"].T.view(mx.uint32)
        )
    other = export(folder, FORMATS[1 - FORMATS.index(format)], "other", recipe=None, method=None)
    np.testing.assert_equal(decoded(other), decoded(folder))


def test_a_ternary_model_is_exported_without_loss(tmp_path):
    source = make_model(tmp_path / "source", edit=ternary)
    folder = export(source, recipe={"*_proj": {"bits": 2, "lossless": True}})
    own = tensors_of(source)
    assert len(weights := decoded(folder)) == 14
    assert all(np.array_equal(found, floats(own[f"{layer}.weight"])) for layer, found in weights.items())


class Linears(Exception):
    pass


def test_calibration_is_the_default_helps_and_goes_on_after_a_stop(tmp_path, notices):
    source = make_model(tmp_path / "source", "qwen3_moe")
    options = {"recipe": "3bit", "method": None, "calibration_tokens": 1024}
    plain, whole = export(source, name="rtn", recipe="3bit"), export(source, name="whole", **options)
    assert json.loads((whole / "mlxq-report.json").read_text())["method"] == "calibrated"
    plain_score, score = mlxq.evaluate([plain, whole], source, windows=2)
    assert score["kl"] < 0.9 * plain_score["kl"]

    for stage in ("Calibrating", "Packing"):

        def stop(name, done, total, stage=stage):
            if name == stage and done > total / 2:
                raise Linears

        with pytest.raises(Linears):
            export(source, progress=stop, **options)
        assert not (tmp_path / "export").exists()
    assert contents(export(source, **options)) == contents(whole)
    assert "Going on" in notices()


def test_what_the_format_lacks_is_said_before_the_work(llama, notices):
    recipe = {"*": 4, "*q_proj": 5, "*k_proj": 6, "*up_proj": {"mode": "mxfp4"}}
    said = []
    folder = export(llama, recipe=recipe, progress=lambda *_: said.append(notices()))
    for words in ("no 5-bit", "no 6-bit", "no mxfp4", "no quantized embedding", "vLLM will not load"):
        assert words in said[0]
    found = widths(folder)
    assert [found[f"model.layers.0.{n}_proj"] for n in ("self_attn.q", "self_attn.k", "mlp.up")] == [8, 8, 4]
    assert_is_the_source_rounded(folder, tensors_of(llama))


@pytest.mark.parametrize(
    "options, words",
    [
        ({"recipe": {"@embedding": 4}}, "leaves nothing"),
        ({"recipe": None}, "recipe"),
        ({"method": "distilled"}, "tuned"),
        ({"keep": ["*.gate"]}, "16 bits in the recipe"),
        ({"format": "int8"}, "takes no"),
        ({"format": "awq"}, "gptq, auto-round"),
    ],
)
def test_refusals_leave_nothing_behind(llama, options, words):
    with pytest.raises(MlxqError, match=words):
        export(llama, **options)
    assert [path.name for path in llama.parent.iterdir()] == ["source"]


@pytest.mark.parametrize("format, least", [("gptq", 4), ("auto-round", 3)])
def test_for_vllm_the_layers_that_it_joins_share_their_finest_format(tmp_path, notices, format, least):
    source = make_model(tmp_path / "source", "qwen3_moe")
    recipe = {
        "*_proj": 3,
        "*.0.*k_proj": 8,
        "*.1.*v_proj": 16,
        "*.1.*down_proj": {"bits": 4, "group_size": 32},
    }
    folder = export(source, format, recipe=recipe, vllm=True)
    assert "One layer in vLLM" in notices() and "vLLM will not" not in notices()
    assert_is_the_source_rounded(folder, tensors_of(source))

    def formats(block, *names):
        return {stated(settings_of(folder), f"model.layers.{block}.{name}_proj") for name in names}

    qkv, experts = [f"self_attn.{n}" for n in "qkv"], [f"mlp.experts.2.{n}" for n in ("gate", "up", "down")]
    assert (formats(0, *qkv), formats(1, *qkv)) == ({(8, 64, True)}, {None})
    assert (formats(0, "self_attn.o", *experts), formats(1, *experts)) == (
        {(least, 64, True)},
        {(4, 32, True)},
    )


def test_an_architecture_that_no_loader_reads_is_refused(tmp_path):
    with pytest.raises(MlxqError, match="No recipe would do"):
        export(make_model(tmp_path / "source", "gpt_oss"), recipe="4bit", vllm=True)


def test_vllm_gets_the_head_that_it_builds_in_floating_point(tmp_path):
    source = make_model(tmp_path / "source", "qwen3_next")
    card = (
        export(source, "auto-round", "plain", recipe={"*": {"bits": 4, "symmetric": True}}) / "README.md"
    ).read_text()
    assert "| vLLM | Will not load" in card and "| transformers | Loads" in card
    assert "lm_head.weight" in tensors_of(export(source, "auto-round", recipe="4bit", vllm=True))


@pytest.mark.parametrize(
    ("architecture", "layer", "joined"),
    [
        ("lfm2", "feed_forward.w3", "feed_forward.w13"),
        ("lfm2_moe", "feed_forward.experts.3.w1", "feed_forward.experts"),
        ("internlm2", "feed_forward.w1", "feed_forward.gate_up_proj"),
        ("olmo_hybrid", "linear_attn.g_proj", "linear_attn.in_proj_qkvz"),
        ("olmo_hybrid", "self_attn.q_proj", "self_attn.qkv_proj"),
        ("kimi_linear", "self_attn.f_a_proj", "self_attn.in_proj_qkvgfab"),
        ("llama", "feed_forward.w1", "feed_forward.w1"),
    ],
)
def test_layers_are_joined_as_vllms_source_joins_them(architecture, layer, joined):
    assert joined_name(f"model.layers.0.{layer}", architecture) == f"model.layers.0.{joined}"


def test_an_autoround_config_gives_its_widths_where_it_applies(tmp_path):
    def under_decoder(code):
        trunk = "self.args, self.model = args, nn.Module()\n        self.model.decoder = Trunk(args)"
        return code.replace("self.model.", "self.model.decoder.").replace(
            "self.args, self.model = args, Trunk(args)", trunk
        )

    source = make_own_model(tmp_path / "source", under_decoder)
    blocks = ["model.encoder.layers", "model.decoder.layers"]
    kept = {f"{block}.1.self_attn.o_proj": {"bits": 16, "data_type": "float"} for block in blocks}
    config = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True, "extra_config": kept}
    config["block_name_to_quantize"] = ",".join(blocks)
    folder = export(source, "auto-round", recipe=config, trust_remote_code=True)
    assert {stated(settings_of(folder), layer) for layer in decoded(folder)} == {(4, 32, True)}
    single = {
        layer.removeprefix("model.decoder.layers.") for layer in decoded(folder) if "experts" not in layer
    }
    assert single == {"0.self_attn.qkv_proj", "0.self_attn.o_proj", "1.self_attn.qkv_proj"}


def test_an_mlx_folder_is_sent_back_to_its_original(llama):
    mlxq.quantize(llama, "4bit", llama.with_name("mlx"), method="rtn")
    with pytest.raises(MlxqError, match="original"):
        export(llama.with_name("mlx"))


def test_a_saliency_report_gives_its_widths(llama):
    layers = [name for name in tensors_of(llama) if name.endswith("_proj.weight")]
    bits = {name: (2, 3, 4, 8)[i % 4] for i, name in enumerate(layers)}
    listed = bits | {"model.norm.weight": 4, "model.embed_tokens.weight": 4}
    blocks = [{"name": name, "saliency": 0.001, "bits": b, "params": 512} for name, b in listed.items()]
    report = {"output_format": "gptq", "symmetric": False, "block_cols": 32, "blocks": blocks}
    folder = export(llama, recipe=report)
    assert {f"{layer}.weight": b for layer, b in widths(folder).items()} == bits
    assert {stated(settings_of(folder), layer)[1:] for layer in decoded(folder)} == {(32, False)}


def test_an_exports_config_as_the_recipe_repeats_it(tmp_path):
    source = make_model(tmp_path / "source", "qwen3_moe")
    first = export(source, "auto-round", recipe=SYMMETRIC)
    again = export(source, "auto-round", "again", recipe=first / "config.json")
    assert settings_of(again) == settings_of(first)
    np.testing.assert_equal(decoded(again), decoded(first))


def test_a_model_with_its_own_code_takes_it_along(tmp_path):
    source = make_own_model(tmp_path / "source")
    folder = export(source, recipe="4bit", trust_remote_code=True)
    assert "model.layers.1.self_attn.qkv_proj" in decoded(folder)
    assert mlxq.verify(folder, source=source, trust_remote_code=True).findings == []


@pytest.mark.parametrize(
    "format, recipe, vllm, loaders",
    [
        ("gptq", {"*_proj": 4}, True, {"GPTQModel", "transformers", "vLLM"}),
        ("gptq", {"*_proj": 4}, False, {"GPTQModel", "transformers"}),
        (
            "gptq",
            {"*_proj": 4, "*q_proj": {"bits": 4, "symmetric": True}},
            False,
            {"GPTQModel", "transformers"},
        ),
        ("gptq", {"*_proj": 4, "*down_proj": 8}, True, {"GPTQModel", "vLLM"}),
        ("auto-round", SYMMETRIC | {"*.1.*q_proj": {"bits": 4, "symmetric": True}}, False, {"transformers"}),
    ],
)
def test_the_card_names_the_loaders_of_these_widths(llama, format, recipe, vllm, loaders):
    card = ((folder := export(llama, format, recipe=recipe, vllm=vllm)) / "README.md").read_text()
    assert takers(folder) == loaders - {"vLLM"} and ("| vLLM | Not tried" in card) == ("vLLM" in loaders)
    assert ("vllm serve" in card) == ("vLLM" in loaders)


@pytest.mark.parametrize(
    "kind, format, loaders",
    [
        ("llama4", "auto-round", set()),
        ("llama4", "gptq", {"GPTQModel"}),
        ("gemma4", "auto-round", {"transformers"}),
        ("gemma4", "gptq", set()),
        ("glm4_moe", "auto-round", {"transformers"}),
        ("glm4_moe", "gptq", set()),
    ],
)
def test_the_card_names_the_loaders_that_ran_this_architecture(tmp_path, kind, format, loaders):
    """The answers are those of the real loaders, from `scripts/check_exports.py`."""
    pytest.importorskip("torch")
    from reference_models import save_reference

    save_reference(kind, "", source := tmp_path / "source")
    if loaders:
        assert takers(export(source, format, recipe="4bit")) == loaders
    else:
        with pytest.raises(MlxqError, match=r"No loader would load.*With format=.*the recipe would do for"):
            export(source, format, recipe="4bit")


def test_a_card_claims_no_loader_for_an_architecture_that_none_has_run(tmp_path):
    folder = export(make_model(tmp_path / "source", "qwen2_moe"), "auto-round", recipe="4bit")
    assert not takers(folder) and "| transformers | Not tried" in (folder / "README.md").read_text()


def test_the_other_commands_take_an_export(llama, hub):
    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.stdout

    folder = llama.with_name("export")
    assert "bits a weight" in run("export", llama, "--format", "gptq", "--bits", 8, "-o", folder)
    facts = json.loads(run("inspect", folder, "--json"))
    size = sum(array.nbytes for array in tensors_of(folder).values())
    assert (facts["format"], facts["findings"], facts["bytes"]) == ("gptq", [], size)
    assert json.loads((folder / "mlxq-report.json").read_text())["bytes"] == size
    run("verify", folder, "--source", llama)
    assert 0 < mlxq.evaluate(folder, llama, windows=1)[0]["kl"] < 0.01
    run("generate", folder, "--prompt", "Hi", "--max-tokens", 2)
    run("publish", folder, "me/model-gptq")
    assert {"quantize_config.json", "model.safetensors", "README.md"} <= set(hub.repos["me/model-gptq"])


def test_verify_sees_settings_that_belie_the_tensors(llama):
    folder = export(llama, "auto-round", recipe="4bit")
    for file in folder.glob("mlxq-*"):
        file.unlink()
    assert mlxq.verify(folder).findings == []
    make.set_config(folder, quantization_config=settings_of(folder) | {"bits": 8})
    assert "has 4 bits" in mlxq.verify(folder).findings[0]
