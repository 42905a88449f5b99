"""Bits by layer and module, as text for a terminal and as an image for the card."""

import io
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

_AS_IS, _MIXED = ".", "*"
_MEANINGS = {_AS_IS: "as is", _MIXED: "mixed"}

_COLORS = {
    "1": (88, "#870000", "white"),
    "2": (166, "#d75f00", "white"),
    "3": (215, "#ffaf5f", "black"),
    "4": (230, "#ffffd7", "black"),
    "5": (153, "#afd7ff", "black"),
    "6": (74, "#5fafd7", "black"),
    "8": (25, "#005faf", "white"),
    _AS_IS: (252, "#d0d0d0", "black"),
    _MIXED: (183, "#d7afff", "black"),
}
"""For each mark: a terminal's colour number, the same in RGB, and the ink. Warm is narrow, cool is wide."""


@dataclass(frozen=True)
class _Map:
    stacks: dict[str, dict[str, dict[int, str]]]
    """The mark of each stack of layers, module within a layer, and layer."""
    others: dict[str, str]
    """The mark of each module outside the layers."""

    @property
    def legend(self) -> dict[str, str]:
        rows = [row for stack in self.stacks.values() for row in stack.values()]
        used = {*self.others.values(), *(mark for row in rows for mark in row.values())}
        return {
            mark: _MEANINGS.get(mark) or ("1 bit" if mark == "1" else f"{mark} bits")
            for mark in _COLORS
            if mark in used
        }

    @property
    def labels(self) -> list[str]:
        return [*self.stacks, *self.others, *(name for stack in self.stacks.values() for name in stack)]


def _arrange(bits: Mapping[str, int | None]) -> _Map:
    stacks: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    others = {}
    # Attention first, as it runs.
    for path in sorted(bits, key=lambda path: (not re.search("attn|attention", path), path)):
        mark = str(bits[path]) if str(bits[path]) in _COLORS else _AS_IS
        printable = "".join(character if character.isprintable() else "?" for character in path)
        if match := re.fullmatch(r"(.+?)\.([0-9]+)\.(.+)", printable):
            row = stacks[match[1]][re.sub(r"(?<![^.])[0-9]+(?![^.])", "N", match[3])]
            layer = int(match[2])
            row[layer] = mark if row.get(layer, mark) == mark else _MIXED
        else:
            others[printable] = mark
    return _Map(dict(stacks), others)


def _layers(stack: Mapping[str, Mapping[int, str]]) -> list[int]:
    return sorted({layer for row in stack.values() for layer in row})


def bit_map_text(bits: Mapping[str, int | None], color: bool) -> str:
    """A row for each module of a layer and a column for each layer. None is a module that stays as it is."""
    chart = _arrange(bits)
    indent = max(map(len, chart.labels), default=0) + 2

    def cell(mark: str | None, width: int) -> str:
        if not (color and mark):
            return (mark or "").ljust(width)
        number, _, ink = _COLORS[mark]
        return f"\x1b[48;5;{number};38;5;{231 if ink == 'white' else 16}m{mark.ljust(width)}\x1b[0m"

    lines = []
    for name, stack in chart.stacks.items():
        layers = _layers(stack)
        width = 2 if indent + 2 * len(layers) <= 100 else 1
        step = 4 if width == 2 else 10
        lines.append(name.ljust(indent) + "".join(str(layer).ljust(step * width) for layer in layers[::step]))
        for module, row in stack.items():
            lines.append(module.ljust(indent) + "".join(cell(row.get(layer), width) for layer in layers))
        lines.append("")
    lines += [path.ljust(indent) + cell(mark, 2) for path, mark in chart.others.items()]
    if notes := [f"{mark} = {text}" for mark, text in chart.legend.items() if mark in _MEANINGS]:
        lines.append(f"({', '.join(notes)})")
    return "\n".join(line.rstrip() for line in lines).rstrip()


def bit_map_png(bits: Mapping[str, int | None]) -> bytes:
    """The same map as an image. Pillow draws it, since importing matplotlib alone takes most of a second."""
    from PIL import Image, ImageDraw, ImageFont

    chart, font = _arrange(bits), ImageFont.load_default(18)
    columns = max((len(_layers(stack)) for stack in chart.stacks.values()), default=1)
    margin, height, width = 20, 30, 30 if columns <= 48 else 18
    left = margin + 16 + int(max(map(font.getlength, chart.labels), default=0))
    rows = sum(len(stack) + 1.5 for stack in chart.stacks.values()) + len(chart.others) + 1.5
    right = max(left + columns * width, margin + 110 * len(chart.legend))
    image = Image.new("RGB", (right + margin, int(rows * height) + 2 * margin), "white")
    draw = ImageDraw.Draw(image)

    # Drawing text is slow, so each kind of cell is drawn once.
    cells = {mark: Image.new("RGB", (width - 2, height - 2), _COLORS[mark][1]) for mark in chart.legend}
    for mark, cell in cells.items():
        pen = ImageDraw.Draw(cell)
        pen.rectangle((0, 0, width - 3, height - 3), outline="#c0c0c0")
        if mark != _AS_IS:
            pen.text((width // 2 - 1, height // 2 - 1), mark, _COLORS[mark][2], font, "mm")

    y = margin

    def label(text: str, x: int = left - 12, anchor: str = "rm", ink: str = "black") -> None:
        draw.text((x, y + height // 2 - 1), text, ink, font, anchor)

    for name, stack in chart.stacks.items():
        layers = _layers(stack)
        label(name, ink="#666666")
        for column in range(0, len(layers), 1 if width == 30 else 5):
            label(str(layers[column]), left + column * width + width // 2 - 1, "mm", "#666666")
        y += height
        for module, row in stack.items():
            label(module)
            for column, layer in enumerate(layers):
                if layer in row:
                    image.paste(cells[row[layer]], (left + column * width, y))
            y += height
        y += height // 2
    for path, mark in chart.others.items():
        label(path)
        image.paste(cells[mark], (left, y))
        y += height
    y += height // 2
    for place, (mark, meaning) in enumerate(chart.legend.items()):
        x = right - 110 * (len(chart.legend) - place)
        image.paste(cells[mark], (x, y))
        label(meaning, x + width + 4, "lm")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()
