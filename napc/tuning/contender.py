"""A compiled network as something to check and time, and the machine that it is timed on."""

from __future__ import annotations

import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from napc.bench.timing import Contender
from napc.bench.workload import LOSS, Problem
from napc_runtime import Net
from napc_runtime.devices import Cpu, open_device


def contender(net: Net, problem: Problem) -> Contender:
    def call(inputs: Mapping[str, Any], targets: Mapping[str, Any]) -> Mapping[str, Any]:
        if problem.targets is None:
            return net.run(inputs, problem.steps)
        loss, gradients = net.loss_and_grad(inputs, targets, problem.steps)
        return {LOSS: loss, **gradients}

    xp, given = open_device(net.backend, None).xp, (problem.inputs, problem.targets or {})
    held = [{name: xp.asarray(array) for name, array in arrays.items()} for arrays in given]
    return Contender(lambda: call(*given), lambda: call(*held))


def describe_machine(device: Cpu) -> str:
    if device.name == "cuda":
        card = device.xp.cuda.runtime.getDeviceProperties(device.xp.cuda.Device().id)
        return f"{card['name'].decode()} (sm_{card['major']}{card['minor']})"
    info = Path("/proc/cpuinfo")
    processor = [*re.findall(r"model name\s*: (.*)", info.read_text() if info.exists() else ""), platform.machine()][0]
    return f"cuda-sim on {processor}" if device.name == "cuda-sim" else f"{processor}, threads: {device.threads}"
