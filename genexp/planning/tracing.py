"""Measuring the activations of a training step, or of an evaluation's pass, by running it on a skeleton.

The code that runs is the job's own, so no architecture needs a formula. Of each kind of layer only one really runs,
and the others are counted as copies of it. So a deep model takes no longer than a shallow one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import nn

from genexp.codecs.codec import Inputs
from genexp.core.errors import GenexpError, describe
from genexp.core.wrappers import base_of, replaced
from genexp.models.attention import AttentionSpec
from genexp.planning.fake_tensors import MemoryCounter, Span, attention_as_on_a_gpu
from genexp.planning.skeleton import Skeleton
from genexp.runs.config import RunConfig
from genexp.runs.trainer_fields import as_installed
from genexp.training import fast_step
from genexp.training.packed_batch import PackedBatch, fits_kernel


def trainer_value(config: RunConfig, name: str, default: Any = None) -> Any:
    """Return a field of the `trainer` section, under whichever of its names the config gives it."""
    values = {as_installed(key): value for key, value in config.trainer.items() if value is not None}
    return values.get(as_installed(name), default)


def why_no_fast_step(skeleton: Skeleton, config: RunConfig) -> str | None:
    if config.trainer.get("_target_") or config.trainer.get("loss") or config.model._target_:
        return "the user's own code may need it"
    if not config.model.fast_training:
        return "model.fast_training is off"
    return fast_step.why_no_fast_step(skeleton.model, _step_arguments(config))


def _step_arguments(config: RunConfig) -> Any:
    """Return what the fast step reads of `TrainingArguments`. The real class would look for this machine's devices."""
    names = ("label_smoothing_factor", "torch_compile", "use_liger_kernel", "neftune_noise_alpha")
    values = {as_installed(name): trainer_value(config, name) for name in (*names, "activation_checkpointing")}
    return SimpleNamespace(device=torch.device("cpu"), **values)


def trace_training(skeleton: Skeleton, config: RunConfig, inputs: Inputs) -> list[Span]:
    """Return the spans of one batch's forward and backward pass, in order."""
    model = skeleton.model.train()
    # FSDP casts the weights as it gathers them. Without it autocast does, and its copies count as activations.
    skeleton.give_fake_weights(skeleton.mixed_dtype if config.fsdp.enabled else None)
    uses_autocast = skeleton.mixed_dtype and not config.fsdp.enabled
    autocast = torch.autocast("cpu", skeleton.mixed_dtype) if uses_autocast else nullcontext()
    step = None
    if not why_no_fast_step(skeleton, config):
        step = fast_step.FastStep(model, _step_arguments(config), attention_is_chosen=bool(config.model.attention))
    chunk_of_a_gpu = {"cpu": fast_step._LOGITS_PER_CHUNK["cuda"]}

    with (
        _checkpointing(base_of(model), config),
        replaced(fast_step, _LOGITS_PER_CHUNK=chunk_of_a_gpu, PackedBatch=_PackedAsOnAGpu),
        step.step() if step else nullcontext(),
        _Trace(skeleton).running() as trace,
    ):
        with autocast:
            if step:
                loss = step.summed_loss(model, inputs, nullcontext())
            else:
                loss = _own_loss(model, inputs, uses_autocast=bool(uses_autocast))
        trace.backward(loss)
    return trace.spans


class _PackedAsOnAGpu(PackedBatch):
    """Fake tensors claim to be on the CPU, whose attention keeps other tensors than a GPU's."""

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        attend = self.attend_with_kernel if fits_kernel(query, value, spec) else self.attend_padded
        return attend(query, key, value, spec)


def _own_loss(model: nn.Module, inputs: Inputs, uses_autocast: bool) -> torch.Tensor:
    has_cache = hasattr(model.config.get_text_config(), "use_cache")  # type: ignore[union-attr, operator]
    output = model(**inputs, **({"use_cache": False} if has_cache else {}))
    if uses_autocast:
        output.logits.float()  # accelerate converts the outputs, so this copy exists for a moment.
    return cast(torch.Tensor, output.loss)


def trace_evaluation(skeleton: Skeleton, run: Callable[[], object]) -> int:
    """Return the peak of what `run` allocates, on the model as an evaluation holds it."""
    skeleton.model.eval()
    skeleton.give_fake_weights(skeleton.mixed_dtype)
    with torch.no_grad(), _Trace(skeleton).running() as trace:
        run()
    peak = allocated = 0
    for span in trace.spans:
        peak = max(peak, allocated + span.peak)
        allocated += span.growth
    return peak


