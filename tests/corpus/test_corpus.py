"""Calibration and evaluation text, as people save and publish it."""

import json
import logging
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import make_model

from mlxq import MlxqError
from mlxq.corpus import documents
from mlxq.corpus.documents import read_documents
from mlxq.corpus.records import to_document
from mlxq.corpus.tokens import as_text, render, to_windows
from mlxq.source.architecture import load_tokenizer
from mlxq.textfile import read_text

CHAT = [{"role": "user", "content": "Grüß dich"}, {"role": "assistant", "content": "Hallo"}]
RENDERED = "<|user|>Grüß dich<|end|><|assistant|>Hallo<|end|>"
LINES = [json.dumps({"text": "Über\u2028all"}, ensure_ascii=False), json.dumps({"messages": CHAT})]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(make_model(tmp_path_factory.mktemp("corpus") / "model"))


@pytest.fixture
def texts(tokenizer):
    return lambda name, **options: [render(d, tokenizer) for d in read_documents(name, **options)]


def test_a_text_longer_than_the_context_is_cut_without_a_warning(tmp_path, caplog, monkeypatch):
    settings_file = make_model(tmp_path) / "tokenizer_config.json"
    settings_file.write_text(json.dumps(json.loads(settings_file.read_text()) | {"model_max_length": 64}))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.set_level(logging.WARNING, "transformers")
    assert to_windows([[{"text": "a" * 200}]], load_tokenizer(tmp_path), 128, 64).shape == (2, 64)
    assert "sequence length" not in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["a\nb\n", "Привет, мир\n大小 😀\n", "4", "One\0 NUL near the start."])
def test_text_is_decoded_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "t").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "t", 1000) == text


@pytest.mark.parametrize(
    ("data", "message"), [("a\nGröße".encode("cp1252"), "line 2: byte 0xf6"), (b"x" * 101, "100 characters")]
)
def test_undecodable_text_is_refused(tmp_path, data, message):
    (tmp_path / "t").write_bytes(data)
    with pytest.raises(MlxqError, match=message):
        read_text(tmp_path / "t", 100)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", "\n".join(LINES).encode()),
        ("a.JSONL", ("\ufeff" + "\r\n\r\n".join(LINES) + "\r\n").encode()),
        ("a.txt", "\n".join(LINES).encode("utf-16")),
        ("a.json", json.dumps([json.loads(line) for line in LINES], indent=2).encode()),
    ],
)
def test_records_are_read_as_people_save_them(tmp_path, texts, name, data):
    (tmp_path / name).write_bytes(data)
    assert texts(tmp_path / name) == ["Über\u2028all", RENDERED]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "Grüß dich", "input": "", "output": "Hallo"}, RENDERED),
        ({"instruction": "Grüß", "input": "dich", "output": "Hallo"}, RENDERED.replace(" ", "\n\n")),
        ({"instruction": "Grüß", "context": "dich", "response": "Hallo"}, RENDERED.replace(" ", "\n\n")),
        (
            {
                "instruction": "Grüß dich",
                "output": "Hallo",
                "system": "S",
                "history": [["Grüß dich", "Hallo"]],
            },
            "<|system|>S<|end|>" + RENDERED * 2,
        ),
        ({"prompt": "Grüß dich", "completion": "Hallo"}, RENDERED),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, RENDERED),
        ({"prompt": "Grüß dich", "chosen": CHAT, "rejected": []}, RENDERED),
        ({"question": "Grüß dich", "answer": 0}, RENDERED.replace("Hallo", "0")),
        (
            {"conversations": [{"from": "human", "value": "Grüß dich"}, {"from": "gpt", "value": "Hallo"}]},
            RENDERED,
        ),
        (CHAT, RENDERED),
        ({"content": "x = 1", "path": "a.py"}, "x = 1"),
    ],
)
def test_the_usual_shapes_of_record(tmp_path, texts, record, expected):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert texts(tmp_path / "a.jsonl") == [expected]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut"\n{"text": "b"}', "line 3 is not JSON"),
        ('{"body": 1}', 'line 3: the record has "body", but needs "text"'),
        ("7", "line 3: the record is a number"),
        ('{"text": null}', 'line 3: "text" is null'),
        ('{"messages": "hi"}', 'line 3: "messages" is a string'),
        ('{"messages": [{"content": "a"}]}', 'line 3: turn 1 of "messages" has no "role"'),
        ('{"messages": [{"role": "user", "tool_calls": 5}]}', 'line 3: "tool_calls" of turn 1'),
        ('{"instruction": "a"}', 'line 3: it has "instruction" but no "output"'),
        ('{"text": "a\\ud83d"}', "line 3: .*half of a character"),
        ('[{"text": "a"}, 1]', "line 3, record 2"),
    ],
)
def test_an_odd_record_is_refused_with_its_line_and_cause(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(f"{LINES[1]}\n\n{line}")
    with pytest.raises(MlxqError, match=message):
        read_documents(tmp_path / "a.jsonl")


KEYS = "text messages conversations role from content value tool_calls tools prompt output input history"
VALUES = st.recursive(
    st.sampled_from([None, True, 3, "", "user", "assistant", CHAT]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_any_record_becomes_text_or_is_refused_with_its_place(tokenizer, record):
    try:
        assert isinstance(render(to_document(record, "line 9"), tokenizer), str)
    except MlxqError as error:
        assert "line 9" in str(error)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}<{% for p in m.content %}{{ p.text }}{% endfor %}>{% endfor %}", None),
        ("{{ raise_exception('Name two languages.') }}", "User: Grüß dich\n\nAssistant: Hallo"),
    ],
)
def test_a_template_that_takes_no_strings_loses_no_words(tmp_path, notices, template, expected):
    (make_model(tmp_path) / "chat_template.jinja").write_text(template)
    tokenizer = load_tokenizer(tmp_path)
    assert as_text(to_document({"messages": CHAT}, ""), tokenizer) == (expected or "<Grüß dich><Hallo>")
    assert ("plain transcripts" in notices()) == bool(expected)


