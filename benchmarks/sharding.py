"""Trains a transformer of 100 million parameters on four CPU processes: with DDP, sharded, and by hand."""

import ctypes
import os
import re
import statistics
import sys
import threading
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from benchmarks.measuring import interleaved, ratio, show, target
from expcore import Data, Task
from expcore.launch.process import import_torch
from tests.training.driving import train_in

PROCESSES, STEPS, BATCH_SIZE, LENGTH, WORDS, WIDTH = 4, 7, 8, 64, 20_000, 768
DDP, SHARDED, PLAIN = "expcore with DDP", "expcore with train.shard", "a plain FSDP2 loop"
DDP_OTHERS = "DDP without its rank 0"
_starts: list[float] = []


def texts(path: Path | None = None) -> Data:
    return Data(TensorDataset(torch.randint(WORDS, (STEPS * BATCH_SIZE, LENGTH + 1))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.norm = nn.Embedding(WORDS, WIDTH), nn.LayerNorm(WIDTH)
        nn.init.normal_(self.words.weight, std=0.02)
        block = partial(
            nn.TransformerEncoderLayer, WIDTH, 12, 4 * WIDTH, 0.0, batch_first=True, norm_first=True
        )
        self.blocks = nn.ModuleList(block() for _ in range(12))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the loss. Each step calls this once, so it notes the time."""
        if self.training:
            _starts.append(time.perf_counter())
        hidden, mask = self.words(tokens[:, :-1]), nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.norm(hidden) @ self.words.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Language(Task):
    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.model(batch[0])


def plain_loop(rank: int) -> None:
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model, tokens = Transformer(), texts().train.tensors[0]
    for layer in [*model.blocks, model]:
        fully_shard(layer)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for batch in tokens.split(BATCH_SIZE):
        optimizer.zero_grad()
        model(batch[rank::PROCESSES]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


class _Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b c mapped d e in_use f g".split()]  # noqa: SIM905


def allocated() -> float:
    """Return the megabytes that glibc has handed out and not got back. Nearly all are tensors."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _Mallinfo
    return float((info := read()).mapped + info.in_use) / 1e6


def watch_allocated(peak: torch.Tensor) -> None:
    """Sample the live bytes during the last step, which is not timed, and the saving that follows."""
    before = allocated()
    while True:
        time.sleep(0.005 if len(_starts) == STEPS else 0.1)
        if len(_starts) == STEPS:
            peak.fill_(max(peak.item(), allocated() - before))


def as_rank(rank: int, folder: Path, name: str, results: torch.Tensor) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import_torch(1)
    store = dist.FileStore(str(folder / "store"), PROCESSES)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=PROCESSES)
    threading.Thread(target=watch_allocated, args=(results[rank, 2],), daemon=True).start()
    if name == PLAIN:
        plain_loop(rank)
    else:
        train = {"steps": STEPS, "batch_size": BATCH_SIZE, "clip_norm": 1, "monitor": None, "device": "cpu"}
        changes = {
            "data": {"path": "none", "target": f"{__name__}.texts"},
            "model": {"target": f"{__name__}.Transformer"},
            "task": {"target": f"{__name__}.Language"},
            "optimizer.params.lr": 1e-4,
            "train": train | {"processes": PROCESSES, "shard": name == SHARDED},
        }
        # The one checkpoint comes after the timed steps, and counts for the peak.
        train_in(
            folder / "run",
            changes,
            {"checkpoint_steps": STEPS, "checkpoint_seconds": None, "verbosity": "warning"},
        )
    kibibytes = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    results[rank, 0] = statistics.median(end - start for start, end in pairwise(_starts[1:]))
    results[rank, 1] = kibibytes * 1024 / 1e6
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)


def sharding(folder: Path, rounds: int) -> None:
    resident, live = defaultdict(list), defaultdict(list)

    def seconds(name: str) -> float:
        results = torch.zeros(PROCESSES, 3).share_memory_()
        with TemporaryDirectory(dir=folder) as scratch:
            torch.multiprocessing.spawn(as_rank, (Path(scratch), name, results), PROCESSES)
        for peaks, column in ((resident, 1), (live, 2)):
            peaks[name].append(results[:, column].max().item())
            if name == DDP:  # Its rank 0 also has the checkpoint's copy.
                peaks[DDP_OTHERS].append(results[1:, column].max().item())
        return results[0, 0].item()

    samples = interleaved({name: partial(seconds, name) for name in (PLAIN, SHARDED, DDP)}, rounds)
    show("A step of the transformer on four processes", "s", samples)
    target("a sharded step over a plain FSDP2 loop's", ratio(samples, SHARDED, PLAIN), 1.1)
    for what, peaks in {"resident memory": resident, "live bytes": live}.items():
        show(f"The peak {what} of the largest process", "MB", peaks)
        for base in (DDP, DDP_OTHERS):
            target(f"sharded, over {base}", ratio(peaks, SHARDED, base), 0.5)
