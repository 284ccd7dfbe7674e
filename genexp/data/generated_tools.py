"""The `generated:tools` dataset: requests that are answered by one or two tool calls."""

import itertools
import random
from typing import Any, NamedTuple

_CITIES = "Oslo Lima Cairo Perth Quito Turin Osaka Accra Riga Hanoi Porto Dakar".split()
_THINGS = "lamp kettle ladder candle blanket mirror pencil helmet basket hammer".split()
_COUNTS = range(2, 14)
_TOOLS_OFFERED = 3


class _Tool(NamedTuple):
    description: str
    values: dict[str, Any]
    """What each parameter may be."""
    requests: tuple[str, ...]


_TOOLS = {
    "get_forecast": _Tool(
        "Weather forecast",
        {"city": _CITIES, "days": _COUNTS},
        ("What is the weather in {city} for the next {days} days?", "Give me a {days}-day forecast for {city}."),
    ),
    "find_train": _Tool(
        "Trains between cities",
        {"origin": _CITIES[:6], "destination": _CITIES[6:]},
        ("Find a train from {origin} to {destination}.", "How do I get to {destination} from {origin} by rail?"),
    ),
    "order_item": _Tool(
        "Order from the shop",
        {"item": _THINGS, "quantity": _COUNTS},
        ("Order the {item}, {quantity} of them.", "I need {quantity} of the {item} from the shop."),
    ),
    "rectangle_area": _Tool(
        "Area of a rectangle",
        {"width": _COUNTS, "height": _COUNTS},
        ("What is the area of a rectangle {width} wide and {height} high?", "Area for height {height}, width {width}?"),
    ),
    "set_timer": _Tool(
        "Start a timer",
        {"minutes": range(2, 90)},
        ("Set a timer for {minutes} minutes.", "Remind me in {minutes} minutes."),
    ),
    "book_table": _Tool(
        "Reserve a restaurant table",
        {"city": _CITIES, "guests": _COUNTS},
        ("Book a table for {guests} in {city}.", "We are {guests} people and want dinner in {city}."),
    ),
}


def subjects() -> list[Any]:
    """Return the calls of every possible row. Two rows in three have one call, and the rest two in parallel."""
    calls = [
        {"name": name, "arguments": dict(zip(tool.values, values, strict=True))}
        for name, tool in _TOOLS.items()
        for values in itertools.product(*tool.values.values())
    ]
    pairs = [random.Random(number).sample(calls, 2) for number in range(len(calls) // 2)]
    return [[call] for call in calls] + pairs


def make_row(calls: list[dict[str, Any]], generator: random.Random) -> dict[str, Any]:
    needed = list(dict.fromkeys(call["name"] for call in calls))
    offered = needed + generator.sample([name for name in _TOOLS if name not in needed], _TOOLS_OFFERED - len(needed))
    generator.shuffle(offered)
    request = " ".join(generator.choice(_TOOLS[call["name"]].requests).format(**call["arguments"]) for call in calls)
    answer = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": call} for call in calls],
    }
    return {
        "messages": [{"role": "user", "content": request}, answer],
        "tools": list(map(_schema, offered)),
        "calls": "parallel" if len(calls) > 1 else "single",
    }


def _schema(name: str) -> dict[str, Any]:
    tool = _TOOLS[name]
    types = {key: {"type": "integer" if isinstance(values, range) else "string"} for key, values in tool.values.items()}
    parameters = {"type": "object", "properties": types}
    return {"type": "function", "function": {"name": name, "description": tool.description, "parameters": parameters}}
