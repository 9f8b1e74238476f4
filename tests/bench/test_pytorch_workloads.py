"""The benchmark of PyTorch models, on small pictures."""

import re
from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from safetensors.torch import save_file  # noqa: E402

from benchmarks.cpu import command, models  # noqa: E402
from benchmarks.networks.contenders import CPU_PEERS, NAPC  # noqa: E402
from benchmarks.networks.rounds import Entry  # noqa: E402
from benchmarks.networks.task import by_weight  # noqa: E402
from benchmarks.networks.today import EIGHT, living_shares  # noqa: E402
from napc.bench.timing import BenchmarkError, check  # noqa: E402

ARTCNN, _, TEXTURE, _, GROWING, _, VIDEO, _ = EIGHT


@pytest.mark.parametrize("task", [TEXTURE, VIDEO], ids=lambda task: task.name)
@pytest.mark.parametrize("peer", ["channels-last", "onnx", "openvino"])
def test_a_peer_gives_the_models_results(peer, task):
    pytest.importorskip(CPU_PEERS[peer].library, reason=f"the peer {peer} is not installed")
    found, expected = (CPU_PEERS[name].contender(task.cut_down(), "cpu", 1).results() for name in (peer, "eager"))
    assert list(found) == (["step 1", "step 2", "step 3"] if task.every_step else ["step 3"])
    assert check(peer, found, expected) < 1e-5


def test_as_many_cells_live_as_in_a_trained_automaton():
    shares = living_shares(GROWING)
    assert [np.mean(shares[:64]), np.mean(shares), shares[-1]] == pytest.approx([0.06, 0.09, 0.17], abs=0.01)


def test_gradients_are_compared_whatever_their_arrangement():
    model = torch.nn.Linear(2, 2, bias=False)
    model.weight.data = torch.tensor([[1.0, 2], [3, 4]])
    weights = {"some": np.float32([4, 1]), "more": np.float32([[2], [3], [4]])}
    found = {"loss": 7, "some": np.array([40, 10]), "more": np.array([[20], [30], [5]])}
    assert by_weight(model, weights, found)["weight"].tolist() == [[10, 20], [30, 45]]
    with pytest.raises(BenchmarkError, match="has lost or changed weights of weight"):
        by_weight(model, {"some": weights["some"]}, found)


def test_weights_from_a_folder(tmp_path):
    trained = {name: x + 1 for name, x in GROWING.build()[0].state_dict().items()}
    for name in ("growing_nca", "artcnn16"):
        save_file(trained, tmp_path / f"{name}.safetensors")
    model, inputs = replace(GROWING, weights=tmp_path).build()
    assert model.hidden.bias.equal(trained["hidden.bias"]) and inputs["state"][0, 3].sum() == 1
    assert not replace(VIDEO.cut_down(), weights=tmp_path).build()[0].trained
    with pytest.raises(BenchmarkError, match=r"artcnn16\.safetensors does not fit artcnn16"):
        replace(ARTCNN, weights=tmp_path).build()


def test_a_ratio_has_its_range_and_needs_every_peer():
    """Synthetic figures."""
    own, eager = Entry(NAPC, [0.001, 0.002, 0.001]), Entry(CPU_PEERS["eager"], [0.009, 0.009])
    results = {
        "a": [own, eager, Entry(CPU_PEERS["onnx"], [0.004, 0.005, 0.006])],
        "b": [own, eager, Entry(CPU_PEERS["onnx"], failure="lost")],
    }
    (text,) = models._against_peers(results, "float32")
    assert "| a | 1.00 | ONNX Runtime | 5.00 | 5.00x | 2.50 to 6.00x |\n| b | 1.00 | - | - | - | - |" in text


def test_a_converted_model_gives_the_same_results():
    pytest.importorskip("onnxscript", reason="the ONNX exporter is not installed")
    found, expected = (engine.contender(ARTCNN.cut_down(), "cpu", 1).results() for engine in (NAPC, CPU_PEERS["eager"]))
    assert check("napc", found, expected) < 1e-5


def test_the_part_checks_times_and_reports(monkeypatch, capsys):
    monkeypatch.setattr(models, "EIGHT", [GROWING.cut_down(), VIDEO])
    selection = ["--only", "eight", "growing", "channels-last", "--precision", "float32"]
    assert command.main([*selection, "--threads", "1", "--seconds", "0", "--rounds", "3"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"\| growing_nca, 24x16, 3 steps, run 1 \| [\d.]+ \| PyTorch channels-last \| .*x \| .* to ", text)
    assert "geometric mean" in text and "are alive or beside a living one" in text and "video_gru" not in text
