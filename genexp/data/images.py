"""Finding and decoding a row's images. Examples hold paths, and an image is decoded only when a batch needs it."""

import base64
import binascii
import hashlib
import io
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from genexp.core.errors import GenexpError
from genexp.data.cache import cache_folder
from genexp.data.limits import MAX_IMAGE_PIXELS
from genexp.data.row import Row

if TYPE_CHECKING:
    from PIL.Image import Image


def image_path(value: Any, row: Row, root: str | None) -> Path:
    """Return the file that a cell names. An embedded image is written to the cache, so that it takes no memory."""
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and value.startswith("data:"):
        try:
            value = base64.b64decode(value.partition(",")[2], validate=True)
        except binascii.Error as error:
            raise GenexpError(f"{row.origin}: the embedded image is not valid base64: {error}") from None
    elif hasattr(value, "save"):
        encoded = io.BytesIO()
        _upright_rgb(value).save(encoded, "PNG")
        value = encoded.getvalue()
    if isinstance(value, bytes):
        return _cached(value)
    if not isinstance(value, str | os.PathLike):
        raise GenexpError(f"{row.origin}: expected an image or its path, got {type(value).__name__}")
    if "://" in str(value):
        raise GenexpError(f"{row.origin}: images are not downloaded. Give a local path in place of {value}.")
    folder = Path(root).expanduser() if root else row.folder or Path()
    return (folder / as_path_text(str(value))).absolute()


def as_path_text(cell: str) -> str:
    return cell.strip().replace("\\", "/")


def load_image(path: Path, origin: str, *, at_most: int | None = None) -> "Image":
    """Return the image upright and in RGB. `at_most` shrinks it to that many pixels a side, which is faster."""
    from PIL import Image

    too_large = GenexpError(f"{origin}: the image {path} is over the limit of {MAX_IMAGE_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise too_large
            if at_most:
                image.draft(None, (at_most, at_most))
            upright = _upright_rgb(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise GenexpError(f"{origin}: the image {path} is missing. Relative paths start at `image_root`.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise GenexpError(f"{origin}: the image {path} is corrupt: {error}") from None
    if at_most:
        upright.thumbnail((at_most, at_most))
    return upright


def check_image(path: Path, origin: str) -> None:
    """Raise an error if the image is unreadable. It is decoded, because a truncated file has a valid header."""
    load_image(path, origin, at_most=32)


def _upright_rgb(image: "Image") -> "Image":
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # Scale 16 bits to 8 (65535 / 257 = 255). A plain conversion would clip to white.
        image = image.convert("I").point(lambda level: level / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _cached(content: bytes) -> Path:
    path = cache_folder("images") / hashlib.sha256(content).hexdigest()
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(content)
        partial.replace(path)
    return path
