"""Trees of PyTorch's special tensors, and of its libraries' batches.

Where PyTorch has no GPU, an upload gives DeviceArrays, so some of these can only come down.
"""

import copy
import dataclasses
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamcopy as sc
from streamcopy.testing import stall
from support.basics import drain, values_in
from support.kinds import nestings
from support.libraries import is_on_the_gpu, library

torch = library("torch")
pytestmark = pytest.mark.filterwarnings("error:.*passes through")

UPLOADS = {
    "to_device_tree": sc.to_device_tree,
    "prefetch": lambda tree: next(iter(sc.prefetch([tree]))),
    "prefetch, ahead": lambda tree: next(iter(sc.prefetch([tree], depth=2))),
    "prefetch, transformed": lambda tree: next(iter(sc.prefetch([tree], transform=lambda x: x))),
    "stash": lambda tree: [each.restore().result() for each in [sc.stash(tree)] * 2][1],
}
every_upload = pytest.mark.parametrize("upload", UPLOADS.values(), ids=UPLOADS)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Holder:
    def __init__(self, held):
        self.held = held


class Batch:
    """Its `to` changes it, and an object within it, and keeps `lengths` on the host."""

    def __init__(self):
        self.x, self.lengths = torch.arange(3.0), torch.tensor([2, 1])
        self.inner = Holder([torch.arange(4.0)])

    def to(self, device):
        self.x = self.x.to(device, non_blocking=True)
        self.inner.held[0] = self.inner.held[0].to(device=device)
        return self


@every_upload
def test_an_object_with_to_keeps_its_own_rules_and_its_source(upload):
    moved = upload(source := Batch())
    places = [
        [is_on_the_gpu(t) for t in (b.x, b.inner.held[0], b.lengths)] for b in (moved, source)
    ]
    assert (type(moved), places) == (Batch, [[True, True, False], [False] * 3])
    assert (values_in(moved.x), moved.lengths.tolist()) == ({0, 1, 2}, [2, 1])


def test_a_loader_may_reuse_a_tensor_that_stays_on_the_host():
    def loader():
        for i in range(4):
            batch.lengths[:] = batch.x[:] = i
            yield batch

    batch = Batch()
    seen = [
        (values_in(each.x), each.lengths.tolist()) for each in list(sc.prefetch(loader(), depth=2))
    ]
    assert seen == [({i}, [i, i]) for i in range(4)]


@pytest.mark.gpu
def test_its_tensors_take_our_route_and_to_may_convert_them():
    class Converting(Holder):
        def to(self, device):
            self.held[1].to(device)
            return Converting([self.held[0].to(device, torch.half).mul(2), self.held[1]])

    source = Converting([torch.ones(8 << 20), torch.nn.Linear(1, 1)])
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        sc.to_device_tree(source)
        drain(stream)
        with stall(stream):  # PyTorch's own copy would wait for it.
            values, module = sc.to_device_tree(source).held
        assert (values.dtype, values.unique().tolist()) == (torch.half, [2])
    assert (module.weight.is_cuda, source.held[1].weight.is_cuda) == (True, False)


@every_upload
def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host(upload):
    source = torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    moved = upload(source)
    assert (type(moved), list(map(is_on_the_gpu, moved))) == (
        type(source),
        [True, False, True, True],
    )
    back = sc.to_host_async(moved, like="torch").result(60)
    torch.testing.assert_close(tuple(back), tuple(source))


@every_upload
def test_a_graph_batch_moves_and_its_source_stays(upload):
    data = library("torch_geometric.data")
    graph = data.Data(x=torch.rand(3, 2), edge_index=torch.tensor([[0, 1], [1, 2]]), name="a")
    mixed = data.HeteroData(paper={"x": torch.rand(3, 2)})
    source, other = (data.Batch.from_data_list([each] * 2) for each in (graph, mixed))
    moved, moved_other = upload([source, other])
    assert [is_on_the_gpu(each.x) for each in (moved, moved_other["paper"])] == [True] * 2
    assert [is_on_the_gpu(each.x) for each in (source, other["paper"])] == [False] * 2
    assert (type(moved), moved.name, moved._store._parent() is moved) == (
        type(source),
        ["a"] * 2,
        True,
    )
    assert not is_on_the_gpu(moved._slice_dict["x"])
    back = sc.to_host_async(moved, like="torch").result(60)
    torch.testing.assert_close(back[1].x, graph.x)


