"""Image files, as a viewer shows them."""

import os
import random
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from mlxq.corpus.documents import visible_files
from mlxq.errors import MlxqError

Name = str | os.PathLike[str]

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def split_images(names: Sequence[Name], folders: bool) -> tuple[list[Name], list[Path]]:
    """The names that may hold text, and the images in a seeded order. `folders` looks inside those too."""
    texts, images = list[Name](), list[Path]()
    for name in names:
        files = [path := Path(name).expanduser()]
        if path.is_dir():
            files = visible_files(path) if folders else []
        images += filter(is_image, files)
        if not (files and all(map(is_image, files))):
            texts.append(name)
    random.Random(0).shuffle(images)
    return texts, images


def read_image(name: Name) -> Image.Image:
    """The picture in RGB: upright, and on white where it is transparent."""
    path = Path(name).expanduser()
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # `convert` would clip it to white
                image = image.point(lambda value: value / 257)
            image = image.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or str(error).replace(f" {str(path)!r}", "")
        raise MlxqError(
            f"Cannot read the image {name}: {cause}. Give a whole PNG, JPEG or WebP file on this machine."
        ) from error
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
