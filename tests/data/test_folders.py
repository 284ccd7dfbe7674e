"""Which files and rows a folder, a list of files and a split stand for."""

import json

import datasets
import pytest

from genexp.core.errors import GenexpError
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec
from tests.data.support import save, scored


def texts(**spec):
    return [example.text for example in iter_examples(DataSpec(text="text", **spec))]


def save_named(folder, *names):
    """Each file holds one row, whose text is the file's name."""
    for name in names:
        if name.endswith(".jsonl"):
            save(folder / name, [{"text": name}])
        else:
            (folder / name).write_text(name)


@pytest.mark.parametrize(
    "names",
    [
        ["license-plates.jsonl", "signs.jsonl"],
        ["Licence types/a.jsonl", "license.jsonl", "readme-summaries.jsonl"],
        ["license-plates.txt", "readme writing.txt", "signs.txt"],
        ["metadata.jsonl", "signs.jsonl"],
    ],
)
def test_data_is_read_whatever_it_is_called_and_documents_are_not(tmp_path, names):
    save_named(tmp_path, *names, "README.txt", "license.txt", "LICENSE-MIT.txt", "README_zh.txt", "README.md")
    assert texts(path=tmp_path) == names


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.json", '{"name": "trees", "logo": "tree.png"}'),
        ("metadata.json", '["not", "rows"]'),
        ("Metadata.jsonl", '{"file": "test.jsonl", "rows": 1}'),
        ("metadata.csv", "column,meaning\ntext,a name\n"),
        ("dataset_info.json", '{"version": 2}'),
    ],
)
def test_a_description_hides_no_data(tmp_path, caplog, name, content):
    save_named(tmp_path, "test.jsonl")
    (tmp_path / name).write_text(content)
    assert texts(path=tmp_path, split="test") == ["test.jsonl"]
    assert not caplog.text
    assert texts(path=tmp_path) == ["test.jsonl"]
    assert name in caplog.text


def test_a_list_of_images_is_the_data_unless_only_other_files_have_the_split(tmp_path):
    save(tmp_path / "metadata.jsonl", [{"picture": "a.JPG", "text": "a cat"}])
    save_named(tmp_path, "notes.txt", "test.jsonl")
    assert texts(path=tmp_path) == ["a cat"]
    assert texts(path=tmp_path, split="test") == ["test.jsonl"]


def test_a_file_called_state_does_not_make_a_saved_dataset(tmp_path):
    save_named(tmp_path, "test.jsonl")
    (tmp_path / "state.json").write_text("{}")
    assert texts(path=tmp_path, split="test") == ["test.jsonl"]


def test_an_arrow_file_is_not_left_out_silently(tmp_path, caplog):
    save_named(tmp_path, "a.jsonl", "b.arrow")
    assert texts(path=tmp_path) == ["a.jsonl"]
    assert "b.arrow" in caplog.text


def test_a_name_that_only_starts_like_another_is_not_derived_from_it(tmp_path):
    save_named(tmp_path, "test_art.jsonl", "test_arthritis.jsonl", "test_art_old.jsonl")
    assert texts(path=tmp_path, split="test") == ["test_art.jsonl", "test_arthritis.jsonl"]


@pytest.mark.parametrize(("early", "split"), [("extra", "test"), ("dev", "val")])
def test_the_whole_split_column_is_looked_at(early, split):
    rows = [{"text": "early", "split": early}] * 1500 + [{"text": "late", "split": split}]
    assert texts(rows=rows, split=split) == ["late"]


def test_a_split_column_that_is_passed_over_or_narrows_a_split_is_warned_of(tmp_path, caplog):
    assert texts(rows=[{"text": "a", "split": "hard"}], split="test") == ["a"]
    assert "reads all its rows" in caplog.text
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "split": ["train", "test"]})
    datasets.DatasetDict(test=rows.class_encode_column("split")).save_to_disk(tmp_path)
    assert texts(path=tmp_path, split="test") == ["b"]
    assert "only the rows whose `split` column says so" in caplog.text


@pytest.mark.parametrize(
    ("files", "split", "expected"),
    [
        ("test.jsonl", "test", ["test.jsonl"]),
        ("questions.jsonl", "validation[:1]", ["questions.jsonl"]),
        (("train.jsonl", "test.jsonl"), "test", ["test.jsonl"]),
        ("t*.jsonl", "test", ["test.jsonl"]),
        ("mixed.jsonl", "test", ["held out"]),
        (("train.jsonl", "questions.jsonl"), "train", ["train.jsonl", "questions.jsonl"]),
        ("train.jsonl", "test", None),
    ],
)
def test_data_files_take_any_split(tmp_path, monkeypatch, files, split, expected):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    save_named(tmp_path, "train.jsonl", "test.jsonl", "questions.jsonl")
    save(tmp_path / "mixed.jsonl", [{"text": "seen", "split": "train"}, {"text": "held out", "split": "test"}])
    for path in ("json", str(tmp_path)):
        if expected:
            assert texts(path=path, data_files=files, split=split) == expected
        else:
            with pytest.raises(GenexpError, match="unknown split 'test'"):
                texts(path=path, data_files=files, split=split)


def test_where_tells_long_ids_apart(tmp_path):
    (tmp_path / "a.csv").write_text("text,id\na,9007199254740992\nb,9007199254740993\nc,1_2\n")
    assert texts(path=tmp_path / "a.csv", where="id == 9007199254740993 or id == 12") == ["b"]


def test_a_prediction_finds_its_row_where_pandas_wrote_the_id_as_a_float(tmp_path):
    (tmp_path / "saved.json").write_text(json.dumps([{"id": 2.0, "prediction": "b"}, {"id": 1.0, "prediction": "a"}]))
    rows = [{"id": 1, "references": "a"}, {"id": 2, "references": "b"}]
    assert scored("exact_match", rows=rows, prediction_path=tmp_path / "saved.json")["exact_match"] == 1


@pytest.mark.parametrize("stray", ["test.", "tset", ""])
def test_a_row_in_no_usual_split_is_warned_of(caplog, stray):
    rows = [{"text": "a", "split": "test"}, {"text": "b", "split": "train"}]
    assert texts(rows=rows, split="test") == ["a"]
    assert not caplog.text
    assert texts(rows=[*rows, {"text": "c", "split": stray}], split="test") == ["a"]
    assert f"not read: 1 with {stray!r}" in caplog.text
