"""`publish`, through the real Hub client, against a stand-in on loopback."""

import shutil
import subprocess
import sys

import mlx.core as mx
import pytest
from click.testing import CliRunner
from huggingface_hub import ModelCard, constants
from models import make_model
from standin_hub import TOKEN

import mlxq
from mlxq.cli import main
from mlxq.output import shards
from mlxq.output.publishing import check_destination

REPO = "me/tiny-4bit"

pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")  # within huggingface_hub


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`source`, and the same in 4 bits as `whole`, in one shard, and as `split`, in several."""
    root = tmp_path_factory.mktemp("publish")
    source = make_model(root / "source", "qwen3_moe", dtype=mx.float32)
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    mlxq.quantize(source, "4bit", root / "whole", method="rtn")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 50_000)
        mlxq.quantize(source, "4bit", root / "split", method="rtn")
    return root


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models / "whole", tmp_path / "folder")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def holds(hub, folder):
    """Whether the repo is the folder, but for the repo's name in the card."""
    others = dict.fromkeys(["README.md", ".gitattributes"])
    return hub.repos[REPO] | others == contents(folder) | others


def python(hub, home, *arguments):
    home.mkdir(exist_ok=True)
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = hub.environment(home) | {"MLX_DISABLE_COMPILE": "1"}
    result = subprocess.run(command, env=environment, cwd=home, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


def test_from_the_hub_to_the_hub_and_back(hub, models, tmp_path):
    hub.repos["org/tiny"] = contents(models / "source")
    quantize = ("mlxq", "quantize", "org/tiny", "--recipe", "2bit-moe", "--method", "rtn")
    python(hub, tmp_path / "publisher", *quantize, "--upload-repo", REPO)
    made = tmp_path / "publisher/mlx_model"
    assert holds(hub, made) and "put" in hub.calls
    card = ModelCard(hub.repos[REPO]["README.md"].decode())
    assert (card.data.base_model, card.data.license) == ("org/tiny", "mit")
    assert f"mlx_lm.generate --model {REPO} " in card.text
    assert not any(
        secret.encode() in file for secret in (TOKEN, str(tmp_path)) for file in hub.repos[REPO].values()
    )

    generate = ("mlx_lm", "generate", "--model", REPO, "-p", "hi", "-m", 8, "--verbose", "F")
    assert python(hub, tmp_path / "reader", *generate) == mlxq.generate(made, "hi", max_tokens=8).text + "\n"

    python(hub, tmp_path / "rebuilder", "mlxq", "quantize", "--recipe", made / "mlxq-recipe.json")
    assert (tmp_path / "rebuilder/mlx_model/model.safetensors").read_bytes() == hub.repos[REPO][
        "model.safetensors"
    ]
    with pytest.raises(mlxq.MlxqError, match="the repo that the model came from"):
        mlxq.publish(made, "Org/Tiny")


def test_fewer_shards_replace_more_and_a_dry_run_says_so(hub, models):
    mlxq.publish(models / "split", REPO)
    old = sorted(path.name for path in (models / "split").glob("*.safetensors"))
    assert len(old) > 1 and holds(hub, models / "split")
    hub.repos[REPO] |= {"chat_template.jinja": b"stale", "notes.md": b"mine", "LICENSE": b"mine"}
    before = dict(hub.repos[REPO])
    result = CliRunner().invoke(main, ["publish", str(models / "whole"), REPO, "--dry-run"])
    lines = [line.split()[:2] for line in result.stdout.splitlines()]
    assert [name for action, name in lines if action == "remove"] == ["chat_template.jinja", *old]
    assert {name for action, name in lines if action == "add"} == set(contents(models / "whole"))
    assert hub.repos[REPO] == before

    hub.faults["commit"] = ["lost"]
    result = CliRunner().invoke(main, ["publish", str(models / "whole"), REPO])
    assert result.stdout == f"{hub.url}/{REPO}\n"
    assert hub.repos[REPO].pop("notes.md") == hub.repos[REPO].pop("LICENSE") == b"mine"
    assert holds(hub, models / "whole")


@pytest.mark.parametrize("route", ["whoami", "create", "validate", "commit"])
def test_a_503_is_retried(hub, folder, route):
    hub.faults[route] = [503, 503]
    mlxq.publish(folder, REPO)
    assert holds(hub, folder) and hub.calls.count(route) == (4 if route == "validate" else 3)


def test_a_lasting_failure_stops_and_the_next_run_sends_no_weights(hub, folder):
    hub.faults["commit"] = [503] * 3
    with pytest.raises(mlxq.MlxqError, match=f"Cannot commit to {REPO}: the Hub answered 503"):
        mlxq.publish(folder, REPO)
    mlxq.publish(folder, REPO)
    assert holds(hub, folder) and hub.calls.count("put") == 1


def test_an_interruption_changes_nothing_and_is_resumed(hub, models):
    def interrupt(stage, done, total):
        if len(hub.objects) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mlxq.publish(models / "split", REPO, progress=interrupt)
    assert list(hub.repos[REPO]) == [".gitattributes"]
    hub.faults["commit"] = [lambda: None]  # the connection drops
    steps = []
    result = mlxq.publish(models / "split", REPO, progress=lambda *step: steps.append(step))
    assert holds(hub, models / "split") and hub.calls.count("put") == len(hub.objects) > 2
    steps = [step for stage, *step in steps if stage == "Uploading"]
    assert steps == sorted(steps) and steps[-1] == [sum(result.added.values())] * 2


def test_a_401_is_not_retried_and_shows_no_token(hub, folder, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(mlxq.MlxqError, match=r"401.*hf auth login"):
        mlxq.publish(folder, REPO)
    assert hub.calls == ["whoami"]
    hub.faults["whoami"] = [404]  # as on a mirror, so that the refusal comes later
    with pytest.raises(mlxq.MlxqError, match=r"Cannot create .*401.*\[token\].*hf auth login"):
        mlxq.publish(folder, REPO)
    assert hub.calls.count("create") == 1


def test_the_destination_is_checked_without_changing_it(hub, monkeypatch):
    check_destination("Team/tiny", "org/tiny")
    for repo, message in {
        "tiny": "owner/name",
        "me/a b": "owner/name",
        "org/tiny": "came from",
        "you/x": "me, team",
    }.items():
        with pytest.raises(mlxq.MlxqError, match=message):
            check_destination(repo, "org/tiny")
    hub.role = "read"
    with pytest.raises(mlxq.MlxqError, match="can only read"):
        check_destination(REPO, None)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(mlxq.MlxqError, match="needs a Hub token"):
        check_destination(REPO, None)
    assert set(hub.calls) == {"whoami"}


def test_a_damaged_folder_is_refused(hub, folder):
    data = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(mlxq.MlxqError, match=r"damaged.*model\.safetensors"):
        mlxq.publish(folder, REPO)
    assert not hub.repos


def test_private_never_lands_in_a_public_repo(hub, folder):
    mlxq.publish(folder, "me/secret", private=True)
    mlxq.publish(folder, REPO)
    assert hub.private == {"me/secret"}
    with pytest.raises(mlxq.MlxqError, match="exists and is public"):
        mlxq.publish(folder, REPO, private=True)


def test_only_the_model_and_what_its_card_links_to_are_sent(hub, folder, caplog):
    for name in ("plot.png", "notes.txt", ".env"):
        (folder / name).write_text("mine")
    card = (folder / "README.md").read_text()
    (folder / "README.md").write_text(card + f"HF_TOKEN={TOKEN}\n")
    with pytest.raises(mlxq.MlxqError, match=r"README\.md holds your Hub token"):
        mlxq.publish(folder, REPO)
    (folder / "README.md").write_text(card + "![KL](plot.png)\n")
    before = contents(folder)
    assert set(before) - set(mlxq.publish(folder, REPO).added) == {"notes.txt", ".env"}
    assert "Leaving out notes.txt" in caplog.text and contents(folder) == before


def test_edits_made_on_the_hub_survive(hub, folder):
    mlxq.publish(folder, REPO)
    edited = (
        hub.repos[REPO]["README.md"].replace(b"license: mit", b"license: mit\ndatasets: mine")
        + b"\nThanks.\n"
    )
    hub.repos[REPO]["README.md"] = edited
    mlxq.publish(folder, REPO)
    card = ModelCard(hub.repos[REPO]["README.md"].decode())
    assert card.text.endswith("\nThanks.\n") and card.data.datasets == "mine"


def test_a_card_that_the_hub_refuses_stops_before_anything_is_sent(hub, folder):
    hub.faults["validate"] = [(400, {"errors": [{"message": "license must be one of..."}]})]
    with pytest.raises(mlxq.MlxqError, match=r"README\.md.*license must be"):
        mlxq.publish(folder, REPO)
    assert not hub.repos and not hub.objects


@pytest.mark.parametrize(
    ("route", "message"), [("xet", "403 Storage limit reached. Free"), ("cas", "Xet storage answered 403")]
)
def test_a_403_from_xet_gets_its_cause_and_no_retry(
    hub, folder, monkeypatch, tmp_path, notices, route, message
):
    pytest.importorskip("hf_xet")
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.faults[route] = [(403, {"error": "Storage limit reached"})] * 50
    with pytest.raises(mlxq.MlxqError, match=message):
        mlxq.publish(folder, REPO)
    assert "Trying again" not in notices()
