"""Save a model while training goes on, and load it into another. `safetensors` does the format."""

import tempfile
from pathlib import Path

import safetensors.torch
import torch

import streamcopy as sc


def build(dtype: torch.dtype) -> torch.nn.Module:
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))
    return model.to("cuda" if torch.cuda.is_available() else "cpu", dtype)


def main(path: Path) -> None:
    model = build(torch.float32)
    host = sc.pinned_like(model.state_dict())  # Once, for all checkpoints.
    expected = {name: each.bfloat16() for name, each in model.state_dict().items()}

    snapshot = sc.to_host_async(model.state_dict(), out=host)
    with torch.no_grad():  # The next optimizer step changes nothing in the snapshot.
        for parameter in model.parameters():
            parameter.add_(1)
    safetensors.torch.save_file(snapshot.result(), path)

    served = build(torch.bfloat16)
    with sc.torch.fast_copies():
        served.load_state_dict(safetensors.torch.load_file(path))
    assert all(torch.equal(each, expected[name]) for name, each in served.state_dict().items())
    print(f"{len(expected)} tensors saved as they were, and loaded again")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "model.safetensors")
