"""Run every command and method under Metal's rules, on small random models. Exits with 1 on any finding.

python tests/metal/check_commands.py [MODEL ...]
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch
from urllib.request import Request, urlopen

sys.path.insert(1, str(Path(__file__).parents[1]))

import metal_rules

# isort: split

import mlx.core as mx
import mlx.nn as nn
from foreign_checkpoints import fp8, gptq, make_pair
from models import make_model
from on_disk import slots_for
from standin_hub import standin_hub

import mlxq
from mlxq.cli import main

SCRATCH = tempfile.TemporaryDirectory()
LOG = Path(SCRATCH.name, "findings.jsonl")
"""Where other processes leave their findings."""

FUSED = {"head_dim": 64, "max_position_embeddings": 64}
MODELS = {
    "dense": lambda root: make_model(root / "source", "llama", **FUSED),
    "moe": lambda root: make_model(root / "source", "qwen3_moe", shards=2, **FUSED),
    "gpt-oss": lambda root: make_model(root / "source", "gpt_oss", **FUSED),
    "gated-delta": lambda root: make_model(root / "source", "qwen3_next", **FUSED),
}
FOREIGN = {
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": 32}, lambda rng, _, shape: gptq(rng, shape)),
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
        lambda rng, _, shape: fp8(rng, shape, (32, 32)),
    ),
}
FEW = ["--calibration-tokens", "128"]
DISTILLED = ["--method", "distilled", "--distil-tokens", "64", *FEW]


def run(*arguments):
    print("mlxq", *arguments, flush=True)
    main(list(map(str, arguments)), standalone_mode=False)


def serve(folder):
    def ask(url):
        body = json.dumps({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}).encode()
        try:
            with urlopen(
                Request(f"{url}/chat/completions", body, {"Content-Type": "application/json"})
            ) as reply:
                answers.append(json.load(reply))
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    answers = []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with suppress(KeyboardInterrupt):
        mlxq.serve(folder, port=0, on_ready=lambda url: threading.Thread(target=ask, args=[url]).start())
    assert answers[0]["choices"]


def publish(folder):
    with standin_hub() as hub:
        log = {"METAL_RULES_LOG": str(LOG)}
        command = [sys.executable, metal_rules.__file__, "publish", folder, "me/tiny"]
        subprocess.run(command, env=hub.environment(folder.with_name("hub")) | log, check=True)


def use(folder):
    run("generate", folder, "--prompt", "hi", "--max-tokens", 3)
    mlxq.chat(folder, max_tokens=3).say("hi")


def check_model(source):
    run("plan", source, "--fit", "16GB")
    for method in ("rtn", "calibrated", "tuned"):
        run("quantize", source, "--bits", 3, "--method", method, "-o", method, *FEW)
    run("quantize", source, "--bits", 3, "-o", "distilled", *DISTILLED)
    run("quantize", source, "--bits", 3, "-o", "auto", "--method", "auto", "--distil-tokens", 64, *FEW)
    run("quantize", source, "--bits", 4, "-o", "self", "--calibration", "self", *FEW)
    run("search", source, "--target-bits", 5, "-o", "found.json", *FEW)
    run("ladder", source, "--target-bits", "5", "--windows", 1, "-o", "ladder", *FEW)
    run("verify", "calibrated", "--source", source)
    run("eval", "calibrated", "--source", source, "--windows", 2, "--save")
    run("quantize", "calibrated", "--bits", 2, "--method", "rtn", "-o", "again")
    run("export", source, "--format", "tq4_1s", "-o", "tq")
    run("export", source, "--format", "int8", "-o", "int8")
    with patch("mlxq.exporting.gptq_sink.require_loader"):  # none takes gpt-oss
        run("export", source, "--format", "gptq", "--bits", 4, "-o", "exported", *FEW)
    run("verify", "exported")
    run("inspect", "exported")
    for folder in (source, "calibrated", "tq", "exported"):
        use(folder)
    serve("calibrated")
    Path("schema.json").write_text('{"type": "boolean"}')
    run("generate", "calibrated", "--prompt", "hi", "--max-tokens", 6, "--json-schema", "schema.json")
    if mlxq.plan(source, "4bit").layout.has_experts:
        with slots_for(0.3):
            use("calibrated")
            serve("calibrated")


def check_foreign(root):
    for name, (settings, encode) in FOREIGN.items():
        source, *_ = make_pair(root / name, settings, encode, "qwen3_moe", **FUSED)
        use(source)
        run("quantize", source, "--bits", 4, "-o", f"from-{name}", *FEW)
        run("verify", f"from-{name}", "--source", source)
        run("eval", f"from-{name}", source, "--source", source, "--windows", 1)
    run(
        "quantize",
        make_model(root / "half", dtype=mx.float16),
        "--bits",
        8,
        "--method",
        "rtn",
        "-o",
        "halves",
    )
    publish(root / "from-gptq")
    layers = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1))
    mlxq.quantize_module(layers, {"*": {"bits": 3, "group_size": 32}}, [mx.random.normal((99, 64))])


def check_ranks(root):
    from ports import two_free_ports

    source = MODELS["moe"](root)
    launch = [
        Path(sys.executable).with_name("mlx.launch"),
        "--backend",
        "ring",
        "--hosts",
        "127.0.0.1",
        "-n",
        2,
    ]
    launch += ["--env", f"METAL_RULES_LOG={LOG}", "--starting-port"]
    for command in (
        ["search", source, "--target-bits", 5, "-o", "found.json", *FEW],
        ["quantize", source, "--bits", 3, "-o", "shared", *DISTILLED],
        ["generate", make_model(root / "dense", "llama", **FUSED), "--prompt", "hi", "--max-tokens", 3],
    ):
        before = len(logged())
        words = [*launch, two_free_ports(), "--", sys.executable, metal_rules.__file__, *command]
        subprocess.run(list(map(str, words)), check=True, stdin=subprocess.DEVNULL)
        assert len(logged()) == before + 2, "a rank did not finish"
    assert Path("found.json").exists() and Path("shared").exists()


def logged():
    return [json.loads(line) for line in LOG.read_text().splitlines()]


def check(names):
    with SCRATCH as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        LOG.touch()
        for name in names or [*MODELS, "foreign", "ranks"]:
            (root := Path(scratch, name)).mkdir()
            os.chdir(root)
            others = {"foreign": check_foreign, "ranks": check_ranks}
            others[name](root) if name in others else check_model(MODELS[name](root))
        elsewhere = [(found["rule"], found["place"]) for entry in logged() for found in entry["findings"]]
    for rule, place in (findings := [*metal_rules.findings, *elsewhere]):
        print(f"FINDING {rule}: {place}")
    print(f"{len(findings)} findings under Metal's rules.")
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(check(sys.argv[1:]))
