import re
from pathlib import Path

import pytest
from training import NETWORK, SPEC, TEXT

from napc.learn.config import check_train, read_recipe
from napc.spec import SpecError, load_network
from napc.spec.schema import SCHEMA


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{rat: 1}", 'unknown key "rat"; did you mean "rate"?'),
        ("{rate: 0}", '"rate" must be a number above 0, not 0'),
        ("{optimizer: adm}", 'did you mean "adam"?'),
        ("{degrade: [{nois: 1}]}", 'unknown key "nois"; did you mean "noise"?'),
        ("{degrade: [{noise: 1, clip: [0, 1]}]}", "must be a mapping with one degradation"),
        ("{degrade: [{clip: [1, 0]}]}", "`clip` takes the lower bound first"),
        ("{degrade: {imag: []}}", 'there is no input "imag"; did you mean "image"?'),
        ("{targets: {claen: x.npy}}", 'there is no output "claen"; did you mean "clean"?'),
        ("{validation: {inputs: {imag: x.npy}}}", 'there is no input "imag"'),
        ("{validation: 2.5}", "2.5 is neither a share below 1 nor a whole number of examples"),
        ("{loss: square}", 'there is no loss "square"; did you mean "squared"?'),
        ("{loss: softmax_cross_entropy}", 'output "clean" has one channel'),
        ("{step_weights: [0, 0]}", "no step counts"),
        ("{step_weights: [1, 2], steps: 3}", "there are 2 weights for 3 steps"),
        ("{freeze: [pixel]}", '"pixel" matches no parameter; did you mean "pixels"?'),
        ("{freeze: ['*']}", "this freezes every parameter"),
        ("{activity: {strength: 1, features: [pixels.image]}}", '"pixels.image" matches no computed feature'),
        ("{schedule: linear, optimizer: rprop}", 'the optimizer rprop has no "schedule"; remove it'),
        ("{final_batch: 8}", "the batch starts at 32 and can only grow"),
        ("{epochs: 1, updates: 1}", "both `updates` and `epochs`"),
    ],
)
def test_a_fault_is_reported_with_its_place(tmp_path, section, message):
    path = tmp_path / "tiny.yaml"
    path.write_text(f"train: {section}\n{TEXT}")
    with pytest.raises(SpecError) as raised:
        check_train(load_network(path))
    (found,) = raised.value.messages
    assert found.startswith(f"{path}:1:") and message in found


def test_settings_are_checked_like_the_section():
    with pytest.raises(SpecError, match=r'train\.update: unknown key "update"; did you mean "updates"'):
        read_recipe(NETWORK, {"update": 3})


def test_paths_start_at_the_spec_but_a_callers_do_not(tmp_path):
    path = tmp_path / "tiny.yaml"
    path.write_text(TEXT + "train: {inputs: a, targets: b, validation: {targets: c}, weights: denoise}")
    recipe = read_recipe(load_network(path), {"targets": "mine"})
    assert recipe.data == {"inputs": {"image": str(tmp_path / "a")}, "targets": {"clean": "mine"}, "masks": {}}
    assert (recipe.validation["targets"], recipe.weights) == ({"clean": str(tmp_path / "c")}, "denoise")


def test_a_limit_or_an_optimizer_replaces_what_the_spec_says_of_its_own():
    network = load_network(SPEC | {"train": {"updates": 50.0, "rate": 5, "schedule": "linear", "seed": 3}})
    assert repr(read_recipe(network, {}).updates) == "50"
    recipe = read_recipe(network, {"minutes": 1, "optimizer": "rprop"})
    assert (recipe.updates, recipe.minutes, recipe.rate, recipe.seed) == (None, 1, 0.01, 3)


def test_the_manual_has_every_key():
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    keys = {key for kind in ("train", "degradation") for key in SCHEMA["definitions"][kind]["properties"]}
    assert keys <= set(re.findall(r"`(\w+)[`:]", page))
