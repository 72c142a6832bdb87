"""`streamcopy.torch.offload` gives a resident model's results, bit for bit."""

import copy
import inspect
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamcopy as sc
from support import simulator
from support.libraries import library
from support.models import (
    DEVICE,
    STREAMS,
    Block,
    Model,
    assert_same,
    nn,
    settle,
    stalled,
    tokens,
    torch,
)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def twins(make=Model, **options):
    """An offloaded model, a resident one, and the Offload."""
    torch.manual_seed(0)
    model = make().eval()
    resident = copy.deepcopy(model).to(DEVICE)
    return model, resident, sc.torch.offload(model, **options)


def are_away(modules):
    return ["kept on the host" in repr(next(each.parameters())) for each in modules]


@pytest.fixture
def restores(monkeypatch):
    """Each stash that is restored."""
    seen, restore = [], sc.Stash.restore
    monkeypatch.setattr(
        sc.Stash, "restore", lambda self, **o: seen.append(self) or restore(self, **o)
    )
    return seen


@pytest.mark.parametrize("which", STREAMS[:3])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("ahead", [0, 1, 2, 9])
def test_each_pass_is_right_whichever_stream_is_late(ahead, compress, which, upload_stream):
    model, resident, offloaded = twins(
        lambda: Model(4, 128).bfloat16(), ahead=ahead, compress=compress
    )
    if DEVICE == "cpu":  # A copy into pageable memory would be complete on return.
        for slot in offloaded._slots._slots:
            slot.bytes = sc.pinned_empty(len(slot.bytes), like="torch")
    with offloaded:
        assert (offloaded.host_nbytes < 0.8 * offloaded.nbytes) == compress
        inputs = [tokens(0), tokens(1)]
        expected = [*map(resident, inputs)]
        with stalled(which, upload_stream):
            found = [*map(model, inputs)]
        assert_same(found, expected)
        assert are_away(model.blocks) == [True] * 4


@pytest.mark.parametrize("ahead", [1, 2])
def test_layers_may_be_skipped_repeated_and_out_of_order(ahead):
    model, resident, _ = twins(ahead=ahead)
    for order in (
        [0, 1, 2, 3, 4],
        [4, 2, 0],
        [1, 1, 1, 3],
        [],
        [0, 1, 0, 2, 0, 3],
        [3],
        [0, 4, 4, 0],
    ):
        assert_same(model(tokens(), order), resident(tokens(), order))


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [4, 2, 0, 3], [1, 0, 2, 3, 0, 4], [0, 0, 1, 2]])
def test_it_learns_the_order_and_uploads_each_layer_ahead(order, restores):
    model, _, offloaded = twins()
    stashes = [each._stash for each in offloaded._layers.values()]
    for _ in range(3):
        restores.clear()
        model(tokens(), order)
    visits = [each for i, each in enumerate(order) if each != order[i - 1]]
    assert [*map(stashes.index, restores)] == [*visits[1:], visits[0]]


def test_the_layers_take_turns_in_fixed_slots():
    model, _, _ = twins(lambda: Model(7), ahead=2)
    addresses = set()
    for each in model.blocks:
        each.up.register_forward_hook(lambda up, *_: addresses.add(up.weight.data_ptr()))
    for _ in range(3):
        model(tokens())
    assert len(addresses) == 3
    assert {each % 256 for each in addresses} == {0} or DEVICE == "cpu"


