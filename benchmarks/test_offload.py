"""Forward passes with offloaded weights, and training steps with offloaded activations."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest

import streamcopy as sc
from contenders import over_the_link, peer
from streamcopy._tools.bench.method import LIMIT, OURS, Trial
from targets import BEST_PEER, Benchmark, Target
from transformer import bits, by_hand, generating, inputs, transformer

LAYERS = 40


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
            race(Benchmark(name, offloaded.nbytes, trials.copy, target, calls=2))


def vit_large(transformers, torch):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    model = transformers.ViTModel(transformers.ViTConfig(**sizes, intermediate_size=4096))
    images = torch.rand(8, 3, 224, 224, dtype=torch.bfloat16)
    return model, lambda each: each(images).last_hidden_state


def t5_large(transformers, torch):
    sizes = {"d_model": 1024, "d_ff": 4096, "num_layers": 24, "num_heads": 16}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    words = torch.randint(1000, (4, 128))
    return transformers.T5ForConditionalGeneration(config), generating(8, input_ids=words)


def whisper_large(transformers, torch):
    sizes = {"layers": 32, "attention_heads": 20, "ffn_dim": 5120}
    sizes = {f"{part}coder_{name}": each for part in ("en", "de") for name, each in sizes.items()}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**sizes, d_model=1280)
    )
    return model, generating(8, input_features=torch.rand(1, 80, 3000, dtype=torch.bfloat16))


SHORT_LAYERS = {
    "ViT-L, batch 8": (vit_large, 1.25),
    "T5-large, 8 tokens": (t5_large, 1.3),
    "Whisper-large, 8 tokens": (whisper_large, 1.3),
}


@pytest.mark.parametrize("name", SHORT_LAYERS)
def test_a_model_of_short_layers(name, trained, race, note):
    """The limit is the resident model, or its layers' bytes over the link if those take longer."""
    torch, (make, factor) = peer("PyTorch").torch, SHORT_LAYERS[name]
    with torch.device("cuda"):
        resident, run = make(pytest.importorskip("transformers", reason="needs that"), torch)
    trained(each for each in resident.bfloat16().eval().parameters() if each.dim() == 2)
    with sc.torch.offload(model := copy.deepcopy(resident)), torch.no_grad():
        expected, crossing = bits(run(resident)), []
        hooks = [
            each.register_forward_hook(lambda *_, n=values.host_nbytes: crossing.append(n))
            for each in model.modules()
            if (values := getattr(getattr(each.forward, "weights", None), "values", None))
        ]
        run(model)
        for each in hooks:
            each.remove()
        ways = {OURS: model, "resident": resident}
        trials = {
            way: Trial(partial(run, each), torch.cuda.synchronize, bits, expected)
            for way, each in ways.items()
        }
        part = over_the_link(np.sum(crossing) // 32, upload=True)
        trials["the link"] = replace(part, call=lambda: [part.call() for _ in range(32)])
        seconds = {way: min(map(trials[way].run, [1, 1])) for way in ("resident", "the link")}
        note(f"{name}: " + ", ".join(f"{way} {s * 1e3:.1f} ms" for way, s in seconds.items()))
        trials = {OURS: trials[OURS], LIMIT: trials[max(seconds, key=seconds.get)]}
        target = Target(LIMIT, 1 / factor)
        race(Benchmark(f"{name}, offloaded", sum(crossing), trials.copy, target, calls=1))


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
    race(Benchmark(name, 0, trials.copy, Target("save_on_cpu", 1), calls=2), *further)
