"""Every kind of thing that a tree may hold, and a description of a tree that compares by value."""

import argparse
import collections
import dataclasses
import enum
import types
from collections.abc import Mapping, MutableMapping

import attrs
import numpy as np
from hypothesis import strategies as st

import streamcopy as sc

Point = collections.namedtuple("Point", "x y")


class NotedPoint(Point):
    def __new__(cls, x, y):
        made = super().__new__(cls, x, None)
        made.note = y
        return made


class Views(tuple):
    def __new__(cls, *views):
        return super().__new__(cls, views)


class Members(list):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    first: object
    second: object
    unset: object = dataclasses.field(init=False)


@dataclasses.dataclass
class Derived:
    first: object
    second: dataclasses.InitVar[object]

    def __post_init__(self, second):
        self.derived = second


@attrs.frozen
class Record:
    first: object
    _private: object


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


class Attributes(dict):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.__dict__ = self


class Caseless(MutableMapping):
    __slots__ = ("_entries",)

    def __init__(self, items):
        self._entries = {key.lower(): (key, value) for key, value in items.items()}

    def __getitem__(self, key):
        return self._entries[key.lower()][1]

    def __setitem__(self, key, value):
        self._entries[key.lower()] = key, value

    def __delitem__(self, key):
        del self._entries[key.lower()]

    def __iter__(self):
        return (key for key, _ in self._entries.values())

    def __len__(self):
        return len(self._entries)


@dataclasses.dataclass(frozen=True)
class Spec:
    bits: int


class Precision(Spec, enum.Enum):
    HALF = 16


def _noted(container, note):
    container.note = note
    return container


def _reordered(a, b):
    made = collections.OrderedDict(a=a, b=b)
    made.move_to_end("a")
    return made


CONTAINERS = {
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
    "dict": lambda a, b: {"b": a, 1: b},
    "named tuple": Point,
    "named tuple with attributes": NotedPoint,
    "tuple with its own constructor": Views,
    "list with attributes": lambda a, b: _noted(Members([a]), b),
    "deque": lambda a, b: collections.deque([a, b], 5),
    "UserList": lambda a, b: collections.UserList([a, b]),
    "OrderedDict": _reordered,
    "state_dict": lambda a, b: _noted(collections.OrderedDict(a=a), b),
    "defaultdict": lambda a, b: collections.defaultdict(list, a=a, b=b),
    "Counter": lambda a, b: collections.Counter({"a": a, "b": b}),
    "ChainMap": lambda a, b: collections.ChainMap({"a": a}, {"a": b}),
    "UserDict": lambda a, b: _noted(collections.UserDict(a=a), b),
    "mapping proxy": lambda a, b: types.MappingProxyType({"a": a, "b": b}),
    "frozen dict": lambda a, b: Frozen(a=a, b=b),
    "dict of attributes": lambda a, b: Attributes({"a": a, "b": b}),
    "mapping with slots": lambda a, b: Caseless({"A": a, "b": b}),
    "SimpleNamespace": lambda a, b: types.SimpleNamespace(a=a, b=b),
    "Namespace": lambda a, b: argparse.Namespace(a=a, b=b),
    "dataclass with slots": Sample,
    "dataclass with more state": Derived,
    "attrs": Record,
}
VALUES = [None, "text", b"bytes", 3, 2.5, np.float32(1), Precision.HALF, {1}, frozenset("a")]


def nestings(leaves, most_leaves):
    def nest(name, first, second):
        return CONTAINERS[name](first, second)

    names = st.sampled_from(list(CONTAINERS))
    return st.recursive(
        leaves, lambda inner: st.builds(nest, names, inner, inner), max_leaves=most_leaves
    )


def describe(tree, places=None):
    """Its types, contents and attributes. `places` gets "host" or "gpu" for each array."""
    if isinstance(tree, np.ndarray | sc.DeviceArray):
        if places is not None:
            places.add("host" if isinstance(tree, np.ndarray) else "gpu")
        return tree.dtype, sc.to_host(tree).tolist()
    if type(tree) in map(type, VALUES) or isinstance(tree, type):
        return type(tree), tree, getattr(tree, "bits", None)
    parts = list(tree.items()) if isinstance(tree, Mapping) else []
    if isinstance(tree, list | tuple | collections.deque):
        parts += enumerate(tree)
    names = [*getattr(tree, "__dict__", ()), *getattr(tree, "__slots__", ())]
    names = [each for each in (*names, "maxlen", "default_factory") if each != "__weakref__"]
    parts += [(each, getattr(tree, each)) for each in names if hasattr(tree, each)]
    return type(tree), [(key, describe(each, places)) for key, each in parts]
