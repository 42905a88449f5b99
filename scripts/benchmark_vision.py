"""SmolVLM on drawn pictures, run by stock mlx-vlm: does each folder still see what its source sees?

Pictures go in as one tile, and weights are dequantized to float32, since a CPU would otherwise take hours.
"""

import argparse
import itertools
import json
import random
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_vlm
from measuring import check, local_copy
from mlx_lm.utils import dequantize_model
from PIL import Image, ImageDraw

import mlxq
from mlxq.device.kernels import cpu_kernels

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
SHAPES = ("circle", "square", "triangle")
QUESTION = "Describe the shape in this picture and its color."
SIDE = 512


def one_shape(colour: str, shape: str, rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    circle = (rng.randint(200, 312), rng.randint(200, 312), rng.randint(120, 190))
    if shape == "circle":
        ImageDraw.Draw(image).circle(circle[:2], circle[2], colour)
    else:
        ImageDraw.Draw(image).regular_polygon(circle, 4 if shape == "square" else 3, fill=colour)
    return image


def scene(rng: random.Random) -> Image.Image:
    """A picture to calibrate on, unlike those that are scored: lines, blobs and numbers on a gradient."""

    def colour() -> tuple[int, int, int]:
        return rng.randrange(256), rng.randrange(256), rng.randrange(256)

    def points(count: int) -> list[tuple[int, int]]:
        return [(rng.randrange(SIDE), rng.randrange(SIDE)) for _ in range(count)]

    ends = (Image.new("RGB", (SIDE, SIDE), colour()) for _ in range(2))
    image = Image.composite(*ends, Image.linear_gradient("L").resize((SIDE, SIDE)))  # type: ignore[call-arg]
    draw = ImageDraw.Draw(image)
    for _ in range(rng.randint(1, 4)):
        draw.polygon(points(6), colour())
        draw.line(points(3), colour(), rng.randint(2, 12))
        draw.text(points(1)[0], str(rng.randrange(10_000)), colour(), font_size=rng.randint(24, 96))
    return image


def one_tile_copy(folder: Path) -> Path:
    shutil.copytree(local_copy(MODEL), folder, dirs_exist_ok=True)
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_image_splitting": False}))
    return folder


@dataclass
class Sight:
    """What a model made of one picture."""

    reply: str
    tokens: mx.array
    """The prompt and the source's reply."""
    features: mx.array
    logprobs: mx.array


def look(folder: Path, pictures: list[Any], source: list[Sight] | None, same_tower: bool) -> list[Sight]:
    model, processor = mlx_vlm.load(str(folder))
    dequantize_model(model).set_dtype(mx.float32)
    prompt: Any = mlx_vlm.apply_chat_template(processor, model.config, QUESTION, num_images=1)
    sights = []
    for i, picture in enumerate(pictures):
        inputs = mlx_vlm.prepare_inputs(processor, [picture], prompts=prompt)
        tokens, pixels = inputs["input_ids"], inputs["pixel_values"]
        if source and same_tower:
            features = source[i].features
        else:
            places = [
                p for p, token in enumerate(tokens[0].tolist()) if token == model.config.image_token_index
            ]
            features = model.get_input_embeddings(tokens, pixels).inputs_embeds[0, mx.array(places)]
        reply = mlx_vlm.generate(
            model, processor, prompt, [picture], max_tokens=24, temperature=0, cached_image_features=features
        )
        tokens = source[i].tokens if source else mx.concatenate([tokens, mx.array([reply.token_ids])], axis=1)
        logits = model(tokens, pixels, cached_image_features=features).logits[0, :-1]
        sights.append(Sight(reply.text, tokens, features, nn.log_softmax(logits)))
        mx.eval(features, sights[-1].logprobs)
    return sights


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the pictures and models go; a rerun reuses them")
    parser.add_argument("--tower-bits", type=int, help="quantize the tower too")
    parser.add_argument("--images", type=int, default=16, help="how many pictures to calibrate on")
    parser.add_argument("--calibration-tokens", type=int)
    arguments = parser.parse_args()
    root, rng = arguments.folder, random.Random(0)
    source = one_tile_copy(root / "source")
    kinds = list(itertools.product(COLOURS, SHAPES))
    pictures = [one_shape(*kind, rng) for kind in kinds]
    scenes = [root / f"scene-{i}.png" for i in range(arguments.images)]
    for file in scenes:
        scene(rng).save(file)

    recipe = json.loads(mlxq.recipes()["4bit"])
    recipe |= {"@vision": arguments.tower_bits} if arguments.tower_bits else {}
    tokens = {"calibration_tokens": arguments.calibration_tokens}
    runs = {"plain": {"method": "rtn"}, "text": tokens}
    runs |= {"text and images": tokens | {"calibration": scenes}} if scenes else {}
    folders = {name: root / f"{name} {arguments.tower_bits or 16}".replace(" ", "-") for name in runs}
    for name, options in runs.items():
        mlxq.quantize(source, recipe, folders[name], force=False, **options)

    kl = {}
    print(f"{'':18}{'named':>8}{'KL, all positions':>20}{'after the picture':>20}")
    with cpu_kernels():
        truth = look(source, pictures, None, False)
        for name, folder in {"source": source, **folders}.items():
            sights = truth if folder == source else look(folder, pictures, truth, not arguments.tower_bits)
            named = sum(
                all(w in s.reply.lower() for w in kind) for kind, s in zip(kinds, sights, strict=True)
            )
            each = [
                (mx.exp(a.logprobs) * (a.logprobs - b.logprobs)).sum(-1)
                for a, b in zip(truth, sights, strict=True)
            ]
            skipped = len(truth[0].features) + 5  # the turn's opening, and the marks around the picture
            whole, kl[name] = (mx.concatenate([row[n:] for row in each]).mean().item() for n in (0, skipped))
            print(f"{name:18}{named:5}/{len(kinds)}{whole:20.4f}{kl[name]:20.4f}", flush=True)
    return check(
        {f"KL over plain rounding's, {name}": (kl[name] / kl["plain"], 0.5) for name in list(runs)[1:]}
    )


if __name__ == "__main__":
    sys.exit(main())
