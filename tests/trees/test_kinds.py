"""What a tree is: its containers are built anew, its source is unchanged, and no array is left."""

import collections
import dataclasses
import os
import pickle
import shelve
import sys
import time
import types
import warnings
from collections.abc import MutableMapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamcopy as sc
from support.basics import values_in
from support.kinds import CONTAINERS, VALUES, Attributes, Precision, describe, nestings

pytestmark = pytest.mark.filterwarnings("error:.*passes through")

CALLS = {
    "to_device_tree": sc.to_device_tree,
    "prefetch": lambda tree: next(iter(sc.prefetch([tree]))),
    "to_host_async": lambda tree: sc.to_host_async(tree).result(60),
    "stash": lambda tree: sc.stash(tree).restore().result(),
}
every_call = pytest.mark.parametrize("move", CALLS.values(), ids=CALLS)


def check_there_and_back(tree):
    places = set()
    expected = describe(tree, places)
    for there in sc.to_device_tree(tree), *sc.prefetch([tree], depth=1):
        assert (describe(there, found := set()), found) == (expected, places and {"gpu"})
        back = sc.to_host_async(there).result(60)
        assert (describe(back, found := set()), found) == (expected, places)
        assert (describe(there, found := set()), found) == (expected, places and {"gpu"})
    assert (describe(tree, found := set()), found) == (expected, places)


@pytest.mark.parametrize("kind", CONTAINERS.values(), ids=CONTAINERS)
def test_a_container_keeps_its_type_and_all_its_state(kind):
    check_there_and_back(kind(np.arange(2), np.arange(3.0)))
    assert sc.to_device_tree(without_arrays := kind(1, "text")) is not without_arrays


ARRAYS = st.builds(np.arange, st.integers(0, 9), dtype=st.sampled_from(["u1", "f4", "i8"]))


@given(nestings(ARRAYS | st.sampled_from(VALUES), 12))
def test_any_nesting_goes_there_and_back(tree):
    check_there_and_back(tree)


@every_call
def test_an_enums_member_is_left_alone(move):
    assert move({"w": np.zeros(2), "p": Precision.HALF})["p"] is Precision.HALF
    assert Precision.HALF.bits == 16


def test_attributes_and_items_stay_one():
    inner = Attributes({"x": np.ones(1)})
    result = sc.to_device_tree(Attributes({"a": inner, "b": inner}))
    result.a.y = 2
    assert (result["b"]["y"], list(inner)) == (2, ["x"])


@dataclasses.dataclass
class Node:
    values: object
    parent: object = None
    children: list = dataclasses.field(default_factory=list)


def test_an_objects_parts_may_refer_to_it():
    root = Node(np.ones(1))
    root.children.append(Node(np.zeros(1), root))
    result = sc.to_device_tree(root)
    assert (result.children[0].parent is result, root.children[0].parent is root) == (True, True)
    assert type(result.children[0].values) is sc.DeviceArray


class Folder(MutableMapping):
    """A mapping whose values are in files."""

    def __init__(self, path):
        self.path = path

    def __getitem__(self, key):
        return pickle.loads((self.path / key).read_bytes())

    def __setitem__(self, key, value):
        (self.path / key).write_bytes(pickle.dumps(value))

    def __delitem__(self, key):
        (self.path / key).unlink()

    def __iter__(self):
        return (each.name for each in self.path.iterdir())

    def __len__(self):
        return len(list(self.path.iterdir()))


def stored(storage, folder):
    if storage == "npz":
        np.savez(folder / "w.npz", w=np.arange(3))
        return np.load(folder / "w.npz")
    if storage == "HDF5 group":
        h5py = pytest.importorskip("h5py", reason="needs h5py")
        with h5py.File(folder / "w.h5", "w") as file:
            file["group/w"] = np.arange(3)
        return h5py.File(folder / "w.h5", "r+")["group"]
    if storage == "folder":
        Folder(folder)["w"] = np.arange(3)
        return Folder(folder)
    with shelve.open(str(folder / "shelf")) as shelf:
        shelf["w"] = np.arange(3)
    return shelve.open(str(folder / "shelf"), writeback=storage == "caching shelf")


@every_call
@pytest.mark.parametrize("storage", ["npz", "HDF5 group", "folder", "shelf", "caching shelf"])
def test_a_mapping_in_a_file_becomes_a_dict_and_the_file_is_unchanged(move, storage, tmp_path):
    source = stored(storage, tmp_path)
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    result = move(source)
    assert (type(result), list(result), values_in(result["w"])) == (dict, ["w"], {0, 1, 2})
    del result
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before
    assert np.array(source["w"]).tolist() == [0, 1, 2]


