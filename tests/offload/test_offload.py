"""`streamcopy.torch.offload` gives a resident model's results, bit for bit."""

import copy
import gc
import inspect
import itertools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamcopy as sc
from support import simulator
from support.basics import run_script
from support.libraries import library
from support.models import (
    DEVICE,
    STREAMS,
    Block,
    Model,
    are_away,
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

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.mark.parametrize("which", STREAMS[:3])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("ahead", [0, 1, 2, 9])
def test_each_pass_is_right_whichever_stream_is_late(ahead, compress, which, upload_stream):
    model, resident, offloaded = twins(
        lambda: Model(4, 128).bfloat16(), ahead=ahead, compress=compress
    )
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


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [4, 2, 0, 3], [3, 1], [0, 1, 2, 1, 4]])
def test_it_learns_the_order_and_uploads_each_layer_ahead(order, compress, uploads):
    def note(*_):
        ahead.append([i for i, each in enumerate(layers) if each.filled and each.filled.has(each)])

    model, _, _ = twins(lambda: Model(5, 96), compress=compress)
    layers, ahead = [each.forward.weights for each in model.blocks], []
    for each in model.blocks:
        each.up.register_forward_pre_hook(note)
    for _ in range(3):
        ahead.clear()
        uploads.clear()
        model(tokens(), order)
    assert ahead[:-1] == [*map(sorted, itertools.pairwise(order))]
    assert len(uploads) <= len(order)


@pytest.mark.parametrize("compress", [False, True])
def test_the_layers_take_turns_in_slots_and_each_keeps_its_addresses(compress):
    model, _, _ = twins(lambda: linears(7, Spy), ahead=2, compress=compress)
    for order in range(7), range(7), [6, 3, 0, 1], range(7):
        for each in order:
            model[each](rows())
        model(rows())
    assert [len(each.addresses) for each in model] == [1] * 7
    assert len(addresses := set.union(*(each.addresses for each in model))) == 3
    assert {each % 256 for each in addresses} == {0}


class Spy(nn.Linear):
    addresses = frozenset()

    def forward(self, x):
        self.addresses = {*self.addresses, self.weight.data_ptr()}
        return super().forward(x)


def test_each_layer_leaves_its_old_memory_before_the_next_is_moved(monkeypatch):
    model, alive, kind = Model().to(DEVICE), [], sc.torch._values.Values
    watches, take = [weakref.ref(e.up.weight.untyped_storage()) for e in model.blocks], kind.take

    def counting(*arguments):
        alive.append(sum(each() is not None for each in watches))
        return take(*arguments)

    monkeypatch.setattr(kind, "take", counting)
    sc.torch.offload(model)
    assert alive == [5, 4, 3, 2, 1]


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
        model.half().float()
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
    assert are_away([model[0], model[2]]) == [True] * 2
    assert (place_of(model[1].weight.a), place_of(model[1].weight.b)) == ("host", "host")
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
    assert [each.a.tolist() for each in model.state_dict().values()] == [[2] * 4] * 3


def test_a_forward_that_raises_leaves_it_usable():
    model, resident, _ = twins()
    hook = model.blocks[2].up.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(tokens())
    hook.remove()
    assert_same(model(tokens()), resident(tokens()))
    assert are_away(model.blocks) == [True] * 5


def test_a_weight_describes_itself_and_stays_compressed(uploads):
    model, _, _ = twins(linears, compress=True)
    weight = model[0].weight
    assert (weight.shape, weight.size(1), weight.numel(), len(weight)) == (
        (136, 136),
        136,
        18496,
        136,
    )
    assert (weight.dtype, weight.device.type, weight.grad) == (torch.float32, DEVICE, None)
    assert isinstance(weight, nn.Parameter)
    assert type(type(weight)(torch.ones(1))) is nn.Parameter
    assert not model.requires_grad_(False)[1].weight.requires_grad
    assert model.to(DEVICE).float() is model
    assert [*inspect.signature(model.forward).parameters] == ["input"]
    assert (uploads, places_of(model)) == ([], ["stash"] * 4)


