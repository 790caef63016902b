import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

from expcore import Data, UserError
from expcore.data import table, table_inputs
from expcore.models import MLP
from expcore.tasks import Classification, Regression


def scored(task, inputs, targets, size=16):
    """Evaluate in batches and join them, as the loop does."""
    parts = []
    with torch.no_grad():
        for batch in zip(inputs.split(size), targets.split(size), strict=True):
            outputs = task.evaluate(list(batch))
            rows = len(batch[0])
            parts.append({name: each if each.ndim else each.expand(rows) for name, each in outputs.items()})
    return task.metrics({name: torch.cat([part[name] for part in parts]) for name in parts[0]})


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_classification_agrees_with_scikit_learn():
    logits, targets = noise(50, 5), torch.arange(50) % 3
    logits[:, 4] = -9  # class 3 is only predicted, and class 4 is never seen
    task = Classification(nn.Identity())
    scores, predicted = dict(scored(task, logits, targets)), logits.argmax(1)
    confusion = metrics.confusion_matrix(targets, predicted, labels=range(5))
    assert scores.pop("confusion").tolist() == confusion.tolist()
    assert scores == pytest.approx(
        {
            "loss": metrics.log_loss(targets, logits.double().softmax(1), labels=range(5)),
            "accuracy": metrics.accuracy_score(targets, predicted),
            "f1": metrics.f1_score(targets, predicted, average="macro"),
        }
    )
    assert scores.keys() == task.goals.keys()
    assert task.loss((logits, targets)).item() == pytest.approx(scores["loss"])


@pytest.mark.parametrize("shape", [(33,), (33, 1)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32, torch.bool])
def test_a_single_logit_is_two_classes(shape, dtype):
    logits, targets = noise(33, 1), (noise(33, seed=1) > 0).float()
    scores = scored(Classification(nn.Identity()), logits, targets.to(dtype).view(shape))
    expected = functional.binary_cross_entropy_with_logits(logits[:, 0], targets).item()
    assert scores["loss"] == pytest.approx(expected)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(targets, logits[:, 0] > 0))


def test_targets_may_be_probabilities():
    logits, task = noise(20, 3), Classification(nn.Identity())
    assert scored(task, logits, logits.softmax(1))["accuracy"] == 1


@pytest.mark.parametrize(
    ("predicted", "actual"),
    [
        (noise(33, 1), noise(33, seed=1)),
        (noise(33), noise(33, 1, seed=1)),
        (noise(33, 2), noise(33, 2, seed=1)),
        (noise(33), torch.arange(33)),
        (noise(33), torch.ones(33)),
        (torch.ones(33), torch.ones(33)),
    ],
)
@pytest.mark.parametrize("info", [{}, {"target_mean": 3e5, "target_scale": 4e4}])
def test_regression_agrees_with_scikit_learn_in_the_targets_units(predicted, actual, info):
    task = Regression(nn.Identity(), info)
    scores = scored(task, predicted, actual)
    pair = [each.double().view(33, -1).numpy() for each in (actual, predicted)]
    own = [each * info.get("target_scale", 1) + info.get("target_mean", 0) for each in pair]
    assert scores == pytest.approx(
        {
            "loss": metrics.mean_squared_error(*pair),
            "rmse": metrics.root_mean_squared_error(*own),
            "mae": metrics.mean_absolute_error(*own),
            "r2": metrics.r2_score(*own),
        }
    )
    assert scores.keys() == task.goals.keys()
    assert task.loss((predicted, actual)).item() == pytest.approx(scores["loss"])


def test_bf16_outputs_do_not_round_the_targets_or_the_loss():
    scores = scored(Regression(nn.Identity()), torch.full((4,), 1024.0).bfloat16(), torch.full((4,), 1025.0))
    assert scores["mae"] == scores["loss"] == 1
    assert (
        Classification(nn.Identity()).loss((noise(4, 3).bfloat16(), torch.arange(4) % 3)).dtype
        == torch.float32
    )


@pytest.mark.parametrize("base", [Classification, Regression])
def test_a_subclasss_loss_is_the_one_reported(base):
    class Doubled(base):
        def loss(self, batch):
            plain = super().loss(batch)
            return {"loss": 2 * plain, "plain": plain}

    inputs, targets = noise(37, 1), torch.arange(37) % 2
    expected, scores = (scored(each(nn.Identity()), inputs, targets) for each in (base, Doubled))
    assert scores["loss"] == pytest.approx(2 * expected["loss"])
    assert scores["plain"] == pytest.approx(expected["loss"])
    assert all(scores[name] == expected[name] for name in base.goals if name != "loss")


@pytest.mark.parametrize("base", [Classification, Regression])
def test_evaluation_takes_one_forward_pass(base):
    model, calls = nn.Identity(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    base(model).evaluate((noise(4, 1), torch.arange(4) % 2))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("base", "kind", "fix"), [(Classification, "numbers", "classes"), (Regression, "classes", "numbers")]
)
def test_the_wrong_kind_of_label_names_the_fix(base, kind, fix):
    info = {"label": "grade", "kind": kind}
    with pytest.raises(UserError, match=f"'grade' was read as {kind}. Set data.params.kind: {fix}"):
        base(nn.Identity(), info)
    task = base(nn.Identity())  # as a subclass with its own __init__ builds it
    task.data = Data([], info=info)
    with pytest.raises(UserError, match=f"data.params.kind: {fix}"):
        task.evaluate((noise(4, 3), noise(4)))


