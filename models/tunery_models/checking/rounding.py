"""How an operator of ONNX or PyTorch rounds, by its name, and noise of that size."""

import math
import re
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from tunery_core.ir import is_float
from tunery_core.tensors import Array
from tunery_models.source import Noise, Rounding

# They only move, choose or compare values. Names are in lower case, without underscores.
_EXACT = re.compile(
    r"abs|alias|a?max(imum)?|a?min(imum)?|cat|ceil|clamp(min|max)?|clip|clone|compress|concat|constant\w*"
    r"|copy|depthtospace|dropout|embedding|expand|flatten|flip|floor|full\w*|gather\w*|getitem|hardtanh"
    r"|identity|index(select)?|\w*maxpool\w*|neg|pad|permute|reduce(max|min)|relu|repeat|reshape|round"
    r"|select|sign|slice|sort|spacetodepth|split\w*|(un)?squeeze|tile|topk|transpose|trilu|trunc|view|where"
)
_PRODUCT = re.compile(r"\w*(matmul|conv|attention)\w*|gemm|einsum|linear|(add)?(b?mm|mv)|baddbmm|dot")
_ALONG_ROWS = re.compile(r"\w*(softmax|layernorm|rmsnorm)\w*")
_OVER_ALL = re.compile(r"\w*(groupnorm|instancenorm|variancenorm|cumsum|cumprod)\w*")
# The coordinates of these are rounded, which matters more the larger they are.
_RESAMPLING = re.compile(r"resize|upsample\w*|gridsampl\w*|roialign")
_ABSOLUTE = re.compile(r"\w*(sigmoid|gelu|erf|softplus|mish|silu|swish|logsoftmax)\w*|[cs]?elu")

# In float32 and float64 an operator may be some roundings out, since a library's functions are.
_ROUNDINGS = 4
_SAMPLE = 4096


def rounding_of(operator: str, operands: Sequence[Sequence[int]], result: Sequence[int]) -> Rounding | None:
    """From the shapes of its operands and result. None if every implementation gives the same bits."""
    name = operator.lower().replace("_", "")
    if _EXACT.fullmatch(name):
        return None
    *_, second, largest = sorted([1, 1, *map(math.prod, operands)])
    outputs = max(math.prod(result), 1)
    if _PRODUCT.fullmatch(name):
        terms = math.isqrt(largest * second // outputs)
    elif _ALONG_ROWS.fullmatch(name):
        terms = max(result[-1:], default=1)
    elif _RESAMPLING.fullmatch(name):
        terms = max(result, default=1) ** 2
    else:
        terms = largest if _OVER_ALL.fullmatch(name) else largest // outputs
    return Rounding(max(terms, 1), absolute=bool(_ABSOLUTE.fullmatch(name)))


def seeded_noise(seed: int, sign: int) -> Noise:
    """A few times the error that an operator's rounding makes. The two signs of a seed mirror each other."""
    rng = np.random.default_rng(seed)

    @np.errstate(all="ignore")
    def noisy(result: Array, rounding: Rounding) -> Array:
        if not is_float(result.dtype.name) or result.itemsize < 2:
            return result
        wide = result.astype(np.float64 if result.itemsize == 8 else np.float32)
        draws = sign * rng.standard_normal(wide.shape, np.float32)
        # Masks, counts and positions are exact in any order.
        if result.size > 1 and np.abs(wide).max() < 2**7 and (wide == np.rint(wide)).all():
            return result
        size, epsilon = np.abs(wide), float(ml_dtypes.finfo(wide.dtype).eps)
        own = float(ml_dtypes.finfo(result.dtype).eps)
        deviation = max(own, _ROUNDINGS * epsilon) * size
        if rounding.terms > 1:
            # Terms that cancel leave their errors behind. A 16-bit sum is rounded again with its bias.
            deviation = deviation + max(epsilon * math.sqrt(rounding.terms), own / 2) * (size + typical(wide))
        if rounding.absolute:
            # ONNX Runtime works some of these out in float32 even for float64.
            deviation = deviation + float(np.finfo(np.float32).eps)
        moved = np.asarray(wide + draws * deviation).astype(result.dtype)
        # A mask is filled with the least number there is, which is no nearer to overflow for that.
        return np.where(np.isfinite(moved), moved, result)

    return noisy


def typical(values: Array) -> float:
    """The median size of the elements, even where most of them are a mask's zeros or huge numbers."""
    if values.size > _SAMPLE:
        values = np.random.default_rng(0).choice(values.ravel(), _SAMPLE)
    sizes = np.abs(values[np.isfinite(values) & (values != 0)].astype(np.float64))
    if not sizes.size:
        return 0
    least, median = np.quantile(sizes, [0.01, 0.5], method="lower")
    return min(float(median), 64 * float(least))
