"""Tunes a PyTorch model with one line, and prints each kernel's share of its time."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256), nn.LayerNorm(256)).eval()
x = torch.randn(64, 256)

compiled = torch.compile(model, backend="tunery", options={"trials": 4, "report": True})
with torch.no_grad():
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
print("The compiled model matches eager PyTorch.")
