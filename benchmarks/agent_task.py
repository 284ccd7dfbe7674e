"""A three-turn Inspect task, which Inspect's own provider can run too. That provider can't call SmolLM2's tools."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample, json_dataset
from inspect_ai.model import GenerateConfig
from inspect_ai.scorer import match
from inspect_ai.solver import generate, system_message, user_message

_INSTRUCTIONS = (
    "You are a careful tutor who solves word problems. Work in short steps, and write each calculation on a line of "
    "its own. When you are asked to check your work, look for one mistake. When you are asked for the result, give "
    "only the number."
)


@task
def three_turns(file: str, max_tokens: int) -> Task:
    return Task(
        dataset=json_dataset(file, lambda row: Sample(row["question"], target=row["answer"].rpartition("#### ")[2])),
        solver=[
            system_message(_INSTRUCTIONS),
            generate(),
            user_message("Check your work."),
            generate(),
            user_message("What is the result?"),
            generate(),
        ],
        scorer=match(numeric=True),
        config=GenerateConfig(max_tokens=max_tokens),
    )
