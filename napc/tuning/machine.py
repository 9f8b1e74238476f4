"""The machine that times were taken on, in words."""

import platform
import re
from dataclasses import replace
from pathlib import Path

from napc.schedule.cuda.machine import CARDS, Card
from napc_runtime.device import Device


def describe_machine(device: Device) -> str:
    if device.name == "cuda":
        card = device.xp.cuda.runtime.getDeviceProperties(device.xp.cuda.Device().id)
        return f"{card['name'].decode()} (sm_{card['major']}{card['minor']})"
    return f"{processor()} with cuda-sim" if device.name == "cuda-sim" else f"{processor()}, threads: {device.threads}"


def card_here(device: Device) -> tuple[str, Card]:
    """A GPU's architecture; and the nearest listed card, with its arithmetic scaled to this one's multiprocessors."""
    number, processors = int(device.xp.cuda.Device().compute_capability), device.facts()["processors"]
    card = CARDS[min(CARDS, key=lambda arch: abs(int(arch.removeprefix("sm_")) - number))]
    return f"sm_{number}", replace(card, processors=processors, flops=card.flops * processors / card.processors)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()
