"""ONNX Runtime's quantised products. The weights are its constants, so it packs them beforehand."""

from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime
from onnx import NodeProto, helper, numpy_helper

from tunery_core.tensors import Array

# It returns its result.
Peer = Callable[[], Array]
# `MatMulNBits` computes in float32 at the first, and rounds the activations to 8 bits at the second.
_FLOAT32, _INT8 = 1, 4


def peer_of(name: str, arrays: Sequence[Array], threads: int) -> Peer:
    if name.startswith("u8s8"):
        return _integers(*arrays, threads=threads)
    x, weights, scales, y = arrays
    (columns, groups), depth = scales.shape, x.shape[-1]
    sizes = {"K": depth, "N": columns, "bits": 4, "block_size": depth // groups}
    level = _INT8 if "a8" in name else _FLOAT32
    node = helper.make_node(
        "MatMulNBits", ["x", "w", "scales"], ["y"], domain="com.microsoft", accuracy_level=level, **sizes
    )
    return _bound(node, x, {"w": weights.reshape(columns, groups, -1), "scales": scales.ravel()}, y, threads)


def _integers(*arrays: Array, threads: int) -> Peer:
    """Without VNNI its product by signed weights saturates. It then gets them unsigned, which is exact."""
    x, weights, y = arrays
    signed = _bound(helper.make_node("MatMulInteger", ["x", "w"], ["y"]), x, {"w": weights}, y, threads)
    if np.array_equal(signed(), x.astype(np.float64) @ weights):
        return signed
    constants = {"w": weights.view(np.uint8) ^ 128, "zero": np.array(128, np.uint8)}
    return _bound(helper.make_node("MatMulInteger", ["x", "w", "", "zero"], ["y"]), x, constants, y, threads)


def _bound(node: NodeProto, x: Array, constants: dict[str, Array], like: Array, threads: int) -> Peer:
    """Neither its input nor its output is copied or allocated in a call."""
    y = np.zeros_like(like)
    ends = [
        [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)]
        for name, array in (("x", x), ("y", y))
    ]
    initial = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "peer", ends[0], ends[1], initial)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)

    def call() -> Array:
        session.run_with_iobinding(binding)
        return y

    return call