def test_a_folder_gives_its_files_in_order_and_names_what_is_left_out(tmp_path, texts, notices):
    (tmp_path / "b").mkdir()
    files = {"b/c.jsonl": LINES[1].encode(), "a.md": b"First", "._a.md": b"no", "d.png": b"\x89PNG", "e": b""}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert texts(tmp_path) == ["First", RENDERED]
    assert "Leaving out 1 of the files" in notices() and "d.png" in notices()
    (tmp_path / "b" / "c.jsonl").write_text('{"conversations": []}')
    with pytest.raises(MlxqError, match="holds no text"):
        read_documents(tmp_path / "b")


def test_parquet_gives_what_its_jsonl_gives_and_is_read_in_part(tmp_path, texts, monkeypatch, notices):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    file = tmp_path / "train [1].parquet"
    parquet.write_table(arrow.table({"text": ["One", None, None], "messages": [None, None, CHAT]}), file)
    assert texts(file) == ["One", RENDERED]
    monkeypatch.setattr(documents, "_MOST_CHARACTERS", 2)
    assert texts(file) == ["One"] and "first 1 records" in notices()
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(MlxqError, match="cannot be read"):
        read_documents(file)


def test_a_hub_id_is_streamed_by_subset_and_split(tmp_path, texts, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for name in ("train", "test", "more"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": name}))
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- {config_name: big, data_files: more.jsonl}\n- config_name: small\n  data_files:\n"
        "  - {split: test, path: test.jsonl}\n  - {split: train_sft, path: train.jsonl}\n---\n"
    )
    load, repos = datasets.load_dataset, {"org/set": str(tmp_path)}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda repo, *a, **k: load(repos[repo], *a, cache_dir=tmp_path / ".c", **k)
    )
    assert texts("org/set:big") == ["more"] and texts("org/set:small") == ["train"]
    assert texts("org/set:small:test") == texts("org/set:small", held_out=True) == ["test"]
    for name, message in (("org/set", "small.*SUBSET"), ("org/set:big:dev", "Choose from train")):
        with pytest.raises(MlxqError, match=message):
            read_documents(name)


def test_a_missing_extra_is_named_and_a_mistyped_path_is_no_hub_id(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(MlxqError, match=r"mlxq\[datasets\]"):
        read_documents("org/set")
    with pytest.raises(MlxqError, match="no such file"):
        read_documents("data/missing.jsonl")
