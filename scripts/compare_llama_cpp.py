"""KL against size for mlxq's folders, plain MLX rounding, and llama.cpp's k-quants and i-quants.

    python scripts/compare_llama_cpp.py FOLDER... --text wikitext2-test.txt --llama-cpp SOURCE --work DIR

llama.cpp's importance matrix is made from the very text that mlxq calibrates on, and it chooses its own
embedding. Each file is run by its own runner, and compared with the source in transformers, in float32.
Whatever is finished stays in `--work`, and is not made again. docs/benchmarks.md says how to build llama.cpp.
"""

import argparse
import difflib
import heapq
import json
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measuring import MOE, local_copy

WINDOW = 512
GGUF_TYPES = {"k-quants": ("Q2_K", "Q3_K_S", "Q4_K_S"), "i-quants": ("IQ2_M", "IQ3_XXS")}
PLAIN_BITS = (2, 3, 4)
COLOURS = {"mlxq": "#005faf", "k-quants": "#d78700", "i-quants": "#af3a00", "plain MLX rounding": "#999999"}

Logits = Callable[[list[int]], np.ndarray]


def made(path: Path, command: Callable[[Path], list[object]]) -> Path:
    """Run the command that writes `path`, unless that is there."""
    if not path.exists():
        unfinished = path.with_name(f"unfinished-{path.name}")
        subprocess.run(list(map(str, command(unfinished))), check=True, stdout=sys.stderr)
        unfinished.rename(path)
    return path


