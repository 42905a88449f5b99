"""Multimodal models through stock mlx-vlm, against what transformers computes."""

import re

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model as load_text_model
from models import make_model
from multimodal import FAMILIES, picture_inputs, save_smolvlm, save_with_transformers
from PIL import Image

import mlxq
from mlxq.methods import images as pictures

torch = pytest.importorskip("torch")
vlm = pytest.importorskip("mlx_vlm.utils")


def _error(ours, truth):
    """The median over positions of the relative error of the logits."""
    ours, truth = np.array(ours)[0], truth[0].numpy()
    return np.median(np.linalg.norm(ours - truth, axis=-1) / np.linalg.norm(truth, axis=-1))


def _values(arrays):
    return sorted((array.shape, bytes(array)) for array in arrays)


def _float32(model):
    model.set_dtype(mx.float32)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_an_output_loads_in_both_libraries_and_sees_what_its_source_does(tmp_path, monkeypatch, family):
    source, whole, out = tmp_path / "source", tmp_path / "whole", tmp_path / "out"
    truth, tensors = save_with_transformers(source, family), mx.load(str(source / "model.safetensors"))
    if family == "qwen3_5":  # mlx-lm takes an MTP head to mean that the norms are still to be shifted
        head = {"mtp.fc.weight": mx.ones((64, 128)), "mtp.norm.weight": mx.zeros(64)}
        mx.eval(tensors)
        mx.save_safetensors(str(source / "model.safetensors"), tensors | head, {"format": "pt"})
    inputs, tokens = picture_inputs(family), np.arange(10, 30)[None]
    given = {name: mx.array(array) for name, array in inputs.items()}
    monkeypatch.setattr(pictures, "_processor", lambda _: lambda image, question: given)
    options = {"calibration": _picture(tmp_path / "a.png"), "calibration_tokens": 64}
    report = mlxq.quantize(source, {"*": 8, "*.1.mlp.down_proj": 6}, whole, **options)
    assert {m["solver"] for m in report["modules"].values() if m["bits"] == 6} == {"calibrated"}
    towers = [a for n, a in tensors.items() if re.search("vis|audio|multi_modal", n) and ".head." not in n]
    kept = [a for n, a in mx.load(str(whole / "towers.safetensors")).items() if "lm_head" not in n]
    assert _values(kept) == _values(towers) and ("mtp" in report["parts"]) == (family == "qwen3_5")

    report = mlxq.quantize(whole, {"@vision": {"bits": 6, "group_size": 32}}, out, **options)
    assert {m["solver"] for m in report["modules"].values() if m["role"] == "vision"} == {"calibrated"}
    assert report["bytes"] == sum(
        a.nbytes
        for f in [*out.glob("*.safetensors"), *out.glob("mtp.weights")]
        for a in mx.load(str(f), format="safetensors").values()
    )

    with torch.no_grad():
        seeing = truth(**{name: torch.from_numpy(array) for name, array in inputs.items()}).logits
        reading = truth(torch.from_numpy(tokens)).logits
    assert _error(_float32(load_text_model(out)[0])(mx.array(tokens)), reading) < 0.06
    assert _error(_float32(vlm.load_model(out))(mask=None, **given).logits, seeing) < 0.06


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """The folder, and the model in transformers."""
    folder = tmp_path_factory.mktemp("smolvlm") / "source"
    return folder, save_smolvlm(folder)


@pytest.fixture(scope="module")
def output(smolvlm):
    mlxq.quantize(smolvlm[0], {"*": 8}, out := smolvlm[0].with_name("out"), method="rtn")
    return out


def _picture(path, seed=0):
    cells = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(cells).resize((64, 64)).save(path)
    return path


def test_a_model_that_only_mlx_vlm_has_answers_about_a_picture(smolvlm, output, tmp_path):
    from transformers import Idefics3Processor

    source, truth = smolvlm
    assert "reload with towers" in (audit := mlxq.verify(output, source)).checks and not audit.findings
    card = (output / "README.md").read_text()
    assert "mlx_vlm.generate" in card and "mlx_lm.generate" not in card and "Vision tower" in card

    processor, replies = Idefics3Processor.from_pretrained(source), []
    for seed in range(2):
        picture = _picture(tmp_path / f"{seed}.png", seed)
        replies.append(mlxq.generate(output, "?", image=picture, max_tokens=4, temp=0).tokens)
        inputs = processor(text="<|user|><image>?<|end|><|assistant|>", images=Image.open(picture))
        ids = torch.tensor([[*inputs["input_ids"][0], *replies[-1][:-1]]])
        with torch.no_grad():
            logits = truth(
                ids, pixel_values=torch.stack([*map(torch.as_tensor, inputs["pixel_values"])])
            ).logits[0, -4:]
        assert (logits.max(-1).values - logits[range(4), replies[-1]]).max() < 0.1
    assert replies[0] != replies[1]
    chat = mlxq.chat(output, image=picture, max_tokens=4, temp=0)
    assert chat.say("?").tokens == replies[1] and len(chat.say("And?").tokens) == 4


