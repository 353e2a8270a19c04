"""Rewrites the arithmetic that TVM's LLVM generator lacks or gets wrong."""

import ml_dtypes
import numpy as np
from tvm import ir, s_tir, sym, tirx

from tunery_core.bounds.integers import COMPARISONS
from tunery_core.extremes import is_nan, is_number, with_maxima, with_nan_in_argmaxes, with_nan_in_comparisons
from tunery_core.float8 import with_float8_as_bytes
from tunery_core.halves import HALVES, in_float32, remainder_in_float32
from tunery_core.ir import accesses, call_name, dtype_of, find, rewrite, scalars
from tunery_core.names import held
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_core.script.allowlist import MATH

# The one scope whose small arrays TVM puts on the stack, from where LLVM takes them into registers.
STACK = "global"
_FROM_LIBM = (
    # TVM spells these out by `exp`, `log`, `sin` and `cos`, which loses digits: its tanh(1e-8) is 0.
    *("tanh", "atanh", "exp10", "tan"),
    # It fails on a vector of these.
    *("sinh", "cosh", "asinh", "acosh", "asin", "acos", "atan", "log1p", "erf", "atan2", "hypot", "copysign"),
)
_EXACT_IN_HALVES = ("fabs", "if_then_else", "isnan")
_BY_LANE = ("call_pure_extern", "clz", "if_then_else")
# A larger operand is not written out again, or nested maxima would grow without bound.
_REPEATED_NODES = 64


def with_true_arithmetic(func: PrimFunc) -> PrimFunc:
    """Returns `func` itself if there is nothing to mend."""
    func = with_float8_as_bytes(func)
    body = with_maxima(with_nan_in_comparisons(with_nan_in_argmaxes(func.body)), _extreme)
    body = rewrite(rewrite(body, tirx.FloatImm, _constant), ir.Call, _call)
    body = rewrite(rewrite(body, tirx.Mod, remainder_in_float32), (tirx.Add, tirx.Sub, tirx.Mul), _wrapping)
    body = without_bfloat16_names(rewrite(rewrite(body, COMPARISONS, _of_numbers), tirx.Cast, _cast))
    body = rewrite(body, tirx.For, _without_bfloat16_broadcasts)
    if names := {name for loop in find(body, tirx.For) for name in _names_taken_apart(loop)}:
        body = held(body, names, STACK)
    return func if body.same_as(func.body) else func.with_body(body)


def _extreme(node: Expr) -> Expr:
    """TVM's gives its second operand if either is a NaN."""
    if is_number(node.a):
        return node
    small, large = sorted((node.a, node.b), key=lambda side: (not is_number(side), _size(side)))
    if is_number(small):
        return type(node)(small, large)
    if _size(small) <= _REPEATED_NODES:
        return tirx.Select(is_nan(small), small, type(node)(small, large))
    name = "llvm.maximum" if isinstance(node, tirx.Max) else "llvm.minimum"
    return tirx.call_llvm_pure_intrin(dtype_of(node), name, small, large)


def _of_numbers(comparison: Expr) -> Expr:
    """TVM would compare two truth values as floats."""
    if dtype_of(comparison.a) != "bool":
        return comparison
    return type(comparison)(comparison.a.astype("int32"), comparison.b.astype("int32"))


def _size(expr: Expr) -> int:
    return len(find(expr, ir.Expr))


def _wrapping(node: Expr) -> Expr:
    """TVM tells LLVM that unsigned arithmetic never wraps, as a hash does. At twice the width it doesn't."""
    if (wide := {"uint32": "uint64", "uint64": "uint128"}.get(dtype := dtype_of(node))) is None:
        return node
    if isinstance(node, tirx.Sub):
        total = tirx.Cast(wide, node.a) + tirx.Cast(wide, ~node.b) + tirx.const(1, wide)
        return tirx.Cast(dtype, total)
    return tirx.Cast(dtype, type(node)(tirx.Cast(wide, node.a), tirx.Cast(wide, node.b)))


def _constant(constant: Expr) -> Expr:
    if dtype_of(constant) != "bfloat16":
        return constant
    with np.errstate(over="ignore"):
        rounded = float(np.float32(constant.value).astype(ml_dtypes.bfloat16))
    return constant if rounded == constant.value else tirx.FloatImm("bfloat16", rounded)


def _call(call: Expr) -> Expr:
    name = call_name(call)
    if name == "reinterpret":
        return _reinterpreted(call)
    if name not in MATH:
        return call
    dtype = dtype_of(call)
    if name == "isnan":
        return _by_bits(call.args[0])
    if dtype in HALVES and name not in _EXACT_IN_HALVES:
        return _call(in_float32(call)).astype(dtype)
    # This is what TVM makes of it, but only after it has given up on vectorizing the loop.
    if name == "rsqrt":
        return tirx.const(1, dtype) / tirx.sqrt(call.args[0])
    # To TVM they are one function, of which it vectorizes only this spelling.
    if name == "nearbyint":
        return tirx.call_intrin(dtype, "tirx.round", *call.args)
    if name in _FROM_LIBM:
        return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *call.args)
    return call


def _reinterpreted(call: Expr) -> Expr:
    """TVM would take the bits of the float32 that it holds a bfloat16 in."""
    (value,), dtype = call.args, str(getattr(call.ty, "dtype", ""))
    if not isinstance(value, tirx.Cast) or dtype_of(value) != "bfloat16" or dtype not in ("int16", "uint16"):
        return call
    return (tirx.reinterpret("uint32", value.astype("float32")) >> _word(16)).astype(dtype)


