"""The machine that times were taken on, in words."""

import platform
import re
from pathlib import Path

from napc_runtime.device import Device


def describe_machine(device: Device) -> str:
    if device.name == "cuda":
        card = device.xp.cuda.runtime.getDeviceProperties(device.xp.cuda.Device().id)
        return f"{card['name'].decode()} (sm_{card['major']}{card['minor']})"
    return f"{processor()} with cuda-sim" if device.name == "cuda-sim" else f"{processor()}, threads: {device.threads}"


def processor() -> str:
    info = Path("/proc/cpuinfo")
    return str([*re.findall(r"model name\s*: (.*)", info.read_text() if info.exists() else ""), platform.machine()][0])