def test_images_that_cannot_be_used_are_refused_with_the_cause(smolvlm, output, tmp_path):
    picture = _picture(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes(picture.read_bytes()[:200])
    for name in ("cut.png", "absent.png"):
        with pytest.raises(mlxq.MlxqError, match=f"Cannot read the image .*{name}"):
            mlxq.generate(output, "?", image=tmp_path / name)
    mlxq.quantize(smolvlm[0], {"*": 8}, blind := tmp_path / "blind", method="rtn", text_only=True)
    assert mlxq.generate(blind, "?", max_tokens=2).tokens == mlxq.generate(output, "?", max_tokens=2).tokens
    for model in (blind, make_model(tmp_path / "llama")):
        with pytest.raises(mlxq.MlxqError, match="is a text-only model"):
            mlxq.generate(model, "?", image=picture)


def test_a_tower_that_mlx_vlm_does_not_know_is_kept_with_a_notice(tmp_path, notices):
    source, out = make_model(tmp_path / "source", "phi3", vision_config={"depth": 1}), tmp_path / "out"
    report = mlxq.quantize(source, "4bit", out, method="rtn")
    assert "kept as they are, but not tried, since mlx-vlm" in notices()
    assert report["dropped"] == {} and "mlx-vlm" not in report["versions"]
    assert mx.load(str(out / "towers.safetensors"))["visual.blocks.0.attn.qkv.weight"].shape == (8, 64)
    assert mlxq.verify(out, source).findings == []
    with pytest.raises(mlxq.MlxqError, match="mlx-vlm"):
        mlxq.generate(out, "?", image=_picture(tmp_path / "a.png"))


def _tower_and_logits(folder, images):
    """Through stock mlx-vlm."""
    model, processor = vlm.load(str(folder))
    inputs = [
        vlm.prepare_inputs(processor, [image], prompts="<|user|><image>Why?<|end|>") for image in images
    ]
    ids, pixels = (mx.concatenate([one[name] for one in inputs]) for name in ("input_ids", "pixel_values"))
    return _float32(model).get_input_embeddings(ids, pixels).inputs_embeds[:, 3:19], model(ids, pixels).logits


def test_images_calibrate_the_tower_and_the_language_model(smolvlm, tmp_path, notices):
    source, photos = smolvlm[0], tmp_path / "photos"
    photos.mkdir()
    for seed in range(12):
        _picture(photos / f"{seed}.PNG", seed)
    unseen = [Image.open(_picture(tmp_path / f"{seed}.png", seed)) for seed in range(20, 24)]
    recipe, errors, truth = {"*": 3, "@vision": 3}, {}, _tower_and_logits(source, unseen)
    for name, given in (("text", ()), ("images", photos)):
        report = mlxq.quantize(source, recipe, tmp_path / name, calibration=given, calibration_tokens=1024)
        found = zip(_tower_and_logits(tmp_path / name, unseen), truth, strict=True)
        errors[name] = np.array([mx.square(ours - right).sum().item() for ours, right in found])
    assert (errors["images"] < 0.6 * errors["text"]).all()
    assert "since calibration was given no images" in notices()
    assert 4 < report["calibration"]["images"] < 12 and "of the 12 images" in notices()
    assert {m["solver"] for m in report["modules"].values() if m["role"] == "vision"} == {"calibrated"}
    assert "--calibration IMAGES" in (tmp_path / "images/README.md").read_text()
    with pytest.raises(mlxq.MlxqError, match="calibrated on images"):
        mlxq.quantize(source, tmp_path / "images/mlxq-recipe.json", tmp_path / "again")
    with pytest.raises(mlxq.MlxqError, match="is a text-only model"):
        mlxq.quantize(
            make_model(tmp_path / "llama"), "4bit", tmp_path / "again", calibration=photos / "0.PNG"
        )
