import csv
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import ensemble, linear_model, metrics, neighbors, pipeline, preprocessing, svm
from torch.utils.data import TensorDataset
from xgboost import XGBClassifier, XGBRegressor

import expcore
from expcore import Data, UserError
from expcore.commands.check.command import check
from expcore.commands.predict import predict
from expcore.config.params import parse_params, variant_params
from expcore.data import table
from expcore.tasks import Estimator, fit
from tests import zoo

ESTIMATOR = {"target": "expcore.tasks.Estimator"}
FOREST = {"target": "sklearn.ensemble.RandomForestClassifier", "params": {"n_estimators": 5}}
CLASSES = {"classes": ["a", "b", "c"]}


class Mean:
    def fit(self, inputs, targets):
        self.mean = targets.mean()

    def predict(self, inputs):
        return np.full(len(inputs), self.mean)


class Keeping(Mean):
    def fit(self, inputs, targets):
        self.mean, self.helper = 0.0, csv.Sniffer()


def fitted(estimator, info=CLASSES, seed=0, weights=None, **params):
    inputs = torch.randn(90, 2, 2, generator=torch.Generator().manual_seed(0))
    targets = torch.arange(90) % 3 if "classes" in info else inputs.sum((1, 2))
    examples, task = (
        TensorDataset(inputs + targets[:, None, None], targets),
        Estimator(estimator, info, **params),
    )
    fit(SimpleNamespace(steps=range, seed=seed), task, Data(examples, examples, weights=weights))
    return task, examples.tensors


def stored(task):
    return task.state_dict()["model._extra_state"].numpy().tobytes()


@pytest.mark.parametrize(
    ("make", "info"),
    [
        (lambda: ensemble.RandomForestClassifier(3), CLASSES),
        (lambda: ensemble.HistGradientBoostingClassifier(max_iter=2), CLASSES),
        (lambda: ensemble.GradientBoostingRegressor(n_estimators=2), {}),
        (lambda: pipeline.make_pipeline(preprocessing.StandardScaler(), svm.SVC()), CLASSES),
        (neighbors.KNeighborsClassifier, CLASSES),
        (lambda: XGBClassifier(n_estimators=3, early_stopping_rounds=1), CLASSES),
        (lambda: XGBRegressor(n_estimators=3, subsample=0.5), {}),
        (Mean, {"target_scale": 2.0}),
    ],
)
def test_equal_fits_have_equal_bytes_and_load_to_the_same_predictions(make, info):
    (task, (inputs, _)), (again, _) = fitted(make(), info), fitted(make(), info)
    loaded = Estimator(make(), info)
    loaded.load_state_dict(task.state_dict())
    assert stored(task) == stored(again)
    assert loaded.predict(inputs) == task.predict(inputs)


def test_the_seed_fills_only_a_random_state_that_is_unset():
    def seed_of(**given):
        nested = pipeline.make_pipeline(ensemble.RandomForestClassifier(1, **given))
        return fitted(nested, seed=5)[0].estimator[0].random_state

    assert (seed_of(), seed_of(random_state=1)) == (5, 1)


def test_an_estimator_with_no_probabilities_reports_no_loss():
    task, batch = fitted(linear_model.RidgeClassifier())
    found = task.metrics(task.evaluate(batch))
    assert "loss" not in found
    assert found["accuracy"] == task.estimator.score(batch[0].flatten(1), batch[1])


def test_the_datas_weights_reach_the_fit():
    weights = (torch.arange(90) % 3 == 1) + 1e-4
    task, (inputs, _) = fitted(linear_model.LogisticRegression(), weights=weights)
    assert set(task.predict(inputs)) == {"b"}
    with pytest.raises(UserError, match="takes no sample_weight"):
        fitted(neighbors.KNeighborsClassifier(), weights=weights)


def test_a_foreign_class_is_loaded_only_if_it_is_trusted():
    with pytest.raises(UserError, match=r"task\.params\.trust to \[csv\.Sniffer\]"):
        fitted(Keeping(), {}, kind="numbers")
    task, _ = fitted(Keeping(), {}, kind="numbers", trust=["csv.Sniffer"])
    with pytest.raises(UserError, match=r"csv\.Sniffer"):
        Estimator(Keeping(), {}, "numbers").load_state_dict(task.state_dict())


@pytest.mark.parametrize(
    ("model", "info", "said"),
    [
        (torch.nn.Identity(), CLASSES, "needs one with fit and predict"),
        (linear_model.Ridge(), CLASSES, "the data says classes, and Ridge says numbers"),
        (Mean(), {}, "nothing says which"),
        (
            pipeline.make_pipeline(preprocessing.FunctionTransformer(lambda x: x), svm.SVC()),
            {},
            "skops cannot",
        ),
    ],
)
def test_a_model_that_cannot_serve_is_refused_before_the_fit(model, info, said):
    with pytest.raises(UserError, match=said):
        Estimator(model, info)


def test_the_settings_for_networks_pass_an_estimator_by():
    network = {"task": {"target": "expcore.tasks.Classification"}}
    variants = {"network": network, "long": {"train": {"epochs": 3}}}
    base = parse_params(
        zoo.settings() | {"seeds": [0], "task": ESTIMATOR, "variants": variants}, "params.yaml"
    )
    plain = parse_params(zoo.settings() | {"seeds": [0], **network}, "params.yaml")
    assert (base.optimizer, base.train.steps) == (None, 1)
    assert variant_params(base, "network").training() == plain.training()
    with pytest.raises(UserError, match=r"variants\.long\.train\.epochs cannot apply to an Estimator"):
        variant_params(base, "long")


def test_a_baseline_is_scored_beside_a_network_as_scikit_learn_scores_it(project):
    project.set(
        {"seeds": [0, 1], "train.epochs": 1, "variants": {"forest": {"task": ESTIMATOR, "model": FOREST}}}
    )
    assert "forest" in project.stages()
    with project.entered():
        data = table("data/digits.csv", label="digit", scale="shared")
        forest = ensemble.RandomForestClassifier(5, random_state=1).fit(*data.train.tensors)
        inputs, targets = data.test.tensors
        found = project.json("runs/variants/forest/eval/1/metrics.json")["test"]
        chances = preprocessing.normalize(forest.predict_proba(inputs).clip(1e-7), "l1")
        assert found["accuracy"] == forest.score(inputs, targets)
        assert found["f1"] == pytest.approx(
            metrics.f1_score(targets, forest.predict(inputs), average="macro")
        )
        assert found["loss"] == pytest.approx(metrics.log_loss(targets, chances))
        labels = expcore.load("runs/variants/forest/train/1").predict(inputs)
        assert labels == list(map(str, forest.predict(inputs)))

        predict("workspace:forest", 1, Path("data/digits.csv"), Path("out.csv"), 4096, "cpu")
        assert Path("out.csv").read_text().startswith("row,prediction,p(0),p(1)")
        assert check(variant="forest", second_process=False, say=lambda line: None) is None


def test_a_base_with_no_probabilities_goes_through_the_stages_and_predicts_labels_alone(project):
    project.set({"task": ESTIMATOR, "model": {"target": "sklearn.linear_model.RidgeClassifier"}})
    assert "test/accuracy" in project.stages()
    with project.entered():
        predict("workspace", 0, Path("data/digits.csv"), Path("out.csv"), 4096, "cpu")
    assert (project / "out.csv").read_text().startswith("row,prediction\n1,0\n")
