"""Files whose layout or cells could be misread without a word."""

import datetime
import json

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest

import genexp
from genexp.core.errors import GenexpError
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec

TABLE = {"q": ["a", "b"], "a": ["x", "y"]}
PAIRS = [("a", "x"), ("b", "y")]


def pairs(path, content=None, **spec):
    if content is not None:
        path.write_text(content)
    examples = iter_examples(DataSpec(**{"path": path, "prompt": "q", "target": "a", **spec}))
    return [(example.prompt, *example.references) for example in examples]


@pytest.mark.parametrize("orient", ["lists", "columns", "split"])
def test_a_table_that_was_saved_by_columns(tmp_path, orient):
    content = json.dumps(TABLE) if orient == "lists" else pd.DataFrame(TABLE).to_json(orient=orient)
    assert pairs(tmp_path / "a.json", content) == PAIRS


def test_squads_own_layout(tmp_path):
    questions = [{"id": str(n), "question": q, "answers": [{"text": a}]} for n, (q, a) in enumerate(PAIRS)]
    content = json.dumps({"version": "2", "data": [{"title": "T", "paragraphs": [{"context": "C", "qas": questions}]}]})
    fields = {"prompt": "{{context}} {{question}}", "target": "{{ answers | map(attribute='text') }}"}
    assert pairs(tmp_path / "a.json", content, **fields) == [("C a", "x"), ("C b", "y")]


def test_arrow_files(tmp_path):
    datasets.Dataset.from_dict(TABLE).save_to_disk(tmp_path / "saved")
    pyarrow.feather.write_feather(pa.table(TABLE), tmp_path / "a.arrow")
    assert pairs(next(tmp_path.glob("saved/*.arrow"))) == pairs(tmp_path / "a.arrow") == PAIRS


def test_parallel_text_files(tmp_path):
    for name, text in {"a.en": "a\n\nb\n", "a.de": "x\n\ny", "b.de": "X\n\nY\n\n", "short.de": "x\n"}.items():
        (tmp_path / name).write_text(text)

    def read(*targets):
        return pairs(tmp_path / "a.en", prompt=None, target=None, target_path=[tmp_path / name for name in targets])

    assert read("a.de") == PAIRS
    assert read("a.de", "b.de") == [("a", "x", "X"), ("b", "y", "Y")]
    with pytest.raises(GenexpError, match="short.de ends before line 3"):
        read("short.de")
    (tmp_path / "guess.de").write_text("x\nwrong\n")
    data = {"path": tmp_path / "a.en", "target_path": tmp_path / "a.de", "prediction_path": tmp_path / "guess.de"}
    scores = genexp.evaluate(None, None, {"it": {"type": "exact_match", "data": data | {"shuffle": True}}})
    assert scores["eval/it/exact_match"] == 0.5


def test_a_table_with_no_header(tmp_path):
    with pytest.raises(GenexpError, match="name its columns with `columns`"):
        pairs(tmp_path / "a.csv", 'a,"x | 1 | 2"\nb,y\n')
    assert pairs(tmp_path / "a.csv", columns=["q", "a"]) == [("a", "x | 1 | 2"), ("b", "y")]
    with pytest.raises(GenexpError, match="line 1: this is a header already"):
        pairs(tmp_path / "a.csv", "q,a\nb,y\n", columns=["q", "a"])


@pytest.mark.parametrize("content", ["sentence,label\ngood,pos\ntext,neg\nmore,pos\n", "sentence\ngood\ntext\nmore\n"])
def test_a_data_row_is_not_taken_for_the_header(tmp_path, content):
    with pytest.raises(GenexpError, match="unknown column 'text'"):
        pairs(tmp_path / "a.csv", content, prompt="text", target=None)


def test_an_option_of_another_format_is_not_ignored_silently(tmp_path, caplog):
    pairs(tmp_path / "a.jsonl", '{"q": "a", "a": "x"}', columns=["q", "a"])
    assert "`columns` has no effect" in caplog.text


@pytest.mark.parametrize(("name", "content"), [("a.csv", "c,q,a\n,a,x\n"), ("a.jsonl", '{"c":NaN,"q":"a","a":"x"}')])
def test_an_empty_cell_in_a_template_is_counted(tmp_path, caplog, name, content):
    assert pairs(tmp_path / name, content, prompt="{% if c %}{{c}}{% endif %}{{ c or '' }}{{q}}") == PAIRS[:1]
    assert not caplog.text
    assert pairs(tmp_path / name, prompt="{{c}}|{{q}}") == [("|a", "x")]
    assert "in 1 rows the column 'c' is empty" in caplog.text


