"""The evaluator that scores each answer by calling the user's `function(prediction, references, row)`."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from genexp.core.errors import GenexpError, SettingError, describe
from genexp.core.requests import Generation
from genexp.core.settings import convert
from genexp.core.user_code import load_named
from genexp.data.example import Example
from genexp.evaluation.base import GenerationEvaluator
from genexp.evaluation.capabilities import AdaptsToSamples, MetricsKnownLate, ReadsWholeRow, UsesOutsideResources
from genexp.evaluation.metric import Metric, Samples
from genexp.evaluation.reductions import Reduction, Sum

Better = Literal["higher", "lower"] | None
# These are columns of the samples file, or metrics that genexp adds.
_RESERVED_NAMES = frozenset(
    "index id prompt prediction predictions references reasoning image group truncated n seconds too_long "
    "seen_in_training within_group".split()
)


@dataclass(frozen=True, kw_only=True)
class Function(ReadsWholeRow, MetricsKnownLate, AdaptsToSamples, UsesOutsideResources, GenerationEvaluator):
    function: Any
    better: Better = "higher"
    keys: tuple[str, ...] | dict[str, Any] | None = None
    """The keys of the dict that the function returns: a list, or a mapping from each key to its `better`."""

    def check(self) -> None:
        for key, better in self._directions.items():
            convert(better, Better, f"keys.{key}")
            if key in _RESERVED_NAMES:
                raise SettingError(
                    "keys" if self.keys else "function", f"genexp uses the name {key!r} itself. Choose another."
                )
        try:
            inspect.signature(self._call).bind("prediction", "references", "row")
        except TypeError as error:
            raise SettingError("function", f"must take (prediction, references, row), but: {error}") from None

    @property
    def reduce(self) -> Mapping[str, Reduction]:
        return dict.fromkeys((*(self.keys or ()), "truncated"), Sum())

    @property
    def metrics(self) -> Mapping[str, Metric]:
        """Without `keys`, only scoring shows which fields there are. `for_samples` then returns a copy with `keys`."""
        declared = {key: Metric(better, mean_of=key if self.keys else None) for key, better in self._directions.items()}
        return declared | {"truncated": Metric(None, mean_of="truncated")}

    def expected_metric(self, name: str) -> Metric | None:
        if name not in self.metrics and not self.keys:
            raise SettingError(
                "select",
                f"the function's metric is {self._name!r}. If it returns a dict with {name!r}, list its `keys`.",
            )
        return self.metrics.get(name)

    def score(self, example: Example, prediction: Generation) -> Mapping[str, Any]:
        values_by_text = [self._values(text, example) for text in prediction.texts]
        first_keys = list(values_by_text[0])
        for values in values_by_text:
            self._check_keys(list(values), list(self.keys or first_keys), example.origin)
        fields: dict[str, Any] = {}
        for key in first_keys:
            fields[key] = sum(values[key] for values in values_by_text) / len(values_by_text)
        fields["truncated"] = prediction.truncated
        if not self.keys:
            fields["keys"] = first_keys  # `for_samples` learns the metrics' names from this
        return fields

    def for_samples(self, samples: Samples) -> "Function":
        """If the config lists no `keys`, return a copy with those that the function returned."""
        if self.keys:
            return self
        for sample in samples:
            self._check_keys(sample["keys"], samples[0]["keys"], f"the row with index {sample['index']}")
        return replace(self, keys=tuple(samples[0]["keys"]))

    def _check_keys(self, returned: list[str], expected: list[str], where: str) -> None:
        if set(returned) != set(expected) or not returned:
            raise GenexpError(f"{where}: {self._name} returned the keys {returned}, not {expected or 'any'}")

    def _values(self, text: str, example: Example) -> dict[str, float]:
        """Call the function on one generated text, and return its numbers by metric name."""
        try:
            result = self._call(text, list(example.references), dict(example.row))
        except Exception as error:
            raise GenexpError(f"{example.origin}: {self._name} raised {describe(error)}") from error
        if not isinstance(result, Mapping):
            metric_name = next(iter(self.keys)) if self.keys and len(self.keys) == 1 else self._name
            result = {metric_name: result}
        values = {}
        for key, value in result.items():
            number = value.item() if getattr(value, "ndim", None) == 0 else value  # a NumPy or torch scalar
            if not isinstance(number, numbers.Real):
                raise GenexpError(
                    f"{example.origin}: {self._name} gave {value!r} for {key!r}, not a number or a boolean"
                )
            # Unless the config lists them, each sample lists the function's metrics in a column called "keys".
            if key in _RESERVED_NAMES or (key == "keys" and not self.keys):
                raise GenexpError(f"{example.origin}: {self._name} returned {key!r}, a name that genexp uses itself")
            values[str(key)] = float(number)
        return values

    @functools.cached_property
    def _call(self) -> Callable[..., Any]:
        if callable(self.function):
            return self.function
        return load_named(str(self.function), key="function", kind="function", fits=callable)

    @property
    def _name(self) -> str:
        """The function's name, which is also the metric's unless there are `keys`."""
        if callable(self.function):
            name = getattr(self._call, "__name__", "score")
        else:
            name = self.function.replace(":", ".").rpartition(".")[2]
        return str(name).strip("<>")  # a lambda's name is "<lambda>"

    @property
    def _directions(self) -> Mapping[str, Any]:
        """Each metric's `better`."""
        if isinstance(self.keys, dict):
            return self.keys
        return dict.fromkeys(self.keys or (self._name,), self.better)
