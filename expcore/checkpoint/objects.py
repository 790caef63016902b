"""Tells apart the kinds of objects that a walk over a tracked state meets, and reads each kind's state."""

import logging
import random
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import date, timedelta
from functools import cache, partial
from inspect import isroutine
from pathlib import PurePath
from types import BuiltinFunctionType, MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from expcore.config.values import Config

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
CONTAINERS = (dict, list, deque, set)
SETTINGS = (Config, MappingProxyType)
_CONSTANTS = (type, ModuleType, partial, np.ufunc, logging.Logger, PurePath, re.Pattern, date, timedelta)
STANDARD = (*CONTAINERS, *GENERATORS, OrderedDict, Counter, defaultdict, SimpleNamespace, frozenset)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_HEAP_TYPE, _NO_INSTANCES = 1 << 9, 1 << 7  # These are CPython's type flags.


def has_state_dict(thing: Any) -> bool:
    return not isinstance(thing, type) and hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return {**bits.state, "seeds": getattr(bits.seed_seq, "state", None)}  # `spawn` uses the seeds.
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def restored_generator(kind: Any, state: Any, live: Any) -> Any:
    """Give `live`, or a new generator of this kind, the state."""
    if issubclass(kind, random.Random):
        live = live or random.Random.__new__(kind)
        live.setstate(state)
    elif kind is torch.Generator:
        live = live or torch.Generator("cpu" if len(state) > 16 else "cuda")
        live.set_state(state)
    else:
        bits = getattr(np.random, _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])])
        seeds = state.get("seeds") and np.random.SeedSequence(**state["seeds"])
        live = live or kind(bits(seeds))
        if kind is np.random.RandomState:
            live.set_state(state)
        else:
            live.bit_generator.__init__(seeds)
            live.bit_generator.state = state
    return live


def is_constant(value: Any) -> bool:
    """Tell whether `value` is code or a setting, which a resume builds again and no checkpoint stores."""
    is_read_only = isinstance(value, np.ndarray) and not value.flags.writeable
    return (
        is_read_only or isinstance(value, (*_CONSTANTS, *SETTINGS, random.SystemRandom)) or isroutine(value)
    )


@cache
def is_plain_class(kind: type) -> bool:
    """Tell whether its attributes are all that an instance has. A pipe's number or a C struct is not."""
    if package_of(kind) in sys.stdlib_module_names - {"argparse", "collections"}:
        return False
    return not issubclass(kind, GENERATORS) and all(
        base in (object, *STANDARD)
        or (
            base.__flags__ & (_HEAP_TYPE | _NO_INSTANCES) == _HEAP_TYPE
            and not isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        )
        for base in kind.__mro__
    )


@cache
def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    members = ((name, member) for base in reversed(kind.__mro__) for name, member in vars(base).items())
    return {
        name: member
        for name, member in members
        if isinstance(member, MemberDescriptorType) and not name.startswith("__")
    }


def attributes_of(value: Any) -> dict[str, Any]:
    own = getattr(value, "__dict__", {})
    slots = {name: getattr(value, name) for name in slots_of(value.__class__) if hasattr(value, name)}
    # `Generic[int]()` notes its alias, and some dicts are their own attributes.
    return slots | {key: item for key, item in own.items() if key != "__orig_class__" and own is not value}


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]
