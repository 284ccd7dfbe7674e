"""What DPO and GRPO share in a genexp run: building TRL's trainer around a loaded model, and its reference model."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device
from transformers import PreTrainedModel, TrainerCallback
from trl import SyncRefModelCallback
from trl.trainer.utils import add_fused_lm_head

from genexp.core import heartbeat, ranks
from genexp.core.errors import SettingError
from genexp.core.wrappers import base_of, replaced
from genexp.models import saved_weights
from genexp.models.checkpoint import Checkpoint
from genexp.models.lockstep import reshard
from genexp.runs.config import RunConfig
from genexp.training.base_trainer import BaseRunTrainer, keep_from_ddp
from genexp.training.precision import autocasting_experts
from genexp.training.reference import reference_model
from genexp.training.run_callback import RunContext
from genexp.training.user_parts import UserParts


class TrlRunTrainer(BaseRunTrainer):
    """Put this before a trainer of TRL.

    TRL's constructor would load the reference model by name, unsharded, or add a second adapter to the model. So it is
    built as if it needed no reference, and `_set_reference` gives it one afterwards.
    """

    ref_model: PreTrainedModel | None
    _resumed_attributes: tuple[str, ...] = ()
    """The attributes of TRL's trainer that carry over from step to step, and so belong in a checkpoint."""

    def __init__(
        self,
        model: PreTrainedModel,
        args: Any,
        data: Any,
        context: RunContext,
        resumed: Checkpoint | None,
        user: UserParts,
        config: RunConfig,
    ) -> None:
        self._data, self._config, self._user = data, config, user
        self._before_init(model, args, context, resumed)
        if args.sync_ref_model and base_of(model) is not model:
            raise SettingError("trainer.sync_ref_model", "TRL doesn't support it for a model with an adapter")
        _let_trl_read_the_head(model)
        # This comes first, because TRL patches the model, and seeds the ranks.
        reference = (
            reference_model(model, context.blueprint, config, args.device) if self._needs_reference(args) else None
        )
        own_arguments = dict(user.arguments)
        optimizer = own_arguments.pop("optimizer_cls_and_kwargs", None)  # TRL doesn't pass this on to Trainer.
        # TRL gives the tokenizer a padding token, which must not reach the export.
        tokenizer = copy.deepcopy(self._codec.tokenizer)
        with (
            _keeping_token_ids(base_of(model)),
            replaced(base_of(model), is_loaded_in_4bit=False),  # TRL would round a QLoRA adapter to bfloat16.
            replaced(args, eval_strategy="no", sync_ref_model=False),  # Evaluators bring their own data.
            self._constructor_arguments(model, args) as arguments,
        ):
            try:
                super().__init__(model=model, args=args, processing_class=tokenizer, **arguments, **own_arguments)
            except (ValueError, NotImplementedError, ImportError) as error:
                raise SettingError("trainer", str(error)) from error
        self.optimizer_cls_and_kwargs = optimizer
        self._set_reference(reference)
        self._after_init(*user.callbacks, *self._own_callbacks())

    def _needs_reference(self, args: Any) -> bool:
        raise NotImplementedError

    def _constructor_arguments(self, model: PreTrainedModel, args: Any) -> Any:
        """Return a context in which TRL's constructor runs. It yields that constructor's other arguments."""
        raise NotImplementedError

    def _own_callbacks(self) -> list[TrainerCallback]:
        raise NotImplementedError

    def _set_reference(self, reference: PreTrainedModel | None, **head_options: Any) -> None:
        """Prepare the reference model as TRL's constructor would. Without one, TRL switches the adapter off."""
        self.ref_model = reference
        if reference is None:
            return
        _let_trl_read_the_head(reference)
        add_fused_lm_head(base_of(reference), **head_options)
        keep_from_ddp(reference)
        self.ref_model = self.accelerator.prepare_model(reference, device_placement=False, evaluation_mode=True)
        if self.args.sync_ref_model:
            self.add_callback(SyncRefModelCallback(self.ref_model, self.accelerator))

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        with ExitStack() as stack:
            stack.enter_context(autocasting_experts(self.model))
            if self.ref_model is not None:
                stack.enter_context(autocasting_experts(self.ref_model))
                stack.callback(reshard, self.ref_model)  # FSDP keeps the root unit gathered, for a backward pass.
            return super().training_step(*args, **kwargs)

    def compute_loss(self, model: PreTrainedModel, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        heartbeat.beat()
        loss: torch.Tensor = super().compute_loss(model, inputs, *args, **kwargs)
        if not torch.isfinite(loss):
            raise self._diverged("loss", loss.item())
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """TRL adds its figures to any log, and then forgets them. They belong only in the one that has the loss."""
        if "loss" in logs:
            super().log(logs, start_time)
        else:
            transformers.Trainer.log(self, logs, start_time)

    def save_method_state(self, folder: Path) -> None:
        state = {name: getattr(self, name) for name in self._resumed_attributes}
        torch.save({"split": self._batch_split(), "attributes": state}, folder / f"method_state_{ranks.rank()}.pt")
        if self.args.sync_ref_model:
            saved_weights.save_weights(self.ref_model, folder / "reference")

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: PreTrainedModel | None = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        folder = Path(resume_from_checkpoint)
        if self.args.sync_ref_model:
            with heartbeat.timed(False):
                saved_weights.load_weights(self.ref_model, folder / "reference")
        path = folder / f"method_state_{ranks.rank()}.pt"
        saved = torch.load(path if path.exists() else folder / "method_state_0.pt", "cpu", weights_only=True)
        self._restore_attributes(saved["attributes"], same_split=saved["split"] == self._batch_split())

    def _restore_attributes(self, attributes: dict[str, Any], same_split: bool) -> None:
        """`same_split` says that a step's rows are divided among the ranks and batches as they were."""
        for name, value in attributes.items():
            setattr(self, name, send_to_device(value, self.args.device))

    def _batch_split(self) -> list[int]:
        return [ranks.world_size(), self.args.per_device_train_batch_size, self.args.gradient_accumulation_steps]

    def _send_telemetry(self) -> None:
        """TRL would report the run to Hugging Face. A run makes no request that the user didn't ask for."""


def _let_trl_read_the_head(model: PreTrainedModel) -> None:
    """TRL reads the output head's weight and bias. A head in which PEFT trains single tokens shows only its weight."""
    head = base_of(model).get_output_embeddings()
    if not hasattr(head, "token_adapter"):
        return
    if head.token_adapter.get_base_layer().bias is not None:
        raise SettingError("model.lora", "TRL can't train new tokens in a head with a bias. Add it to modules_to_save.")
    head.bias = None


@contextmanager
def _keeping_token_ids(model: PreTrainedModel) -> Iterator[None]:
    """Undo what is set in the model's generation config and as its padding token, so that the export has neither."""
    text_config = model.config.get_text_config()
    with (
        replaced(model, generation_config=copy.deepcopy(model.generation_config)),
        replaced(text_config, pad_token_id=getattr(text_config, "pad_token_id", None)),
    ):
        yield
