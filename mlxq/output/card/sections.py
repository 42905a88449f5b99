"""The part of the model card that mlxq writes, from a folder's report."""

import json
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from mlxq.grid import Grid
from mlxq.output.card.exports import export_runtimes, export_usage, format_name
from mlxq.output.card.markdown import code, python, shell, table, text
from mlxq.output.card.parts import parts_section, vlm_usage
from mlxq.output.card.quality import family_section, quality_section, quick_quality_section
from mlxq.output.card.runtimes import runtime_rows
from mlxq.output.report import RECIPE, REPORT, DistillationReport, MemoryReport, Report
from mlxq.recipe.fold import fold_paths, join_siblings, name_paths
from mlxq.source.architecture import needs_vlm

IMAGE = "mlxq-bits.png"

_METHODS = {
    "rtn": "plain rounding",
    "calibrated": "calibrated rounding",
    "tuned": "calibrated rounding, guided by gradients",
    "distilled": "distillation, after calibrated rounding",
}
_TEXTS = {
    "bundled": "mlxq's bundled, model-written text",
    "self": "text that the model wrote itself",
    "files": "the publisher's own text",
}

Json = Mapping[str, Any]


def _size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _distillation(record: DistillationReport) -> str:
    rates = ", ".join(f"{rate:g} for {text(name)}" for name, rate in record["rates"].items())
    return (
        f"It was trained against its source on {record['tokens']:,} tokens, of which it wrote "
        f"{record['written_tokens']:,} itself, by RMSprop at relative rates of {rates}. On "
        f"{record['held_out_tokens']:,} held-out tokens, its KL went from {record['kl_before']:.4f} to "
        f"{record['kl_after']:.4f}." + " Training diverged, and ended early." * record["diverged"]
    )


def _macs(memory: MemoryReport) -> Iterator[str]:
    if memory["mac"]:
        yield (
            f"It fits a Mac with **{memory['mac']} GB** or more: with {memory['context']:,} tokens of "
            f"context it takes about {_size(memory['total'])}. That is computed from its shapes."
        )
    if on_disk := memory.get("on_disk"):
        yield "On a smaller Mac, mlxq runs it with its experts on disk. These figures are predictions."
        rows = [[f"Under {on_disk[0]['mac']} GB", "No", "", ""]]
        rows += [
            [f"{m['mac']} GB", "With mlxq", f"{m['resident_experts']:.0%}", _size(m["read_per_token"])]
            for m in on_disk
        ]
        rows += [[f"{memory['mac']} GB or more", "Whole", "All", "None"]] if memory["mac"] else []
        yield table(["Mac", "Runs it?", "Experts in memory", "Reads for a token"], rows)


def _overview(report: Report, recipe: Json) -> Iterator[str]:
    source, calibration = report["source"], report["calibration"]
    form = format_name(report)
    yield f"# {text(source['name'].rpartition('/')[2])} for {form}, {report['bits_per_weight']:.2f} bits"
    origin = code(source["name"])
    if source["repo"]:
        origin = f"[{text(source['repo'])}](https://huggingface.co/{quote(source['repo'])})"
    if source["revision"]:
        origin += f" at {code(source['revision'][:12])}"
    method = _METHODS.get(report["method"]) or code(report["method"])
    solvers = Counter(module["solver"] for module in report["modules"].values())
    if solvers and solvers.keys() <= {"exact", "carried"}:
        method = "repacked, with no rounding"
    elif report["method"] == "tuned" and solvers["calibrated"]:
        method += f" in {solvers['tuned']} of {solvers['tuned'] + solvers['calibrated']} modules"
    if calibration:
        method += f", on {calibration['tokens']:,} tokens of {_TEXTS.get(calibration['text'], 'text')}"
        method += f" and {calibration['images']:,} images" if calibration.get("images") else ""
    yield f"This is {origin}, quantized with mlxq into an ordinary {form} checkpoint."
    row = [_size(report["bytes"]), f"{report['bits_per_weight']:.3f}", f"{report['parameters']:,}", method]
    yield table(["Size", "Bits a weight", "Weights", "Method"], [row])
    if memory := report.get("memory"):
        yield from _macs(memory)
    if len(licences := source.get("licenses", [])) > 1:
        yield f"Its base is under {code(licences[0])} and its adapter under {code(licences[1])}. Both apply."
    if distillation := report.get("distillation"):
        yield _distillation(distillation)
    if description := recipe.get("$description"):
        yield f"Recipe: {text(description)}"
    if dropped := report["dropped"]:
        yield f"Left out of the source's tensors: {code(name_paths(dropped))}. `{REPORT}` says why."


