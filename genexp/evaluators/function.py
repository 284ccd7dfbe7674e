"""The evaluator that scores each answer by calling the user's `function(prediction, references, row)`."""

import functools
import inspect
import logging
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from genexp import compat
from genexp.core.errors import GenexpError, SettingError, describe
from genexp.core.requests import Generation
from genexp.core.settings import convert
from genexp.core.user_code import load_named
from genexp.data.example import Example
from genexp.evaluation.base import GenerationEvaluator
from genexp.evaluation.capabilities import AdaptsToSamples, MetricsKnownLate, ReadsWholeRow, UsesOutsideResources
from genexp.evaluation.metric import Metric, Samples
from genexp.evaluation.reductions import Reduction, Sum
from genexp.metrics.answers import pass_at_k

log = logging.getLogger(__name__)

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
    pass_at: tuple[int, ...] | None = None
    """The values of k. Each metric for which higher is better then also has `<metric>/pass@k`."""

    def check(self) -> None:
        for key, better in self._directions.items():
            convert(better, Better, f"keys.{key}")
            if key in _RESERVED_NAMES:
                raise SettingError(
                    "keys" if self.keys else "function", f"genexp uses the name {key!r} itself. Choose another."
                )
        if not all(1 <= k <= self.generate.num_return_sequences for k in self._pass_at_ks):
            raise SettingError(
                "pass_at",
                f"each k must be from 1 to generate.num_return_sequences, which is "
                f"{self.generate.num_return_sequences}. Several samples need generate.do_sample",
            )
        if self._pass_at_ks and not self._pass_at_metrics(self._directions):
            raise SettingError("pass_at", "needs a metric for which higher is better")
        try:
            inspect.signature(self._call).bind("prediction", "references", "row")
        except TypeError as error:
            raise SettingError("function", f"must take (prediction, references, row), but: {error}") from None

    @property
    def reduce(self) -> Mapping[str, Reduction]:
        keys = self.keys or ()
        return dict.fromkeys((*keys, *self._pass_at_metrics(keys), "truncated"), Sum())

    @property
    def metrics(self) -> Mapping[str, Metric]:
        """Without `keys`, only scoring shows which fields there are. `for_samples` then returns a copy with `keys`."""
        declared = {key: Metric(better, mean_of=key if self.keys else None) for key, better in self._directions.items()}
        for name in self._pass_at_metrics(self._directions):
            declared[name] = Metric(mean_of=name if self.keys else None)
        return declared | {"truncated": Metric(None, mean_of="truncated")}

    def expected_metric(self, name: str) -> Metric | None:
        if name not in self.metrics and not self.keys and name.partition("/pass@")[0] != self._name:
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
        for name, (key, k) in self._pass_at_metrics(first_keys).items():
            passed = self._count_passed(key, [values[key] for values in values_by_text], example.origin)
            fields[name] = pass_at_k(len(values_by_text), passed, k)
        if len(values_by_text) > 1:
            fields.setdefault("by_answer", values_by_text)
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

    def _pass_at_metrics(self, keys: Iterable[str]) -> dict[str, tuple[str, int]]:
        """Return (key, k) for each of the pass@k metrics of these keys, by the metric's name."""
        metrics: dict[str, tuple[str, int]] = {}
        for key in keys:
            if self._directions.get(key, self.better) == "higher":
                metrics |= {f"{key}/pass@{k}": (key, k) for k in self._pass_at_ks}
        return metrics

    def _count_passed(self, key: str, values: Sequence[float], origin: str) -> int:
        """A sample passes only with full marks, as code does only if it passes all its tests."""
        for value in values:
            if not 0 <= value <= 1:
                raise GenexpError(
                    f"{origin}: {self._name} gave {value:g} for {key!r}, and `pass_at` needs true or false. "
                    f"To leave a metric out of pass@k, give it no direction, as in `keys: {{{key}: null}}`."
                )
            if 0 < value < 1 and key not in self._keys_with_partial_credit:
                self._keys_with_partial_credit.add(key)
                log.warning("%s: %s gave %g for %r. In pass@k only 1 counts as passed.", origin, self._name, value, key)
        return values.count(1)

    @functools.cached_property
    def _keys_with_partial_credit(self) -> set[str]:
        """Those that have been warned of."""
        return set()

    @property
    def _pass_at_ks(self) -> Sequence[int]:
        return self.pass_at if self.pass_at and not compat.has_own_field(self, "pass_at") else ()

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
