"""A back end of the user's own, which the config names under `backend`. It generates from messages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from genexp.codecs.messages import MessageRequest
from genexp.core import heartbeat
from genexp.core.errors import GenexpError, SettingError
from genexp.core.requests import Generate, Generation
from genexp.core.user_code import load_with_arguments

_AUTO_BATCH_SIZE = 64


class CustomBackend:
    """Adapts an object with a method `generate(requests, options)` to the `Backend` protocol."""

    reproducible = False

    def __init__(self, config: str | dict[str, Any]) -> None:
        self._generator = load_with_arguments(config, "backend", "class")()
        if not callable(getattr(self._generator, "generate", None)):
            raise SettingError(
                "backend", f"{type(self._generator).__name__} needs a method generate(requests, options)"
            )

    @contextmanager
    def serve(
        self, name: str, batch_size: int | Literal["auto"], advance: Callable[[float], None]
    ) -> Iterator["_CustomModel"]:
        size = _AUTO_BATCH_SIZE if batch_size == "auto" else batch_size
        yield _CustomModel(self._generator, size, advance, paths=[type(self._generator).__name__])


@dataclass
class _CustomModel:
    generator: Any
    batch_size: int
    advance: Callable[[float], None]
    paths: list[str] = field(default_factory=list)

    def generate(self, prompts: Sequence[Any], options: Generate) -> list[Generation]:
        generations = []
        for start in range(0, len(prompts), self.batch_size):
            batch = prompts[start : start + self.batch_size]
            outputs = list(self.generator.generate(batch, options))
            if len(outputs) != len(batch):
                raise GenexpError(f"the back end gave {len(outputs)} outputs for {len(batch)} requests")
            generations += [_checked(output, request, options) for output, request in zip(outputs, batch, strict=True)]
            self.advance(len(batch))
            heartbeat.beat()
        return generations

    def loglikelihood(self, groups: Sequence[Any]) -> NoReturn:
        raise GenexpError("this `backend` can only generate")

    def classify(self, texts: Sequence[Any]) -> NoReturn:
        raise GenexpError("this `backend` can only generate")


def _checked(output: object, request: MessageRequest, options: Generate) -> Generation:
    """Return the output as a `Generation` that is cut at the stop strings."""
    generation = Generation((output,)) if isinstance(output, str) else output
    if not isinstance(generation, Generation) or len(generation.texts) != options.num_return_sequences:
        raise GenexpError(
            f"{request.origin}: the back end gave {output!r}. "
            f"Expected a Generation with {options.num_return_sequences} texts, or one string for one."
        )
    answers = [answer._replace(text=options.cut_at_stop(answer.text)) for answer in generation.answers]
    return Generation.of(answers, generation.truncated)
