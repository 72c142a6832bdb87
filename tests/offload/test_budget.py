"""`offload(budget=...)`."""

import copy
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamcopy as sc
from support.basics import MIB
from support.models import (
    DEVICE,
    STREAMS,
    Model,
    assert_same,
    linears,
    nn,
    place_of,
    places_of,
    settle,
    stalled,
    tokens,
    torch,
    twins,
)

pytestmark = pytest.mark.usefixtures("without_gradients")
LAYER = 2 * 256 * 256


def twelve():
    return linears(12, lambda *sizes: nn.Linear(*sizes, bias=False), 256).bfloat16()


def x():
    return torch.rand(3, 256, generator=torch.Generator().manual_seed(0)).to(DEVICE).bfloat16()


def numbers_in(offloaded):
    """As they are, compressed from and to, on the host from and to, and for slots."""
    return [int(each.replace(",", "")) for each in re.findall(r"\d[\d,]*", repr(offloaded))[:6]]


def on_the_gpu(offloaded):
    plain, _, compressed, _, _, slots = numbers_in(offloaded)
    return plain + compressed + slots


def least_for(model, **options):
    with pytest.raises(ValueError, match="budget is 1 bytes, but") as raised:
        sc.torch.offload(model, budget=1, **options)
    return int(re.search(r"at least (\d+)", str(raised.value))[1])


@given(
    sizes=st.lists(st.integers(1, 500), min_size=1, max_size=40),
    shares=st.lists(st.sampled_from([0.69, 0.72, 0.85, 1]), min_size=40, max_size=40),
    tables=st.integers(0, 2),
    ahead=st.integers(0, 3),
    spare=st.floats(0, 1),
)
def test_any_budget_from_the_least_up_is_kept_at_each_step(sizes, shares, tables, ahead, spare):
    plans = sc.torch._budget
    layers = [plans.Layer(each * MIB, i < tables, i % 7 != 6) for i, each in enumerate(sizes)]
    least = plans.Budget(0, MIB, layers, ahead).least()
    nbytes = least + int(spare * (MIB + sum(sizes) * MIB - least))

    def move(layer, place):
        assert sum(each.gpu_nbytes for each in layers) <= nbytes + max(sizes) * MIB
        share = shares[layers.index(layer)]
        layer.place = place if share < 1 else "host"
        layer.gpu_nbytes = int(layer.nbytes * share) * (layer.place == "device")

    plans.Budget(nbytes, MIB, layers, ahead).spend(move)
    leaving = [each for each in layers if each.place]
    slot = max((each.nbytes for each in leaving if not each.is_table), default=0)
    used = sum(each.gpu_nbytes if each.place else each.nbytes for each in layers)
    assert MIB + used + plans.count_slots(leaving, ahead) * slot <= nbytes


def test_a_model_that_fits_stays_as_it_is():
    model, resident, offloaded = twins(twelve, budget="1.5MiB")
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    assert not any("forward" in vars(each) for each in model.modules())
    assert numbers_in(offloaded) == [12 * LAYER, 0, 0, 0, 0, 0]
    assert_same(model(x()), resident(x()))
    offloaded.close()
    assert model[0].weight.device.type == "cpu"


def test_no_more_layers_are_compressed_than_it_takes_and_none_crosses_the_link():
    model, resident, offloaded = twins(twelve, budget=11.6 * LAYER)
    assert places_of(model).count("device") == 6
    assert places_of(model)[:6].count("device") == 3
    assert 11.1 * LAYER < on_the_gpu(offloaded) <= 11.6 * LAYER
    assert_same([model(x()), model(x())], [resident(x())] * 2)
    assert (offloaded.host_nbytes, repr(offloaded)[-14:]) == (0, "0.0 ms a pass>")


@pytest.mark.parametrize("which", STREAMS[:3])
def test_the_rest_goes_to_the_host(which, upload_stream):
    model, resident, offloaded = twins(twelve, budget=7 * LAYER)
    assert [places_of(model).count(each) for each in ("device", "host")] == [6, 6]
    expected = resident(x())
    with stalled(which, upload_stream):
        found = [model(x()), model(x())]
    assert_same(found, [expected] * 2)
    assert 6 * LAYER < on_the_gpu(offloaded) <= 7 * LAYER
    assert numbers_in(offloaded)[3:] == [6 * LAYER, 6 * LAYER, 2 * LAYER]


