"""Names a module's weights, saves them as safetensors, and records which are unchanged since it was built.

Under `train.save: trainable`, a digest replaces each unchanged tensor. A build that multiplies or factors
matrices, as PiSSA's does, gives other last bits with another thread count or CPU. Its digests therefore also
contain a few random projections, by which a tensor is recognised up to rounding.
"""

import hashlib
import json
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from expcore.checkpoint.sharded import local, whole
from expcore.diagnostics import is_profiler_key
from expcore.errors import UserError, listing
from expcore.util.atomic import replacing
from expcore.util.ranks import Ranks

_COMPILED = "_orig_mod"
WRAPPERS = ("module", _COMPILED)
PRUNED_ON_LOAD = "expcore_pruned_on_load"
_EXTRA_STATE = "expcore.extra_state"
_MARK = "expcore.unchanged:"
_MATRIX_FUNCTIONS = ("linalg_", "svd", "qr", "matmul", "__matmul__", "mm", "bmm", "addmm", "einsum")
_PROJECTIONS = 4
_HALF = (torch.bfloat16, torch.float16)

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.bool: "BOOL",
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def plain_names(module: nn.Module, keys: Iterable[str] | None = None) -> dict[str, str]:
    """Map keys, by default the state dict's, to their names without DataParallel, DDP or compile."""
    parallel = {
        name
        for name, layer in module.named_modules(remove_duplicate=False)
        if isinstance(layer, nn.DataParallel | DistributedDataParallel)
    }
    names = {}
    for key in module.state_dict() if keys is None else keys:
        *path, last = key.split(".")
        kept = [
            part
            for depth, part in enumerate(path)
            if part != _COMPILED and not (part == "module" and ".".join(path[:depth]) in parallel)
        ]
        if not is_profiler_key(key):
            names[key] = ".".join([*kept, last])
    return names


def plain_state(module: nn.Module) -> dict[str, Any]:
    """Return the state dict under its plain names. The tensors are the module's own, not copies."""
    state = module.state_dict()
    return {name: state[key] for key, name in plain_names(module, state).items()}


def plain_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return each parameter once, under its plain name. One that loading pruned keeps its earlier name."""
    parameters = dict(module.named_parameters())
    return {
        name.removesuffix("_orig") if hasattr(parameters[key], PRUNED_ON_LOAD) else name: parameters[key]
        for key, name in plain_names(module, parameters).items()
    }


def saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers in the state dict. The others may be caches, of another size on each rank."""
    saved = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved and not is_lazy(buffer)}


def bare_name(key: str) -> str:
    """Strip every part that a wrapper could have added to `key`, when the module is not at hand."""
    *path, last = key.split(".")
    return ".".join([*(part for part in path if part not in WRAPPERS), last])


def require_savable(state: Mapping[str, Any], path: str | Path) -> None:
    for name, value in state.items():
        if problem := _unsavable(value):
            raise UserError(f"Cannot save {name} in {path}: {problem}")


def save_weights(
    path: str | Path, state: Mapping[str, Any], *, writes: bool = True, metadata: Mapping[str, str] = {}
) -> None:
    """Write a safetensors file, whole or not at all. Equal values give equal bytes.

    Sharded tensors are gathered one at a time. Every rank must then call this, and only one `writes`.
    """
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    extra = {name: state[name] for name in sorted(state.keys() - tensors.keys())}
    require_savable(state, path)
    metadata = {**metadata, _EXTRA_STATE: json.dumps(extra)} if extra else metadata
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    # The widest dtypes go first, so that every tensor is aligned.
    order = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    if not writes:
        for name in order:
            whole(tensors[name])
        return
    end = 0
    for name in order:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    # safetensors' writer refuses tied tensors, and copies all of a GPU's at once. This copies one at a time.
    with replacing(Path(path)) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            file.write(raw_bytes(whole(tensors[name])))


def read_weights(path: str | Path) -> dict[str, Any]:
    """Read the state in a safetensors file onto the CPU."""
    try:
        # safetensors reports every file that it cannot open as absent.
        Path(path).open("rb").close()
        with safe_open(path, framework="pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in names}
        return {**tensors, **json.loads(metadata.get(_EXTRA_STATE, "{}"))}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (SafetensorError, ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged or is not safetensors ({error}). Get a whole copy.") from error


def _unsavable(value: Any) -> str | None:
    if isinstance(value, torch.dtype) or (isinstance(value, Tensor) and value.is_quantized):
        return (
            "safetensors stores no converted quantized layers. Train the float model, with prepare_qat if "
            "you wish, and convert a copy in Task.artifacts or after expcore.load."
        )
    if not isinstance(value, Tensor):
        if _survives_json(value):
            return None
        return (
            "JSON would change it. Have get_extra_state return one tensor, "
            "or only text, finite numbers, None, lists and dicts with text keys."
        )
    if is_lazy(value) or value.is_meta:
        return "it has no values yet. Run a batch through its layer first, or remove the layer."
    if value.layout != torch.strided:
        return "safetensors stores no sparse tensors. Make it dense, or a buffer with persistent=False."
    if value.dtype not in _DTYPES:
        return f"safetensors stores no {value.dtype}. Keep it in another type."
    return None


def _survives_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _survives_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_survives_json, value))
    return value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value))


