"""Tunes a PyTorch model, by way of torch.export, and saves it as a library."""

import runpy
import tempfile

import torch
from torch import nn

import tunery

model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()).eval()
image = torch.randn(1, 3, 16, 16)

# Given the program itself, Tunery compares the tuned model with PyTorch.
tuned = tunery.tune_module(torch.export.export(model, (image,)), target="cpu", trials=2)

with tempfile.TemporaryDirectory() as folder:
    # The loader and its library need only NumPy and TVM's runtime.
    loader = tunery.save_module(tuned, folder, name="layer")
    (out,) = runpy.run_path(str(loader))["run"](image.numpy())
torch.testing.assert_close(torch.from_numpy(out), model(image))
print("The tuned model matches PyTorch.")
