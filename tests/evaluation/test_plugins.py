"""Users' evaluators, and `check_evaluator`."""

import sys
from dataclasses import dataclass

import pytest
import transformers

import genexp
from genexp.evaluation.registry import BUILT_IN, build_evaluators
from genexp.models.tiny import tiny_config, tiny_tokenizer
from tests.support.docs import save_files
from tests.support.jobs import HELD_OUT, SHARDED, composed, run
from tests.support.models import causal_model, generation_of, lively, texts
from tests.support.ranks import on_ranks
from tests.support.vision import VISION_MODELS, captioned_images
from tests.support.weights import curve, sampled

EVERY_STEP = {"trainer": {"eval_steps": 1, "learning_rate": 2e-2}}
PROMPTS = texts([3, 9, 4, 12, 7])


@pytest.fixture(autouse=True, scope="module")
def _quick_ranks():
    on_ranks(1, int)  # starts the fork server with this suite's imports, before `check_evaluator` starts a bare one


@pytest.fixture
def documented(tmp_path):
    save_files("docs/own-code.md", tmp_path)
    return {"_target_": f"{tmp_path / 'variety.py'}:Variety", "data": HELD_OUT, "generate": {"max_new_tokens": 8}}


def test_the_documented_plugin_passes_its_check_and_drives_selection(tmp_path, documented):
    assert genexp.check_evaluator(documented)["n"] == 7
    done = run(
        tmp_path / "run", SHARDED, {"eval": {"mine": documented}, "select": "mine/distinct"}, EVERY_STEP, ranks=2
    )
    words = [word for text in sampled(done, "mine", 4) for word in text.split()]
    assert curve(done, "mine/distinct")[4] == len(set(words)) / max(1, len(words))
    assert curve(done, "mine/words")[4] == len(words) / 7
    scores, best = curve(done, "mine/distinct"), done.results()["best"]
    assert best["value"] == scores[best["step"]] == max(scores.values()) > min(scores.values())
    assert best["metric"] == "eval/mine/distinct"


def test_a_plugin_by_entry_point(tmp_path, documented, monkeypatch):
    info = tmp_path / "variety-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: variety\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[genexp.evaluators]\nvariety = variety:Variety\n")
    monkeypatch.syspath_prepend(tmp_path)
    (built,) = build_evaluators({"mine": {"type": "variety", "data": HELD_OUT}}).values()
    assert type(built) is sys.modules.pop("variety").Variety


@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - {"inspect", "judge", "lm_eval"}))  # tested apart, on ranks
def test_every_built_in_passes_the_check(tmp_path, name):
    model, tokenizer = causal_model(), tiny_tokenizer()
    config = generation_of(PROMPTS, max_new_tokens=6) | {"type": name}
    rows = [{"text": text, "label": number % 2, "choices": ["a", "bc"]} for number, text in enumerate(PROMPTS)]
    if name == "captioning":
        model, tokenizer = VISION_MODELS["git"]()
        config["data"] = {"rows": captioned_images(tmp_path, 5)}
    elif name == "classification":
        model = transformers.GPT2ForSequenceClassification(tiny_config(pad_token_id=256))
    elif name == "regression":
        model = transformers.GPT2ForSequenceClassification(tiny_config(pad_token_id=256, num_labels=1))
    elif name == "function":
        config["function"] = lambda prediction, references, row: len(set(prediction))
    elif name == "tool_calls":
        tokenizer.chat_template = composed("+experiment=tool_calling").model.chat_template
        model = causal_model(n_positions=2048)
        config["data"] = {"path": "generated:tools", "limit": 5, "messages": "messages", "tools": "tools"}
    if name in ("classification", "regression", "perplexity", "multiple_choice"):
        config = {"type": name, "data": {"rows": rows, "prompt" if name == "multiple_choice" else "text": "text"}}
    assert genexp.check_evaluator(config, lively(model), tokenizer)["n"] == 5


def test_the_check_catches_a_score_that_depends_on_the_shard():
    @dataclass(frozen=True, kw_only=True)
    class ShareOfShard(genexp.GenerationEvaluator):
        reduce = {"share": genexp.Sum()}
        metrics = {"share": genexp.Metric(mean_of="share")}

        def predict(self, model, requests):
            return [genexp.Generation((str(1 / len(requests)),))] * len(requests)

        def score(self, example, prediction):
            return {"share": float(prediction.text)}

    with pytest.raises(AssertionError, match="1 ranks and 2 ranks disagree at metrics/share"):
        genexp.check_evaluator(ShareOfShard(data=HELD_OUT))