def test_each_layer_leaves_its_old_memory_before_the_next_is_moved(monkeypatch):
    model, alive, stash = Model(), [], sc.stash
    watches = [weakref.ref(each.up.weight.untyped_storage()) for each in model.blocks]

    def counting(*arguments, **options):
        alive.append(sum(each() is not None for each in watches))
        return stash(*arguments, **options)

    monkeypatch.setattr(sc, "stash", counting)
    sc.torch.offload(model)
    assert alive == ([5, 4, 3, 2, 1] if DEVICE == "cpu" else [4, 3, 2, 1, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_the_gpu_never_has_the_whole_model(autocast):
    model = Model(16, 1024)
    settle()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with sc.torch.offload(model) as offloaded, torch.autocast("cuda", enabled=autocast):
        nbytes = offloaded.nbytes
        for _ in range(3):
            model(tokens())
        model.load_state_dict(model.state_dict())
    assert torch.cuda.max_memory_allocated() - before < nbytes / 2


def test_the_default_layers_and_the_resident_ones():
    def make():
        inner = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Sequential(Block(4), Block(4)))
        return nn.ModuleDict({"alone": nn.Linear(4, 4), "inner": inner})

    model, _, _ = twins(make)
    assert are_away([model.alone, model.inner[0], *model.inner[2]]) == [False, True, True, True]
    assert are_away(twins(lambda: Model(6), resident=2)[0].blocks) == [False, True, True] * 2
    model, resident, offloaded = twins(resident=99)
    assert offloaded.nbytes == 0
    assert_same(model(tokens()), resident(tokens()))


def test_layers_may_be_named_and_nested():
    model, resident = Model(), Model().to(DEVICE)
    first, second = model.blocks[:2]
    with sc.torch.offload(model, layers=[first.up, first, second.down, model]):
        assert are_away([first, first.up, second.down, second.up]) == [True] * 4
        for _ in range(2):
            assert_same(model(tokens()), resident(tokens()))
    assert_same(model.state_dict(), resident.state_dict())


def test_ties_hold_within_a_layer_and_across_layers():
    def make():
        model = Model()
        a, b, c = model.blocks[:3]
        a.norm.bias, b.up, c.down.bias = a.norm.weight, a.up, model.blocks[3].down.bias
        model.blocks.append(c)
        return model

    model, resident, offloaded = twins(make)
    a, b = model.blocks[:2]
    assert are_away([a.norm, a.up, b.down]) == [True, False, True]
    assert_same(model(tokens()), resident(tokens()))
    offloaded.close()
    assert (a.norm.bias is a.norm.weight, model.head.weight is model.embedding.weight) == (
        True,
        True,
    )


class Remembering(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.norm = write, nn.BatchNorm1d(4)
        self.register_buffer("memory", torch.zeros(1 << 16, 4))

    def forward(self, x):
        self.write(self.memory, x)
        return self.norm(x) + self.memory[:3]


WRITES = {
    "add_": lambda memory, x: memory[:3].add_(x),
    "data": lambda memory, x: memory.data[:3].add_(x),
    "new data": lambda memory, x: setattr(memory, "data", memory + x[0]),
    "another view": lambda memory, x: setattr(memory, "data", memory[1:]),
    "another dtype": lambda memory, x: setattr(memory, "data", memory.view(torch.int32)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_forward_may_change_its_buffers(write, mode):
    model, resident, offloaded = twins(lambda: nn.Sequential(*(Remembering(write) for _ in "abc")))
    assert offloaded.nbytes > 3 << 20
    for _ in range(3):
        x = torch.rand(3, 4, device=DEVICE)
        with mode():
            assert_same(model.train()(x), resident.train()(x))
    assert_same(model.state_dict(), resident.state_dict())


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        model, resident, offloaded = twins(lambda: nn.Sequential(Remembering(WRITES["add_"])))
        x = torch.rand(3, 4, device=DEVICE)
        for each in model, resident:
            each[0].norm.weight[1:].mul_(2)
        for _ in range(2):
            assert_same(model(x), resident(x))
        offloaded.close()
        assert_same(model.state_dict(), resident.state_dict())


def test_a_result_that_is_a_view_of_a_weight_stays_right():
    class Table(nn.Linear):
        def forward(self, found):
            return [*found, self.weight[1]]

    model, resident, _ = twins(lambda: nn.Sequential(*(Table(4, 4) for _ in range(5))))
    first = model([])
    assert_same([first, model([])], [resident([])] * 2)
    del first
    model[0]([])
    assert are_away(model[1:]) == [True] * 4


class Noted(nn.Parameter):
    pass


def test_tensor_subclasses_work():
    two = library("torch.testing._internal.two_tensor").TwoTensor

    def make():
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        model[0].weight = Noted(model[0].weight.data)
        model[1].weight = nn.Parameter(two(torch.rand(4, 4), torch.rand(4, 4)))
        return model

    model, resident, offloaded = twins(make)
    x = torch.rand(2, 4, device=DEVICE)
    assert are_away(model) == [True] * 3
    found, expected = model(x), resident(x)
    assert_same([found.a, found.b], [expected.a, expected.b])
    assert_same(model.state_dict()["1.weight"].b, resident[1].weight.b)
    offloaded.close()
    assert [type(each.weight) for each in model] == [Noted, two, nn.Parameter]
    assert_same(model[1].weight.a, resident[1].weight.a)


def test_a_forward_may_replace_what_a_subclass_wraps():
    two = library("torch.testing._internal.two_tensor").TwoTensor

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = nn.Parameter(two(*(torch.zeros(4, device=DEVICE) for _ in "ab")))

        def forward(self, x):
            self.count.a = self.count.a + x

    model = nn.ModuleList(Counting() for _ in range(3))
    sc.torch.offload(model)
    for each in [*model] * 2:
        each(1)
    assert are_away(model[:2]) == [True] * 2
    assert [each.a.tolist() for each in model.state_dict().values()] == [[2] * 4] * 3


def test_a_forward_that_raises_leaves_it_usable():
    model, resident, _ = twins()
    hook = model.blocks[2].up.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(tokens())
    hook.remove()
    assert_same(model(tokens()), resident(tokens()))
    assert are_away(model.blocks) == [True] * 5


def test_a_weight_may_be_used_outside_its_layer():
    class Peeking(Model):
        def forward(self, tokens):
            x = self.blocks[3].norm(self.embedding(tokens)) @ self.blocks[1].up.weight.detach().T
            return x, super().forward(tokens), self.blocks[0].forward(x[:, :32])

    model, resident, offloaded = twins(Peeking)
    stashes = [each._stash for each in offloaded._layers.values()]
    assert_same(model(tokens()), resident(tokens()))
    assert [each._stash for each in offloaded._layers.values()] == stashes
    assert_same(sc.to_host(model.blocks[2].up.weight), sc.to_host(resident.blocks[2].up.weight))


def test_a_weight_describes_itself_without_an_upload(restores):
    model, _, _ = twins()
    weight = model.blocks[0].up.weight
    assert (weight.shape, weight.size(1), weight.numel(), len(weight)) == ((64, 32), 32, 2048, 64)
    assert (weight.dtype, weight.device.type, weight.grad) == (torch.float32, DEVICE, None)
    assert isinstance(weight, nn.Parameter)
    assert type(type(weight)(torch.ones(1))) is nn.Parameter
    assert not model.requires_grad_(False).blocks[1].up.weight.requires_grad
    assert [*inspect.signature(model.forward).parameters] == ["tokens", "order"]
    assert restores == []


def test_state_dict_has_the_true_values_and_can_be_saved():
    safetensors = library("safetensors.torch")
    model, resident, _ = twins()
    model(tokens())
    state = model.blocks.state_dict()
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    for each in state, torch.load(file), safetensors.load(safetensors.save(state)):
        assert_same(each, resident.blocks.state_dict())
    assert_same(model(tokens()), resident(tokens()))


def test_a_state_dict_takes_the_stashes_place_while_it_lives():
    model, _, offloaded = twins()
    state = model.state_dict()
    model(tokens())
    assert not any(each.is_stashed for each in offloaded._layers.values())
    del state
    model(tokens())
    assert all(each.is_stashed for each in offloaded._layers.values())


def other_values():
    return {name: each.cpu() * 0.5 for name, each in Model().state_dict().items()}


def merge_a_lora(model):
    for each in model.blocks:
        each.up.weight.data += torch.ones(64, 2, device=DEVICE) @ torch.ones(2, 32, device=DEVICE)


def through_a_kept_state_dict(model):
    state = model.state_dict()
    model(tokens())
    model.blocks[1].up.weight.sum()
    state["blocks.1.up.weight"].zero_()
    model.blocks[2].up.weight.fill_(2)
    assert state["blocks.2.up.weight"].unique().tolist() == [2]


def through_a_kept_view(model):
    row = model.blocks[1].up.weight[3]
    model(tokens())
    row.fill_(7)


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(other_values()),
    "copy_tree": lambda model: sc.copy_tree(model.state_dict(), other_values()).wait(60),
    "by address": lambda model: sc.copy(model.blocks[0].norm.bias, torch.ones(32)).wait(60),
    "in place": lambda model: [each.mul_(0.5) for each in model.parameters()],
    "foreach": lambda model: torch._foreach_mul_([*model.parameters()], 0.5),
    "an item": lambda model: model.blocks[0].up.weight.__setitem__(0, 7),
    "a merged LoRA": merge_a_lora,
    "a kept state_dict": through_a_kept_state_dict,
    "a kept view": through_a_kept_view,
    "a wider dtype": lambda model: model.double(),
    "a move to where it is": lambda model: model.to(DEVICE),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect(change):
    model, resident, offloaded = twins()
    model(tokens())
    change(model)
    change(resident)
    for _ in range(2):
        assert_same(model(tokens()), resident(tokens()))
    assert are_away(model.blocks) == [True] * 5
    change(model)
    change(resident)
    offloaded.close()
    assert_same(model.state_dict(), resident.state_dict())


def test_close_gives_an_ordinary_module_back_where_it_was(settled):
    sc.trim()
    model, resident = Model(3, 512), Model(3, 512)
    parameters, before = [*model.parameters()], sc.stats().pinned_bytes
    with sc.torch.offload(model, compress=False) as offloaded:
        assert sc.stats().pinned_bytes - before >= offloaded.nbytes > 12 << 20
        model(tokens())
    offloaded.close()
    assert sc.stats().pinned_bytes - before <= 4 << 20
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert {(type(each), each.device.type, *vars(each)) for each in parameters} == {
        (nn.Parameter, "cpu")
    }
    assert not any("forward" in vars(each) for each in model.modules())
    with torch.enable_grad():
        for each in model, resident, copy.deepcopy(model):
            each(tokens().cpu()).sum().backward()
    assert_same(model.blocks[0].up.weight.grad, resident.blocks[0].up.weight.grad)


def test_a_closed_one_keeps_no_tensor():
    model, _, offloaded = twins(lambda: nn.Sequential(Remembering(WRITES["add_"])))
    offloaded.close()
    watch = weakref.ref(model[0].memory)
    del model[0].memory
    settle()
    assert watch() is None


def test_with_gradients_on_it_raises():
    model, _, _ = twins()
    for call in lambda: model(tokens()), lambda: model.blocks[0](torch.zeros(32)):
        with torch.enable_grad(), pytest.raises(RuntimeError, match=r"under torch.no_grad\(\)"):
            call()


def test_it_cannot_be_copied_or_offloaded_again():
    model, resident, _ = twins()
    with pytest.raises(TypeError, match="use its state_dict"):
        copy.deepcopy(model)
    for again in sc.torch.offload, sc.torch.sleep:
        with pytest.raises(ValueError, match="asleep or offloaded"):
            again(model)
    assert_same(model(tokens()), resident(tokens()))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"module": 3}, TypeError, "module is a int"),
        ({"module": nn.Linear(2, 2)}, ValueError, "this Linear has no layers"),
        ({"module": Model().to("meta")}, ValueError, "on the meta device"),
        ({"layers": [nn.Linear(2, 2)]}, ValueError, r"layers\[0\] is no part"),
        ({"ahead": -1}, ValueError, "ahead is -1"),
        ({"resident": 0.5}, TypeError, "resident is 0.5"),
        ({"compress": "yes"}, ValueError, "compress is 'yes'"),
    ],
)
def test_bad_arguments_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        sc.torch.offload(**{"module": Model()} | options)


