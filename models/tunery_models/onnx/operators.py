"""The ONNX operators that are not simply left to TVM."""

from onnx import helper
from tvm import ir, relax

from tunery_core.ir import is_constant
from tunery_core.nodes import Expr
from tunery_models.graph import dimensions
from tunery_models.onnx import arithmetic, norms, quantized, resize, windows
from tunery_models.onnx.operation import Converter, Operation, like, shape_of, unless

op = relax.op

# By their functions, always. TVM takes Attention for Microsoft's operator of that name, and has its own
# softplus in Mish.
EXPANDED = {("", "Attention"), ("", "Mish")}

_REDUCTIONS = ("Max", "Min", "Sum", "Mean", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
# By operator, the positions of the operands that are axes, sizes and the like.
SETTINGS = {
    **{f"Reduce{kind}": (1,) for kind in _REDUCTIONS},
    **dict.fromkeys(("Reshape", "Split", "TopK", "CumSum", "CumProd", "Upsample", "Trilu"), (1,)),
    **dict.fromkeys(("Expand", "Tile", "Squeeze", "Unsqueeze", "SplitToSequence", "CenterCropPad"), (1,)),
    **dict.fromkeys(("OneHot", "Dropout"), (1, 2)),
    **dict.fromkeys(("Resize", "Pad"), (1, 2, 3)),
    "Range": (0, 1, 2),
    "AffineGrid": (1,),
    "MaxUnpool": (2,),
}


def top_k(node: Operation) -> Expr:
    """Where any order will do, a sorted one does."""
    return node.by_tvm(*node.operands, sorted=None)


def concatenation(node: Operation) -> Expr:
    """TVM can't store an empty constant, as a cache is at first."""
    parts = [x for x in node.operands if not any(is_constant(n, 0) for n in dimensions(x) or ())]
    return node.by_tvm(*parts or node.operands)


def split(node: Operation) -> Expr | list[Expr]:
    """An empty part, as when a rotary embedding turns a whole head, would keep its kernel untuned."""
    if not isinstance(node.operand(1), ir.GenericConst) or (sizes := node.known(1)) is None or sizes.all():
        return node.by_tvm(*node.operands)
    axis, shape = node.attributes.get("axis", 0) % node.data.ty.ndim, shape_of(node.data)
    parts: list[Expr] = []
    for size, end in zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True):
        if size:
            parts.append(op.strided_slice(node.data, [axis], [end - size], [end]))
        else:
            parts.append(node.emit(op.zeros([*shape[:axis], 0, *shape[axis + 1 :]], node.dtype)))
    return parts


def space_to_depth(node: Operation) -> Expr:
    if node.attributes.get("mode", "DCR") != "DCR":
        raise ValueError("it ignores the mode")
    return node.by_tvm(node.data)


def suppression(node: Operation) -> Expr:
    raise ValueError("it pads the boxes that it selects to a fixed number")


def expand(node: Operation) -> Expr:
    """A 1 in a shape that is data keeps the operand's size. TVM would take it as it is."""
    data, shape = node.operands
    if isinstance(shape, ir.GenericConst) or shape is None or not isinstance(shape.ty, relax.TensorType):
        return node.by_tvm(data, shape)
    own, (rank,) = shape_of(data), shape_of(shape)
    if rank < len(own):
        shape = node.emit(op.concat([like(shape, [1] * (len(own) - rank)), shape]))
    own = [1] * (rank - len(own)) + own
    return node.by_tvm(data, node.emit(op.where(op.equal(shape, like(shape, 1)), like(shape, own), shape)))


def dropout(node: Operation) -> list[Expr]:
    """In training mode it is random, unless it drops nothing."""
    data, ratio, trains = node.data, node.operand(1), node.operand(2)
    if trains is not None and (not isinstance(trains, ir.GenericConst) or node.known(2)):
        if isinstance(trains, ir.GenericConst) and node.known(1) != 0:
            raise ValueError("it is in training mode, which is random")
        drops = trains if ratio is None else op.logical_and(trains, op.not_equal(ratio, like(ratio, 0)))
        data = unless(drops, data)
    return [data, op.ones_like(node.data, "bool" if node.opset >= 10 else None)]


def cast(node: Operation) -> Expr:
    to = node.attributes["to"]
    for dtype in (helper.tensor_dtype_to_np_dtype(to).name, str(getattr(node.data.ty, "dtype", ""))):
        if dtype.startswith(("float8_e4", "float8_e5")):
            raise ValueError(f"TVM's casts of {dtype} are wrong for NaN and for numbers out of range")
    return node.by_tvm(node.data)


CONVERTERS: dict[str, Converter] = {
    **norms.CONVERTERS,
    **resize.CONVERTERS,
    **windows.CONVERTERS,
    **arithmetic.CONVERTERS,
    **quantized.CONVERTERS,
    "TopK": top_k,
    "Concat": concatenation,
    "Split": split,
    "SpaceToDepth": space_to_depth,
    "NonMaxSuppression": suppression,
    "Expand": expand,
    "Dropout": dropout,
    "Cast": cast,
}
BY_DOMAIN = {"": CONVERTERS, "com.microsoft": quantized.MICROSOFT}
