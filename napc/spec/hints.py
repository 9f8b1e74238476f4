"""What people write from habit, mostly from PyTorch's, and what a spec says in its place."""

from __future__ import annotations

import re
from collections.abc import Collection

_SYNONYMS = {
    **dict.fromkeys(["kernel", "kernel_size"], "window"),
    **dict.fromkeys(["channels", "out_channels", "filters"], "count"),
    **dict.fromkeys(["activation", "nonlinearity"], "transfer"),
    **dict.fromkeys(["source", "sources"], "from"),
    **dict.fromkeys(["h", "rows"], "height"),
    **dict.fromkeys(["w", "columns"], "width"),
    **dict.fromkeys(["linear", "none"], "identity"),
    **dict.fromkeys(["circular", "periodic"], "wrap"),
    **dict.fromkeys(["replicate", "nearest"], "edge"),
    "constant": "zero",
    "depthwise": "channelwise",
    "eps": "epsilon",
    "iterations": "steps",
    "mask": "where",
    "num_groups": "groups",
    "padding_mode": "border",
    "swish": "silu",
}

_AVERAGE = "for an average, write `weights: mean` and `channelwise: true` in place of `pool`"
_NOT_A_FLAG = "write `learn` for a parameter, or leave the key out"
PROJECTION_KEYS = {
    "stride": "a stride is the ratio of two layers' `scale`, so put this feature in a coarser layer",
    "padding": "windows are centred and keep the size; `offset` moves one, and `border` says what lies outside",
    "normalize": "it belongs to a feature, beside `projections`",
}
_VALUES: dict[tuple[str, object], str] = {
    **{("pool", word): _AVERAGE for word in ("mean", "avg", "average")},
    **{(key, flag): _NOT_A_FLAG for key in ("bias", "gain", "weights") for flag in (True, False)},
    ("scale", 0.5): "a scale counts pixels to a cell's side, so half the resolution is 2",
}
_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}

_PAIR = re.compile(r"\(? ?(-?\d+) ?[xX\N{MULTIPLICATION SIGN}, ] ?(-?\d+) ?\)?")
_ONE_NUMBER = re.compile(r"\(? ?-?(0[xX]\d+|\d+ +-\d+) ?\)?")  # hexadecimal, or a difference
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
CHARACTERS = {
    "^": "write a power as a ** b",
    "\N{MULTIPLICATION SIGN}": "write a product as a * b",
    **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}", "type a plain -"),
    **dict.fromkeys("\u2018\u2019\u201c\u201d", "type plain quotes, or none"),
    ";": "remove it",
}


def synonym(word: str, known: Collection[str]) -> str | None:
    meant = _SYNONYMS.get(word.lower())
    return meant if meant in known else None


def fix_for_value(key: object, value: object, wants_boolean: bool) -> str | None:
    if wants_boolean and isinstance(value, str) and value.lower() in _BOOLEANS:
        return f"write {_BOOLEANS[value.lower()]}"
    return _VALUES.get((key, value)) if isinstance(key, str) and isinstance(value, str | float | bool) else None


def fix_for_arithmetic(text: str) -> str | None:
    """For text that is no expression."""
    if _THOUSANDS.fullmatch(text):
        return f"write {text.replace(',', '')} for thousands, or {text.replace(',', '.', 1)} for a decimal"
    if re.fullmatch(r"[^,]+, *", text):
        return "remove the comma at its end"
    if number := re.fullmatch(r"(\d+) ?px", text):
        return f"write {number[1]}"
    if product := re.search(r"(?<![\w.])(\d+(?:\.\d+)?) ?(x\b|\()", text):
        return f"write a product with *, as in {product[1]} * x"
    return None


def pair_in(text: str) -> tuple[str, str] | None:
    """The two numbers of "3x5", "3, 5" and the like, none of which is an expression."""
    match = _PAIR.fullmatch(text)
    return (match[1], match[2]) if match and not _ONE_NUMBER.fullmatch(text) else None
