"""Peak memory of `mlxq eval` on small random models: with a huge vocabulary, and with a long window."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import check, measure
from published import sizes, write_tokenizer

CASES = {
    "250,000 words": (250_000, []),
    "a window of 32,768 tokens": (320, ["--context", "32768", "--windows", "1"]),
}


def write_model(folder: Path, words: int) -> None:
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.models.llama import Model, ModelArgs

    import mlxq

    config = sizes(2, 64, 256, 2, 1) | {"model_type": "llama", "vocab_size": words, "rms_norm_eps": 1e-5}
    config |= {"max_position_embeddings": 32768, "tie_word_embeddings": False}
    mx.random.seed(0)
    model = Model(ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    (source := folder / "source").mkdir(parents=True)
    mx.save_safetensors(str(source / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (source / "config.json").write_text(json.dumps(config))
    write_tokenizer(source)
    mlxq.quantize(source, "4bit", folder / "4bit", method="rtn")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", nargs=2, help=argparse.SUPPRESS)
    if given := parser.parse_args().write:
        write_model(Path(given[0]), int(given[1]))
        return 0
    peaks = {}
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text.txt")).write_text(" ".join(map(str, range(10_000))))
        for name, (words, flags) in CASES.items():
            folder = Path(scratch, str(words))
            subprocess.run([sys.executable, __file__, "--write", folder, str(words)], check=True)
            command = "-m", "mlxq", "eval", folder / "4bit", "--source", folder / "source", "--text", text
            peaks[f"GB, {name}"] = (measure(name, *command, *flags).megabytes / 1000, 1.2)
    return check(peaks)


if __name__ == "__main__":
    sys.exit(main())
