import asyncio
import threading
from typing import Literal

from pydantic import BaseModel

_meeting = threading.Barrier(8)


def add(a: int, b: int = 0) -> int:
    """Adds two numbers.

    Args:
        a: The first.
    """
    return a + b


async def divide(a: float, b: float):
    """Divides."""
    await asyncio.sleep(0)
    return {"quotient": a / b}


def look_up(sample, schema: Literal["label", "prompt"]):
    """Reads a column."""
    sample.metadata["looked_up"] = schema
    return str(sample.row[schema])


class Point(BaseModel):
    x: int


def move(to: Point):
    """Moves."""
    return f"at {to.x} \ud83d"


def leave():
    """Exits."""
    raise SystemExit(3)


def find():
    """Finds nothing."""
    return next(each for each in ())


def points(sample):
    """Returns objects, and rewards the episode."""
    sample.reward = 0.5
    return [Point(x=1), {2}]


def huge():
    """Returns more digits than Python writes."""
    return 10**5000


def meet():
    """Blocks until eight episodes are in it."""
    _meeting.wait(60)
    return "met"


def undocumented(a: int):
    return a


def takes_a_thread(thread: threading.Thread):
    """Has a type that JSON lacks."""


def takes_anything(**anything):
    """Has no names."""


def read_conversation(args, sample):
    return (sample.conversation[-1]["content"] == "last") + sample.counts["turns"] / 8


def count_calls(args, sample):
    return {"reward": len(sample.response), "calls": sum("tool_calls" in each for each in sample.conversation)}
