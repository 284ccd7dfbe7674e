"""An evaluation's samples and tables as wandb media."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from genexp.data.images import load_image
from genexp.evaluation.base import Table
from genexp.evaluation.sample import Sample

log = logging.getLogger(__name__)

# wandb silently drops a table's rows beyond this.
_MOST_TABLE_ROWS = 10_000
_IMAGE_SIDE = 256


class SamplesTable:
    """One evaluator's samples at every step. Each evaluation uploads only its own rows."""

    def __init__(self, score_columns: Sequence[str]) -> None:
        self._score_columns = score_columns
        self._table: Any = None

    def extended(self, step: int, samples: Sequence[Sample]) -> Any:
        """Add the samples of a step, and return the wandb table."""
        import wandb

        with_images = any("image" in sample for sample in samples)
        if self._table is None:
            image_column = ["image"] if with_images else []
            columns = ["step", "index", *image_column, "prompt", "prediction", "references", *self._score_columns]
            self._table = wandb.Table(columns=columns, log_mode="INCREMENTAL")
        for sample in samples[:_MOST_TABLE_ROWS]:
            prediction = f"{sample.prediction}{sample.get('predicted_calls', '')}"
            texts = [sample.prompt or "", prediction, "\n".join(sample.references)]
            image = [_image(sample)] if with_images else []
            scores = [sample[column] for column in self._score_columns]
            self._table.add_data(step, sample.index, *image, *texts, *scores)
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


def _image(sample: Sample) -> Any:
    import wandb

    if "image" not in sample:
        return None
    return wandb.Image(load_image(Path(sample["image"]), f"row {sample.index}", at_most=_IMAGE_SIDE))
