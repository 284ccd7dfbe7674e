"""A metric that is one function of the user's."""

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
from genexp.evaluation.base import GenerationEvaluator, Metric, Samples
from genexp.evaluation.capabilities import AdaptsToSamples, MetricsKnownLate, ReadsWholeRow, UsesOutsideResources
from genexp.evaluation.reductions import Reduction, Sum

Better = Literal["higher", "lower"] | None
_TAKEN = frozenset(
    "index id prompt prediction predictions references reasoning image group truncated n seconds too_long "
    "seen_in_training within_group".split()
)


@dataclass(frozen=True, kw_only=True)
class Function(ReadsWholeRow, MetricsKnownLate, AdaptsToSamples, UsesOutsideResources, GenerationEvaluator):
    function: Any
    better: Better = "higher"
    keys: tuple[str, ...] | dict[str, Any] | None = None
    """Those of the dict that it returns, or each with its own `better`."""

    def check(self) -> None:
        for key, better in self._directions.items():
            convert(better, Better, f"keys.{key}")
            if key in _TAKEN:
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
        own = {key: Metric(better, mean_of=key if self.keys else None) for key, better in self._directions.items()}
        return own | {"truncated": Metric(None, mean_of="truncated")}

    def expected_metric(self, name: str) -> Metric | None:
        if name not in self.metrics and not self.keys:
            raise SettingError(
                "select",
                f"the function's metric is {self._name!r}. If it returns a dict with {name!r}, list its `keys`.",
            )
        return self.metrics.get(name)

    def score(self, example: Example, prediction: Generation) -> Mapping[str, Any]:
        each_sample = [self._values(text, example) for text in prediction.texts]
        for values in each_sample:
            self._check_keys(list(values), list(self.keys or each_sample[0]), example.origin)
        means = {key: sum(each[key] for each in each_sample) / len(each_sample) for key in each_sample[0]}
        return {**means, "truncated": prediction.truncated} | ({} if self.keys else {"keys": list(means)})

    def for_samples(self, samples: Samples) -> "Function":
        if self.keys:
            return self
        for row in samples:
            self._check_keys(row["keys"], samples[0]["keys"], f"the row with index {row['index']}")
        return replace(self, keys=tuple(samples[0]["keys"]))

    def _check_keys(self, given: list[str], expected: list[str], where: str) -> None:
        if set(given) != set(expected) or not given:
            raise GenexpError(f"{where}: {self._name} returned the keys {given}, not {expected or 'any'}")

    def _values(self, text: str, example: Example) -> dict[str, float]:
        try:
            result = self._call(text, list(example.references), dict(example.row))
        except Exception as error:
            raise GenexpError(f"{example.origin}: {self._name} raised {describe(error)}") from error
        only = next(iter(self.keys)) if self.keys and len(self.keys) == 1 else self._name
        values = {}
        for key, value in result.items() if isinstance(result, Mapping) else [(only, result)]:
            number = value.item() if getattr(value, "ndim", None) == 0 else value
            if not isinstance(number, numbers.Real):
                raise GenexpError(
                    f"{example.origin}: {self._name} gave {value!r} for {key!r}, not a number or a boolean"
                )
            if key in _TAKEN or (key == "keys" and not self.keys):
                raise GenexpError(f"{example.origin}: {self._name} returned {key!r}, a name that genexp uses itself")
            values[str(key)] = float(number)
        return values

    @functools.cached_property
    def _call(self) -> Callable[..., Any]:
        return (
            self.function
            if callable(self.function)
            else load_named(str(self.function), "function", "function", callable)
        )

    @property
    def _name(self) -> str:
        return str(
            getattr(self._call, "__name__", "score")
            if callable(self.function)
            else self.function.replace(":", ".").rpartition(".")[2]
        ).strip("<>")

    @property
    def _directions(self) -> Mapping[str, Any]:
        return self.keys if isinstance(self.keys, dict) else dict.fromkeys(self.keys or (self._name,), self.better)
