"""`streamcopy.torch.sleep`, and `wake`."""

import copy
import gc
import weakref

import pytest

import streamcopy as sc
from support import simulator
from support.basics import run_script
from support.libraries import library
from support.models import (
    DEVICE,
    STREAMS,
    Model,
    assert_same,
    linears,
    nn,
    place_of,
    places_of,
    rows,
    settle,
    stalled,
    tokens,
    torch,
    twins,
)

pytestmark = pytest.mark.filterwarnings("error:.*bytes stay on")
either_way = pytest.mark.parametrize("compress", [False, True], ids=["raw", "compressed"])


def training(count=2, width=32):
    model = Model(count, width).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    model(tokens()).square().sum().backward()
    optimizer.step()


def all_of(model, optimizer):
    states = [each for state in optimizer.state.values() for each in state.values()]
    return [*model.parameters(), *(each.grad for each in model.parameters()), *states]


@pytest.mark.parametrize("which", STREAMS[:3])
@pytest.mark.parametrize("compress", [False, True])
def test_training_goes_on_as_if_it_had_not_slept(compress, which, upload_stream):
    ours, theirs = training(1, 96), training(1, 96)
    tensors = [(id(each), type(each)) for each in all_of(*ours)]
    with stalled(which, upload_stream):
        step(*ours)
        asleep = sc.torch.sleep(*ours, compress=compress)
    with stalled(which, upload_stream):
        asleep.wake()
        step(*ours)
    for _ in range(2):
        step(*theirs)
    assert_same(all_of(*ours), all_of(*theirs))
    assert [(id(each), type(each)) for each in all_of(*ours)] == tensors


def test_it_frees_the_device_memory_and_wake_frees_the_hosts(settled):
    both = training(2, 512)
    watches = [weakref.ref(each.untyped_storage()) for each in all_of(*both) if each.dim()]
    sc.configure(pinned_cache=0)
    sc.trim()
    before = sc.stats().pinned_bytes
    with sc.torch.sleep(*both) as asleep:
        assert {each() for each in watches} == {None}
        assert sc.stats().pinned_bytes - before >= asleep.host_nbytes > 32 << 20
    assert (sc.stats().pinned_bytes, asleep.host_nbytes) == (before, 0)
    asleep.wake()


@pytest.mark.gpu
def test_the_driver_gets_the_memory_back():
    model = nn.Linear(16384, 8192, device="cuda")
    settle()
    before = torch.cuda.memory_reserved()
    with sc.torch.sleep(model):
        assert before - torch.cuda.memory_reserved() >= 512 << 20


def test_the_next_sleep_finds_its_memory_pinned_if_the_cache_may_hold_it(settled):
    model = linears(2, width=1024).to(DEVICE)
    sc.torch.sleep(model).wake()
    before = sc.stats().pinned_bytes
    with sc.torch.sleep(model) as asleep:
        assert before >= sc.stats().pinned_bytes >= asleep.host_nbytes


USES = {
    "a step": step,
    "a write": lambda model, _: model.head.weight.data.zero_(),
    "clipping": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1),
    "the optimizer's state": lambda model, each: each.state[model.head.weight]["exp_avg"] + 1,
    "state_dict": lambda model, _: copy.deepcopy(model.state_dict()),
    "load_state_dict": lambda model, _: [*model.load_state_dict(Model(1, 96).state_dict())][:0],
    "a copy": lambda model, _: copy.deepcopy(model)(tokens()),
    "streamcopy": lambda model, _: sc.to_host(model.head.weight),
    "another dtype": lambda model, _: model.double()(tokens()),
}


@either_way
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_sleeping_tensor_is_usable(use, compress):
    ours, theirs = training(1, 96), training(1, 96)
    with sc.torch.sleep(*ours, compress=compress):
        assert place_of(ours[0].head.weight) == ("stash" if compress else "host")
        assert_same(use(*ours), use(*theirs))
    assert_same(all_of(*ours), all_of(*theirs))
    assert {*map(type, all_of(*ours))} == {nn.Parameter, torch.Tensor}


