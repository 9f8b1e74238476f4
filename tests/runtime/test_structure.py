"""The runtime's modules import one way."""

import graphlib
import re
from pathlib import Path

import napc_runtime


def test_there_is_no_import_cycle():
    files = {path.stem: path.read_text() for path in Path(napc_runtime.__file__).parent.glob("[!_]*.py")}
    pattern = r"from napc_runtime(?:\.(\w+) import| import (.*))"
    graph = {name: re.findall(r"\w+", str(re.findall(pattern, text))) for name, text in files.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("toolchain") < order.index("pool") < order.index("net")
