"""Rewrites the arithmetic that TVM's CUDA generator lacks, gets wrong or does slowly."""

import math
import struct

from tvm import ir, tirx

from tunery_core.cuda.accumulation import with_cuda_fma, with_thread_reductions_lowered
from tunery_core.cuda.unpacking import unpacked_in_pairs
from tunery_core.extremes import beats, is_number, with_maxima, with_nan_in_argmaxes, with_nan_in_comparisons
from tunery_core.float8 import has_float8
from tunery_core.halves import HALVES, in_float32, remainder_in_float32
from tunery_core.ir import call_name, dtype_of, find, rewrite, scalars
from tunery_core.nodes import Expr, PrimFunc, Stmt

_NOT_FOR_HALVES = (
    *("log1p", "sinh", "cosh", "asin", "acos", "asinh", "acosh", "atanh"),
    *("atan2", "hypot", "copysign", "nearbyint", "round", "fma", "sigmoid"),
)
_PROMOTED = {"int8": "int32", "int16": "int32", "uint8": "uint32", "uint16": "uint32"}
_OVERFLOWING = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.FloorDiv, tirx.LShift)


def before_lowering(func: PrimFunc) -> PrimFunc:
    func = with_nan_in_argmaxes(with_thread_reductions_lowered(func))
    body = rewrite(
        rewrite(with_maxima(with_nan_in_comparisons(func.body), _extreme), ir.Call, _call),
        tirx.Mod,
        remainder_in_float32,
    )
    return func.with_body(rewrite(body, tirx.For, _loop))


def after_lowering(kernel: PrimFunc) -> PrimFunc:
    """For what TVM's own passes would fold again, or make."""
    body = rewrite(unpacked_in_pairs(with_cuda_fma(kernel.body)), (*_OVERFLOWING, tirx.BitwiseNot), _wrapping)
    return kernel.with_body(rewrite(rewrite(body, tirx.FloatImm, _printable), tirx.Broadcast, _broadcast))


def _extreme(node: Expr) -> Expr:
    """CUDA's gives the other operand for a NaN."""
    sides, greatest = sorted((node.a, node.b), key=is_number), isinstance(node, tirx.Max)
    # Written out twice, nested ones would double with each level.
    names = [tirx.Var("side", side.ty) if find(side, tirx.Select) else side for side in sides]
    if is_number(bound := names[1]):
        value = tirx.Select(names[0] < bound if greatest else names[0] > bound, bound, names[0])
    else:
        value = tirx.Select(beats(names[0], names[1], greatest, tirx.const(True)), *names)
    for name, side in zip(names, sides, strict=True):
        value = value if name is side else tirx.Let(name, side, value)
    return value


def _call(call: Expr) -> Expr:
    name, dtype = call_name(call), dtype_of(call) if isinstance(call.ty, ir.PrimType) else None
    if name in _NOT_FOR_HALVES and dtype in HALVES:
        return in_float32(call).astype(dtype)
    if name in ("popcount", "clz"):
        bits = call.args[0].ty.dtype.bits
        word = call.args[0].astype(f"uint{bits}").astype(f"uint{max(bits, 32)}")
        count = tirx.popcount(word) if name == "popcount" else tirx.clz(word) - max(32 - bits, 0)
        return count.astype(dtype)
    return call


def _loop(loop: Stmt) -> Stmt:
    """A vector of bools is loaded and stored as if each had two bytes, and no vector can be negated.

    The casts of 8-bit floats work on words, of which a vector holds too few.
    """
    if loop.kind != tirx.ForKind.VECTORIZED:
        return loop
    buffers = [load.source for load in find(loop.body, ir.TensorLoad)]
    buffers += [store.buffer for store in find(loop.body, tirx.BufferStore)]
    negated = scalars(find(loop.body, (tirx.Not, tirx.BitwiseNot)))
    converts = any(has_float8(cast) for cast in find(loop.body, tirx.Cast))
    if "bool" not in map(dtype_of, buffers) and loop.loop_var not in set(negated) and not converts:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)


def _wrapping(node: Expr) -> Expr:
    """C computes narrow integers as `int`, so what should wrap around would keep its upper bits."""
    dtype = dtype_of(node)
    if dtype == "bool" and isinstance(node, tirx.BitwiseNot):
        return tirx.Not(node.a)
    if dtype not in _PROMOTED:
        return node
    operands = (node.a,) if isinstance(node, tirx.BitwiseNot) else (node.a, node.b)
    return tirx.Cast(dtype, type(node)(*(x.astype(_PROMOTED[dtype]) for x in operands)))


def _printable(constant: Expr) -> Expr:
    """TVM prints fifteen decimal places, so 1e-30 would become 0; and an infinite bfloat16 as `inff`."""
    value = constant.value
    if dtype_of(constant) == "bfloat16" and not math.isfinite(value):
        return tirx.call_pure_extern("bfloat16", "__float2bfloat16_rn", tirx.FloatImm("float32", value))
    if dtype_of(constant) != "float64" or not math.isfinite(value) or float(f"{value:.15f}") == value:
        return constant
    (bits,) = struct.unpack("q", struct.pack("d", value))
    return tirx.call_pure_extern("float64", "__longlong_as_double", tirx.IntImm("int64", bits))


def _broadcast(vector: Expr) -> Expr:
    """CUDA has vectors of four elements at most, so a longer one of narrow integers is made of words."""
    dtype, lanes = dtype_of(vector.value), vector.ty.dtype.lanes
    if dtype not in _PROMOTED or lanes <= 4:
        return vector
    bits = vector.value.ty.dtype.bits
    ones = tirx.const((2**32 - 1) // (2**bits - 1), "uint32")
    unsigned = (vector.value.astype("int32") & 2**bits - 1).astype("uint32")
    return tirx.reinterpret(dtype_of(vector), tirx.Broadcast(unsigned * ones, lanes * bits // 32))
