"""Tensors for kernels to fill, and views of them, by PyTorch's quickest calls."""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import guards

# Takes a shape, strides and a dtype.
Allocator = Callable[[Any, Any, Any], Any]

# As in NumPy, memory from this size on asks for huge pages, which take far fewer faults.
LARGE_BYTES = 2**22
_LIBC = ctypes.CDLL(None)

# Takes a tensor, a shape, strides, and an offset from that tensor's first element.
view = guards._reinterpret_tensor


def allocators(device: Any) -> tuple[Allocator, Allocator]:
    """For small tensors, and for large ones."""
    if device.type == "cpu":
        return guards._empty_strided_cpu, with_huge_pages

    def on_device(shape: Any, strides: Any, dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return on_device, on_device


def with_huge_pages(shape: Any, strides: Any, dtype: Any) -> Any:
    tensor = guards._empty_strided_cpu(shape, strides, dtype)
    if (size := tensor.nbytes) >= LARGE_BYTES:
        skipped = -(address := tensor.data_ptr()) % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)
    return tensor
