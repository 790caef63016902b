import os
import resource
import signal
from collections import OrderedDict

import pytest
import safetensors.torch
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune

from expcore.checkpoint.matching import load_weights
from expcore.checkpoint.weights import plain_names, plain_state, read_weights, save_weights
from expcore.errors import UserError


def holder(**children):
    return nn.Sequential(OrderedDict(children))


def network():
    return holder(body=nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), module=nn.Linear(3, 1))


def tied():
    model = holder(embed=nn.Embedding(5, 2), out=nn.Linear(2, 5, bias=False))
    model.out.weight = model.embed.weight
    return model


def assert_same(first, second):
    torch.testing.assert_close(plain_state(first), plain_state(second), rtol=0, atol=0)


class Noted(nn.Linear):
    def __init__(self, note=None):
        super().__init__(1, 1)
        self.note = note

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_wrappers_come_off_at_any_depth_and_load_both_ways(group):
    def wrapped():
        model = network()
        model.body = torch.compile(model.body, backend="eager")
        model.module = nn.DataParallel(model.module).cpu()
        return DistributedDataParallel(torch.compile(model, backend="eager"))

    source, plain, target = wrapped(), network(), wrapped()
    assert list(plain_names(source).values()) == list(plain.state_dict())
    load_weights(plain, source.state_dict(), source="file")
    load_weights(target, plain.state_dict(), source="file")
    assert_same(source, target)


def test_pruned_weights_load_through_wrappers(group):
    source, target = network(), network()
    prune.l1_unstructured(source.body[0], "weight", 0.5)
    wrapped = DistributedDataParallel(torch.compile(target, backend="eager"))
    load_weights(wrapped, source.state_dict(), source="file")
    assert_same(source, target)


def test_a_child_named_module_is_not_mistaken_for_a_wrapper():
    def model():
        outer = nn.Linear(1, 1)
        outer.module = nn.Linear(1, 1)
        return outer

    source, target, wrapped = model(), model(), nn.DataParallel(model())
    load_weights(target, {f"module.{key}": each for key, each in source.state_dict().items()}, source="file")
    load_weights(wrapped, source.state_dict(), source="file")
    assert_same(source, target)
    assert_same(source, wrapped.cpu())
    fit = load_weights(target, {"module.weight": torch.ones(1, 1)}, strict=False, source="file")
    assert fit.loaded == ("module.weight",)


def test_profiler_keys_are_ignored_on_both_sides():
    profiled, plain = network(), network()
    profiled.body.register_buffer("total_ops", torch.zeros(1))
    profiled.register_buffer("total_params", torch.zeros(1))
    assert plain_state(profiled).keys() == plain.state_dict().keys()
    assert not load_weights(plain, profiled.state_dict(), source="file").faults()
    assert not load_weights(profiled, plain.state_dict(), source="file").faults()
    assert plain_state(plain)["module.weight"].data_ptr() == plain.module.weight.data_ptr()


def test_a_misfit_is_listed_and_changes_nothing():
    model, weights = network(), network().state_dict()
    before = model.body[0].weight.clone()
    weights |= {"module.weight": torch.zeros(9), "spare": weights.pop("module.bias")}
    with pytest.raises(UserError, match=r"old.pt.*Missing: module.bias.*over: spare.*shape: module.weight"):
        load_weights(model, weights, source="old.pt")
    assert torch.equal(model.body[0].weight, before)
    fit = load_weights(model, weights, strict=False, source="old.pt")
    assert (fit.missing, fit.unexpected, fit.mismatched) == (("module.bias",), ("spare",), ("module.weight",))
    assert torch.equal(model.body[0].weight, weights["body.0.weight"])


def test_loading_nothing_is_an_error_unless_there_is_no_state():
    with pytest.raises(UserError, match="Nothing in file"):
        load_weights(network(), {"other": torch.zeros(1)}, strict=False, source="file")
    assert load_weights(nn.ReLU(), {}, source="file").loaded == ()


