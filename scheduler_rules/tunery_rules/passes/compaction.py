"""A scheduled function as TVM's layout passes see it: buffers at their real size, and no aliases."""

from tvm import ir, s_tir, tirx

from tunery_core.extremes import with_nan_in_argmaxes
from tunery_core.ir import call_name, find, sequence, statements
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var

_PLACING = ("LowerCrossThreadReduction", "LowerInitBlock", "PlanAndUpdateBufferAllocationLocation")
_COMPACTING = ("ConvertBlocksToOpaque", "LiftThreadBinding", "CompactBufferAllocation", "UnifyThreadBinding")


def compacted(func: PrimFunc) -> PrimFunc:
    has_blocks = len(find(func.body, s_tir.SBlock)) > 1
    return _after(func, *_PLACING, *_COMPACTING, "LowerMatchBuffer") if has_blocks else func


def without_blocks(func: PrimFunc) -> PrimFunc:
    return _after(func, "LowerInitBlock", "ConvertBlocksToOpaque", "LowerOpaqueBlock")


def plain_nests(func: PrimFunc) -> list[Stmt]:
    """Its loops, without blocks. Each can be a kernel."""
    body = without_blocks(with_nan_in_argmaxes(func)).body
    parts = [s for s in statements(body) if not isinstance(s, tirx.AllocBuffer | tirx.Evaluate)]
    # A named value can't outlive its kernel.
    first = next((position for position, s in enumerate(parts) if isinstance(s, tirx.Bind)), len(parts))
    return parts[:first] + [sequence(parts[first:])] * (first < len(parts))


def _after(func: PrimFunc, *passes: str) -> PrimFunc:
    mod = ir.IRModule({"main": func})
    for name in passes:
        mod = getattr(s_tir.transform, name)()(mod)
    return mod["main"]


def pointee(pointer: Expr) -> Var | None:
    """The buffer that an argument of a call points into."""
    match call_name(pointer):
        case "buffer_data":
            return pointer.args[0]
        case "address_of":
            return pointer.args[0].source
        case "tvm_access_ptr":
            return pointee(pointer.args[1])
    return None
