"""Limits on input. Each is far above real use, and is there to fail fast on a broken file."""

MAX_ROW_CHARACTERS = 64_000_000
MAX_JSON_DOCUMENT_CHARACTERS = 1_000_000_000
MAX_NESTING = 100
MAX_IMAGE_PIXELS = 100_000_000
MAX_BLANK_LINES = 1_000_000
"""How many blank lines may follow one another."""
MAX_SHEET_ROWS = 1_048_576
MAX_SHEET_CELLS = 30_000_000
MAX_EXPANSION = 500
"""How many times its own size a compressed file may hold, once that is more than `FREE_EXPANSION_BYTES`."""
FREE_EXPANSION_BYTES = 100_000_000

ROW_TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"
EXPANDS_TOO_FAR = f"expands to over {MAX_EXPANSION} times its size, which is the limit. If that is right, unpack it."


def most_expanded_bytes(file_bytes: int) -> int:
    return max(FREE_EXPANSION_BYTES, MAX_EXPANSION * file_bytes)