def _usage(report: Report, config: Json, repo: str | None, flags: str) -> Iterator[str]:
    model = shlex.quote(repo or ".")
    yield "## Run it"
    if not repo:
        yield "In this folder:"
    if needs_vlm(dict(config)):
        yield vlm_usage(report, repo, flags)
    else:
        yield shell(
            "pip install mlx-lm", f'mlx_lm.generate --model {model}{flags} --prompt "Why is the sky blue?"'
        )
        trust = ", trust_remote_code=True" * bool(flags)
        yield python(
            "from mlx_lm import generate, load",
            "",
            f"model, tokenizer = load({json.dumps(repo or '.')}{trust})",
            'prompt = "Why is the sky blue?"',
            "if tokenizer.has_chat_template:",
            '    messages = [{"role": "user", "content": prompt}]',
            "    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)",
            "print(generate(model, tokenizer, prompt))",
        )
    for fault in report.get("stock_faults", ()):
        yield f"**Stock mlx-lm {text(fault)}.** That changes the logits. mlxq does not do it."
    commands = (code(f"mlxq {command} {model}{flags}") for command in ("generate", "chat", "serve"))
    yield f"mlxq runs it too, and is much faster on a Linux CPU: {', '.join(commands)}."


def _recipe(report: Report) -> Iterator[str]:
    modules: dict[str, Json] = {**report["modules"], **report["kept"]}
    groups: dict[tuple[int, str, bool], list[str]] = defaultdict(list)
    for path, m in sorted(modules.items()):
        if "bits" in m:
            groups[m["bits"], str(Grid(m["bits"], m["group_size"], m["mode"])), m["lossless"]].append(path)
        else:
            groups[16, "as is", True].append(path)
    rows = []
    for (_, form, lossless), paths in sorted(groups.items()):
        share = sum(math.prod(modules[path]["shape"]) for path in paths) / report["parameters"]
        keys = "<br>".join(map(code, join_siblings(fold_paths(paths, modules))))
        size = _size(sum(modules[path]["bytes"] for path in paths))
        rows.append([keys, text(form), "yes" if lossless else "no", f"{share:.1%}", size])
    exact = sum(module["lossless"] for module in report["modules"].values())
    yield "## Recipe"
    yield f"![Bits by layer and module]({IMAGE})"
    yield table(["Modules", "Format", "Lossless", "Weights", "Size"], rows)
    yield (
        "`N` is any index, and `g64` a group size of 64. Lossless means that dequantization gives back "
        f"every value of the source; it holds for {exact or 'none'} of the {len(report['modules'])} "
        "quantized modules."
    )
    if fallbacks := report["fallbacks"]:
        yield f"Rounded by a simpler method: {code(name_paths(fallbacks, modules))}. `{REPORT}` says why."


def _rebuilding(report: Report, repo: str | None, flags: str) -> Iterator[str]:
    source, own_text = report["source"], (report["calibration"] or {}).get("text") == "files"
    command = f"mlxq quantize {'' if source['repo'] else 'SOURCE '}--recipe {RECIPE}"
    if export := report.get("export"):
        command = f"{command.replace('quantize', 'export', 1)} --format {export['format']} -o rebuilt"
    command += " --text-only" if report.get("text_only") else ""
    images = (report["calibration"] or {}).get("images")
    command += " --calibration IMAGES" if images else ""
    fetch = [f"hf download {shlex.quote(repo)} {RECIPE} --local-dir ."] if repo else []
    versions = ", ".join(code(f"{name} {version}") for name, version in sorted(report["versions"].items()))
    yield "## Rebuild it"
    yield shell(*fetch, command + (" --calibration FILE" if own_text else "") + flags)
    notes = [] if source["repo"] else [f"`SOURCE` is the folder {code(source['name'])}."]
    if own_text:
        notes.append("`FILE` is the calibration text, which is not included.")
    if images:
        notes.append("`IMAGES` is a folder of the calibration images, which are not included.")
    notes.append(f"It was made with {versions}; other versions or hardware may round differently.")
    yield " ".join([*notes, f"In a copy, `mlxq verify .` checks the files against `{REPORT}`."])


def card_body(
    report: Report, config: Json, recipe: Json, evaluation: Json | None, family: Json | None, repo: str | None
) -> str:
    """`repo` is where the folder is published; without it, commands are for the folder itself."""
    flags = " --trust-remote-code" if config.get("model_file") else ""
    if "export" in report:
        usage, runtimes = [*export_usage(report, repo, flags)], export_runtimes(report)
    else:
        usage = [*_usage(report, config, repo, flags), *parts_section(report, config, repo, flags)]
        runtimes = runtime_rows(report, config)
    parts = [
        *_overview(report, recipe),
        *usage,
        *(quality_section(evaluation) if evaluation else quick_quality_section(report.get("quality"))),
        *(family_section(family) if family else ()),
        *_recipe(report),
        "## Runtimes",
        table(["Runtime", "Loads it?", "How that is known"], runtimes),
        *_rebuilding(report, repo, flags),
    ]
    return "\n\n".join(parts)
