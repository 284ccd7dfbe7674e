"""Splits, slices and the rows that few-shot prompts take."""

import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from genexp.app.preflight import preflight
from genexp.core.errors import GenexpError
from genexp.data.loading import iter_examples, with_default_columns
from genexp.data.spec import CAPTION_COLUMNS, DataSpec
from tests.support.jobs import composed

ROWS = [{"q": f"q{number}", "a": "x"} for number in range(23)]


def prompts(**spec):
    return [example.prompt for example in iter_examples(DataSpec(**{"prompt": "q", "target": "a", **spec}))]


def save(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    save(folder / "shards/train-0.jsonl", ROWS[:9])
    save(folder / "shards/train-1.jsonl", ROWS[9:])
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(folder / "dict")
    datasets.Dataset.from_list(ROWS).save_to_disk(folder / "single")
    paths = [save(folder / "a.jsonl", ROWS), *(folder / name for name in ("shards", "shards/*", "dict", "single"))]
    return [{"rows": ROWS}, *({"path": path} for path in paths)]


@given(st.sampled_from(["", "%"]), *[st.none() | st.integers(-23, 23)] * 2)
def test_a_slice_takes_the_rows_that_datasets_takes(sources, unit, start, stop):
    ends = ["" if end is None else f"{end * (4 if unit else 1)}{unit}" for end in (start, stop)]
    split = f"train[{':'.join(ends)}]"
    (part,) = datasets.ReadInstruction.from_spec(split).to_absolute({"train": len(ROWS)})
    if expected := [row["q"] for row in ROWS[part.from_ : part.to]]:
        assert all(prompts(**source, split=split) == expected for source in sources)


def test_slices_join_and_apply_to_generated_data():
    assert prompts(rows=ROWS, split="train[:1] + train[-1:]") == ["q0", "q22"]
    dates = {"path": "generated:dates", "prompt": "iso", "target": "iso"}
    assert prompts(**dates, split="val[2:4]") == prompts(**dates, split="validation", limit=4)[2:]
    with pytest.raises(GenexpError, match="split: .*not a name or a slice"):
        prompts(rows=ROWS, split="train[:80")


def test_a_split_column_picks_the_rows(tmp_path):
    path = save(tmp_path / "a.jsonl", [row | {"split": ("train", "val")[n > 19]} for n, row in enumerate(ROWS)])
    for source in (path, tmp_path, tmp_path / "*.jsonl"):
        assert prompts(path=source, split="validation") == ["q20", "q21", "q22"]
    assert prompts(path=path, split="val[1:]") == ["q21", "q22"]
    with pytest.raises(GenexpError, match="in the column 'split', unknown split 'test'"):
        prompts(path=path, split="test")
    assert len(prompts(rows=[row | {"split": "hard"} for row in ROWS], split="test")) == len(ROWS)


def test_karpathys_caption_file(tmp_path):
    images = [
        {"filepath": "val2014", "filename": f"{split}.jpg", "split": split, "sentences": [{"raw": split}, {"raw": "b"}]}
        for split in ("train", "restval", "val", "test")
    ]
    (tmp_path / "dataset_coco.json").write_text(json.dumps({"images": images, "dataset": "coco"}))
    spec = with_default_columns(DataSpec(path=tmp_path / "dataset_coco.json", split="train+restval"), CAPTION_COLUMNS)
    assert [(example.image, example.references) for example in iter_examples(spec)] == [
        (tmp_path / f"val2014/{split}.jpg", (split, "b")) for split in ("train", "restval")
    ]


def test_validation_finds_val_in_a_dataset_and_a_glob(tmp_path):
    parts = {"train": ROWS[:20], "val": ROWS[20:]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}).save_to_disk(
        tmp_path / "d"
    )
    for name, rows in parts.items():
        save(tmp_path / f"{name}.jsonl", rows)
    for path in (tmp_path / "d", tmp_path / "*.jsonl"):
        assert prompts(path=path, split="validation") == ["q20", "q21", "q22"]


