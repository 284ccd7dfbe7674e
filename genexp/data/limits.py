"""Limits on input. Each is far above real use, and is there to fail fast on a broken file."""

MAX_ROW_CHARACTERS = 64_000_000
MAX_JSON_DOCUMENT_CHARACTERS = 1_000_000_000
MAX_NESTING = 100
MAX_IMAGE_PIXELS = 100_000_000

ROW_TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"
