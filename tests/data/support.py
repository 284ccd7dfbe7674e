"""Small helpers that the tests of the data rules share."""

import json

from tests.support.models import evaluated


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def scored(kind, model=None, **data):
    return evaluated(model, {"type": kind, "bootstrap": 0, "data": data}).metrics
