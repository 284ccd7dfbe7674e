"""The `model` and `fsdp` sections of the config. Importing this loads no torch."""

import datetime
from dataclasses import dataclass, field
from typing import Any, Literal

from genexp.core.errors import SettingError
from genexp.core.requests import EvalWeights, Kind
from genexp.core.settings import MayChange, Settings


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
