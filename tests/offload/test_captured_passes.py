"""A pass of an offloaded model in a CUDA graph."""

import threading

import pytest

import streamcopy as sc
from streamcopy.testing import capture
from support.basics import stalled_until_blocked
from support.libraries import library
from support.models import assert_same, linears, nn, places_of, rows, settle, torch, twins

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_gradients")]
OPTIONS = {
    "raw": {"compress": False},
    "compressed": {"compress": True},
    "a budget": {"budget": 460_000},
    "none ahead": {"compress": True, "ahead": 0},
}
each_way = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def nine(kind=nn.Linear):
    return lambda: linears(9, kind)


def graphed(function, x):
    """A function that replays it."""
    x = x.clone()
    function(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function(x)

    def replay(given):
        x.copy_(given)
        graph.replay()
        return result.clone()

    return replay


@each_way
def test_replays_and_ordinary_passes_take_turns(options):
    model, resident, _ = twins(nine(), **options)
    places, whole, part = places_of(model), graphed(model, rows()), graphed(model[3], rows())
    for seed in range(3):
        x = rows(seed)
        found = [whole(x), whole(x), model(x), part(x), model(x), whole(x)]
        assert_same(found, [*[resident(x)] * 3, resident[3](x), *[resident(x)] * 2])
    assert places_of(model) == places


@each_way
@pytest.mark.parametrize("first", ["replay", "pass"])
def test_they_wait_for_each_other_on_any_streams(first, options):
    model, resident, _ = twins(nine(), **options)
    calls, side, x = [graphed(model, rows()), model], torch.cuda.Stream(), rows(1)
    calls, expected = calls if first == "replay" else calls[::-1], resident(x)
    with torch.cuda.stream(side):
        for each in calls:
            each(x)
    settle()
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        found = [calls[0](x)]
    found += [calls[1](x) for _ in range(30)]
    settle()
    assert_same(found, [expected] * 31)


def test_a_replay_waits_for_an_upload_that_is_under_way(upload_stream):
    model, resident, _ = twins(lambda: linears(4), compress=True)
    replay, x = graphed(model, rows()), rows(1)
    expected = resident(x)
    model[2](x)
    settle()
    with stalled_until_blocked(upload_stream):
        model.forward.slots.begin_pass()
        model.forward.slots._slots[0].weights = model.forward.slots._slots[1].weights = None
        model.forward.slots.begin_pass()
        found = replay(x)
        assert not torch.cuda.current_stream().query()
    assert_same(found, expected)


def test_a_replay_between_two_layers_of_a_pass():
    model, resident, _ = twins(nine(), compress=False)
    replay = graphed(model, rows())
    model[4].register_forward_hook(lambda _, __, y: y + replay(y))
    other = twins(nine())[1]
    resident[4].register_forward_hook(lambda _, __, y: y + other(y))
    assert_same(model(rows()), resident(rows()))


class Counting(nn.Linear):
    counts = True

    def forward(self, x):
        if self.counts:
            self.weight.data.mul_(0.5)
        return super().forward(x)


def test_a_raw_weight_may_be_written_in_a_replay_and_between_two():
    model, resident, _ = twins(nine(Counting), compress=False)
    replays = [graphed(each, rows()) for each in (model, resident)]
    for _ in range(3):
        assert_same(*(each(rows()) for each in replays))
        for each in model, resident:
            each[2].weight.add_(0.01)
    assert_same(model.state_dict(), resident.state_dict())


def test_a_write_to_a_compressed_weight_in_a_replay_is_an_error(monkeypatch):
    monkeypatch.setattr(Counting, "counts", False)
    model, resident, _ = twins(nine(Counting), compress=True)
    model(x := rows())
    model[3].counts = True
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(x)
    model[3].counts = False
    graph.replay()
    with pytest.raises(RuntimeError, match="could not keep that change; pass compress=False"):
        model(x)
    with pytest.raises(RuntimeError, match="capture it again"):
        graph.replay()
    assert_same(model(x), resident(x))


EVENTS = {
    "a use": lambda model, _: model[1].weight.add_(1),
    "new data": lambda model, _: setattr(model[1].weight, "data", torch.rand(136, 136).cuda()),
    "close": lambda _, offloaded: offloaded.close(),
    "offload": lambda model, _: sc.torch.offload(model),
    "sleep": lambda model, _: sc.torch.sleep(model, ignore_graphs=True).wake(),
}


@pytest.mark.parametrize("event", EVENTS.values(), ids=EVENTS)
def test_a_graph_is_refused_once_its_weights_have_moved(event):
    model, _, offloaded = twins(nine(), compress=True)
    replay = graphed(model, rows())
    event(model, offloaded)
    with pytest.raises(RuntimeError, match=r"has moved offloaded weights .* capture it again"):
        replay(rows())


class Odd(nn.Linear):
    habit = None

    def forward(self, x):
        if self.habit == "a stream":
            torch.cuda.current_stream()
        self.kept = self.weight[0] if self.habit == "a view" else None
        return super().forward(x)


@pytest.mark.parametrize(
    ("habit", "text"),
    [
        ("a stream", "uses a stream"),
        ("a view", "hands out a view"),
        ("gradients", r"under torch\.no_grad"),
        ("a use", "run one pass just before"),
    ],
)
def test_what_cannot_be_captured_says_why_and_the_model_goes_on(habit, text):
    model, resident, _ = twins(nine(Odd), compress=True)
    model(x := rows())
    model[2].habit = habit
    if habit == "a use":
        model[2].weight.sum()
    raises = pytest.raises(RuntimeError, match=text)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), torch.set_grad_enabled("grad" in habit), raises:
        model(x + 0)
    model[2].habit = None
    assert_same(model(x), resident(x))


def test_a_capture_that_is_not_pytorchs_is_refused():
    model, _, _ = twins(nine())
    model(x := rows())
    raises = pytest.raises(RuntimeError, match=r"capture it with torch\.cuda\.graph")
    with torch.cuda.stream(side := torch.cuda.Stream()), capture(side, "relaxed"), raises:
        model(x)


@each_way
def test_another_thread_may_run_it_during_a_capture(options):
    model, resident, _ = twins(nine(), **options)
    x, found, side = rows(), [], torch.cuda.Stream()

    def run():
        with torch.no_grad(), torch.cuda.stream(side):
            found.append(model(x))

    def on_a_thread(*_):
        if torch.cuda.is_current_stream_capturing():
            (thread := threading.Thread(target=run)).start()
            thread.join(60)

    run()
    settle()
    model[4].register_forward_hook(on_a_thread)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        found.append(model(x))
    graph.replay()
    settle()
    assert_same(found, [resident(x)] * 3)


@pytest.mark.parametrize("share", [0.95, 0.4])
def test_a_llama_with_layers_of_several_chunks(share):
    transformers = library("transformers")
    sizes = {"hidden_size": 1024, "intermediate_size": 5632, "num_attention_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=12, vocab_size=99)

    def make():
        with torch.device("cuda"):
            return transformers.LlamaModel(config).bfloat16()

    model, resident, _ = twins(make, budget=share * 12 * 43e6)
    words, mask = torch.randint(99, (2, 1, 8), device="cuda"), torch.zeros(1, 1, 8, 8).cuda()
    options = {"attention_mask": mask.bfloat16(), "use_cache": False}
    replay = graphed(lambda x: model(x, **options)[0], words[0])
    assert_same(replay(words[1]), resident(words[1], **options)[0])
