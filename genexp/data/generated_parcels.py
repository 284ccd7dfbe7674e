"""The `generated:parcels` dataset: a question that takes two tool calls in turn, and then an answer in words."""

import random
import re
from typing import Any

TOOLS = {
    "find_parcel": ("The parcel of an order", "order", "integer"),
    "track_parcel": ("Where a parcel is", "parcel", "string"),
}
"""Each tool's description, its one parameter, and that parameter's type."""

_CITIES = "Oslo Lima Cairo Perth Quito Turin Osaka Accra Riga Hanoi Porto Dakar".split()
_QUESTIONS = ("Where is order {}?", "Which city has order {} reached?", "I am waiting for order {}. Where is it?")


def subjects() -> list[Any]:
    """Return the orders' numbers."""
    return list(range(100, 1000))


def parcel_of(order: int) -> str:
    generator = random.Random(order)
    return f"{generator.choice('KMPRTX')}{generator.randrange(100, 1000)}"


def is_parcel(parcel: str) -> bool:
    return bool(re.fullmatch(r"[KMPRTX]\d{3}", parcel))


def city_of(parcel: str) -> str:
    return random.Random(parcel).choice(_CITIES)


def make_row(order: int, generator: random.Random) -> dict[str, Any]:
    question, parcel = generator.choice(_QUESTIONS).format(order), parcel_of(order)
    city = city_of(parcel)
    messages = [
        {"role": "user", "content": question},
        *_call_and_reply("find_parcel", {"order": order}, parcel),
        *_call_and_reply("track_parcel", {"parcel": parcel}, city),
        {"role": "assistant", "content": f"It is in {city}."},
    ]
    return {"messages": messages, "tools": list(map(_schema, TOOLS)), "question": question, "city": city}


def _call_and_reply(name: str, arguments: dict[str, Any], reply: str) -> list[dict[str, Any]]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": reply}]


def _schema(name: str) -> dict[str, Any]:
    description, parameter, kind = TOOLS[name]
    parameters = {"type": "object", "properties": {parameter: {"type": kind}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
