"""How a metric is declared, and what it is computed from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import numpy as np

Better = Literal["higher", "lower"]
Samples = Sequence[Mapping[str, Any]]
Totals = Mapping[str, Any]
"""Each field of `score`, reduced over the examples, and `n`, the number of examples."""


@dataclass(frozen=True)
class Metric:
    better: Better | None = "higher"
    """None for a count or a diagnostic, which can't select a checkpoint."""
    mean_of: str | None = None
    """The summed field whose mean this is. Such a metric needs no `compute`, and gets a standard error."""
    interval: bool = True
    """False for a metric that resampling would shift, such as a count of distinct words."""
    scale: tuple[float, float] | None = None
    """Its lowest and highest possible value, which make its interval honest on few rows. A share needn't say so."""
    row_field: str | None = None
    """For a mean that `compute` takes over only some rows: the field with a row's own value. A reward reads it."""


class Estimate(NamedTuple):
    values: dict[str, float]
    """The metrics, and the standard errors of those that have one."""
    resampled: dict[str, "np.ndarray"]
    """Each metric on every resample of the rows."""