@every_upload
def test_a_tokenizers_batch_keeps_its_state(upload):
    source = library("transformers").BatchEncoding({"ids": torch.ones(2)}, n_sequences=2)
    moved = upload(source)
    assert (type(moved), moved.n_sequences) == (type(source), 2)
    assert (is_on_the_gpu(moved.ids), is_on_the_gpu(source.ids)) == (True, False)


class Tagged(torch.Tensor):
    pass


def tagged():
    made = torch.arange(3.0).as_subclass(Tagged)
    made.tag, made.scale = "a", torch.full((1,), 2.0)
    return made


def boxes():
    tensors = library("torchvision.tv_tensors")
    return tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(4, 4))


def tensor_dict(**options):
    inner = {"y": torch.arange(2), "text": "a"}
    return library("tensordict").TensorDict({"x": torch.rand(2, 3), "inner": inner}, [2], **options)


def tensor_class():
    @library("tensordict").tensorclass
    class Pair:
        x: torch.Tensor
        name: str

    return Pair(torch.rand(2), "a", batch_size=[2])


def quantized():
    with warnings.catch_warnings(action="ignore"):
        return torch.quantize_per_tensor(torch.rand(4), 0.1, 0, torch.quint8)


SPECIAL = {
    "subclass": tagged,
    "boxes": boxes,
    "coo": lambda: torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=True),
    "csr": lambda: torch.eye(3).to_sparse_csr(),
    "bsc": lambda: torch.eye(4).to_sparse_bsc(2),
    "jagged": lambda: torch.nested.nested_tensor(
        [torch.rand(1), torch.rand(2)], layout=torch.jagged
    ),
    "quantized": quantized,
    "max": lambda: torch.rand(2, 2).max(0),
    "TensorDict": tensor_dict,
    "locked TensorDict": lambda: tensor_dict(device="cpu").lock_(),
    "tensorclass": tensor_class,
}


def describe(tree, places):
    """Its types and values. `places` gets the type of each tensor's device."""
    if isinstance(tree, torch.Tensor):
        places.add(tree.device.type)
        attributes = {} if tree.is_nested else vars(tree)
        plain = tree.values() if tree.is_nested else tree.int_repr() if tree.is_quantized else tree
        return (
            type(tree),
            tree.layout,
            plain.cpu().to_dense().tolist(),
            describe(attributes, places),
        )
    if hasattr(tree, "to_dict"):
        places.add(tree.device.type if tree.device else "cpu")
        return type(tree), tree.batch_size, describe(tree.to_dict(), places)
    if hasattr(tree, "items"):
        return type(tree), [(key, describe(each, places)) for key, each in tree.items()]
    if hasattr(tree, "__iter__") and not isinstance(tree, str):
        return type(tree), [describe(each, places) for each in tree]
    if dataclasses.is_dataclass(tree) or hasattr(tree, "__attrs_attrs__"):
        return type(tree), describe(tree.first, places)
    return (type(tree), describe(tree.a, places)) if hasattr(tree, "a") else tree


@pytest.mark.parametrize("make", SPECIAL.values(), ids=SPECIAL)
def test_a_snapshot_keeps_the_class_and_its_attributes(make):
    tree = [make(), torch.ones(1)]
    back = sc.to_host_async(tree).result(60)
    assert back[0] is not tree[0]
    assert (describe(back, places := set()), places) == (describe(tree, set()), {"cpu"})


def check_there_and_back(tree, upload):
    expected = describe(tree, set())
    there = upload(tree)
    assert (describe(there, places := set()), places) == (expected, {"cuda"})
    back = sc.to_host_async(there).result(60)
    for each, place in (back, "cpu"), (tree, "cpu"), (there, "cuda"):
        assert (describe(each, places := set()), places) == (expected, {place})


@pytest.mark.gpu
@every_upload
@pytest.mark.parametrize("make", SPECIAL.values(), ids=SPECIAL)
def test_an_upload_keeps_the_class_and_its_attributes(make, upload):
    check_there_and_back([make(), torch.ones(1)], upload)


