"""Saves and restores containers, generators and plain objects, such as environments, without a pickle.

A walk gives the values as nested dicts and lists, and a layout that says what each path was. The first walk
notes the objects that the code has built. A resume builds those again and fills them in place, so references
to them stay good. Whatever training has made since is made anew, without running any code of its class.
"""

import sys
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor

from expcore.checkpoint.objects import (
    CONTAINERS,
    GENERATORS,
    SETTINGS,
    STANDARD,
    attributes_of,
    class_name,
    generator_state,
    has_state_dict,
    is_constant,
    is_plain_class,
    package_of,
    restored_generator,
    slots_of,
)
from expcore.checkpoint.storable import PLAIN, storable
from expcore.checkpoint.weights import identity_of, is_dense
from expcore.errors import UserError
from expcore.util.installed import is_installed

Layout = dict[str, dict[str, Any]]
"""How to rebuild the value at each path. A number, a text, or a new plain dict or list has no entry."""


class Contents:
    """Tracks all that `thing` contains, or only its attributes of these `names`."""

    def __init__(self, name: str, thing: Any, names: Sequence[str] = ()) -> None:
        self.name, self.thing, self.names = name, thing, names
        self.built: dict[str, Any] = {f"<{kind.__name__}>": kind for kind in (int, float, list, dict, set)}
        """The objects that were there when tracking began, by their paths then."""
        self.paths = {id(value): path for path, value in self.built.items()}
        self.attributes: dict[str, list[str]] = {}
        self.classes = {class_name(kind): kind for kind in STANDARD}
        _Walk(self, is_first=True).read(thing, name)
        if not isinstance(thing, tuple) and (name not in self.built or is_constant(thing)) and not names:
            raise UserError(
                f"Cannot track {name}, a {type(thing).__name__}, since it cannot be restored in place. "
                "Keep it in a dict, and track that."
            )

    @property
    def parts(self) -> dict[str, Any]:
        """Return the modules and other objects with a state dict inside, which must be tracked by path."""
        return {path: part for path, part in self.built.items() if path != self.name and has_state_dict(part)}

    def read(self) -> tuple[dict[str, Any], Layout]:
        """Return the values, whose tensors and arrays are the live ones, and their layout."""
        walk = _Walk(self, is_first=False)
        values = walk.read(self.thing, self.name)
        return values if self.names or isinstance(self.thing, dict) else {"value": values}, walk.layout

    def restore(self, state: Mapping[str, Any], layout: Layout) -> None:
        """Put what `read` returned back in place, or raise ValueError."""
        values = state if self.names or isinstance(self.thing, dict) else state["value"]
        restored = _Rebuild(self, layout).build(values, self.name)
        if restored is not self.thing and not isinstance(self.thing, tuple):
            raise ValueError("it has another type, shape or greatest length")

    def find_class(self, name: str) -> Any:
        """Return a class that a checkpoint may name, or None. Nothing is imported for it.

        It must be a record, the user's own, or from a package that the tracked object was built with.
        """
        if name not in self.classes:
            home, _, inner = name.partition(":")
            module = sys.modules.get(home)
            kind = reduce(
                lambda owner, key: getattr(owner, "__dict__", {}).get(key), inner.split("."), module
            )
            if not isinstance(kind, type):
                return None
            is_record = issubclass(kind, Enum | tuple) or is_dataclass(kind)
            is_known = package_of(kind) in map(package_of, self.classes.values())
            is_own = not is_installed(getattr(module, "__file__", None) or "")
            if not (is_record or ((is_known or is_own) and is_plain_class(kind))):
                return None
            self.classes[name] = kind
        return self.classes[name]


