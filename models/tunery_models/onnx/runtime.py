"""Runs ONNX nodes on ONNX Runtime, one at a time.

Given a whole graph, it would fuse quantised operators into ones that round otherwise or saturate.
"""

import hashlib
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tunery_models.onnx.graphs import (
    Node,
    Opsets,
    attributes_of,
    domain_of,
    model_of,
    operands_of,
    schema_of,
    subgraphs,
)
from tunery_models.onnx.quantized_operands import rounds_activations

# By name: arrays, and lists of them.
Values = Mapping[str, Any]

_FATAL_ONLY = 4
_FOREIGN = ("bfloat16", "float8", "float4", "float6", "int4", "int2")
# Any other error of a run is about the operands, such as an index out of range.
_LACKING = re.compile("unsupported|not.(implemented|supported)", re.IGNORECASE)
_CASTS = ("Cast", "CastLike", "BitCast")
# By operator, the positions of its codes and their zero points.
_CODES: dict[str, list[list[int]]] = {
    **{op: [[0, 2], [1, 3]] for op in ("MatMulInteger", "ConvInteger")},
    **{op: [[0, 2], [3, 5], [7]] for op in ("QLinearMatMul", "QLinearConv")},
}
# By operator, its one operand that needn't be a constant. Otherwise ONNX Runtime would take another kernel.
_VARYING = {"MatMulNBits": "x0", "GatherBlockQuantized": "x1"}


class Runtime:
    def __init__(self, opsets: Opsets) -> None:
        self._opsets = opsets
        self._sessions: dict[bytes, Callable[[Values], list[Any]]] = {}

    def run(self, node: Node, values: Values) -> dict[str, Any]:
        """Returns its results."""
        operands = {name: values[name] for name in operands_of(node)}
        results = [name for name in node.output if name]
        if node.op_type == "Dropout" and _drops(*(values.get(name) for name in node.input[1:])):
            raise ValueError("it is in training mode, which is random")
        if not subgraphs(node):
            node, operands = _anonymous(node, operands)
        if node.op_type in _CODES:
            is_signed = "x7" in operands and operands["x7"].dtype == np.int8
            (result,) = self._run(node, _without_signs(node, operands))
            return {results[0]: np.asarray(result ^ 0x80).view(np.int8) if is_signed else result}
        if rounds_its_input(node, operands) and attributes_of(node).get("bits") == 2:
            operands["x0"] = _in_steps(operands["x0"], attributes_of(node)["block_size"])
        if node.op_type not in _CASTS and not subgraphs(node) and any(map(_is_bfloat16, operands.values())):
            return dict(zip(results, self._by_float32(node, operands), strict=True))
        return dict(zip(results, self._run(node, operands), strict=True))

    def _by_float32(self, node: Node, operands: Values) -> list[Any]:
        """ONNX Runtime has few kernels for bfloat16, and takes none from NumPy."""
        model = onnx.shape_inference.infer_shapes(model_of(node, _types(operands), self._opsets))
        codes = [output.type.tensor_type.elem_type for output in model.graph.output]
        wide = {name: x.astype(np.float32) if _is_bfloat16(x) else x for name, x in operands.items()}
        return [
            result.astype(helper.tensor_dtype_to_np_dtype(code)) if code else result
            for result, code in zip(self._run(node, wide), codes, strict=True)
        ]

    def _run(self, node: Node, operands: Values) -> list[Any]:
        opsets, schema = self._opsets, schema_of(node, self._opsets)
        if schema and not subgraphs(node):
            # ONNX Runtime may know this operator, and not yet the model's operator set.
            opsets = {domain_of(node): max(schema.since_version, min(opsets[domain_of(node)], 7))}
        fixed = {name: x for name, x in operands.items() if _VARYING.get(node.op_type, name) != name}
        operands = {name: x for name, x in operands.items() if name not in fixed}
        model = model_of(node, _types(operands), opsets)
        model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in fixed.items())
        if (key := hashlib.sha256(model.SerializeToString()).digest()) not in self._sessions:
            self._sessions[key] = _session(model)
        results = self._sessions[key](operands)
        return [result if isinstance(result, list | None) else np.asarray(result) for result in results]


