"""Metrics against scikit-learn, sacreBLEU, rouge-score, the COCO toolkit and worked examples."""

import itertools
import json
import random

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from sklearn import metrics as sk
from sklearn.preprocessing import MultiLabelBinarizer

from genexp.metrics import answers, ptb
from tests.support.models import evaluated
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")

COCO_NAMES = {"cider": "CIDEr", "rouge_l": "ROUGE_L", **{f"bleu{n}": f"Bleu_{n}" for n in (1, 2, 3, 4)}}


def scored(kind, rows, **options):
    return evaluated(None, {"type": kind, "data": {"rows": rows}, "bootstrap": 0, **options})


def assert_like_sklearn(metrics, truth, chosen):
    assert metrics["accuracy"] == pytest.approx(sk.accuracy_score(truth, chosen))
    for average in ("micro", "macro", "weighted"):
        assert metrics[f"f1_{average}"] == pytest.approx(sk.f1_score(truth, chosen, average=average, zero_division=0))
    assert metrics["mcc"] == pytest.approx(sk.matthews_corrcoef(np.ravel(truth), np.ravel(chosen)), abs=1e-12)


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abce")), min_size=1, max_size=30))
def test_classification_equals_sklearn(pairs):
    rows = [{"label": label, "prediction": prediction} for label, prediction in pairs]
    assert_like_sklearn(scored("classification", rows).metrics, *zip(*pairs, strict=True))


@given(st.lists(st.tuples(*[st.lists(st.sampled_from("abcd"), unique=True)] * 2), max_size=20))
def test_multi_label_classification_equals_sklearn(pairs):
    pairs = [(["a", "b"], ["a"]), *pairs]
    binarizer = MultiLabelBinarizer().fit(itertools.chain(*pairs))
    rows = [{"label": label, "prediction": prediction} for label, prediction in pairs]
    assert_like_sklearn(scored("classification", rows).metrics, *map(binarizer.transform, zip(*pairs, strict=True)))


@pytest.mark.parametrize("world_size", [2, 3])
def test_macro_f1_with_a_class_on_one_rank_or_never_predicted(world_size):
    truth, chosen = ["rare", "a", "b", "a", "unseen", "b", "a"], ["rare", "a", "a", "b", "a", "b", "a"]
    rows = [{"label": label, "prediction": prediction} for label, prediction in zip(truth, chosen, strict=True)]
    result = on_ranks(world_size, scored, "classification", rows)[-1]
    assert_like_sklearn(result.metrics, truth, chosen)
    names = sorted(set(truth))
    cells = {(label, prediction): count for label, prediction, count in result.tables["confusion_matrix"].rows}
    assert [[cells.get((a, b), 0) for b in names] for a in names] == sk.confusion_matrix(truth, chosen).tolist()
    report = np.transpose(sk.precision_recall_fscore_support(truth, chosen, zero_division=0))
    assert np.allclose([row[1:] for row in sorted(result.tables["per_class"].rows)], report)


def random_sentences(count, seed):
    generator = random.Random(seed)
    words = "a the cat dog sat ran on under mat tree".split()
    return [" ".join(generator.choices(words, k=generator.randint(3, 12))) for _ in range(count)]


def overlap_rows():
    rows = [
        {"prediction": text, "references": random_sentences(1 + number % 4, number)}
        for number, text in enumerate(random_sentences(40, 99))
    ]
    rows[3]["prediction"] = ""
    rows[4]["prediction"] = rows[4]["references"][0]
    return rows


