"""`mode=preview` accounts for every file and column."""

import json
import re

from genexp.app.preflight import preflight
from genexp.app.preview import preview
from genexp.runs.config import parse_config
from tests.data.support import save


def previewed(capsys, **config):
    """Return the output, and what it says that each column is read as."""
    config = parse_config({"mode": "preview", **config})
    preflight(config)
    preview(config)
    output = capsys.readouterr().out
    cells = [re.split(r" {2,}", line.strip()) for line in output.splitlines()]
    return output, {line[0]: line[1] for line in cells if len(line) > 1}


def test_the_files_and_columns_of_training_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    row = {"messages": turns, "Level": 3, "split": "test", "source": "web"}
    save(tmp_path / "data/train.jsonl", [row, row | {"system": "Be brief.", "late": 1}])
    for name in ("test.jsonl", "train_old.jsonl", "README.md", "notes.pdf"):
        save(tmp_path / "data" / name, [row])
    data = {"path": "data", "split": "train", "where": "level > 2"}
    output, read_as = previewed(capsys, model={"name": "generated:gpt2"}, data=data)
    for line in (
        "Read as json: data/train.jsonl\n",
        "Not read (not of the split 'train'): data/test.jsonl\n",
        "Not read (named after another file of the split 'train'): data/train_old.jsonl\n",
        "Not read (a readme or a licence): data/README.md\n",
        "Not read (not a data format): data/notes.pdf\n",
    ):
        assert line in output
    expected = {"messages": "messages", "Level": "where", "system": "by default"}
    expected |= dict.fromkeys(("split", "source", "late"), "not read")
    assert {name: read_as[name] for name in expected} == expected


def test_an_evaluators_own_keys_and_shots(tmp_path, capsys):
    rows = [{"q": "Why?", "a": "So", "topic": "law", "url": "u", "split": "test", "notes": "n"}]
    shots = {"n": 1, "path": str(save(tmp_path / "shots.jsonl", [{"q": "How?", "a": "Thus"}]))}
    data = {
        "rows": rows,
        "split": "test",
        "prompt": "{{ row.get('topic', '') }} {{ q }}",
        "target": "a",
        "fewshot": shots,
    }
    evaluator = {"type": "exact_match", "data": data, "group_by": "topic", "keep_columns": ["url"]}
    output, read_as = previewed(capsys, model={"name": "generated:gpt2"}, eval={"qa": evaluator})
    assert f"Read as json, for `fewshot`: {shots['path']}" in output
    expected = ["prompt", "target", "prompt, group_by", "keep_columns", "split", "not read"]
    assert [read_as[name] for name in rows[0]] == expected


def test_saved_predictions_are_previewed_with_no_model(tmp_path, capsys):
    saved = save(tmp_path / "saved.jsonl", [{"id": 1, "prediction": "a", "seconds": 2}])
    data = {"rows": [{"id": 1, "answer": "a"}], "target": "answer", "prediction_path": str(saved)}
    evaluators = {"qa": {"type": "exact_match", "data": data}}
    output, read_as = previewed(capsys, model={"name": "./no-such-model"}, eval=evaluators)
    assert "Read as predictions, matched by id" in output
    assert [read_as[name] for name in ("answer", "prediction", "seconds")] == ["target", "prediction", "not read"]


def test_the_ceiling_is_shown(capsys):
    calls = [json.dumps({"name": name, "arguments": {}}) for name in ("go", "go" * 100)]
    data = {"rows": [{"q": "Now?", "a": call} for call in calls], "prompt": "q", "target": "a"}
    evaluator = {"type": "tool_calls", "data": data, "generate": {"max_new_tokens": 64}}
    output, _ = previewed(capsys, model={"name": "generated:gpt2"}, eval={"qa": evaluator})
    assert "ceiling: 0.5000" in output
