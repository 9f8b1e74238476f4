"""The meter value example, on a few synthetic marks."""

import shutil
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import napc
from examples.meter_values import classifiers, preprocessing, recognize, synthetic


def codes(*marks):
    """From each digit's activities by class."""
    return np.array([[[side.get(number, 0) for number in range(10)] for side in mark] for mark in marks], np.float32)


def test_values_have_the_frequencies_of_the_book():
    values = synthetic.draw_values(50_000, np.random.default_rng(0))
    assert (values == 460).mean() == pytest.approx(0.581, abs=0.01)
    assert np.isin(values, list(synthetic.COUNTS)).mean() == pytest.approx(0.992, abs=0.002)


def test_a_seed_fixes_the_marks():
    first, again, other = (synthetic.marks(3, seed).blocks for seed in (0, 0, 1))
    assert first.shape == (3, 1, 16, 32) and (first == again).all() and (first != other).any()


@pytest.mark.parametrize(("top", "left"), [(4, 6), (9, 14)])
def test_the_block_is_centred_on_the_second_gap_from_the_right(top, left):
    region = np.full((24, 48, 3), 200, np.uint8)
    for column in range(left, left + 28, 7):
        region[top : top + 10, column : column + 4] = (190, 60, 120)
    inked = preprocessing.block(region) > 0.2
    assert np.flatnonzero(inked[8, 8:24]).tolist() == [3, 4, 5, 6, 10, 11, 12, 13]
    assert np.flatnonzero(inked[:, 12]).tolist() == list(range(3, 13))


def test_slant_is_removed():
    ink = np.zeros((24, 48))
    ink[8 + np.arange(48) // 8, np.arange(48)] = 1
    assert np.ptp(preprocessing.deslanted(ink).argmax(axis=0)) <= 1


def test_blank_paper_gives_blank_pictures():
    block = preprocessing.block(np.full((24, 48, 3), 200, np.uint8))
    assert block.shape == (16, 32) and not block.any() and not preprocessing.digit(block, 0).any()


def test_only_doubtful_digits_are_combined():
    block, digits = codes([{4: 1}, {6: 0.5, 4: 0.4}]), codes([{9: 1}, {4: 1}])
    assert classifiers.combined(block, digits) == pytest.approx(codes([{4: 1}, {6: 0.25, 4: 0.7}]))


def test_the_least_confident_marks_are_rejected_first():
    found = codes([{4: 1}, {6: 0.9}], [{4: 1}, {4: 0.2}], [{9: 0.8}, {6: 1}], [{4: 0.5}, {6: 1}])
    assert classifiers.reject_curve(found, np.array([[4, 6]] * 4)) == pytest.approx([2 / 4, 1 / 3, 1 / 2, 0])


def test_the_example_starts_from_given_weights_and_publishes_what_it_prints(tmp_path, monkeypatch, capsys):
    (tmp_path / "images").mkdir()
    page = shutil.copy(recognize.DOCS / "results.md", tmp_path / "results.md")
    for name, value in {"DOCS": tmp_path, "TRAINED": 32, "VALIDATED": 32, "TESTED": 32, "HIDDEN": (16,)}.items():
        monkeypatch.setattr(recognize, name, value)
    # One plan for every batch size, so that few kernels are built.
    monkeypatch.setattr(napc, "train", partial(napc.train, layout={"cpu": {"plan": "examples"}}, backend="cpu"))
    gain, start = "edges.excitatory.specific.gain", tmp_path / "start.safetensors"
    save_file({gain: np.full(4, 7, np.float32), "of.another.network": np.ones(1, np.float32)}, start)
    recognize.main(["--updates=2", "--threads=1", f"--out={tmp_path}", f"--weights={start}", "--publish"])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len(rows) == 7 and "\n".join(rows) in page.read_text()
    assert (tmp_path / "images/meter_values.png").stat().st_size > 10_000
    assert load_file(tmp_path / "meter_value.safetensors")[gain] == pytest.approx(7, abs=0.1)


def test_weights_of_another_network_are_refused(tmp_path):
    save_file({"other": np.ones(1, np.float32)}, tmp_path / "other.safetensors")
    with pytest.raises(SystemExit, match="holds no parameter of meter_value; those are edges"):
        recognize.main([f"--weights={tmp_path / 'other.safetensors'}"])
