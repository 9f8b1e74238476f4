"""A layout as a file that people can read and edit."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import yaml

from napc.bundle.layout_file import TARGETS, VERSION, as_written, settings_as_written
from napc.schedule.layout import SCOPES, Layout, Settings

_PLANS = {
    "examples": "a vector's lanes hold examples",
    "columns": "a vector's lanes hold columns",
    "sweep": "lanes hold columns, and several steps share each pass over the image",
    "tiled": "a launch for each wave of updates",
    "latency": "tiled, with small tiles for few cells",
    "resident": "an example stays in shared memory for all steps",
}
_NOTES = {
    "napc": "the version of this format",
    "history": "steps kept for the backward pass",
    "memory": "bytes of working memory",
    "when": "the calls that this item is for",
    "registers": "channels, rows and columns summed at once",
    "tile": "rows and columns of a block's threads",
    "channel_order": "storage, from the slowest axis to the fastest",
    "fuse": "whether updates are merged",
    "compact": "masked updates work on lists of the active cells",
    "list_cells": "that go through masked updates together",
    "unshuffle": "wide backward projections run on their source's grid",
    "steps_in_tile": "that go over the image together",
    "band": "rows by which the sweep advances",
    "strips": "into which the columns are cut",
    "slabs": "into which the rows are cut",
}
_LONGEST_ALIGNED = 40  # characters in a line whose note starts where the others do
_THREADS = {"cpu": "that share a group of examples", "cuda": "in a block"}


def layout_text(layout: Layout, targets: Iterable[str], heading: Iterable[str]) -> str:
    """These targets' sections are written even if they are empty, so that they replace the spec's."""
    written = as_written(layout)
    written |= {target: {} for target in targets if target not in written}
    lines = list(_lines({"napc": VERSION, **written}, ()))
    width = max(len(line) for line, note in lines if note and len(line) <= _LONGEST_ALIGNED)
    body = (f"{line:{width}}  # {note}" if note else line for line, note in lines)
    return "".join(f"{line}\n" for line in (*(f"# {line}" for line in heading), *body))


def in_one_line(written: object) -> str:
    """Settings, as they can be pasted into a layout."""
    return json.dumps(written).replace('"', "")


def settings_text(settings: Settings) -> str:
    return in_one_line(settings_as_written(settings))


def _lines(settings: Mapping[str, Any], keys: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each with its note, and indented from the first."""
    for key, value in settings.items():
        is_name = bool(keys) and keys[-1] in SCOPES
        head = f"{_as_key(key)}:" if is_name else f"{key}:"
        if key == "calls" and not is_name:
            yield head, ""
            for case in value:
                for number, (line, note) in enumerate(_lines(case, keys)):
                    yield f"{'    ' if number else '  - '}{line}", note
        elif not isinstance(value, Mapping):
            yield f"{head} {value if isinstance(value, str) else json.dumps(value)}", _note(key, value, keys)
        elif key in TARGETS and not keys and not value:
            yield f"{head} {{}}", "the compiler's own choices"
        elif (keys and key not in SCOPES) or is_name:
            if any(isinstance(inner, Mapping) for inner in value.values()):
                yield head, ""
                yield from ((f"  {name}: {in_one_line(inner)}", "") for name, inner in value.items())
            else:
                yield f"{head} {in_one_line(value)}", "" if is_name else _NOTES.get(key, "")
        else:
            yield head, ""
            yield from ((f"  {line}", note) for line, note in _lines(value, (*keys, key)))


def _note(key: str, value: Any, keys: tuple[str, ...]) -> str:
    if key == "plan":
        return _PLANS[value]
    return _THREADS[keys[0]] if key == "threads" else _NOTES.get(key, "")


def _as_key(name: str) -> str:
    """In quotes if YAML would take it for something else, as it does a layer named `on`."""
    return name if yaml.safe_load(name) == name else json.dumps(name)
