"""llama.cpp's `Q4_0` product, from its shared libraries. It rounds the activations to 8 bits itself.

Compile them for this CPU, as `pip install llama-cpp-python` does. conda-forge's build has no AVX, and is many
times slower.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.quantized_peers import Peer
from tunery_core.tensors import Array

_F32, _Q4_0, _GROUP = 0, 2, 32


class _Context(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def q4_0_product(folder: Path, arrays: Sequence[Array], threads: int) -> Peer:
    """The weights are repacked beforehand, as they are when llama.cpp loads a model."""
    x, weights, scales, like = arrays
    library = ctypes.CDLL(str(folder / "libggml-cpu.so"))

    def call(name: str, *arguments: Any) -> c_void_p:
        function = getattr(library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def matrix(context: c_void_p, kind: int, rows: int) -> c_void_p:
        return call("new_tensor_2d", context, c_int(kind), c_int64(x.shape[1]), c_int64(rows))

    def copy(direction: str, tensor: c_void_p, array: Array) -> None:
        call(
            f"backend_tensor_{direction}",
            tensor,
            c_void_p(array.ctypes.data),
            c_size_t(0),
            c_size_t(array.nbytes),
        )

    backend = call("backend_cpu_init")
    call("backend_cpu_set_n_threads", backend, c_int(threads))
    constants, others = (call("init", _Context(1 << 24, None, True)) for _ in range(2))
    w, a = matrix(constants, _Q4_0, len(weights)), matrix(others, _F32, len(x))
    product, graph = call("mul_mat", others, w, a), call("new_graph", others)
    call("build_forward_expand", graph, product)
    address = call(
        "backend_reg_get_proc_address", call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts"
    )
    kinds = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value or 0)(None)
    # A build without these has no kernel for repacked weights.
    repacks = library.ggml_cpu_has_avx2() or library.ggml_cpu_has_dotprod()
    kind = c_void_p(kinds[0]) if repacks else call("backend_cpu_buffer_type")
    call("backend_alloc_ctx_tensors_from_buft", constants, kind)
    call("backend_alloc_ctx_tensors", others, backend)
    copy("set", w, _blocks(weights, scales))
    copy("set", a, x)
    y = np.zeros_like(like)
    call("backend_graph_compute", backend, graph)
    copy("get", product, y)

    def run() -> Array:
        """Its result stays in its own memory, and is the same each time."""
        call("backend_graph_compute", backend, graph)
        return y

    return run


def _blocks(weights: Array, scales: Array) -> Array:
    """Each has a float16 scale, and then codes `i` and `i + 16` in byte `i`."""
    codes = np.stack([weights & 15, weights >> 4], -1).reshape(-1, 2, _GROUP // 2)
    halves = scales.astype(np.float16).reshape(-1, 1).view(np.uint8)
    return np.concatenate([halves, codes[:, 0] | codes[:, 1] << 4], 1)
