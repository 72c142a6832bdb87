"""Training over offloaded, frozen weights gives a resident run's gradients."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest

import streamcopy as sc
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

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="training needs PyTorch 2.8")
either_way = pytest.mark.parametrize("compress", [False, True], ids=["raw", "compressed"])
checkpoint = library("torch.utils.checkpoint").checkpoint


def directly(function, x):
    return function(x)


class Adapted(nn.Module):
    inside = staticmethod(directly)

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(136, 136).requires_grad_(False)
        self.a, self.b = nn.Parameter(torch.rand(136, 2) / 9), nn.Parameter(torch.rand(2, 136) / 9)

    def forward(self, x):
        return self.inside(lambda x: (self.base(x) + x @ self.a @ self.b).tanh() * 2, x)


class Tuned(nn.Module):
    around = staticmethod(directly)

    def __init__(self, count=3):
        super().__init__()
        self.layers = nn.ModuleList(Adapted() for _ in range(count))

    def forward(self, x):
        for each in self.layers:
            x = self.around(each, x)
        return x.float().square().sum()


def bases(model):
    return places_of(each.base for each in model.layers)


def gradients(model, context=nullcontext, steps=2):
    model.zero_grad()
    inputs = [rows(each).requires_grad_() for each in range(steps)]
    for each in inputs:
        with context():
            loss = model(each)
        loss.backward()
    return [each.grad for each in (*inputs, *model.parameters())]


def autocast():
    return torch.autocast(DEVICE, torch.bfloat16)


WAYS = {
    "plain": (None, None, nullcontext),
    "checkpoints": ("around", False, nullcontext),
    "reentrant checkpoints": ("around", True, nullcontext),
    "checkpoints inside": ("inside", False, nullcontext),
    "reentrant checkpoints inside": ("inside", True, nullcontext),
    "autocast": (None, None, autocast),
    "autocast and checkpoints": ("around", False, autocast),
    "autocast and checkpoints inside": ("inside", False, autocast),
    "offloaded activations": (None, None, lambda: sc.torch.offload_activations(min_bytes=0)),
}


@either_way
@pytest.mark.parametrize("way", WAYS)
def test_gradients_are_the_same_and_each_layer_is_uploaded_twice_at_most(
    way, compress, uploads, monkeypatch
):
    where, reentrant, context = WAYS[way]
    if where:
        function = staticmethod(partial(checkpoint, use_reentrant=reentrant))
        monkeypatch.setattr(Tuned if where == "around" else Adapted, where, function)
    model, resident, _ = twins(Tuned, compress=compress)
    assert_same(gradients(model, context), gradients(resident, context))
    assert bases(model) == ["stash" if compress else "host"] * 3
    assert {place_of(each.a) for each in model.layers} == {"GPU"}
    assert len(uploads) <= 13


@either_way
@pytest.mark.parametrize("which", STREAMS[1:3])
def test_the_backward_pass_waits_for_each_upload(which, compress, upload_stream):
    model, resident, _ = twins(Tuned, compress=compress)
    expected, x = gradients(resident, steps=1), rows().requires_grad_()
    loss = model(x)
    settle()
    with stalled(which, upload_stream):
        loss.backward()
    assert_same([each.grad for each in (x, *model.parameters())], expected)


@either_way
def test_weights_come_back_ahead_of_the_backward_pass(compress):
    def note(_):
        seen.append([i for i, each in enumerate(layers) if each.filled and each.filled.has(each)])

    model, seen = twins(lambda: Tuned(4), compress=compress)[0], []
    layers = [each.forward.weights for each in model.layers]
    for each in model.layers[1:]:
        each.register_forward_pre_hook(lambda _, given: given[0].register_hook(note) and None)
    gradients(model, steps=1)
    assert seen == [[2, 3], [1, 2], [0, 1]]


@either_way
def test_second_derivatives_and_a_second_backward_pass(compress):
    def run(model):
        x = rows().requires_grad_()
        (first,) = torch.autograd.grad(loss := model(x), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x, retain_graph=True), torch.autograd.grad(
            loss, x
        )

    assert_same(*map(run, twins(Tuned, compress=compress)[:2]))


def test_a_layer_may_take_gradients_through_itself_and_earlier_layers():
    class Inner(nn.Linear):
        def forward(self, x):
            y = super().forward(x).sin()
            return y + torch.autograd.grad(y.sum(), start, retain_graph=True)[0]

    start = rows().requires_grad_()
    model, resident, _ = twins(lambda: linears(3, Inner).requires_grad_(False), compress=True)
    assert_same(model(start), resident(start))


def test_convolutions_slices_and_a_weight_that_the_parent_uses():
    class Layer(nn.Conv1d):
        def forward(self, x):
            return super().forward(x) * self.weight[5:8, :, 0].T.unsqueeze(0)

    class Parent(nn.Sequential):
        def forward(self, x):
            return super().forward(x * self[0].bias[:, None]) * self[1].bias.mul(x[0, :, 0]).sum()

    def run(model):
        x = rows().T[None].requires_grad_()
        return torch.autograd.grad(model(x).sum(), x)

    model, resident, _ = twins(
        lambda: Parent(*(Layer(136, 136, 1) for _ in range(3))).requires_grad_(False)
    )
    for _ in range(2):
        assert_same(run(model), run(resident))


@pytest.mark.parametrize("event", ["close", "offload", "state_dict", "sleep", "another pass"])
def test_the_backward_pass_is_right_whatever_came_between(event):
    model, resident, offloaded = twins(lambda: Tuned().to(DEVICE), compress=True)
    expected, x = gradients(resident, steps=1), rows().requires_grad_()
    loss = model(x)
    kept = {
        "close": offloaded.close,
        "offload": partial(sc.torch.offload, model),
        "state_dict": model.state_dict,
        "sleep": lambda: sc.torch._forward.free_slots([model], True),
        "another pass": lambda: model(rows(5)),
    }[event]()
    loss.backward()
    del kept
    assert_same([each.grad for each in (x, *model.parameters())], expected)


@either_way
def test_a_change_before_the_backward_pass_is_seen_as_in_a_resident_model(compress):
    def run(model):
        loss = model(x := rows().requires_grad_())
        model.layers[1].base.weight.data.mul_(2)
        found = torch.autograd.grad(loss, x, retain_graph=True)
        model.layers[1].base.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        return found

    assert_same(*map(run, twins(Tuned, compress=compress)[:2]))


def test_a_change_under_autocasts_copy_is_an_error():
    model, _, _ = twins(Tuned)
    with autocast():
        loss = model(rows().requires_grad_())
    model.layers[1].base.weight.data[7, 7] += 1
    with pytest.raises(RuntimeError, match="did not keep autocast's copy"):
        loss.backward()


def test_an_activation_that_is_changed_in_place_is_still_an_error():
    class Careless(nn.Linear):
        def forward(self, x):
            return super().forward(x).exp().add_(1)

    model, _, _ = twins(lambda: linears(2, Careless).requires_grad_(False))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(rows().requires_grad_()).sum().backward()


def test_weights_that_need_a_gradient_stay_from_the_first_such_pass():
    def step(model):
        optimizer = torch.optim.AdamW([e for e in model.parameters() if e.requires_grad])
        for _ in range(2):
            model(tokens()).sum().backward()
            optimizer.step()
        return model.state_dict()

    model, resident, _ = twins(lambda: Model(3))
    calls, ours = [], model.blocks[0].forward
    model.blocks[0].forward = lambda x: calls.append(0) or ours(x)
    for each in model, resident:
        each.blocks[1].requires_grad_(False)
    assert places_of(model.blocks) == ["host"] * 3
    assert_same(step(model), step(resident))
    assert (places_of(model.blocks), len(calls)) == (["GPU", "host", "GPU"], 2)


def test_if_they_do_not_fit_the_error_names_them_and_the_model_stays():
    model, resident, _ = twins(lambda: linears(8), budget=300_000)
    text = r"weights 0\.weight, 0\.bias, .* and 12 more need a gradient.*no_grad.*freeze.*at least"
    with pytest.raises(torch.OutOfMemoryError, match=text):
        model(rows())
    assert "GPU" not in places_of(model)
    assert_same(model.requires_grad_(False)(rows()), resident(rows()).detach())


@pytest.mark.gpu
@pytest.mark.parametrize("context", [nullcontext, autocast])
def test_the_gpu_never_has_the_frozen_weights(context):
    model = linears(32, width=2048).requires_grad_(False)
    x = torch.rand(4, 2048, device="cuda", requires_grad=True)
    linears(1, width=2048).cuda()(x).sum().backward()
    with sc.torch.offload(model) as offloaded:
        settle()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with context():
            loss = model(x).sum()
        loss.backward()
        assert torch.cuda.max_memory_allocated() - before < offloaded.nbytes / 8


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_layers(backend):
    torch.compiler.reset()
    model, resident, _ = twins(Tuned, compress=True)
    for each in *model.layers, *resident.layers:
        each.compile(fullgraph=True, backend=backend)
    assert_same(gradients(model), gradients(resident))
    assert bases(model) == ["stash"] * 3


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("first", ["offload", "PEFT"])
def test_lora_with_peft_and_the_trainer(first, checkpoints, tmp_path):
    transformers, peft, _ = map(library, ("transformers", "peft", "accelerate"))
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=3, vocab_size=50, attn_implementation="eager"
    )
    base = transformers.LlamaForCausalLM(config)
    samples = [dict.fromkeys(["input_ids", "labels"], tokens(i, 8).cpu()) for i in range(8)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=checkpoints,
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
    )

    def train(place):
        model = copy.deepcopy(base)
        if first == "offload":
            place(model)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        if first == "PEFT":
            place(model)
        transformers.Trainer(model, arguments, train_dataset=samples).train()
        return places_of(each.mlp for each in model.base_model.model.model.layers), model

    (places, ours), (_, theirs) = train(sc.torch.offload), train(lambda each: each.to(DEVICE))
    assert places == ["host"] * 3
    assert_same(ours.state_dict(), theirs.state_dict())
    assert all(each.any() for name, each in ours.state_dict().items() if "lora_B" in name)
