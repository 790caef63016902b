import pytest

from expcore.config.axes import Position, position_of
from expcore.config.params import parse_params

BASE = {
    "seeds": [0, 1],
    "data": {"path": "digits.csv"},
    "model": {"target": "expcore.models.MLP"},
    "train": {"epochs": 2},
}
LINEAR = {"model": {"params": {"hidden": []}}}
PRESETS = {
    "dataset": {"spirals": {"data": {"path": "spirals.csv"}, "train": {"epochs": 9}}, "digits": {}},
    "method": {"linear": LINEAR, "mlp": {"train": {"epochs": 2}}},
}


@pytest.mark.parametrize(
    ("changes", "dataset", "method", "own"),
    [
        ({}, "digits", "mlp", []),
        ({"use": {"method": "linear"}}, "digits", "linear", []),
        ({"use": {"dataset": "spirals"}}, "spirals", "mlp", []),
        (LINEAR, "digits", "linear", []),
        ({"train": {"epochs": 30}, "seeds": [0]}, "digits", "mlp", ["train.epochs"]),
        ({"model": {"params": {"hidden": [7]}}}, "digits", None, ["model.params.hidden"]),
        ({"data": {"path": "other.csv"}}, None, "mlp", ["data.path"]),
        ({"use": {"method": "mlp"}, **LINEAR}, "digits", "mlp", ["model.params.hidden"]),
    ],
)
def test_an_axis_comes_from_use_or_from_the_preset_that_describes_it(changes, dataset, method, own):
    params = parse_params({**BASE, "presets": PRESETS, "variants": {"a": changes}}, "params.yaml")
    assert position_of(params, "a") == Position({"dataset": dataset, "method": method}, own)
    assert position_of(params, "base") == Position({"dataset": "digits", "method": "mlp"}, [])


def test_a_project_without_presets_has_the_position_of_an_older_record():
    assert position_of(parse_params({**BASE, "variants": {"a": LINEAR}}, "params.yaml"), "a") == Position()
