"""The columns that a field of the config names."""

import functools
import re

from genexp.data.fields import Field

_THROUGH_ROW = re.compile(r"""\brow\s*\.\s*(?:get\(\s*['"]([^'"]+)|(\w+))""")


@functools.cache
def columns_named_by(field: str) -> tuple[str, ...]:
    """Return the columns that a field requires, and those that it reads as `row.name` or `row.get('name')`."""
    parsed = Field("field", field)
    through_row = [] if parsed.is_column else [quoted or bare for quoted, bare in _THROUGH_ROW.findall(field)]
    return tuple(dict.fromkeys([*parsed.columns, *through_row]))
