"""Plugins as they were written against genexp 0.1. Never adapt them: they are what must keep working."""

from dataclasses import dataclass, field, replace

import torch
from genexp.errors import SettingError
from genexp.inference.codec import Codec
from genexp.inference.handle import ModelHandle
from genexp.inference.types import IGNORED_LABEL, Encoded, Generate

import genexp
from genexp import Count, Evaluator, Gather, Generation, GenerationEvaluator, Metric, Sum, Table
from genexp.data.loading import correct_choice
from genexp.evaluation.base import Totals

SPEC_KEYS = """path rows name split limit shuffle seed format encoding delimiter quoted sheet sample_by image_root
    prediction_path text text_pair prompt target messages image choices label prediction separator prefix fewshot chat
    system instruction on_empty too_long max_length packing source""".split()
EXAMPLE = """index origin spec row text text_pair prompt messages references image choices label prediction
    context""".split()
CODEC = """kind continues_prompt config processor tokenizer chat eos_id pad_id positions prompt pair prompt_inputs
    training_inputs scoring_inputs new_tokens generate_options tokenize decode prompt_text context_length max_length
    must_cut padded_inputs encoded encoder_input target_ids document windows lead start_id prompt_ids
    split_text""".split()
HANDLE = "module codec device budget seed advance paths generate loglikelihood classify".split()
ENCODED = "ids labels type_ids image image_text image_text_tokens index origin chat cut".split()


def require(owner, names):
    for name in names:
        getattr(owner, name)


@dataclass(frozen=True)
class Largest(Sum):
    def partial(self, values):
        return max((value for _, value in values), default=0)

    def merge(self, partials):
        return max(partials)


@dataclass(frozen=True)
class Weighting:
    power: float = 1.0


@dataclass(frozen=True, kw_only=True)
class EveryHook(Evaluator):
    """Scores each choice by itself, and asks the model in every way that it can be asked."""

    weighting: Weighting = field(default_factory=Weighting)
    notes: dict[str, int] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)

    needs = ("prompt", "choices", "label")
    model_kinds = ("causal",)
    reduce = {"right": Sum(), "picked": Count(), "nll": Gather(), "tokens": Largest()}
    metrics = {"accuracy": Metric("higher", "right"), "worst": Metric(better="lower"), "longest": Metric(None)}

    def check(self):
        self.require_at_least(1, "batch_size")
        if self.weighting.power < 0:
            raise SettingError("weighting.power", "must not be negative")

    def usual_columns(self, with_model):
        return {"choices": ("options",), **({} if with_model else {"prediction": ("guess",)})}

    def shard(self, costs, world_size):
        return genexp.strided(costs, world_size)

    def prepare(self, examples, codec):
        require(examples[0], EXAMPLE)
        require(examples[0].spec, SPEC_KEYS)
        return [replace(example, context=correct_choice(example)) for example in examples]

    def requests(self, example, codec: Codec):
        require(codec, CODEC)
        assert codec.decode(codec.prompt(example, room=2).ids) == codec.prompt_text(example) == example.prompt
        assert codec.pair(example, "a", training=True).ids[-1] == codec.eos_id
        turns = [{"role": "user", "content": "Hi"}]
        assert codec.chat.prompt(turns, False, "here").endswith("assistant:")
        assert codec.chat.answer(turns, "Yes", False, "here") == " Yes" + codec.chat.end_of_turn
        assert (
            len(codec.chat.earlier_answers([*turns, {"role": "assistant", "content": "Yes"}, *turns], False, "")) == 1
        )
        return [codec.pair(example, choice) for choice in example.choices]

    def cost(self, request: Encoded):
        require(request, ENCODED)
        return super().cost(request) * 2

    def predict(self, model: ModelHandle, requests):
        require(model, HANDLE)
        require(model.budget, ("rows", "tokens", "cache_bytes", "logits_tile", "back_off"))
        model.paths.append("by hand")
        model.advance(0)
        (texts, truncated), *_ = model.generate([replace(requests[0], labels=None)], Generate(max_new_tokens=2))
        assert (len(texts), truncated) == (1, 1)
        outputs = []
        for request, ((nll, tokens, _),) in zip(
            requests, model.loglikelihood([[each] for each in requests]), strict=True
        ):
            inputs, labels = model.codec.scoring_inputs([request])
            logits = model.module(**{name: each.to(model.device) for name, each in inputs.items()}).logits[0]
            by_hand = torch.nn.functional.cross_entropy(logits, labels[0], ignore_index=IGNORED_LABEL, reduction="sum")
            assert abs(by_hand - nll) < 1e-3
            outputs.append((nll, tokens))
        return outputs

    def join(self, outputs):
        return list(outputs)

    def saved_prediction(self, example):
        return [(float(choice != example.prediction), len(choice)) for choice in example.choices]

    def score(self, example, prediction):
        picked = min(range(len(prediction)), key=lambda each: prediction[each][0] ** self.weighting.power)
        nll, tokens = prediction[example.context]
        return {"right": picked == example.context, "picked": picked, "nll": nll, "tokens": tokens, "extra": "kept"}

    def show(self, example, prediction):
        return {"prediction": str(len(prediction))}

    def compute(self, totals: Totals):
        return {"worst": max(totals["nll"]), "longest": totals["tokens"]}

    def tables(self, totals):
        return {"picked": Table(["choice", "count"], [list(each) for each in totals["picked"].items()])}


@dataclass(frozen=True, kw_only=True)
class Shouting(GenerationEvaluator):
    """Takes a Generation apart and builds another."""

    reduce = {"loud": Sum()}
    metrics = {"loud": Metric(mean_of="loud")}

    def predict(self, model, requests):
        return [Generation(tuple(map(str.upper, texts)), cut) for texts, cut in super().predict(model, requests)]

    def score(self, example, prediction):
        texts, truncated = prediction
        assert prediction == Generation(texts=texts, truncated=truncated) == (prediction[0], prediction.truncated)
        assert prediction._replace(texts=("a",)).text == self.generate.cut_at_stop("a")
        assert prediction._asdict() == {"texts": texts, "truncated": truncated}
        return {"loud": prediction.text == prediction.text.upper()}
