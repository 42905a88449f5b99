"""The model card."""

import json
import re
import shutil

import mlx.core as mx
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from models import make_model

import mlxq
from mlxq.output.card.family import write_family
from mlxq.output.card.file import write_card
from mlxq.output.card.runtimes import runtime_rows

RECIPE = {"*": 4, "@experts": 2, "model.layers.1.mlp.switch_mlp.up_proj": 3, "lm_head": 8}
SOURCE_CARD = (
    "---\r\nlicense: other\r\nlicense_name: ours\r\nlanguage: [en, no]\r\ntags: [theirs]\r\n---\r\nHello"
)
EVALUATION = {
    **{"folder": "x", "bytes": 1, "bits_per_weight": 4.0, "tokens": 4096, "text": "bundled", "kl": 0.12345},
    **{"kl_stderr": 0.01, "kl_p99": 1.5, "top1": 0.875, "perplexity": 12.5, "source_perplexity": 11.25},
    "router_agreement": 0.9,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("card")

    def binary_head(weights):
        weights["lm_head.weight"] = mx.sign(weights["lm_head.weight"])

    source = make_model(root / "tiny", "qwen3_moe", edit=binary_head)
    (source / "README.md").write_text(SOURCE_CARD, "utf-8-sig")
    (root / "recipe.json").write_text(json.dumps(RECIPE))
    mlxq.quantize(source, root / "recipe.json", root / "out", method="rtn")
    return root / "out"


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def refreshed(folder, file="mlxq-report.json", /, **changes):
    """The card after a change to one of the folder's JSON files."""
    data = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(data | changes))
    write_card(folder)
    return (folder / "README.md").read_text()


def test_card_of_a_folder_source(original):
    card, report = (
        ModelCard.load(original / "README.md"),
        json.loads((original / "mlxq-report.json").read_text()),
    )
    assert card.data.to_dict() == {
        **{"language": ["en", "no"], "license": "other", "license_name": "ours", "library_name": "mlx"},
        **{"pipeline_tag": "text-generation", "tags": ["mlx", "mlxq"]},
    }
    for expected in (
        f"| {report['bits_per_weight']:.3f} | {report['parameters']:,} | plain rounding |",
        "| `model.layers.1.mlp.switch_mlp.up_proj` | 3-bit g64 | no |",
        "| `lm_head` | 8-bit g64 | yes |",
        "| `model.layers.N.mlp.gate` | as is | yes |",
        "it holds for 1 of the 16 quantized modules",
        "mlxq quantize SOURCE --recipe mlxq-recipe.json\n",
        "| Ollama | Will not load: it takes affine weights of 4 and 8 bits only, and this model has 2, 3",
        "Will not load: `model.layers.1.mlp.switch_mlp.gate_proj` and its `up_proj` differ",
    ):
        assert expected in card.text
    assert str(original.parent) not in card.content and "mlxq eval" not in card.text


def test_a_refresh_elsewhere_gives_the_same_bytes(original, folder):
    (folder / "mlxq-bits.png").unlink()
    write_card(folder)
    assert all(
        (folder / n).read_bytes() == (original / n).read_bytes() for n in ("README.md", "mlxq-bits.png")
    )


def test_hub_source_own_calibration_text_and_own_code(folder):
    source = {"name": "org/tiny", "repo": "org/tiny", "revision": "a" * 40, "digest": "a" * 40}
    refreshed(folder, source=source, method="calibrated", calibration={"text": "files", "tokens": 2048})
    card = ModelCard(refreshed(folder, "config.json", model_file="model.py"))
    assert (card.data.base_model, card.data["base_model_relation"]) == ("org/tiny", "quantized")
    assert "mlxq quantize --recipe mlxq-recipe.json --calibration FILE --trust-remote-code\n" in card.text
    assert "| LM Studio | Will not load: the architecture is Python code" in card.text


