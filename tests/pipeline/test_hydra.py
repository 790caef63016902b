"""What users bring from Hydra, and how they share experiments."""

import json

import pytest
from omegaconf import OmegaConf

from expcore import Run, UserError
from expcore.config.yaml12 import read_yaml, to_yaml


def test_a_run_takes_an_omegaconf_config_with_lists(tmp_path):
    config = OmegaConf.create({"width": 4, "model": {"hidden": ["${width}", 8], "blocks": [{"sizes": [1]}]}})
    with Run(tmp_path, config=config):
        pass
    assert read_yaml(tmp_path / "config.yaml")["model"] == {"hidden": [4, 8], "blocks": [{"sizes": [1]}]}


ACTIVATED = """
class Activated(nn.Linear):
    def __init__(self, activation):
        super().__init__(6, 3)
        self.activation = activation

    def forward(self, inputs):
        return self.activation(super().forward(inputs))
"""


@pytest.mark.parametrize(
    "model",
    [
        {"in_features": 6, "_target_": "torch.nn.Linear"},
        {"target": "project.zoo.Activated", "params": {"activation": {"_target_": "torch.nn.ReLU"}}},
    ],
)
def test_hydras_spelling_of_a_target_gets_a_hint(tiny, model):
    tiny.append("project/zoo.py", ACTIVATED)
    tiny.set({"model": model})
    with pytest.raises(UserError, match=r"model.*_target_ is Hydra's spelling"):
        tiny.stages()


@pytest.mark.dvc
def test_dvc_composes_config_groups_and_a_pushed_experiment_outlasts_gc(project, tmp_path):
    params = read_yaml(project / "params.yaml")
    project.write("conf/model/convnet.yaml", to_yaml(params.pop("model")))
    project.write("conf/model/mlp.yaml", "target: expcore.models.MLP\nparams: {hidden: [8]}\n")
    project.write("conf/config.yaml", "defaults:\n  - _self_\n  - model: convnet\n" + to_yaml(params))
    project.dvc("config", "hydra.enabled", "true")
    project.dvc("remote", "add", "-d", "storage", tmp_path / "storage")
    project.commit()
    project.git("clone", "-q", "--bare", ".", tmp_path / "origin")
    project.git("remote", "add", "origin", tmp_path / "origin")
    project.dvc("exp", "run", "-n", "mlp", "-S", "model=mlp", "-S", "model.params.hidden=[4]")
    used = project.json("results/record.json")["params"]
    assert (used["model.target"], used["model.params.hidden"]) == ("expcore.models.MLP", [4])

    project.git("stash", "--include-untracked")
    project.dvc("gc", "--workspace", "--all-commits", "--all-experiments", "--force")
    project.dvc("exp", "push", "origin", "mlp")
    project.git("clone", "-q", tmp_path / "origin", tmp_path / "clone")
    clone = type(project)(tmp_path / "clone")
    assert "expcore pull" in clone.expcore("export", "mlp", code=2).stderr
    clone.dvc("exp", "pull", "origin", "mlp")
    clone.expcore("export", "mlp")
    assert json.loads((clone / "export/info.json").read_text())["not_exported"] == {}
