"""Reads a file by the rules of YAML 1.2.

PyYAML parses, but its composer follows YAML 1.1 (`on` is true, `010` is eight, `1e-3` is text), lets a
repeated key pass and sets no limits. So the tree is built here from its events.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from napc.spec import limits
from napc.spec.document import TOO_DEEP, TOO_MANY, Node, scalar_node
from napc.spec.errors import Place, Report, quoted, suggest

QUOTES = "inside {...} and [...], a value with a comma or a bracket needs quotes"
_EMPTY = "the spec is empty; it needs the keys napc, size, steps, layers and outputs"
_WORDS = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_NUMBER = re.compile(
    r"(?P<decimal>[-+]?[0-9]{1,100})|(?P<based>0o[0-7]+|0x[0-9a-fA-F]+)"
    r"|(?P<real>[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<special>[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))"
)
_TEXT_TAGS = {"!", "tag:yaml.org,2002:str"}
_TAGS = {
    None,
    *_TEXT_TAGS,
    *(f"tag:yaml.org,2002:{t}" for t in ("int", "float", "bool", "null", "seq", "map")),
}


def read_yaml(path: Path, report: Report, if_empty: str = _EMPTY) -> Node:
    return parse_yaml(read_file(path, report), str(path), report, if_empty)


def read_file(path: Path, report: Report) -> bytes:
    name = str(path)
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise report.stop(Place(name), f"cannot be read: {error.strerror}") from None
    if len(data) > limits.FILE_BYTES:
        limit = f"the limit of {limits.FILE_BYTES // 2**20} MB"
        raise report.stop(Place(name, 1, 1), f"the file is over {limit}; load large arrays from a weights file")
    return data


def decoded(data: bytes) -> str:
    """The text of a file that has been parsed, and so is UTF-8, or UTF-16 with its mark."""
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def parse_yaml(data: bytes, name: str, report: Report, if_empty: str = _EMPTY) -> Node:
    try:
        return _Composer(name, yaml.parse(data, Loader=yaml.CSafeLoader), report).document(if_empty)
    except yaml.reader.ReaderError as error:
        before = data[: error.position].split(b"\n")
        place = Place(name, len(before), len(before[-1]) + 1)
        raise report.stop(place, f"this is not YAML text ({error.reason}); save the spec as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        place = _place(name, error.problem_mark)
        raise report.stop(place, _syntax_message(error, data.split(b"\n")[: place.line])) from None


def _place(name: str, mark: Any) -> Place:
    return Place(name, mark.line + 1, mark.column + 1)


def _syntax_message(error: yaml.MarkedYAMLError, lines: list[bytes]) -> str:
    """The cause and the fix, from the parser's complaint and the lines up to the one that it stopped on."""
    if re.match(rb"[\0 -]*\t", lines[-1]):
        return "a tab cannot indent YAML; use spaces"
    if any("\N{NO-BREAK SPACE}".encode() in line.partition(b"#")[0] for line in lines[-2:]):
        return "this line or the one before has a no-break space; type an ordinary space"
    if lines[-1].startswith(b"```"):
        return "a Markdown fence is not YAML; remove this line"
    if "nesting depth" in str(error.problem):
        return TOO_DEEP
    problem = str(error.problem)
    if error.context_mark:
        problem += f" {error.context} that starts on line {error.context_mark.line + 1}"
    if "flow" in problem:
        return f"{problem}; close it, and note that {QUOTES}"
    return f'{problem}; check the indentation, the quotes, and that a space follows each ":" and "-"'


def _resolve(text: str) -> Any:
    """The value of an unquoted scalar under YAML 1.2's core schema."""
    number = _NUMBER.fullmatch(text)
    match number and number.lastgroup:
        case "decimal":
            return int(text)
        case "based":
            return int(text, 0)
        case "real":
            return float(text)
        case "special":
            return float(text.replace(".", ""))
    return _WORDS.get(text, text)


