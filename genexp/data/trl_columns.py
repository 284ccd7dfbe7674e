"""The usual columns of data for DPO and GRPO, which the config needn't name."""

from dataclasses import replace

from genexp.core.errors import GenexpError, SettingError
from genexp.data.fields import Field
from genexp.data.loading import first_row, with_default_columns
from genexp.data.pairs import SIDES, turns_in
from genexp.data.row import matching_columns
from genexp.data.spec import DataSpec

_CONVERSATION_COLUMNS = ("messages", "conversations")


def with_pair_columns(spec: DataSpec) -> DataSpec:
    """Return the spec with a pair's fields filled in, and with `chat` set if its first row holds turns."""
    if not spec.chosen:
        row = first_row(spec, SIDES)
        if not all(matching_columns(side, row.values) for side in SIDES):
            raise GenexpError(f"DPO trains on `chosen` and `rejected`. Name them among the columns {list(row.values)}")
        spec = replace(spec, chosen="chosen", rejected="rejected")
    spec = _with_prompt(spec)
    if not spec.messages and any(_holds_turns(spec, key) for key in ("prompt", *SIDES)):
        spec = replace(spec, chat=True)
    for name in ("system", "tools", "template_args"):
        if getattr(spec, name) and not (spec.chat or spec.messages):
            raise SettingError(name, "needs chat: true or messages")
    return spec


def with_prompt_columns(spec: DataSpec) -> DataSpec:
    """Return the spec with the prompt's field filled in. A `prompt` that holds turns becomes `messages`."""
    spec = _with_prompt(spec)
    if not (spec.prompt or spec.messages):
        raise GenexpError("GRPO trains on `prompt` or `messages`. Name one of them")
    return replace(spec, prompt=None, messages=spec.prompt) if _holds_turns(spec, "prompt") else spec


def _with_prompt(spec: DataSpec) -> DataSpec:
    if not (spec.prompt or spec.messages):
        spec = with_default_columns(spec, {"prompt": ("prompt",)})
    if not (spec.prompt or spec.messages):
        spec = with_default_columns(spec, {"messages": _CONVERSATION_COLUMNS})
    return spec


def _holds_turns(spec: DataSpec, key: str) -> bool:
    if not getattr(spec, key):
        return False
    row = first_row(spec)
    return turns_in(Field(key, getattr(spec, key))(row), key, row) is not None
