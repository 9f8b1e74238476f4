"""Picks the plan for a call, and works out its launches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from napc_runtime.bundle import Bundle, Code
from napc_runtime.errors import ArgumentError

_FUNCTIONS = {"__builtins__": {}, "min": min, "max": max, "isqrt": math.isqrt}
PREPARE = "napc_prepare"  # a plan's first launch, if it has one of this name, depends on the weights alone
STEPS_DONE = "steps_done"  # a buffer in which kernels count the steps of a stream in place
MAX_DIRECT_LAUNCHES = 4  # beyond which copying the arrays and replaying a recording is quicker


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    shared: int  # bytes
    variables: dict[str, int]  # as they are at this launch, and only until the next
    tensors: list[tuple[str, int]]  # this launch's own arguments: each a buffer and an offset in floats,
    integers: list[int]  # and then these


@lru_cache(4096)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<launch plan>", "eval")


def evaluate(expression: str, variables: Mapping[str, int]) -> int:
    return int(eval(_compiled(expression), _FUNCTIONS, variables))


def choose(
    bundle: Bundle, target: str, entry: str, variables: Mapping[str, int]
) -> tuple[Mapping[str, Any], Code, dict[str, int]]:
    """The first plan whose guard holds and that fits the device, and the variables with those that it derives."""
    for plan in bundle.manifest["plans"]:
        if (plan["target"], plan["entry"]) == (target, entry) and evaluate(plan["guard"], variables):
            code = bundle.code(target, plan["name"])
            if code.plan["shared"] <= variables["shared_limit"]:
                known = dict(variables)
                for name, expression in code.plan["derived"]:
                    known[name] = evaluate(expression, known)
                return plan, code, known
    if all(plan["entry"] != entry for plan in bundle.manifest["plans"]):
        if not bundle.manifest["serial"]:
            raise ArgumentError("this bundle has no parameters, and so no gradients; compile it with --gradient")
        raise ArgumentError("a network with a `scan` or `activity` update has no gradient; use `update: parallel`")
    if bundle.manifest["format"] == 1 and (variables["return_state"] or variables["states_given"]):
        raise ArgumentError(
            "this bundle has format 1, whose kernels carry a state only through a stream, and only a whole one; "
            "compile the spec again"
        )
    size = f"{variables['height']} by {variables['width']} pixels"
    raise ArgumentError(f"an image of {size} is too large for this network's {target} kernels; cut it into parts")


def layout_warnings(manifest: Mapping[str, Any], plan: Mapping[str, Any]) -> Iterator[str]:
    """Where a call that takes this plan goes without what its layout asks for."""
    asked, (height, width) = manifest["asked"], manifest["size"]
    if asked["resident"] and plan["target"] == "cuda" and plan["kind"] != "resident":
        yield (
            f"the layout asks for the resident plan, but this call runs {plan['name']}: resident takes images of "
            f"{height} by {width} pixels, on a card with enough shared memory"
        )


def expand(steps: Sequence[Mapping[str, Any]], variables: dict[str, int]) -> Iterator[Launch]:
    for step in steps:
        if "let" in step:
            variables[step["let"]] = evaluate(step["be"], variables)
        elif "for" in step:
            for value in range(evaluate(step["from"], variables), evaluate(step["to"], variables)):
                variables[step["for"]] = value
                yield from expand(step["do"], variables)
        elif "if" in step:
            if evaluate(step["if"], variables):
                yield from expand(step["do"], variables)
        elif blocks := evaluate(step["blocks"], variables):
            tensors = [(buffer, evaluate(offset, variables)) for buffer, offset in step.get("tensors", ())]
            integers = [evaluate(integer, variables) for integer in step.get("integers", ())]
            threads = evaluate(step["threads"], variables)
            yield Launch(step["launch"], blocks, threads, step["shared"], variables, tensors, integers)
