"""From an ONNX graph to Relax.

A node is worked out at once if its operands are known, or are sizes. Otherwise it goes to a converter of
Tunery's or of TVM's; and where there is none, or that fails, it is replaced by the function that ONNX
defines it as.
"""

import contextlib
import io
import warnings
from collections import ChainMap
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx.inliner
import tvm
from onnx import helper, numpy_helper
from tvm import ir, relax
from tvm.relax.frontend.onnx import onnx_frontend

from tunery_core.errors import BadInput
from tunery_core.ir import find
from tunery_core.nodes import Expr
from tunery_core.tensors import Array
from tunery_models import widening
from tunery_models.graph import Module, building, constant, extent_text, rewriting
from tunery_models.lowering import last_line
from tunery_models.onnx import shaping
from tunery_models.onnx.extents import Extent, value_of
from tunery_models.onnx.graphs import (
    Node,
    Opsets,
    attributes_of,
    domain_of,
    label,
    model_of,
    operands_of,
    schema_of,
)
from tunery_models.onnx.operation import Operation, has_fixed_shape, shape_of, unless
from tunery_models.onnx.operators import BY_DOMAIN, EXPANDED, SETTINGS
from tunery_models.onnx.quantized_operands import dequantized
from tunery_models.onnx.runtime import Runtime
from tunery_models.onnx.sizes import SizeArray, extents_of, worked_out
from tunery_models.onnx.symbols import Symbols
from tunery_models.quantized.tensor import Quantized

# By name: an array where it is known, a SizeArray where it follows from symbolic sizes, and else
# a Relax expression.
Scope = MutableMapping[str, Any]

_FAILED = "TVM can't import its operator "
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# TVM reads many operators only as they are written from this operator set on.
_OPSET = 13
# The most elements of an input that may be fixed. A longer one is data.
_SETTING = 16


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    shape: tuple[Extent, ...]
    dtype: np.dtype[Any]
    # The caller's own.
    value: Array | None


def import_graph(
    inputs: Sequence[Input],
    weights: Mapping[str, Array],
    nodes: Sequence[Node],
    outputs: Sequence[str],
    opsets: Opsets,
    runtime: Runtime,
    varying: Mapping[str, Sequence[int]],
) -> tuple[Module, dict[str, Array]]:
    """Also returns the inputs that had to be fixed to the caller's values.

    `varying` has the sizes that each symbolic dimension is tuned for. Only where the shapes can't be worked
    out for every size, as when a table is cut to a text's length, does the module take fewer.
    """
    fixed, assuming = dict[str, Array](), False
    while True:
        importer = _Importer(inputs, opsets, runtime, symbols := Symbols(varying, assuming))
        try:
            # TVM prints what it fails on, and warns of much.
            with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
                return importer.module(weights, fixed, nodes, outputs), fixed
        except _Refused as refusal:
            needed = [given for given in inputs if given.name in refusal.settings and given.name not in fixed]
            values = {given.name: given.value for given in needed if given.value is not None}
            if needed and len(values) == len(needed):
                fixed |= values
            elif symbols.could_assume and not assuming:
                assuming = True
            else:
                raise BadInput(refusal.cause + _advice(needed, opsets, varying)) from refusal.__cause__


def _advice(needed: Sequence[Input], opsets: Opsets, varying: Collection[str]) -> str:
    if needed:
        names = ", ".join(given.name for given in needed)
        return f"; make {names} constant in the model, or fix the value with --inputs"
    if varying:
        return f"; it may need one size of {', '.join(varying)}, and not several"
    version = opsets.get("", _OPSET)
    return f"; it has operator set {version}, so export it with {_OPSET} or later" * (version < _OPSET)


class _Refused(Exception):
    """`settings` are the model's inputs whose values would help."""

    def __init__(self, cause: str, settings: Sequence[str] = ()) -> None:
        self.cause, self.settings = cause, settings