@pytest.mark.parametrize(
    ("base", "batch", "message"),
    [
        (Classification, (noise(4, 3), noise(4)), "fractions"),
        (Regression, (noise(4, 3), noise(4)), r"shape \[4, 3\], and the targets have \[4\]"),
        (Regression, {"x": noise(4), "y": noise(4)}, "pairs"),
        (Classification, (noise(2, 3), ["cat", "dog"]), "numbers as targets"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(base, batch, message):
    with pytest.raises(UserError, match=message):
        base(nn.Identity()).loss(batch)


def test_predict_switches_dropout_off_and_leaves_the_mode_as_it_was():
    task, logits = Classification(nn.Dropout(0.9)), noise(3000, 4)
    assert task.predict(logits) == logits.argmax(1).tolist()
    assert task.model.training


@pytest.mark.parametrize(
    ("base", "label", "expected"),
    [
        (Regression, "price", pytest.approx([250_000, 520_000], rel=0.01)),
        (Classification, "size", ["S", "L"]),
    ],
)
def test_a_table_is_learnt_with_no_code_and_applied_to_new_rows(tmp_path, base, label, expected):
    area, town = np.arange(40, 160), np.array(["Ely", "Rye"] * 60)
    price = 3000 * area + np.where(town == "Ely", 100_000, 70_000)
    columns = {"area": area, "town": town, "price": price, "size": np.where(area < 100, "S", "L")}
    pd.DataFrame(columns)[["area", "town", label]].to_csv(tmp_path / "homes.csv", index=False)
    data = table(tmp_path / "homes.csv", label=label)
    torch.manual_seed(0)
    task = base(MLP(data.info, hidden=[]), data.info)
    for _ in range(100):
        gradients = torch.autograd.grad(task.loss(data.train.tensors), list(task.parameters()))
        for parameter, gradient in zip(task.parameters(), gradients, strict=True):
            parameter.data -= 0.2 * gradient
    rows = pd.DataFrame({"town": ["Ely", "Rye"], "area": [50, 150]})
    assert task.predict(table_inputs(rows, data.info)) == expected


@pytest.mark.parametrize(
    ("targets", "info", "culprit"),
    [([-1, 1], {}, -1), ([1, 3], {}, 3), ([0, 1], {"classes": list("abcde")}, 4)],
)
def test_a_class_without_an_output_is_named(targets, info, culprit):
    with pytest.raises(UserError, match=f"3 logits.*has class {culprit}"):
        Classification(nn.Identity(), info).evaluate((noise(2, 3), torch.tensor(targets)))


def test_predict_calls_train_again_on_a_module_that_overrides_it():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    task = Classification(Merging(2, 2))
    task.predict(torch.zeros(1, 2))
    assert task.model.training and not task.model.merged


def test_an_ignored_target_counts_in_neither_the_loss_nor_the_metrics():
    task = Classification(torch.nn.Identity(), ignore_index=-1)
    batches = [
        (torch.randn(2, 3, 4), torch.tensor([[0, 1, -1, -1], [2, 2, 1, 0]])),
        (torch.randn(2, 3, 2), torch.tensor([[-1, -1], [1, -1]])),
    ]
    logits = torch.cat([each.transpose(1, 2)[targets != -1] for each, targets in batches])
    actual = torch.cat([targets[targets != -1] for _, targets in batches])
    expected = torch.nn.functional.cross_entropy(logits, actual).item()
    outputs = [task.evaluate(batch) for batch in batches]
    metrics = task.metrics({name: torch.cat([each[name] for each in outputs]) for name in outputs[0]})
    assert metrics["loss"] == pytest.approx(expected)
    assert metrics["accuracy"] == (logits.argmax(1) == actual).sum().item() / 7
    assert metrics["confusion"].sum() == 7
    losses = [task.loss(batch) for batch in batches]
    assert sum(each["loss"] * each["weight"] for each in losses).item() / 7 == pytest.approx(expected)
    assert task.loss((torch.randn(1, 3), torch.tensor([-1])))["loss"] == 0


@pytest.mark.parametrize("ignored", [None, -100])
@pytest.mark.parametrize("positions", [(700,), (31, 17)])
def test_sequences_and_masks_get_torchs_loss_from_a_kernel_that_cuda_repeats(positions, ignored):
    logits, targets = torch.randn(5, 4, *positions, requires_grad=True), torch.randint(4, (5, *positions))
    targets[0] = -100
    result = Classification(nn.Identity(), ignore_index=ignored).loss([logits, targets])
    loss = result if ignored is None else result["loss"]
    expected = torch.nn.functional.cross_entropy(logits, targets)
    assert torch.equal(loss, expected)
    assert torch.equal(*(torch.autograd.grad(each, logits)[0] for each in (loss, expected)))
    node = loss.grad_fn if ignored is None else loss.grad_fn.next_functions[0][0]
    assert (node.name(), expected.grad_fn.name()) == ("NllLossBackward0", "NllLoss2DBackward0")
