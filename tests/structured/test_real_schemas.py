"""Strict tools whose schemas pydantic wrote, judged by pydantic."""

import datetime
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import Field

from minimax_jax.chat.formats import M1, M2, M3
from minimax_jax.chat.parser import parse_reply
from minimax_jax.structured.strings import FORMATS
from tests.chat.helpers import tool, turn
from tests.chat.test_parser import CALLS
from tests.structured.test_grammar import follow, start, walks

Digit = Annotated[int, Field(ge=0, le=9)]
formats = pytest.mark.parametrize("format", [M1, M2, M3], ids=lambda format: format.name)


class Closed(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")


class Bus(Closed):
    kind: Literal["bus"]
    line: Annotated[str, Field(pattern=r"^[A-C]\d{2}$|^night/\d$")]
    stop: Digit | None


class Walk(Closed):
    kind: Literal["walk"]
    start: datetime.time
    then: "Walk | None" = None


class Trip(Closed):
    id: pydantic.UUID4
    day: datetime.date
    booked: datetime.datetime | None
    legs: Annotated[list[Annotated[Bus | Walk, Field(discriminator="kind")]], Field(min_length=1, max_length=2)]
    seat: Digit | uuid.UUID
    place: tuple[Digit, datetime.date]
    host: ipaddress.IPv4Address | ipaddress.IPv6Address
    format: Annotated[pathlib.Path, Field(json_schema_extra={"pattern": "^[a-z]{2}$"})]


def strict(schema):
    return [{"type": "function", "function": {"name": "add", "strict": True, "parameters": schema}}]


@formats
def test_every_reply_that_the_grammar_allows_is_a_valid_model(tokenizer, format):
    reading = turn(format, tools := strict(Trip.model_json_schema()), thinking=False)
    matcher = start(tokenizer, reading, tools=tools, tool_choice="required", parallel_tool_calls=False)
    calls = [parse_reply(reading, text)["tool_calls"][0] for text in walks(matcher, tokenizer, "", count=25)]
    trips = [Trip.model_validate_json(call["function"]["arguments"]) for call in calls]
    assert {type(leg) for trip in trips for leg in trip.legs} == {Bus, Walk}


@formats
def test_either_side_of_a_union_can_be_written(tokenizer, format):
    tools = strict(pydantic.create_model("Seat", a=Digit | uuid.UUID).model_json_schema())
    matcher = start(tokenizer, turn(format, tools, thinking=False), tools=tools, tool_choice="required")
    for value, taken in [(1, True), (10, False), (str(uuid.UUID(int=2**124)), True)]:
        text = CALLS[format].replace("1", json.dumps(value) if format is M1 else str(value))
        assert follow(matcher.copy(), tokenizer, text) == taken


@formats
@pytest.mark.parametrize(
    ("keywords", "taken", "barred"),
    [
        ({"pattern": "b+"}, "abbc", "ac"),
        ({"pattern": r"^a|[$|]$", "maxLength": 3}, "xy|", "xa"),
        ({"format": "date"}, "2024-02-29", "2100-02-29"),
        ({"format": "email"}, "a.b@c.org", "a@c"),
        ({"format": "uri"}, "https://a.test/b?c=%20", "a b"),
        ({"format": "duration"}, "P1DT2H", "PT"),
    ],
)
def test_a_string_is_held_to_its_pattern_or_format(tokenizer, format, keywords, taken, barred):
    tools = strict(tool("add", {"a": {"type": "string", **keywords}})["function"]["parameters"])
    matcher = start(tokenizer, turn(format, tools, thinking=False), tools=tools, tool_choice="required")
    for value in (taken, barred):
        text = CALLS[format].replace("1", json.dumps(value) if format is M1 else value)
        assert follow(matcher.copy(), tokenizer, text) == (value == taken)


def test_dates_are_exactly_the_calendars():
    for year in (1, 4, 100, 1900, 2000, 2023, 2024):
        days = {(datetime.date(year, 1, 1) + datetime.timedelta(day)).isoformat() for day in range(366)}
        spelled = {f"{year:04}-{month:02}-{day:02}" for month in range(14) for day in range(33)}
        assert {each for each in spelled if re.fullmatch(FORMATS["date"], each)} == days & spelled
