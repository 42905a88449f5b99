"""`eval --tasks`, on task files of our own, against scores worked out from whole forward passes."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import yaml
from click.testing import CliRunner
from models import make_model

import mlxq
from mlxq.cli import main

pytest.importorskip("lm_eval")

CHOICES = ["a", "b", "nine", "forty-two"]
QUESTIONS = [f"What is {i} and {'a bit more, ' * (i % 3)}{i * i}?" for i in range(12)]


def runner(folder):
    model, tokenizer = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)

    def log_probabilities(ids):
        logits = model(mx.array([ids]))[0]
        return np.array(logits - mx.logsumexp(logits, -1, keepdims=True))

    def likelihood(context, answer):
        ids = tokenizer.encode(context + answer)  # a token a byte
        return sum(
            row[token]
            for row, token in zip(
                log_probabilities(ids)[-1 - len(answer) :], ids[-len(answer) :], strict=False
            )
        )

    def written(context):
        ids = tokenizer.encode(context)
        for _ in range(3):
            ids.append(int(log_probabilities(ids)[-1].argmax()))
        return tokenizer.decode(ids[-3:])

    return likelihood, written


def write_task(folder, name, records, **settings):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    data = {"data_files": {"test": str(folder / f"{name}.jsonl")}, "cache_dir": str(folder / "cache")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | {"doc_to_text": "{{q}}"} | settings))
    return folder / f"{name}.yaml"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    mlxq.quantize(make_model(root / "source", dtype=mx.float32), "2bit", root / "out", method="rtn")
    return root / "source", root / "out"


def test_scores_of_each_kind_stand_beside_the_source_s_and_reach_the_card(models, tmp_path):
    source, out = models
    (theirs, their_text), (ours, our_text) = runner(source), runner(out)

    def best(likelihood, question):
        return int(np.argmax([likelihood(question, f" {choice}") / len(choice) for choice in CHOICES]))

    # The right answers are the source's own, so it scores 1, and the folder the share on which it agrees.
    records = [{"q": q, "best": best(theirs, q), "text": their_text(q)} for q in QUESTIONS]
    choice = {"output_type": "multiple_choice", "doc_to_choice": CHOICES, "doc_to_target": "best"}
    write_task(tmp_path, "choose", records, **choice, metric_list=[{"metric": "acc_norm"}])
    writing = {"output_type": "generate_until", "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 3}}
    write_task(tmp_path, "write", records, **writing, doc_to_target="text")
    reading = {"output_type": "loglikelihood_rolling", "metric_list": [{"metric": "bits_per_byte"}]}
    read = write_task(tmp_path, "read", records, **reading, doc_to_target="q")
    (result,) = mlxq.evaluate(
        out, source, windows=1, tasks=["choose,write", read], include_path=tmp_path, save=True
    )

    scores = {score["task"]: score for score in result["tasks"]}
    right = [best(ours, record["q"]) == record["best"] for record in records]
    assert (scores["choose"]["source_score"], scores["choose"]["questions"]) == (1, 12) and 0 < sum(
        right
    ) < 12
    assert scores["choose"]["score"] == pytest.approx(np.mean(right))
    assert scores["choose"]["stderr"] == pytest.approx(np.std(right, ddof=1) / 12**0.5)
    same = np.mean([our_text(record["q"]) == record["text"] for record in records])
    assert (scores["write"]["source_score"], scores["write"]["score"]) == pytest.approx((1, same))
    bits = -sum(ours("<|end|>", q) for q in QUESTIONS) / sum(map(len, QUESTIONS)) / np.log(2)
    assert scores["read"]["score"] == pytest.approx(bits, rel=1e-4)
    assert f"| 12 | 1.000 ± 0.000 | {np.mean(right):.3f} ± " in (out / "README.md").read_text()


def test_the_command_takes_examples_a_limit_and_a_task_file_as_windows_saves_it(models, tmp_path):
    records = [{"q": q, "best": 0} for q in QUESTIONS]
    task = write_task(
        tmp_path, "mine", records, output_type="multiple_choice", doc_to_choice=CHOICES, doc_to_target="best"
    )
    task.write_text(task.read_text(), "utf-8-sig", newline="\r\n")
    flags = ["--windows", 1, "--tasks", task, "--limit", 3, "--num-fewshot", 2, "--apply-chat-template"]
    result = CliRunner().invoke(main, list(map(str, ["eval", models[1], "--source", models[0], *flags])))
    assert ["mine", "acc", "2,", "chat", "3"] in [line.split()[:5] for line in result.stdout.splitlines()]


def test_a_task_that_writes_needs_room_for_the_source(models, tmp_path):
    task = write_task(tmp_path, "write", [{"q": "?"}], output_type="generate_until", doc_to_target="a")
    with pytest.raises(mlxq.MlxqError, match="In write the model writes"):
        mlxq.evaluate(models[1], models[0], tasks=task, max_memory="400kB")


def test_a_faulty_task_stops_before_any_model_runs(models, tmp_path):
    task = write_task(tmp_path, "faulty", [{"question": "?"}], output_type="loglikelihood", doc_to_target="a")
    for tasks, message in ((task, "'q' is undefined"), (tmp_path / "none.yaml", "no such file")):
        with pytest.raises(mlxq.MlxqError, match=message):
            mlxq.evaluate(models[1], models[0], tasks=tasks, progress=lambda *_: pytest.fail("A model ran."))