class _Importer:
    def __init__(self, inputs: Sequence[Input], opsets: Opsets, runtime: Runtime, symbols: Symbols) -> None:
        self._symbols = symbols
        self._inputs, self._opsets, self._runtime = inputs, opsets, runtime
        self._tvm = onnx_frontend.ONNXGraphImporter({}, "float32")
        self._builder, self._known_to_tvm = self._tvm.bb, set(onnx_frontend._get_convert_map())
        self._params: dict[Expr, Input] = {}
        # By the identity of a value in a scope, which is kept alive here.
        self._dequantized: dict[int, tuple[Any, Quantized]] = {}

    def module(
        self, weights: Mapping[str, Array], fixed: Mapping[str, Array], nodes: Sequence[Node], outputs: Any
    ) -> Module:
        for given in self._inputs:
            if given.dtype == object:
                raise _Refused(f"its input {given.name} is text, which TVM has no tensors of")
            extents = [value_of(extent, self._symbols.by_name) for extent in given.shape]
            kind = relax.TensorType([self._symbols.simplified(n) for n in extents], given.dtype.name)
            self._params[relax.Var(self._tvm._sanitize_name(given.name), kind)] = given
        params = {given.name: param for param, given in self._params.items()}
        empty = {
            given.name: np.empty(shape_of(param), given.dtype)
            for param, given in self._params.items()
            if 0 in given.shape and has_fixed_shape(param)
        }
        scope: Scope = {**weights, **params, **empty, **fixed}
        with building(
            self._builder,
            list(self._params),
            attrs={"num_input": len(params)},
            pure=not self._symbols.by_name,
        ):
            self._convert_all(nodes, scope)
            results = [self._output(scope[name], name) for name in outputs]
            for name, value in fixed.items():
                results[:1] = [
                    _only_if_equal(self._builder, self._builder.normalize(x), params[name], value)
                    for x in results[:1]
                ]
            self._builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))
        steps = [relax.transform.ConvertToDataflow(1), rewriting(widening.in_float32)]
        return tvm.transform.Sequential(steps)(_guarded(self._builder.get(), self._symbols.assertions()))

    def _output(self, value: Any, name: str) -> Expr:
        try:
            return _expression(value)
        except Exception as error:
            raise _Refused(f"TVM can't give its output {name}: {last_line(error)}") from error

    def _convert_all(self, nodes: Sequence[Node], scope: Scope) -> None:
        for node in nodes:
            try:
                results, codes = self._convert(node, scope), self._codes_behind(node, scope)
            except _Refused as inner:
                cause = inner.cause.replace(_FAILED, f"{_FAILED}{label(node)}, at its ", 1)
                raise _Refused(cause, inner.settings) from inner.__cause__
            except Exception as error:
                cause = f"{_FAILED}{label(node)}: {last_line(error)}"
                raise _Refused(cause, self._settings(node, scope)) from error
            scope.update(results)
            if codes:
                self._dequantized[id(scope[node.output[0]])] = scope[node.output[0]], codes

    def _codes_behind(self, node: Node, scope: Scope) -> Quantized | None:
        """A product or a gather then reads those, and the floats are dropped unless others need them."""
        if node.op_type == "Transpose" and (codes := self._quantized(scope[node.input[0]])):
            return codes.transposed(attributes_of(node).get("perm", range(len(codes.shape))[::-1]))
        if node.op_type != "DequantizeLinear":
            return None
        return dequantized([scope.get(name) for name in [*node.input, ""][:3]], attributes_of(node))

    def _quantized(self, value: Any) -> Quantized | None:
        return self._dequantized.get(id(value), (None, None))[1]

    def _convert(self, node: Node, scope: Scope) -> Mapping[str, Any]:
        names = operands_of(node)
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return {node.output[0]: numpy_helper.to_array(node.attribute[0].t)}
        if all(isinstance(scope[name], np.ndarray) for name in names) and not node.op_type.startswith(
            _RANDOM
        ):
            return self._runtime.run(node, scope)
        if not domain_of(node) and (sizes := worked_out(node, scope, self._symbols, self._runtime)):
            return sizes
        if node.op_type == "CastLike":
            code = _type_of(scope[node.input[1]]).tensor_type.elem_type
            cast = helper.make_node("Cast", node.input[:1], node.output, to=code, **attributes_of(node))
            return self._convert(cast, scope)
        if node.op_type == "If":
            return self._branches(node, scope)
        if (domain_of(node), node.op_type) in EXPANDED:
            return self._expanded(node, scope)
        try:
            return self._converted(node, scope)
        except Exception:
            schema = schema_of(node, self._opsets)
            has_function = schema and (schema.has_function or schema.has_context_dependent_function)
            if not has_function or self._settings(node, scope):
                raise
        return self._expanded(node, scope)

    def _converted(self, node: Node, scope: Scope) -> dict[str, Expr]:
        op, opset = node.op_type, self._opsets.get("", 1)
        count = max(number for number, name in enumerate(node.output, 1) if name)

        def by_tvm(*operands: Expr | None, op: str = op, **changes: Any) -> Expr:
            attributes = self._tvm._parse_attr(node.attribute) | changes
            attributes = {name: value for name, value in attributes.items() if value is not None}
            attributes["tvm_custom"] = {"name": node.name, "num_outputs": len(node.output)}
            return self._tvm._convert_operator(op, onnx_frontend.onnx_input(operands), attributes, opset)

        values = [scope[name] if name else None for name in node.input]
        is_shaping = not domain_of(node) and shaping.applies(op, values)
        # TVM has no constants of under 8 bits.
        stays = (0, 3) if op == "GatherBlockQuantized" else range(len(values) * is_shaping)
        operands = [
            _expression(x) if isinstance(x, list | np.ndarray | SizeArray) and position not in stays else x
            for position, x in enumerate(values)
        ]
        if is_shaping:
            given = values, attributes_of(node), len(node.output)
            value = shaping.CONVERTERS[op](shaping.Shaping(self._builder, self._symbols, *given, _expression))
        elif converter := BY_DOMAIN.get(domain_of(node), {}).get(op):
            codes = [self._quantized(x) for x in values]
            value = converter(
                Operation(self._builder, operands, codes, attributes_of(node), count, opset, by_tvm)
            )
        elif op in self._known_to_tvm and domain_of(node) in ("", "com.microsoft"):
            value = by_tvm(*operands)
        else:
            raise ValueError("it has no converter" + f" for the domain {node.domain}" * bool(domain_of(node)))
        if not isinstance(value, list):
            value = self._builder.normalize(value) if isinstance(value, relax.Expr) else value
            is_one = (
                "Sequence" in op or op.startswith("Optional") or not isinstance(value.ty, relax.TupleType)
            )
            value = [value] if is_one else [_field(value, n) for n in range(len(value.ty.fields))]
        if len(value) < count:
            raise ValueError(f"it gives only {len(value)} of its {count} results")
        results = {name: self._named(part) for name, part in zip(node.output, value, strict=False) if name}
        if (
            self._symbols.by_name
            and any(map(_lacks_shape, results.values()))
            and not any(map(_lacks_shape, values))
        ):
            shapes = (
                " x ".join(map(extent_text, extents_of(x) or ())) or "one" for x in values if x is not None
            )
            raise ValueError(
                f"its result's shape doesn't follow from those of its operands: {'; '.join(shapes)}"
            )
        return results

    def _named(self, value: Any) -> Any:
        if isinstance(value, ir.GenericConst):
            return value.value.numpy()
        if not isinstance(value, relax.Expr):
            return value
        value = self._builder.normalize(value)
        is_call = isinstance(value, ir.Call | relax.TupleGetItem) and isinstance(value.ty, relax.TensorType)
        return self._builder.emit(value) if is_call else value

    def _expanded(self, node: Node, scope: Scope) -> dict[str, Any]:
        types = {name: _type_of(scope[name]) for name in operands_of(node)}
        model = model_of(node, types, self._opsets)
        chosen = [(domain_of(node), node.op_type)]
        body = onnx.inliner.inline_selected_functions(model, chosen, inline_schema_functions=True).graph.node
        if any(inner.op_type == node.op_type for inner in body):
            raise ValueError("it has no converter, and ONNX has no function for it in this operator set")
        inner: Scope = ChainMap({}, scope)
        self._convert_all(body, inner)
        return {name: inner[name] for name in node.output if name}

    def _branches(self, node: Node, scope: Scope) -> dict[str, Any]:
        condition, graphs = scope[node.input[0]], attributes_of(node)

        def results(graph: Any) -> list[Any]:
            inner: Scope = ChainMap({w.name: numpy_helper.to_array(w) for w in graph.initializer}, scope)
            self._convert_all(graph.node, inner)
            return [inner[value.name] for value in graph.output]

        def branch(graph: Any) -> Expr:
            self._builder.begin_scope(list(self._params))
            self._builder._begin_binding_block()
            try:
                outputs = self._builder.emit(relax.Tuple([_expression(value) for value in results(graph)]))
            finally:
                block = self._builder._end_block()
                self._builder.end_scope()
            return relax.SeqExpr([block], outputs)

        if isinstance(condition, np.ndarray):
            values = results(graphs["then_branch" if condition.item() else "else_branch"])
        else:
            test = self._builder.emit(relax.op.reshape(condition, [])) if condition.ty.ndim else condition
            both = self._builder.emit(
                relax.If(test, branch(graphs["then_branch"]), branch(graphs["else_branch"]))
            )
            values = [self._builder.emit(relax.TupleGetItem(both, n)) for n in range(len(node.output))]
        return dict(zip(node.output, values, strict=True))

    def _settings(self, node: Node, scope: Scope) -> list[str]:
        """The model's inputs that the node's axes and sizes come from. None, if any come from data."""
        positions = SETTINGS.get(node.op_type, ())
        pending = [scope.get(name) for position, name in enumerate(node.input) if position in positions]
        seen: set[Expr] = set()
        while pending:
            if isinstance(value := pending.pop(), relax.Expr):
                for var in set(find(value, ir.Var)) - seen:
                    seen.add(var)
                    pending.append(self._builder.lookup_binding(var))
        found = [given for param, given in self._params.items() if param in seen]
        is_data = any(len(given.shape) > 1 or not _is_short(given) for given in found)
        return [] if is_data else [given.name for given in found]


