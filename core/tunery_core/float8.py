"""8-bit floats as bytes, with their casts spelled out. TVM's own conversions differ from target to target.

CUDA's saturate. With these, the reference, the CPU and every GPU round and overflow alike.
"""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from tvm import ir, s_tir, tirx

from tunery_core.ir import call_name, dtype_of, find, rewrite, sequence, substitute
from tunery_core.names import held
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_core.script.allowlist import FLOAT8

_FRACTION_BITS, _BIAS = 23, 127
_INFINITY = 0x7F800000
# What can give an 8-bit float that no buffer holds. A walk doesn't visit the types of these.
_MAKERS = (ir.Call, tirx.Cast, tirx.FloatImm)
_EXPRESSIONS = (*_MAKERS, ir.TensorLoad, tirx.Select, tirx.Broadcast)
_STATEMENTS = (tirx.BufferStore, tirx.Bind, tirx.Evaluate)


def has_float8(root: Any) -> bool:
    return any(map(_is_float8, [*find(root, ir.PrimType), *(node.ty for node in find(root, _MAKERS))]))


def with_float8_as_bytes(func: PrimFunc, *, same_signature: bool = True) -> PrimFunc:
    """`func` itself if it has none. With the `same_signature`, it reads its parameters through views."""
    if not has_float8(func):
        return func
    func = func.with_body(_with_operands_held(func.body))
    holders = {var: _as_bytes(var) for var in find(func, ir.Var) if has_float8(var.ty)}
    plain = substitute(func.with_body(_Bytes(holders).rewritten(func.body)), holders)
    if not same_signature:
        return plain
    pairs = list(zip(func.params, plain.params, strict=True))
    params = [
        tirx.decl_buffer(new.shape, old.dtype, old.name) if dtype_of(old) in FLOAT8 else new
        for old, new in pairs
    ]
    views = [
        tirx.DeclBuffer(view, data=param.data)
        for param, view in zip(params, plain.params, strict=True)
        if not param.same_as(view)
    ]
    return tirx.PrimFunc(params, _after(views, plain.body), attrs=func.attrs)


def _with_operands_held(body: Stmt) -> Stmt:
    """A conversion mentions its operand several times, so a chain of them would grow without bound."""
    names: set[Var] = set()

    def in_steps(stmt: Stmt) -> Stmt:
        choices = (call for call in find(stmt.value, ir.Call) if call_name(call) == "if_then_else")
        guarded = set(find([arm for call in choices for arm in list(call.args)[1:]], tirx.Cast))
        steps: list[Stmt] = []

        def of_a_name(cast: Expr) -> Expr:
            converts = dtype_of(cast) in FLOAT8 or dtype_of(cast.value) in FLOAT8
            if not converts or cast in guarded or isinstance(cast.value, ir.TensorLoad | ir.Var):
                return cast
            names.add(name := tirx.Var("converted", cast.value.ty))
            steps.append(tirx.Bind(name, cast.value))
            return tirx.Cast(dtype_of(cast), name)

        value = rewrite(stmt.value, tirx.Cast, of_a_name)
        if not steps:
            return stmt
        is_bind = isinstance(stmt, tirx.Bind)
        last = tirx.Bind(stmt.var, value) if is_bind else tirx.BufferStore(stmt.buffer, value, stmt.indices)
        return sequence([*steps, last])

    body = rewrite(body, (tirx.BufferStore, tirx.Bind), in_steps)
    return held(body, names) if names else body


def _after(first: list[Stmt], body: Stmt) -> Stmt:
    if not isinstance(body, s_tir.SBlockRealize):
        return sequence([*first, body])
    root = body.block
    inside = sequence([*first, root.body])
    block = s_tir.SBlock(
        [], [], [], root.name_hint, inside, None, root.alloc_buffers, root.match_buffers, root.annotations
    )
    return s_tir.SBlockRealize([], True, block)


def _is_float8(kind: ir.Type) -> bool:
    """Of a scalar or a vector."""
    return isinstance(kind, ir.PrimType) and str(kind.dtype).startswith(FLOAT8)


def _byte_type(kind: ir.PrimType) -> ir.PrimType:
    _, cross, lanes = str(kind.dtype).partition("x")
    return ir.PrimType(f"uint8{cross}{lanes}") if _is_float8(kind) else kind


def _as_bytes(var: Var) -> Var:
    """A buffer, a pointer or a named value."""
    return tirx.Var(var.name, rewrite(var.ty, ir.PrimType, _byte_type))


