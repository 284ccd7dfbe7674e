"""A cheaper way to the same loss: no padding, and the output head on labelled positions only, a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from genexp.codecs.codec import Inputs
from genexp.core.requests import IGNORED_LABEL
from genexp.core.wrappers import base_of
from genexp.models import architectures
from genexp.models.architectures import LogitsTransform, text_decoder
from genexp.models.attention import AttentionSpec, attend_rows
from genexp.models.packed_forward import PackedModel, packed_attention
from genexp.models.patched_forward import has_autocast_wrapper, patched_forward, replace_forward
from genexp.runs.trainer_fields import as_installed
from genexp.training.selective_checkpointing import checkpointing_cheap_operations

if TYPE_CHECKING:
    from transformers import PreTrainedModel, TrainingArguments

# How many logits exist at one time.
_CHUNK = {"cpu": 1 << 24, "cuda": 1 << 28}


def why_no_fast_step(model: PreTrainedModel, args: TrainingArguments) -> str | None:
    if args.label_smoothing_factor or args.torch_compile or args.use_liger_kernel:
        return "Trainer's settings change the forward pass or the loss"
    if getattr(base_of(model).config, "output_router_logits", False):
        return "the routers have a loss of their own"
    if is_patched(model):
        return "its forward pass is patched"
    return architectures.why_not_packed(model) or architectures.why_not_tiled(model)


def is_patched(model: PreTrainedModel) -> bool:
    return bool(patched_forward(model) or patched_forward(base_of(model)))


class FastStep:
    def __init__(self, model: PreTrainedModel, args: TrainingArguments, own_attention: bool) -> None:
        self._model, self._device = base_of(model), args.device
        rates = [each.p for each in model.modules() if isinstance(each, torch.nn.Dropout)]
        rates += [
            value
            for name, value in self._model.config.to_dict().items()
            if name.endswith(("dropout", "jitter_noise")) and "classifier" not in name
        ]
        # Random draws follow the tensors' shapes, so a run that has any keeps its padding, and with it its losses.
        self.keeps_padding = any(rates) or bool(args.neftune_noise_alpha) or own_attention
        self._checkpoints_layers = getattr(args, as_installed("activation_checkpointing"))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around the backward pass too, which may run the layers again."""
        with ExitStack() as stack:
            if not self.keeps_padding:
                stack.enter_context(packed_attention(self._model, self._device))
                if not self._checkpoints_layers:
                    stack.enter_context(checkpointing_cheap_operations(text_decoder(self._model)))
            yield

    def summed_loss(
        self, wrapped: PreTrainedModel, inputs: Inputs, autocast: AbstractContextManager[Any]
    ) -> torch.Tensor:
        """The model is still called as a whole, so that the hooks of FSDP and DDP run."""
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        targets = F.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED_LABEL)
        # accelerate's autocast wraps the very method that is replaced here.
        context = autocast if has_autocast_wrapper(self._model) else nullcontext()

        def forward(**_: object) -> torch.Tensor:
            with context:
                if self.keeps_padding:
                    hidden = text_decoder(self._model)(ids, attention_mask=mask, use_cache=False).last_hidden_state
                    wanted = targets
                else:
                    hidden = PackedModel(self._model, self._device).hidden(_EndToEnd(ids, mask.bool()))
                    wanted = targets[mask.bool()]
                head, labelled = self._model.get_output_embeddings(), wanted != IGNORED_LABEL
                rule = LogitsTransform.of(self._model.config)
                return _HeadLoss.apply(hidden[labelled], head.weight, head.bias, wanted[labelled], rule)

        with replace_forward(self._model, forward):
            return wrapped(input_ids=ids)


class _EndToEnd:
    def __init__(self, ids: torch.Tensor, mask: torch.Tensor) -> None:
        self.ids, self.positions = ids[mask], (mask.cumsum(dim=1) - 1)[mask]
        self._lengths = mask.sum(dim=1).tolist()

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: AttentionSpec) -> torch.Tensor:
        rows = zip(
            *(each.transpose(0, 1)[None].split(self._lengths, dim=2) for each in (query, key, value)), strict=True
        )
        return torch.cat([attend_rows(q, k, v, rule)[0].transpose(0, 1) for q, k, v in rows])


class _HeadLoss(torch.autograd.Function):
    """The summed cross-entropy. Its gradients are taken in the same pass, so no chunk's logits are kept."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        rule: LogitsTransform,
    ) -> torch.Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        given = (hidden, weight, bias)
        of_hidden, of_weight, of_bias = gradients = [
            torch.zeros_like(each, dtype=torch.float32) if each is not None and wanted else None
            for each, wanted in zip(given, ctx.needs_input_grad, strict=False)
        ]
        total, rows = torch.zeros((), device=hidden.device), max(1, _CHUNK.get(device, _CHUNK["cpu"]) // len(weight))
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        with torch.autocast(device, enabled=False):
            for part in (slice(start, start + rows) for start in range(0, len(hidden), rows)):
                logits, wanted = rule(F.linear(hidden[part], weight, bias)).float(), targets[part, None]
                slope = 1 - (logits / rule.softcap).square_() if rule.softcap else None
                shares = torch.log_softmax(logits, dim=-1, out=logits)
                total -= shares.gather(1, wanted).sum()
                change = shares.exp_().scatter_add_(1, wanted, shares.new_full(wanted.shape, -1))
                change = (change if slope is None else change.mul_(slope)).to(dtype)
                if of_hidden is not None:
                    of_hidden[part] = change @ weight
                if of_weight is not None and dtype == torch.float32:
                    of_weight.addmm_(change.T, hidden[part])
                elif of_weight is not None:
                    of_weight += change.T @ hidden[part]
                if of_bias is not None:
                    of_bias += change.sum(dim=0)
        ctx.gradients, ctx.scale = gradients, rule.scale
        return total

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if each is None else each.mul_(upstream * ctx.scale) for each in gradients), None, None
