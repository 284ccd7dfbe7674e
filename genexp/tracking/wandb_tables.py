"""An evaluation's samples and tables as wandb media."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from genexp.data.images import load_image
from genexp.evaluation.base import Table

log = logging.getLogger(__name__)

# wandb silently drops a table's rows beyond this.
_MOST_TABLE_ROWS = 10_000
_IMAGE_SIDE = 256


class SamplesTable:
    """One evaluator's samples at every step. Each evaluation uploads only its own rows."""

    def __init__(self, scores: Sequence[str]) -> None:
        self._scores = scores
        self._table: Any = None

    def extended(self, step: int, rows: Sequence[Mapping[str, Any]]) -> Any:
        import wandb

        with_images = any("image" in row for row in rows)
        if self._table is None:
            columns = ["step", "index", *["image"] * with_images, "prompt", "prediction", "references", *self._scores]
            self._table = wandb.Table(columns=columns, log_mode="INCREMENTAL")
        for row in rows[:_MOST_TABLE_ROWS]:
            texts = [
                row["prompt"] or "",
                f"{row['prediction']}{row.get('predicted_calls', '')}",
                "\n".join(row["references"]),
            ]
            image = [_image(row)] if with_images else []
            self._table.add_data(step, row["index"], *image, *texts, *(row[score] for score in self._scores))
        return self._table


def table_media(instance: str, tables: Mapping[str, Table]) -> dict[str, Any]:
    import wandb

    media: dict[str, Any] = {}
    for title, table in tables.items():
        if len(table.rows) > _MOST_TABLE_ROWS:
            log.warning("wandb shows the first %d rows of %s. The run folder has all.", _MOST_TABLE_ROWS, title)
        media[f"tables/{instance}/{title}"] = wandb.Table(columns=table.columns, data=table.rows[:_MOST_TABLE_ROWS])
        if title == "confusion_matrix":
            data = wandb.Table(columns=table.columns, data=table.rows[:_MOST_TABLE_ROWS])
            fields = dict(zip(("Actual", "Predicted", "nPredictions"), table.columns, strict=True))
            media[f"charts/{instance}/{title}"] = wandb.plot_table(
                "wandb/confusion_matrix/v1", data, fields, {"title": instance}
            )
    return media


def _image(row: Mapping[str, Any]) -> Any:
    import wandb

    if "image" not in row:
        return None
    return wandb.Image(load_image(Path(row["image"]), f"row {row['index']}", at_most=_IMAGE_SIDE))
