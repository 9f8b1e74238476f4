"""Signals during a call on the CPU. Each case runs in a process of its own, which would hang if they went unheard."""

import subprocess
import sys

import pytest

from plans import one_layer

STATE = {
    "name": "state",
    "transfer": "tanh",
    "projections": {"input": {"from": "image"}, "lateral": {"from": "state", "window": 3}},
}
START = f"""
import os, signal, threading, time
import numpy as np
import napc
from napc_runtime.cpu import Cpu

signal.signal(signal.SIGINT, signal.default_int_handler)
image = {{"image": np.random.default_rng(0).random((1, 1, 300, 300), np.float32)}}

def compiled(plan):
    return napc.compile({one_layer(STATE, steps=3)}, "cpu", threads=2, layout={{"cpu": {{"plan": plan, "threads": 2}}}})

def signal_the_next_call():
    watch = Cpu.watch
    def watch_and_signal(device, launches, stop):
        Cpu.watch = watch
        def launch():
            threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
            launches()
        return watch(device, launch, stop)
    Cpu.watch = watch_and_signal
"""


def run(script):
    done = subprocess.run([sys.executable, "-c", START + script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    ("plan", "call"),
    [
        ("sweep", "net.run(image, steps)['out']"),
        ("columns", "net.pullback(image, {'out': image['image']}, steps)[0].vector"),
    ],
)
def test_ctrl_c_ends_a_call_and_its_kernels_and_the_network_goes_on(plan, call):
    script = f"""
net = compiled({plan!r})
call = lambda steps: {call}
before = call(3)
signal_the_next_call()
try:
    call(10**7 if {plan!r} == 'sweep' else 3 * 10**6)
except KeyboardInterrupt:
    print("interrupted")
while any(thread.name == "napc call" for thread in threading.enumerate()):
    time.sleep(0.001)
print(np.array_equal(call(3), before))
"""
    assert run(script) == ["interrupted", "True"]


def test_a_handler_that_returns_may_call_the_network_and_leaves_the_call_whole():
    script = """
net, seen = compiled("sweep"), []
small = {"image": image["image"][..., :9, :9]}
expected, expected_small = net.run(image, 8000)["out"], net.run(small)["out"]
signal.signal(signal.SIGINT, lambda *_: seen.append(net.run(small)["out"]))
signal_the_next_call()
found = net.run(image, 8000, return_state=True)[0]["out"]
while not seen:
    time.sleep(0.001)
print(np.array_equal(found, expected), np.array_equal(seen[0], expected_small))
"""
    assert run(script) == ["True", "True"]