@pytest.mark.simulator
def test_without_room_on_the_host_it_raises_and_nothing_is_lost(settled):
    model = Model(4, 512)
    sc.trim()
    limit = simulator.knob("pinned_bytes") + (14 << 20)
    with simulator.knobs(pinned_limit=limit), pytest.raises(MemoryError):
        sc.torch.offload(model, compress=False)
    assert are_away(model.blocks) == [False] * 4
    assert_same(model.state_dict(), Model(4, 512).state_dict())


def test_threads_and_their_streams_take_turns():
    model, resident, _ = twins()
    inputs = [*map(tokens, range(12))]
    settle()

    def run(each):
        stream = torch.cuda.Stream() if DEVICE == "cuda" else None
        with torch.no_grad(), torch.cuda.stream(stream):
            return model(each).cpu()

    with ThreadPoolExecutor(3) as pool:
        assert_same([*pool.map(run, inputs, timeout=120)], [*map(resident, inputs)])


@pytest.mark.gpu
def test_a_pass_on_another_stream_waits_for_the_last_one(upload_stream):
    model, resident, _ = twins()
    inputs, expected = tokens(), resident(tokens())
    with stalled("the current stream", upload_stream):
        first = model(inputs)
        with torch.cuda.stream(torch.cuda.Stream()):
            second = model(inputs)
    settle()
    assert_same([first, second], [expected] * 2)


