"""What only some evaluators can do. An evaluator lists such a class before `Evaluator` among its bases."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeGuard, TypeVar

from genexp import compat
from genexp.core.requests import Answer
from genexp.data.example import Example
from genexp.data.spec import DataSpec
from genexp.evaluation.metric import Better, Estimate, Metric, Samples

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec
    from genexp.metrics.row_mean import RowMean

Capability = TypeVar("Capability")


def has(evaluator: Any, capability: type[Capability]) -> TypeGuard[Capability]:
    """Use this in place of `isinstance`, which wouldn't know a plugin that was written before these classes."""
    claimed = compat.claims_capability(evaluator, capability)
    return isinstance(evaluator, capability) if claimed is None else claimed


# Reading the examples


class UsualColumns:
    """Its data usually has columns with certain names, so that the config needn't name them."""

    def usual_columns(self, with_model: bool) -> Mapping[str, Sequence[str]]:
        """Return, for each data field, the columns to try. By default they are those of a samples file."""
        return {} if with_model else {"prediction": ("prediction",), "target": ("references",)}


class BringsExamples:
    """Its examples don't come from `data`."""

    brings_its_examples: ClassVar[bool] = True

    def own_examples(self, codec: "Codec") -> Sequence[Example]:
        raise NotImplementedError


class ReadsExamples:
    """It makes its examples from `data` in a way of its own, such as several from one row."""

    def read_examples(self, name: str, spec: DataSpec) -> Sequence[Example]:
        """`name` is the evaluator's own, and `spec` is its `data` with the usual columns filled in."""
        raise NotImplementedError


class HasOtherInputs:
    """Its scores depend on more than its `data`, and that must not change on a resume either."""

    def input_hashes(self, examples: Sequence[Example]) -> Mapping[str, Mapping[str, str]]:
        """Return hashes of each such input, under the key of its config that names the input."""
        raise NotImplementedError


class OneExamplePerImage:
    """Rows that share an image are one example, with all their references."""

    one_example_per_image: ClassVar[bool] = True


class LeavesOutRows:
    def left_out(self, examples: Sequence[Example], codec: "Codec | None") -> Mapping[int, str]:
        """Return the indexes of examples that can't be scored, each with the words that follow "12 rows"."""
        raise NotImplementedError


class NamesColumns:
    """Its own settings name columns of the data. `mode=preview` lists those as read."""

    def named_columns(self) -> Mapping[str, Sequence[str]]:
        """Return the columns that each of its config keys names."""
        raise NotImplementedError


class ReadsWholeRow:
    """It hands each row to the user's code, so nobody can tell which columns count."""


# Predicting


class HandlesFailedRequests:
    """It deals with a `FailedGeneration` itself. Otherwise a request that fails makes its row an unanswered one."""


class IdentifiesRows:
    """Its samples have columns that say which row they are, which a row with no answer needs too."""

    def row_identity(self, example: Example) -> Mapping[str, Any]:
        raise NotImplementedError


# Scoring


class ScoresSavedPredictions:
    """It can run with `mode=score`, on predictions that lie in the data."""

    def saved_prediction(self, example: Example) -> Any:
        raise NotImplementedError


class ScoresAgainstCorpus:
    """An example's score depends on all the others, through `prepare`. So each group is also prepared by itself."""

    scores_depend_on_the_corpus: ClassVar[bool] = True


class ScoresInThreads:
    """Its `score` waits for a server, so several calls run at once."""

    def scoring_threads(self) -> int:
        raise NotImplementedError


class RightOrWrong:
    """Its main metric calls each generated answer right or wrong, so it has a `ceiling`."""

    def is_right(self, example: Example, answer: Answer, reference: str | None) -> bool:
        """Whether the main metric gives `answer` full marks. `reference` is the one that it was made from, if any."""
        raise NotImplementedError


class HasOwnSources:
    """It reads files and datasets that its `data` doesn't name. A run's provenance lists those too."""

    def task_files(self) -> list[Path]:
        """Return the user's files that decide its scores."""
        raise NotImplementedError

    def task_datasets(self) -> list[tuple[str, str | None]]:
        """Return (name, revision) of each hub dataset."""
        raise NotImplementedError


class WritesOwnLog:
    """Each evaluation also leaves a log in the hosted library's own format, beside the samples file."""

    def log_record(self, prediction: Any) -> Any:
        """Return what the log needs of one prediction. It is sent to rank 0."""
        raise NotImplementedError

    def write_log(self, records: Sequence[Any], path: Path) -> None:
        """Only rank 0 calls this, with every rank's records in the order of the examples."""
        raise NotImplementedError


class UsesOutsideResources:
    """Building it loads the user's code or tasks, or needs a server. So no report builds it from a run's config."""


# Summarising


class AdaptsToSamples:
    def for_samples(self, samples: Samples) -> Self:
        """Return the evaluator that summarises these samples, such as a copy with metrics that only they reveal."""
        raise NotImplementedError


class OwnEstimate:
    """Its metrics can't be expressed with `reduce` and `compute`."""

    def own_estimate(self, samples: Samples) -> Estimate | None:
        raise NotImplementedError


class OwnRowMeans:
    """It has an `own_estimate`, some of whose metrics are weighted means of rows all the same."""

    def own_row_means(self, samples: Samples) -> Mapping[str, "tuple[RowMean | None, int]"]:
        """Return, for each metric, its rows' values if it is such a mean, and the number of draws that it rests on."""
        raise NotImplementedError


class MetricsKnownLate:
    """Its `metrics` are incomplete until its data is loaded or scored, though `select` is checked before that."""

    def expected_metric(self, name: str) -> Metric | None:
        """Return what a name in `select` stands for, as far as can be told quickly."""
        raise NotImplementedError

    def may_reveal(self, name: str) -> bool:
        """Whether scoring may bring a metric of this name that `metrics` lacks even with the data loaded."""
        return False


class LoadsItsMetrics:
    """`expected_metric` may be wrong about a direction, which a sweeper has to know before any job runs."""

    def true_direction(self, name: str) -> Better | None:
        """Return whether more of this metric is better. This may be slow."""
        raise NotImplementedError
