import re

import pytest
from pydantic import ValidationError

from expcore import UserError
from expcore.config.params import load_params, override_traps
from expcore.config.schema import EmaParams, InitParams, Params, SchedulerParams, Section
from expcore.config.yaml12 import read_yaml, to_yaml
from tests.harness import REPOSITORY, with_changes

SHIPPED = read_yaml(REPOSITORY / "params.yaml")


def load(tmp_path, changes=None, more=""):
    (tmp_path / "params.yaml").write_text(to_yaml(with_changes(SHIPPED, changes or {})) + more)
    return load_params(tmp_path / "params.yaml")


def test_the_shipped_file_lists_every_key_with_its_default(tmp_path):
    params = load(tmp_path)
    assert SHIPPED.keys() == Params.model_fields.keys()
    for name in ("train", "evaluate", "runtime", "verify"):
        section = getattr(params, name)
        assert SHIPPED[name].keys() == type(section).model_fields.keys()
        changed = {"epochs", "portable"} if name == "train" else set()
        assert section.model_dump(exclude_defaults=True).keys() == changed


def test_the_manual_has_a_row_for_every_key_and_no_other(tmp_path):
    def keys(section, prefix):
        inner = {"scheduler": SchedulerParams, "train.ema": EmaParams, "train.init": InitParams}
        for name in (field.alias or name for name, field in section.model_fields.items()):
            kind = inner.get(prefix + name) or type(getattr(params, name, None) if not prefix else None)
            yield from keys(kind, f"{prefix}{name}.") if issubclass(kind, Section) else [prefix + name]

    params = load(tmp_path)
    rows = re.findall(r"^\| `([\w.]+)` \|", (REPOSITORY / "docs/params.md").read_text(), re.M)
    assert sorted(rows) == sorted(keys(Params, ""))


def test_values_are_frozen(tmp_path):
    params = load(tmp_path, {"model.params": {"sizes": [1, 2]}})
    with pytest.raises(ValidationError):
        params.train.epochs = 1
    with pytest.raises(TypeError):
        params.model.params["sizes"] = 3
    assert params.model.params["sizes"] == (1, 2)


def test_forms_that_people_type(tmp_path):
    changes = {
        "train.epochs": None,
        "train.steps": 1e4,
        "model.params": None,
        "runtime.time_limit": "1:30:00",
    }
    params = load(tmp_path, changes | {"runtime.checkpoint_seconds": "5m"}, "x-shared: &shared 3\n")
    assert (params.train.steps, params.runtime.time_limit, params.runtime.checkpoint_seconds) == (
        10000,
        5400,
        300,
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.epocs": 3}, "unknown key train.epocs. Did you mean 'epochs'?"),
        ({"optimiser": {}}, "unknown key optimiser. Did you mean 'optimizer'?"),
        ({"train.workers": 2}, "Did you mean runtime.workers?"),
        ({"train.ema": {"decai": 0.9}}, "train.ema.decai. Did you mean 'decay'?"),
        ({"optimizer.lr": 0.1}, "arguments go under optimizer.params"),
        ({"train.batch_size": "64"}, "train.batch_size must be a whole number, not '64'"),
        ({"train.batch_size": True}, "train.batch_size must be a whole number, not True"),
        ({"train.batch_size": 0}, "train.batch_size must be greater than or equal to 1, not 0"),
        ({"train.drop_last": "no"}, "train.drop_last must be true or false, not 'no'"),
        ({"train.precision": "half"}, "train.precision must be 'fp32', 'bf16' or 'fp16', not 'half'"),
        ({"train.threads": "many"}, "train.threads must be auto or a whole number"),
        ({"train.steps": 10}, "exactly one of train.epochs and train.steps"),
        ({"train.monitor": "test/accuracy"}, "only the validation split may choose"),
        ({"train.monitor": None, "train.patience": 2}, "a patience but no monitor"),
        ({"train.micro_batches": 65}, "cannot split a batch_size of 64"),
        ({"seeds": []}, "seeds is empty"),
        ({"seeds": [0, 0]}, "seeds has 0 repeated"),
        ({"seeds": 3}, "seeds must be a list, such as [3]"),
        ({"seeds": [0, -1]}, "seeds[1] must be greater than or equal to 0"),
        ({"data.path": "."}, "data.path must name a file or folder"),
        ({"model.target": "ConvNet"}, "model.target must be a dotted import path"),
        ({"model": {"params": {}}}, "model.target is missing"),
        ({"runtime.time_limit": "soon"}, "runtime.time_limit must be seconds, or a time such as"),
    ],
)
def test_a_mistake_names_its_key_and_fix(tmp_path, changes, message):
    with pytest.raises(UserError) as error:
        load(tmp_path, changes)
    assert str(error.value).startswith("params.yaml: ")
    assert message in str(error.value)


def test_a_date_is_refused_with_its_fix(tmp_path):
    with pytest.raises(UserError, match=r'x-when is a date.*Quote it: "2024-01-02"'):
        load(tmp_path, more="x-when: 2024-01-02\n")


def test_what_trips_an_override_is_pointed_out(tmp_path):
    load(tmp_path)
    assert override_traps(tmp_path / "params.yaml") == []
    load(tmp_path, {"model.params": {"cache": "${HOME}/x"}}, "x-a: &a 1\nx-b: *a\n")
    first, second = override_traps(tmp_path / "params.yaml")
    assert "model.params.cache holds '${HOME}'" in first
    assert "alias *a" in second
