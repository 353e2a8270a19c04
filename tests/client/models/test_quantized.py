"""Quantised ONNX models: ONNX Runtime's numbers, from weights that stay narrow, by the quantised kernels."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tunery
from tests.support.models import OnnxGraph, checked, constant_bytes, onnx_runtime, run
from tunery.models.tuning import CheckedModel
from tunery_core.script.parse import parse
from tunery_models.lowering import lower
from tunery_models.onnx.file import load_onnx
from tunery_models.quantized import rounding
from tunery_rules.analysis.function import analyze
from tunery_rules.analysis.quantized import quantized_products

MICROSOFT = {"domain": "com.microsoft"}


def codes(g, dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return g.constant(g.rng.integers(limits.min, limits.max + 1, shape), dtype)


def scales(g, *shape, dtype="float32"):
    return g.constant(g.rng.uniform(0.01, 0.02, shape), dtype)


def pair(g, x, dtype="uint8"):
    scale, zero = g.constant(0.03), g.constant(120 if dtype == "uint8" else -3, dtype)
    return g("DequantizeLinear", g("QuantizeLinear", x, scale, zero), scale, zero)


def in_blocks(g, x, k, n, bits=4, size=32, zero=None, bias=False, dtype="float32", **attributes):
    count = -(-k // size)
    zeros = {
        None: lambda: "",
        "packed": lambda: codes(g, "uint8", n, -(-count * bits // 8)),
        "float": lambda: g.constant(g.rng.uniform(0, 2**bits, (n, count)), dtype),
    }
    operands = [
        codes(g, "uint8", n, count, size * bits // 8),
        scales(g, n, count, dtype=dtype),
        zeros[zero](),
    ]
    operands += ["", g.constant(g.rng.standard_normal(n), dtype)] * bias
    return g("MatMulNBits", x, *operands, K=k, N=n, bits=bits, block_size=size, **attributes, **MICROSOFT)


def dynamic(g, x, k, n):
    steps, scale, zero = g("DynamicQuantizeLinear", x, results=3)
    sums = g("MatMulInteger", steps, codes(g, "int8", k, n), zero, g.constant([0] * n, "int8"))
    return g("Add", g("Mul", g("Cast", sums, to=1), g("Mul", scale, scales(g, n))), g.weights(n))


def agrees(path, products=1):
    """It passes its check, and is no larger. Returns its kernels, of which `products` are quantised ones."""
    source = load_onnx(path, {})
    kernels = CheckedModel(source, None, None).tally.kernels
    assert not [kernel.problem for kernel in kernels if kernel.problem]
    assert constant_bytes(lower(source.module)) <= 1.1 * path.stat().st_size
    assert sum(len(quantized_products(analyze(parse(k.script), {}))) for k in kernels) == products
    return kernels


@pytest.mark.every(15, rest=2)
@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("zero", [None, "packed", "float"])
@pytest.mark.parametrize(
    ("bits", "size", "k"), [(2, 32, 96), (2, 16, 40), (4, 32, 96), (4, 16, 75), (8, 64, 100)]
)
def test_weights_in_blocks(tmp_path, bits, size, k, zero, level):
    g = OnnxGraph(x=("float32", [2, 5, k]))
    y = g("Relu", in_blocks(g, "x", k, 24, bits, size, zero, bias=k > 75, accuracy_level=level))
    path = g.save(tmp_path / "m.onnx", y)
    if (bits, zero) == (8, "float"):
        with pytest.raises(tunery.BadInput, match="zero points"):
            checked(load_onnx(path, {}))
        return
    rounds = level == 4 and zero != "float" and (bits, size) != (2, 16)
    assert len(agrees(path)) == 1 + rounds


def test_level_4_rounds_as_onnx_runtime_does_and_other_levels_dont(tmp_path):
    x = np.random.default_rng(1).standard_normal((3, 64), np.float32)
    x[1, :32] = 0
    outputs = []
    for level in (1, 4):
        g = OnnxGraph(x=("float32", [3, 64]))
        path = g.save(tmp_path / "m.onnx", in_blocks(g, "x", 64, 16, accuracy_level=level))
        outputs += run(lower(load_onnx(path, {}).module), x)
        assert_allclose(outputs[-1], onnx_runtime(path, x=x)[0], atol=2e-6)
    assert np.abs(outputs[0] - outputs[1]).max() > 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize("level", [0, 4])
def test_weights_in_blocks_in_float16_by_a_vector(tmp_path, level):
    g = OnnxGraph(x=("float16", [64]))
    agrees(g.save(tmp_path / "m.onnx", in_blocks(g, "x", 64, 24, dtype="float16", accuracy_level=level)))


@pytest.mark.thorough
def test_a_slight_fault_does_not_hide_behind_the_rounding_of_blocks(tmp_path, monkeypatch):
    g, x = OnnxGraph(x=("float32", [16, 128])), "x"
    for _ in range(6):
        x = in_blocks(g, x, 128, 128, accuracy_level=4)
    path = g.save(tmp_path / "m.onnx", x)
    checked(load_onnx(path, {}))
    monkeypatch.setattr(rounding, "_STEPS", 126)
    with pytest.raises(tunery.BadInput, match="first at the operator MatMulNBits"):
        checked(load_onnx(path, {}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"K": 128}, "not 8 rows of 4 blocks"), ({"bits": 3}, "3 bits"), ({"K": 60}, "K is 60")],
)
def test_weights_that_dont_fit_their_attributes_are_refused(tmp_path, changes, cause):
    g, given = OnnxGraph(x=("float32", [2, 64])), {"K": 64, "N": 8, "bits": 4, "block_size": 32}
    y = g("MatMulNBits", "x", codes(g, "uint8", 8, 2, 16), scales(g, 8, 2), **given | changes, **MICROSOFT)
    with pytest.raises(tunery.BadInput, match=cause):
        checked(load_onnx(g.save(tmp_path / "m.onnx", y), {}))


def test_a_dynamically_quantised_layer_is_two_kernels(tmp_path):
    g = OnnxGraph(x=("float32", [1, 9, 40]))
    assert len(agrees(g.save(tmp_path / "m.onnx", g("Relu", dynamic(g, "x", 40, 24))))) == 2


@pytest.mark.every(6)
@pytest.mark.parametrize(
    ("a", "b", "zero_a", "zero_b"),
    [((5, 40), (40, 24), (), (24,)), ((2, 1, 5, 40), (3, 40, 24), (), ()), ((40,), (40, 24), (1,), (1,))],
)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_requantised_matmul_gives_the_very_codes(tmp_path, a, b, zero_a, zero_b, dtype):
    g = OnnxGraph(x=(dtype, a))
    left = "x", scales(g, *zero_a), codes(g, dtype, *zero_a)
    right = codes(g, "int8", *b), scales(g, *zero_b), codes(g, "int8", *zero_b)
    y = g("QLinearMatMul", *left, *right, g.constant(0.3), g.constant(100, dtype))
    agrees(g.save(tmp_path / "m.onnx", y))


def test_a_zero_point_for_each_row(tmp_path):
    g = OnnxGraph(x=("uint8", [5, 8]))
    x, w, zero = g.rng.integers(0, 256, (5, 8)), g.rng.integers(-128, 128, (8, 3)), np.arange(5) * 60
    y = g("MatMulInteger", "x", g.constant(w, "int8"), g.constant(zero, "uint8"))
    (sums,) = run(lower(load_onnx(g.save(tmp_path / "m.onnx", y), {}).module), x.astype("uint8"))
    assert_array_equal(sums, (x - zero[:, None]) @ w)


@pytest.mark.every(12, rest=2)
@pytest.mark.parametrize(
    ("image", "filters", "window"),
    [
        ((9, 10), (8, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((9, 10), (8, 3, 2), {"auto_pad": "SAME_UPPER"}),
        ((9, 10), (8, 1, 1), {}),
        ((20,), (8, 3), {"dilations": [2], "pads": [2, 2]}),
        ((6, 6), (1, 3, 3), {"group": 8, "pads": [1] * 4}),
        ((6, 6), (4, 3, 3), {"group": 2}),
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_requantised_convolution_gives_the_very_codes(tmp_path, image, filters, window, dtype):
    g = OnnxGraph(x=(dtype, [2, 8, *image]))
    left = "x", scales(g), codes(g, dtype)
    right = codes(g, "int8", 16, *filters), scales(g, 16), g.constant([3] * 16, "int8")
    bias = g.constant(g.rng.integers(-9000, 9000, 16), "int32")
    y = g("QLinearConv", *left, *right, g.constant(0.3), g.constant(100, dtype), bias, **window)
    path = g.save(tmp_path / "m.onnx", y)
    if "group" in window:
        checked(load_onnx(path, {}))
    else:
        agrees(path)


@pytest.mark.thorough
def test_pairs_around_convolutions_give_one_shared_kernel_with_channels_last(tmp_path):
    g, x = OnnxGraph(x=("float32", [1, 16, 6, 6])), "x"
    for _ in range(3):
        weights = g(
            "DequantizeLinear", codes(g, "int8", 16, 16, 3, 3), g.constant(g.rng.random(16) / 900), axis=0
        )
        x = g("Relu", g("Conv", pair(g, x), weights, g.weights(16), pads=[1] * 4))
    kernels = agrees(g.save(tmp_path / "m.onnx", pair(g, x)), products=2)
    # The first and the last hold the only transposes.
    assert [kernel.calls for kernel in kernels] == [1, 2, 1, 1]


def weights_as(g, kind, transposed=False):
    """64 by 24."""
    order = -1 if transposed else 1
    if kind == "columns":
        given, attributes = (scales(g, 24), codes(g, "int8", 24)), {"axis": int(not transposed)}
    elif kind == "rows":
        given, attributes = (scales(g, 64),), {"axis": int(transposed)}
    else:
        shape = (4, 24)[::order]
        given, attributes = (
            (scales(g, *shape), codes(g, kind, *shape)),
            {"axis": int(transposed), "block_size": 16},
        )
    dtype = "int8" if kind in ("columns", "rows") else kind
    return g("DequantizeLinear", codes(g, dtype, *(64, 24)[::order]), *given, **attributes)


@pytest.mark.every(15, rest=2)
@pytest.mark.parametrize("kind", ["columns", "rows", "int4", "uint4", "uint8"])
@pytest.mark.parametrize("spelling", ["matmul", "transpose", "gemm"])
@pytest.mark.parametrize("paired", [False, True])
def test_dequantised_weights_stay_narrow(tmp_path, kind, spelling, paired):
    g = OnnxGraph(x=("float32", [5, 64]))
    x, weights = pair(g, "x", "int8") if paired else "x", weights_as(g, kind, spelling != "matmul")
    if spelling == "gemm":
        y = g("Gemm", x, weights, g.weights(24), transB=1, alpha=0.5, beta=2.0)
    else:
        y = g("MatMul", x, weights if spelling == "matmul" else g("Transpose", weights))
    # A scale for each k is no group's.
    path = g.save(tmp_path / "m.onnx", y, opset=21)
    agrees(path, products=int(kind != "rows"))


@pytest.mark.thorough
def test_a_convolution_of_floats_by_dequantised_weights(tmp_path):
    g = OnnxGraph(x=("float32", [1, 8, 6, 6]))
    weights = g("DequantizeLinear", codes(g, "int8", 16, 8, 3, 3), scales(g, 16), axis=0)
    agrees(g.save(tmp_path / "m.onnx", g("Conv", "x", weights, pads=[1] * 4)))


@pytest.mark.every(6)
@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [("int4", 4), ("uint4", 4), ("uint8", 4), ("uint8", 8)])
def test_a_table_in_blocks_stays_narrow(tmp_path, dtype, bits, zero):
    g, each = OnnxGraph(ids=("int64", [2, 7])), 8 // bits if dtype == "uint8" else 1
    operands = [
        codes(g, dtype, 50, 96 // each),
        "ids",
        scales(g, 50, 3),
        *[codes(g, dtype, 50, -(-3 // each))] * zero,
    ]
    y = g("GatherBlockQuantized", *operands, bits=bits, block_size=32, **MICROSOFT)
    agrees(g.save(tmp_path / "m.onnx", y, opset=21), products=0)


@pytest.mark.every(2)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_dequantised_table_stays_narrow(tmp_path, axis):
    g = OnnxGraph(ids=("int64", [7]))
    table = g("DequantizeLinear", codes(g, "int8", 50, 96), scales(g, (50, 96)[axis]), axis=axis)
    agrees(g.save(tmp_path / "m.onnx", g("Gather", table, "ids")), products=0)