@either_way
def test_the_handle_may_be_dropped_and_another_sleep_gives_one(compress):
    ours = training(1, 96)
    sc.torch.sleep(*ours, compress=compress)
    settle()
    ours[0].extra = torch.ones(3, device=DEVICE)
    first, second = sc.torch.sleep(*ours), sc.torch.sleep(*ours)
    assert first.host_nbytes == second.host_nbytes > 0
    second.wake()
    assert {*map(place_of, [*all_of(*ours), ours[0].extra])} == {"GPU"}
    first.wake()
    assert_same(all_of(*ours), all_of(*training(1, 96)))


@either_way
def test_a_dropped_model_gives_its_memory_back(compress, settled):
    sc.trim()
    before, both = sc.stats().pinned_bytes, training(1, 512)
    sc.torch.sleep(*both, compress=compress)
    del both
    settle()
    sc.trim()
    assert sc.stats().pinned_bytes <= before


def test_an_optimizer_may_sleep_alone_and_wake_alone():
    model, optimizer = training()
    state = optimizer.state[model.head.weight]["exp_avg"]
    with sc.torch.sleep(optimizer):
        assert (place_of(model.head.weight), place_of(state)) == ("GPU", "host")
    sc.torch.sleep(model, optimizer)
    sc.torch.sleep(optimizer).wake()
    assert (place_of(model.head.weight), place_of(state)) == ("host", "GPU")


@either_way
def test_a_subclass_that_overrides_its_shape_wakes(compress):
    class Packed(torch.Tensor):
        shape = property(lambda _: torch.Size([7, 7]))
        dtype = torch.float16

    model, values = nn.Module(), torch.rand(20_000, device=DEVICE)
    model.register_buffer("packed", values.clone().as_subclass(Packed))
    with sc.torch.sleep(model, compress=compress):
        assert (model.packed.shape, place_of(model.packed) != "GPU") == ((7, 7), True)
    assert type(model.packed) is Packed
    assert_same(model.packed.as_subclass(torch.Tensor), values)


def test_layouts_views_buffers_attributes_and_subclasses_come_back():
    two = library("torch.testing._internal.two_tensor").TwoTensor

    def make():
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 3).to(DEVICE, memory_format=torch.channels_last)
        model.register_buffer("flat", torch.arange(9, device=DEVICE))
        model.tail, model.nothing = model.flat[5:].view(torch.uint8), torch.empty(0, device=DEVICE)
        model.both = nn.Parameter(two(*(torch.rand(3, device=DEVICE) for _ in "ab")))
        with torch.inference_mode():
            model.cache = [torch.rand(3, device=DEVICE)]
        return model

    def parts(model):
        return [model.weight, model.flat, model.tail, model.nothing, model.both.b, *model.cache]

    model = make()
    with sc.torch.sleep(model):
        assert {*map(place_of, parts(model))} - {"host"} == {"GPU"}  # That of no elements.
        assert_same((model.both + 1).b, model.both.b + 1)
    assert type(model.both) is two
    torch.testing.assert_close(parts(model), parts(make()), rtol=0, atol=0, check_stride=True)
    with torch.inference_mode():
        assert model.cache[0][1:].fill_(7).tolist() == [7, 7]
    assert model.cache[0][1:].sum() == 14
    assert model.tail.data_ptr() == model.flat[5:].data_ptr()


@either_way
@pytest.mark.parametrize("when", ["before", "while asleep", "dropped while asleep"])
def test_tensors_that_share_a_storage_move_together(when, compress):
    model = linears(2).to(DEVICE)
    expected, watch = model[0].weight.clone(), weakref.ref(model[0].weight.untyped_storage())
    state = model.state_dict() if when != "while asleep" else None
    with sc.torch.sleep(model, compress=compress):
        assert watch() is None
        state = None if when == "dropped while asleep" else state or model.state_dict()
    assert_same(model[0].weight, expected)
    if state:
        assert (type(state["0.weight"]), vars(state["0.weight"])) == (torch.Tensor, {})
        assert state["0.weight"].data_ptr() == model[0].weight.data_ptr()


