"""Checks a spec's keys and types against schema.json, and words what is wrong.

After `check_schema`, each node has the type that the schema gives it or is marked faulty, and every required
key is there. A schema's `title` completes "... must be", and its first example is offered as the fix.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import fastjsonschema

from napc.spec import hints
from napc.spec.document import Node, describe
from napc.spec.errors import closest, quoted, suggest
from napc.spec.yaml_reader import QUOTES

SCHEMA = json.loads(Path(__file__).with_name("schema.json").read_bytes())


def _schema(kind: str) -> Any:
    return SCHEMA if kind == "spec" else {"definitions": SCHEMA["definitions"], **SCHEMA["definitions"][kind]}


@cache
def _quick_check(kind: str) -> Callable[[Any], Any]:
    check: Callable[[Any], Any] = fastjsonschema.compile(_schema(kind), detailed_exceptions=False)
    return check


def check_schema(root: Node, kind: str = "spec") -> None:
    """`kind` is spec, or the definition that a document of another kind follows."""
    spec = root.plain()
    try:
        _quick_check(kind)(spec)
    except fastjsonschema.JsonSchemaValueException:
        # fastjsonschema says at once whether a spec is valid. jsonschema finds every fault, but importing it
        # takes longer than all the rest of a check.
        from jsonschema import Draft7Validator

        for error in Draft7Validator(_schema(kind)).iter_errors(spec):
            node = root
            for step in error.absolute_path:
                node = node.data[step]
            if not node.faulty:
                _explain(error, node, kind)


def _explain(error: Any, node: Node, kind: str) -> None:
    schema = error.schema
    if error.validator in ("required", "additionalProperties"):
        _explain_keys(node, schema)
    elif "propertyNames" in error.schema_path:
        node.report.add(node.key_place(error.instance), _mismatch("this key", error))
        node.faulty = True
    else:
        subject = f"a {kind}"
        if path := error.absolute_path:
            subject = quoted(path[-1]) if isinstance(path[-1], str) else "this item"
        node.report.add(node.place, _mismatch(subject, error))
        node.faulty = True


def _mismatch(subject: str, error: Any) -> str:
    schema, value = error.schema, error.instance
    if error.validator == "maxLength":
        return f"this name is longer than the limit of {error.validator_value} characters; shorten it"
    cause = f"{subject} must be {schema['title']}, not {describe(value)}"
    key = error.absolute_path[-1] if error.absolute_path else None
    if fix := hints.fix_for_value(key, value, schema.get("type") == "boolean"):
        return f"{cause}; {fix}"
    if isinstance(value, str) and (match := closest(value, map(str, schema.get("enum", [])))):
        return f'{cause}; did you mean "{match}"?' if match != value else f"{cause}; remove the quotes"
    if "pattern" in schema:
        return f"{cause}; {'put it in quotes' if isinstance(value, bool) else 'rename it'}"
    if "examples" in schema:
        example = json.dumps(schema["examples"][0]).replace('"', "")
        return f"{cause}; for example, {example}"
    return cause


def _explain_keys(node: Node, schema: Any) -> None:
    """Reports unknown and missing keys together, because a misspelt key is both and is one error."""
    entries, known = node.data, schema["properties"]
    previous = None
    for key, entry in list(entries.items()):
        if key in known:
            previous = entry
            continue
        absent = [name for name in known if name not in entries or entries[name].faulty]
        meant = closest(key, absent)
        if entry.data is None and ":" in key:
            fix = 'put a space after the ":"'
            meant = closest(key.partition(":")[0], absent)
        elif entry.data is None and previous and previous.place.line == node.key_place(key).line > 0:
            # The comma in {weights: binomial(2, 8)} ended the value and began a key.
            fix, previous.faulty = QUOTES, True
        elif "from" in known and key in hints.PROJECTION_KEYS:
            fix, meant = hints.PROJECTION_KEYS[key], None
        else:
            fix = suggest(key, [meant] if meant else known)
        if not entry.faulty:
            node.report.add(node.key_place(key), f"unknown key {quoted(key)}; {fix}")
        entry.faulty = True
        if meant:
            entries.setdefault(meant, entry)
    for key in schema.get("required", []):
        if key not in entries:
            description = known[key]["description"].partition(". ")[0].rstrip(".")
            fix = f"add it ({description[0].lower()}{description[1:]})"
            node.report.add(node.place, f'the key "{key}" is missing; {fix}')
            entries[key] = Node(None, node.place, node.report, faulty=True)
