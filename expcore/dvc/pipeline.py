"""Reads what dvc.yaml lists for a stage, with each `${...}` filled in as DVC fills it."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from expcore.config.params import load_params
from expcore.config.schema import Params
from expcore.config.values import leaves
from expcore.config.yaml12 import parse_yaml, read_yaml
from expcore.dvc.internals import read_params_file
from expcore.errors import UserError

PARAMS, PIPELINE = "params.yaml", "dvc.yaml"
DATA_LINE = "${data.path}"
USED_BY = "# used by"
"""The start of the comment in which a dependency's line names its users."""

_VARIABLE = re.compile(r"(?<!\\)\$\{\s*(.*?)\s*\}")
_ABSENT = object()


class Pipeline:
    """dvc.yaml, or a `draft` of it, which DVC fills in from the base's params."""

    def __init__(self, root: Path, params: Params, draft: bytes | None = None) -> None:
        self.root, self._draft = root, draft
        self.content = parse_yaml(draft, PIPELINE) if draft else read_yaml(root / PIPELINE)
        self.values = params.model_dump()
        self.claimed: set[str] | None = None
        """The cached result of `claimed_paths`, which all configurations share."""
        self._stages: dict[str, StageDefinition] = {}

    def stage(self, name: str) -> "StageDefinition":
        if name not in self._stages:
            self._stages[name] = StageDefinition(self, name)
        return self._stages[name]

    def source(self) -> bytes:
        return self._draft or (self.root / PIPELINE).read_bytes()

    def users(self) -> dict[str, list[str]]:
        """Map each dependency that has a `# used by` comment to the names in it."""
        text = self.source().decode(errors="replace")
        lines = re.findall(rf"""(?m)^ *- +('.*?'|".*?"|[^'"\s].*?) +(?:#.*)?{USED_BY} (.*)$""", text)
        return {
            str(parse_yaml(path.encode(), PIPELINE)): [name.strip() for name in users.split(",")]
            for path, users in lines
        }

    @cached_property
    def written(self) -> Any:
        return read_yaml(self.root / PARAMS)


