"""Files as people really save them read as clean ones do, or get a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from genexp.core.errors import GenexpError
from genexp.data import limits
from genexp.data.formats import json_rows
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec

PAIRS = [("Où est le café?", "007"), ('He said "hi", twice;\nthen left', "NA"), ("€5 or\t6", "None"), ("last", "1.50")]
RECORDS = [{"question": question, "gold_answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter=",", header=("question", "gold_answer"), rows=PAIRS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return text.getvalue()


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def pairs_in(path, **options):
    spec = DataSpec(**{"path": path, "prompt": "question", "target": "gold_answer", **options})
    return [(example.prompt, *example.references) for example in iter_examples(spec)]


def workbook(*sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"Sheet{number}")
        for row in rows:
            sheet.append(row)
    book.save(stream)
    return stream.getvalue()


def parquet():
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(RECORDS), stream)
    return stream.getvalue()


SHEET = [("question", "gold_answer"), *PAIRS]
FORMS = {
    "clean.csv": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.csv": table().encode("utf-16"),
    "utf16_no_bom.csv": table().encode("utf-16-le"),
    "windows.csv": table().encode("cp1252"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "old_mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": table(";"),
    "declared.csv": "sep=;\n" + table(";"),
    "tabs.csv": table("\t"),
    "tabs.tsv": table("\t"),
    "excel_unicode.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "all_quoted.csv": table(quoting=csv.QUOTE_ALL),
    "UPPER.CSV": table(),
    "spaced_header.csv": table(header=(" Question ", "Gold Answer")),
    "empty_rows.csv": table(rows=[(), *PAIRS[:2], ("", ""), *PAIRS[2:], (), ()]),
    "title.csv": "Exported questions,\n\n" + table(),
    "trailing_columns.csv": table(header=("question", "gold_answer", ""), rows=[(*pair, "") for pair in PAIRS]),
    "no_last_break.csv": table().rstrip(),
    "packed.csv.gz": gzip.compress(table().encode()),
    "my données [v2] (1)/é.csv": table(),
    "clean.jsonl": JSONL,
    "bom_crlf_blank.jsonl": JSONL.replace("}\n", "}\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "windows.jsonl": JSONL.encode("cp1252"),
    "typed_number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "packed.JSONL.GZ": gzip.compress(JSONL.encode()),
    "packed.jsonl.bz2": bz2.compress(JSONL.encode(), compresslevel=1),
    "packed.jsonl.xz": lzma.compress(JSONL.encode()),
    "book.xlsx": workbook(SHEET),
    "cover_sheet_and_title.XLSX": workbook([("About this file",)], [("Questions",), (), *SHEET]),
    "table.parquet": parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_as_the_clean_file(tmp_path, name):
    assert pairs_in(saved(tmp_path, name, FORMS[name])) == PAIRS


def test_excel_numbers_read_as_they_are_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in [("question", "gold_answer"), ("a", 7), ("b", 1.5), ("c", 3)]:
        book.active.append(row)
    book.active["B2"].number_format, book.active["B3"].number_format = "000", "0.00"
    book.save(tmp_path / "a.xlsx")
    assert pairs_in(tmp_path / "a.xlsx") == [("a", "007"), ("b", "1.50"), ("c", "3")]


def test_stray_quotes_in_a_tab_separated_file_lose_no_row(tmp_path):
    path = saved(tmp_path, "a.tsv", 'question\tgold_answer\none\t"he said\ntwo\tfine\nthree\tlength 5"\n')
    with pytest.raises(GenexpError, match="line 2: .*Set `quoted`"):
        pairs_in(path)
    assert pairs_in(path, quoted=False) == [("one", '"he said'), ("two", "fine"), ("three", 'length 5"')]
    assert pairs_in(path, quoted=True) == [("one", "he said\ntwo\tfine\nthree\tlength 5")]


GOOD = '{"question": "q", "gold_answer": "a"}\n'
REFUSED = {
    "wide.csv": (table() + "a,b,c\n", r"line 7: 3 cells, but the header has 2"),
    "narrow.csv": (table() + "a\n", r"line 7: 1 cells"),
    "open_quote.csv": (table() + '"a,b\nc,d\n', r"line 7: malformed row"),
    "empty_target.csv": (table() + "a, \n", r"line 7: `target` is empty.*on_empty: skip"),
    "twice.csv": ("question,question,gold_answer\na,b,c\n", r"line 1: 2 columns are named 'question'"),
    "joined.csv": (table() + table(), r"line 7: the header appears again"),
    "typo.csv": (table(header=("questoin", "gold_answer")), r"unknown column 'question'. Did you mean 'questoin'"),
    "russian.csv": (table(rows=[("Как дела сегодня", "да")]).encode("cp1251"), r"Set `encoding`"),
    "empty.csv": ("", r"no rows"),
    "broken.jsonl": (GOOD + '{"question": "q",\n' + GOOD, r"line 2: malformed JSON"),
    "cut_off.jsonl": (GOOD + GOOD[:20], r"line 2: malformed JSON"),
    "scalar.jsonl": (GOOD + "\n3\n", r"line 3: a row must be a JSON object"),
    "null.jsonl": (GOOD + '{"question": null, "gold_answer": "a"}', r"line 2: `prompt` is empty"),
    "repeated_key.jsonl": (GOOD + '{"question": "a", "question": "b"}', r"line 2: .*appears twice"),
    "deep.jsonl": (GOOD + '{"a": ' + "[" * 200 + "]" * 200 + "}", r"line 2: nested more than 100"),
    "deeper.jsonl": (GOOD + '{"a": ' + "[" * 100_000, r"line 2: nested more than 100"),
    "cut_off.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], r"can't be read"),
    "two_tables.xlsx": (workbook(SHEET, SHEET), r"Set `sheet`"),
    "old.xls": (b"\xd0\xcf\x11\xe0" + bytes(100), r"Save it as .xlsx"),
    "broken.parquet": (parquet()[:-20], r"not a readable Parquet file"),
    "unknown.dat": (JSONL, r"Set `format`"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(GenexpError, match=f"{name}.*{message}"):
        pairs_in(saved(tmp_path, name, content))


def test_the_named_option_settles_it(tmp_path, caplog):
    def read(name, **options):
        return pairs_in(saved(tmp_path, name, REFUSED[name][0]), **options)

    assert read("russian.csv", encoding="cp1251") == [("Как дела сегодня", "да")]
    assert read("two_tables.xlsx", sheet="Sheet1") == read("unknown.dat", format="json") == PAIRS
    assert read("empty_target.csv", on_empty="skip") == PAIRS
    assert "Skipped 1 rows with an empty field" in caplog.text


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_a_row_over_the_limit_is_refused(tmp_path, name):
    text = "x" * (limits.MAX_ROW_CHARACTERS + 1)
    small, large = ('{"text": "a"}', f'{{"text": "{text}"}}') if "json" in name else ("text", text)
    with pytest.raises(GenexpError, match="line 2: the row is over the limit"):
        list(iter_examples(DataSpec(path=saved(tmp_path, name, f"{small}\n{large}\n"), text="text")))


CELLS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0\ufeff"), max_size=12).filter(
    str.strip
)
ROWS = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


@given(ROWS, st.sampled_from(",;\t|"), ENCODINGS, st.sampled_from(["\n", "\r\n"]), st.sampled_from([0, csv.QUOTE_ALL]))
def test_any_table_survives_a_round_trip(tmp_path_factory, rows, delimiter, encoding, line_break, quoting):
    content = table(delimiter, rows=rows, quoting=quoting).replace("\n", line_break).encode(encoding)
    assert pairs_in(saved(tmp_path_factory.getbasetemp(), "any.csv", content)) == rows


@given(ROWS, ENCODINGS, st.booleans(), st.booleans(), st.integers(1, 40))
def test_any_json_survives_a_round_trip(tmp_path_factory, rows, encoding, as_array, escaped, chunk):
    records = [{"question": question, "n": [True, None, -1.5e-3], "gold_answer": answer} for question, answer in rows]
    lines = "\n".join(json.dumps(record, ensure_ascii=escaped) for record in records)
    content = json.dumps(records, indent=1, ensure_ascii=escaped) if as_array else lines
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)  # so that values straddle reads
        assert pairs_in(saved(tmp_path_factory.getbasetemp(), "any.jsonl", content.encode(encoding))) == rows


@given(
    st.sampled_from(["clean.csv", "clean.jsonl", "array.jsonl", "tabs.tsv", "book.xlsx", "table.parquet"]), st.data()
)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, name, data):
    content = FORMS[name] if isinstance(FORMS[name], bytes) else FORMS[name].encode()
    start = data.draw(st.integers(0, len(content)))
    damaged = content[:start] + data.draw(st.binary(max_size=4)) + content[start + data.draw(st.integers(0, 9)) :]
    try:
        outcome = pairs_in(saved(tmp_path_factory.getbasetemp(), name, damaged))
    except GenexpError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert name in outcome
    elif name.endswith(".xlsx"):  # it has checksums
        assert outcome == PAIRS
    elif not name.endswith(".parquet"):  # a few bytes touch at most two neighbouring rows
        intact = [pair for pair in PAIRS if pair in outcome]
        assert len(intact) >= len(PAIRS) - 2 or "\ufffd" in damaged.decode(errors="replace")  # then it is Windows-1252
        assert [pair for pair in outcome if pair in PAIRS] == intact
    else:  # a column's cells lie together
        assert len(outcome) == len(PAIRS)


@pytest.mark.parametrize(
    ("sample_by", "expected"),
    [("line", ["a", " b ", "c"]), ("paragraph", ["a\n b ", "c"]), ("document", ["a\n b \n \nc\n"])],
)
def test_text_files(tmp_path, sample_by, expected):
    spec = DataSpec(path=saved(tmp_path, "a.txt", "a\r\n b \r\n \r\nc\r\n"), text="text", sample_by=sample_by)
    assert [example.text for example in iter_examples(spec)] == expected


def test_folders_globs_and_splits(tmp_path):
    for name, rows in (("train-0.csv", PAIRS[:1]), ("train-1.csv", PAIRS[1:3]), ("dev.csv", PAIRS[3:])):
        saved(tmp_path, name, table(rows=rows))
    saved(tmp_path, "README.txt", "not data")
    assert pairs_in(tmp_path, split="train") == pairs_in(tmp_path / "train-*.csv") == PAIRS[:3]
    assert pairs_in(tmp_path, split="validation") == PAIRS[3:]
    with pytest.raises(GenexpError, match="Set `split`"):
        pairs_in(tmp_path)
    with pytest.raises(GenexpError, match=r"no such file. Did you mean .*dev.csv"):
        pairs_in(tmp_path / "dv.csv")


def test_a_saved_dataset(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)).save_to_disk(tmp_path / "saved")
    assert pairs_in(tmp_path / "saved", split="train") == PAIRS


def test_a_hub_id_goes_to_the_datasets_library(tmp_path, monkeypatch):
    saved(tmp_path, "main/test.jsonl", JSONL)
    load = datasets.load_dataset

    def from_a_local_hub(path, name, split):
        assert path == "owner/questions"
        return load(str(tmp_path / name), split=split, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", from_a_local_hub)
    assert pairs_in("owner/questions", name="main", split="test") == PAIRS
