"""Writes and reads a sharded checkpoint: a folder with a safetensors and a JSON file from each rank.

Each rank stores its rows of the sharded tensors, with the offsets by which torch.distributed.checkpoint's
HuggingFaceStorageReader joins them. Rank 0 adds the other tensors, and in its JSON all that is no tensor.
A JSON file is written second and has the checksum of both, so the ranks need no exchange while they write.
"""

import base64
import json
import math
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from expcore.checkpoint.sharded import row_range
from expcore.checkpoint.weights import identity_of, read_weights, save_weights
from expcore.util.atomic import write_text
from expcore.util.layout import shard_records
from expcore.util.ranks import Ranks

ROWS = "__rows__"
"""Marks a rank's rows in stored content, as in {ROWS: (rows, the whole tensor's number of rows)}."""

_BLOCK = 2**24
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "tuple": tuple,
    "set": set,
    "Size": torch.Size,
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "dtype": lambda name: getattr(torch, name.removeprefix("torch.")),
    "device": torch.device,
}


def write_shard(folder: Path, content: Any, ranks: Ranks) -> None:
    """Write this rank's two files. `content` comes from `storable`."""
    encoder = _Encoder(ranks)
    encoded = encoder.encode(content, "")
    record = folder / f"{ranks.rank}-of-{ranks.size}.json"
    offsets = json.dumps({key: {"saved_offsets": offset} for key, offset in encoder.offsets.items()})
    save_weights(_tensor_file(record), encoder.tensors, metadata={"DCP_SHARDING_INFO": offsets})
    encoded = encoded if ranks.rank == 0 else None
    write_text(record, json.dumps({"crc32": _checksum(record, encoded), "content": encoded}))


def read_shards(folder: Path, ranks: Ranks | None) -> Any:
    """Read the content with this rank's rows, or else with whole tensors. Raise ValueError for damage.

    Rank 0 checks every file, and each of the others its own.
    """
    if not (records := shard_records(folder)):
        raise ValueError("a rank's files are missing")
    wanted = [records[ranks.rank]] if ranks and ranks.size == len(records) else records
    for path in wanted if ranks and ranks.rank else records:
        record = json.loads(path.read_bytes())
        if record["crc32"] != _checksum(path, record["content"]):
            raise ValueError(f"{_tensor_file(path).name} or its JSON fails the checksum")
    tensors = {path: read_weights(_tensor_file(path)) for path in {records[0], *wanted}}

    @cache  # Tied tensors stay tied.
    def read(kind: str, key: str) -> Tensor:
        if kind == "tensor":
            return torch.clone(tensors[records[0]][key])
        return torch.cat([tensors[path][key] for path in wanted])

    def decode(tagged: dict[str, Any]) -> Any:
        if len(tagged) > 1:  # This is the record around the content.
            return tagged["content"]
        [(kind, value)] = tagged.items()
        return read(kind, value) if kind in ("tensor", "rows") else _DECODERS[kind](value)

    return json.loads(records[0].read_bytes(), object_hook=decode)


class _Encoder:
    """Turns content into JSON, in which each object names a type, and collects this rank's tensors."""

    def __init__(self, ranks: Ranks) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.offsets: dict[str, list[int]] = {}
        self._ranks = ranks
        self._keys: dict[object, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value).__name__
        if isinstance(value, Tensor):
            return {"tensor": self._add(value, path, 0) if self._ranks.rank == 0 else None}
        if isinstance(value, Mapping) and ROWS in value:
            rows, total = value[ROWS]
            return {"rows": self._add(rows, path, row_range(total, self._ranks.rank, self._ranks.size).start)}
        if isinstance(value, Mapping):
            pairs = [[self.encode(key, path), self.encode(value[key], f"{path}/{key}")] for key in value]
            return {kind: pairs}
        if isinstance(value, list | tuple | set):
            ordered = sorted(value, key=repr) if isinstance(value, set) else value
            items = [self.encode(item, f"{path}/{index}") for index, item in enumerate(ordered)]
            return items if kind == "list" else {kind: items}
        if isinstance(value, bytes):
            return {kind: base64.b64encode(value).decode()}
        is_json = value is None or isinstance(value, int | str) or (kind == "float" and math.isfinite(value))
        return value if is_json else {kind: str(value)}

    def _add(self, tensor: Tensor, path: str, first_row: int) -> str:
        """Store a tensor under its path, or a tied one under its first path. Return that key."""
        key = path.removeprefix("/")
        if tensor.numel():  # Empty tensors cannot be told apart.
            key = self._keys.setdefault(identity_of(tensor), key)
        self.tensors[key], self.offsets[key] = tensor, [first_row, *[0] * tensor.dim()][: tensor.dim()]
        return key


def _tensor_file(record: Path) -> Path:
    return record.with_suffix(".safetensors")


def _checksum(record: Path, encoded: Any) -> int:
    checksum = zlib.crc32(json.dumps(encoded).encode())
    with _tensor_file(record).open("rb") as file:
        for block in iter(partial(file.read, _BLOCK), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum
