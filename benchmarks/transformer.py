"""A transformer with trained weights, and the best offload that PyTorch's own calls can make."""

import functools

import pytest

from contenders import peer

WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, HEADS = 2048, 16  # A layer has 96 MiB.


def load_weights(path):
    """Returns a function that fills tensors with the layers' weights in that file, repeated."""
    torch = peer("PyTorch").torch
    safetensors = pytest.importorskip("safetensors.torch", reason="needs safetensors")
    if path is None:
        hub = pytest.importorskip("huggingface_hub", reason="needs --weights, or huggingface_hub")
        path = hub.hf_hub_download(WEIGHTS, "model.safetensors")
    found = safetensors.load_file(path, device="cuda")
    values = torch.cat([each.flatten() for name, each in found.items() if ".layers." in name])

    def fill(tensors):
        for each in tensors:
            left, start = each.detach().view(-1), torch.randint(len(values), ()).item()
            while len(left):
                count = min(len(left), len(values) - start)
                left[:count] = values[start : start + count]
                left, start = left[count:], 0

    return fill


@functools.cache
def _model_class():
    torch = peer("PyTorch").torch
    nn, functional = torch.nn, torch.nn.functional
    linear = functools.partial(nn.Linear, bias=False, device="cuda", dtype=torch.bfloat16)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads, self.mix = linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH)
            self.up, self.down = linear(WIDTH, 4 * WIDTH), linear(4 * WIDTH, WIDTH)

        def forward(self, x):
            heads = self.heads(functional.layer_norm(x, [WIDTH]) / 8).unflatten(-1, (3, HEADS, -1))
            seen = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
            x = x + self.mix(seen.transpose(1, 2).flatten(2))
            return x + self.down(functional.gelu(self.up(functional.layer_norm(x, [WIDTH]))))

    class Model(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.layers = nn.ModuleList(Layer() for _ in range(count))
            # diffusers waits for its uploads only if the model has weights outside its layers.
            self.norm = nn.LayerNorm(WIDTH, device="cuda", dtype=torch.bfloat16)

        def forward(self, x):
            for each in self.layers:
                x = each(x)
            return self.norm(x)

    return Model


def transformer(count, fill):
    """Each call gives the same one."""
    model = _model_class()(count)
    peer("PyTorch").torch.manual_seed(0)
    fill(model.parameters())
    return model


def inputs(rows, length):
    torch = peer("PyTorch").torch
    return torch.randn(rows, length, WIDTH, device="cuda", dtype=torch.bfloat16)


def by_hand(model):
    """Two slots and a side stream, with one pinned copy for each layer. It wraps round."""
    torch, layers = peer("PyTorch").torch, model.layers
    flat = [torch.nn.utils.parameters_to_vector(each.parameters()).detach() for each in layers]
    host = [torch.empty_like(each, device="cpu", pin_memory=True).copy_(each) for each in flat]
    slots, side = [torch.empty_like(flat[0]) for _ in range(2)], torch.cuda.Stream()
    arrived = [torch.cuda.Event() for _ in slots]
    for i, each in enumerate(layers):
        torch.nn.utils.vector_to_parameters(slots[i % 2], each.parameters())

    def upload(i):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            slots[i % 2].copy_(host[i], non_blocking=True)
            arrived[i % 2].record()

    def forward(x):
        for i, each in enumerate(layers):
            upload((i + 1) % len(layers))
            arrived[i % 2].wait()
            x = each(x)
        return model.norm(x)

    upload(0)
    return forward


def swapped_by_hand(layers):
    """The same for the frozen weights in training. Autograd's views lie in the slots."""
    torch, side = peer("PyTorch").torch, peer("PyTorch").torch.cuda.Stream()
    frozen = [[each for each in layer.parameters() if not each.requires_grad] for layer in layers]
    host = [torch.nn.utils.parameters_to_vector(each).cpu().pin_memory() for each in frozen]
    slots = [torch.empty_like(host[0], device="cuda") for _ in range(2)]
    arrived, in_slot = [torch.cuda.Event() for _ in slots], [None, None]

    def upload(i):
        if 0 <= i < len(layers) and in_slot[i % 2] != i:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                slots[i % 2].copy_(host[i], non_blocking=True)
                arrived[i % 2].record()
            in_slot[i % 2] = i

    def begin(i, step, *_):
        upload(i)
        upload(i + step)
        arrived[i % 2].wait()

    def after_forward(i, _, __, result):
        result.register_hook(functools.partial(begin, i, -1))

    for i, each in enumerate(layers):
        torch.nn.utils.vector_to_parameters(slots[i % 2], frozen[i])
        each.register_forward_pre_hook(functools.partial(begin, i, 1))
        each.register_forward_hook(functools.partial(after_forward, i))


def bits(tensor):
    return tensor.detach().view(peer("PyTorch").torch.int16).cpu().numpy()


def generating(count, **inputs):
    """A function that has a model generate that many tokens, and returns its last logits."""
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    mixin = pytest.importorskip("transformers").GenerationMixin  # Whisper's own needs a tokenizer.
    return lambda each: mixin.generate(each, **inputs, **options).logits[-1].bfloat16()