class _Bytes:
    """Each 8-bit float becomes a reinterpreted byte, which whatever uses it then takes as the byte."""

    def __init__(self, holders: Mapping[Var, Var]) -> None:
        self._holders = holders

    def rewritten(self, body: Stmt) -> Stmt:
        return rewrite(body, (*_EXPRESSIONS, *_STATEMENTS), self._node)

    def _node(self, node: Any) -> Any:
        if isinstance(node, _STATEMENTS):
            return self._statement(node) if _is_float8(node.value.ty) else node
        if isinstance(node, tirx.Cast):
            return self._cast(node)
        if isinstance(node, ir.Call):
            return self._call(node)
        if not _is_float8(node.ty):
            return node
        if isinstance(node, ir.TensorLoad):
            byte = tirx.BufferLoad(self._holders[node.source], node.indices)
        elif isinstance(node, tirx.FloatImm):
            byte = tirx.const(int(np.float32(node.value).astype(dtype_of(node)).view(np.uint8)), "uint8")
        elif isinstance(node, tirx.Broadcast):
            byte = tirx.Broadcast(self._byte(node.value), node.ty.dtype.lanes)
        else:
            byte = tirx.Select(node.condition, self._byte(node.true_value), self._byte(node.false_value))
        return tirx.reinterpret(dtype_of(node), byte)

    def _byte(self, value: Expr) -> Expr:
        if not _is_float8(value.ty):
            return value
        return self._holders[value] if isinstance(value, ir.Var) else value.args[0]

    def _statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.Evaluate):
            return tirx.Evaluate(self._byte(stmt.value))
        if isinstance(stmt, tirx.Bind):
            return tirx.Bind(self._holders[stmt.var], self._byte(stmt.value))
        return tirx.BufferStore(self._holders[stmt.buffer], self._byte(stmt.value), stmt.indices)

    def _call(self, call: Expr) -> Expr:
        if not any(has_float8(part.ty) for part in (call, *call.args)):
            return call
        kind, operands = rewrite(call.ty, ir.PrimType, _byte_type), list(map(self._byte, call.args))
        if call_name(call) == "reinterpret" and operands[0].ty == kind:
            plain = operands[0]
        else:
            plain = ir.Call(call.op, operands, attrs=call.attrs, ret_ty=kind)
        return tirx.reinterpret(dtype_of(call), plain) if _is_float8(call.ty) else plain

    def _cast(self, cast: Expr) -> Expr:
        value, source, dtype = cast.value, dtype_of(cast.value), dtype_of(cast)
        if source not in FLOAT8 and dtype not in FLOAT8:
            return cast
        if source == dtype:
            return value
        if source in FLOAT8:
            value = _widened(self._byte(value).astype("int32"), source)
        if dtype not in FLOAT8:
            return value.astype(dtype)
        return tirx.reinterpret(dtype, _narrowed(_bits_of_single(value), dtype).astype("uint8"))


def _bits_of_single(value: Expr) -> Expr:
    """A float64 first loses its last bits, but for a mark that keeps it from being taken for a tie."""
    if dtype_of(value) == "float64":
        bits, low = tirx.reinterpret("int64", value), tirx.const((1 << 40) - 1, "int64")
        value = tirx.reinterpret("float64", (bits | (bits & low) + low) & tirx.const(-1 << 40, "int64"))
    return tirx.reinterpret("int32", value.astype("float32"))


def _widened(byte: Expr, dtype: str) -> Expr:
    """No step has a subnormal float32, which would slow a CPU down."""
    limits, size = ml_dtypes.finfo(dtype), byte & 0x7F
    shifted = size << _FRACTION_BITS - limits.nmant
    normal = shifted + (_BIAS + limits.minexp - 1 << _FRACTION_BITS)
    subnormal = size.astype("float32") * tirx.FloatImm("float32", float(limits.smallest_subnormal))
    finite = tirx.Select(size < 1 << limits.nmant, tirx.reinterpret("int32", subnormal), normal)
    # In e5m2 the first pattern past the numbers is infinity. The others, and e4m3's only one, are NaN.
    bits = tirx.Select(size > _largest(dtype), shifted | _INFINITY, finite)
    sign = (byte.astype("uint32") & tirx.const(0x80, "uint32")) << tirx.const(24, "uint32")
    return tirx.reinterpret("float32", bits.astype("uint32") | sign)


def _narrowed(bits: Expr, dtype: str) -> Expr:
    """To nearest, ties to even. What overflows is the pattern past the largest number."""
    limits, size = ml_dtypes.finfo(dtype), bits & 0x7FFFFFFF
    dropped = _FRACTION_BITS - limits.nmant
    moved = size - (_BIAS + limits.minexp - 1 << _FRACTION_BITS)
    normal = moved + ((1 << dropped - 1) - 1) + (size >> dropped & 1) >> dropped
    # Beside this number, a float32's last place is the subnormals' step.
    large = np.float32(limits.smallest_subnormal) * np.float32(2**_FRACTION_BITS)
    total = tirx.reinterpret("float32", size) + tirx.FloatImm("float32", float(large))
    subnormal = tirx.reinterpret("int32", total) - int(large.view(np.int32))
    is_subnormal = size < _BIAS + limits.minexp << _FRACTION_BITS
    number = tirx.Select(is_subnormal, subnormal, tirx.min(normal, _largest(dtype) + 1))
    return tirx.Select(size > _INFINITY, 0x7F, number) | bits >> 24 & 0x80


def _largest(dtype: str) -> int:
    return int(np.asarray(ml_dtypes.finfo(dtype).max).view(np.uint8))