@pytest.mark.parametrize(
    ("names", "joined"),
    [
        (["test", "test_predictions", "predictions_test", "test (1)"], 1),
        (["qa_test", "qa_test_outputs", "predictions_qa_test"], 1),
        (["test", "predictions/test", "output/test"], 1),
        (["test/anatomy", "test/lab_results"], 2),
        (["test-00000-of-00002", "test-00001-of-00002"], 2),
        (["test_part1", "test_part2"], 2),
        (["algebra_test", "biology_test", "college_biology_test"], 3),
    ],
)
def test_files_that_only_mention_the_split_are_not_joined_to_it(tmp_path, names, joined):
    for name in (*names, "train"):
        save(tmp_path / f"{name}.jsonl", [{"q": name, "a": "x"}])
    assert prompts(path=tmp_path, split="test") == names[:joined]


@pytest.mark.parametrize("shots", [{"path": "./a.jsonl"}, {"path": "link.jsonl"}, {"path": "a.*"}, {"split": "train"}])
def test_a_shot_is_never_scored_however_its_file_is_named(tmp_path, monkeypatch, shots):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.jsonl").symlink_to(save(tmp_path / "a.jsonl", ROWS[:3]))
    assert prompts(path="a.jsonl", split="test", fewshot={"n": 2, **shots}) == ["q0 x\n\nq1 x\n\nq2"]


def test_shots_from_another_slice_or_seed_take_only_their_own_rows():
    assert prompts(rows=ROWS, split="a[1:3]", fewshot={"n": 2, "split": "a[:2]"}) == ["q0 x\n\nq1 x\n\nq2"]
    rendered = prompts(path="generated:tickets", prompt="text", target="topic", seed=5, fewshot=1)
    assert not any(prompt.startswith(prompt.rpartition("\n")[2]) for prompt in rendered)


@pytest.mark.parametrize(
    ("overrides", "shared"),
    [
        ([], 23),
        (["data.path=a.*"], 23),
        (["data.split='train[:20]'", "eval.exact_match.data.split='train[18:]'"], 2),
        (["data.split='train[:20]'", "eval.exact_match.data.split='train[20:]'"], 0),
    ],
)
def test_evaluating_on_training_rows_is_warned_of(tmp_path, monkeypatch, caplog, overrides, shared):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "a.jsonl", ROWS)
    preflight(composed("data.path=a.jsonl", "data.prompt=q", "data.target=a", "eval=[exact_match]", *overrides))
    assert f"{shared} of its rows are training rows" in caplog.text if shared else not caplog.text


def test_dev_and_val_are_two_splits_where_both_exist(tmp_path):
    rows = [{"q": name, "a": "x", "split": name} for name in ("dev", "val")]
    for row in rows:
        save(tmp_path / row["q"] / f"anatomy_{row['q']}.jsonl", [{"q": row["q"], "a": "x"}])
    for source in ({"path": tmp_path}, {"rows": rows}):
        assert [prompts(**source, split=name) for name in ("dev", "val")] == [["dev"], ["val"]]
        with pytest.raises(GenexpError, match="dev (or|and) val"):
            prompts(**source, split="validation")


@pytest.mark.parametrize(
    ("split", "names"), [("validation", ["val/code_eval", "val/maths"]), ("train", ["train", "training/extra"])]
)
def test_one_split_may_be_spelled_two_ways(tmp_path, split, names):
    for name in names:
        save(tmp_path / f"{name}.jsonl", [{"q": name, "a": "x"}])
    assert sorted(prompts(path=tmp_path, split=split)) == names


@pytest.mark.parametrize("layout", ["{}.{}", "{}/{}.txt"])
def test_parallel_references_are_of_the_sources_split(tmp_path, layout):
    for split in ("train", "dev", "val"):
        for side in ("src", "tgt"):
            (path := tmp_path / layout.format(split, side)).parent.mkdir(exist_ok=True)
            path.write_text(f"{split} {side}")

    def pairs(split, of_targets):
        paths = {"path": layout.format("*", "src"), "target_path": layout.format(of_targets, "tgt")}
        spec = DataSpec(**{key: str(tmp_path / name) for key, name in paths.items()}, split=split)
        return [(example.prompt, *example.references) for example in iter_examples(spec)]

    assert pairs("dev", "*") == [("dev src", "dev tgt")]
    with pytest.raises(GenexpError, match="train.tgt.* is of another split than .*dev.src"):
        pairs("dev", "train")
