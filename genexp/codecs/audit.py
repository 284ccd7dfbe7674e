"""Warning of data that the model won't read as it was written."""

import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

from genexp.codecs.codec import Codec
from genexp.data.example import Example
from genexp.data.rendering import Renderer

log = logging.getLogger(__name__)


def audited(examples: Iterable[Example], codec: Codec, where: str) -> Iterator[Example]:
    """Pass the examples on, and then warn. Only cells count: a special token in a template is there on purpose."""
    specials = {token.content for token in codec.tokenizer.added_tokens_decoder.values() if token.special}
    specials -= {str(getattr(codec.processor, "image_token", ""))}
    pattern = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")
    count, first, render = 0, "", None
    for example in examples:
        render = render or Renderer(example.spec)
        if found := next(filter(None, map(pattern.search, _texts_in(render.inputs(example)))), None):
            count, first = count + 1, first or f"{found[0]} in {example.origin}"
        yield example
    if count:
        log.warning(
            "%s: %d rows hold a special token's text, which the model reads as that token; the first is %s.",
            where,
            count,
            first,
        )


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(each)
