"""Rewards and pairs in whole jobs: the preview, a resume's checks, secrets, and the examples of docs/rewards.md."""

import re

import pytest
import yaml

from genexp.core.errors import GenexpError
from genexp.core.secrets import redact
from genexp.models.tiny import tiny_model, tiny_tokenizer
from genexp.runs import resume
from genexp.runs.config import parse_config
from genexp.runs.folder import RunFolder
from tests.data.test_preview_sources import previewed
from tests.support.commands import command
from tests.support.docs import code_blocks, save_files
from tests.support.harness import write_rows
from tests.support.jobs import merged
from tests.support.judge import mock_judge
from tests.support.ranks import on_ranks
from tests.support.templates import assistant, user

TINY = {"name": "generated:gpt2"}
SUMS = [{"question": f"{number} + 1?", "answer": str(number + 1), "hint": "Add."} for number in range(4)]
JUDGE = {
    "type": "judge",
    "base_url": "http://127.0.0.1:9/v1",
    "model": "judge",
    "rubric": "{{ hint }} {{ prediction }}",
}


def test_the_preview_of_pairs(capsys, caplog):
    asked = [user("Sky?")]
    row = {"prompt": "Sky?", "chosen": [*asked, assistant("Blue")], "rejected": [*asked, assistant("Red")], "score": 1}
    rows = [row, row | {"rejected": row["chosen"]}]
    output, read_as = previewed(capsys, model=TINY, trainer={"method": "dpo"}, data={"rows": rows})
    assert output.count("Sky?") == 1
    assert re.search(r"chosen: +⟦ ?Blue.*⟧\nrejected: ⟦ ?Red.*⟧", output, re.DOTALL)
    assert "1 pairs, 0 of them cut to fit.\nThe chosen answer is the longer one in 100%" in output
    assert [read_as[column] for column in row] == ["prompt", "chosen", "rejected", "not read"]
    assert "1 rows have the same `chosen` and `rejected`, and are left out; the first is rows, row 2" in caplog.text


def test_the_preview_of_prompts_and_rewards(capsys):
    data = {"mix": [{"rows": SUMS}, {"rows": SUMS[:1], "weight": 3}], "prompt": "question", "target": "answer"}
    with mock_judge(lambda _: "5") as server:
        rewards = [{"type": "exact_match"}, JUDGE | {"base_url": server.url, "weight": 0.25}]
        trainer = {"method": "grpo", "reward": rewards, "max_completion_length": 8}
        output, read_as = previewed(capsys, model=TINY, trainer=trainer, data=data)
    assert "2 + 1?\n-> ['3']\n" in output
    assert "4 prompts, 0 of them cut to leave 8 tokens." in output
    assert read_as["hint"] == "trainer.reward[1].rubric"
    assert re.search(r"judge +score +0.25", output)
    assert "75.0%" in output


def test_a_resume_may_move_a_judge_and_needs_its_key_again_but_may_not_change_a_reward():
    def values(**judge):
        rewards = [{"type": "exact_match"}, JUDGE | {"api_key": "a-key-of-the-judge"} | judge]
        return {"data": {"path": "sums.jsonl"}, "trainer": {"method": "grpo", "reward": rewards}}

    saved = redact(values())
    assert not resume.changes(parse_config(saved), parse_config(values(base_url="http://127.0.0.1:8/v1", weight=1)))
    changed = resume.changes(parse_config(saved), parse_config(values(weight=2, scale=[0, 9])))
    assert list(changed) == ["trainer.reward.1.scale", "trainer.reward.1.weight"]
    with pytest.raises(GenexpError, match=r"trainer\.reward\.1\.api_key is a secret"):
        resume.check_secrets_given(saved)


@pytest.mark.slow
def test_the_documented_config_with_a_judge_whose_key_is_in_no_file(tmp_path):
    save_files("docs/rewards.md", tmp_path)
    write_rows(tmp_path / "train.jsonl", SUMS)
    (documented,) = map(yaml.safe_load, code_blocks("docs/rewards.md", "yaml"))
    quick = {"max_steps": 1, "save_steps": 1, "logging_steps": 1, "max_completion_length": 6}
    values = merged(documented, {"model": TINY, "trainer": quick, "launch": {"device": "cpu"}})
    key = "a-key-of-the-judge"
    with mock_judge(lambda _: "4") as server:
        values["trainer"]["reward"].append(JUDGE | {"base_url": server.url})
        (tmp_path / "conf/experiment").mkdir(parents=True)
        (tmp_path / "conf/experiment/sums.yaml").write_text("# @package _global_\n" + yaml.safe_dump(values))
        overrides = [f"trainer.reward.2.api_key={key}", "hydra.run.dir=run", "wandb.mode=disabled"]
        output = command("--config-dir", "conf", "+experiment=sums", *overrides, cwd=tmp_path)
    done = RunFolder(tmp_path / "run")
    step = next(event for event in done.events() if "train/reward" in event)
    assert (step["train/rewards/is_brief/mean"], step["train/rewards/judge/mean"]) == (1, 4)
    assert step["train/reward"] == pytest.approx(step["train/rewards/exact_match/mean"] + 0.2 + 4)
    assert "trainer.reward[1]: is_brief has not varied within any of 1 groups" in output
    assert list(done.results()["provenance"]["code"]) == ["metrics.py"]
    assert server.asked[0]["key"] == f"Bearer {key}"
    assert key not in output
    assert not [path for path in done.path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]

    added = "eval.sums={type: exact_match, data: {path: train.jsonl, prompt: question, target: answer}}"
    assert "sums" in command("evaluate", "run", "--steps", "0", added, cwd=tmp_path)  # It needs no judge and no key.


@pytest.mark.slow
def test_the_documented_script_trains_with_trls_own_trainer(tmp_path):
    def train():
        import datasets
        import trl

        options = {"max_steps": 1, "max_completion_length": 1, "num_generations": 2, "per_device_train_batch_size": 4}
        tokenizer = tiny_tokenizer()
        # The model can write only a 7, which is right for one of the two rows.
        only_seven = {"suppress_tokens": [i for i in range(len(tokenizer)) if tokenizer.decode(i) != "7"]}
        names = {
            "model": tiny_model(),
            "tokenizer": tokenizer,
            "args": trl.GRPOConfig(
                tmp_path, use_cpu=True, bf16=False, logging_steps=1, generation_kwargs=only_seven, **options
            ),
            "dataset": datasets.Dataset.from_list(
                [{"prompt": [user("Guess")], "solution": gold} for gold in ("7.0", "8")]
            ),
        }
        exec(code_blocks("docs/rewards.md", "python")[-1], names)
        names["trainer"].train()
        return names["trainer"].state.log_history[0]["rewards/exact_match/mean"]

    assert on_ranks(1, train) == [0.5]