def _by_bits(value: Expr) -> Expr:
    """TVM vectorizes no loop that holds its `isnan`."""
    dtype = "float64" if dtype_of(value) == "float64" else "float32"
    word = dtype.replace("float", "int")
    infinity, all_but_sign = int(np.array(np.inf, dtype).view(word)), int(np.iinfo(word).max)
    size = tirx.reinterpret(word, value.astype(dtype)) & tirx.const(all_but_sign, word)
    return size > tirx.const(infinity, word)


def _cast(cast: Expr) -> Expr:
    """TVM takes bfloat16 for float32 until it is stored, and then rounds some NaNs to zero."""
    source, dtype = dtype_of(cast.value), dtype_of(cast)
    # TVM fails to work out the range of a vector of comparisons, unless they are a choice's condition.
    if source == "bool" != dtype and not isinstance(cast.value, ir.TensorLoad | ir.Var):
        return tirx.Select(cast.value, tirx.const(1).astype(dtype), tirx.const(0).astype(dtype))
    if dtype == "float16" and source == "float64":
        return _rounded_to_odd(cast.value).astype(dtype)
    if dtype != "bfloat16" or source in ("bool", "int8", "uint8", "bfloat16"):
        return cast
    single = _rounded_to_odd(cast.value)
    bits = tirx.reinterpret("uint32", single)
    nearest = bits + _word(0x7FFF) + (bits >> _word(16) & _word(1)) & _word(0xFFFF0000)
    is_no_nan = single <= tirx.FloatImm("float32", np.inf)
    kept = tirx.Select(is_no_nan, nearest, _word(0x7FC00000)) if "float" in source else nearest
    return tirx.Cast(dtype, tirx.reinterpret("float32", kept))


def _rounded_to_odd(value: Expr) -> Expr:
    """As a float32 that no further rounding can take for a tie, unless the value is one."""
    source = dtype_of(value)
    if source not in ("int32", "uint32", "int64", "uint64", "float64"):
        return value.astype("float32")
    double = value.astype("float64")
    if source in ("int64", "uint64"):
        # The bits that a float64 can't hold leave a mark in the last that it can.
        low = tirx.const(0x7FF, source)
        marked = (value | (value & low) + low) >> tirx.const(11, source)
        large = tirx.abs(double) >= tirx.FloatImm("float64", 2.0**53)
        double = tirx.Select(large, marked.astype("float64") * tirx.FloatImm("float64", 2.0**11), double)
    # Likewise for all but 13, which is two more than a float16 has.
    bits, low = tirx.reinterpret("int64", double), tirx.const((1 << 40) - 1, "int64")
    return tirx.reinterpret("float64", (bits | (bits & low) + low) & tirx.const(-1 << 40, "int64")).astype(
        "float32"
    )


def _word(value: int) -> Expr:
    return tirx.const(value, "uint32")


def _without_bfloat16_broadcasts(loop: Stmt) -> Stmt:
    """TVM fails to store one bfloat16 to all lanes. LLVM vectorizes the plain loop."""
    stored = (
        {dtype_of(store.buffer) for store in find(loop.body, tirx.BufferStore)}
        if loop.kind == tirx.ForKind.VECTORIZED
        else ()
    )
    if "bfloat16" not in stored:
        return loop
    analyzer = sym.Analyzer()
    analyzer.bind(loop.loop_var, ir.Range.from_min_extent(loop.min, loop.extent))
    values = (
        x.value for x in accesses(loop.body) if x.value is not None and dtype_of(x.buffer) == "bfloat16"
    )
    if all(loop.loop_var in set(scalars(analyzer.simplify(value, steps=3))) for value in values):
        return loop
    return tirx.For(
        loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body, None, loop.annotations
    )


def _names_taken_apart(loop: Stmt) -> set[Var]:
    """All of a vector's names, if TVM runs any of its statements lane by lane.

    There it would leave a name that is used undefined, and give one that is bound the last lane's value.
    """
    if loop.kind != tirx.ForKind.VECTORIZED or not (binds := find(loop.body, tirx.Bind)):
        return set()
    own = {bind.var for bind in binds}
    varying = {loop.loop_var, *own}
    for realize in reversed(find(loop.body, s_tir.SBlockRealize)):
        bindings = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        varying.update([axis.var for axis, value in bindings if varying.intersection(scalars(value))])

    def takes_apart(call: Expr) -> bool:
        name = call_name(call)
        deciding = call.args[0] if name == "if_then_else" else call
        return name in _BY_LANE and not varying.isdisjoint(scalars(deciding))

    return own if any(map(takes_apart, find(loop.body, ir.Call))) else set()


def without_bfloat16_names(body: Stmt) -> Stmt:
    """TVM miscompiles a named value that involves bfloat16."""

    def involves_it(bind: Stmt) -> bool:
        # A walk doesn't visit the types of casts, calls and constants.
        made = (node.ty for node in find(bind.value, (tirx.Cast, ir.Call, tirx.FloatImm)))
        return any(str(kind.dtype) == "bfloat16" for kind in find([bind.var, bind.value, *made], ir.PrimType))

    names = {bind.var for bind in find(body, tirx.Bind) if involves_it(bind)}
    return held(body, names, STACK) if names else body
