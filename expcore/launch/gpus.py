"""Gives each run the GPUs that the fewest runs of its workspace are using."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import torch
from filelock import BaseFileLock

from expcore.config.schema import Params
from expcore.devices import allowed_gpus, device_kind
from expcore.errors import UserError
from expcore.plan.project import state_folder
from expcore.util.locks import try_lock
from expcore.util.ranks import Ranks


@contextmanager
def claim_device(params: Params, ranks: Ranks, nodes: int | None = None) -> Iterator[torch.device]:
    """Yield this rank's device. The ranks are spread over `nodes` machines, by default runtime.nodes."""
    kind = device_kind(params.train.device)
    if kind == "mps" and ranks.size > 1:
        if params.train.device == "mps":
            raise UserError("params.yaml: train.processes must be 1 on mps. Or set train.device to cpu.")
        kind = "cpu"
    if kind != "cuda":
        if params.runtime.gpus and params.train.device == "auto":
            allowed_gpus(params.runtime.gpus)
        yield torch.device(kind)
        return
    free = allowed_gpus(params.runtime.gpus)
    here = max(1, ranks.size // (nodes or params.runtime.nodes))
    if here > len(free):
        raise UserError(
            f"params.yaml: train.processes needs {here} GPUs on this machine, which has {len(free)}. "
            "Lower it."
        )
    with ExitStack() as held:
        chosen = []
        if ranks.rank % here == 0:  # One rank chooses for its machine.
            for _ in range(here):
                names = [str(torch.cuda.get_device_properties(index).uuid) for index in free]
                position, lock = claim_least_used(names, state_folder() / "locks")
                held.callback(lock.release)
                chosen.append(free.pop(position))
        index = ranks.gather(chosen)[ranks.rank // here * here][ranks.rank % here]
        torch.cuda.set_device(index)
        yield torch.device("cuda", index)


def claim_least_used(names: Sequence[str], folder: Path) -> tuple[int, BaseFileLock]:
    """Lock one of `names` that the fewest processes hold, and return its position and the lock."""
    for sharing in count():
        for position, name in enumerate(names):
            if lock := try_lock(folder / f"{name}.{sharing}.lock"):
                return position, lock
    raise AssertionError("count() never ends")
