"""What a researcher might bring to a run."""

import os
from pathlib import Path

import torch
import transformers
from transformers.trainer_callback import ExportableState


class Tempered(transformers.GPT2LMHeadModel):
    def __init__(self, config, temperature=1.0):
        super().__init__(config)
        self.temperature = temperature

    def forward(self, input_ids, attention_mask=None, labels=None, **options):
        output = super().forward(input_ids, attention_mask=attention_mask, **options)
        output.logits = output.logits / self.temperature
        loss = None if labels is None else self.loss_function(output.logits, labels, self.config.vocab_size)
        return type(output)(loss=loss, **output)


class Scaled(transformers.Trainer):
    def __init__(self, model, args, data_collator, train_dataset, eval_dataset, optimizer_cls_and_kwargs, factor):
        data = {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
        super().__init__(model, args, data_collator, **data, optimizer_cls_and_kwargs=optimizer_cls_and_kwargs)
        self.factor = factor

    def compute_loss(self, model, inputs, *args, **kwargs):
        return self.factor * model(**inputs).loss


class Counting(transformers.TrainerCallback, ExportableState):
    def __init__(self, folder):
        self.folder, self.steps = folder, 0

    def on_step_end(self, *_, **__):
        self.steps += 1
        Path(self.folder, f"steps-{os.environ.get('RANK', 0)}").write_text(str(self.steps))

    def state(self):
        return {"args": {"folder": self.folder}, "attributes": {"steps": self.steps}}


class Announcing(transformers.TrainerCallback):
    def __init__(self, file):
        self.file = file

    def on_init_end(self, *_, model, **__):
        with open(self.file, "a") as file:
            print("init", type(model).__name__, file=file)

    def on_train_begin(self, *_, **__):
        with open(self.file, "a") as file:
            print("train", file=file)


def scaled_loss(outputs, labels, factor):
    assert outputs.logits.shape[:2] == labels.shape
    return factor * torch.nn.functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:])


class Summing(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        assert self.processing_class.eos_token_id is not None
        logits, labels = model(**inputs).logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:]
        summed = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        return summed / num_items_in_batch + super().compute_loss(model, inputs, False, num_items_in_batch)


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)
