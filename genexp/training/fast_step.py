"""The training step of `model.fast_training`, which gives the model's own loss in less time and memory.

It packs the batch without padding, and applies the output head only to labelled positions, a chunk at a time.
"""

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
from genexp.models.packed_forward import PackedModel, packed_attention
from genexp.models.patched_forward import has_autocast_wrapper, patched_forward, replace_forward
from genexp.runs.trainer_fields import as_installed
from genexp.training.packed_batch import PackedBatch, varlen_kernel_works
from genexp.training.selective_checkpointing import checkpointing_cheap_operations

if TYPE_CHECKING:
    from transformers import PreTrainedModel, TrainingArguments

# How many logits exist at one time.
_LOGITS_PER_CHUNK = {"cpu": 1 << 24, "cuda": 1 << 28}


def why_no_fast_step(model: PreTrainedModel, args: TrainingArguments) -> str | None:
    """Return why training must run the model's own forward pass, or None if `FastStep` gives the same loss."""
    if args.label_smoothing_factor or args.torch_compile or args.use_liger_kernel:
        return "Trainer's settings change the forward pass or the loss"
    if getattr(base_of(model).config, "output_router_logits", False):
        return "the routers have a loss of their own"
    if is_patched(model):
        return "its forward pass is patched"
    return architectures.why_not_packed(model) or architectures.why_not_tiled(model)


def is_patched(model: PreTrainedModel) -> bool:
    return bool(patched_forward(model) or patched_forward(base_of(model)))


def _has_dropout(model: PreTrainedModel) -> bool:
    """Whether training applies dropout or router jitter, by a module or by a rate in the config."""
    if any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules()):
        return True
    for name, rate in base_of(model).config.to_dict().items():
        if name.endswith(("dropout", "jitter_noise")) and "classifier" not in name and rate:
            return True
    return False


class FastStep:
    def __init__(self, model: PreTrainedModel, args: TrainingArguments, attention_is_chosen: bool) -> None:
        """`attention_is_chosen` says that the user named an attention implementation, which packing would bypass."""
        self._model, self._device = base_of(model), args.device
        # Random numbers depend on the tensors' shapes, so dropping the padding would change such a run's losses.
        is_random = _has_dropout(model) or bool(args.neftune_noise_alpha)
        self.keeps_padding = is_random or attention_is_chosen
        self._has_varlen_kernel = not self.keeps_padding and varlen_kernel_works(self._device)
        self._checkpoints_layers = getattr(args, as_installed("activation_checkpointing"))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Enclose the forward and the backward pass in this context, since checkpointed layers run again in the
        latter.
        """
        with ExitStack() as stack:
            if not self.keeps_padding:
                stack.enter_context(packed_attention(self._model, self._device))
                if not self._checkpoints_layers:
                    stack.enter_context(checkpointing_cheap_operations(text_decoder(self._model)))
            yield

    def summed_loss(
        self, wrapped: PreTrainedModel, inputs: Inputs, autocast: AbstractContextManager[Any]
    ) -> torch.Tensor:
        """Return the cross-entropy summed over the batch's labels.

        The loss is computed by a temporary `forward`, and `wrapped` is called as usual so that FSDP's and DDP's
        hooks run.
        """
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        targets = F.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED_LABEL)
        # accelerate's autocast wraps the very method that is replaced here, so the replacement enters it itself.
        context = autocast if has_autocast_wrapper(self._model) else nullcontext()

        def forward(**_: object) -> torch.Tensor:
            with context:
                if self.keeps_padding:
                    hidden = text_decoder(self._model)(ids, attention_mask=mask, use_cache=False).last_hidden_state
                    hidden_targets = targets
                else:
                    batch = PackedBatch(ids, mask.bool(), self._has_varlen_kernel)
                    hidden = PackedModel(self._model, self._device).hidden(batch)
                    hidden_targets = targets[mask.bool()]
                head = self._model.get_output_embeddings()
                labelled = hidden_targets != IGNORED_LABEL
                transform = LogitsTransform.of(self._model.config)
                return _ChunkedCrossEntropy.apply(
                    hidden[labelled], head.weight, head.bias, hidden_targets[labelled], transform
                )

        with replace_forward(self._model, forward):
            return wrapped(input_ids=ids)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """The output head and the summed cross-entropy in one. Gradients are computed at once, so no logits are kept."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        transform: LogitsTransform,
    ) -> torch.Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32) if needs_hidden else None
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if needs_weight else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if needs_bias and bias is not None else None
        loss = torch.zeros((), device=hidden.device)
        chunk_rows = max(1, _LOGITS_PER_CHUNK.get(device, _LOGITS_PER_CHUNK["cpu"]) // len(weight))
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)

        with torch.autocast(device, enabled=False):
            for start in range(0, len(hidden), chunk_rows):
                chunk = slice(start, start + chunk_rows)
                chunk_targets = targets[chunk, None]
                logits = transform(F.linear(hidden[chunk], weight, bias)).float()
                softcap_slope = 1 - (logits / transform.softcap).square_() if transform.softcap else None
                log_probs = torch.log_softmax(logits, dim=-1, out=logits)
                loss -= log_probs.gather(1, chunk_targets).sum()

                # The gradient of cross-entropy by the logits is the probabilities, less 1 at the target.
                minus_one = log_probs.new_full(chunk_targets.shape, -1)
                grad_logits = log_probs.exp_().scatter_add_(1, chunk_targets, minus_one)
                if softcap_slope is not None:
                    grad_logits.mul_(softcap_slope)
                grad_logits = grad_logits.to(dtype)
                if grad_hidden is not None:
                    grad_hidden[chunk] = grad_logits @ weight
                if grad_weight is not None and dtype == torch.float32:
                    grad_weight.addmm_(grad_logits.T, hidden[chunk])
                elif grad_weight is not None:
                    grad_weight += grad_logits.T @ hidden[chunk]
                if grad_bias is not None:
                    grad_bias += grad_logits.sum(dim=0)
        ctx.gradients = (grad_hidden, grad_weight, grad_bias)
        ctx.scale = transform.scale  # The gradients still lack this factor of the logits. `backward` applies it.
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(grad_loss * ctx.scale)
        return *gradients, None, None  # `targets` and `transform` have no gradient.