class _Composer:
    def __init__(self, name: str, events: Iterator[Any], report: Report) -> None:
        self.name, self.events, self.report = name, events, report
        self.anchors: dict[str, tuple[Node, int, int]] = {}  # with its expanded size and its height
        self.nodes = 0  # so far, with aliases expanded
        self.deepest = 0  # below the node that is being read, likewise

    def document(self, if_empty: str) -> Node:
        next(self.events)
        empty = isinstance(next(self.events), yaml.StreamEndEvent)
        root = None if empty else self.node(next(self.events), 0)
        if root is None or root.data is None:
            raise self.report.stop(Place(self.name, 1, 1), if_empty)
        next(self.events)
        if isinstance(event := next(self.events), yaml.DocumentStartEvent):
            place = _place(self.name, event.start_mark)
            self.report.add(place, 'a second YAML document starts here; remove the "---", or split the file')
        return root

    def node(self, event: Any, depth: int) -> Node:
        place = _place(self.name, event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            return self.alias(str(event.anchor), place, depth)
        if event.tag not in _TAGS:
            raise self.report.stop(place, f"the tag {quoted(event.tag)} means nothing in a spec; remove it")
        nodes_before, deepest_before, self.deepest = self.nodes, self.deepest, depth
        self.count(1, depth, place)
        if isinstance(event, yaml.MappingStartEvent):
            node = self.mapping(place, depth + 1)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([self.node(item, depth + 1) for item in self.until_end()], place, self.report)
        else:
            is_text = event.tag in _TEXT_TAGS if event.tag else bool(event.style)
            node = scalar_node(event.value if is_text else _resolve(event.value), place, self.report)
        if event.anchor:
            self.anchors[event.anchor] = node, self.nodes - nodes_before, self.deepest - depth
        self.deepest = max(self.deepest, deepest_before)
        return node

    def alias(self, anchor: str, place: Place, depth: int) -> Node:
        if anchor not in self.anchors:
            cause = f"no value with the anchor {quoted('&' + anchor)} ends before this alias"
            raise self.report.stop(place, f"{cause}; {suggest(anchor, self.anchors)}")
        node, size, height = self.anchors[anchor]
        self.count(size, depth + height, place)
        return node

    def count(self, nodes: int, depth: int, place: Place) -> None:
        self.nodes += nodes
        self.deepest = max(self.deepest, depth)
        if self.nodes > limits.NODES:
            raise self.report.stop(place, TOO_MANY)
        if depth > limits.NESTING:
            raise self.report.stop(place, TOO_DEEP)

    def until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def mapping(self, place: Place, depth: int) -> Node:
        entries: dict[str, Node] = {}
        places: dict[str, Place] = {}
        for event in self.until_end():
            key_node = self.node(event, depth)
            # A key is a name, even where it looks like a number or like `null`.
            key = event.value if isinstance(event, yaml.ScalarEvent) else key_node.data
            if not isinstance(key, str):
                raise self.report.stop(key_node.place, "a key must be a name; write `name: value`")
            value = self.node(next(self.events), depth)
            if key in places:
                first, second = places[key].line, key_node.place.line
                lines = f"on line {first}" if first == second else f"on lines {first} and {second}"
                self.report.add(key_node.place, f"{quoted(key)} is written twice, {lines}; keep one")
            else:
                entries[key], places[key] = value, key_node.place
        node = Node({}, place, self.report, {})
        if "<<" in entries:
            merged = entries.pop("<<")
            for base in merged.data if isinstance(merged.data, list) else [merged]:
                if base.key_places is None:
                    raise self.report.stop(places["<<"], '"<<" merges mappings; give it an alias of one')
                # The first mapping that has a key supplies it.
                node.data |= {key: value for key, value in base.data.items() if key not in node.data}
                places = base.key_places | places
        node.data |= entries
        node.key_places = places
        return node
