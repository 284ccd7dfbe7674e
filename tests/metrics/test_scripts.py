"""Text that isn't English, and answers that normalising would erase."""

import itertools
import random
import re
import string
import unicodedata

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from genexp.metrics import answers, overlap
from tests.support.models import evaluated

CHINESE = [
    ("小狗在门口等主人回家。", "小狗在门外等主人。"),
    ("我们用Python写了3个程序。", "我们用Python写了两个程序。"),
]
JAPANESE = [("わたしは毎朝コーヒーを飲みます。", "わたしは毎晩コーヒーを飲みます。")]
THAI = [("แมวนอนอยู่บนเก้าอี้", "แมวนอนอยู่ใต้เก้าอี้")]
ENGLISH = [("The sign says 出口 above the old door.", "The sign says 出口 above a door.")]


def scored(kind, pairs, **options):
    rows = [{"references": [reference], "prediction": prediction} for reference, prediction in pairs]
    return evaluated(None, {"type": kind, "data": {"rows": rows}, "bootstrap": 0, **options}).metrics


def plain_bleu(pairs, tokenize):
    references, predictions = zip(*pairs, strict=True)
    return sacrebleu.corpus_bleu(predictions, [references], tokenize=tokenize).score


@pytest.mark.parametrize(("pairs", "tokenize"), [(CHINESE, "zh"), (JAPANESE, "char"), (THAI, "char"), (ENGLISH, "13a")])
def test_bleu_takes_the_tokenizer_of_the_references_script(pairs, tokenize, caplog):
    assert scored("text_overlap", pairs)["bleu"] == pytest.approx(plain_bleu(pairs, tokenize))
    assert plain_bleu(pairs, tokenize) > 20
    assert (f"tokenize: {tokenize}" in caplog.text) == (tokenize != "13a")


def test_a_named_tokenizer_is_kept_with_a_warning(caplog):
    assert scored("text_overlap", CHINESE, tokenize="13a")["bleu"] == plain_bleu(CHINESE, "13a")
    assert "2 rows, such as" in caplog.text


def test_each_language_of_a_mixed_set_gets_its_own_tokenizer(caplog):
    languages = {"zh": CHINESE, "13a": ENGLISH * 9}
    rows = [
        {"references": [reference], "prediction": prediction, "language": language}
        for language, pairs in languages.items()
        for reference, prediction in pairs
    ]
    metrics = evaluated(None, {"type": "text_overlap", "data": {"rows": rows}, "group_by": "language"}).metrics
    for language, pairs in languages.items():
        assert metrics[f"by/{language}/bleu"] == pytest.approx(plain_bleu(pairs, language))
    assert "Set `tokenize`" in caplog.text


@pytest.mark.parametrize(
    ("reference", "prediction", "rouge1"),
    [
        ("côte pâte", "cête pète", 0),
        ("mà tôi", "mẹ tài", 0),
        ("schön grün", "schon grün", 0.5),
        ("łza żar", "za ar", 0),
        ("Été à Noël", unicodedata.normalize("NFD", "été À noël"), 1),
        ("l\u2019été_chaud", "l'été chaud", 1),
    ],
)
def test_rouge_keeps_an_accented_word_whole(reference, prediction, rouge1):
    assert overlap.rouge(prediction, [reference], stem=True)["rouge1"] == rouge1


def ascii_texts(count):
    generator = random.Random(0)
    pieces = [*"a an The cats running 12 3.5 x_y it's".split(), *string.punctuation, *" " * 30, "\n"]
    return ["word " + "".join(generator.choices(pieces, k=20)) for _ in range(count)]


def test_english_keeps_the_reference_tools_figures():
    scorer, texts = RougeScorer(["rouge2"], use_stemmer=True), ascii_texts(200)
    for reference, prediction in itertools.pairwise(texts):
        prediction += " \N{EM DASH} " + reference[:20]
        expected = scorer.score(reference, prediction)["rouge2"].fmeasure
        assert overlap.rouge(prediction, [reference], stem=True)["rouge2"] == expected
        no_punctuation = "".join(character for character in reference.lower() if character not in string.punctuation)
        assert answers.normalize(reference, ["squad"]).split() == re.sub(r"\b(a|an|the)\b", " ", no_punctuation).split()


@pytest.mark.parametrize(
    ("reference", "prediction", "match", "f1"),
    [
        ("蓝色的大门", "蓝色的门", 0, 8 / 9),
        ("1998年", "1999年", 0, 1 / 2),
        ("とうきょう", "きょう", 0, 3 / 4),
        ("北京", "「北京」。", 1, 1),
        ("Москва", "«москва»", 1, 1),
        ("déjà vu", unicodedata.normalize("NFD", "Déjà vu"), 1, 1),
        ("서울", unicodedata.normalize("NFD", "서울"), 1, 1),
        ("A", "(a).", 1, 1),
        ("A", "", 0, 0),
        ("A", "the", 0, 0),
        ("The The", "an", 0, 0),
        ("+", "+", 1, 1),
        ("+", "-", 0, 0),
        ("?", "", 0, 0),
    ],
)
def test_short_answers(reference, prediction, match, f1):
    metrics = scored("exact_match", [(reference, prediction)], normalize="squad")
    assert (metrics["exact_match"], metrics["token_f1"]) == pytest.approx((match, f1))


def test_an_accent_is_the_same_however_it_is_typed_with_no_normalize_too():
    assert scored("exact_match", [("café", unicodedata.normalize("NFD", "café"))])["exact_match"] == 1


def test_numeric_reads_e_notation():
    assert [answers.normalize(text, ["numeric"]) for text in ("1.5e3", "25E-3", "1e")] == ["1500", "0.025", "1e"]


def test_captions_are_split_into_words_in_any_script():
    assert scored("captioning", [("小狗在门口。", "小狗在门口")])["bleu4"] == pytest.approx(1)
    assert scored("captioning", [("किला", "काली")])["rouge_l"] == 0
