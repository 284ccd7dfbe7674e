"""Evaluators as rewards: in a config, where they read tokens, and in a script, where they read TRL's columns."""

import json
import logging
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

import genexp
from genexp.core import ranks, secrets
from genexp.core.errors import GenexpError
from genexp.data.spec import DataSpec
from genexp.models.tiny import tiny_tokenizer
from genexp.rewards.settings import build_rewards
from genexp.training.trl_data import prompt_data
from tests.support.judge import mock_judge
from tests.support.models import causal_model, evaluated, texts
from tests.support.ranks import on_ranks, start_ranks
from tests.support.templates import assistant, call, codec_of, family_tokenizer, tool, user

SUM = {"rows": [{"q": "3 + 4?", "a": "7"}], "prompt": "q", "target": "a", "chat": True}
TIDE = [tool("tide", port="string")]
TIDE_CALL = assistant(tool_calls=[call("tide", port="Brest")])
# Each completion in Qwen3's syntax, with its score.
SUM_ANSWERS = {
    "<think>\nIt is 8.\n</think>\n\nSo 7.<|im_end|>": 1,
    "<think>\nIt is 7.\n</think>\n\nSo 8.<|im_end|>": 0,
    "<think>\nIt is 7, or is": 0,
    "<think>\nCheck: 1\n</think>\n\n7 Check: 9<|im_end|>": 1,
}
SUM_REWARD = {"type": "exact_match", "extract": r"\d+", "extract_which": "last", "generate": {"stop": "Check"}}
TIDE_ANSWERS = {
    '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>': 1,
    '<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call><|im_end|>': 0,
    '<tool_call>\n{"name": "tide", "argu<|im_end|>': 0,
    "At noon.<|im_end|>": 0,
}


@pytest.fixture(scope="module")
def codec():
    return codec_of(family_tokenizer("qwen3"))


def rewards_of(reward, data, codec, completions, positions=None, limit=200):
    """Call the first reward as TRL does, on texts that the model is taken to have written."""
    prepared = prompt_data(DataSpec(**data), codec, build_rewards(reward), limit)
    rows = prepared.rows[positions or [0] * len(completions)]
    ids = [codec.tokenize(text) for text in completions]
    function = prepared.reward_functions(None)[0]
    return function(prompts=rows.pop("prompt"), completions=completions, completion_ids=ids, **rows)


def letters(prediction, references, row):
    return sum(map(str.isalpha, prediction)) + 100 * len(prediction) + row["bonus"]