@pytest.mark.parametrize("cell", ["['x', \"y's\"]", "['x'\n \"y's\"]"], ids=["pandas", "numpy"])
def test_a_list_that_was_written_into_a_cell(tmp_path, cell):
    pd.DataFrame({"q": ["a"], "a": [cell]}).to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(GenexpError, match="line 2: `target` looks like a list.*`list_cells`"):
        pairs(path)
    assert (pairs(path, list_cells=True), pairs(path, list_cells=False)) == ([("a", "x", "y's")], [("a", cell)])


SHOWN = [
    (0.25, "0%", "25%"),
    (0.125, "0.0%", "12.5%"),
    (1234.5, "#,##0.00", "1,234.50"),
    (3.5, '"$"0.00', "$3.50"),
    (-3.5, "#,##0.00\\ [$€-407]", "-3.50 €"),
    (-1200, "#,##0_);(#,##0)", "(1,200)"),
    (5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$5.00"),
    (2.5, "0", "3"),
    (2.675, "0.00", "2.68"),
    (1.5, "0.0#", "1.5"),
    (0.1 + 0.2, "General", "0.3"),
    (1e-05, "General", "0.00001"),
    (1500, "0.00E+00", "1500"),
    (1.5, "# ?/?", "1 1/2"),
    (datetime.datetime(2024, 3, 4), "dd/mm/yyyy", "04/03/2024"),
    (datetime.datetime(2024, 3, 4), "d\\ mmmm\\ yyyy", "4 March 2024"),
    (datetime.datetime(2024, 3, 4), "mm-dd-yy", "2024-03-04"),
    (datetime.time(21, 5), "h:mm AM/PM", "9:05 PM"),
    ("a_x000D_\nb", "General", "a\nb"),
]


def test_a_sheets_cells_read_as_it_shows_them(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["q", "a", "unused"])
    for number, (value, number_format, _) in enumerate(SHOWN, 2):
        book.active.append(["q", value, "#N/A"])
        book.active.cell(number, 2).number_format = number_format
    book.save(path := tmp_path / "a.xlsx")
    assert [answer for _, answer in pairs(path)] == [shown for _, _, shown in SHOWN]
    with pytest.raises(GenexpError, match="row 2: the cell in 'unused' shows the error #N/A"):
        pairs(path, target="unused")


@pytest.mark.parametrize(
    ("rows", "target", "cause"),
    [
        ([{"a": "x"}, {"a": []}], "a", "unanswerable: true"),
        ([{"a": ""}, {"a": ""}], "a", "as in every row so far"),
        ([{"a": "x #1"}, {"a": "y"}], "{{ a.partition('#')[2] }}", "check its template"),
    ],
)
def test_skipping_is_not_advised_where_it_would_hide_the_cause(rows, target, cause):
    with pytest.raises(GenexpError, match=cause) as caught:
        list(iter_examples(DataSpec(rows=rows, target=target)))
    assert "on_empty" not in str(caught.value)


def test_formulas_that_were_never_computed_are_named(tmp_path):
    book = openpyxl.Workbook()
    for row in (["q", "a"], ["a", "=1+1"]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(GenexpError, match="If it holds formulas"):
        pairs(tmp_path / "a.xlsx", on_empty="skip")


@pytest.mark.parametrize("text", ["✓", "€ x² 12", "# coding: cp1252 é", "→ ½ café"])
def test_utf8_with_a_few_symbols_is_not_taken_for_windows_1252(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(f"q,a\n{text},x\n".encode())
    assert pairs(tmp_path / "a.csv") == [(text, "x")]


@pytest.mark.parametrize("title", ["", "Questions, May\n\n", "Questions\n"])
@pytest.mark.parametrize("cell", ['"a,b"', ' "a,b"'])
def test_spaces_after_commas_beside_a_quoted_cell(tmp_path, title, cell):
    assert pairs(tmp_path / "a.csv", f"{title}id, q, a\n1,{cell}, x\n2, c, y\n") == [("a,b", "x"), ("c", "y")]