def test_a_view_is_found_among_frozen_objects():
    script = """
        import gc
        from support.models import *
        model = linears(1).to(DEVICE)
        view = model[0].weight.detach()[1:]
        gc.freeze()
        sc.torch.sleep(model)
        print(place_of(view))
    """
    assert run_script(script) == "host"


def test_what_an_autograd_graph_holds_stays_with_a_warning_and_the_graph_works():
    def loss_of(model):
        return model(rows().requires_grad_()).square().sum()

    model = linears(2).to(DEVICE)
    other, loss = copy.deepcopy(model), loss_of(model)
    with pytest.warns(UserWarning, match="147968 bytes stay on the GPU, .* an autograd graph"):
        asleep = sc.torch.sleep(model)
    assert (place_of(model[0].weight), place_of(model[0].bias)) == ("GPU", "host")
    asleep.wake()
    (loss + loss_of(other)).backward()
    assert_same([each.grad for each in model.parameters()], [e.grad for e in other.parameters()])
    asleep, loss = sc.torch.sleep(model), loss_of(model)
    with pytest.warns(UserWarning, match="147968 bytes stay on the host"):
        asleep.wake()
    loss.backward()
    sc.torch.sleep(model).wake()
    assert {*map(place_of, model.parameters())} == {"GPU"}


def test_a_sparse_tensor_stays_with_a_warning():
    model = nn.Embedding(4, 4, sparse=True).to(DEVICE)
    model(torch.tensor([1], device=DEVICE)).sum().backward()
    with pytest.warns(UserWarning, match="24 bytes stay .* not dense"), sc.torch.sleep(model):
        assert model.weight.grad.to_dense().sum() == 4


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_sleeps():
    model = torch.jit.script(linears(2).to(DEVICE))
    with torch.no_grad():
        expected, watch = model(rows()), weakref.ref(next(model.parameters()).untyped_storage())
        with sc.torch.sleep(model):
            assert watch() is None
            assert_same(model(rows()), expected)
        assert_same(model(rows()), expected)


def test_accelerates_optimizer_sleeps():
    script = """
        from support.libraries import library
        from support.models import *
        accelerator = library("accelerate").Accelerator()
        model = linears(1)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        model(rows()).sum().backward()
        optimizer.step()
        with sc.torch.sleep(optimizer):
            print(place_of(optimizer.state[model[0].weight]["exp_avg"]))
    """
    library("accelerate")
    assert run_script(script, ACCELERATE_LOG_LEVEL="error") == "host"


@pytest.mark.skipif(DEVICE == "cpu" and torch.__version__ < "2.8", reason="its FSDP2 needs a GPU")
def test_sharded_models_and_optimizers_sleep_whole(tmp_path):
    script = f"""
        import warnings
        from support.models import *
        with warnings.catch_warnings(action="ignore"):
            from torch.distributed import fsdp, optim
        group = torch.distributed
        backend, file = "nccl" if DEVICE == "cuda" else "gloo", "file://{tmp_path}/group"
        group.init_process_group(backend, file, rank=0, world_size=1)
        def train(kind, sleeps):
            torch.manual_seed(0)
            model = linears(2).to(DEVICE)
            if kind == "FSDP2":
                fsdp.fully_shard(model, mesh=group.init_device_mesh(DEVICE, (1,)))
                optimizer = torch.optim.AdamW(model.parameters())
            else:
                optimizer = optim.ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
            for _ in range(3):
                (loss := (model(rows()) + 0).square().sum()).backward()
                optimizer.step()
                optimizer.zero_grad()
                loss = loss.item()
                if sleeps:
                    with sc.torch.sleep(model, optimizer) as asleep:
                        assert asleep.host_nbytes >= 3 * 2 * 4 * WIDTH * WIDTH
            return loss
        warnings.filterwarnings("ignore")
        warnings.filterwarnings("error", ".*bytes stay")
        print([train(each, True) == train(each, False) for each in ("FSDP2", "ZeRO")])
        group.destroy_process_group()
    """
    assert run_script(script, NCCL_DEBUG=None).splitlines()[-1] == "[True, True]"


