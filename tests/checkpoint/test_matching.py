"""Modules whose state changes shape or keys train, save and load as they do in plain torch."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

import expcore
from expcore import UserError, warm_start
from expcore.checkpoint.matching import compare_weights, load_weights
from expcore.checkpoint.weights import checksums, read_weights, save_weights
from expcore.runs.images import image_grid
from tests import zoo
from tests.training.driving import outcome, train_in, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|quant_min)")
INPUTS = torch.linspace(-2, 2, 24).reshape(4, 6)


def network(classes=3):
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, classes))


def quantization_aware(classes=3):
    model = nn.Sequential(quantization.QuantStub(), *network(classes), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")  # It has a scale for each channel.
    return quantization.prepare_qat(model.train())


def observed():
    model = quantization_aware()
    model(INPUTS)
    return model


def pruned():
    model = network()
    for layer in (model[0], model[2]):
        prune.l1_unstructured(layer, "weight", 0.5)
    return model


class Pruning(zoo.Classifier):
    def loss(self, batch):
        if self.training and self.step in (2, 7):
            prune.l1_unstructured(self.model[0], "weight", 0.25)
        return super().loss(batch)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_reading_a_tensor_leaves_it_resizable(tmp_path):
    tensor = torch.ones(2, 2)
    checksums({"a": tensor})
    save_weights(tmp_path / "w", {"a": tensor})
    image_grid(tensor)
    assert tensor.resize_(100).shape == (100,)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: nn.DataParallel(model).cpu()])
@pytest.mark.parametrize(("trained", "fresh"), [(observed, quantization_aware), (pruned, network)])
def test_a_fresh_module_takes_the_changed_state(tmp_path, trained, fresh, wrap):
    source, target = trained(), fresh()
    save_weights(tmp_path / "w", source.state_dict())
    saved, before = read_weights(tmp_path / "w"), copy.deepcopy(target.state_dict())
    parameters = list(map(id, target.parameters()))

    assert not compare_weights(wrap(target), saved).faults()
    with pytest.raises(UserError, match=r"fit \w+\. Left over: spare\. Use"):
        load_weights(wrap(target), {**saved, "spare": torch.ones(1)}, source="file")
    assert_same(target.state_dict(), before)

    assert set(load_weights(wrap(target), saved, source="file").loaded) == saved.keys()
    assert_same(target.state_dict(), source.state_dict())
    if fresh is network:
        assert_same(target[0].weight, source[0].weight)
    assert_same(target(INPUTS), source(INPUTS))
    assert list(map(id, target.parameters())) == parameters


def test_a_wrong_shape_is_still_found_beside_buffers_that_resize():
    assert compare_weights(quantization_aware(5), observed().state_dict()).mismatched == (
        "3.weight",
        "3.bias",
    )


def test_a_partial_load_prunes_only_what_it_loads(tmp_path):
    torch.save(pruned().state_dict(), tmp_path / "w.pt")
    for target, options in [(network(5), {"partial": True}), (network(), {"exclude": "2.weight"})]:
        head = target[2].weight.clone()
        warm_start(target, tmp_path / "w.pt", **options)
        assert (prune.is_pruned(target[0]), prune.is_pruned(target[2])) == (True, False)
        assert_same(target[2].weight, head)


def test_a_hook_may_rename_keys():
    def rename(module, state, prefix, *_):
        state[f"{prefix}bias"] = state.pop(f"{prefix}beta")

    layer = nn.Linear(1, 1)
    layer.register_load_state_dict_pre_hook(rename)
    load_weights(layer, {"weight": torch.ones(1, 1), "beta": torch.tensor([7.0])}, source="file")
    assert layer.bias.item() == 7


@pytest.mark.parametrize(
    "apply", [parametrizations.weight_norm, parametrizations.orthogonal, nn.utils.spectral_norm]
)
def test_a_parametrization_on_one_side_names_the_way_to_load(apply):
    plain, changed = network(), network()
    apply(changed[0])
    with pytest.raises(
        UserError, match=r"parametrization on 0\.weight\. Register it when the model is built"
    ):
        load_weights(plain, changed.state_dict(), source="file")
    with pytest.raises(UserError, match=r"parametrizes 0\.weight, and the saved one did not"):
        load_weights(changed, plain.state_dict(), source="file")


def test_a_converted_model_is_refused_with_the_way_to_do_it(tmp_path):
    with pytest.raises(UserError, match="convert a copy"):
        save_weights(tmp_path / "w", quantization.quantize_dynamic(network()).state_dict())


@pytest.mark.parametrize("ema", [None, {"decay": 0.5}], ids=["plain", "ema"])
@pytest.mark.parametrize("monitor", [None, "val/loss"])
@pytest.mark.parametrize(("model", "task"), [(quantization_aware, zoo.Classifier), (network, Pruning)])
def test_a_run_resumes_exactly_and_loads(tmp_path, monkeypatch, model, task, monitor, ema):
    changes = {
        "model": {"target": f"{__name__}.{model.__name__}"},
        "task": {"target": f"{task.__module__}.{task.__name__}"},
        "train.ema": ema,
        "train.monitor": monitor,
    }
    whole = train_in(tmp_path / "whole", changes)
    with monkeypatch.context() as patch, pytest.raises(zoo.Tripped):
        patch.setenv("ZOO_TRIP", "loss:6:raise")
        train_in(tmp_path / "resumed", changes, {"checkpoint_steps": 1})
    train_in(tmp_path / "resumed", changes)
    assert outcome(tmp_path / "resumed") == outcome(whole.folder)

    loaded = expcore.load(whole.folder)
    assert_same(dict(loaded.state_dict()), weights(whole))
    if task is Pruning:
        assert (loaded.model[0].weight == 0).sum() == 12 + 9
        started = network()
        warm_start(started, whole.folder / "last.pt", ema=ema is not None)
        assert_same(started[0].weight_mask, loaded.model[0].weight_mask)
        if monitor is None:
            assert_same(started[0].weight, loaded.model[0].weight)
    else:
        assert loaded.model[1].weight_fake_quant.scale.shape == (8,)