def _is_short(given: Input) -> bool:
    return all(isinstance(extent, int) and extent <= _SETTING for extent in given.shape)


def _lacks_shape(value: Any) -> bool:
    return isinstance(value, ir.Expr) and isinstance(value.ty, relax.TensorType) and extents_of(value) is None


def _guarded(mod: Module, assertions: Sequence[Expr]) -> Module:
    """They are known only at the end, and must come first."""
    if not assertions:
        return mod
    func, nothing = mod["main"], relax.TupleType([])
    first = relax.BindingBlock([relax.VarBinding(relax.Var("_", nothing), call) for call in assertions])
    body = relax.SeqExpr([first, *func.body.blocks], func.body.body)
    mod["main"] = relax.Function(func.params, body, func.ret_ty, False, func.attrs)
    return relax.transform.Normalize()(mod)


def _expression(value: Any) -> Expr:
    if isinstance(value, SizeArray):
        return value.as_tensor(relax.BlockBuilder.current())
    if isinstance(value, list):
        return relax.Tuple([_expression(part) for part in value])
    if isinstance(value, np.ndarray):
        return constant(value, value.dtype.name)
    if not isinstance(value, ir.Expr):
        raise ValueError("it has no value for an empty optional")
    return value


def _field(fields: Expr, number: int) -> Expr:
    return fields[number] if isinstance(fields, relax.Tuple) else relax.TupleGetItem(fields, number)


def _type_of(value: Any) -> Any:
    dtype = value.dtype if isinstance(value, np.ndarray | SizeArray) else np.dtype(str(value.ty.dtype))
    extents = extents_of(value)
    shape = (
        [None] * value.ty.ndim if extents is None else [n if isinstance(n, int) else None for n in extents]
    )
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def _only_if_equal(builder: Any, result: Expr, given: Expr, value: Array) -> Expr:
    if isinstance(result.ty, relax.TupleType):
        fields = (relax.TupleGetItem(result, number) for number in range(len(result.ty.fields)))
        return relax.Tuple([_only_if_equal(builder, builder.emit(x), given, value) for x in fields])
    pair = (relax.op.astype(x, "int8") if value.dtype == bool else x for x in (given, _expression(value)))
    return unless(relax.op.not_equal(*pair), result)
