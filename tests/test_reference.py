import pytest
from cases import NAMES, load_case, relative_error

from napc import reference
from napc.spec import load_network


@pytest.mark.parametrize("name", NAMES)
def test_conformance(name):
    case = load_case(name)
    network = load_network(case.spec)
    assert {n: p.shape for n, p in network.parameters.items()} == {
        n: a.shape for n, a in case.parameters.items()
    }
    outputs = reference.run(network, case.inputs, case.parameters, network.steps)
    assert outputs.keys() == case.outputs.keys()
    for output, expected in case.outputs.items():
        assert relative_error(outputs[output], expected) < 1e-6, output