class StageDefinition:
    def __init__(self, pipeline: Pipeline, name: str) -> None:
        self._pipeline, self._name = pipeline, name
        try:
            stage = pipeline.content["stages"][name]
            self._fields = stage.get("do", stage)
            self._deps, self.command = self._fields["deps"], str(self._fields["cmd"])
        except (KeyError, TypeError, AttributeError):
            raise UserError(
                f"dvc.yaml has no stage {name} with deps. Compare it with that of `expcore init`."
            ) from None
        self.output_count = sum(len(self._fields.get(kind) or ()) for kind in ("outs", "metrics", "plots"))
        self._vars = [*(pipeline.content.get("vars") or ()), *(self._fields.get("vars") or ())]

    @property
    def is_plain(self) -> bool:
        """Tell whether the stage has one dependency, one cached output, and no other setting."""
        has_no_more = self._fields.keys() <= {"cmd", "deps", "outs", "matrix", "desc", "meta"}
        return (
            has_no_more
            and len(self._deps) == self.output_count == 1
            and isinstance(self._fields["outs"][0], str)
        )

    def dependencies(self) -> list[str]:
        """List the stage's deps, except those that differ by run, which are the stage before's outputs."""
        shared = (str(path) for path in self._deps if not _differs_by_run(str(path)))
        paths = [self._fill(path) for path in shared if path != DATA_LINE or self._pipeline.values["data"]]
        if any("://" in path for path in paths):
            raise UserError(
                "dvc.yaml lists a URL as a dependency. Fetch it with `dvc import-url`, and list the file."
            )
        return paths

    def other_params(self) -> dict[str, Any]:
        """Return the values beyond expcore's own keys that the stage tracks, or that its command uses."""
        found = {}
        for file, keys in self._tracked():
            if file == PARAMS and not keys:
                continue  # DVC has no other way to track `variants`, which may be absent.
            values = self._read(file)
            for key in keys or values:
                if file != PARAMS or _parts(str(key))[0] not in Params.model_fields:
                    value = _lookup(values, key) if keys else values[key]
                    found[f"{file}:{key}"] = None if value is _ABSENT else value
        for key in _VARIABLE.findall(self.command):
            if _parts(key)[0] not in ("item", "key", *Params.model_fields):
                found[f"dvc.yaml:${{{key}}}"] = self._value(key)
        return found

    def own_command(self, module: str) -> str | None:
        """Return the command, with its variables filled in, unless it only runs `module` for a run."""
        if re.fullmatch(rf"python3? -m {re.escape(module)}( --variant \S+)? --seed \S+\s*", self.command):
            return None
        return _VARIABLE.sub(
            lambda match: match[0] if _differs_by_run(match[0]) else str(self._value(match[1])), self.command
        )

    def params_files(self) -> list[str]:
        return list(dict.fromkeys(file for file, _ in self._tracked() if file != PARAMS))

    def _tracked(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each params file with its tracked keys. With no keys, the whole file is tracked."""
        for entry in self._fields.get("params") or ():
            for file, keys in (entry if isinstance(entry, Mapping) else {PARAMS: [entry]}).items():
                yield Path(self._fill(file)).as_posix(), [self._fill(str(key)) for key in keys or ()]

    def _read(self, file: str) -> Any:
        return self._pipeline.written if file == PARAMS else read_params_file(self._pipeline.root / file)

    def _fill(self, text: str) -> str:
        return _VARIABLE.sub(lambda match: str(self._value(match[1])), text)

    def _value(self, key: str) -> Any:
        value = _lookup(self._pipeline.values, key)
        if value is _ABSENT:
            found = (_lookup(source, key) for source in self._other_sources)
            value = next((candidate for candidate in found if candidate is not _ABSENT), _ABSENT)
        if value is _ABSENT:
            raise UserError(
                f"dvc.yaml: {self._name} uses ${{{key}}}, which neither params.yaml nor vars sets."
            )
        return value

    @cached_property
    def _other_sources(self) -> list[Any]:
        """Read params.yaml and each entry of `vars`: a mapping, a file, or a file with keys after a colon."""
        entries = [PARAMS, *self._vars]
        return [self._read(entry.partition(":")[0]) if isinstance(entry, str) else entry for entry in entries]


def require_tracked_keys(root: Path) -> None:
    """Name all the keys that dvc.yaml uses and params.yaml leaves out. DVC names one at a time."""
    pipeline, written = read_yaml(root / "dvc.yaml"), read_yaml(root / PARAMS)
    stages = pipeline.get("stages") if isinstance(pipeline, Mapping) else None
    if not isinstance(stages, Mapping):
        return
    texts = [(where, text) for where, text in leaves(stages) if isinstance(text, str)]
    tracked = [text for where, text in texts if re.search(r"\.params\[\d+\]$", where)]
    defaults = [entry for entry in pipeline.get("vars") or () if isinstance(entry, Mapping)]
    used = [
        key
        for _, text in texts
        for key in _VARIABLE.findall(text)
        if all(_lookup(entry, key) is _ABSENT for entry in defaults)
    ]
    absent = [
        key
        for key in dict.fromkeys([*tracked, *used])
        if _parts(key)[0] in Params.model_fields and _lookup(written, key) is _ABSENT
    ]
    if "data.path" in absent and written.get("data", _ABSENT) is None:
        raise UserError(
            f"data is null, so DVC cannot fill in {DATA_LINE}. Remove that line from dvc.yaml, or run "
            "`expcore doctor --fix`."
        )
    if absent:
        filled = load_params(root / PARAMS).model_dump()
        keys = [key for key in absent if not any(other.startswith(f"{key}.") for other in absent)]
        values = {key: None if (value := _lookup(filled, key)) is _ABSENT else value for key in keys}
        lines = "".join(f"\n    {key}: {json.dumps(value)}" for key, value in values.items())
        raise UserError(
            f"dvc.yaml uses keys that {PARAMS} leaves out, and DVC knows no defaults. Add them:{lines}"
        )


def _differs_by_run(path: str) -> bool:
    return any(_parts(key)[0] in ("item", "key") for key in _VARIABLE.findall(path))


def _parts(key: str) -> list[str]:
    return key.replace("[", ".").replace("]", "").split(".")


def _lookup(value: Any, key: str) -> Any:
    for part in _parts(key):
        if isinstance(value, Mapping):
            value = {str(name): item for name, item in value.items()}.get(part, _ABSENT)
        elif isinstance(value, list | tuple) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return _ABSENT
    return value
