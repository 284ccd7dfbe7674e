"""A back end of the user's own, which the config names, and which gets its requests as messages."""

import pytest

from genexp import Generation, GenexpError
from tests.support.jobs import run

BACKEND = {"_target_": f"{__name__}.Reverser", "suffix": "\nand more"}
ROWS = [{"q": question, "a": answer} for question, answer in (("abc", "cba"), ("de", "ed"), ("fg", "fg"))]


class Reverser:
    def __init__(self, suffix):
        self.suffix = suffix

    def generate(self, requests, options):
        for request in requests:
            if request.messages:
                assert [message["role"] for message in request.messages] == ["system", "user"]
                yield Generation((request.messages[-1]["content"][::-1] + self.suffix,), truncated=1)
            else:
                yield request.text[::-1] + self.suffix


def job(kind="exact_match", **data):
    evaluator = {"type": kind, "data": {"rows": ROWS, "prompt": "q", "target": "a", **data}}
    stop = {"generate": {"stop": "\n"}} if kind == "exact_match" else {}
    return {"mode": "eval", "backend": BACKEND, "model": {"name": "never/loaded"}, "eval": {"it": evaluator | stop}}


@pytest.mark.parametrize(("ranks", "data"), [(1, {}), (2, {"chat": True, "system": "Reverse it."})])
def test_it_answers_text_and_messages_on_any_number_of_ranks(tmp_path, ranks, data):
    done = run(tmp_path, job(**data), ranks=ranks)
    assert [sample["prediction"] for sample in done.samples("it", 0)] == ["cba", "ed", "gf"]
    metrics = done.results()["metrics"]
    assert (metrics["eval/it/exact_match"], metrics["eval/it/truncated"]) == (2 / 3, bool(data))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([job("perplexity")], "eval.it: needs the model's tokens"),
        ([job(), {"mode": "train"}], "backend: a back end of your own is for mode=eval"),
        ([job(), {"backend": {"sufix": ""}}], "Did you mean 'suffix'"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(tmp_path, layers, message):
    with pytest.raises(GenexpError, match=message):
        run(tmp_path, *layers)
