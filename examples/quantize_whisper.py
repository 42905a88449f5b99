"""Quantize openai/whisper-tiny with `mlxq.quantize_module`, into a folder that mlx-audio loads.

    pip install mlx-audio
    python examples/quantize_whisper.py whisper-4bit a.wav b.wav

Each recording is at most 30 seconds of English, with its transcript beside it, as in a.txt.
With no recordings, the program espeak-ng reads out some of the text that comes with mlxq.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import textwrap
from importlib.resources import files
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from huggingface_hub import hf_hub_download, model_info
from mlx_audio.stt.models.whisper.audio import log_mel_spectrogram, pad_or_trim
from mlx_audio.stt.utils import load_audio, load_model

import mlxq

MODEL = "openai/whisper-tiny"
VOICES = ("en-us", "en-gb+f3", "en-us+f2", "en-gb-scotland", "en-029+m3")

Batch = tuple[mx.array, mx.array]


def download() -> Path:
    names = [file.rfilename for file in model_info(MODEL).siblings or ()]
    paths = [
        hf_hub_download(MODEL, name) for name in names if name.endswith((".json", ".safetensors", ".txt"))
    ]
    return Path(paths[0]).parent


def speak(folder: Path, count: int) -> list[Path]:
    """Make `count` recordings, with their transcripts."""
    if not shutil.which("espeak-ng"):
        raise SystemExit("Give some recordings, or install espeak-ng with apt or brew to have them made.")
    documents = files("mlxq").joinpath("corpus/text/prose.jsonl").read_text("utf-8").splitlines()
    recordings = [folder / f"{i}.wav" for i in range(count)]
    for i, file in enumerate(recordings):
        text = textwrap.shorten(json.loads(documents[i])["text"], 400, placeholder=".")
        file.with_suffix(".txt").write_text(text, "utf-8")
        voice = "-v", VOICES[i % len(VOICES)], "-s", "185"
        subprocess.run(["espeak-ng", *voice, "-f", file.with_suffix(".txt"), "-w", file], check=True)
    return recordings


def make_batch(model: nn.Module, recording: Path) -> Batch:
    """The encoder's spectrogram, and the tokens that the decoder reads as it writes the transcript."""
    tokenizer = model.get_tokenizer("en")
    text = " " + recording.with_suffix(".txt").read_text("utf-8-sig").strip()
    tokens = [*tokenizer.sot_sequence_including_notimestamps, *tokenizer.encode(text)]
    mel = log_mel_spectrogram(pad_or_trim(load_audio(str(recording))), model.dims.n_mels)
    return mel[None], mx.array([tokens])


def forward(model: nn.Module, batch: Batch) -> mx.array:
    return model(*batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path, nargs="?", default=Path("whisper-4bit"), help="a new folder")
    parser.add_argument("recordings", type=Path, nargs="*")
    parser.add_argument("--recipe", default="4bit")
    arguments = parser.parse_args()
    if (output := arguments.output).exists():
        parser.error(f"{output} exists. Name a new folder.")

    source = download()
    model = load_model(source, model_type="whisper")
    with tempfile.TemporaryDirectory() as scratch:
        batches = [make_batch(model, file) for file in arguments.recordings or speak(Path(scratch), 12)]
    report = mlxq.quantize_module(model, arguments.recipe, batches, forward=forward)

    shutil.copytree(source, output, ignore=shutil.ignore_patterns("model*", "pytorch*", "flax*", "tf_*"))
    model.save_weights(str(output / "model.safetensors"))
    grids = {path: {key: m[key] for key in ("group_size", "bits", "mode")} for path, m in report.items()}
    config = json.loads((source / "config.json").read_text())
    config["quantization"] = next(iter(grids.values())) | grids
    (output / "config.json").write_text(json.dumps(config, indent=2))
    print(f"{report}\nTry it: mlx_audio.stt.generate --model {output} --audio a.wav --output-path a")


if __name__ == "__main__":
    main()