@pytest.mark.parametrize("why", ["compress=False", "float16"])
def test_what_is_not_compressed_is_split(why):
    make, compress = (twelve, False) if "False" in why else (lambda: twelve().half(), "auto")
    model, _, _ = twins(make, budget=8.5 * LAYER, compress=compress)
    assert [places_of(model).count(each) for each in ("GPU", "host")] == [6, 6]


def test_too_small_a_budget_names_the_least_and_moves_nothing():
    model = twelve()
    addresses = [each.data_ptr() for each in model.parameters()]
    least = least_for(model)
    assert 2 * LAYER < least < 2.5 * LAYER
    with pytest.raises(ValueError, match=f"at least {least} "):
        sc.torch.offload(model, budget=least - 1)
    assert [each.data_ptr() for each in model.parameters()] == addresses
    expected = copy.deepcopy(model).to(DEVICE)(x())
    assert on_the_gpu(sc.torch.offload(model, budget=least)) <= least
    assert_same(model(x()), expected)


def test_an_untied_table_leaves_before_a_layer_does():
    def make():
        return nn.ModuleDict({"table": nn.Embedding(2048, 256).bfloat16(), "layers": twelve()})

    model, resident, _ = twins(make, budget=11.6 * LAYER)
    assert (place_of(model.table.weight), {*places_of(model.layers)}) == ("host", {"GPU", "device"})
    assert_same(*(each.layers(each.table(tokens())) for each in (model, resident)))


class Doubling(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(2)
        return super().forward(x)


def test_a_layer_that_is_compressed_on_the_gpu_may_be_used_and_written():
    def make():
        model = twelve()
        model[0] = Doubling(256, 256, bias=False).bfloat16()
        return model

    model, resident, offloaded = twins(make, budget=11.6 * LAYER)
    assert places_of([model[0], model[6]]) == ["device"] * 2
    for each in model, resident:
        each(x())
        each[6].weight.add_(1)
    assert_same(model(x()), resident(x()))
    offloaded.close()
    assert_same(model.state_dict(), resident.state_dict())


def test_it_sleeps_and_is_offloaded_again(settled):
    model, resident, offloaded = twins(twelve, budget=11.6 * LAYER)
    places = places_of(model)
    with sc.torch.sleep(model, ignore_graphs=True):
        assert on_the_gpu(offloaded) == 0
    assert_same(model(x()), resident(x()))
    assert places_of(model) == places
    assert on_the_gpu(sc.torch.offload(model, budget=4 * LAYER)) <= 4 * LAYER
    assert_same(model(x()), resident(x()))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"budget": "1GiB", "resident": 2}, ValueError, "pass one of the two"),
        ({"budget": "20GB"}, ValueError, "budget is '20GB', which is not a size"),
        ({"budget": -1}, ValueError, "budget is -1"),
        ({"budget": float("nan")}, ValueError, "budget is nan"),
        ({"budget": True}, TypeError, "budget is True"),
        ({"budget": {0: "1GiB"}}, TypeError, "pass a number of bytes"),
        ({"budget": 1, "module": nn.Sequential(nn.LazyLinear(2))}, ValueError, "lazy layers"),
    ],
)
def test_bad_arguments_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        sc.torch.offload(**{"module": Model()} | options)


@pytest.mark.parametrize("budget", ["22.3GiB", " 1 gib ", 2e9, 1 << 30])
def test_a_budget_may_be_written_in_the_usual_ways(budget):
    assert sc.torch.offload(Model(), budget=budget).nbytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0.9, 0.8, 0.5, 0.25])
def test_the_device_memory_really_stays_within_it(share, monkeypatch):
    def in_use():
        settle()
        return torch.cuda.memory_allocated() + sc.stats().device_in_use - before

    def noting(*arguments):
        taken = take(*arguments)
        peaks.append(torch.cuda.memory_allocated() + sc.stats().device_in_use - before)
        return taken

    model, layer, before = linears(32, width=2048).bfloat16(), 8 * MIB, 0
    inputs = torch.rand(2, 2048, device="cuda").bfloat16()
    expected = copy.deepcopy(model).cuda()(inputs)
    before, peaks, take = in_use(), [], sc.torch._values.Values.take
    monkeypatch.setattr(sc.torch._values.Values, "take", noting)
    offloaded = sc.torch.offload(model, budget=(budget := share * 32 * layer))
    assert_same([model(inputs) for _ in range(3)], [expected] * 3)
    assert budget - 3 * layer < in_use() <= budget
    assert max(peaks) <= budget + 2 * layer
    assert (offloaded.host_nbytes == 0) == (share > 0.75)
