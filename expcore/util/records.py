"""Strict JSON, and the versioned records that are stored in it."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, ValidationError, model_serializer

from expcore.errors import UserError
from expcore.util.atomic import write_text


def plain(value: Any, *, strict: bool = True) -> Any:
    """Convert `value` to JSON's types. Tensors become lists. If `strict`, NaN and infinity become None."""
    if isinstance(value, Enum):
        return plain(value.value, strict=strict)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return None if strict and not math.isfinite(value) else float(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item, strict=strict) for key, item in value.items()}
    # OmegaConf has a list class of its own.
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [plain(item, strict=strict) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((plain(item, strict=strict) for item in value), key=repr)
    if isinstance(value, PurePath):
        return value.as_posix()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(dataclasses.asdict(value), strict=strict)
    if hasattr(value, "tolist"):
        return plain(value.tolist(), strict=strict)
    if type(value).__module__ == "torch" and type(value).__name__ in ("device", "dtype"):
        return str(value)
    raise UserError(
        f"Cannot save a {type(value).__name__} as JSON or YAML. Use numbers, text, lists, dicts or tensors."
    )


def to_json(value: Any) -> str:
    return json.dumps(plain(value), indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, value: Any, *, sync: bool = True) -> None:
    write_text(path, to_json(value), sync=sync)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error


def check_format(record: Any, newest: int, name: object) -> dict[str, Any]:
    """Return `record` if this release can read its `format`."""
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UserError(f"{name} is damaged or was not written by expcore: it has no format version.")
    if record["format"] > newest:
        raise UserError(
            f"{name} has format {record['format']}, and this expcore reads up to {newest}. Upgrade expcore."
        )
    return record


class Record(BaseModel):
    """A stored JSON object. It keeps any field that it does not know, which a later release may have added.

    A field that is added to a released record needs a default, so that older files still open.
    """

    model_config = ConfigDict(extra="allow", defer_build=True)

    @model_serializer(mode="wrap")
    def _omit_unset_nulls(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        given = self.model_fields_set
        return {key: value for key, value in dump(self).items() if value is not None or key in given}


class RecordFile(Record):
    """A record that is a whole file, named `FILE`. The default of `format` is the newest version."""

    FILE: ClassVar[str]
    format: int = 1

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / cls.FILE
        try:
            return cls.model_validate(check_format(read_json(path), cls.model_fields["format"].default, path))
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(
                f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}."
            ) from None

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        return cls.read(folder) if (folder / cls.FILE).exists() else None

    def write(self, folder: Path) -> None:
        write_json(folder / self.FILE, self.model_dump())
