"""A layout as a file that people can read and edit."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from napc.bundle.layout_file import VERSION, as_written
from napc.schedule.layout import Layout

_PLANS = {
    "examples": "a vector's lanes hold examples",
    "columns": "a vector's lanes hold columns",
    "sweep": "lanes hold columns, and several steps share each pass over the image",
    "tiled": "a launch for each wave of updates",
    "resident": "an example stays in shared memory for all steps",
}
_NOTES = {
    "napc": "the version of this format",
    "history": "steps kept for the backward pass",
    "memory": "bytes of working memory",
    "registers": "channels, rows and columns summed at once",
    "tile": "rows and columns of a block's threads",
    "channel_order": "storage, from the slowest axis to the fastest",
    "fuse": "whether updates are merged",
}
_THREADS = {"cpu": "that share a group of examples", "cuda": "in a block"}


def layout_text(layout: Layout, targets: Iterable[str], heading: Iterable[str]) -> str:
    """These targets' sections are written even if they are empty, so that they replace the spec's."""
    written = as_written(layout)
    written |= {target: {} for target in targets if target not in written}
    lines = list(_lines({"napc": VERSION, **written}, ()))
    width = max(len(line) for line, note in lines if note)
    body = (f"{line:{width}}  # {note}" if note else line for line, note in lines)
    return "".join(f"{line}\n" for line in (*(f"# {line}" for line in heading), *body))


def _lines(settings: Mapping[str, Any], keys: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        head = f"{'  ' * len(keys)}{key}:"
        if value == {}:
            yield f"{head} {{}}", "the compiler's own choices"
        elif isinstance(value, Mapping):
            yield head, ""
            yield from _lines(value, (*keys, key))
        else:
            note = _PLANS[value] if key == "plan" else _THREADS[keys[0]] if key == "threads" else _NOTES[key]
            yield f"{head} {value if isinstance(value, str) else json.dumps(value)}", note
