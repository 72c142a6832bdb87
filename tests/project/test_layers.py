"""The folders are layers: each includes only those before it."""

import re

import pytest

from support.basics import TESTS

CORE, BINDINGS = TESTS.parent / "cpp" / "src", TESTS.parent / "python" / "bindings"
LAYERS = {
    CORE: "support driver sync memory layout kernels staging plan execute api",
    BINDINGS: "runtime interop api",
}


def sources(folder):
    found = {path: path.read_text() for path in folder.rglob("*.[ch]pp")}
    assert found
    return found


def includes(text):
    return re.findall(r'^#include "(\w+/[\w/]+\.hpp)"', text, re.MULTILINE)


@pytest.mark.parametrize("root", LAYERS, ids=lambda each: each.name)
def test_a_folder_includes_only_those_before_it(root):
    assert {path.relative_to(root).parts[0] for path in sources(root)} == {*LAYERS[root].split()}
    order = ["support", *LAYERS[root].split()]
    upwards = [
        (path.name, name)
        for path, text in sources(root).items()
        for name in includes(text)
        if order.index(name.partition("/")[0]) > order.index(path.relative_to(root).parts[0])
    ]
    assert upwards == []


def test_only_the_driver_folder_can_call_cuda():
    door = re.compile(r'#include [<"](cuda\w*\.h|driver/(api|entry_points)\.hpp)')
    everything = sources(CORE) | sources(BINDINGS) | sources(TESTS.parent / "cpp" / "include")
    users = {path for path, text in everything.items() if door.search(text)}
    assert {path.parent.name for path in users} == {"driver"}
    assert {path.name for path in users if path.suffix == ".hpp"} == {"api.hpp", "entry_points.hpp"}


def test_planning_reaches_neither_the_driver_nor_the_settings():
    reached, pending = set(), [*sources(CORE / "plan").values()]
    while pending:
        fresh = set(includes(pending.pop())) - reached
        reached |= fresh
        pending += [(CORE / name).read_text() for name in fresh]
    assert {name.partition("/")[0] for name in reached} == {"support", "layout", "kernels", "plan"}
    assert "support/config.hpp" not in reached


def test_the_bindings_use_nothing_private_of_pybind11():
    private = re.compile(r"\b(py|pybind11)::detail|pybind11/detail")
    assert [path.name for path, text in sources(BINDINGS).items() if private.search(text)] == []
