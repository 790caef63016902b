import pytest

from expcore import UserError
from expcore.config.params import parse_params, variant_params
from expcore.config.values import flatten

BASE = {
    "seeds": [0, 1],
    "data": {"path": "a.csv", "folds": 2, "params": {"label": "y", "drop": ["id", "name"]}},
    "model": {
        "target": "m.Net",
        "params": {"width": 8, "act": {"target": "m.Leaky", "params": {"slope": 0.1}}},
    },
    "optimizer": {"target": "torch.optim.AdamW", "params": {"lr": 0.1, "weight_decay": 0.5}},
    "scheduler": {"target": "m.Decay", "interval": "epoch"},
    "train": {"epochs": 3, "ema": {"decay": 0.9}},
    "evaluate": {"path": "e.py", "batch_size": 7, "target": "e.more", "params": {"noise": 1}},
}
GONE = "<gone>"


def merged(changes, name="v"):
    return variant_params(parse_params({**BASE, "variants": {name: changes}}, "params.yaml"), name)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {}),
        ({"model": {"params": {"width": 9}}}, {"model.params.width": 9}),
        ({"optimizer": {"target": "torch.optim.AdamW", "params": {"lr": 1}}}, {"optimizer.params.lr": 1}),
        (
            {"optimizer": {"target": "torch.optim.SGD", "params": {"lr": 0.1}}},
            {"optimizer.target": "torch.optim.SGD", "optimizer.params.weight_decay": GONE},
        ),
        (
            {"model": {"params": {"act": {"target": "m.Relu"}}}},
            {"model.params.act.target": "m.Relu", "model.params.act.params.slope": GONE},
        ),
        (
            {"data": {"target": "m.load"}},
            {"data.target": "m.load", "data.params.label": GONE, "data.params.drop": GONE},
        ),
        ({"evaluate": {"target": "e.other"}}, {"evaluate.target": "e.other", "evaluate.params.noise": GONE}),
        ({"scheduler": {"target": "m.Cosine"}}, {"scheduler.target": "m.Cosine", "scheduler.interval": None}),
        ({"data": {"params": {"drop": ["x"]}}}, {"data.params.drop": ["x"]}),
        ({"train": {"steps": 5}}, {"train.steps": 5, "train.epochs": None}),
        ({"train": {"ema": {"every": 2}}}, {"train.ema.every": 2}),
        (
            {"train": {"ema": None}},
            {"train.ema": None, **{f"train.ema.{key}": GONE for key in ("decay", "every", "warmup")}},
        ),
    ],
    ids=str,
)
def test_a_variant_changes_only_this(changes, expected):
    before, after = (
        flatten(each.model_dump()) for each in (parse_params(BASE, "params.yaml"), merged(changes))
    )
    assert {
        key: after.get(key, GONE) for key in before | after if before.get(key, GONE) != after.get(key, GONE)
    } == expected


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("base", {}, "names the base itself"),
        ("lr0.1", {}, "cannot be a name"),
        ("a b; rm", {}, "cannot be a name"),
        ("-x", {}, "cannot be a name"),
        (7, {}, "must be text"),
        ("v", None, "must be a mapping"),
        ("v", {"seeds": [3]}, "variants.v.seeds has 3, which seeds lacks"),
        ("v", {"optimiser": {}}, "Did you mean 'optimizer'"),
        ("v", {"train.epochs": 2}, r"Write \{train: \{epochs: VALUE\}\}"),
        ("v", {"train": {"epoch": 2}}, r"unknown key variants\.v\.train\.epoch\. Did you mean 'epochs'"),
        ("v", {"train": {"epochs": "many"}}, r"variants\.v\.train\.epochs must be a whole number"),
    ],
)
def test_a_bad_name_or_key(name, changes, message):
    with pytest.raises(UserError, match=message):
        merged(changes, name)


def test_two_names_that_differ_only_by_case():
    with pytest.raises(UserError, match="would share a folder"):
        parse_params({**BASE, "variants": {"a": {}, "A": {}}}, "params.yaml")


PRESETS = {
    "dataset": {"a": {}, "b": {"data": {"path": "b.csv"}, "train": {"epochs": 7}}},
    "method": {
        "wide": {"model": {"params": {"width": 64}}, "train": {"steps": 9}},
        "typo": {"train": {"x": 1}},
    },
}


def using(changes, presets=PRESETS):
    return variant_params(parse_params({**BASE, "presets": presets, "variants": {"v": changes}}, "p"), "v")


def test_presets_are_merged_in_the_order_of_use_and_before_the_variants_own_changes():
    first = using({"use": {"dataset": "b", "method": "wide"}})
    second = using({"use": {"method": "wide", "dataset": "b"}, "model": {"params": {"width": 2}}})
    assert (first.data.path, first.train.epochs, first.train.steps) == ("b.csv", None, 9)
    assert (second.data.path, second.train.epochs, second.train.steps) == ("b.csv", 7, None)
    assert (first.model.params["width"], second.model.params["width"]) == (64, 2)


@pytest.mark.parametrize(
    ("changes", "presets", "message"),
    [
        ({"use": {"datset": "b"}}, PRESETS, "no axis 'datset'. Did you mean 'dataset'"),
        ({"use": {"method": "wid"}}, PRESETS, r"presets\.method has no 'wid'\. Did you mean 'wide'"),
        ({"use": {"method": ["wide"]}}, PRESETS, r"presets\.method has no"),
        ({"use": "wide"}, PRESETS, "must map axes"),
        (
            {"use": {"method": "typo"}},
            PRESETS,
            r"unknown key variants\.v\.train\.x.* uses presets\.method\.typo",
        ),
        ({}, {"size": {10: {}}}, "the name 10 must be text"),
        ({}, {"size": {"a": None}}, r"presets\.size\.a must be a mapping"),
        ({}, {"size": {"a": {"use": {}}}}, "cannot use another"),
        ({"train": {"init": {"form": "base"}}}, {}, "Did you mean 'from'"),
        ({"train": {"init": {"path": "w.pt", "from": "base"}}}, {}, "exactly one of path"),
    ],
)
def test_a_mistake_in_presets_or_an_edge_names_its_key(changes, presets, message):
    with pytest.raises(UserError, match=message):
        using(changes, presets)


def test_a_warm_start_from_a_configuration_replaces_the_bases_file():
    base = {**BASE, "train": {"epochs": 1, "init": {"path": "w.pt"}}}
    params = parse_params({**base, "variants": {"v": {"train": {"init": {"from": "base"}}}}}, "params.yaml")
    init = variant_params(params, "v").training()["train"]["init"]
    assert (init["from"], init["path"]) == ("base", None)
