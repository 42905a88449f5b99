"""Programs written against the first release keep working, and what it wrote still opens."""

import json
import shutil
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import surface
from surface import EXPORTS, RELEASED

import mlxq

RECORD = json.loads((RELEASED / "surface.json").read_text())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A small source, and the folders, exports and recipes that the release made of it."""
    root = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(RELEASED / "outputs.tar.xz", root, filter="data")
    return root


def test_names_and_bundled_recipes_stay():
    assert set(RECORD["names"]) <= set(mlxq.__all__) and issubclass(mlxq.MlxqError, Exception)
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    for name, recipe in RECORD["recipes"].items():
        if name in ("2bit-moe", "3bit-moe"):
            assert json.dumps({key: rule for key, rule in recipe.items() if key[0] != "$"}) in changelog
            continue
        assert json.loads(mlxq.recipes()[name]) | {"$description": ""} == recipe | {"$description": ""}


@pytest.mark.parametrize("function", RECORD["functions"])
def test_arguments_keep_their_names_positions_and_defaults(function):
    before, now = RECORD["functions"][function], surface.functions()[function]
    for name, (position, default) in before.items():
        assert position in (None, now[name][0]) and default in ("required", now[name][1]), name
    assert [name for name in now if name not in before and now[name][1] == "required"] == []


@pytest.mark.parametrize("command", RECORD["commands"])
def test_flags_stay(command):
    before, now = RECORD["commands"][command], surface.commands()[command]
    for flag, was in before.items():
        assert now[flag]["takes_value"] == was["takes_value"], flag
        assert now[flag]["repeats"] >= was["repeats"] and now[flag]["required"] <= was["required"], flag
        assert not now[flag]["choices"] or set() < set(was["choices"]) <= set(now[flag]["choices"]), flag
    assert [flag for flag in now if flag not in before and now[flag]["required"]] == []


def test_results_keep_their_members(written, tmp_path):
    assert set(RECORD["results"]) - set(surface.results(written / "source", tmp_path / "quantized")) == set()


def test_released_folders_and_exports_hold_the_same_weights(written):
    source = written / "source"
    for name in ("quantized", "tuned"):
        assert mlxq.verify(written / name, source).findings == []
    for name in ("quantized", *EXPORTS):
        assert mlxq.inspect(written / name)["findings"] == []
    scores = mlxq.evaluate([written / name for name in RECORD["kl"]], source, text=written / "text.txt")
    assert {s["folder"]: s["kl"] for s in scores} == pytest.approx(RECORD["kl"], rel=0.05, abs=1e-4)


def test_released_recipes_give_the_same_grids(written, tmp_path):
    source, tuned = written / "source", written / "tuned"
    assert {name: mlxq.plan(source, written / name).nbytes for name in RECORD["bytes"]} == RECORD["bytes"]
    again = mlxq.quantize(source, tuned / "mlxq-recipe.json", tmp_path / "again")
    before = json.loads((tuned / "mlxq-report.json").read_text())
    assert (again["method"], again["bytes"]) == ("tuned", before["bytes"])


def test_a_released_folder_is_published_and_replaced(written, tmp_path, hub):
    folder = shutil.copytree(written / "quantized", tmp_path / "quantized")
    result = mlxq.publish(folder, "me/tiny")
    assert result.url.endswith("me/tiny") and result.removed == []
    assert set(result.added) == {path.name for path in folder.iterdir()}
    assert mlxq.quantize(written / "source", "8bit", folder, force=True)["bits_per_weight"] > 8


def test_routes_stay(written):
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
    routes = [
        ("GET", "/health", None, "status"),
        ("GET", "/v1/models", None, "data"),
        ("GET", "/v1/models/quantized", None, "id"),
        ("POST", "/v1/completions", {"prompt": "hi", "max_tokens": 2}, "choices"),
        ("POST", "/v1/chat/completions", chat, "choices"),
        ("POST", "/chat/completions", chat, "choices"),
        ("OPTIONS", "/v1/chat/completions", None, None),
    ]
    command = [sys.executable, "-m", "mlxq", "serve", written / "quantized", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = urlsplit(server.stdout.readline().split()[-1])
            assert address.hostname == "127.0.0.1"
            for method, route, body, key in routes:
                connection = HTTPConnection(address.netloc, timeout=60)
                connection.request(
                    method, route, body and json.dumps(body), {"Content-Type": "application/json"}
                )
                answer = connection.getresponse()
                assert answer.status in (200, 204) and (not key or key in json.load(answer)), route
                connection.close()
        finally:
            server.kill()