def test_a_reward_equals_the_evaluators_score_of_the_same_generation():
    """The evaluator stops at its stop string, where TRL writes on."""
    model, tokenizer = causal_model().eval(), tiny_tokenizer()
    rows = [{"q": prompt, "bonus": number} for number, prompt in enumerate(texts(range(3, 15)))]
    data = {"rows": rows, "prompt": "q"}
    completions = []
    for row in rows:
        prompt = torch.tensor([tokenizer(row["q"])["input_ids"]])
        completions.append(model.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :].tolist())
    stop = next(text for ids in completions if (text := tokenizer.decode(ids[3])).isascii())
    spec = {"type": "function", "function": letters, "generate": {"max_new_tokens": 6, "stop": stop}}
    expected = [sample["letters"] for sample in evaluated(model, {**spec, "data": data}).samples]

    prepared = prompt_data(DataSpec(**data), codec_of(tokenizer), build_rewards(spec), 8)
    columns = prepared.rows[:]
    (function,) = prepared.reward_functions(model.generation_config)
    assert function(columns.pop("prompt"), [""] * len(rows), completion_ids=completions, **columns) == expected
    assert len({score // 100 for score in expected}) > 1
    in_script = genexp.reward(spec, tokenizer)
    prompts, bonus = ([row[name] for row in rows] for name in ("q", "bonus"))
    assert in_script(prompts, [""] * len(rows), completion_ids=completions, bonus=bonus) == expected


def test_reasoning_and_stop_strings_are_read_as_in_evaluation(codec):
    assert rewards_of(SUM_REWARD, SUM, codec, list(SUM_ANSWERS)) == list(SUM_ANSWERS.values())


def test_calls_are_read_in_the_models_syntax(codec):
    data = {"rows": [{"messages": [user("Tide?"), TIDE_CALL], "tools": TIDE}]}
    assert rewards_of({"type": "tool_calls"}, data, codec, list(TIDE_ANSWERS)) == list(TIDE_ANSWERS.values())
    assert rewards_of({"type": "tool_calls", "metric": "name_accuracy"}, data, codec, list(TIDE_ANSWERS)) == [
        1,
        1,
        0,
        0,
    ]


def test_prompts_have_evaluations_tokens_and_rows_keep_their_references_in_a_shuffled_mix(codec):
    numbers = [{"q": f"Say {number}" + "!" * 300 * (number == 2), "a": str(number)} for number in range(6)]
    first = {"rows": numbers, "prompt": "q", "target": "a", "chat": True, "shuffle": True}
    second = {"rows": [{"prompt": [user("Say 9")], "a": "9"}], "target": "a", "weight": 2}
    data = {"mix": [first, second], "max_length": 300, "too_long": "skip"}
    prepared = prompt_data(DataSpec(**data), codec, build_rewards({"type": "exact_match"}), 200)
    assert (prepared.parts, prepared.counts["train_too_long"]) == ([(5, 1), (1, 2)], 1)
    asked = [codec.tokenizer.decode(ids).partition("Say ")[2][0] for ids in prepared.rows["prompt"]]
    assert asked != sorted(asked) == [*"013459"]
    served = codec.tokenizer.apply_chat_template([user("Say 9")], add_generation_prompt=True)["input_ids"]
    assert prepared.rows[5]["prompt"] == served
    assert codec.tokenizer.convert_tokens_to_ids("<|im_end|>") in prepared.end_ids
    assert rewards_of({"type": "exact_match"}, data, codec, asked, positions=list(range(6))) == [1] * 6


@dataclass(frozen=True, kw_only=True)
class Length(genexp.GenerationEvaluator):
    reduce = {"characters": genexp.Sum()}
    metrics = {"length": genexp.Metric("lower", mean_of="characters"), "distinct": genexp.Metric()}

    def score(self, example, prediction):
        return {"characters": len(prediction.text) + 0 / len(prediction.text)}


OWN = {"_target_": f"{__name__}:Length"}


def test_a_users_evaluator_is_a_reward_and_less_may_be_better(codec):
    assert rewards_of(OWN, SUM, codec, ["ab<|im_end|>", "abcd"]) == [-2, -4]


@dataclass(frozen=True, kw_only=True)
class Rephrasing(Length):
    def prepare(self, examples, codec):
        return [replace(example, messages=(user("Hello"),)) for example in examples]


def test_an_evaluator_whose_prompt_training_would_not_use_is_refused(codec):
    with pytest.raises(GenexpError, match="Rephrasing asks with a prompt of its own"):
        rewards_of({"_target_": f"{__name__}:Rephrasing"}, SUM, codec, ["7"])


def test_each_reward_has_a_name_and_a_weight():
    entries = [{"type": "exact_match"}, {"type": "exact_match", "weight": 0.5}, {"type": "tool_calls"}, OWN]
    entries += [{"type": "function", "function": letters, "weight": -1}, {"type": "exact_match", "name": "strict"}]
    names = ["exact_match", "exact_match_2", "tool_calls", "length", "letters", "strict"]
    assert {reward.name: reward.weight for reward in build_rewards(entries)} == dict(
        zip(names, [1, 0.5, 1, 1, -1, 1], strict=True)
    )


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"type": "text_overlap"}, "trainer.reward: TextOverlap has corpus metrics"),
        ({"type": "captioning"}, "trainer.reward: Captioning has corpus metrics"),
        ({**OWN, "metric": "distinct"}, "distinct is a corpus metric.*scores each answer: length"),
        ({"type": "perplexity"}, "Perplexity doesn't score a generated answer"),
        ({"type": "lm_eval"}, "trainer.reward: LmEval brings its own rows"),
        ({"type": "tool_calls", "turns": "all"}, "trainer.reward.turns: has no meaning"),
        ({"type": "judge", "against": "runs/sft"}, "trainer.reward.against: has no meaning"),
        ({**OWN, "every": 2}, "trainer.reward.every: has no meaning"),
        (
            [{"type": "exact_match"}, {"type": "exact_match", "normalise": "math"}],
            r"trainer.reward\[1\].normalise: unknown key",
        ),
        ({"type": "exact_match", "data": {"path": "a.csv"}}, "trainer.reward.data: a reward scores the training rows"),
        ({"type": "exact_match", "group_by": "topic"}, "trainer.reward.group_by: has no meaning"),
        ({"type": "exact_match", "generate": {"do_sample": True}}, "generate.do_sample: TRL does the sampling"),
        ({"type": "exact_match", "metric": "token_f"}, "Did you mean 'token_f1'"),
        ({"type": "exact_match", "weight": float("nan")}, "weight: must be a finite number"),
        ({"type": "exact_match", "weight": 0}, "every `weight` is 0"),
        ("exact_match", "must be an evaluator with a `type`"),
    ],
)
def test_what_cannot_be_a_reward_is_refused_by_its_key(reward, message):
    with pytest.raises(GenexpError, match=message):
        build_rewards(reward)


def test_data_without_references_is_refused(codec):
    with pytest.raises(GenexpError, match=r"trainer.reward: .* needs `target`"):
        rewards_of({"type": "exact_match"}, {**SUM, "target": None}, codec, ["7"])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"type": "function", "function": lambda text, *_: 1 / len(text)}, "raised ZeroDivisionError"),
        ({"type": "function", "function": lambda text, *_: 1 if text else float("nan")}, "the reward is nan"),
        ({"type": "function", "function": lambda text, *_: 1 if text else None}, "not a number"),
        (OWN, "ZeroDivisionError"),
    ],
)
def test_a_reward_that_fails_names_its_row(codec, reward, message):
    data = {**SUM, "rows": SUM["rows"] * 3}
    with pytest.raises(GenexpError, match=f"^trainer.reward: rows, row 3: .*{message}"):
        rewards_of(reward, data, codec, ["7", "<|im_end|>", "7"], positions=[0, 2, 1])


