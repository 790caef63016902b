"""Loads params.yaml, and says in the user's words what is wrong with it."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from ruamel.yaml import AliasEvent

from expcore.config.schema import Params, Section, Target, TrainParams
from expcore.config.values import leaves, thaw
from expcore.config.variants import merge_variant, variant_layers
from expcore.config.yaml12 import Date, read_yaml, yaml_reader
from expcore.errors import UserError, closest, listing, suggestion
from expcore.util.secrets import is_secret_setting

S = TypeVar("S", bound=Section)

ESTIMATOR, FIT = "expcore.tasks.Estimator", "expcore.tasks.fit"
_APPLIED_TO_ESTIMATORS = ("threads", "deterministic", "track_code", "continue_from")
HYDRA_HINT = "_target_ is Hydra's spelling. Write {target: NAME, params: {ARGUMENTS}} to have it built."
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
}


def load_params(path: Path) -> Params:
    if not path.exists():
        raise UserError(f"There is no {path.name} here. Go to the project's folder, or run `expcore init`.")
    return parse_params(read_yaml(path), path.name)


def parse_params(values: Any, name: str) -> Params:
    if not isinstance(values, dict):
        raise UserError(f"{name} must be a mapping with the keys seeds, data, model, train and so on.")
    for key, value in leaves(values):
        if isinstance(value, Date):
            raise UserError(f'{name}: {key} is a date, which DVC cannot record. Quote it: "{value}".')
        if isinstance(value, bytes | set):
            raise UserError(f"{name}: {key} has a YAML tag that DVC cannot record. Use a plain value.")
    # Top-level keys that start with x- hold anchors.
    values = {key: value for key, value in values.items() if not str(key).startswith("x-")}
    for optional in ("evaluate", "runtime", "verify"):
        if values.get(optional) is None:
            values[optional] = {}
    written = validate(Params, values, name)
    if (params := _for_estimator(written)) is not written:
        params._written = written
    return params


def variant_params(base: Params, name: str) -> Params:
    """Merge a variant's presets over the base, and then its own changes."""
    layers = variant_layers(name, base.variants, base.presets)
    merged = (base._written or base).model_dump(exclude={"variants", "presets"})
    for changes in layers.values():
        merged = merge_variant(merged, thaw(changes))
    *used, own = layers
    try:
        params = validate(Params, merged, "params.yaml", prefix=f"variants.{name}.")
    except UserError as error:
        raise UserError(f"{error}{f' The variant uses {listing(used)}.' if used else ''}") from None
    if extra := [seed for seed in params.seeds if seed not in base.seeds]:
        raise UserError(
            f"params.yaml: variants.{name}.seeds has {extra[0]}, which seeds lacks. Add it there too, since "
            "DVC makes its stages from that list."
        )
    return _for_estimator(params, f"{own}.", thaw(layers[own]))


def _for_estimator(params: Params, where: str = "", own: Mapping[str, Any] | None = None) -> Params:
    """Give an Estimator one step and no optimizer. Refuse a network's setting among a variant's `own`."""
    if params.task.target != ESTIMATOR:
        return params
    kept = {key: getattr(params.train, key) for key in _APPLIED_TO_ESTIMATORS}
    train = TrainParams(steps=1, monitor=None, device="cpu", loop=Target(target=FIT), **kept)
    applied = dict(leaves({"train": train.model_dump()}))
    for key, value in leaves(own or {}):
        if key.startswith(("optimizer", "scheduler", "train.")) and value not in (None, applied.get(key)):
            raise UserError(
                f"params.yaml: {where}{key} cannot apply to an Estimator, which is fitted in one step. "
                "Remove it. The estimator's own settings go under model.params."
            )
    runtime = params.runtime.model_copy(update={"nodes": 1})
    return params.model_copy(
        update={"optimizer": None, "scheduler": None, "train": train, "runtime": runtime}
    )


def validate(section: type[S], values: Mapping[str, Any], name: str, prefix: str = "") -> S:
    """Validate `values` as a section. An error starts with `name`, and its key with `prefix`."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        # A misspelt key is reported as both unknown and missing. The unknown one tells the user more.
        first = min(
            error.errors(),
            key=lambda found: ("_target_" not in found["loc"], found["type"] != "extra_forbidden"),
        )
        raise UserError(f"{name}: {_explain(section, first, prefix)}") from None


def require_no_secret(settings: Iterable[tuple[str, Any]], prefix: str = "") -> None:
    """Fail if a setting is a password or a token, since DVC would copy it into dvc.lock and experiments."""
    for key, value in settings:
        if is_secret_setting(key, value):
            raise UserError(
                f"{prefix}{key} looks like a secret, and DVC and git would store it. Put it in an "
                "environment variable, and write {target: os.getenv, params: {key: NAME}} in its place, or "
                "read that variable in your code. If it is no secret, give the argument another name."
            )


def override_traps(path: Path) -> list[str]:
    """Describe each value that would make `dvc exp run -S` fail or do nothing."""
    traps = [
        f"{path.name}: {key} holds {found[0]!r}, which makes every `dvc exp run -S` fail, and which nothing "
        "fills in. Write the value out."
        for key, value in leaves(read_yaml(path))
        if isinstance(value, str) and (found := re.search(r"\$\{[^}]*\}?|^\?\?\?$", value))
    ]
    events = yaml_reader().parse(path.read_bytes())
    if alias := next((event for event in events if isinstance(event, AliasEvent)), None):
        traps.append(
            f"{path.name} uses the alias *{alias.anchor}. `dvc exp run -S` on a value that has an alias can "
            "silently do nothing: check with `dvc params diff`, or write the value out."
        )
    return traps


def _explain(root: type[Section], error: Mapping[str, Any], prefix: str) -> str:
    """Reword one of pydantic's errors as a sentence about a dotted key."""
    where = error["loc"]
    key = prefix + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in where).lstrip(".")
    key = key.rstrip(".")
    kind = error["type"]
    if kind in ("extra_forbidden", "invalid_key"):
        if where[-1] == "_target_":
            return f"unknown key {key}. {HYDRA_HINT}"
        return f"unknown key {key}.{_unknown_key_hint(root, where)}"
    if kind == "missing":
        return f"{key} is missing. Add it."
    if kind == "value_error":
        return f"{key or 'it'} {error['ctx']['error']}."
    given = "null" if error["input"] is None else repr(error["input"])[:80]
    if kind in _EXPECTED:
        return f"{key} must be {_EXPECTED[kind]}, not {given}."
    return f"{key} {re.sub(r'^(Input|Value|Tuple) should', 'must', error['msg'])}, not {given}."


def _unknown_key_hint(root: type[Section], where: tuple[Any, ...]) -> str:
    if where[:2] == ("evaluate", "data"):
        return f" A test set has path, target and params. Options go under {'.'.join(where[:3])}.params."
    section = root
    for part in where[:-1]:
        if (inner := _subsection(section, part)) is None:
            return ""
        section = inner
    for name in root.model_fields:
        home = _subsection(root, name)
        if home and where[-1] in home.model_fields and not issubclass(home, Target):
            return f" Did you mean {name}.{where[-1]}?"
    if issubclass(section, Target) and closest(where[-1], section.model_fields) is None:
        return f" The target's arguments go under {'.'.join(where[:-1])}.params."
    return suggestion(where[-1], [field.alias or name for name, field in section.model_fields.items()])


def _subsection(section: type[Section], name: str) -> type[Section] | None:
    annotation = section.model_fields[name].annotation
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)
