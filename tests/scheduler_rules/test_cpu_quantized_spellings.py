"""Unusual ways to write a quantised product, which `cpu_quantized` takes all the same."""

import numpy as np
import pytest
from tvm import te, tirx

from tests.scheduler_rules.quantized_products import arguments_of
from tests.scheduler_rules.tensor_products import script_of
from tests.scheduler_rules.test_cpu_quantized import hint_for
from tests.support.samples import CPU, analysis_of, assert_close, compiled, widened
from tunery_backends.cpu.runner import CpuRunner
from tunery_rules.analysis.quantized import quantized_of

M, N, K = 3, 21, 64
LOW, EIGHT = tirx.const(15, "uint8"), tirx.const(8, "uint8")


def check(inputs, out, oracle):
    analysis = analysis_of(script_of(inputs, out, [1]))
    arguments = arguments_of(analysis)
    # No code or divisor is 0.
    for array in arguments[1:-1]:
        array |= 1
    kernel = compiled(analysis, hint_for(CPU, weight_transform=1))
    assert_close(CpuRunner().run(kernel, arguments)[-1], oracle(*widened(arguments[:-1])))


@pytest.mark.parametrize(
    ("weight", "value"),
    [
        (lambda w: ((w & LOW) - EIGHT).astype("int8"), lambda w: w % 16 - 8),
        (lambda w: 1 / (w & LOW).astype("float32"), lambda w: 1 / (w % 16)),
        (lambda w: tirx.truncmod(w.astype("int32"), 16), lambda w: w % 16),
        (lambda w: tirx.truncdiv(w.astype("int32") - 100, 16), lambda w: np.trunc((w - 100) / 16)),
    ],
    ids=["wraps", "reciprocal", "truncmod", "truncdiv"],
)
def test_any_function_of_four_bits(weight, value):
    x, w = te.placeholder((M, K), "float32", "x"), te.placeholder((N, K), "uint8", "w")
    k = te.reduce_axis((0, K))
    y = te.compute((M, N), lambda i, j: te.sum(x[i, k] * weight(w[j, k]).astype("float32"), k))
    analysis = analysis_of(script_of([x, w], y, [1]))
    assert quantized_of(analysis, analysis.blocks[0]).b.bits == 4
    check([x, w], y, lambda x, w: x @ value(w).T)


def test_lanes_past_the_last_column_divide_by_no_zero():
    x, w = te.placeholder((M, 2, K), "int8", "x"), te.placeholder((N, 2, K), "int8", "w")
    by, k, group = te.placeholder((N, 2), "uint8", "by"), te.reduce_axis((0, K)), te.reduce_axis((0, 2))
    dots = te.compute(
        (M, N, 2), lambda i, j, g: te.sum(x[i, g, k].astype("int32") * w[j, g, k].astype("int32"), k), "dots"
    )
    y = te.compute((M, N), lambda i, j: te.sum(dots[i, j, group] // by[j, group].astype("int32"), group))
    check([x, w, by], y, lambda x, w, by: (np.einsum("igk,jgk->ijg", x, w) // by).sum(-1))


def test_bytes_along_the_output_s_rows_are_packed():
    x, w = te.placeholder((M, K), "uint8", "x"), te.placeholder((N, K), "int8", "w")
    k = te.reduce_axis((0, K))
    y = te.compute((N, M), lambda j, i: te.sum(w[j, k].astype("int32") * x[i, k].astype("int32"), k))
    check([x, w], y, lambda x, w: w @ x.T)
