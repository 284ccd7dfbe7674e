"""Settings take what people type, and name the key of what they can't take."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest

from genexp.core.errors import SettingError
from genexp.core.settings import Settings, build


@dataclass(frozen=True, kw_only=True)
class Inner(Settings):
    size: int


@dataclass(frozen=True, kw_only=True)
class Outer(Settings):
    count: int | Literal["auto"] = "auto"
    rate: float = 0.0
    on: bool = False
    name: str | None = None
    parts: tuple[Inner, ...] = ()
    either: Inner | bool | None = None
    free: dict[str, object] = field(default_factory=dict)


def test_values_are_converted():
    built = build(Outer, {"rate": 1, "name": Path("a"), "parts": [{"size": 1}], "either": {"size": 2}})
    assert built == Outer(rate=1.0, name="a", parts=(Inner(size=1),), either=Inner(size=2))
    assert type(built.rate) is float


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"count": True}, "count: expected a whole number or 'auto', got True"),
        ({"count": "atuo"}, "count: unknown value 'atuo'. Did you mean 'auto'?"),
        ({"count": 1.5}, "count: expected a whole number"),
        ({"on": 1}, "on: expected true or false, got 1"),
        ({"name": 7}, "name: expected text or null, got 7"),
        ({"parts": [{"size": 1}, {"szie": 1}]}, "parts[1].szie: unknown key 'szie'. Did you mean 'size'?"),
        ({"either": {}}, "either.size: is required"),
        ({"free": []}, "free: expected a mapping"),
    ],
)
def test_a_wrong_value_is_named_by_its_key(values, message):
    with pytest.raises(SettingError) as caught:
        build(Outer, values, "top")
    assert str(caught.value).startswith(f"top.{message}")
