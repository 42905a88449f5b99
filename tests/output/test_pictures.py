"""The map of bits and the plot of evaluations."""

import io
import re

import pytest
from PIL import Image

from mlxq.errors import MlxqError
from mlxq.output.card.bitmap import bit_map_png, bit_map_text
from mlxq.output.card.plot import plot_evaluations

BITS = {
    "lm_head": 8,
    **{f"layers.{layer}.mlp.up": 2 + (layer == 10) for layer in range(1, 12)},
    **{f"layers.{layer}.attn.q": None if layer == 2 else 4 for layer in range(12)},
    **{"layers.0.experts.0.up": 2, "layers.0.experts.1.up": 2, "layers.1.experts.0.up": 2},
    "layers.1.experts.1.up": 6,
}
MAP = """\
layers        0       4       8
attn.q        4 4 . 4 4 4 4 4 4 4 4 4
experts.N.up  2 *
mlp.up          2 2 2 2 2 2 2 2 2 3 2

lm_head       8
(. = as is, * = mixed)"""


def test_text_map():
    assert bit_map_text(BITS, color=False) == MAP
    colored = bit_map_text(BITS, color=True)
    assert colored != MAP and re.sub(r" +\n", "\n", re.sub(r"\x1b\[[\d;]+m", "", colored)) == MAP
    assert bit_map_text({}, color=False) == ""


def test_image_has_a_cell_for_each_module():
    def area(bits, color):
        colors = Image.open(io.BytesIO(bit_map_png(bits))).getcolors(1 << 16)
        return sum(count for count, rgb in colors if rgb == color)

    blue = (0, 0x5F, 0xAF)
    one_cell = area(BITS, blue) / 2  # the head and the legend
    assert one_cell > 100
    assert area(BITS | {"layers.3.mlp.up": 8, "layers.4.attn.q": 8}, blue) == 4 * one_cell
    assert bit_map_png(BITS) == bit_map_png(dict(reversed(BITS.items())))


@pytest.mark.parametrize("least", [0.0, 0.01])
def test_plot_names_each_folder_as_it_is(tmp_path, least):
    results = [
        {"folder": name, "bytes": bits * 1e9, "bits_per_weight": bits, "kl": kl, "kl_stderr": kl / 20}
        for name, bits, kl in (("small", 2.5, 0.9), (r"$\odd{$", 4.5, least))
    ]
    plot_evaluations(results, tmp_path / "plot.svg")
    drawing = (tmp_path / "plot.svg").read_text()
    assert all(text in drawing for text in ("small (2.50 bits)", r"$\odd{$ (4.50 bits)", "Size (GB)"))
    for file in ("plot.txt", "nowhere/plot.png"):
        with pytest.raises(MlxqError, match=file):
            plot_evaluations(results, tmp_path / file)