def test_a_function_with_several_metrics_must_say_which(codec):
    reward = {"type": "function", "function": lambda text, *_: {"short": len(text) < 2, "size": len(text)}}
    with pytest.raises(
        GenexpError, match=r"trainer\.reward\.metric: must say which of these is the reward: short, size"
    ):
        rewards_of(reward, SUM, codec, ["7"])
    assert rewards_of({**reward, "metric": "size"}, SUM, codec, ["7", "777"]) == [1, 3]


def test_a_judges_verdicts_are_rewards_and_its_key_stays_secret(codec, caplog):
    def verdict(rubric):
        return 500 if "down" in rubric else "Who knows." if "vague" in rubric else "5" if "\n7\n" in rubric else "2"

    key = "a-key-of-the-judge"
    with mock_judge(verdict) as server:
        judge = {"type": "judge", "base_url": server.url, "model": "judge", "api_key": key, "retries": 0}
        rewards = [judge | {"rubric": "{{ q }} {{ reference }} {{ prediction }}"}]
        assert rewards_of(rewards, SUM, codec, ["7", "8", "vague"]) == [5, 2, None]
        assert "rows, row 1: an answer gets no reward" in caplog.text
        with pytest.raises(GenexpError, match="rows, row 1: the answer couldn't be scored") as raised:
            rewards_of(rewards, SUM, codec, ["down"])
    assert server.asked[0]["key"] == f"Bearer {key}"
    assert key not in str(raised.value) + repr(build_rewards(rewards)) + json.dumps(secrets.redact({"reward": rewards}))


def two_steps(answers_by_rank):
    """One group of four completions lies across two ranks. Return the warnings."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("genexp").addHandler(handler)
    for answers in answers_by_rank:
        function = genexp.reward({"type": "function", "function": lambda text, *_: 1 / int(text), "name": "inverse"})
        for step in range(2):
            state = SimpleNamespace(global_step=step, max_steps=2)
            function([f"Prompt {step}"] * 2, [answers[ranks.rank()]] * 2, trainer_state=state)
        messages.append("next")
    return messages


def test_a_constant_reward_gets_one_warning_and_a_group_may_span_ranks():
    first, second = on_ranks(2, two_steps, ["12", "11"])
    assert second == ["next", "next"]
    assert [first[0], first[2]] == ["next", "next"]
    assert "inverse has not varied within any of 2 groups" in first[1]


def test_a_failure_on_one_rank_raises_on_all():
    for succeeded, error in start_ranks(2, two_steps, ["10"], timeout=60):
        assert not succeeded
        assert "the row with the prompt 'Prompt 0': lambda raised ZeroDivisionError" in error


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_a_script_gets_the_same_scores_from_trls_columns(codec, with_tokenizer):
    def scores(spec, answers, **cells):
        ids = [codec.tokenize(text) for text in answers]
        completions = [[assistant(text.removesuffix("<|im_end|>"))] for text in answers]
        function = genexp.reward(spec, codec.tokenizer if with_tokenizer else None)
        columns = {name: [cell] * len(answers) for name, cell in cells.items()}
        return function(
            prompts=[[user("Well?")]] * len(answers), completions=completions, completion_ids=ids, **columns
        )

    assert scores(SUM_REWARD, SUM_ANSWERS, solution="7") == list(SUM_ANSWERS.values())
    assert scores({**SUM_REWARD, "data": {"target": "{{ a + 4 }}"}}, SUM_ANSWERS, a=3) == list(SUM_ANSWERS.values())
    assert scores({"type": "tool_calls"}, TIDE_ANSWERS, answer=[TIDE_CALL], tools=TIDE) == list(TIDE_ANSWERS.values())
    assert scores({"type": "tool_calls"}, TIDE_ANSWERS, answer="No idea.") == [0, 0, 0, 1]


def test_a_script_takes_plain_texts_and_calls_that_trl_has_parsed():
    function = genexp.reward({"type": "exact_match", "normalize": "numeric"})
    assert function.__name__ == "exact_match"
    assert function(prompts=["3 + 4?"] * 2, completions=[" 7.0", "8"], answer=[7, 7]) == [1, 0]
    wrong_call = assistant(tool_calls=[call("tide", port="Oslo")])
    calls = genexp.reward({"type": "tool_calls"})
    assert calls([[user("Tide?")]] * 2, [[TIDE_CALL], [wrong_call]], answer=[[TIDE_CALL]] * 2) == [1, 0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"gold": ["7"]}, "must name the column of references"),
        ({"answer": ["7"], "solution": ["So 7"]}, "must say which"),
    ],
)
def test_a_script_never_guesses_the_column_of_references(columns, message):
    with pytest.raises(GenexpError, match=f"reward.data.target: {message}"):
        genexp.reward({"type": "exact_match"})(["3 + 4?"], ["7"], **columns)