def test_tied_weights_need_one_name_and_stay_tied(tmp_path):
    source, target = tied(), tied()
    save_weights(tmp_path / "w", plain_state(source))
    weights = read_weights(tmp_path / "w")
    assert len(load_weights(target, weights, source="file").loaded) == 2
    assert not load_weights(target, {"out.weight": weights["out.weight"]}, source="file").missing
    assert target.out.weight is target.embed.weight
    assert_same(source, target)
    with pytest.raises(UserError, match=r"Left over: out\.weight"):
        load_weights(target, {**weights, "out.weight": torch.zeros(5, 2)}, source="file")


def test_lazy_layers_take_their_shape_but_not_another_width():
    source = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval()
    target = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).eval()
    load_weights(target, source.state_dict(), source="file")
    assert torch.equal(target(torch.ones(1, 4)), source(torch.ones(1, 4)))
    with pytest.raises(UserError, match="another shape"):
        load_weights(nn.LazyLinear(2), source[0].state_dict(), source="file")


def test_layers_load_in_their_current_format_and_old_batch_norms_too():
    source, target = (nn.utils.spectral_norm(nn.Linear(3, 3)) for _ in range(2))
    load_weights(target, dict(source.state_dict()), source="file")
    assert_same(source, target)
    weights, norm = dict(nn.BatchNorm1d(2).state_dict()), nn.BatchNorm1d(2)
    load_weights(norm, {**weights, "num_batches_tracked": torch.tensor(7)}, source="file")
    del weights["num_batches_tracked"]
    load_weights(norm, weights, source="file")
    assert norm.num_batches_tracked == 7


@pytest.mark.parametrize("note", [{"b": [1, 2.0, None], "a": "é"}, None, torch.arange(3)])
def test_extra_state_comes_back(tmp_path, note):
    save_weights(tmp_path / "w", plain_state(Noted(note)))
    target = Noted(torch.zeros(1))
    load_weights(target, read_weights(tmp_path / "w"), source="file")
    assert repr(target.note) == repr(note)


@pytest.mark.parametrize(
    "value",
    [(1, 2), {1: 2}, float("nan"), [torch.ones(1)], torch.eye(2).to_sparse(), nn.UninitializedParameter()],
    ids=["tuple", "number key", "nan", "nested tensor", "sparse", "lazy"],
)
def test_what_would_not_come_back_is_refused(tmp_path, value):
    with pytest.raises(UserError, match="Cannot save odd"):
        save_weights(tmp_path / "w", {"odd": value})
    assert not list(tmp_path.iterdir())


def test_the_bytes_are_the_librarys_own_whatever_the_strides_or_order(tmp_path):
    grid = torch.arange(6.0).reshape(2, 3)
    state = {
        "turned": grid.T,
        "whole": grid,
        "corner": grid[:1, 1],
        "spread": grid[0, 1].expand(2),
        "count": torch.tensor(3),
        "half": grid.bfloat16(),
        "mask": grid > 2,
        "empty": torch.zeros(0, 2),
    }
    save_weights(tmp_path / "w", state)
    copies = {
        name: torch.tensor(each.tolist(), dtype=each.dtype).view(each.shape) for name, each in state.items()
    }
    assert (tmp_path / "w").read_bytes() == safetensors.torch.save(copies)
    torch.testing.assert_close(read_weights(tmp_path / "w"), state)
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "w").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_a_full_disk_keeps_the_earlier_file(tmp_path):
    save_weights(tmp_path / "w", {"a": torch.ones(1)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UserError, match="Cannot write"):
            save_weights(tmp_path / "w", {"a": torch.ones(10_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert read_weights(tmp_path / "w")["a"].tolist() == [1]
    assert list(tmp_path.iterdir()) == [tmp_path / "w"]


def test_a_damaged_or_absent_file_is_named(tmp_path):
    with pytest.raises(UserError, match="Cannot read"):
        read_weights(tmp_path / "w")
    (tmp_path / "w").write_bytes(safetensors.torch.save({"a": torch.ones(9)})[:-1])
    with pytest.raises(UserError, match="damaged"):
        read_weights(tmp_path / "w")


@pytest.mark.cuda
def test_the_device_does_not_change_the_bytes(tmp_path):
    model = tied()
    save_weights(tmp_path / "cpu", plain_state(model))
    save_weights(tmp_path / "gpu", plain_state(model.cuda()))
    assert (tmp_path / "cpu").read_bytes() == (tmp_path / "gpu").read_bytes()
