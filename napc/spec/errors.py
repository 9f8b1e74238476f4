"""Faults in a spec: how they are collected, worded and raised.

A check that fails records its message and raises `Abandoned`. Whatever needs its result gives up in silence,
and whatever does not carries on, so one run finds every independent error and no consequent one.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, ParamSpec, TypeVar

from napc.spec import hints, limits

T = TypeVar("T")
P = ParamSpec("P")


class SpecError(ValueError):
    """A spec cannot be used. Each of `messages` reads `FILE:LINE:COLUMN: cause; likely fix`."""

    def __init__(self, *messages: str) -> None:
        super().__init__(*messages)
        self.messages = messages

    def __str__(self) -> str:
        return "\n".join(self.messages)


class Abandoned(Exception):
    """This part of the spec cannot be built, for a reason that is already in the report."""


class Place(NamedTuple):
    """A file with a line and a column, counted from 1; in a spec given as a mapping, a key path alone."""

    name: str
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        name = self.name if self.name.isprintable() else ascii(self.name)
        return f"{name}:{self.line}:{self.column}" if self.line else name


@dataclass
class Report:
    errors: dict[tuple[Place, str], None] = field(default_factory=dict)  # an ordered set
    warnings: dict[str, None] = field(default_factory=dict)

    def warn(self, place: Place, message: str) -> None:
        self.warnings[f"{place}: warning: {message}"] = None

    def add(self, place: Place, message: str) -> None:
        self.errors[place, message] = None
        if len(self.errors) == limits.ERRORS:
            raise SpecError(*self.error().messages, f"{place}: stopped after {limits.ERRORS} errors")

    def stop(self, place: Place, message: str) -> SpecError:
        """The error to raise for a fault that leaves nothing more to check."""
        self.add(place, message)
        return self.error()

    def error(self) -> SpecError:
        ordered = sorted(self.errors, key=lambda error: (error[0].line, error[0].column))
        return SpecError(*(f"{place}: {message}" for place, message in ordered))


def attempt(build: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
    """What `build` returns, or None if it was abandoned."""
    try:
        return build(*args, **kwargs)
    except Abandoned:
        return None


def need(result: T | None) -> T:
    """The result of an `attempt`, where there is no going on without it."""
    if result is None:
        raise Abandoned
    return result


def quoted(text: str) -> str:
    """A user's text, fit for a one-line message."""
    return json.dumps(text if len(text) <= 80 else text[:77] + "...", ensure_ascii=not text.isprintable())


def closest(word: str, choices: Iterable[str]) -> str | None:
    from difflib import get_close_matches  # a valid spec never pays for this import

    by_lower_case = {choice.lower(): choice for choice in choices}
    if meant := hints.synonym(word, by_lower_case):
        return by_lower_case[meant]
    matches = get_close_matches(word[: limits.NAME].lower(), by_lower_case, n=1, cutoff=0.65)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The likely fix for an unknown name."""
    known = list(choices)
    if match := closest(word, known):
        return f'did you mean "{match}"?'
    return f"choose from {listing(known)}" if known else "there is none to choose from"


def listing(names: list[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