@contextmanager
def _checkpointing(model: Any, config: RunConfig) -> Iterator[None]:
    """Turn on activation checkpointing as Trainer does, if the config asks for it."""
    if not trainer_value(config, "activation_checkpointing"):
        yield
        return
    prefix = as_installed("activation_checkpointing")
    options: Mapping[str, Any] = trainer_value(config, "activation_checkpointing_kwargs", {})
    # Both of torch's ways of checkpointing keep the same tensors, and only this one can be traced.
    layer_choice = {name: options[name] for name in ("every_n_layers",) if name in options}
    getattr(model, f"{prefix}_enable")({"use_reentrant": False}, **layer_choice)
    try:
        yield
    finally:
        getattr(model, f"{prefix}_disable")()
        model.disable_input_require_grads()


class _Trace:
    """Splits a pass into a span for each layer, and skips the layers that are like one that has run."""

    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton, self._counter = skeleton, MemoryCounter()
        self._in_backward = False
        self._example_by_kind: dict[object, nn.Module] = {}
        self._copies: dict[nn.Module, int] = {}
        """For each layer that ran, the number of layers that it stands for."""
        self._last_output: Any = None
        self.spans: list[Span] = []

    @contextmanager
    def running(self) -> Iterator[_Trace]:
        model = self._skeleton.model
        with ExitStack() as stack:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(self._take_gradient))
            for layers in self._stacks_of_layers():
                for position, layer in enumerate(layers):
                    call = functools.partial(self._call_layer, layer, layer.forward, position, len(layers))
                    stack.enter_context(replaced(layer, forward=call))
            stack.enter_context(replaced(F, scaled_dot_product_attention=attention_as_on_a_gpu))
            try:
                with self._counter:
                    yield self
            except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
                raise GenexpError(
                    f"mode=plan can't size this {model.config.model_type} model, whose forward pass doesn't run "
                    f"without real weights. {describe(error).splitlines()[0]}"
                ) from error
        self._counter.spans.append(Span())  # This takes whatever is freed later.
        for span in self._counter.spans[:-1]:
            self.spans += [span] * (self._copies[span.layer] if span.layer else 1)

    def backward(self, loss: torch.Tensor) -> None:
        self._in_backward = True
        self._begin(None)
        loss.backward()

    def _stacks_of_layers(self) -> list[list[nn.Module]]:
        """Return the lists of layers that run one after another, such as an encoder's and a decoder's."""
        layers = set(self._skeleton.layers)
        stacks = []
        inner_modules: set[nn.Module] = set()
        for module in self._skeleton.model.modules():
            if isinstance(module, nn.ModuleList) and module not in inner_modules and layers.issuperset(module):
                stacks.append(list(module))
                inner_modules.update(module.modules())
        return stacks

    def _call_layer(
        self, layer: nn.Module, forward: Callable[..., Any], position: int, depth: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self._in_backward:  # Activation checkpointing runs the layer again.
            return forward(*args, **kwargs)
        hidden = args[0] if args else kwargs["hidden_states"]
        example = self._example_by_kind.setdefault(self._kind(layer, position, hidden), layer)
        self._copies[example] = self._copies.get(example, 0) + 1
        if example is layer:
            if position == 0:
                self._begin_at_gradient_of(hidden, None)
            self._begin(layer)
            self._last_output = None
            self._last_output = forward(*args, **kwargs)
            is_tensor = torch.is_tensor(self._last_output)
            self._begin_at_gradient_of(self._last_output if is_tensor else self._last_output[0], layer)
        output = self._last_output
        if position == depth - 1:
            self._last_output = None
            self._begin(None)
        return output

    def _kind(self, layer: nn.Module, position: int, hidden: torch.Tensor) -> object:
        """Return a value that is equal for two layers that take the same memory."""
        if position == 0:  # It may make what all the layers share, such as T5's position bias.
            return layer
        layer_types = getattr(self._skeleton.model.config.get_text_config(), "layer_types", None) or ()
        return (
            type(layer),
            tuple(self._skeleton.weights_by_layer[layer]),
            tuple(layer_types[position : position + 1]),
            getattr(layer, as_installed("activation_checkpointing"), False),
            (hidden.shape, hidden.dtype, hidden.requires_grad),
        )

    def _begin(self, layer: nn.Module | None) -> None:
        self._counter.spans.append(Span(layer, self._in_backward))

    def _begin_at_gradient_of(self, tensor: torch.Tensor, layer: nn.Module | None) -> None:
        if tensor.requires_grad:
            tensor.register_hook(lambda _: self._begin(layer))

    def _take_gradient(self, parameter: torch.Tensor) -> None:
        """Count a finished gradient apart from the activations, since what becomes of it depends on the sharding."""
        if parameter.grad is not None:
            self._counter.spans[-1].gradients += parameter.grad.nbytes
            parameter.grad = None
