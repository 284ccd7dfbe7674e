"""The cache folder. Entries are named by a hash of their content, so none can go stale."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """Return the subfolder of genexp's cache with this name, creating it if need be."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "genexp"
    folder = Path(os.environ.get("GENEXP_CACHE") or default) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
