"""A sample: one example with its prediction and its scores, which is one line of a samples file."""

from typing import Any

_COLUMNS_OF_FIRST_ANSWER = ("reasoning", "predicted_calls", "malformed_call", "answer")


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

    def failure(self, score_column: str | None) -> str | None:
        """Return why the row could not be answered or scored. In any other row, a column `error` is the user's own."""
        lacks_score = score_column is not None and self.get(score_column) is None
        has_failed = self.prediction is None or lacks_score or self.get("failed")
        error = self.get("error")
        return error if has_failed and isinstance(error, str) else None

    @property
    def by_answer(self) -> list[dict[str, Any]]:
        """Where the row has several answers, each one's own columns: its text, reasoning, calls and scores."""
        texts = self.get("predictions")
        if not isinstance(texts, list) or not texts:
            return []
        answers: list[dict[str, Any]] = [{"prediction": text} for text in texts]
        answers[0] |= {name: self[name] for name in _COLUMNS_OF_FIRST_ANSWER if name in self}
        for answer, parts in zip(answers, self.get("answer_parts") or (), strict=False):
            answer["reasoning"] = parts["reasoning"]
            answer["predicted_calls"] = parts["tool_calls"]
            answer["malformed_call"] = parts["malformed"]
        for answer, scores in zip(answers, self.get("by_answer") or (), strict=False):
            answer |= scores
        return answers

    @property
    def choices(self) -> list[str]:
        choices = self.get("choices")
        return [str(choice) for choice in choices] if isinstance(choices, list) else []

    @property
    def right_choices(self) -> list[int]:
        """The positions of the right ones among `choices`."""
        if "right_choices" in self:
            return self["right_choices"]
        if isinstance(self.get("label"), int):
            return [self["label"]]
        return [position for position, choice in enumerate(self.choices) if choice in self.references]
