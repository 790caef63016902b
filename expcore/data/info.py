"""Stores `Data.info` as JSON, whose keys are all text, so that it comes back with the keys that went in."""

import json
from collections.abc import Mapping
from typing import Any

from expcore.errors import UserError
from expcore.util.records import plain

_PAIRS = "info_pairs"


def plain_info(info: Any, source: str) -> dict[Any, Any]:
    """Return it as `load` will read it back."""
    try:
        converted = dict(plain(info, strict=False))
        json.dumps(converted, allow_nan=False)
    except (UserError, ValueError, TypeError) as error:
        raise UserError(f"{source}: Data.info must hold JSON values, with no NaN. {error}") from None
    return converted


def stored_info(info: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the fields of task.json: `info`, and again with each mapping as pairs if a key is not text."""
    as_json = json.loads(json.dumps(info))
    return {"info": as_json} if as_json == info else {"info": as_json, _PAIRS: _paired(info)}


def restored_info(fields: Mapping[str, Any]) -> Any:
    return _unpaired(fields[_PAIRS]) if fields.get(_PAIRS) else fields["info"]


def _paired(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {"pairs": [[key, _paired(item)] for key, item in value.items()]}
    return list(map(_paired, value)) if isinstance(value, list) else value


def _unpaired(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _unpaired(item) for key, item in value["pairs"]}
    return list(map(_unpaired, value)) if isinstance(value, list) else value
