"""`streamcopy.torch.sleep`, and `wake`."""

import copy
import pickle
import weakref

import pytest

import streamcopy as sc
from support import simulator
from support.libraries import library
from support.models import DEVICE, STREAMS, Model, assert_same, nn, settle, stalled, tokens, torch

pytestmark = pytest.mark.filterwarnings("error:.*stay on the GPU")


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


USES = {
    "forward": lambda model, _: model(tokens()),
    "a step": lambda _, optimizer: optimizer.step(),
    "a sum": lambda model, _: model.head.weight.sum(),
    "a write": lambda model, _: model.head.weight.data.zero_(),
    "a gradient": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1),
    "the optimizer's state": lambda model, each: each.state[model.head.weight]["exp_avg"] + 1,
    "a keyword": lambda model, _: torch.add(torch.zeros(1), other=model.head.weight),
    "a list": lambda model, _: torch.cat([model.head.weight]),
    "state_dict": lambda model, _: model.state_dict(),
    "an address": lambda model, _: model.head.weight.data_ptr(),
    "a move": lambda model, _: model.cpu(),
    "a copy": lambda model, _: copy.deepcopy(model),
    "pickling": lambda model, _: pickle.dumps(model),
    "streamcopy": lambda model, _: sc.to_host(model.head.weight),
    "another sleep": lambda model, _: sc.torch.sleep(model),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_using_a_sleeping_tensor_raises_and_changes_nothing(use):
    both = training()
    with sc.torch.sleep(*both), pytest.raises((RuntimeError, ValueError, TypeError)) as caught:
        use(*both)
    assert "wake()" in str(caught.value)
    assert_same(all_of(*both), all_of(*training()))


def test_an_earlier_graph_raises_too():
    layer = nn.BatchNorm1d(8).to(DEVICE)
    loss = layer(torch.rand(2, 8, device=DEVICE, requires_grad=True)).sum()
    with sc.torch.sleep(layer), pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_code_that_gets_past_the_class_finds_no_elements():
    layer = nn.Linear(8, 8).to(DEVICE)
    with sc.torch.sleep(layer), torch._C.DisableTorchFunctionSubclass():
        assert layer.weight.shape == (0,)


def test_an_optimizer_may_sleep_alone():
    model, optimizer = training()
    with sc.torch.sleep(optimizer):
        model(tokens()).sum().backward()
        optimizer.zero_grad()
        with pytest.raises(RuntimeError, match="asleep"):
            optimizer.step()
    assert {int(each["step"]) for each in optimizer.state.values()} == {1}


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
        assert "of shape (4, 3, 3, 3)" in repr(model.weight)
        with pytest.raises(RuntimeError, match="asleep"):
            model.both + 1
    torch.testing.assert_close(parts(model), parts(make()), rtol=0, atol=0, check_stride=True)
    with torch.inference_mode():
        assert model.cache[0][1:].fill_(7).tolist() == [7, 7]
    assert model.cache[0][1:].sum() == 14
    assert model.tail.data_ptr() == model.flat[5:].data_ptr()


def test_memory_that_another_tensor_shares_stays_and_stays_shared():
    model, _ = training()
    alias = model.head.weight.detach()
    with pytest.warns(UserWarning, match="6400 bytes stay on the GPU"):
        asleep = sc.torch.sleep(model)
    alias.fill_(7)
    asleep.wake()
    assert model.head.weight.data_ptr() == alias.data_ptr()
    assert model.head.weight.unique().tolist() == [7]


def test_a_sparse_tensor_stays_with_a_warning():
    model = nn.Embedding(4, 4, sparse=True).to(DEVICE)
    model(torch.tensor([1], device=DEVICE)).sum().backward()
    with pytest.warns(UserWarning, match="1 tensors stay"), sc.torch.sleep(model):
        assert model.weight.grad.to_dense().sum() == 4


@pytest.mark.simulator
def test_without_room_on_the_host_it_raises_and_can_be_tried_again(settled):
    both = training(2, 512)
    sc.trim()
    with simulator.knobs(pinned_limit=simulator.knob("pinned_bytes")), pytest.raises(MemoryError):
        sc.torch.sleep(*both)
    sc.torch.sleep(*both).wake()
    assert_same(all_of(*both), all_of(*training(2, 512)))


def test_without_room_on_the_device_wake_raises_and_can_be_tried_again(monkeypatch):
    asleep, made, allocate = sc.torch.sleep(*(both := training())), [], torch.UntypedStorage

    def a_few(*arguments, **options):
        if len(made) == 5:
            raise torch.OutOfMemoryError
        made.append(weakref.ref(storage := allocate(*arguments, **options)))
        return storage

    with monkeypatch.context() as patch:
        patch.setattr(torch, "UntypedStorage", a_few)
        with pytest.raises(torch.OutOfMemoryError) as _caught:
            asleep.wake()
    assert [each() for each in made] == [None] * 5
    asleep.wake()
    assert_same(all_of(*both), all_of(*training()))


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="sleep got a dict"):
        sc.torch.sleep({})
