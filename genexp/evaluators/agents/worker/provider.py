"""The model provider that Inspect calls, and which other models a task may ask."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, ClassVar

from inspect_ai.model import ChatMessage, GenerateConfig, ModelAPI, ModelOutput, modelapi
from inspect_ai.tool import ToolChoice, ToolInfo

from genexp.evaluators.agents.protocol import UNDER_TEST

NAME = "genexp/model"


class RankAPI(ModelAPI):
    """The model that the rank holds. It is the same object in every evaluation, since tasks may keep it."""

    ask_rank: ClassVar[Callable[..., Awaitable[ModelOutput]]]
    """The current run sets this."""

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        return await RankAPI.ask_rank(input, tools, tool_choice, config)

    async def count_text_tokens(self, text: str) -> int:
        """An estimate, as Inspect's own is. That one would download a tokenizer."""
        return len(text) // 4 + 1

    def collapse_user_messages(self) -> bool:
        """As in Inspect's Hugging Face provider. Many templates need the roles to alternate."""
        return True


@modelapi(name="genexp")
def _provider() -> type[ModelAPI]:
    return RankAPI


def why_not_allowed(model_name: str, model_roles: Mapping[str, Any], is_scoring: bool) -> str | None:
    """A model may grade itself, or the task ask any other model, only if the config's `model_roles` names it."""
    named = {model if isinstance(model, str) else model["model"] for model in model_roles.values()}
    if model_name == NAME and is_scoring and UNDER_TEST not in named:
        return (
            "a scorer asks a model, and would get the one under test. Name the grader, as in "
            f"model_roles: {{grader: openai/gpt-4o}}. To let the model grade itself, name it `{UNDER_TEST}`."
        )
    if model_name != NAME and model_name not in named and not model_name.startswith("mockllm/"):
        return (
            f"the task asks {model_name}, which may send it your data and cost money at every evaluation. "
            f"To allow that, name it, as in model_roles: {{grader: {model_name}}}"
        )
    return None