def _session(model: Any) -> Callable[[Values], list[Any]]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena, options.log_severity_level = False, _FATAL_ONLY
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        return _by_reference(model, error)
    if any(
        word in value.type for value in (*session.get_inputs(), *session.get_outputs()) for word in _FOREIGN
    ):
        return _by_reference(model, TypeError("ONNX Runtime exchanges no such dtype with NumPy"))

    def run(operands: Values) -> list[Any]:
        try:
            return list(session.run(None, dict(operands)))
        except Exception as error:
            if not _LACKING.search(str(error)):
                raise
            return _by_reference(model, error)(operands)

    return run


def _by_reference(model: Any, refusal: Exception) -> Callable[[Values], list[Any]]:
    """ONNX's own implementation, for an operator or a dtype that ONNX Runtime lacks."""
    from onnx.reference import ReferenceEvaluator

    try:
        evaluator = ReferenceEvaluator(model)
    except Exception:
        raise refusal from None

    def run(operands: Values) -> list[Any]:
        with warnings.catch_warnings(action="ignore"):
            return list(evaluator.run(None, dict(operands)))

    return run


def _anonymous(node: Node, operands: Values) -> tuple[Node, dict[str, Any]]:
    """So that like nodes share a session."""
    inputs = [name and f"x{position}" for position, name in enumerate(node.input)]
    outputs = [name and f"y{position}" for position, name in enumerate(node.output)]
    plain = helper.make_node(node.op_type, inputs, outputs, domain=domain_of(node))
    plain.attribute.extend(node.attribute)
    return plain, {new: operands[old] for new, old in zip(inputs, node.input, strict=True) if old}


def _without_signs(node: Node, operands: dict[str, Any]) -> dict[str, Any]:
    """Without VNNI, a product with signed bytes saturates. Moving the zero points too changes no result."""
    for positions in _CODES[node.op_type]:
        names = [f"x{position}" for position in positions]
        operands.setdefault(names[-1], np.zeros((), operands[names[0]].dtype))
        for name in names:
            if operands[name].dtype == np.int8:
                operands[name] = np.asarray(operands[name].view(np.uint8) ^ 0x80)
    node.input[:] = sorted(operands)
    return operands


def rounds_its_input(node: Node, values: Values) -> bool:
    if node.op_type != "MatMulNBits":
        return False
    zero = values.get(node.input[3]) if len(node.input) > 3 else None
    return rounds_activations(attributes_of(node), None if zero is None else zero.dtype.name)


def _in_steps(x: Any, size: int) -> Any:
    """Rounded by blocks, which ONNX Runtime does for 2-bit weights only on some CPUs. Twice is as once."""
    length = x.shape[-1]
    rows = np.pad(x.reshape(-1, length).astype(np.float32), [(0, 0), (0, -length % size)])
    blocks = rows.reshape(len(rows), -1, size)
    peaks = np.abs(blocks).max(-1, keepdims=True).clip(2.0**-120)
    rounded = np.rint(blocks * (127 / peaks)) * (peaks / 127)
    return rounded.reshape(rows.shape)[:, :length].reshape(x.shape).astype(x.dtype)


def _drops(ratio: Any = None, trains: Any = None) -> bool:
    return bool(trains) and bool(ratio != 0)


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name == "bfloat16"


def _types(operands: Values) -> dict[str, Any]:
    return {name: _type(value) for name, value in operands.items()}


def _type(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim
        )
    element = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype(np.float32))
    tensor = helper.make_tensor_type_proto(element, None)
    return (helper.make_optional_type_proto if value is None else helper.make_sequence_type_proto)(tensor)
