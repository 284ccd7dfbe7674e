"""A model's context is read under whichever name its config has for it."""

import pytest
import torch
import transformers

from genexp.codecs.kinds import make_codec
from genexp.core.errors import GenexpError
from genexp.models.tiny import tiny_tokenizer
from tests.support.models import evaluated, generation_of, lively, plain_generations, predictions, texts
from tests.support.shrinking import CONTEXT, shrunk_model


def positions_of(config):
    return make_codec("causal", config, tiny_tokenizer()).positions


@pytest.mark.parametrize("architecture", ["mpt", "whisper", "gpt2", "roberta", "xmod", "prophetnet"])
@torch.no_grad()
def test_the_context_is_the_longest_row_that_the_model_can_read(architecture):
    model = shrunk_model(architecture)
    positions = positions_of(model.config)
    assert model(torch.full((1, positions), 20)).logits.shape[1] == positions
    with pytest.raises((RuntimeError, IndexError)):
        model(torch.full((1, positions + 1), 20))


def test_mpt_answers_from_the_end_of_a_long_row_or_names_it():
    model, (prompt,) = shrunk_model("mpt"), texts([CONTEXT + 30])
    evaluator = generation_of([prompt], max_new_tokens=4)
    assert predictions(evaluated(model, evaluator)) == plain_generations(
        model, [prompt[4 - CONTEXT :]], max_new_tokens=4
    )
    evaluator["data"]["too_long"] = "error"
    with pytest.raises(GenexpError, match=f"{CONTEXT + 30} tokens, and {CONTEXT - 4} fit"):
        evaluated(model, evaluator)


def test_a_config_of_a_models_own_code_is_read():
    class OwnConfig(transformers.PreTrainedConfig):
        def __init__(self, seq_length=100, **kwargs):
            self.seq_length = seq_length
            super().__init__(**kwargs)

    assert positions_of(OwnConfig(seq_length=77)) == 77


@pytest.mark.parametrize(
    ("architecture", "stale_keys"), [("bloom", {"seq_length": 2048}), ("t5", {"n_positions": 512}), ("xlnet", {})]
)
def test_a_model_without_a_limit_gets_none(architecture, stale_keys):
    assert positions_of(transformers.AutoConfig.for_model(architecture, **stale_keys)) is None


def test_leds_encoder_and_decoder_have_a_context_each():
    config = transformers.LEDConfig(
        vocab_size=257,
        d_model=16,
        encoder_layers=1,
        decoder_layers=1,
        attention_window=8,
        max_encoder_position_embeddings=32,
        max_decoder_position_embeddings=16,
    )
    (text,) = texts([50])
    data = {"rows": [{"q": text, "a": text}], "prompt": "q", "target": "a"}
    result = evaluated(lively(transformers.LEDForConditionalGeneration(config)), {"type": "perplexity", "data": data})
    assert result.samples[0]["tokens"] == 16
