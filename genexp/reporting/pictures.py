"""The thumbnails of the images that samples name."""

import base64
import io
from pathlib import Path

from genexp.core.errors import GenexpError
from genexp.data.images import load_image

MOST_PICTURES = 300
_THUMBNAIL_SIDE = 224


class Pictures:
    """The report's thumbnails, as data URLs. A file is encoded once, however many samples show it."""

    def __init__(self) -> None:
        self.encoded: list[str] = []
        self._known: dict[str, int | str] = {}

    def of(self, path: str) -> int | str:
        """Return the picture's index in `encoded`, or a text that says why it isn't shown."""
        if path not in self._known:
            has_room = len(self.encoded) < MOST_PICTURES
            self._known[path] = self._encode(path) if has_room else f"not included: {path}"
        return self._known[path]

    def _encode(self, path: str) -> int | str:
        encoded = io.BytesIO()
        try:
            load_image(Path(path), "report", at_most=_THUMBNAIL_SIDE).save(encoded, "JPEG", quality=80)
        except GenexpError:
            return f"missing or unreadable: {path}"
        self.encoded.append("data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode())
        return len(self.encoded) - 1
