"""A PyTorch input loop that uploads the next batches while the current one is in use.

The loader needs no `pin_memory=True`, and the loop no `.to()`, side stream or `record_stream`.
"""

import torch

import streamcopy as sc


def main() -> None:
    images = torch.randint(0, 256, (640, 3, 32, 32), dtype=torch.uint8)
    samples = [{"image": image, "label": i % 10} for i, image in enumerate(images)]
    loader = torch.utils.data.DataLoader(samples, batch_size=32, num_workers=1)

    arrived = []
    for batch in sc.prefetch(loader):  # Tensors on the GPU. A training step goes here.
        arrived.append(sc.to_host(batch["image"], like="torch"))

    assert torch.equal(torch.cat(arrived), images)
    print(f"{len(arrived)} batches arrived intact")


if __name__ == "__main__":
    main()