def held_out(tokenizer: Any, prose: Path) -> list[list[int]]:
    """Six windows spread over the prose, and two over some of Python's own source."""
    code = "".join(Path(str(module.__file__)).read_text() for module in (argparse, difflib, textwrap, heapq))
    windows = []
    for text, count in ((prose.read_text(), 6), (code, 2)):
        ids = tokenizer.encode(text)
        starts = WINDOW * np.linspace(0, len(ids) // WINDOW - 1, count).astype(int)
        windows += [ids[start : start + WINDOW] for start in starts]
    return windows


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def in_transformers(folder: Path) -> Logits:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return lambda window: model(torch.tensor([window])).logits[0].numpy()


def in_mlx(folder: Path) -> Logits:
    import mlx.core as mx

    from mlxq.device.inference import prepare
    from mlxq.progress import silent
    from mlxq.source.opening import open_model

    prepare(model := open_model(folder, None, False).lazy.load(), silent)
    return lambda window: np.array(model(mx.array([window]))[0].astype(mx.float32))


def in_llama_cpp(file: Path) -> Logits:
    from llama_cpp import Llama

    model = Llama(str(file), n_ctx=WINDOW, logits_all=True, verbose=False)

    def logits(window: list[int]) -> np.ndarray:
        model.reset()
        model.eval(window)
        return np.array(model.scores[: len(window)])

    return logits


def calibration_text(source: Path) -> tuple[str, int]:
    """What `mlxq quantize` calibrates this model on, and the model's count of weights."""
    from mlxq.corpus import calibration
    from mlxq.source.checkpoint import Source
    from mlxq.source.survey import read_layout

    layout = read_layout(model := Source(source))
    text = calibration.calibration_text(
        model, (), None, {}, default=calibration.default_tokens(layout, model.config)
    )
    assert text.given is not None
    return model.tokenizer.decode(text.given.flatten().tolist()), layout.size


def candidates(options: argparse.Namespace, source: Path, text: str) -> Iterator[tuple[str, str, Path]]:
    """The family, label and file or folder of each model to score."""
    work, programs = options.work, options.programs or options.llama_cpp / "build/bin"
    for folder in options.folders:
        yield "mlxq", folder.name, folder
    converter = options.llama_cpp / "convert_hf_to_gguf.py"
    whole = made(work / "source.gguf", lambda out: [sys.executable, converter, source, "--outfile", out])
    (file := work / "calibration.txt").write_text(text)
    measure = [
        programs / "llama-imatrix",
        "-m",
        whole,
        "-f",
        file,
        "-c",
        WINDOW,
        "--parse-special",
        "--no-ppl",
    ]
    matrix = made(work / "imatrix.gguf", lambda out: [*measure, "-o", out])
    quantize = [programs / "llama-quantize", "--imatrix", matrix, whole]
    for family, kinds in GGUF_TYPES.items():
        for kind in kinds:
            yield family, kind, made(work / f"{kind}.gguf", partial(lambda k, out: [*quantize, out, k], kind))
    # mlx_lm.convert keeps some of Granite's projections at 8 bits, which looks worse for the size.
    convert = [sys.executable, "-m", "mlxq", "quantize", source, "--method", "rtn", "--bits"]
    for bits in PLAIN_BITS:
        command = partial(lambda b, out: [*convert, b, "-o", out], bits)
        yield "plain MLX rounding", f"{bits} bits", made(work / f"plain-{bits}", command)


def tensor_bytes(path: Path) -> int:
    """The size of the weights alone, without a GGUF file's tokenizer."""
    if path.is_dir():
        import mlx.core as mx

        return sum(w.nbytes for file in path.glob("*.safetensors") for w in mx.load(str(file)).values())  # type: ignore[union-attr]
    from gguf import GGUFReader

    return sum(int(tensor.n_bytes) for tensor in GGUFReader(path).tensors)


def plot(rows: list[dict[str, Any]], title: str, file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    for family, colour in COLOURS.items():
        points = sorted((row["bits"], row["kl"], row["label"]) for row in rows if row["family"] == family)
        name = f"llama.cpp, {family}" if family in GGUF_TYPES else family
        axes.plot([p[0] for p in points], [p[1] for p in points], "o-", color=colour, label=name)
        for bits, kl, label in points:
            left = (-6, -3) if bits == points[0][0] else (4, -14)
            side = {"xytext": left, "ha": "right"} if family == "mlxq" else {"xytext": (5, 4)}
            axes.annotate(label, (bits, kl), textcoords="offset points", fontsize=8, color=colour, **side)  # type: ignore[arg-type]
    axes.set(yscale="log", xlabel="Bits a weight", ylabel="KL from the source (nats a token)")
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title(f"{title}: lower left is better", loc="left")
    axes.margins(0.19, 0.08)
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="*", help="what mlxq made of the model")
    parser.add_argument("--model", default=MOE)
    parser.add_argument("--text", type=Path, required=True, help="prose to score on")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="llama.cpp's source")
    parser.add_argument("--programs", type=Path, help="its programs, if they are not in build/bin there")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    sys.path.append(str(options.llama_cpp / "gguf-py"))
    from transformers import AutoTokenizer

    options.work.mkdir(exist_ok=True)
    source = local_copy(options.model)
    windows = held_out(AutoTokenizer.from_pretrained(source), options.text)
    text, weights = calibration_text(source)

    if not (file := options.work / f"{options.text.stem}.npy").exists():
        logits = in_transformers(source)
        np.save(file, np.stack([log_probabilities(logits(window)) for window in windows]))
    reference = np.load(file, mmap_mode="r")

    rows = []
    for family, label, path in candidates(options, source, text):
        if not (file := options.work / f"{family}, {label}, {options.text.stem}.json").exists():
            logits = in_mlx(path) if path.is_dir() else in_llama_cpp(path)
            pairs = ((p, log_probabilities(logits(w))) for w, p in zip(windows, reference, strict=True))
            scores = [((np.exp(p) * (p - q)).sum(-1), p.argmax(-1) == q.argmax(-1)) for p, q in pairs]
            kl, top1 = np.mean(scores, axis=(0, 2)).tolist()
            file.write_text(json.dumps({"bits": 8 * tensor_bytes(path) / weights, "kl": kl, "top1": top1}))
        rows.append(row := {"family": family, "label": label} | json.loads(file.read_text()))
        print("| {family} | {label} | {bits:.3f} | {kl:.3f} | {top1:.1%} |".format(**row), flush=True)
    if options.plot:
        plot(rows, options.model.rpartition("/")[2], options.plot)


if __name__ == "__main__":
    main()
