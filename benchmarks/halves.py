"""Tunes each kernel in float32, float16 and bfloat16 with the default budget, then times the three in turns.

make bench-halves
.venv/bin/python -m benchmarks.halves matmul silu_gate --threads 2
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx, topi

from benchmarks import tuner
from tunery_core.halves import HALVES
from tunery_core.tensors import as_tensor

_DTYPES = ("float32", *HALVES)
# Of the largest element. A kernel rounds its result, and may round a few values on the way.
_TOLERANCES = {"float16": 2**-8, "bfloat16": 2**-5}


def _product(a: Any, b: Any, transposed: bool, sums: str | None = "float32") -> Any:
    """It sums in the operands' own dtype if `sums` is None."""
    k, dtype = te.reduce_axis((0, a.shape[1])), sums or a.dtype

    def element(i: Any, j: Any) -> Any:
        return te.sum(a[i, k].astype(dtype) * (b[j, k] if transposed else b[k, j]).astype(dtype), k)

    return te.compute((a.shape[0], b.shape[0 if transposed else 1]), element, "product")


def _gelu(x: Any) -> Any:
    half, one, root = (tirx.const(number, x.dtype) for number in (0.5, 1, 0.5**0.5))
    return x * half * (topi.erf(x * root) + one)


def _silu_gate(x: Any) -> Any:
    rows, width = x.shape[0], x.shape[1] // 2
    return te.compute((rows, width), lambda i, j: x[i, j] * tirx.sigmoid(x[i, j]) * x[i, j + width], "y")


def _layer_norm(*inputs: Any) -> Any:
    """In float32, as a model's is."""
    return topi.nn.layer_norm(*(x if str(x.dtype) == "float32" else x.astype("float32") for x in inputs), [1])


_NN, _NT = (functools.partial(_product, transposed=transposed) for transposed in (False, True))
# How each is computed, and the shapes of its inputs. The result is cast to their dtype.
KERNELS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "matmul": (_NN, [(1024, 1024)] * 2),
    "matmul_nt": (_NT, [(512, 1024), (1024, 1024)]),
    "matmul_own_sums": (functools.partial(_NT, sums=None), [(128, 256), (256, 256)]),
    "matmul_bias_gelu": (
        lambda a, b, bias: _gelu(_NT(a, b).astype(a.dtype) + bias),
        [(128, 384), (1536, 384), (1536,)],
    ),
    "gemv_nt": (_NT, [(1, 4096), (4096, 4096)]),
    "gemv_nn": (_NN, [(1, 4096), (4096, 4096)]),
    "gemv_own_sums": (functools.partial(_NT, sums=None), [(1, 512), (256, 512)]),
    "silu_gate": (_silu_gate, [(16, 2048)]),
    "gelu": (_gelu, [(128, 1536)]),
    "tanh": (topi.tanh, [(128, 1536)]),
    "softmax": (topi.nn.softmax, [(512, 1024)]),
    "layer_norm": (_layer_norm, [(512, 768), (768,), (768,)]),
    "rms_norm": (lambda x, g: topi.nn.rms_norm(x, g, [1]), [(64, 4096), (4096,)]),
}


def script_of(name: str, dtype: str) -> str:
    compute, shapes = KERNELS[name]
    inputs = [te.placeholder(shape, dtype, f"x{position}") for position, shape in enumerate(shapes)]
    result = compute(*inputs)
    result = result if str(result.dtype) == dtype else result.astype(dtype)
    return str(te.create_prim_func([*inputs, result]).script())


def race(name: str, threads: int) -> list[float]:
    """Each dtype's median, on the same numbers. Their results are compared first."""
    scripts = [script_of(name, dtype) for dtype in _DTYPES]
    with tuner.fresh_tuner(threads) as own:
        kernels = [own.tune(script).result.build() for script in scripts]
    numbers = tuner.random_arguments(scripts[-1])
    arrays = [[array.astype(dtype) for array in numbers] for dtype in _DTYPES]
    # DLPack can't carry NumPy's bfloat16, so each call would spend longer on those than a small kernel runs.
    tensors = [map(as_tensor, given) for given in arrays]
    calls = [functools.partial(kernel, *given) for kernel, given in zip(kernels, tensors, strict=True)]
    for call in calls:
        call()
    expected, *results = (given[-1].astype("float32") for given in arrays)
    for dtype, result in zip(HALVES, results, strict=True):
        np.testing.assert_allclose(result, expected, atol=_TOLERANCES[dtype] * np.abs(expected).max())
    return tuner.race(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="KERNEL", help=", ".join(KERNELS))
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.names) - set(KERNELS):
        parser.error(f"no kernel named {', '.join(unknown)}")
    tuner.use_threads(options.threads)
    columns = "".join(f" {dtype}, ms | times as fast |" for dtype in HALVES)
    print(f"| kernel | float32, ms |{columns}\n|" + " --- |" * 6)
    for name in options.names or KERNELS:
        single, *halves = race(name, options.threads)
        figures = "".join(f" {half:.3g} | {single / half:.2f} |" for half in halves)
        print(f"| `{name}` | {single:.3g} |{figures}", flush=True)


if __name__ == "__main__":
    main()
