"""Forward passes with offloaded weights, and training steps with offloaded activations."""

from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec

import pytest

import streamcopy as sc
from contenders import peer
from streamcopy._tools.bench.method import BEST_PEER, LIMIT, OURS, Target, Trial, Workload
from transformer import by_hand, inputs, transformer

LAYERS = 40


def bits(tensor):
    return tensor.detach().view(peer("PyTorch").torch.int16).cpu().numpy()


def by_diffusers(model):
    from diffusers.hooks import apply_group_offloading

    options = {"num_blocks_per_group": 1, "use_stream": True, "record_stream": True}
    apply_group_offloading(model.cpu(), "cuda", **options)
    return model


def test_a_forward_pass(trained, race, note):
    """The limit is the resident model."""
    torch, make = peer("PyTorch").torch, partial(transformer, LAYERS, trained)
    ways = {OURS: make(), "by hand": by_hand(make())}
    if find_spec("diffusers"):
        ways["diffusers"] = by_diffusers(make())
    else:
        note("An offloaded forward pass has another peer with diffusers.")
    ways[LIMIT] = make()
    with sc.torch.offload(ways[OURS]) as offloaded:
        for bound, x, target in (
            ("the link", inputs(1, 256), Target(BEST_PEER, 1.25)),
            ("compute", inputs(24, 1024), Target(LIMIT, 1 / 1.05)),
        ):
            with torch.no_grad():
                expected = bits(ways[LIMIT](x))
            trials = {
                name: Trial(partial(each, x), torch.cuda.synchronize, bits, expected, torch.no_grad)
                for name, each in ways.items()
            }
            name = f"a 4 GB forward pass, bound by {bound}"
            race(Workload(name, offloaded.nbytes, trials.copy, target, calls=2))


@pytest.mark.parametrize("model", ["wide layers", "a transformer"])
def test_a_training_step(model, trained, race):
    """Every other layer is offloaded. The link has the time for that only with the wide ones."""
    torch = peer("PyTorch").torch
    nn, options = torch.nn, {"device": "cuda", "dtype": torch.bfloat16}
    if model == "wide layers":
        layers = [nn.Sequential(nn.ReLU(), nn.Linear(8192, 8192, **options)) for _ in range(24)]
        x = torch.randn(4096, 8192, **options)
    else:
        layers, x = transformer(12, trained).layers, inputs(32, 128)
    parameters = [*nn.ModuleList(layers).parameters()]

    def step(around):
        hidden = x
        for i, each in enumerate(layers):
            with around() if i % 2 else nullcontext():
                hidden = each(hidden)
        return torch.autograd.grad(hidden, parameters, x)[0]

    ways = {
        OURS: sc.torch.offload_activations,
        "save_on_cpu": partial(torch.autograd.graph.save_on_cpu, pin_memory=True),
        LIMIT: nullcontext,
    }
    # The other attention kernels' backward passes may give other bits each time.
    exact = partial(nn.attention.sdpa_kernel, nn.attention.SDPBackend.MATH)
    with exact():
        expected = bits(step(nullcontext))
    trials = {
        name: Trial(partial(step, each), torch.cuda.synchronize, bits, expected, exact)
        for name, each in ways.items()
    }
    name = f"a step of {model}, with half of the activations offloaded"
    further = [Target(LIMIT, 1 / 1.1)] * (model == "wide layers")
    race(Workload(name, 0, trials.copy, Target("save_on_cpu", 1), calls=2), *further)
