"""Save a model while training goes on, and load it again. `safetensors` does the format."""

import tempfile
from pathlib import Path

import safetensors.torch
import torch

import streamcopy as sc


def main(path: Path) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    before = {name: each.to("cpu", copy=True) for name, each in model.state_dict().items()}

    snapshot = sc.to_host_async(model.state_dict())
    with torch.no_grad():  # The next optimizer step changes nothing in the snapshot.
        for parameter in model.parameters():
            parameter.add_(1)
    safetensors.torch.save_file(snapshot.result(), path)

    weights = sc.to_device_tree(safetensors.torch.load_file(path))
    assert all(torch.equal(sc.to_host(weights[key], like="torch"), before[key]) for key in before)
    print(f"{len(weights)} tensors saved as they were, and loaded again")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "model.safetensors")
