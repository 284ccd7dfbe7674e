"""Input past a limit gets a quick answer, under a cap on memory and processor time."""

import bz2
import gzip
import io
import resource
import zipfile

import openpyxl
import psutil
import pytest

import genexp
from genexp.codecs.kinds import codec_for
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec
from genexp.models.tiny import tiny_model, tiny_tokenizer
from tests.support.ranks import on_ranks


def capped(work, megabytes=700, seconds=20):
    """The work's result or refusal. The system kills it at the cap on time."""

    def within():
        memory = psutil.Process().memory_info().data + megabytes * 10**6
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        try:
            return work()
        except genexp.GenexpError as error:
            return str(error)

    return on_ranks(1, within)[0]


def count(path):
    return capped(lambda: sum(1 for _ in iter_examples(DataSpec(path=path, text="text"))))


@pytest.mark.parametrize(
    ("name", "start", "filler", "message"),
    [
        ("a.txt.bz2", b"", b"x", "line 1: the row is over the limit"),
        ("a.txt.bz2", b"a", b"\n", "blank lines"),
        ("a.csv.bz2", b"text\na", b"\n", "blank lines"),
        ("a.jsonl.bz2", b'{"text": "a"}', b" ", "expands to over 500 times"),
        ("a.json.bz2", b'{"text": "', b"x", "expands to over 500 times"),
    ],
)
def test_a_small_file_that_holds_a_hundred_gigabytes(tmp_path, name, start, filler, message):
    (tmp_path / name).write_bytes(bz2.compress(start) + bz2.compress(filler * 40_000_000) * 2500)
    assert message in count(tmp_path / name)


def test_a_file_is_unpacked_by_its_content_and_not_its_name(tmp_path):
    (tmp_path / "packed.txt").write_bytes(gzip.compress(b"a\nb\n"))
    (tmp_path / "unpacked.txt.gz").write_bytes(b"a\nb\n")
    assert count(tmp_path / "packed.txt") == count(tmp_path / "unpacked.txt.gz") == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('<row r="999999999999"><c t="inlineStr"><is><t>a</t></is></c></row>', "over the limit of 1,048,576 rows"),
        ('<row r="2"><c t="inlineStr"><is><t>{long}</t></is></c></row>', "row 2: the row is over the limit"),
        ('<row r="2"><c t="inlineStr"><is><t>{long}{long}</t></is></c></row>', "expands to over 500 times"),
    ],
    ids=["rows", "cell", "size"],
)
def test_a_workbook_past_its_limits(tmp_path, row, message):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["text"])
    book.save(stream)
    ending = row.format(long="x" * 64_000_001).encode() + b"</sheetData>"
    with zipfile.ZipFile(stream) as plain, zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as changed:
        for name in plain.namelist():
            changed.writestr(name, plain.read(name).replace(b"</sheetData>", ending))
    assert message in count(tmp_path / "a.xlsx")


def test_a_pattern_that_backtracks_is_named():
    rows = [{"prediction": "a" * 60 + "!", "references": "a"}]
    evaluator = {"type": "exact_match", "data": {"rows": rows}, "extract": "^((a|aa)+)$"}
    assert "row 1: `extract` took over" in capped(lambda: genexp.evaluate(None, None, {"it": evaluator}))


def test_a_long_document_is_tokenised_in_little_memory():
    def tokens():
        (example,) = iter_examples(DataSpec(rows=[{"text": "some words, " * 300_000}], text="text"))
        return len(codec_for(tiny_model(), tiny_tokenizer()).document(example))

    assert capped(tokens, megabytes=350, seconds=60) == 3_600_001


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_pieces_give_the_tokens_of_the_whole(reference_data, name, monkeypatch):
    import transformers

    from genexp.codecs import long_texts

    monkeypatch.setattr(long_texts, "PIECE", 3001)
    text = (reference_data / "wikitext2_raw/wiki.valid.raw").read_text(encoding="utf-8")[:100_000]
    text += "今天这条河😀" * 2000 + "x" * 20
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for sample in (text[:100_000], text, "7" * 9000):
        whole = tokenizer(sample, add_special_tokens=False, verbose=False).input_ids
        assert long_texts.tokenize_in_pieces(tokenizer, sample) in (
            (whole,) if len(sample) == 100_000 else (whole, None)
        )
