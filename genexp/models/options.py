"""The `model` and `fsdp` sections of the config. Importing this loads no torch."""

import datetime
import importlib.util
from dataclasses import dataclass, field
from typing import Any, Literal

from genexp.core.errors import SettingError
from genexp.core.requests import EvalWeights, Kind
from genexp.core.settings import MayChange, Settings

MERGED_FROM_4_BITS = (
    "This merged model is not quantised, and its scores were measured on the 4-bit model with its adapter. It holds "
    "the values that the 4-bit weights stand for, plus the adapter. So it differs from what was scored only by "
    "rounding, but takes as much memory as the original. Quantising it again can round much of the adapter away."
)


@dataclass(frozen=True, kw_only=True)
class LoraSettings(Settings):
    r: int = 8
    alpha: float = 16
    dropout: float = 0.0
    target_modules: str | tuple[str, ...] = "all-linear"
    modules_to_save: tuple[str, ...] = ()
    merge: MayChange[bool] = False

    def check(self) -> None:
        self.require_at_least(1, "r")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    name: str = "openai-community/gpt2"
    revision: str | None = None
    kind: Kind | None = None
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    export_dtype: MayChange[Literal["float32", "bfloat16", "float16"] | None] = None
    fast_training: MayChange[bool] = True
    attention: MayChange[str | None] = None
    trust_remote_code: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    processor: dict[str, Any] = field(default_factory=dict)
    chat_template: str | None = None
    chat_date: str | None = None
    added_tokens: tuple[str, ...] = ()
    embedding_rows: int | None = None
    regression: bool | None = None
    labels: tuple[str | int, ...] | None = None
    multi_label: bool | None = None
    lora: LoraSettings | bool | None = None
    quantize: Literal["nf4"] | None = None
    freeze: tuple[str, ...] = ()
    wrap: MayChange[tuple[str, ...]] = ()
    # These are for a model behind a server. backends/server_settings.py has their defaults and checks.
    base_url: str | None = None
    api_key: MayChange[str | None] = field(default=None, repr=False)
    concurrency: MayChange[int | None] = None
    timeout: MayChange[float | None] = None
    retries: MayChange[int | None] = None
    request: dict[str, Any] = field(default_factory=dict)
    tokenizer: str | None = None
    cache_id: str | None = None
    _target_: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    def check(self) -> None:
        self.require_at_least(1, "embedding_rows")
        if self.arguments and not self._target_:
            raise SettingError("arguments", "needs `_target_`, which takes them")
        if self.regression and (self.labels or self.multi_label):
            raise SettingError("regression", "a regression head has no `labels`")
        if self.chat_date:
            try:
                datetime.date.fromisoformat(self.chat_date)
            except ValueError:
                raise SettingError("chat_date", f"{self.chat_date!r} is not a date such as 2026-01-31") from None

    def check_quantize(self, sharded: bool, trains_whole_model: bool) -> None:
        """Refuse what a quantised model can't do. Reading a run's config doesn't ask this, only running it."""
        if not self.quantize:
            return
        if sharded:
            raise SettingError("model.quantize", "FSDP can't shard 4-bit weights. Set fsdp=none, which uses DDP.")
        if trains_whole_model:
            raise SettingError(
                "model.quantize", "4-bit weights are frozen, so full fine-tuning can't work. Add model.lora=true."
            )
        if not importlib.util.find_spec("bitsandbytes"):
            raise SettingError("model.quantize", "needs bitsandbytes. Install genexp with its `qlora` extra.")

    @property
    def adapter(self) -> LoraSettings | None:
        """The LoRA settings, or None without LoRA. `lora: true` stands for the defaults."""
        if self.lora is True:
            return LoraSettings()
        return self.lora or None


@dataclass(frozen=True, kw_only=True)
class FsdpSettings(Settings):
    strategy: Literal["none", "full_shard", "shard_grad_op", "hybrid_shard"] = "none"
    eval_weights: EvalWeights = "auto"
    shard_size: int | None = None
    cpu_offload: bool = False
    efficient_loading: bool = False

    def check(self) -> None:
        self.require_at_least(1, "shard_size")
        for name in ("cpu_offload", "efficient_loading"):
            if getattr(self, name) and not self.enabled:
                raise SettingError(name, "needs FSDP. Add fsdp=full_shard")
        if self.shard_size and self.strategy != "hybrid_shard":
            raise SettingError("shard_size", "applies to fsdp=hybrid_shard only")

    @property
    def enabled(self) -> bool:
        return self.strategy != "none"
