import numpy as np
import pytest

import napc
from napc.driver import network_of
from napc.spec import find_spec


def test_a_shipped_spec_takes_its_shipped_weights():
    def vector(**options):
        return napc.compile("super_resolution", "cpu", **options).parameters.vector

    assert (vector() == vector(weights="super_resolution")).all()
    assert napc.compile("super_resolution", "cpu", weights="untrained").parameters.untrained
    assert (vector(weights="untrained", seed=1) != vector(weights="untrained")).any()


def test_a_users_spec_of_a_shipped_name_does_not(tmp_path):
    (tmp_path / "super_resolution.yaml").write_bytes(find_spec("super_resolution").read_bytes())
    assert napc.compile(tmp_path / "super_resolution.yaml", "cpu").parameters.untrained


def test_training_a_shipped_spec_starts_from_scratch(monkeypatch):
    monkeypatch.setattr("napc.learn.loop.Loop.run", lambda loop: loop.state.parameters)
    data = np.zeros((2, 1, 16, 16), np.float32)
    start = napc.train("super_resolution", data[..., ::4, ::4], data, backend="cpu", progress=False)
    assert (start == napc.compile("super_resolution", "cpu", "untrained").parameters.vector).all()


def test_an_output_that_no_input_reaches_is_a_warning():
    features = [
        {"name": "image", "input": True},
        {"name": "late", "projections": {"p": {"from": "early", "weights": 1}}},
        {"name": "early", "projections": {"p": {"from": "image", "weights": 1}}},
    ]
    layers = [{"name": "a", "features": features}]
    spec = {"napc": 1, "size": {"height": 8, "width": 8}, "steps": 1, "layers": layers, "outputs": {"late": "a.late"}}
    with pytest.warns(UserWarning, match='"late"') as caught:
        napc.compile(spec, "cpu")
    assert [warning.filename for warning in caught] == [__file__]


def test_precision_overrides_the_specs():
    assert network_of("reconstruction", None, None).precision == "float32"
    assert network_of("reconstruction", None, "bfloat16").precision == "bfloat16"
    with pytest.raises(napc.ArgumentError, match='no precision "bf16"; did you mean "bfloat16"'):
        napc.compile("reconstruction", precision="bf16")