@pytest.mark.gpu
@given(
    nestings(st.sampled_from(list(SPECIAL)).map(lambda name: SPECIAL[name]()), 4),
    st.sampled_from(list(UPLOADS)),
)
def test_any_nesting_goes_there_and_back(tree, upload):
    check_there_and_back(tree, UPLOADS[upload])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["subclass", "csr", "jagged", "quantized"])
def test_one_that_is_on_the_gpu_passes_through(name):
    there = sc.to_device_tree(SPECIAL[name]())
    assert sc.to_device_tree(there) is there


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["coo", "jagged", "TensorDict"])
def test_a_snapshot_of_one_does_not_wait_for_the_stream(name):
    source = SPECIAL[name]()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        there = sc.to_device_tree(source)
        sc.to_host_async(there).wait(60)
        with stall(stream):
            download = sc.to_host_async(there)
    assert describe(download.result(60), set()) == describe(source, set())


def test_moved_boxes_are_flipped_with_their_image():
    moved = sc.to_device_tree(boxes()) if DEVICE == "cuda" else sc.to_host_async(boxes()).result(60)
    flip = library("torchvision.transforms.v2").RandomHorizontalFlip(1)
    assert flip(torch.zeros(3, 4, 4, device=DEVICE), moved)[1].tolist() == [[3, 0, 4, 1]]


@pytest.mark.skipif(DEVICE == "cuda", reason="PyTorch has a GPU here")
def test_a_sparse_tensor_that_cannot_move_is_named():
    with pytest.warns(UserWarning, match=r"^tree\[0\] is a Tensor"):
        _, dense = sc.to_device_tree([SPECIAL["coo"](), torch.ones(1)])
    assert is_on_the_gpu(dense)


def test_a_module_passes_through_with_a_warning():
    with pytest.warns(UserWarning, match=r'^tree\["model"\] is a Linear, .* state_dict'):
        assert sc.to_device_tree({"model": (model := torch.nn.Linear(1, 1))})["model"] is model
    assert not model.weight.is_cuda


def test_a_distributed_tensor_keeps_its_placements(tmp_path):
    tensors, group = library("torch.distributed.tensor"), torch.distributed
    group.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = tensors.DeviceMesh.from_group(group.group.WORLD, DEVICE)
        source = tensors.DTensor.from_local(torch.ones(4, device=DEVICE), mesh, [tensors.Shard(0)])
        download = sc.to_host_async(source)
        source.add_(1)
        back = download.result(60)
        assert (back.placements, back.to_local().tolist()) == (source.placements, [1] * 4)
        assert back.to_local().device.type == "cpu"
        if DEVICE == "cuda":
            assert sc.to_device_tree(back).to_local().is_cuda
    finally:
        group.destroy_process_group()


@pytest.mark.parametrize("keep_ties", [False, True])
def test_a_models_tied_weights(keep_ties):
    transformers = library("transformers")
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
    state = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).state_dict()
    there = sc.to_device_tree(state, keep_ties=keep_ties)
    back = sc.to_host_async(there, like="torch", keep_ties=keep_ties).result(60)
    torch.testing.assert_close(back, state, rtol=0, atol=0)
    distinct = len({each.data_ptr() for each in back.values()})
    assert distinct == len(state) - (3 if keep_ties else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [0, 2])
def test_transform_normalises_images(depth):
    images = torch.randint(256, (24, 3, 64, 64), dtype=torch.uint8)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        mean = torch.full((3, 1, 1), 128.0, device="cuda")
        batches = sc.prefetch(images.split(2), depth=depth, transform=lambda x: x.float() - mean)
        seen = []
        for batch in batches:
            torch.cuda._sleep(10_000_000)
            seen.append(batch + 0)
        assert torch.equal(torch.cat(seen).cpu(), images - 128.0)


def test_a_snapshot_of_an_object_with_to_is_as_of_the_call():
    source = Batch()
    before = copy.deepcopy(source)
    download = sc.to_host_async(source)
    source.inner.held[0] += 1
    assert torch.equal(download.result(60).inner.held[0], before.inner.held[0])