@pytest.mark.parametrize("world_size", [1, 3])
def test_text_overlap_equals_sacrebleu_and_rouge_score(world_size):
    rows = overlap_rows()
    metrics = on_ranks(world_size, scored, "text_overlap", rows)[0].metrics
    texts = [row["prediction"] for row in rows]
    streams = list(itertools.zip_longest(*(row["references"] for row in rows)))
    assert metrics["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, streams).score)
    assert metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, streams).score)
    for ours, theirs in (("rouge1", "rouge1"), ("rouge2", "rouge2"), ("rouge_l", "rougeL")):
        scores = [RougeScorer([theirs]).score_multi(row["references"], row["prediction"])[theirs] for row in rows]
        assert metrics[ours] == pytest.approx(np.mean([each.fmeasure for each in scores]))


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_caption_scores_equal_the_coco_toolkit_with_ragged_references_and_an_empty_caption(world_size):
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    rows = overlap_rows()
    corpus = dict(enumerate(row["references"] for row in rows)), dict(enumerate([row["prediction"]] for row in rows))
    expected = [Cider().compute_score(*corpus)[0], Rouge().compute_score(*corpus)[0], *Bleu().compute_score(*corpus)[0]]
    metrics = on_ranks(world_size, scored, "captioning", rows)[0].metrics
    assert [metrics[name] for name in COCO_NAMES] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("suffix", "tokenize", "tolerance"), [("_ptb", "whitespace", 1e-6), ("", "ptb", 3e-4)])
def test_the_published_coco_scores(reference_data, suffix, tokenize, tolerance):
    folder = reference_data / "coco_caption_scores"
    expected = json.loads((folder / "expected.json").read_text())
    data = {"path": folder / "captions.jsonl", "prediction": f"candidate{suffix}", "target": f"references{suffix}"}
    result = evaluated(None, {"type": "captioning", "data": data, "tokenize": tokenize})
    corpus = {ours: expected["corpus"][theirs] for ours, theirs in COCO_NAMES.items()}
    assert {name: result.metrics[name] for name in corpus} == pytest.approx(corpus, abs=tolerance)
    if suffix:
        ids = [json.loads(line)["image_id"] for line in data["path"].read_text().splitlines()]
        per_image = [expected["per_image"][str(each)]["CIDEr"] for each in ids]
        assert [row["cider"] for row in result.samples] == pytest.approx(per_image, abs=tolerance)


def test_ptb_tokens():
    caption = "The man's two-story house isn't (very) big, at 10:30 a.m.!"
    assert " ".join(ptb.tokenize(caption)) == "the man 's two-story house is n't -lrb- very -rrb- big at 10:30 a.m."


@pytest.mark.parametrize(
    ("prediction", "references", "options", "match", "f1"),
    [
        (" Paris ", ["Paris"], {}, 1, 1),
        ("paris", ["Paris"], {}, 0, 0),
        ("The Eiffel Tower!", ["Louvre", "eiffel  tower"], {"normalize": "squad"}, 1, 1),
        ("tall tower", ["the tower of Paris"], {"normalize": "squad"}, 0, 0.4),
        ("So #### $1234.00", ["9 + 1\n#### 1,234"], {"extract": r"#### (\S+)", "normalize": "numeric"}, 1, 1),
        ("1234", ["#### 1234"], {"extract": r"#### (\S+)"}, 0, 0),
        ("3 and then 4", ["4"], {"extract": r"\d+", "extract_which": "last"}, 1, 1),
        ("1,2", ["12"], {"normalize": "numeric"}, 0, 0),
        ("-5", ["5"], {"normalize": "numeric"}, 0, 0),
        ("yes\nQuestion:", ["yes"], {"generate": {"stop": "\n"}}, 1, 1),
    ],
)
def test_exact_match(prediction, references, options, match, f1):
    metrics = scored("exact_match", [{"prediction": prediction, "references": references}], **options).metrics
    assert (metrics["exact_match"], metrics["token_f1"]) == pytest.approx((match, f1))


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "{}.00", "{:,}.", " {} "]))
def test_numbers_are_equal_however_they_are_written(number, form):
    assert answers.normalize(form.format(number), ["numeric"]) == str(number)


def test_pass_at_k_equals_counting_every_draw():
    samples = ["a", "b", "a", "c", "d"]
    generate = {"do_sample": True, "num_return_sequences": 5}
    rows = [{"prediction": samples, "references": ["a"]}]
    metrics = scored("exact_match", rows, generate=generate, pass_at=[1, 2, 4]).metrics
    for k in (1, 2, 4):
        assert metrics[f"pass@{k}"] == pytest.approx(
            np.mean(["a" in each for each in itertools.combinations(samples, k)])
        )