@either_way
def test_an_offloaded_model_can_sleep_and_a_sleeping_one_be_offloaded(compress, without_gradients):
    model, resident, offloaded = twins(lambda: Model(3, 96), compress=compress)
    model(tokens())
    slot = weakref.ref(model.blocks[0].forward.slots._slots[0].bytes)
    with sc.torch.sleep(model, compress=compress):
        assert (place_of(model.head.weight), slot()) == ("host", None)
        assert_same(model(tokens()), resident(tokens()))
    assert places_of([model.head, model.blocks]) == ["GPU", "stash" if compress else "host"]
    assert_same(model(tokens()), resident(tokens()))
    offloaded.close()
    asleep = sc.torch.sleep(model.to(DEVICE), compress=compress)
    with sc.torch.offload(model, compress=compress):
        asleep.wake()
        assert places_of([model.head, model.blocks]) == ["GPU", "stash" if compress else "host"]
        assert_same(model(tokens()), resident(tokens()))
    assert_same(model.state_dict(), resident.state_dict())


@pytest.mark.gpu
def test_it_refuses_while_a_graph_is_alive(without_gradients):
    model, inputs = linears(2).cuda(), rows()
    expected, _unused = model(inputs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = model(inputs)
    gc.freeze()
    with pytest.raises(RuntimeError, match=r"1 CUDA graphs are alive.* ignore_graphs=True"):
        sc.torch.sleep(model)
    graph.replay()
    assert_same(found, expected)
    sc.torch.sleep(model, ignore_graphs=True)
    with torch.cuda.graph(_unused), pytest.raises(RuntimeError, match=r"call wake\(\)"):
        model(inputs + 1)
    del graph, _unused
    sc.torch.sleep(model).wake()


@pytest.mark.gpu
def test_the_graphs_of_compile_do_not_count():
    script = """
        import warnings
        from support.models import *
        warnings.filterwarnings("ignore")
        compiled = torch.compile(model := linears(2).cuda(), mode="reduce-overhead")
        with torch.no_grad():
            before = [compiled(rows()).clone() for _ in range(3)]
            with sc.torch.sleep(model):
                taken = [torch.full((WIDTH, WIDTH), 7.0, device="cuda") for _ in range(4)]
            assert_same([compiled(rows()).clone() for _ in range(3)], before)
        print(sc.torch._search.compilers_graph_owners() != [])
    """
    assert run_script(script) == "True"


@pytest.mark.simulator
def test_without_room_on_the_host_it_raises_and_can_be_tried_again(settled):
    both = training(2, 512)
    sc.trim()
    with simulator.knobs(pinned_limit=simulator.knob("pinned_bytes")), pytest.raises(MemoryError):
        sc.torch.sleep(*both)
    sc.torch.sleep(*both).wake()
    assert_same(all_of(*both), all_of(*training(2, 512)))


def test_without_room_on_the_device_wake_raises_and_can_be_tried_again(monkeypatch):
    asleep, made, empty = sc.torch.sleep(*(both := training())), [], torch.empty

    def a_few(nbytes, **options):
        if nbytes and len(made) == 5:
            raise torch.OutOfMemoryError
        tensor = empty(nbytes, **options)
        made.extend([weakref.ref(tensor)] * bool(nbytes))
        return tensor

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", a_few)
        with pytest.raises(torch.OutOfMemoryError) as _caught:
            asleep.wake()
    assert [each() for each in made] == [None] * 5
    asleep.wake()
    assert_same(all_of(*both), all_of(*training()))


def test_containers_may_be_shared_and_cyclic():
    model = nn.Module()
    model.tree = [torch.ones(3, device=DEVICE)]
    leaf = model.tree[0]
    for _ in range(40):
        model.tree = [model.tree, model.tree]
    model.tree.append(model.tree)
    with sc.torch.sleep(model):
        assert place_of(leaf) == "host"


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="sleep got a dict"):
        sc.torch.sleep({})


def test_garbage_keeps_no_memory_from_moving():
    model = linears(2).to(DEVICE)
    gc.disable()
    try:
        (cycle := [model[0].weight.untyped_storage()]).append(cycle)
        del cycle
        with sc.torch.sleep(model) as asleep:
            assert asleep.host_nbytes == sum(each.nbytes for each in model.parameters())
    finally:
        gc.enable()
