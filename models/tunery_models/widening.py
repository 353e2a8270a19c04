"""ONNX Runtime works out a 16-bit operator in float32 and rounds once. TVM rounds every step."""

from tvm import ir, relax

from tunery_core.halves import HALVES
from tunery_core.nodes import Expr
from tunery_models.graph import Graph, op_name, with_arguments

_CONVOLUTIONS = {f"nn.conv{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", "_transpose")}
_WINDOW = ("strides", "padding", "output_padding", "dilation", "groups", "data_layout", "kernel_layout")
_OF_SEVERAL_STEPS = {
    *("sum", "mean", "variance", "prod", "cumsum", "sigmoid"),
    *("nn.softmax", "nn.log_softmax", "nn.gelu", "nn.gelu_tanh", "nn.group_norm"),
    *(f"nn.{kind}_pool{rank}d" for kind in ("avg", "adaptive_avg") for rank in (1, 2, 3)),
    *("image.resize2d", "image.resize3d", "image.grid_sample"),
}


def in_float32(graph: Graph, call: Expr) -> Expr | None:
    if not _is_half(call):
        return None
    op, dtype = op_name(call), str(call.ty.dtype)
    # A product keeps its operands, as tensor cores take them.
    if op == "matmul":
        return relax.op.matmul(*call.args, out_dtype="float32").astype(dtype)
    if op in _CONVOLUTIONS:
        fields = {name: getattr(call.attrs, name) for name in _WINDOW if hasattr(call.attrs, name)}
        convolve = getattr(relax.op.nn, op.removeprefix("nn."))
        return convolve(*call.args, **fields, out_dtype="float32").astype(dtype)
    # TVM widens these two by itself, but only from float16.
    if op in _OF_SEVERAL_STEPS or (op in ("nn.layer_norm", "nn.rms_norm") and dtype == "bfloat16"):
        return relax.op.astype(with_arguments(call, *map(_widened, call.args)), dtype)
    return None


def _widened(x: Expr) -> Expr:
    if isinstance(x, relax.Tuple):
        return relax.Tuple([_widened(field) for field in x.fields])
    return relax.op.astype(x, "float32") if _is_half(x) else x


def _is_half(x: ir.Expr) -> bool:
    return isinstance(x.ty, relax.TensorType) and str(x.ty.dtype) in HALVES
