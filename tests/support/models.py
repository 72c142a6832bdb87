"""Small models on the GPU, or on the host where that stands in for one."""

import copy
import gc
from contextlib import nullcontext

import pytest

import streamcopy as sc
from streamcopy._interop.torch import MARK
from support.basics import let_releases_run, stalled_until_blocked

torch = pytest.importorskip("torch", reason="needs PyTorch")
nn = torch.nn
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        gate, values = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(torch.cat([gate.sigmoid() * values, values.relu()], -1))


class Model(nn.Module):
    """Its head is tied to its embedding. `order` says which blocks run."""

    def __init__(self, count=5, width=32):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(50, width), nn.Linear(width, 50, bias=False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(count))
        self.head.weight = self.embedding.weight

    def forward(self, tokens, order=None):
        x = self.embedding(tokens)
        for each in range(len(self.blocks)) if order is None else order:
            x = self.blocks[each](x)
        return self.head(x)


WIDTH = 136  # A layer of this width can be compressed, and has more than one checksum.


def linears(count=4, kind=nn.Linear, width=WIDTH):
    return nn.Sequential(*(kind(width, width) for _ in range(count)))


def rows(seed=0):
    return torch.rand(3, WIDTH, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def twins(make=Model, **options):
    """An offloaded model, a resident one, and the Offload."""
    torch.manual_seed(0)
    model = make().eval()
    resident = copy.deepcopy(model).to(DEVICE)
    return model, resident, sc.torch.offload(model, **options)


def place_of(tensor):
    """Where its values are. Asking does not move them."""
    if not (values := vars(tensor).get(MARK)):
        return "GPU"
    return "device" if values.device_nbytes else "stash" if values.stash else "host"


def places_of(modules):
    return [place_of(next(each.parameters())) for each in modules]


def are_away(modules):
    return [each != "GPU" for each in places_of(modules)]


def tokens(seed=0, count=24):
    return torch.randint(50, (count,), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def settle():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    let_releases_run()
    gc.collect()


def stalled(which, upload_stream):
    """Stall one of `STREAMS`, until the block ends or waits."""
    if which == "no stream":
        return nullcontext()
    return stalled_until_blocked(
        {
            "the upload stream": lambda: upload_stream,
            "the current stream": lambda: torch.cuda.current_stream(),
            "the download stream": _download_stream,
        }[which]()
    )


def _download_stream():
    return sc.torch._activations._side_stream(sc.torch._devices.current_gpu())


STREAMS = [
    "no stream",
    "the upload stream",
    pytest.param("the current stream", marks=pytest.mark.gpu),
    pytest.param("the download stream", marks=pytest.mark.gpu),
]
