"""Every causal architecture in transformers gives plain transformers' results, or is refused by name."""

import collections

import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from genexp.core.errors import GenexpError
from genexp.models.tiny import tiny_tokenizer
from tests.support.models import (
    EOS,
    evaluated,
    generation_of,
    perplexity_of,
    plain_generations,
    plain_nll,
    predictions,
    texts,
)
from tests.support.shrinking import CONTEXT, shrunk_model

# Some rows are longer than the sliding windows, two are equally long, and two start alike.
ROWS = [*texts([3, 21, 21]), "a shared start, then this", "a shared start, or that"]
NEW_TOKENS = 4
LEAST_SHARE_EQUAL = 0.85
encode = tiny_tokenizer().encode


def processor_for(model):
    """A model with a vision tower needs a processor. These rows have no image, so LLaVA's serves for all."""
    if getattr(model.config, "vision_config", None) is None:
        return tiny_tokenizer()
    return transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(), tiny_tokenizer())


def compare(model, evaluator, plain, read):
    """Return how the model was run, or "refused" where transformers can't run it either."""
    try:
        expected = plain()
    except Exception:
        with pytest.raises(GenexpError, match=f"this {model.config.model_type} model can't be evaluated"):
            evaluated(model, evaluator, processor_for(model))
        return "refused"
    result = evaluated(model, evaluator, processor_for(model))
    assert read(result) == expected, result.path
    ways = ("packed decoding", "packed scoring", "rows of equal length", "one row at a time")
    return next((way for way in ways if way in result.path), "padded")


def compare_likelihoods(model):
    return compare(
        model,
        perplexity_of(ROWS),
        lambda: pytest.approx([plain_nll(model, [EOS, *encode(text)], len(text)) for text in ROWS], rel=1e-5),
        lambda result: [row["nll"] for row in result.samples],
    )


def compare_answers(model):
    return compare(
        model,
        generation_of(ROWS, max_new_tokens=NEW_TOKENS),
        lambda: plain_generations(model, ROWS, max_new_tokens=NEW_TOKENS, eos_token_id=EOS, use_cache=True),
        predictions,
    )


def check(model):
    """Return how the likelihoods and the answers were computed, after comparing them with plain transformers'."""
    scoring, generation = compare_likelihoods(model), compare_answers(model)
    # A row that is longer than the context is scored in windows, and cut for generation.
    (long_row,) = texts([CONTEXT + 9])
    if scoring != "refused":
        assert evaluated(model, perplexity_of([long_row]), processor_for(model)).samples[0]["tokens"] == len(long_row)
    if generation != "refused":
        evaluated(model, generation_of([long_row], max_new_tokens=2, min_new_tokens=2), processor_for(model))
    return scoring, generation


@pytest.mark.parametrize(
    ("architecture", "scoring", "generation"),
    [
        ("gemma4_text", "packed scoring", "packed decoding"),  # each layer has its own head size
        ("mpt", "padded", "padded"),  # its context is `max_seq_len`
        ("roberta", "padded", "padded"),  # it keeps positions for itself
        ("doge", "rows of equal length", "rows of equal length"),
        ("prophetnet", "rows of equal length", "rows of equal length"),
        ("bart", "padded", "rows of equal length"),  # only padding on the left moves its positions
        ("rwkv", "padded", "one row at a time"),  # it mixes up the rows of any batch while decoding
        ("gemma4_unified_assistant", "refused", "refused"),  # it drafts for another model, and reads no tokens
    ],
)
def test_a_telling_architecture(architecture, scoring, generation):
    if architecture not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        pytest.skip(f"this transformers has no {architecture}")
    if architecture == "gemma4_unified_assistant" and transformers.__version__.startswith("5.17."):
        pytest.skip("this transformers fails to build it from the shrunk config")
    assert check(shrunk_model(architecture)) == (scoring, generation)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_every_causal_architecture():
    """`pytest -s` shows the counts."""
    outcomes, not_shrunk, faults = {}, [], {}
    # GIT needs an image in every row. It is tested with the other vision models.
    for architecture in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - {"git"}):
        try:
            model = shrunk_model(architecture)
        except Exception:
            not_shrunk.append(architecture)
            continue
        try:
            outcomes[architecture] = check(model)
        except (Exception, pytest.fail.Exception) as error:
            faults[architecture] = f"{type(error).__name__}: {error}"[:300]

    refused = [architecture for architecture, ways in outcomes.items() if "refused" in ways]
    equal = len(outcomes) - len(refused)
    print(f"\n{equal} equal plain transformers. Refused: {refused}. Not shrunk: {not_shrunk}. Faults: {list(faults)}")
    print("Likelihoods:", dict(collections.Counter(scoring for scoring, _ in outcomes.values())))
    print("Answers:", dict(collections.Counter(generation for _, generation in outcomes.values())))
    assert faults == {}
    assert equal >= max(120, LEAST_SHARE_EQUAL * len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