def is_dense(value: Any) -> bool:
    """Tell whether `value` is an ordinary tensor: not lazy, sparse or quantized."""
    is_shaped = isinstance(value, Tensor) and not is_lazy(value)
    return is_shaped and value.layout == torch.strided and not value.is_quantized


def identity_of(value: Any) -> object:
    """Return a key that is equal for tied tensors, which view the same memory in the same way."""
    if not is_dense(value):
        return object()
    return value.data_ptr(), value.device, value.dtype, value.shape, value.stride()


def raw_bytes(tensor: Tensor) -> memoryview:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # Tensor.numpy would forbid resizing the storage ever after, and quantization resizes its buffers.
    return np.from_dlpack(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)).data


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(raw_bytes(local(tensor)))


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: checksum(tensor) for name, tensor in tensors.items()}


def half_parameters(parameters: Mapping[str, nn.Parameter]) -> list[str]:
    """Name the trainable parameters that have 16 bits."""
    return [name for name, tensor in parameters.items() if tensor.requires_grad and tensor.dtype in _HALF]


def upcast(task: nn.Module) -> None:
    """Convert all 16-bit tensors to float32, since most updates round to nothing in 16 bits.

    Frozen tensors are converted too, so that the layers still fit together.
    """
    for tensor in [*task.parameters(), *task.buffers()]:
        if tensor.dtype in _HALF:
            tensor.data = tensor.data.float()


def require_no_half_parameters(task: nn.Module) -> None:
    if names := half_parameters(dict(task.named_parameters())):
        raise UserError(
            f"{listing(names)} began to train in bfloat16 or float16, in which most updates round to "
            "nothing. Build the layers that are unfrozen later in float32, and use train.precision for speed."
        )


class MatrixWatch(TorchFunctionMode):
    """Notes whether the code in a `with` block multiplies or factors matrices."""

    seen = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.seen = self.seen or getattr(function, "__name__", "").startswith(_MATRIX_FUNCTIONS)
        return function(*args, **(kwargs or {}))


class AsBuilt:
    """Records a newly built state's digests, and checksums that quickly show which tensors changed since."""

    def __init__(self, state: Mapping[str, Any], *, is_rounded: bool) -> None:
        self._digests = {
            name: " ".join([_digest(tensor), *(_sketch(tensor) if is_rounded else ())])
            for name, tensor in state.items()
            if is_dense(tensor)
        }
        self.watch(state, Ranks())

    def watch(self, state: Mapping[str, Any], ranks: Ranks) -> None:
        """Take the checksums from `state`, which is still as built. The `ranks` each have a shard of it."""
        self._outlines, self._ranks = {name: _outline(state[name]) for name in self._digests}, ranks

    def without_unchanged(self, state: Mapping[str, Any]) -> dict[str, Any]:
        own = {
            name
            for name, outline in self._outlines.items()
            if is_dense(state.get(name)) and _outline(state[name]) == outline
        }
        unchanged = own.intersection(*self._ranks.gather(own))
        return {name: self._digests[name] if name in unchanged else value for name, value in state.items()}


def is_digest(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_MARK)


def filled_in(digests: Mapping[str, str], own: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the module's `own` tensor for each digest, or refuse if one is not what the run had."""
    if other := [name for name, digest in digests.items() if not _matches(own[name], digest)]:
        raise UserError(
            "These weights were saved with train.save: trainable, and the frozen part that is built now is "
            f"not the one that they were trained with: {listing(other)} differs. Restore that pretrained "
            "model or file, and pin its revision. If building computes it, use training's number of threads."
        )
    return {name: own[name] for name in digests}


def _matches(tensor: Any, saved: str) -> bool:
    digest, *sketch = saved.split()
    if not is_dense(tensor):
        return False
    if _digest(tensor) == digest:
        return True
    if not sketch or len(now := _sketch(tensor)) != len(sketch):
        return False
    then = np.array(sketch, float)
    tolerance = (1e-4 if tensor.itemsize >= 4 else 2e-3) * then[0]
    return bool(np.abs(np.array(now, float) - then).max() <= tolerance)


def _sketch(tensor: Tensor) -> list[str]:
    """Return the norm and the projections. An error moves each projection by about its own norm."""
    if not tensor.is_floating_point() or tensor.dim() == 0 or tensor.numel() == 0:
        return []
    matrix, source = tensor.detach().cpu().double().reshape(len(tensor), -1), np.random.RandomState(0)
    left, right = (
        torch.from_numpy(source.choice([-1.0, 1.0], (size, _PROJECTIONS))) for size in matrix.shape
    )
    return [f"{value:.7g}" for value in [matrix.norm().item(), *(left * (matrix @ right)).sum(0).tolist()]]


def _outline(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, checksum(tensor)


def _digest(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(raw_bytes(tensor))
    return _MARK + digest.hexdigest()[:32]