class _Walk:
    """Walks the live objects once."""

    def __init__(self, contents: Contents, *, is_first: bool) -> None:
        self.layout: Layout = {}
        self._contents, self._is_first = contents, is_first
        self._seen: dict[int, tuple[str, Any]] = {}  # It keeps each value, so that no id is used again.

    def read(self, value: Any, path: str) -> Any:
        if type(value) in PLAIN:
            return value
        entry: dict[str, Any] = {}
        values = self._read(value, path, entry)
        if entry:
            self.layout[path] = entry
        return values

    def _read(self, value: Any, path: str, entry: dict[str, Any]) -> Any:
        contents = self._contents
        kind: type = type(value)
        if isinstance(value, np.dtype):
            entry["is"] = "dtype"
            return dtype_to_descr(value)
        if isinstance(value, np.generic):
            entry |= {"is": "scalar", "dtype": dtype_to_descr(value.dtype)}
            return value.item() if type(value.item()) in PLAIN else value.astype(np.int64).item()
        if isinstance(value, Enum):
            entry |= {"is": "member", "class": self._class(value, path, is_new=True)}
            return self.read(value.value, f"{path}.value")
        if isinstance(value, tuple):
            if hasattr(value, "_fields"):
                entry["class"] = self._class(value, path, is_new=True)
            return tuple(self.read(item, f"{path}[{index}]") for index, item in enumerate(value))

        if id(value) in self._seen and not isinstance(value, Tensor):  # Tied tensors are written once anyway.
            entry |= {"is": "same", "as": self._seen[id(value)][0]}
            return None
        self._seen[id(value)] = path, value
        if self._is_first and id(value) not in contents.paths:
            contents.built[path], contents.paths[id(value)] = value, path
        if was := contents.paths.get(id(value)):
            entry["was"] = was
        if contents.names and value is contents.thing:
            entry["is"] = "attributes"
            return {name: self.read(getattr(value, name), f"{path}.{name}") for name in contents.names}
        if was and (is_constant(value) or has_state_dict(value)):
            entry["is"] = "kept"
            return None
        if is_constant(value) and not isinstance(value, (np.ndarray, *SETTINGS)):
            raise _made_late(value, path)
        if isinstance(value, Tensor):
            entry |= {} if value.is_cpu else {"device": value.device.type}
            entry |= {"trains": True} if value.requires_grad and value.is_leaf else {}
            return value
        if kind in (np.ndarray, np.memmap):
            return self._array(value, path, entry)
        if isinstance(value, SETTINGS):
            return self._items(dict(value), path)
        if has_state_dict(value):
            raise _made_late(value, path)
        if not (kind in STANDARD or is_plain_class(kind)):
            raise UserError(
                f"Cannot save {path}: a {kind.__name__} would have to be pickled. Leave it out of what is "
                "tracked, or give the object that has it the methods state_dict and load_state_dict."
            )
        if was or kind not in (dict, list, set):
            entry["class"] = self._class(value, path, is_new=not was)
        if isinstance(value, GENERATORS):
            entry["is"] = "generator"
            return generator_state(value)
        attributes = {key: self.read(item, f"{path}.{key}") for key, item in attributes_of(value).items()}
        if self._is_first:
            contents.attributes[path] = list(attributes)
        if gone := [key for key in contents.attributes.get(was or "", ()) if key not in attributes]:
            entry["gone"] = gone
        if not isinstance(value, (*CONTAINERS, frozenset)):
            entry["is"] = "object"
            return attributes
        entry |= {"attributes": attributes} if attributes else {}
        entry |= {"maxlen": value.maxlen} if isinstance(value, deque) else {}
        return self._items(value, path)

    def _items(self, container: Any, path: str) -> Any:
        if isinstance(container, dict):
            keys = (storable(key, f"a key of {path}") for key in container)
            pairs = zip(keys, container.values(), strict=True)
            return {key: self.read(item, _key_path(container, path, key)) for key, item in pairs}
        if isinstance(container, set | frozenset):
            return storable(set(container), path)
        return [self.read(item, f"{path}[{index}]") for index, item in enumerate(container)]

    def _array(self, array: Any, path: str, entry: dict[str, Any]) -> Any:
        if array.dtype.kind in "biufc" and array.dtype.isnative:
            return np.asarray(array)
        entry |= {"is": "array", "dtype": dtype_to_descr(array.dtype), "shape": array.shape}
        if array.dtype.hasobject:
            return self._items(array.ravel().tolist(), path)
        return np.frombuffer(array.tobytes(), np.uint8)

    def _class(self, value: Any, path: str, *, is_new: bool) -> str:
        name = class_name(type(value))
        if self._is_first:
            self._contents.classes[name] = type(value)
        if is_new and self._contents.find_class(name) is not type(value):
            raise _made_late(value, path)
        return name


