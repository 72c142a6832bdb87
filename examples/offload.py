"""Two models take turns on one GPU: one trains, and a larger one generates its targets."""

import torch

import streamcopy as sc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build(layers: int) -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(layers)))


def main() -> None:
    teacher = build(12)
    sc.torch.offload(teacher)  # From now on it runs on the GPU, which has two layers at a time.
    student = build(3).to(DEVICE)
    optimizer = torch.optim.AdamW(student.parameters())
    inputs, losses = torch.randn(1024, 256, device=DEVICE), []

    for _ in range(3):
        with sc.torch.sleep(student, optimizer), torch.no_grad():  # The teacher has the memory.
            targets = teacher(inputs)
        with sc.torch.offload_activations():
            loss = torch.nn.functional.mse_loss(student(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    assert losses[-1] < losses[0]
    print(f"{len(losses)} steps trained, with the student asleep between them")


if __name__ == "__main__":
    main()
