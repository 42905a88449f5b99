"""Models that come from the Hub, through the real client, against a stand-in on loopback."""

import pytest
from huggingface_hub import constants
from models import contents, make_model

import mlxq

REPO = "org/tiny"


@pytest.fixture
def stocked(hub, tmp_path):
    hub.repos[REPO] = contents(make_model(tmp_path / "source", "qwen3_moe", shards=2))
    return hub


def test_a_plan_downloads_no_weights_and_has_the_exact_size(stocked, tmp_path):
    plan = mlxq.plan(REPO, "2bit-moe")
    assert not list((tmp_path / "hub-cache").rglob("*.safetensors"))
    report = mlxq.quantize(REPO, "2bit-moe", tmp_path / "out", method="rtn")
    assert report["bytes"] == plan.nbytes and report["source"]["revision"] == stocked.head(REPO)


def test_a_trainers_logs_are_not_downloaded(stocked, tmp_path):
    stocked.repos[REPO] |= {"trainer_state.json": b"{}", "all_results.json": b"{}"}
    mlxq.plan(REPO, "4bit")
    names = {path.name for path in (tmp_path / "hub-cache").rglob("snapshots/*/*")}
    assert "config.json" in names and not names & {"trainer_state.json", "all_results.json"}


def test_a_missing_or_gated_repo_is_named(stocked, tmp_path):
    with pytest.raises(mlxq.MlxqError, match="org/other is neither a folder nor a Hub repo"):
        mlxq.quantize("org/other", "4bit", tmp_path / "out")
    stocked.gated.add(REPO)
    with pytest.raises(mlxq.MlxqError, match=f"{REPO} is gated"):
        mlxq.quantize(REPO, "4bit", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_without_a_network_only_a_cached_model_is_used(stocked, tmp_path, monkeypatch, notices):
    online = mlxq.quantize(REPO, "4bit", tmp_path / "online", method="rtn")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = mlxq.quantize(REPO, "4bit", tmp_path / "offline", method="rtn")
    assert "cached copy" in notices() and online["files"] == offline["files"]
    stocked.faults["info"] = [lambda: None] * 9  # the connection drops
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with pytest.raises(mlxq.MlxqError, match=r"Cannot download org/other.*Check the network"):
        mlxq.quantize("org/other", "4bit", tmp_path / "out")


def test_a_mirror_need_not_list_a_repos_tree(stocked, tmp_path):
    stocked.faults["tree"] = [404] * 9
    mlxq.quantize(REPO, "4bit", tmp_path / "out", method="rtn")
    mlxq.quantize(tmp_path / "source", "4bit", tmp_path / "local", method="rtn")
    assert (
        contents(tmp_path / "out")["model.safetensors"] == contents(tmp_path / "local")["model.safetensors"]
    )