def test_a_parameter_that_is_a_tiny_share_of_its_layer_stays():
    model, _, offloaded = twins(lambda: nn.Sequential(nn.Linear(8191, 1), nn.Linear(9000, 1)))
    assert [place_of(each.bias) for each in model] == ["host", "GPU"]
    assert offloaded.nbytes == 4 * (8192 + 9000)


def test_what_does_not_shrink_is_not_compressed():
    model, _, offloaded = twins(lambda: linears(2, width=256).half(), compress=True)
    assert places_of(model) == ["host"] * 2
    assert offloaded.nbytes == 2 * 257 * 256 * 2


def test_close_gives_an_ordinary_module_back_where_it_was(settled):
    sc.configure(pinned_cache=0)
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
    model, _, offloaded = twins(linears)
    offloaded.close()
    watch = weakref.ref(model[0].weight)
    del model[0].weight
    settle()
    assert watch() is None


@pytest.mark.parametrize("compress", [False, True])
def test_a_dropped_model_gives_its_memory_back(compress, settled):
    sc.trim()
    before = sc.stats().pinned_bytes
    model = twins(lambda: linears(2, width=800), compress=compress)[0]
    assert sc.stats().pinned_bytes > before
    del model
    settle()
    sc.trim()
    assert sc.stats().pinned_bytes <= before


@pytest.mark.parametrize("closes", [0, 1])
def test_offloading_again_applies_the_new_options_and_either_handle_closes(closes):
    model, resident, first = twins(linears, compress=False)
    second = sc.torch.offload(model, compress=True, resident=1)
    assert places_of(model) == ["GPU", "stash", "stash", "stash"]
    assert first.nbytes == second.nbytes == 3 * 137 * 136 * 4
    assert_same(model(rows()), resident(rows()))
    [first, second][closes].close()
    assert {(type(each), each.device.type) for each in model.parameters()} == {
        (nn.Parameter, "cpu")
    }
    [second, first][closes].close()
    assert_same(model.state_dict(), resident.state_dict())


def test_a_part_of_an_offloaded_model_and_the_whole_may_be_offloaded_in_turn():
    model, resident, whole = twins(lambda: nn.Sequential(linears(2), linears(2)))
    with sc.torch.offload(model[1], compress=True):
        assert_same(model(rows()), resident(rows()))
    assert places_of([*model[0], *model[1]]) == ["host", "host", "GPU", "GPU"]
    assert_same(model(rows()), resident(rows()))
    sc.torch.offload(model[1])
    sc.torch.offload(model)
    assert_same(model(rows()), resident(rows()))
    whole.close()
    assert_same(model.state_dict(), resident.state_dict())


def test_lazy_layers_leave_the_gpu_once_they_have_weights():
    def run(model):
        torch.manual_seed(0)
        return [model(rows()) for _ in range(3)]

    def make():
        return nn.Sequential(nn.LazyLinear(8), Block(8), nn.ModuleDict(), nn.LazyLinear(4))

    model, resident = make(), make().to(DEVICE)
    del model[2], resident[2]
    resident[1].load_state_dict(model[1].state_dict())
    sc.torch.offload(model)
    assert_same(run(model), run(resident))
    assert are_away(model) == [True] * 3


def test_other_code_may_wrap_a_forward():
    model, resident, offloaded = twins(linears)
    ours = model[1].forward
    model[1].forward = lambda x: ours(x)
    assert_same(model(rows()), resident(rows()))
    offloaded.close()
    assert places_of(model) == ["GPU"] * 4
    assert_same(model.to(DEVICE)(rows()), resident(rows()))


def test_a_scripted_layer_works():
    def make():
        return nn.Sequential(*map(torch.jit.script, linears()))

    model, resident, _ = twins(make, compress=True)
    assert_same([model(rows()) for _ in range(3)], [resident(rows()) for _ in range(3)])
    assert places_of(model) == ["stash"] * 4


