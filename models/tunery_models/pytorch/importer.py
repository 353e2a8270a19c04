"""From an exported program to Relax, by TVM's converters, held to the dtypes that PyTorch has recorded."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch
import tvm
from torch import fx
from tvm import ir, relax, te, tirx
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tunery_core.arrays import as_array
from tunery_core.errors import BadInput
from tunery_core.halves import HALVES
from tunery_core.ir import is_float
from tunery_core.nodes import Expr
from tunery_models import indices, widening
from tunery_models.graph import Module, building, constant, elementwise, rewriting
from tunery_models.lowering import last_line
from tunery_models.pytorch import scatters
from tunery_models.pytorch.guards import assertion

if TYPE_CHECKING:
    from tunery_models.pytorch.source import TorchSource

op = relax.op

_SIZES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "FloorDiv": tirx.floordiv,
    **dict.fromkeys(("Mod", "PythonMod"), tirx.floormod),
    "Max": tirx.max,
    "Min": tirx.min,
    "Equality": tirx.EQ,
    "Unequality": tirx.NE,
    "StrictLessThan": tirx.LT,
    "LessThan": tirx.LE,
    "StrictGreaterThan": tirx.GT,
    "GreaterThan": tirx.GE,
    "And": tirx.And,
    "Or": tirx.Or,
}
# These take their operands in the result's dtype, as a sum of bytes does, or the root of an integer.
_PROMOTING = (
    "cumsum",
    "cumprod",
    "prod",
    "mean",
    "cat",
    "sqrt",
    "rsqrt",
    "reciprocal",
    "exp",
    "log",
    "sin",
    "cos",
)
_ARITHMETIC = ("add", "sub", "mul", "div", "pow")
_COMPARISONS = {
    "eq": op.equal,
    "ne": op.not_equal,
    "lt": op.less,
    "le": op.less_equal,
    "gt": op.greater,
    "ge": op.greater_equal,
}


def operator_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def label(node: fx.Node) -> str:
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"{operator_of(node)} ({node.name}" + (f", in {modules[-1]})" if modules else ")")


def import_program(source: "TorchSource") -> Module:
    """`main` takes the inputs, and returns a tuple."""
    with warnings.catch_warnings(action="ignore"):
        mod = _Importer().module(source)
    steps = [relax.transform.ConvertToDataflow(1), rewriting(widening.in_float32)]
    return tvm.transform.Sequential(steps)(mod)


class _Importer(ExportedProgramImporter):  # type: ignore[misc]
    convert_map: dict[Any, Callable[[fx.Node], Any]]

    def __init__(self) -> None:
        super().__init__()
        self.block_builder = relax.BlockBuilder()
        self._symbols: dict[str, Expr] = {}
        own: dict[str, Callable[[fx.Node], Any]] = {
            "slice.Tensor": self._slice_of_known_length,
            "cat.default": self._cat_of_any,
            "embedding.default": self._rows,
            "index_select.default": self._selected,
            "index_put.default": functools.partial(self._put, self.convert_map["index_put.default"]),
            "scatter.src": lambda node: scatters.scatter(*self.retrieve_args(node)),
            "scatter_add.default": self._scatter_reduce,
            "scatter_reduce.two": self._scatter_reduce,
            "native_group_norm.default": functools.partial(self._in_float32, self._native_group_norm),
            "addmm.default": self._linear_layer,
            "div.Tensor_mode": self._rounded_quotient,
            "amax.default": functools.partial(self._extreme, op.max),
            "amin.default": functools.partial(self._extreme, op.min),
            "max.dim": functools.partial(self._extreme_and_place, op.max, op.argmax),
            "min.dim": functools.partial(self._extreme_and_place, op.min, op.argmin),
            "log1p.default": functools.partial(self._elementwise, tirx.log1p),
            "expm1.default": functools.partial(self._elementwise, _expm1),
            **{f"{name}.{kind}": self._compared for name in _COMPARISONS for kind in ("Scalar", "Tensor")},
            "convolution.default": functools.partial(
                self._with_bias, self.convert_map["convolution.default"]
            ),
        }
        # In the table, so that the branches of a `cond` get the same.
        self.convert_map = {
            name: functools.partial(self._convert, converter)
            for name, converter in (self.convert_map | own).items()
        }

    def module(self, source: "TorchSource") -> Module:
        program, inputs = source.program, source.inputs
        with _naming("its inputs"):
            params = [relax.Var(node.name, self._type(node.meta["val"])) for node in inputs]
        self.env.update(zip(inputs, params, strict=True))
        # The others are of sizes that data decides, which the program asserts by itself.
        guards = [g for g in source.guards if all(size.name in self._symbols for size in g.free_symbols)]
        builder, asserts = self.block_builder, guards or self._has_assert_async(program.graph_module)
        with building(builder, params, pure=not asserts):
            for guard in guards:
                with _naming(f"its condition {guard}"):
                    builder.emit(assertion(self._size(guard), self._broken(guard, inputs)))
            for node, value in source.constants.items():
                with _naming(f"its weight {node.name}"):
                    self.env[node] = self._constant(value) if node.users else None
            for node in source.nodes:
                with _naming(f"its operator {label(node)}"):
                    self.env[node] = self._value(program, node)
            results = [self.env[x] if isinstance(x, fx.Node) else x for x in source.outputs]
            with _naming("its outputs"):
                fields = [op.null_value() if x is None else x for x in results]
                builder.emit_func_output(
                    relax.Tuple([x if isinstance(x, ir.Expr) else relax.prim_value(x) for x in fields])
                )
        return builder.get()

    def _broken(self, guard: Any, inputs: Sequence[fx.Node]) -> str:
        names = {
            size.node.expr: sympy.Symbol(f"{node.name}.shape[{axis}]")
            for node in reversed(inputs)
            for axis, size in enumerate(node.meta["val"].shape)
            if isinstance(size, torch.SymInt)
        }
        return f"the program was exported only for sizes with {guard.xreplace(names)};"

    def _value(self, program: Any, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return getattr(program.graph_module, str(node.target))
        if isinstance(size := node.meta.get("val"), torch.SymInt):
            with contextlib.suppress(KeyError):
                return self._size(size.node.expr, may_define=False)
        if (converter := self.convert_map.get(getattr(node.target, "__name__", None))) is None:
            raise ValueError("it has no converter")
        return converter(node)

    def _constant(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        array = as_array(value.to_dense())
        # Converters tell a tensor from a number by its being a variable.
        return self.block_builder.emit(constant(array, array.dtype.name))

    def _type(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            raise ValueError("one is a dynamic integer; pass it as a tensor, or take it from a shape")
        extents = [self._size(n.node.expr) if isinstance(n, torch.SymInt) else n for n in value.shape]
        return relax.TensorType(extents, self._convert_data_type(value.dtype))

    def _size(self, size: Any, may_define: bool = True) -> Expr:
        if isinstance(size, sympy.Integer):
            return tirx.IntImm("int64", int(size))
        if isinstance(size, sympy.Symbol):
            if may_define:
                self._symbols.setdefault(size.name, tirx.Var(size.name, "int64"))
            return self._symbols[size.name]
        return functools.reduce(_SIZES[type(size).__name__], (self._size(x, may_define) for x in size.args))

    def _convert(self, converter: Callable[[fx.Node], Any], node: fx.Node) -> Any:
        if not isinstance(wanted := node.meta.get("val"), torch.Tensor):
            return converter(node)
        dtype = self._convert_data_type(wanted.dtype)
        before, name = {operand: self.env[operand] for operand in node.all_input_nodes}, operator_of(node)
        if name in _PROMOTING or (name in _ARITHMETIC and _needs_promotion(node, dtype)):
            self.env.update({operand: self._as(self._tensor(x), dtype) for operand, x in before.items()})
        if name.startswith("scatter"):
            # In Relax a negative index counts from the end. Here it is an error.
            data, axis, index = self.retrieve_args(node)[:3]
            self.env[node.args[2]] = indices.within(self.block_builder, index, data.ty.shape[axis])
        is_scaled = name in ("add", "sub") and node.kwargs.get("alpha", 1) != 1
        result = self._scaled_sum(node, dtype) if is_scaled else converter(node)
        self.env.update(before)
        return self._as(result, dtype)

    def _tensor(self, value: Any, dtype: str | None = None) -> Any:
        """Of a size, or with `dtype`, of a number."""
        if dtype and isinstance(value, int | float):
            return relax.const(value, dtype)
        if ir.is_prim_expr(value):
            return self.block_builder.emit_te(lambda size: te.compute([], lambda: size), value)
        return value

    def _as(self, value: Any, dtype: str) -> Any:
        if not isinstance(value, relax.Expr):
            return value
        value = self.block_builder.normalize(value)
        if not isinstance(value.ty, relax.TensorType):
            return value
        value = value if str(value.ty.dtype) == dtype else op.astype(value, dtype)
        return value if isinstance(value, ir.Var) else self.block_builder.emit(value)

    def _scaled_sum(self, node: fx.Node, dtype: str) -> Expr:
        """TVM ignores `alpha`."""
        left, right = (self._as(self._tensor(x, dtype), dtype) for x in self.retrieve_args(node))
        scaled = right * relax.const(node.kwargs["alpha"], dtype)
        return left + scaled if operator_of(node) == "add" else left - scaled

    def _compared(self, node: fx.Node) -> Expr:
        """TVM gives a number the tensor's dtype, so that integers would be compared with 2 for 2.5."""
        values = [x.meta["val"] if isinstance(x, fx.Node) else x for x in node.args]
        common = torch.result_type(*(0 if isinstance(x, torch.SymInt) else x for x in values))
        dtype = self._convert_data_type(common)
        operands = (self._as(self._tensor(x, dtype), dtype) for x in self.retrieve_args(node))
        return _COMPARISONS[operator_of(node)](*operands)

    def _rounded_quotient(self, node: fx.Node) -> Expr:
        """TVM gives a number 32 bits, whatever the tensor has."""
        dtype, mode = self._convert_data_type(_dtype_of(node)), node.kwargs.get("rounding_mode")
        left, right = (self._as(self._tensor(x, dtype), dtype) for x in self.retrieve_args(node)[:2])
        if mode == "floor":
            return op.floor_divide(left, right)
        return op.trunc(left / right) if mode == "trunc" and is_float(dtype) else left / right

    def _extreme(self, reduce: Callable[..., Expr], node: fx.Node) -> Expr:
        x, *given = self.retrieve_args(node)
        axes, keeps = (*given, None, None)[:2]
        return reduce(x, axes if x.ty.ndim and axes != [] else None, bool(keeps))

    def _extreme_and_place(
        self, reduce: Callable[..., Expr], locate: Callable[..., Expr], node: fx.Node
    ) -> tuple[Expr, Expr]:
        """TVM sorts each row, even where a softmax asks only for its maximum."""
        return self._extreme(reduce, node), self._extreme(locate, node)

    def _elementwise(self, function: Callable[[Expr], Expr], node: fx.Node) -> Expr:
        """For one whose digits near 0 are lost in TVM's form."""
        dtype = "float64" if _dtype_of(node) == torch.float64 else "float32"
        x = self._as(self.retrieve_args(node)[0], dtype)
        return elementwise(self.block_builder, x, function, operator_of(node))

    def _slice_of_known_length(self, node: fx.Node) -> Expr:
        """With symbolic sizes, TVM takes a negative axis or bound as it is."""
        given: list[Any] = list(self.retrieve_args(node))
        x, axis, start, end, step = given + [0, None, None, 1][len(given) - 1 :]
        axis %= x.ty.ndim
        length = node.meta["val"].shape[axis]
        if x.ty.shape is None or not isinstance(length, torch.SymInt | int):
            return self._slice(node)
        size = x.ty.shape[axis]
        try:
            length = self._size(
                length.node.expr if isinstance(length, torch.SymInt) else sympy.Integer(length), False
            )
        except KeyError:
            return self._slice(node)
        if isinstance(size, tirx.IntImm) and all(isinstance(bound, int | None) for bound in (start, end)):
            return op.strided_slice(x, [axis], *([n] for n in slice(start, end, step).indices(int(size))))
        first = start if isinstance(start, ir.Expr) else tirx.IntImm("int64", start or 0)
        first = tvm.sym.Analyzer().simplify(tirx.Select(first < 0, tirx.max(first + size, 0), first))
        return op.strided_slice(x, [axis], [first], [first + length * step], [step], assume_inbound=True)

    def _cat_of_any(self, node: fx.Node) -> Expr:
        """PyTorch passes over an empty vector, whatever the others' rank."""
        parts, axis = (
            self.retrieve_args(node)[0],
            node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0),
        )
        return op.concat([x for x in parts if x.ty.ndim == node.meta["val"].ndim], axis)

    def _rows(self, node: fx.Node) -> Expr:
        table, index = self.retrieve_args(node)[:2]
        return self._taken(table, index, 0)

    def _selected(self, node: fx.Node) -> Expr:
        table, axis, index = self.retrieve_args(node)
        return self._taken(table, index if index.ty.ndim else op.reshape(index, [1]), axis % table.ty.ndim)

    def _taken(self, table: Expr, index: Expr, axis: int) -> Expr:
        """Not as Relax's `take`, for which a negative index counts from the end: here it is an error."""
        return indices.taken(self.block_builder, table, index, axis)

    def _put(self, with_masks: Callable[[fx.Node], Any], node: fx.Node) -> Expr:
        data, places, values, *rest = self.retrieve_args(node)
        if any(index is not None and str(index.ty.dtype) in ("bool", "uint8") for index in places):
            return with_masks(node)
        accumulate = rest[0] if rest else node.kwargs.get("accumulate", False)
        return scatters.index_put(self.block_builder, data, places, values, accumulate)

    def _scatter_reduce(self, node: fx.Node) -> Expr:
        return scatters.scatter_reduce(*self.retrieve_args(node), **node.kwargs)

    def _linear_layer(self, node: fx.Node) -> Expr:
        bias, x, weights = self.retrieve_args(node)
        dtype = "float32" if str(x.ty.dtype) in HALVES else str(x.ty.dtype)
        terms = {"alpha": op.matmul(x, weights, out_dtype=dtype), "beta": self._as(bias, dtype)}
        factors = {name: node.kwargs.get(name, 1) for name in terms}
        product, shift = (
            x if factors[n] == 1 else x * relax.const(factors[n], dtype) for n, x in terms.items()
        )
        return product if factors["beta"] == 0 else shift + product

    def _in_float32(self, converter: Callable[[fx.Node], Expr], node: fx.Node) -> Expr:
        """For an operator that TVM has no bfloat16 form of. Its results are cast as they are picked."""
        halves = {
            x: self.env[x] for x in node.all_input_nodes if _dtype_of(x) in (torch.bfloat16, torch.float16)
        }
        self.env.update({operand: self._as(value, "float32") for operand, value in halves.items()})
        result = converter(node)
        self.env.update(halves)
        return result

    def _with_bias(self, convolve: Callable[[fx.Node], Expr], node: fx.Node) -> Expr:
        """TVM's convolution gives float32, and so can't add a narrower bias."""
        if isinstance(bias := node.args[2], fx.Node):
            self.env[bias] = self._as(self.env[bias], "float32")
        return convolve(node)


def _expm1(x: Expr) -> Expr:
    """By the tangent of the half angle, where a subtraction from 1 would cancel."""
    one, two = (tirx.const(n, x.ty.dtype) for n in (1, 2))
    tangent = tirx.tanh(x / two)
    return tirx.Select(tirx.abs(x) < one, two * tangent / (one - tangent), tirx.exp(x) - one)


def _needs_promotion(node: fx.Node, dtype: str) -> bool:
    """As in `mask * 0.5`, where TVM would make an integer of the number, or with a size as an operand."""
    kinds = [_dtype_of(operand) for operand in node.all_input_nodes]
    if None in kinds or torch.bool in kinds:
        return True
    return is_float(dtype) and not all(kind.is_floating_point for kind in kinds)


def _dtype_of(node: fx.Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


@contextlib.contextmanager
def _naming(what: str) -> Any:
    try:
        yield
    except Exception as error:
        raise BadInput(f"TVM can't import {what}: {last_line(error)}") from error
