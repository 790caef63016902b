"""What can be seen of the GPU code on a CPU."""

import copy
import gc
import multiprocessing
import os
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from expcore import Run, devices
from expcore.checkpoint.states import place_steps
from expcore.data.loader import BatchReader, move, unexpanded
from expcore.data.workers import Workers
from expcore.models import MLP
from expcore.training.compiling import compile_networks
from expcore.util.randomness import random_state, set_random_state
from tests import zoo
from tests.harness import REPOSITORY, Workspace
from tests.training.driving import outcome, train_in

STRICTLY = """
import warnings, torch
from expcore.devices import run_strictly, use_deterministic_attention
from expcore.devices import set_deterministic

def gradient(attend):
    torch.manual_seed(0)
    query = torch.randn(1, 2, 8, 4, requires_grad=True)
    attend(query, query, query).square().sum().backward()
    return query.grad

attend = torch.nn.functional.scaled_dot_product_attention
set_deterministic(True, torch.device("cpu"))
before, modes, set_mode = gradient(attend), [], torch.set_deterministic_debug_mode
use_deterministic_attention()
run_strictly("_scaled_dot_product_flash_attention_for_cpu_backward")
torch.set_deterministic_debug_mode = lambda mode: (modes.append(mode), set_mode(mode))
assert torch.equal(gradient(attend), before) and modes == [2, 1], modes
compiled = torch.compile(attend, backend="aot_eager")
gradient(compiled), modes.clear()
assert torch.equal(gradient(compiled), before) and modes == [2, 1], modes

unpool = lambda: torch.nn.functional.max_unpool2d(torch.ones(1, 1, 1), torch.zeros(1, 1, 1).long(), 1)
with warnings.catch_warnings(record=True) as caught:
    unpool()
assert caught
run_strictly("max_unpool2d")
try:
    unpool()
except RuntimeError:
    print("strict inside, and", torch.get_deterministic_debug_mode(), "outside")
"""


def test_a_wrapped_operator_runs_in_the_strict_mode_and_no_other_does(tmp_path):
    done = Workspace(tmp_path).run(sys.executable, "-c", STRICTLY)
    assert done.stdout == "strict inside, and 1 outside\n"


class Networks(nn.Module):
    def __init__(self):
        super().__init__()
        self.sequential = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        self.mlp = MLP({"features": 2, "outputs": 2})
        self.listed = nn.ModuleList([nn.Linear(2, 2), nn.ModuleDict({"inner": nn.Linear(2, 2)})])


def test_every_kind_of_network_is_compiled_for_any_number_of_shapes(monkeypatch):
    calls, real = [], torch.compile

    def backend(graph, _):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real(function, backend=backend, **options)
    )
    task = Networks()
    compile_networks(task)
    for network in (task.sequential, task.mlp, task.listed[0], task.listed[1]["inner"]):
        calls.clear()
        network(torch.ones(1, 2))
        assert len(calls) == 1
    calls.clear()
    for rows in range(2, 13):
        task.listed[0](torch.ones(rows, 2))
    assert len(calls) == 11
    teacher = copy.deepcopy(task)
    nn.init.zeros_(task.sequential[0].weight)
    assert not torch.equal(teacher.sequential(torch.ones(1, 2)), task.sequential(torch.ones(1, 2)))


def test_an_nvidia_gpu_that_torch_cannot_use_is_named(tiny, tmp_path, monkeypatch, caplog):
    from expcore.commands.doctor import find_devices

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_NVIDIA_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidia0").touch()
    tiny.set({"train.device": "auto"})
    tiny.stages()
    assert "has an NVIDIA GPU, but torch" in (tiny / "runs/train/0/train.log").read_text()
    with tiny.entered():
        assert "has an NVIDIA GPU, but torch" in find_devices()[1][0]
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert find_devices()[1] == []


def pretend_cuda(monkeypatch, *, listed, cards):
    """NVML counts `listed` GPUs until CUDA has started, which it does only if it sees `cards`."""
    started = []

    def init():
        if not cards:
            raise RuntimeError("The NVIDIA driver on your system is too old.")
        started.append(True)

    fakes = {
        "init": init,
        "is_available": lambda: bool(cards),
        "device_count": lambda: len(cards) if started else listed,
        "get_device_name": lambda index: init() or cards[index][0],
        "get_device_capability": lambda index: init() or cards[index][1],
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90", "sm_100", "compute_120"],
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("cards", "cause"),
    [([], "driver may be too old"), ([("V100", (7, 0))], "no kernels for the V100 (sm_70)")],
)
def test_a_gpu_that_cannot_run_breaks_no_cpu_run_and_is_explained(tiny, tmp_path, monkeypatch, cards, cause):
    from expcore.commands.doctor import find_devices

    pretend_cuda(monkeypatch, listed=1, cards=cards)
    with Run(tmp_path / "run") as run:
        assert run.device.type == "cpu"
    for device in ("auto", "cuda"):
        tiny.set({"train.device": device})
        with tiny.entered():
            found, (problem,) = find_devices()
        assert (found, cause in problem) == (["cpu"], True)