def test_it_works_under_compile():
    model, resident, _ = twins()
    compiled = torch.compile(model, backend="aot_eager")
    for seed in range(2):
        assert_same(compiled(tokens(seed)), resident(tokens(seed)))
    assert are_away(model.blocks) == [True] * 5


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_pytorchs_own_layers_keep_their_kernels():
    def make():
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        parts = {
            "encoder": nn.TransformerEncoder(layer, 3),
            "lstm": nn.ModuleList([nn.LSTM(16, 8, 2)]),
        }
        return nn.ModuleDict(parts)

    def run(model):
        padding = torch.arange(5, device=DEVICE) >= torch.tensor([[3], [5]], device=DEVICE)
        return model.lstm[0](model.encoder(x, src_key_padding_mask=padding))

    model, resident, _ = twins(make)
    x = torch.rand(2, 5, 16, device=DEVICE)
    assert_same(run(model), run(resident))
    assert are_away([*model.encoder.layers, *model.lstm]) == [False, True, True, True]


@pytest.mark.parametrize("kind", ["Llama", "T5"])
def test_a_transformers_model_generates_and_saves_the_same(kind, tmp_path):
    transformers = library("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32} if kind == "Llama" else {"d_ff": 32, "num_decoder_layers": 3}
    config = getattr(transformers, f"{kind}Config")(**sizes, decoder_start_token_id=0)
    make = getattr(
        transformers, kind + ("ForCausalLM" if kind == "Llama" else "ForConditionalGeneration")
    )
    model, resident, _ = twins(lambda: make(config))
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    prompt = tokens(count=6)[None]
    assert_same(
        model.generate(prompt, **options).logits, resident.generate(prompt, **options).logits
    )
    model.save_pretrained(tmp_path)
    assert_same(make.from_pretrained(tmp_path).state_dict(), resident.state_dict())
