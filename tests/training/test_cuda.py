import json
import warnings

import pytest
import torch

from expcore import Run, Stopped, UserError
from expcore.data.loader import BatchReader, LoaderOptions, load_batches, move
from tests import gpu_zoo
from tests.training.driving import column, interrupted, outcome, train_in
from tests.training.test_loop import PLAIN, SGD

pytestmark = pytest.mark.cuda

CUDA = {"train.device": "cuda"}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resume_ends_in_the_same_bytes(tmp_path, monkeypatch, precision):
    changes = CUDA | {"train.precision": precision, "train.ema": {"decay": 0.9}, "train.micro_batches": 2}
    train_in(tmp_path / "whole", changes)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setenv("ZOO_TRIP", "loss:8:SIGTERM")
        train_in(tmp_path / "broken", changes, {"workers": 2})
    train_in(tmp_path / "broken", changes)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_the_gpu_agrees_with_the_cpu(tmp_path):
    cpu, gpu = train_in(tmp_path / "a", PLAIN | SGD), train_in(tmp_path / "b", PLAIN | SGD | CUDA)
    assert column(gpu, "train/loss") == pytest.approx(column(cpu, "train/loss"), rel=1e-3)


def test_the_loop_does_not_wait_for_the_device_at_each_step(tmp_path):
    changes = CUDA | {
        "train.epochs": 100,
        "data.params": {"val": 0},
        "train.monitor": None,
        "train.clip_norm": 1,
    }
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run = train_in(tmp_path, changes)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < sum("synchronizing" in str(each.message) for each in caught) < run.step / 4


def test_divergence_names_its_step_though_it_is_seen_later(tmp_path):
    with pytest.raises(UserError, match="at step 11"):
        train_in(tmp_path, CUDA | {"task.target": "tests.training.test_loop.Diverging"})


def test_an_expanded_batch_and_a_tracked_dict_reach_the_device(tmp_path):
    assert move(torch.arange(3).expand(2, 3), torch.device("cuda")).is_cuda
    for _ in range(2):
        with Run(tmp_path, resume=True, device="cuda") as run:
            totals = {"sum": torch.zeros(1, device=run.device)}
            run.track(totals=totals)
            run.save(1)
            assert totals["sum"].is_cuda


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_attention_repeats_by_default(tmp_path, precision):
    changes = gpu_zoo.settings("transformer", precision, "cuda")
    train_in(tmp_path / "whole", changes)
    interrupted(tmp_path / "broken", changes, 8, 3)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert json.loads((tmp_path / "whole/provenance.json").read_text())["nondeterministic"] == []


def test_last_pt_opens_with_no_gpu_and_tf32_is_recorded(tmp_path, default_tf32):
    train_in(tmp_path, CUDA | {"train.tf32": False})
    places = set()
    torch.load(tmp_path / "last.pt", map_location=lambda storage, place: places.add(place) or storage)
    assert places == {"cpu"}
    assert json.loads((tmp_path / "provenance.json").read_text())["kernels"]["tf32"] == "off"


def test_workers_pin_an_expanded_batch_and_the_device_makes_it_channels_last():
    reader = BatchReader(range(4), expanded, 0, "data")
    options = LoaderOptions(torch.device("cuda"), workers=1, channels_last=True)
    [[(batch, _)]] = list(load_batches(reader, [(1, torch.arange(4))], options))
    assert batch.is_cuda
    assert batch.is_contiguous(memory_format=torch.channels_last)


def expanded(examples):
    return torch.tensor(examples).float().view(-1, 1, 1, 1).expand(-1, 3, 2, 2)


def test_a_resume_from_unfused_to_fused_adam(tmp_path):
    for fused, last in ((False, 2), (True, 4)):
        with Run(tmp_path, resume=True, device="cuda") as run:
            model = torch.nn.Linear(2, 2).cuda()
            optimizer = torch.optim.Adam(model.parameters(), fused=fused)
            run.track(model=model, optimizer=optimizer)
            for _ in run.steps(last):
                model.weight.sum().backward()
                optimizer.step()
    assert optimizer.state[model.weight]["step"].item() == 4


def test_an_rnns_dropout_resumes_in_a_script_that_saves_by_itself(tmp_path):
    def outputs(folder, until):
        with Run(tmp_path / folder, resume=True, device="cuda") as run:
            run.track(rnn=(rnn := torch.nn.LSTM(4, 16, 2, dropout=0.5).cuda()))
            for step in range(run.step + 1, until + 1):
                result = rnn(torch.ones(3, 2, 4, device="cuda"))[0]
                run.save(step)
        return result

    outputs("cut", 2)
    assert torch.equal(outputs("cut", 4), outputs("whole", 4))
