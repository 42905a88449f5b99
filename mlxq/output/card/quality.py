"""Measured quality as tables, for the terminal and the card."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from mlxq.output.card.markdown import code, table, text
from mlxq.wording import size_text

FAMILY_PLOT = "mlxq-ladder.png"

_PLAIN = " Plain rounding is `mx.quantize` at the same size."

Json = Mapping[str, Any]


def _with_error(value: float | None, error: float | None, digits: int = 4) -> str:
    if value is None:
        return "none"
    return f"{value:.{digits}f}" + ("" if error is None else f" ± {error:.{digits}f}")


def position_rows(results: Sequence[Json]) -> list[list[str]]:
    """A row for each span of positions: the span, then each result's KL there."""
    return [
        [f"{spans[0]['start'] + 1:,} to {spans[0]['end']:,}"]
        + [_with_error(span["kl"], span["kl_stderr"]) for span in spans]
        for spans in zip(*(result["kl_by_position"] for result in results), strict=True)
    ]


def task_rows(results: Sequence[Json]) -> list[list[str]]:
    """A row for each metric: task, metric, shots, questions, the source's score, then each result's."""
    rows = []
    for scores in zip(*(result["tasks"] for result in results), strict=True):
        first = scores[0]
        shots = "" if first["shots"] is None else str(first["shots"])
        rows.append(
            [first["task"], first["metric"], shots + ", chat" * first["chat_template"]]
            + [f"{first['questions']:,}", _with_error(first["source_score"], first["source_stderr"], 3)]
            + [_with_error(score["score"], score["stderr"], 3) for score in scores]
        )
    return rows


def _scored_on(result: Json) -> str:
    words = "mlxq's bundled, model-written test text" if result["text"] == "bundled" else code(result["text"])
    return f"{result['tokens']:,} tokens of {words}"


def quick_quality_section(result: Json | None) -> Iterator[str]:
    """`result` is the check with which `quantize` ends."""
    if not result:
        return
    plain = result["kl"] if result["plain_kl"] is None else result["plain_kl"]
    yield "## Quality"
    yield (
        f"Against the source, on {_scored_on({'text': 'bundled', **result})}. KL is in nats."
        + (" This model is itself plainly rounded." if result["plain_kl"] is None else _PLAIN)
    )
    row = [f"{result['kl']:g}", f"{plain:g}", f"{result['top1']:.0%}"]
    yield table(["KL", "KL of plain rounding", "Same top token"], [row])


def quality_section(result: Json) -> Iterator[str]:
    """`result` is what `eval --save` stored."""
    figures = {
        "KL": _with_error(result["kl"], result["kl_stderr"]),
        **({"KL of plain rounding": f"{result['plain_kl']:.4f}"} if "plain_kl" in result else {}),
        "KL, 99th percentile": f"{result['kl_p99']:.3f}",
        "Same top token": f"{result['top1']:.1%}",
        "Perplexity": f"{result['perplexity']:.2f}",
        "Source's perplexity": f"{result['source_perplexity']:.2f}",
    }
    if result.get("router_agreement") is not None:
        figures["Same experts"] = f"{result['router_agreement']:.1%}"
    windows = f", in windows of {result['context']:,}" if "context" in result else ""
    yield "## Quality"
    yield (
        f"Against the source, by `mlxq eval` on {_scored_on(result)}{windows}. "
        "KL is in nats, and ± is one standard error." + _PLAIN * ("plain_kl" in result)
    )
    yield table(list(figures), [list(figures.values())])
    if (long := result.get("longest") or result).get("kl_by_position"):
        yield f"By position in windows of {long['context']:,} tokens, on {_scored_on(long)}:"
        yield table(["Position", "KL"], position_rows([long]))
    if result.get("tasks"):
        yield "Tasks of lm-evaluation-harness, with the same questions for both models:"
        rows = [[code(task), code(metric), *rest] for task, metric, *rest in task_rows([result])]
        yield table(["Task", "Metric", "Shots", "Questions", "Source", "This model"], rows)


def family_section(family: Json) -> Iterator[str]:
    """`family` has the `rungs` of a ladder, and which of them is `this` folder."""
    rungs = sorted(family["rungs"], key=lambda rung: rung["result"]["bytes"])
    compared = any(rung["plain"] for rung in rungs)
    rows = []
    for rung in rungs:
        result, plain, name = rung["result"], rung["plain"], text(rung["folder"])
        if rung["folder"] == family["this"]:
            name = f"**{name}** (this one)"
        elif rung["repo"]:
            name = f"[{name}](https://huggingface.co/{quote(rung['repo'])})"
        row = [name, text(rung["target"]), size_text(result["bytes"]), f"{result['bits_per_weight']:.2f}"]
        row += [_with_error(result["kl"], result["kl_stderr"]), f"{result['top1']:.1%}"]
        if compared:
            row.append(f"{plain['kl']:.4f} at {plain['bits_per_weight']:.2f} bits" if plain else "")
        rows.append(row)
    header = ["Model", "Made for", "Size", "Bits a weight", "KL", "Same top token"]
    yield "## Other sizes"
    yield f"Each is scored against the source on the same {_scored_on(rungs[0]['result'])}."
    yield table(header + ["KL of plain rounding"] * compared, rows)
    yield f"![KL against size]({FAMILY_PLOT})"