class _Rebuild:
    """Rebuilds the objects from their values and layout, in the order in which they were read."""

    def __init__(self, contents: Contents, layout: Layout) -> None:
        self._contents, self._layout = contents, layout
        self._made: dict[object, Any] = {}

    def build(self, saved: Any, path: str) -> Any:
        contents, entry = self._contents, self._layout.get(path, {})
        live, form = contents.built.get(entry.get("was", "")), entry.get("is")
        if form == "same":
            return self._made[entry["as"]]
        if form == "dtype":
            return descr_to_dtype(saved)
        if form == "scalar":
            return np.array(saved, descr_to_dtype(entry["dtype"]))[()]
        if form == "member":
            return self._class(entry, path, Enum)(self.build(saved, f"{path}.value"))
        if isinstance(saved, tuple) and form is None and type(saved) not in PLAIN:
            kind = self._class(entry, path, tuple) if "class" in entry else tuple
            return tuple.__new__(kind, self._items(saved, path))
        if form == "kept":
            if live is None:
                raise ValueError(f"the current code does not build {entry['was']}")
            self._made[path] = live
        elif form == "attributes":
            self._made[path] = contents.thing
            for name in (name for name in saved if name in contents.names):
                setattr(contents.thing, name, self.build(saved[name], f"{path}.{name}"))
        elif form == "generator":
            kind = self._class(entry, path, GENERATORS)
            self._made[path] = restored_generator(kind, saved, live if type(live) is kind else None)
        elif isinstance(saved, Tensor):
            return self._tensor(saved, live, path, entry)
        elif form == "array" or isinstance(saved, np.ndarray):
            self._made[path] = self._array(saved, live, path, entry)
        elif type(saved) in PLAIN:
            return saved
        else:
            self._fill(saved, live, path, entry)
        return self._made[path]

    def _fill(self, saved: Any, live: Any, path: str, entry: Mapping[str, Any]) -> None:
        """Fill a container or an object, after making it if the code has built none that fits."""
        is_object = entry.get("is") == "object"
        if class_name(type(live)) != entry.get("class") or (
            isinstance(live, deque) and live.maxlen != entry["maxlen"]
        ):
            kind = self._class(entry, path, object) if "class" in entry else type(saved)
            if kind is frozenset:
                self._made[path] = frozenset(saved)
                return
            live = next(base for base in kind.__mro__ if base in (*STANDARD, object)).__new__(kind)
            if isinstance(live, deque):
                deque.__init__(live, (), entry["maxlen"])
        self._made[path] = live
        for key, value in (saved if is_object else entry.get("attributes", {})).items():
            if slot := slots_of(live.__class__).get(key):
                slot.__set__(live, self.build(value, f"{path}.{key}"))
            else:
                vars(live)[key] = self.build(value, f"{path}.{key}")
        for key in attributes_of(live).keys() & entry.get("gone", ()):
            object.__delattr__(live, key)
        if is_object or isinstance(live, frozenset):
            return
        # A subclass's own methods may count or drop what is added.
        base: Any = next(base for base in (OrderedDict, *CONTAINERS) if isinstance(live, base))
        base.clear(live)
        if isinstance(live, dict):
            for key, value in saved.items():
                base.__setitem__(live, key, self.build(value, _key_path(live, path, key)))
        elif isinstance(live, set):
            base.update(live, saved)
        else:
            base.extend(live, self._items(saved, path))

    def _items(self, saved: Sequence[Any], path: str) -> list[Any]:
        return [self.build(item, f"{path}[{index}]") for index, item in enumerate(saved)]

    def _tensor(self, saved: Tensor, live: Any, path: str, entry: Mapping[str, Any]) -> Any:
        if isinstance(live, Tensor) and (live.shape, live.dtype) == (saved.shape, saved.dtype):
            if not is_dense(live) or 0 not in live.stride():  # An expanded one follows its base.
                live.detach().copy_(saved)
            return live
        device = entry.get("device", "cpu")
        if isinstance(before := self._contents.built.get(path), Tensor) and not before.is_cpu:
            device = before.device
        elif not getattr(torch, device).is_available():
            device = "cpu"
        tensor = saved.to(device).requires_grad_(entry.get("trains", False))
        return self._made.setdefault(identity_of(saved), tensor)

    def _array(self, saved: Any, live: Any, path: str, entry: Mapping[str, Any]) -> Any:
        if "dtype" in entry:
            dtype = descr_to_dtype(entry["dtype"])
            flat = np.fromiter(self._items(saved, path), dtype) if dtype.hasobject else saved.view(dtype)
            saved = flat.reshape(entry["shape"])
        if isinstance(live, np.ndarray) and (live.shape, live.dtype) == (saved.shape, saved.dtype):
            live[...] = saved
            return live
        return saved

    def _class(self, entry: Mapping[str, Any], path: str, expected: Any) -> Any:
        kind = self._contents.find_class(entry["class"])
        if kind is None or not issubclass(kind, expected):
            raise ValueError(
                f"{path} was a {entry['class']}. Import that class, or build it, before tracking."
            )
        return kind


def live_paths(layout: Layout) -> list[str]:
    """List the generators, objects and deques. Unlike plain values, these are a process's own."""
    forms = ("generator", "object", "attributes")
    return [path for path, entry in layout.items() if entry.get("is") in forms or "maxlen" in entry]


def _key_path(container: Any, path: str, key: Any) -> str:
    is_name = type(container) is dict and isinstance(key, str) and key.isidentifier()
    return f"{path}.{key}" if is_name else f"{path}[{key!r}]"


def _made_late(value: Any, path: str) -> UserError:
    return UserError(
        f"Cannot save {path}: a resume could not make this {type(value).__name__} again without a pickle. "
        "Make it before tracking begins, or use a dataclass or named tuple from the top of a module."
    )
