"""Runs a workload's PyTorch peer on the judge's inputs, eagerly or compiled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._inductor import config, utils
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.peers import AHEAD, FUSED, PEERS
from tunery_core.tensors import Array

# PyTorch picks among kernels by timing them, and keeps its pick. One made during `warm_up`, while other
# lanes use the card, would be unfair to it. Triton's own cache holds the slow part, and no picks.
config.autotune_local_cache = False
config.fx_graph_cache = False
# A pool of compilers would outlive a child that is killed.
config.compile_threads = 1
torch.backends.cudnn.benchmark = True
# The workloads sum in fp32. By default cuBLAS may add the parts of a split sum in 16 bits.
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


class Peer:
    def __init__(self, name: str, inputs: Sequence[Any], device: str) -> None:
        self._function, self._fused = PEERS[name], FUSED.get(name)
        self.tensors = [_tensor(each).to(device) if isinstance(each, np.ndarray) else each for each in inputs]
        self._inputs = AHEAD[name](*self.tensors) if name in AHEAD else self.tensors

    def eager(self) -> Callable[[], torch.Tensor]:
        return self._fused(*self.tensors) if self._fused else functools.partial(self._function, *self._inputs)

    def held_to(self, kernel: str) -> Callable[[], torch.Tensor]:
        """Eagerly, by one of PyTorch's kernels for attention."""

        def run() -> torch.Tensor:
            with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")):
                return self.eager()()

        return run

    def compiled(self) -> Callable[[], torch.Tensor]:
        torch.compiler.reset()
        utils.clear_caches()
        # It remembers the strides that a convolution had without cuDNN.
        FakeTensorMode.cache_clear()
        return functools.partial(torch.compile(self._function, dynamic=False, fullgraph=True), *self._inputs)

    def warm_up(self) -> None:
        # cuDNN's pick can't be cleared afterwards.
        with torch.backends.cudnn.flags(enabled=False):
            self.compiled()().cpu()


def as_array(tensor: torch.Tensor) -> Array:
    dense = tensor.contiguous().cpu()
    return (
        dense.view(torch.int16).numpy().view("bfloat16") if dense.dtype == torch.bfloat16 else dense.numpy()
    )


def _tensor(array: Array) -> torch.Tensor:
    if array.dtype.name.startswith(("bfloat16", "float8")):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    # PyTorch has no shifts for uint32.
    return torch.from_numpy(array.view(np.int32) if array.dtype == np.uint32 else array)
