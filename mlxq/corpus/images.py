"""Image files, as a viewer shows them."""

import os
from pathlib import Path

from PIL import Image, ImageOps

from mlxq.errors import MlxqError


def read_image(name: str | os.PathLike[str]) -> Image.Image:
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
