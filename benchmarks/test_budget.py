"""Models that are larger than their memory: generating, fine-tuning, and experts."""

import copy
import gc
import time
from dataclasses import replace
from functools import partial

import pytest

import streamcopy as sc
from contenders import peer
from streamcopy._tools.bench.method import LIMIT, OURS, Trial
from targets import Benchmark, Target
from transformer import bits, generating, swapped_by_hand

SPLIT, BY_HAND, ACCELERATE = "an uncompressed split", "by hand", "accelerate"
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_3B = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}


@pytest.fixture(autouse=True)
def _with_all_memory():
    yield
    gc.collect()
    peer("PyTorch").torch.cuda.empty_cache()
    sc.trim()


def build(kind, trained, **sizes):
    torch = peer("PyTorch").torch
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(kind, num_key_value_heads=8, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    trained(each for each in model.parameters() if each.dim() > 1)
    return model.eval().requires_grad_(False)


def words(count):
    return peer("PyTorch").torch.randint(1000, (1, count), device="cuda")


def trials_of(run, ways):
    torch = peer("PyTorch").torch
    expected = bits(run(ways[LIMIT]))
    return {
        name: Trial(partial(run, each), torch.cuda.synchronize, bits, expected)
        for name, each in ways.items()
    }


def by_accelerate(model, budget):
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    limits, whole = {0: budget, "cpu": 1 << 40}, ["LlamaDecoderLayer"]
    places = accelerate.infer_auto_device_map(model, limits, whole)
    with sc.torch.fast_copies():
        for name, place in places.items():
            model.get_submodule(name).to(place)
    return accelerate.dispatch_model(model, places)


@pytest.mark.parametrize(
    ("percent", "targets"),
    [(85, [Target(LIMIT, 1 / 1.3), Target(SPLIT, 2.5)]), (50, [Target(SPLIT, 1.8)])],
)
def test_generating(percent, targets, trained, race, note, figure):
    """The split is streamcopy's own with `compress=False`, which runs at the link's speed."""
    resident = build("llama", trained, **LLAMA_8B, num_attention_heads=32, vocab_size=128256)
    nbytes = sum(each.nbytes for each in resident.parameters())
    budget, ways = nbytes * percent // 100, {}
    for name, compress in (OURS, "auto"), (SPLIT, False):
        ways[name], start = copy.deepcopy(resident), time.perf_counter()
        offloaded = sc.torch.offload(ways[name], budget=budget, compress=compress)
        note(f"{name} in {percent}%, after {time.perf_counter() - start:.1f} s: {offloaded}")
    ways |= {ACCELERATE: by_accelerate(copy.deepcopy(resident), budget), LIMIT: resident}
    trials = trials_of(generating(4, input_ids=words(16)), ways)
    name = f"a 16 GB Llama generates 4 tokens in {percent}% of its memory"
    start = time.perf_counter()
    trials.pop(ACCELERATE).check(ACCELERATE)  # It takes too long for more than one round.
    seconds = {ACCELERATE: time.perf_counter() - start}
    race(Benchmark(name, nbytes, trials.copy, targets[0], round_seconds=0.001), *targets[1:])
    figure(f"{name}, once", seconds := seconds | {OURS: trials[OURS].run(1)})
    note(f"{name}, once: " + ", ".join(f"{way} {each:.2f} s" for way, each in seconds.items()))


def beside_uploads(nbytes, call):
    """Makes the call while so many bytes that it does not use cross the link."""
    stream, src = sc.Stream(), sc.pinned_empty(32 << 20)
    dst = sc.device_empty(src.nbytes, stream=stream)
    return lambda: ([sc.copy(dst, src, stream) for _ in range(nbytes // src.nbytes)], call())[1]


def test_a_lora_step(trained, race, note):
    torch, peft = peer("PyTorch").torch, pytest.importorskip("peft", reason="needs peft")
    sizes = {"num_attention_heads": 24, "vocab_size": 128256, "tie_word_embeddings": True}
    config = peft.LoraConfig(r=16, init_lora_weights=False, task_type="CAUSAL_LM")
    resident = peft.get_peft_model(build("llama", trained, **LLAMA_3B, **sizes), config).train()
    ways = {each: copy.deepcopy(resident) for each in (OURS, "compress=False", BY_HAND)}
    offloaded, ways[LIMIT] = sc.torch.offload(ways[OURS]), resident
    sc.torch.offload(ways["compress=False"], compress=False)
    swapped_by_hand(ways[BY_HAND].base_model.model.model.layers)

    def step(batch, model):
        model.zero_grad()
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        return next(each.grad for each in model.parameters() if each.requires_grad)

    for rows, length, target in (16, 512, Target(LIMIT, 1 / 1.05)), (1, 512, Target(BY_HAND, 1.25)):
        batch = words(rows * length).view(rows, -1)
        # The other attention kernels' backward passes may give other bits each time.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            for name, each in trials_of(partial(step, batch), ways).items():
                each.check(name)
        trials = trials_of(lambda each, x=batch: step(x, each).isfinite().short(), ways)
        name = f"a LoRA step over a 3B base, {rows * length:,} tokens"
        race(Benchmark(name, offloaded.nbytes, trials.copy, target, round_seconds=0.001))
        busy = beside_uploads(2 * offloaded.host_nbytes, trials[LIMIT].call)
        seconds = min(map(replace(trials[LIMIT], call=busy).run, [1] * 3))
        note(f"{name}: a resident step takes {seconds * 1e3:.0f} ms beside as many uploads.")


def test_experts(trained, race):
    """The peer uploads every expert, as `offload` does for a dense layer."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 5}
    resident = build("qwen3_moe", trained, **sizes, num_experts=128, num_experts_per_tok=8)
    ways = {OURS: copy.deepcopy(resident), "compress=True": copy.deepcopy(resident)}
    offloaded = sc.torch.offload(ways[OURS])
    sc.torch.offload(ways["compress=True"], compress=True)
    prompt, ways[LIMIT] = words(8192), resident
    for name, run, target in (
        ("generating 16 tokens", generating(16, input_ids=words(4)), Target(LIMIT, 1 / 1.6)),
        (
            "a pass of 8,192 tokens",
            lambda each: each(prompt, logits_to_keep=1, use_cache=False).logits,
            Target("compress=True", 1 / 1.25),
        ),
    ):
        trials, name = trials_of(run, ways), f"8 of 128 experts, {name}"
        race(Benchmark(name, offloaded.nbytes, trials.copy, target, round_seconds=0.001))
