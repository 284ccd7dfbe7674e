"""A sample: one example with its prediction and its scores, which is one line of a samples file."""

from typing import Any


class Sample(dict[str, Any]):
    """The properties are the columns that genexp itself writes. Every other key is the evaluator's."""

    @property
    def index(self) -> int:
        """The example's position in the evaluator's data."""
        return int(self["index"])

    @property
    def prompt(self) -> str | None:
        return self["prompt"]

    @property
    def prediction(self) -> Any:
        """Usually text. It is None for an evaluator that has no answer to show, such as perplexity."""
        return self["prediction"]

    @property
    def references(self) -> list[str]:
        return self["references"]

    @property
    def predicted_calls(self) -> list[dict[str, Any]]:
        return self.get("predicted_calls", [])

    @property
    def reference_calls(self) -> list[dict[str, Any]]:
        return self.get("reference_calls", [])

    @property
    def images(self) -> list[str]:
        return [path for path in (self.get("image"), *self.get("more_images", ())) if path]

    @property
    def group(self) -> str | None:
        """The example's group under `group_by`."""
        group = self.get("group")
        return group if isinstance(group, str) else None

    @property
    def seen_in_training(self) -> bool:
        return bool(self.get("seen_in_training"))
