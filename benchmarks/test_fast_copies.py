"""PyTorch's own calls, with `fast_copies` and without it."""

import os
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import streamcopy as sc
from contenders import over_the_link, peer
from streamcopy._tools.bench.method import LIMIT, OURS, Trial
from targets import Benchmark, Target

PYTORCH = "PyTorch"


def both(trial):
    return {OURS: replace(trial, scope=sc.torch.fast_copies), PYTORCH: trial}


def checksums(model):
    torch = peer(PYTORCH).torch
    return np.array([int(each.detach().view(torch.int32).sum()) for each in model.parameters()])


def take_checksums(model):
    """It leaves zeros, so that the next load has to bring the values again."""
    sums = checksums(model)
    for each in model.parameters():
        each.detach().zero_()
    return sums


def load_into(model, path):
    from safetensors.torch import load_file

    model.load_state_dict(load_file(path))
    return model


def llama():
    """It has 2.1 GB."""
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=18))


def small_tensors():
    """From 4 KiB to 2 MiB, and 0.4 GB in all."""
    torch = peer(PYTORCH).torch
    return torch.nn.ParameterList(torch.randn(2048 << (i % 10)) for i in range(1000))


MODELS = {"2 GB": llama, "1,000 small tensors": small_tensors}


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    """A name, a model on the GPU, and the trial of a call that gives its values."""
    torch = peer(PYTORCH).torch
    with torch.device("cuda"):
        model = MODELS[request.param]().bfloat16()
    trial = partial(Trial, drain=torch.cuda.synchronize, fetch=checksums, expected=checksums(model))
    return request.param, model, trial


def run_case(race, case, work, trial, factor, upload=True):
    name, model, _ = case
    nbytes = sum(each.nbytes for each in model.parameters())
    trials = both(trial) | {LIMIT: over_the_link(nbytes, upload)}
    target = Target(PYTORCH, factor if name == "2 GB" else 1)
    race(Benchmark(f"{work}, {name}", nbytes, trials.copy, target, round_seconds=0.001))


@pytest.mark.parametrize(("to", "back", "factor"), [("cuda", "cpu", 4), ("cpu", "cuda", 7)])
def test_moving_a_model(to, back, factor, case, race):
    _, model, trial = case

    def move_back():
        """PyTorch's allocator makes the host's tensors, and nothing of ours touches them first."""
        for each in model.parameters():
            if each.device.type != back:
                each.data = each.data.new_empty(each.shape, device=back).zero_().copy_(each.data)
        peer(PYTORCH).torch.cuda.synchronize()

    moving = trial(getattr(model, to), before=move_back)
    run_case(race, case, f"model.{to}()", moving, factor, to == "cuda")
    model.cuda()


def test_loading_a_state_dict(case, tmp_path, race):
    safetensors = pytest.importorskip("safetensors.torch", reason="needs safetensors")
    _, model, trial = case
    safetensors.save_file(model.state_dict(), path := tmp_path / "weights.safetensors")
    loading = trial(partial(load_into, model, path), fetch=take_checksums)
    run_case(race, case, "load_state_dict(load_file(path))", loading, 4.5)
    path.unlink()


def test_loading_from_a_cold_cache(tmp_path, race):
    """The limit reads the file, and no more."""
    torch, path = peer(PYTORCH).torch, tmp_path / "weights.safetensors"
    safetensors = pytest.importorskip("safetensors.torch", reason="needs safetensors")
    model = torch.nn.ParameterList(torch.randn(4 << 20, device="cuda") for _ in range(32))
    safetensors.save_file(model.state_dict(), path)
    expected, buffer = checksums(model), bytearray(16 << 20)

    def drop_from_the_cache():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read():
        with path.open("rb", buffering=0) as file:
            return sum(iter(partial(file.readinto, buffer), 0))

    trial = partial(Trial, drain=torch.cuda.synchronize, before=drop_from_the_cache)
    load = partial(load_into, model, path)
    trials = both(trial(load, fetch=take_checksums, expected=expected))
    trials[LIMIT] = trial(read, fetch=int, expected=path.stat().st_size)
    name, nbytes = "load_state_dict of 0.5 GB, from a cold cache", path.stat().st_size
    race(Benchmark(name, nbytes, trials.copy, Target(PYTORCH, 0.95), round_seconds=0.001))
    path.unlink()


@pytest.mark.parametrize("case", ["2 GB"], indirect=True)
def test_from_pretrained(case, tmp_path, race):
    _, model, trial = case
    model.save_pretrained(tmp_path / "model")
    load = partial(type(model).from_pretrained, tmp_path / "model", device_map="cuda")
    run_case(race, case, "from_pretrained", trial(load), 3.5)
    shutil.rmtree(tmp_path / "model")


def test_a_batch(race):
    torch = peer(PYTORCH).torch
    batch = torch.rand(64, 3, 224, 224)
    trial = Trial(partial(batch.to, "cuda"), torch.cuda.synchronize, torch.Tensor.cpu, batch)
    trials = both(trial) | {LIMIT: over_the_link(batch.nbytes, True)}
    race(Benchmark('batch.to("cuda"), 38 MB', batch.nbytes, trials.copy, Target(PYTORCH, 4.5)))


@pytest.mark.parametrize("kind", ["4 KiB pageable", "1 MiB pinned", "4 KiB on the device"])
def test_a_call_that_is_passed_on(kind, race):
    torch = peer(PYTORCH).torch
    src = torch.rand(1 << 18).pin_memory() if "pinned" in kind else torch.rand(1024)
    src = src.cuda() if "device" in kind else src
    call = partial(torch.empty_like(src, device="cuda").copy_, src)
    trials = both(Trial(call, torch.cuda.synchronize, torch.Tensor.cpu, src.cpu()))
    race(
        Benchmark(f"copy_ of {kind}, passed on", src.nbytes, trials.copy, Target(PYTORCH, 1, 2e-6))
    )


def test_a_step_with_no_large_copy(race):
    torch, timm = peer(PYTORCH).torch, pytest.importorskip("timm", reason="needs timm")
    model, images = timm.create_model("resnet50").cuda(), torch.rand(32, 3, 224, 224).cuda()

    def step():
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(images).float().square().mean()
        loss.backward()
        return loss.detach()

    trials = both(Trial(step, torch.cuda.synchronize, torch.Tensor.cpu, step().cpu()))
    name = "a ResNet-50 step under autocast"
    race(Benchmark(name, 0, trials.copy, Target(PYTORCH, 1 / 1.02), calls=3))