def test_the_user_s_additions_survive_a_refresh(folder):
    text = (folder / "README.md").read_text().replace("license: other", "license: mit\ndatasets:\n- mine")
    text = text.replace("<!-- mlxq:begin", "<!-- mlxq:begin, a stray -->\nBefore.\n\n<!-- mlxq:begin")
    (folder / "README.md").write_text(text + "\nAfter \\1.\n", "utf-16", newline="\r\n")
    card = ModelCard(refreshed(folder, "mlxq-eval.json", **EVALUATION))
    assert (card.data.license, card.data.datasets) == ("mit", ["mine"])
    assert "Before.\n" in card.text and card.text.endswith("<!-- mlxq:end -->\n\nAfter \\1.\n")
    assert card.text.count("| 0.1235 ± 0.0100 | 1.500 | 87.5% | 12.50 | 11.25 | 90.0% |") == 1


def test_a_card_of_the_user_s_own_is_kept_whole(folder):
    (folder / "README.md").write_text("# Mine\n")
    assert ModelCard(refreshed(folder)).text.startswith("# Mine\n\n<!-- mlxq:begin")
    (folder / "README.md").write_text("---\nlicense: [\n---\n")
    with pytest.raises(mlxq.MlxqError, match=r"README\.md is not valid YAML"):
        write_card(folder)


def test_names_and_descriptions_stay_text(folder):
    odd = "<b>x</b> | `a` [l](http://e.org) {{ 1 }} \\1 *y*\n<!-- mlxq:end -->\n# Title"
    markdown = MarkdownIt().enable("table")
    plain = refreshed(folder, "mlxq-recipe.json", **{"$description": "plain"})
    refreshed(folder, source={"name": odd.replace("/", ""), "repo": None, "revision": None, "digest": ""})
    text = refreshed(folder, "mlxq-recipe.json", **{"$description": odd})
    assert re.findall(r"<[\w!]+", markdown.render(text)) == re.findall(r"<[\w!]+", markdown.render(plain))
    assert "Recipe: &lt;b&gt;x&lt;/b&gt; | `a` [l](http://e.org) {{ 1 }} \\1 *y*" in markdown.render(text)
    assert refreshed(folder) == text


def test_a_rung_shows_its_siblings_and_is_published_with_them(folder, hub):
    def rung(name, bits, kl, repo):
        result = EVALUATION | {"bytes": bits * 10**9, "bits_per_weight": bits, "kl": kl}
        plain = result | {"kl": 2 * kl} if repo else None
        return {"folder": name, "repo": repo, "target": f"{bits} bits", "result": result, "plain": plain}

    write_family([folder], [rung("a|*b*", 6, 0.01, "me/big"), rung(folder.name, 3, 0.25, None)])
    html = MarkdownIt().enable("table").render((folder / "README.md").read_text())
    assert re.findall("<td>(.*)</td>", html.partition("Other sizes")[2])[:14] == [
        *("<strong>copy</strong> (this one)", "3 bits", "3.00 GB", "3.00", "0.2500 ± 0.0100", "87.5%", ""),
        '<a href="https://huggingface.co/me/big">a|*b*</a>',
        *("6 bits", "6.00 GB", "6.00", "0.0100 ± 0.0100", "87.5%", "0.0200 at 6.00 bits"),
    ]
    assert {"mlxq-ladder.json", "mlxq-ladder.png"} <= set(mlxq.publish(folder, "me/small").added)


@pytest.mark.parametrize(
    ("kind", "report", "verdict"),
    [
        ("qwen3_moe", {}, "Not tried"),
        ("qwen3_5", {"parts": {"vision": 1}}, "Will not load: it needs the tower"),
        ("gemma3", {}, "Will not load: it misses the settings"),
        ("qwen3_moe", {"files": {"mtp.safetensors": ""}}, "Will not load: it takes `mtp.safetensors`"),
    ],
)
def test_a_card_claims_only_what_was_run_or_read(folder, kind, report, verdict):
    rows = runtime_rows(json.loads((folder / "mlxq-report.json").read_text()) | report, {"model_type": kind})
    verdicts = {runtime: said for runtime, said, _ in rows}
    assert verdicts["mlx-swift-lm"].startswith(verdict)
    assert [runtime for runtime, said in verdicts.items() if said.startswith("Loads")] == ["mlx-lm, mlxq"]
