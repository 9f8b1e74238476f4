"""Counts the instructions that a launch executes, by following sm_90 SASS for a sample of its warps.

Only what decides a branch is computed: integers, predicates, and the floats of an integer division. Memory is not,
so no loop may depend on what is loaded. A warp executes an instruction if any of its threads reaches it, whatever
the instruction's predicate.
"""

from __future__ import annotations

import operator
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from napc.schedule.cuda.machine import WARP

_SAMPLED_WARPS = 192
_PARAMETERS_AT = 0x210  # in constant bank 0
_BLOCK_ROWS = "c[0x0][0x4]"  # blockDim.y
_WORD, _ONE, _DONE = 0xFFFFFFFF, 0x3F800000, 1 << 30
_LINE = re.compile(r"(?:(\.L_\w+):|/\*\w+\*/\s+(?:@(\S+) )?([\w.]+)(.*);)")
_COMPARE = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}
_COMBINE = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
_ACCESSES = ("LDG", "STG", "LDGSTS", "STS")
_COUNTED_ONLY = {"FFMA", "HMMA", "F2FP", "LDS", "BSSY", "BSYNC", "BREAK", "WARPSYNC", "NOP", "DEPBAR", "LDGDEPBAR"}


class Instruction(NamedTuple):
    guard: str | None
    name: str
    flags: list[str]
    operands: list[str]


@dataclass
class Trace:
    executed: Counter[str] = field(default_factory=Counter)  # by warps, for each opcode
    moved: Counter[tuple[str, int]] = field(default_factory=Counter)  # bytes, by opcode and a thread's width in bytes
    # Of the stretches that copy into shared memory, multiply nothing and end at a barrier:
    staging_instructions: int = 0  # by threads, the idle ones of a warp included
    staged_floats: int = 0

    def add(self, other: Trace, times: float = 1) -> None:
        self.executed.update({key: round(count * times) for key, count in other.executed.items()})
        self.moved.update({key: round(count * times) for key, count in other.moved.items()})
        self.staging_instructions += round(other.staging_instructions * times)
        self.staged_floats += round(other.staged_floats * times)


def trace(sass: str, call: bytes, blocks: int, threads: int) -> Trace:
    """Of the whole launch, whose one argument is `call`."""
    per_block = -(-threads // WARP)
    total = blocks * per_block
    parts = np.array_split(np.arange(total), min(total, _SAMPLED_WARPS))
    warps = np.random.default_rng(0).integers([part[0] for part in parts], [part[-1] + 1 for part in parts])
    block, warp = np.divmod(warps[:, None], per_block)
    scaled = Trace()
    scaled.add(_Threads(call, block, warp * WARP + np.arange(WARP)).run(sass), total / len(warps))
    return scaled


def _parse(sass: str) -> tuple[list[Instruction], dict[str, int]]:
    code: list[Instruction] = []
    labels = {}
    for label, guard, opcode, operands in _LINE.findall(re.sub(r"\.reuse|\(\*.*\*\)", "", sass)):
        if label:
            labels[label] = len(code)
        else:
            name, *flags = opcode.split(".")
            code.append(Instruction(guard or None, name, flags, [each.strip() for each in operands.split(",")]))
    return code, labels


def _signed(word: Any) -> Any:
    return ((word & _WORD) ^ 0x80000000) - 0x80000000


def _float(word: Any) -> Any:
    return np.asarray(word).astype(np.uint32).view(np.float32)


def _bits(number: Any) -> Any:
    return np.asarray(number, np.float32).view(np.uint32).astype(np.int64)


def _next(register: str) -> str:
    return re.sub(r"\d+", lambda number: str(int(number[0]) + 1), register)


def _look_up(table: int, a: Any, b: Any, c: Any) -> Any:
    """The bitwise function with this truth table."""
    rows = (row for row in range(8) if table >> row & 1)
    return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows) & _WORD


