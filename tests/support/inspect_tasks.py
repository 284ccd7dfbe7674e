"""Inspect tasks for the tests. The worker loads this file by its path, as it would a user's."""

import asyncio
import os
import random
import signal
import time

from inspect_ai import Epochs, Task, task
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.model import ChatMessageUser, ContentImage, ContentText, GenerateConfig, get_model
from inspect_ai.scorer import (
    SampleScore,
    Score,
    accuracy,
    grouped,
    includes,
    mean,
    metric,
    model_graded_qa,
    scorer,
    stderr,
)
from inspect_ai.solver import generate, multiple_choice, solver, system_message, use_tools
from inspect_ai.tool import ToolDef, ToolError, bash
from inspect_ai.util import concurrency

WORDS = ("ant", "bee", "cat", "dog", "eel")


@metric
def largest_third():
    def compute(scores: list[SampleScore]) -> float:
        values = sorted(score.score.as_float() for score in scores)
        return values[2 * len(values) // 3]

    return compute


@scorer(metrics={"low": [mean(), stderr(), largest_third()], "length": [mean(), grouped(mean(), "side", all=False)]})
def letters():
    """Scores that tell almost any two texts apart."""

    async def score(state, target):
        text = "".join(message.text for message in state.messages if message.role == "assistant")
        low = sum(letter < "n" for letter in text) / max(1, len(text))
        return Score(value={"low": low, "length": sum(map(ord, text)) % 97}, explanation="counted")

    return score


@solver
def ask_again(cache=False):
    async def solve(state, generate):
        state = await generate(state, cache=cache)
        state.messages.append(ChatMessageUser(content="Sure?"))
        return await generate(state, cache=cache)

    return solve


def word_samples():
    return [Sample(word, target=word[0], metadata={"side": "ab"[number % 2]}) for number, word in enumerate(WORDS)]


@task
def talk(config=None, reducers=None, cache=False):
    return Task(
        dataset=word_samples(),
        solver=[system_message("Be brief."), ask_again(cache)],
        scorer=[includes(), letters()],
        config=GenerateConfig(**{"max_tokens": 12, **(config or {})}),
        epochs=Epochs(2, reducers) if reducers else None,
    )


async def flip(word: str) -> str:
    if word == "alarm":  # as a library with a timeout of its own does
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.alarm(0)
    if word == "raises":
        raise KeyError("no such word")
    if word == "objects":
        raise ToolError("try another")
    if word == "awaits":
        await asyncio.sleep(3600)
    if word == "blocks":
        time.sleep(3600)
    if word == "thread":
        await asyncio.to_thread(time.sleep, 3600)
    if word == "exits":
        os._exit(3)
    if word == "slow":
        await asyncio.sleep(1.5)
    if word == "queues":
        async with concurrency("queue", 1):
            await asyncio.sleep(0.4)
    if word == "leaks":
        return os.environ["SHOP_API_KEY"]
    while word == "resists":
        try:  # noqa: SIM105
            time.sleep(3600)
        except Exception:
            pass
    return word[::-1]


@task
def flips(words=WORDS, tool_choice="auto", message_limit=7):
    return Task(
        dataset=[Sample(word, target=word[::-1], metadata={"side": "a"}) for word in words],
        solver=[use_tools(ToolDef(flip, "flip", "Reverse", {"word": "A word"}), tool_choice=tool_choice), generate()],
        scorer=[includes(), letters()],
        config=GenerateConfig(max_tokens=80),
        message_limit=message_limit,
    )


@task
def shell(of_task=None, of_sample=None):
    return Task(
        dataset=[Sample("echo $((6 * 7))", target="42", sandbox=of_sample)],
        solver=[use_tools(bash()), generate()],
        scorer=includes(),
        sandbox=of_task,
    )


@scorer(metrics=[accuracy()])
def asks_a_model(name=None):
    async def score(state, target):
        return Score(value=float("GRADE: C" in (await get_model(name).generate("Grade it.")).completion))

    return score


@task
def graded(own_scorer=False, model=None):
    return Task(dataset=word_samples()[:2], scorer=asks_a_model(model) if own_scorer else model_graded_qa(model=model))


@scorer(metrics=[accuracy()])
def undecided():
    async def score(state, target):
        if state.input == "bee":
            return Score.unscored()
        return Score(value=float(state.input == "ant"))

    return score


@task
def partly_scored():
    return Task(dataset=word_samples(), scorer=undecided(), model="mockllm/model")


@task
def any_key():
    return Task(dataset=word_samples(), scorer=letters(), metrics={"*": [mean(), stderr()]})


@task
def shuffled():
    dataset = MemoryDataset([Sample(word, choices=list(WORDS), target="A") for word in WORDS])
    dataset.shuffle()
    dataset.shuffle_choices()
    return Task(dataset=dataset, scorer=includes())


@solver
def add_a_random_number():
    async def solve(state, generate):
        state.user_prompt.text += f" {random.random()}"
        state.choices.shuffle()
        return state

    return solve


@task
def draws_as_it_runs(words=WORDS):
    samples = [Sample(word, id=word, choices=list("abcdefgh"), target="A") for word in words]
    return Task(dataset=samples, solver=[add_a_random_number(), multiple_choice(shuffle=True)], scorer=includes())


@task
def random_targets():
    return Task(dataset=[Sample(word, target=str(random.SystemRandom().random())) for word in WORDS], scorer=includes())


@task
def pictured(image="red.png"):
    question = ChatMessageUser(content=[ContentImage(image=image), ContentText(text="What is it?")])
    return Task(dataset=[Sample([question], target="red")], scorer=includes())
