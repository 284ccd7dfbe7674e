"""Datasets made from a seed, so that the shipped experiments need no files. Splits never share an example."""

import calendar
import datetime
import functools
import io
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

from genexp.core.errors import GenexpError, unknown
from genexp.data import generated_parcels, generated_tools
from genexp.data.row import Row

PREFIX = "generated:"

_MONTHS = "January February March April May June July August September October November December".split()
_COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black", "pink")
_PLACES = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
_TOPICS = {
    "billing": ("invoice", "refund", "receipt", "subscription fee", "card payment", "discount"),
    "delivery": ("parcel", "shipment", "courier", "tracking number", "package", "delivery slot"),
    "account": ("password", "login", "username", "profile", "email address", "security code"),
}
_OPENINGS = ("", "Hello, ", "Good morning, ", "Quick question: ", "Sorry to bother you, ", "Urgent: ", "Hi team, ")
_REQUESTS = (
    "can you check my {}?",
    "something is wrong with my {}.",
    "I need help with my {}.",
    "who do I ask about my {}?",
    "I would like to change my {}.",
    "is there any news on my {}?",
)


def rows(path: str, split: str | None, seed: int) -> Iterator[Row]:
    """Return the rows of a `generated:` dataset. Test and validation each get a tenth, and train the rest."""
    name = path.removeprefix(PREFIX)
    if name not in _DATASETS:
        raise GenexpError(f"{path}: {unknown('generated dataset', name, _DATASETS)}")
    if split not in (None, "train", "validation", "test"):
        raise GenexpError(f"{path}: {unknown('split', split, ('train', 'validation', 'test'))}")
    _, make_row = _DATASETS[name]
    chosen = list(_subjects_by_split(name)[split or "train"])
    generator = random.Random(seed)
    generator.shuffle(chosen)
    return (
        Row(make_row(subject, generator), f"{path}, row {number}", place=((path, repr(subject)), 0))
        for number, subject in enumerate(chosen, 1)
    )


@functools.cache
def _subjects_by_split(name: str) -> dict[str, list[Any]]:
    """Splits are drawn without the seed, so they stay apart even when two specs give different seeds."""
    subjects, _ = _DATASETS[name]
    pool = subjects()
    random.Random(0).shuffle(pool)
    tenth = len(pool) // 10
    return {"test": pool[:tenth], "validation": pool[tenth : 2 * tenth], "train": pool[2 * tenth :]}


def _all_dates() -> list[Any]:
    return [
        datetime.date(year, month, day)
        for year in range(1990, 2020)
        for month in range(1, 13)
        for day in range(1, calendar.monthrange(year, month)[1] + 1)
    ]


def _date_row(date: datetime.date, generator: random.Random) -> dict[str, Any]:
    month = _MONTHS[date.month - 1]
    forms = (
        f"{month} {date.day}, {date.year}",
        f"{date.day} {month} {date.year}",
        f"{date.day} {month[:3]} {date.year}",
    )
    written, iso = generator.choice(forms), date.isoformat()
    messages = [
        {"role": "user", "content": f"Write {written} as an ISO date."},
        {"role": "assistant", "content": iso},
    ]
    return {"date": written, "iso": iso, "text": f"{written} is {iso}.", "messages": messages}


def _all_calendar_entries() -> list[Any]:
    """Return (form, date) for dates in words, and for two forms that could be read in another way."""
    entries = []
    for date in _all_dates():
        entries.append(("words", date))
        if date.day <= 12 and date.day != date.month:
            entries.append(("digits", date))
        if date.year > 2000:
            entries.append(("short", date.replace(year=date.year - 100)))
    return entries


def _calendar_row(entry: Any, generator: random.Random) -> dict[str, Any]:
    form, date = entry
    other_century = f"{'19' if date.year >= 2000 else '20'}{date:%y-%m-%d}"
    if form == "digits":
        written, misread = f"{date.day}/{date.month}/{date.year}", f"{date:%Y-%d-%m}"
    elif form == "short":
        written, misread = f"{date.day} {_MONTHS[date.month - 1]} '{date:%y}", other_century
    else:
        written, misread = _date_row(date, generator)["date"], other_century
    return {"form": form, "date": written, "iso": date.isoformat(), "misread": misread}


def _all_tickets() -> list[Any]:
    things = [(topic, thing) for topic, topic_things in _TOPICS.items() for thing in topic_things]
    return list(itertools.product(_OPENINGS, _REQUESTS, things))


def _ticket_row(subject: Any, generator: random.Random) -> dict[str, Any]:
    opening, request, (topic, thing) = subject
    return {"text": opening + request.format(thing), "topic": topic}


def _all_shapes() -> list[Any]:
    return list(itertools.product(("small", "large"), _COLOURS, ("circle", "square", "triangle"), _PLACES))


def _shape_row(subject: Any, generator: random.Random) -> dict[str, Any]:
    from PIL import Image, ImageDraw

    size, colour, shape, place = subject
    # The centre of one quarter of the 128-pixel image, moved by a few pixels.
    x, y = (32 + 64 * side + generator.randint(-4, 4) for side in _PLACES[place])
    radius = 12 if size == "small" else 26
    image = Image.new("RGB", (128, 128), "white")
    draw = ImageDraw.Draw(image)
    if shape == "circle":
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
    else:
        draw.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    captions = [f"a {size} {colour} {shape} in the {place}", f"a {colour} {shape} in the {place} corner"]
    return {"image": encoded.getvalue(), "captions": captions}


# For each dataset: a function that lists all its subjects, and one that writes a row about one subject.
_DATASETS: dict[str, tuple[Callable[[], list[Any]], Callable[[Any, random.Random], dict[str, Any]]]] = {
    "dates": (_all_dates, _date_row),
    "calendar": (_all_calendar_entries, _calendar_row),
    "tickets": (_all_tickets, _ticket_row),
    "shapes": (_all_shapes, _shape_row),
    "tools": (generated_tools.subjects, generated_tools.make_row),
    "parcels": (generated_parcels.subjects, generated_parcels.make_row),
}