class Config(MutableMapping):
    """It keeps each value in a node, as OmegaConf's does."""

    def __init__(self, **values):
        self.nodes = {key: types.SimpleNamespace(value=each) for key, each in values.items()}

    def __getitem__(self, key):
        return self.nodes[key].value

    def __setitem__(self, key, value):
        self.nodes[key].value = value

    def __delitem__(self, key):
        del self.nodes[key]

    def __iter__(self):
        return iter(self.nodes)

    def __len__(self):
        return len(self.nodes)


def test_a_config_keeps_its_type_and_the_environment_becomes_a_dict():
    download = sc.to_host_async([config := Config(rate=0.5), os.environ])
    config["rate"] = 0.25
    saved, environment = download.result(60)
    assert (type(saved), dict(saved), type(environment)) == (Config, {"rate": 0.5}, dict)
    assert environment == dict(os.environ)


def test_a_tuple_that_is_written_in_c_keeps_its_hidden_fields():
    now, version = sc.to_device_tree([before := time.localtime(), sys.version_info])
    assert (now, now.tm_zone, version.major) == (before, before.tm_zone, 3)


@every_call
def test_text_passes_through(move):
    column = pd.Series(["a", None, "c"])
    leaves = [column, column.array, column.to_numpy(), column.astype("string"), pa.array(["a"])]
    leaves += [column.astype("category"), np.array(["a"], np.dtypes.StringDType())]
    *results, numbers = move([*leaves, pd.Series([1, 2])])
    assert [(type(each), str(each)) for each in results] == [
        (type(each), str(each)) for each in leaves
    ]
    assert values_in(numbers) == {1, 2}


class Holder:
    def __init__(self, held):
        self.held = held


@every_call
def test_one_warning_names_what_holds_arrays_that_do_not_move(move):
    tree = {"a": [Holder("text"), Holder(Holder({"deep": np.ones(1)})), Holder(np.ones(1))]}
    with pytest.warns(UserWarning, match="passes through") as caught:
        assert move(tree) == tree
    [warning] = caught
    assert str(warning.message).partition("[")[2].startswith('"a"][1] is a Holder, which')
    assert ("1 more" in str(warning.message), warning.filename) == (True, __file__)


def test_a_loader_is_warned_of_once():
    with pytest.warns(UserWarning, match=r"^batch is a Holder") as caught:
        list(sc.prefetch([Holder(np.ones(1))] * 3, depth=2))
    assert len(caught) == 1


def test_a_warning_that_is_an_error_comes_before_any_upload(monkeypatch):
    monkeypatch.delattr(sc._core, "upload_leaves")
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="Holder"):
        sc.to_device_tree([np.ones(1), Holder(np.ones(1))])


class Length(Holder):
    def to(self, unit):
        raise ValueError(f"{unit} is no unit")


class Relocating(Holder):
    def to(self, device):
        self.held.append(str(device))


def test_to_is_called_on_a_copy_and_only_if_it_takes_a_device():
    source, length = Relocating([]), Length(3)
    assert sc.to_device_tree(length) is length
    assert sc.to_device_tree(source).held == ["cuda:0"]
    assert sc.to_host_async(source).result(60).held == ["cpu"]
    assert source.held == []


def test_an_error_in_to_gives_the_path():
    with pytest.raises(AttributeError) as caught:
        sc.to_device_tree({"a": [Relocating(None)]})
    assert caught.value.__notes__ == ['while making tree["a"][0] again']


def test_a_mapping_whose_to_knows_only_tensors_moves_its_other_arrays():
    class Encoding(collections.UserDict):
        def to(self, device):
            return self

    result = sc.to_device_tree(Encoding(ids=np.ones(1)))
    assert (type(result), type(result["ids"])) == (Encoding, sc.DeviceArray)


@pytest.mark.parametrize("library", ["torch.utils._pytree", "jax.tree_util"])
def test_a_type_that_is_registered_as_a_pytree_is_a_container(library):
    class Box(Holder):
        pass

    trees = pytest.importorskip(library, reason=f"needs {library}")
    assert sc.to_device_tree(empty := Box(1)) is empty
    trees.register_pytree_node(
        Box,
        lambda box: ([box.held], None),
        lambda *parts: Box(*next(each for each in parts if each is not None)),
    )
    result = sc.to_device_tree(Box({"x": np.ones(1)}))
    assert (type(result), type(result.held["x"])) == (Box, sc.DeviceArray)
