"""`where`, `data_files`, `streaming`, and holding out a slice."""

import json

import pytest

from genexp.core.errors import GenexpError
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec


def read(**spec):
    return [example.text for example in iter_examples(DataSpec(text="q", **spec))]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("level > 2", "bc"),
        ("level == '10'", "c"),
        ("checked", "ac"),
        ("level + level == 6 or 2 * level == 2", "ab"),
        ("level % 2 != 0", "ab"),
        ("{{ topic in ['law', 'art'] and not checked }}", "b"),
    ],
)
def test_where_reads_a_table_as_it_reads_json(tmp_path, where, kept):
    (tmp_path / "a.csv").write_text("q,level,checked,topic\na,1,TRUE,law\nb,3,FALSE,art\nc,10,TRUE,sea\n")
    assert read(path=str(tmp_path / "a.csv"), where=where) == list(kept)
    if "'10'" not in where:
        rows = zip("abc", (1, 3, 10), (True, False, True), ("law", "art", "sea"), strict=True)
        rows = [dict(zip(("q", "level", "checked", "topic"), row, strict=True)) for row in rows]
        assert read(rows=rows, where=where) == list(kept)


@pytest.mark.parametrize(
    ("where", "message"), [("levle > 1", "Did you mean 'level'"), ("level >", "where"), ("level > 5", "where")]
)
def test_a_condition_that_cannot_be_meant_is_refused(where, message):
    with pytest.raises(GenexpError, match=message):
        read(rows=[{"q": "a", "level": 1}], where=where)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_held_out_slice_shares_no_row_with_the_rest(shuffle):
    rows = [{"q": str(number)} for number in range(40)]
    training = read(rows=rows, split="train[:90%]", shuffle=shuffle, seed=1)
    held_out = read(rows=rows, split="train[90%:]", shuffle=shuffle, seed=2)
    assert (len(held_out), sorted(training + held_out, key=int)) == (4, [row["q"] for row in rows])


def test_a_stream_is_read_no_further_than_its_limit(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"q": letter}) + "\n" for letter in "abcd"))
    (tmp_path / "b.jsonl").write_text("{ this part is never reached")
    source = {"path": "json", "data_files": {"train": [str(tmp_path / f"{name}.jsonl") for name in "ab"]}}
    assert read(**source, streaming=True, limit=2, where="q != 'a'") == ["b", "c"]
    with pytest.raises(GenexpError, match="loading `data_files` failed"):
        read(**source, limit=2)


def test_a_revision_reaches_the_hub_library(monkeypatch):
    import datasets

    def load_dataset(path, name, split, revision):
        return datasets.Dataset.from_list([{"q": f"{path}@{revision}"}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read(path="someone/corpus", split="train", revision="v2") == ["someone/corpus@v2"]


@pytest.mark.parametrize(("where", "kept"), [("a >= 1", "x"), ("a == b", "x"), ("not a", "y"), ("a == ''", "y")])
def test_where_with_an_empty_cell_and_two_spellings_of_a_number(tmp_path, where, kept):
    (tmp_path / "a.csv").write_text("q,a,b\nx,1,1.0\ny,,2\n")
    assert read(path=str(tmp_path / "a.csv"), where=where) == [kept]
