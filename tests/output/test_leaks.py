"""Nothing private leaves with a model, and nothing of the user's is lost, under the default flags."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner
from huggingface_hub import ModelCard
from models import contents, make_model

import mlxq
from mlxq.cli import main
from mlxq.disk import scratch_folder
from mlxq.source.checkpoint import sha256

pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")  # within huggingface_hub

PRIVATE = ["token.json", "train.py", "tokenizer_corpus.txt", "train_tokenized.json", "drivers_license.pdf"]
PRIVATE += ["classifier.model", "notice_to_staff.txt", "vocab.secret"]


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def quantize(source, output, **options):
    return mlxq.quantize(source, "4bit", output, method="rtn", **options)


def metadata(folder):
    return ModelCard.load(folder / "README.md").data.to_dict()


@pytest.fixture
def source(tmp_path):
    return make_model(tmp_path / "source")


@pytest.mark.parametrize("format", [None, "int8"])
def test_only_known_files_and_named_code_go_along(source, tmp_path, format):
    for name in [*PRIVATE, "LICENSE-MODEL", "helpers.py", "words.dat"]:
        (source / name).write_text("secret = 1\n")
    (source / "pictures.py").write_text(
        "from .helpers import secret\nVOCAB_FILES_NAMES = {'a': 'words.dat'}\n"
    )
    (source / "processor_config.json").write_text('{"auto_map": {"AutoProcessor": "pictures.Processor"}}')
    mlxq.export(source, tmp_path / "out", format=format) if format else quantize(source, tmp_path / "out")
    names = set(os.listdir(tmp_path / "out"))
    assert not names & set(PRIVATE) and {"pictures.py", "helpers.py", "words.dat", "LICENSE-MODEL"} <= names


@pytest.mark.parametrize("path", ["/Users/someone/runs/best", "C:\\Users\\someone\\best", "~/someone/best"])
def test_no_local_path_is_in_any_file(source, tmp_path, path):
    edit(source / "tokenizer_config.json", name_or_path=path, tokenizer_file=f"{path}/tokenizer.json")
    edit(source / "config.json", _name_or_path=path, adapter={"base": path, "_name_or_path": path})
    (source / "generation_config.json").write_text(json.dumps({"_from": [path], "stop_strings": ["/a/b"]}))
    quantize(source, tmp_path / "out")
    assert [name for name, data in contents(tmp_path / "out").items() if b"someone" in data] == []
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["stop_strings"] == ["/a/b"]


def test_what_an_earlier_release_copied_is_not_published(source, tmp_path, hub):
    report = dict(quantize(source, out := tmp_path / "out"))
    (out / "token.json").write_text('"someone"')
    edit(out / "tokenizer_config.json", name_or_path="/Users/someone/best")
    report["files"] |= {name: sha256(out / name) for name in ("token.json", "tokenizer_config.json")}
    (out / "mlxq-report.json").write_text(json.dumps(report))
    mlxq.publish(out, "me/tiny")
    (copy := tmp_path / "copy").mkdir()
    for name, data in hub.repos["me/tiny"].items():
        assert b"someone" not in data
        (copy / name).write_bytes(data)
    assert mlxq.verify(copy).findings == []


def test_a_private_source_stays_private_unless_the_user_says_otherwise(source, tmp_path, hub):
    hub.repos["org/tiny"], hub.repos["me/open"] = contents(source), {}
    hub.private.add("org/tiny")
    with pytest.raises(mlxq.MlxqError, match="me/open exists and is public"):
        quantize("org/tiny", tmp_path / "out", upload_repo="me/open")
    assert not (tmp_path / "out").exists()
    quantize("org/tiny", tmp_path / "out", upload_repo="me/tiny")
    mlxq.publish(tmp_path / "out", "me/shared", public=True)
    assert hub.private == {"org/tiny", "me/tiny"}


def test_a_gate_is_inherited(source, tmp_path, hub):
    (source / "README.md").write_text(
        "---\nextra_gated_prompt: Be good\nextra_gated_fields:\n  Name: text\n---\n"
    )
    hub.repos["org/tiny"], hub.gates["org/tiny"] = contents(source), "auto"
    quantize("org/tiny", tmp_path / "out", upload_repo="me/tiny")
    mlxq.publish(tmp_path / "out", "me/shared", public=True)
    assert hub.private == {"me/tiny"} and hub.gates["me/shared"] == hub.gates["me/tiny"] == "auto"
    card = ModelCard(hub.repos["me/shared"]["README.md"].decode()).data
    assert (card.extra_gated_prompt, card.extra_gated_fields) == ("Be good", {"Name": "text"})


@pytest.mark.parametrize(
    ("base", "adapter", "claimed"),
    [
        ("apache-2.0", "cc-by-nc-4.0", "cc-by-nc-4.0"),
        ("gemma", "mit", "gemma"),
        ("gemma", "cc-by-nc-4.0", "other"),
    ],
)
def test_an_adapter_s_licence_is_kept_beside_its_base_s(source, tmp_path, base, adapter, claimed):
    import mlx.core as mx

    (folder := tmp_path / "adapter").mkdir()
    stem = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {f"{stem}.lora_A.weight": mx.ones((2, 64)) / 99, f"{stem}.lora_B.weight": mx.ones((64, 2))}
    mx.save_safetensors(str(folder / "adapter_model.safetensors"), tensors)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(source)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    for place, licence in ((source, base), (folder, adapter)):
        (place / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
        (place / "LICENSE").write_text(licence)
    quantize(folder, out := tmp_path / "out")
    assert metadata(out)["license"] == claimed
    assert f"`{base}` and its adapter under `{adapter}`" in (out / "README.md").read_text()
    assert [(out / name).read_text() for name in ("LICENSE", "adapter-LICENSE")] == [base, adapter]


@pytest.mark.parametrize("change", ["saved over", "renamed"])
def test_a_source_that_changes_during_a_run_leaves_no_mix(source, tmp_path, change):
    other = make_model(tmp_path / "other", seed=1) / "model.safetensors"

    def swap(stage, done, total):
        if stage == "Calibrating" and done == 1 and other.exists():
            (shutil.copyfile if change == "saved over" else os.replace)(other, source / "model.safetensors")
            other.unlink(missing_ok=True)

    with pytest.raises(mlxq.MlxqError, match="changed during the run"):
        mlxq.quantize(source, "4bit", tmp_path / "out", calibration_tokens=64, progress=swap)
    assert sorted(os.listdir(tmp_path)) == ["other", "source"]


def test_a_backup_of_the_source_stops_nothing(source, tmp_path):
    quantize(source, tmp_path / "out", progress=lambda *_: (source / "model.safetensors").chmod(0o600))
    assert mlxq.verify(tmp_path / "out", source).findings == []


@pytest.mark.parametrize("force", [False, True])
def test_an_unquantized_model_is_never_replaced(source, tmp_path, force):
    before = contents(precious := make_model(tmp_path / "precious", seed=1))
    with pytest.raises(mlxq.MlxqError, match="never replaced") as refusal:
        quantize(source, precious, force=force)
    assert contents(precious) == before and "force" not in str(refusal.value).replace(str(precious), "")


@pytest.mark.parametrize("name", ["renamed", "elsewhere/source"])
def test_a_new_source_keeps_the_user_s_text_and_brings_its_own_licence(source, tmp_path, name):
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: old-terms\n---\n")
    quantize(source, out := tmp_path / "out")
    (out / "README.md").write_text((out / "README.md").read_text() + "\nMy own words.\n")
    (make_model(tmp_path / name, seed=1) / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    quantize(tmp_path / name, out, force=True)
    assert "My own words." in (out / "README.md").read_text()
    assert metadata(out)["license"] == "cc-by-nc-4.0" and "license_name" not in metadata(out)


def test_a_name_cannot_steer_the_terminal(source, tmp_path):
    (source / "notes\x1b]0;hello\x07.txt").touch()
    made = CliRunner().invoke(
        main, ["quantize", str(source), "--bits", "8", "-o", str(tmp_path / "out")], color=True
    )
    shutil.copyfile(source / "model.safetensors", tmp_path / "out/model\x1b[2J.safetensors")
    checked = CliRunner().invoke(main, ["verify", str(tmp_path / "out")], color=True)
    assert "notes\\x1b]0;hello\\x07.txt" in made.output and "model\\x1b[2J" in checked.output
    assert "\x1b" not in made.output + checked.output


def test_the_scratch_folder_of_a_killed_process_goes_with_the_next_run(tmp_path, monkeypatch):
    code = "import os; from mlxq.disk import *\nwith scratch_folder(): os.kill(os.getpid(), 9)"
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with scratch_folder() as in_use:
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)})
        assert len(os.listdir(tmp_path)) == 2
        with scratch_folder() as new:
            assert set(tmp_path.iterdir()) == {in_use, new}
    assert os.listdir(tmp_path) == []
