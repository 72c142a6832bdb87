import torch

import streamcopy as sc

loader = torch.utils.data.DataLoader(torch.rand(256, 3, 32, 32), batch_size=64)
for batch in sc.prefetch(loader):
    print(batch.shape)  # A tensor on the GPU, uploaded during the step before.