def test_gpus_are_counted_as_cuda_sees_them(monkeypatch):
    pretend_cuda(monkeypatch, listed=8, cards=[("A", (8, 6)), ("B", (7, 2)), ("C", (10, 3)), ("D", (13, 0))])
    assert devices.allowed_gpus(None) == [0, 2, 3]


FIRST_GRAPH = """
import torch, expcore

def backend(graph, inputs):
    from torch._inductor import config
    print(getattr(config, "deterministic", mode))
    return graph.forward

for size, mode in enumerate([True, False, True], 1):
    with expcore.Run(f"run-{size}", deterministic=mode):
        torch.compile(lambda each: each + 1, backend=backend, dynamic=False)(torch.ones(size))
"""


def test_the_first_graph_is_compiled_in_the_runs_deterministic_mode(tmp_path):
    assert Workspace(tmp_path).run(sys.executable, "-c", FIRST_GRAPH).stdout.split() == [
        "True",
        "False",
        "True",
    ]


def test_the_cuda_generator_is_set_only_where_a_resume_would_set_it(tmp_path, monkeypatch):
    """Each setting restarts cuDNN's RNN dropout."""
    calls, state = [], torch.zeros(16, dtype=torch.uint8)
    with Run(tmp_path / "run", device="cpu") as run:
        for name in ("is_available", "is_initialized"):
            monkeypatch.setattr(torch.cuda, name, lambda: True)
        monkeypatch.setattr(torch.cuda, "get_rng_state", state.clone)
        monkeypatch.setattr(torch.cuda, "set_rng_state", calls.append)
        set_random_state(random_state())  # as around a tracker's call
        assert not calls
        run.save(1)
        assert len(calls) == 1


def test_pinned_workers_leave_no_files_open(monkeypatch):
    for name in ("is_available", "current_device", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: True)
    for name in ("is_available", "current_device_index", "set_device_index"):
        monkeypatch.setattr(torch.accelerator, name, lambda *_: True, raising=False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *_: self)
    reader, counts = BatchReader([torch.ones(2)] * 4, None, 0, "data"), []
    for _ in range(6):
        assert len(list(Workers(reader, 2, list, pin=True).read_once([(0, [0, 1])]))) == 1
        gc.collect()
        counts.append(psutil.Process().num_fds())
    assert counts[-1] - counts[1] < 12  # A leak is 4 files a pass, and a queue's own may close late.


def test_tf32_is_set_and_described(default_tf32):
    found = []
    for allowed in (None, True, False):
        devices.set_tf32(allowed)
        found.append(devices.tf32_in_use())
    assert found == ["convolutions", "matmul and convolutions", "off"]


def test_a_batch_changes_its_layout_on_the_device_and_its_floats_for_mps(monkeypatch):
    sent = []
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device: sent.append(self) or self)
    images, labels = move(
        [torch.ones(2, 3, 4, 4), torch.ones(2, dtype=torch.float64)], torch.device("mps"), True
    )
    assert sent[0].is_contiguous()
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert labels.dtype == torch.float32
    assert unexpanded({"mask": (torch.ones(1).expand(3),)})["mask"][0].stride() == (1,)


def test_a_fused_optimizer_gets_its_count_on_the_parameters_device():
    parameter = nn.Parameter(torch.ones(1, device="meta"))
    optimizer = torch.optim.Adam([parameter])
    optimizer.state[parameter]["step"] = torch.tensor(3.0)
    place_steps(optimizer)
    assert optimizer.state[parameter]["step"].is_cpu
    optimizer.param_groups[0]["fused"] = True
    place_steps(optimizer)
    assert optimizer.state[parameter]["step"].is_meta


class Noting(zoo.Augmented):
    def __getitem__(self, index):
        with Path(os.environ["READERS"]).open("a") as file:
            print(os.getpid(), file=file)
        return super().__getitem__(index)


def noting(path):
    data = zoo.blobs(path, augment=True)
    data.train, data.val = (
        torch.utils.data.TensorDataset(data.train.inputs, data.train.targets),
        Noting(data.val.inputs, data.val.targets),
    )
    return data


def test_spawned_validation_workers_start_once(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    monkeypatch.setenv("READERS", str(tmp_path / "readers"))
    changes, method = {"data.target": f"{__name__}.noting"}, multiprocessing.get_start_method(allow_none=True)
    train_in(tmp_path / "plain", changes)
    others = set(multiprocessing.active_children())
    multiprocessing.set_start_method("spawn", force=True)
    try:
        train_in(tmp_path / "spawned", changes, {"workers": 1})
    finally:
        multiprocessing.set_start_method(method, force=True)
    assert outcome(tmp_path / "spawned") == outcome(tmp_path / "plain")
    assert len(set((tmp_path / "readers").read_text().split()) - {str(os.getpid())}) == 1
    assert set(multiprocessing.active_children()) == others


def test_the_gpu_check_fails_without_a_gpu(monkeypatch):
    from benchmarks import gpu_check

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"FAILED: torch .* finds no GPU"):
        gpu_check.main("cuda")