@pytest.mark.parametrize(("compress", "count"), [(False, 53), (True, 45)])
def test_a_layer_costs_exactly_this_many_python_calls(compress, count):
    """Their number does not depend on how many tensors the layer has."""

    def calls(model):
        seen, x = [], torch.rand(2, 96, device=DEVICE)
        for _ in range(2):
            model(x)
        gc.collect()
        sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code))
        model(x)
        sys.setprofile(None)
        return sum("/streamcopy/torch/" in e.co_filename and e.co_name[0] != "<" for e in seen)

    for make in lambda: nn.Sequential(nn.Linear(96, 192), nn.Linear(192, 96)), lambda: Block(96):
        few, many = [nn.Sequential(*(make() for _ in range(n))) for n in (4, 6)]
        for each in few, many:
            sc.torch.offload(each, layers=each, compress=compress)
        assert calls(many) - calls(few) == 2 * count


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


@pytest.mark.parametrize("compress", [False, True])
def test_without_room_on_the_device_it_raises_and_nothing_is_lost(compress, monkeypatch):
    def running_out(*arguments):
        if not (left := left_over.pop()):
            raise torch.OutOfMemoryError
        return left and device_bytes(*arguments)

    device_bytes, expected = sc.torch._devices.device_bytes, Model(2, 96).state_dict()
    for module in sc.torch._devices, sc.torch._slots, sc.torch._weights:
        monkeypatch.setattr(module, "device_bytes", running_out)
    for successes in range(7 if compress else 5):
        model, left_over = Model(2, 96), [False] + [True] * successes
        with pytest.raises(torch.OutOfMemoryError):
            sc.torch.offload(model, compress=compress)
        assert {(type(e), e.device.type) for e in model.parameters()} == {(nn.Parameter, "cpu")}
        assert not any("forward" in vars(each) for each in model.modules())
        assert_same(model.state_dict(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("mebibytes", [40, 100, 150])
def test_really_running_out_of_device_memory_leaves_the_model_as_it_was(mebibytes):
    script = f"""
        import torch
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(3)))
        x = torch.rand(4096)
        expected = model(x)
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction({mebibytes} * MIB / total)
        try:
            sc.torch.offload(model, ahead=2)
        except torch.OutOfMemoryError:
            print(torch.equal(model(x), expected), type(model[2].weight) is torch.nn.Parameter)
    """
    assert run_script(script) == "True True"


def test_a_model_on_several_gpus_is_refused():
    class Elsewhere(nn.Parameter):
        device = property(lambda self: torch.device("cuda", len(self) % 2))

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))
    for each in model:
        each.weight = Elsewhere(each.weight.data)
    with pytest.raises(ValueError, match="is on cuda:0 and cuda:1; offload each GPU's part"):
        sc.torch.offload(model)


@pytest.mark.parametrize("call", ["offload(model)", "sleep(model)", "offload_activations()"])
def test_the_host_stands_in_for_no_real_gpu(call):
    script = f"""
        import torch
        real = sc._system.driver()._replace(simulated=False)
        sc._system.driver, torch.cuda.is_available = lambda: real, lambda: False
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        try:
            sc.torch.{call}
        except RuntimeError as error:
            print(error)
    """
    assert "cannot use the GPU; install a build for CUDA" in run_script(script)


def test_without_the_kernels_a_write_is_kept_too():
    script = """
        from support.models import *
        class Counting(nn.Linear):
            def forward(self, x):
                return super().forward(x) + self.bias.data.add_(1)
        model, resident, _ = twins(lambda: linears(3, Counting), compress=True)
        with torch.no_grad():
            assert_same([model(rows()) for _ in "ab"], [resident(rows()) for _ in "ab"])
        print(*places_of(model))
    """
    found = run_script(
        script, STREAMCOPY_DRIVER="sim", STREAMCOPY_SIM_VERSION=12040, CUDA_VISIBLE_DEVICES=""
    )
    assert found == "host host host"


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