class _Threads:
    """A register holds a number for each thread of each sampled warp, or one for all."""

    def __init__(self, call: bytes, block: Any, thread: Any) -> None:
        self.shape = thread.shape
        self.values: dict[str, Any] = {"SR_CTAID.X": block, "SR_TID.X": thread, "PT": 1, "UPT": 1}
        self.values[_BLOCK_ROWS] = 1
        for number, word in enumerate(np.frombuffer(call, np.uint32)):
            self.values[f"c[0x0][{_PARAMETERS_AT + 4 * number:#x}]"] = int(word)

    def read(self, operand: str) -> Any:
        if operand in self.values:
            return self.values[operand]
        if operand[0] in "-~!":
            value = self.read(operand[1:])
            return {"-": operator.neg, "~": operator.invert, "!": lambda p: 1 - p}[operand[0]](value) & _WORD
        return int(operand, 16) if operand.startswith("0x") else 0

    def run(self, sass: str) -> Trace:
        """The threads that are furthest behind go next, so a warp comes together again after a branch."""
        (code, labels), found = _parse(sass), Trace()
        entries, places = set(labels.values()), np.zeros(self.shape, np.int64)
        length, copied, products = np.zeros((3, self.shape[0]), np.int64)  # since each warp's last barrier
        while (place := int(places.min())) < _DONE:
            here = places == place
            warps, counts = here.any(axis=1), Counter[str]()
            while True:
                guard, name, flags, operands = instruction = code[place]
                place += 1
                counts[name] += 1
                if name not in _COUNTED_ONLY:
                    acting = here & (self.read(guard) != 0) if guard else here
                    if name in ("BRA", "EXIT", "BAR"):
                        break
                    if name in _ACCESSES:
                        width = 16 if "128" in flags else 8 if "64" in flags else 4
                        found.moved[name, width] += width * np.count_nonzero(acting)
                        if name in ("LDGSTS", "STS"):
                            copied += acting.sum(axis=1) * width // 4
                    else:
                        self.execute(instruction, acting)
                if place in entries:
                    break
            places[here] = place
            found.executed.update({key: count * np.count_nonzero(warps) for key, count in counts.items()})
            length += warps * counts.total()
            products += warps * (counts["FFMA"] + counts["HMMA"])
            if name == "EXIT":
                places[acting] = _DONE
            elif name == "BRA" and "DIV" not in flags:  # that one is for a warp that reaches a shuffle in parts
                taken = acting & (self.read(operands[0]) != 0) if len(operands) > 1 else acting
                places[taken] = labels[operands[-1][2:-1]]
            elif name == "BAR":
                staging = warps & (copied > 0) & (products == 0)
                found.staging_instructions += WARP * int(length[staging].sum())
                found.staged_floats += int(copied[staging].sum())
                length[warps] = copied[warps] = products[warps] = 0
        return found

    def execute(self, instruction: Instruction, acting: Any) -> None:
        with np.errstate(all="ignore"):
            results = self.results(instruction)
        for target, value in results.items():
            if target not in ("RZ", "URZ", "PT", "UPT"):
                self.values[target] = np.where(acting, value & _WORD, self.values.get(target, 0))

    def results(self, instruction: Instruction) -> dict[str, Any]:
        _, name, flags, (target, *operands) = instruction
        name = name.removeprefix("U")  # the same, on the registers that a warp has in common
        if name in ("IADD3", "LEA"):  # their carries go into the upper halves of addresses alone
            operands = [each for each in operands if "P" not in each]
        v = [self.read(each) for each in operands]
        number = (lambda word: word) if "U32" in flags else _signed
        match name:
            case "MOV" | "S2R" | "S2UR" | "R2UR" | "LDC" | "LDL" | "CS2R":
                if "64" in flags or name == "CS2R":
                    upper = re.sub(r"0x\w+(?=\]$)", lambda at: hex(int(at[0], 16) + 4), operands[0])
                    return {target: v[0], _next(target): self.read(upper)}
                return {target: v[0]}
            case "IADD3" | "VIADD":
                return {target: sum(v)}
            case "IMAD" if "WIDE" in flags or "HI" in flags:
                operands, v = operands[-3:], v[-3:]
                whole = number(v[0]) * np.int64(number(v[1])) + v[2] + (np.int64(self.read(_next(operands[2]))) << 32)
                return {target: whole >> 32} if "HI" in flags else {target: whole, _next(target): whole >> 32}
            case "IMAD":
                return {target: _signed(v[0]) * _signed(v[1]) + v[2]}
            case "LEA" if "HI" in flags:
                upper = _signed(v[0]) >> 32 if "SX32" in flags else v[2]
                return {target: (upper << v[-1] | v[0] >> (32 - v[-1])) + v[1]}
            case "LEA":
                return {target: (v[0] << v[2]) + v[1]}
            case "SHF":
                both = np.int64(_signed(v[2])) << 32 | v[0]
                if "L" in flags:
                    return {target: both << v[1] >> (32 if "HI" in flags else 0)}
                return {target: number(v[2]) >> v[1] if "HI" in flags else both >> v[1]}
            case "LOP3" if "P" in target:
                value = _look_up(v[4], *v[1:4])
                return {target: np.int64(value != 0), operands[0]: value}
            case "LOP3":
                return {target: _look_up(v[3], *v[:3])}
            case "PLOP3":
                return {target: _look_up(v[4], *v[1:4]) & 1, operands[0]: _look_up(v[5], *v[1:4]) & 1}
            case "PRMT":
                both, picks = np.int64(v[2]) << 32 | v[0], [v[1] >> 4 * i & 15 for i in range(4)]
                chosen = [(both >> 8 * (pick & 7) & 255, pick & 8) for pick in picks]
                return {target: sum(np.where(sign, (b >> 7) * 255, b) << 8 * i for i, (b, sign) in enumerate(chosen))}
            case "ISETP" if "EX" not in flags:
                holds = _COMPARE[flags[0]](number(v[1]), number(v[2]))
                return {target: _COMBINE[flags[-1]](np.int64(holds), v[3])}
            case "SEL":
                return {target: np.where(v[2], v[0], v[1])}
            case "POPC":
                return {target: np.bitwise_count(v[0]).astype(np.int64)}
            case "IABS":
                return {target: abs(_signed(v[0]))}
            case "SGXT":
                return {target: number(v[0] << (32 - v[1]) & _WORD) >> (32 - v[1])}
            case "VIMNMX" | "VIMNMX3" | "VIADDMNMX":
                terms = [(v[0] + v[1]) & _WORD, v[2]] if name == "VIADDMNMX" else v[:-1]
                stacked = np.array(np.broadcast_arrays(*map(number, terms)))
                value = stacked.min(axis=0) if operands[-1] == "PT" else stacked.max(axis=0)
                return {target: np.maximum(value, 0) if "RELU" in flags else value}
            case "P2R":
                return {target: sum(self.read(f"P{i}") << i for i in range(7)) & v[2] | v[1] & ~v[2]}
            case "R2P":
                register, _, byte = operands[0].partition(".B")
                value = self.read(register) >> 8 * int(byte or 0)
                return {f"P{i}": value >> i & 1 for i in range(7) if v[1] >> i & 1}
            case "HFMA2":  # a way to load a constant
                halves = np.array([float(operands[-1]), float(operands[-2])], np.float16)
                return {target: int(halves.view(np.uint32)[0])}
            case "STL":
                return {target: v[0]}
            case "I2F" | "I2FP":
                return {target: _bits(number(v[0]))}
            case "MUFU" if "RCP" in flags:
                return {target: _bits(1 / _float(v[0]))}
            case "F2I":
                return {target: _float(v[0]).astype(np.int64)}
            case "FSETP" | "FCHK":
                return {target: 0}
            case "CALL":  # the slow path of a division or a root
                return {}
        if name[0] == "F" or name in ("MUFU", "SHFL"):
            return {operands[0] if name == "SHFL" else target: _ONE}
        raise NotImplementedError(f"the trace does not know {instruction}")
