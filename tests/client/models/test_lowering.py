"""The graph's rewrites keep a model's numbers, and leave few kernels."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tvm import relax, te, tirx
from tvm.relax import op

from tests.support.models import OnnxGraph, encoder, onnx_runtime, relax_module, run
from tunery.models.tuning import CheckedModel
from tunery_core.script.read import read
from tunery_core.script.source import prepare
from tunery_models.kernels import kernels_of
from tunery_models.lowering import lower
from tunery_models.onnx.file import load_onnx

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def calls(mod, **shape):
    return sum(kernel.calls for kernel in kernels_of(mod, shape))


def test_a_residual_network_is_a_kernel_for_each_convolution_and_pool(tmp_path):
    g = OnnxGraph(image=("float32", [2, 3, 9, 11]))

    def normed(x):
        return g("BatchNormalization", x, *(g.weights(4) for _ in range(3)), g.constant([0.5, 1, 2, 3]))

    x = g(
        "Relu",
        normed(g("Conv", "image", g.weights(4, 3, 3, 2), g.weights(4), strides=[2, 1], pads=[1, 0, 0, 2])),
    )
    x = g("MaxPool", x, kernel_shape=[2, 3], strides=[1, 2], pads=[0, 1, 1, 0])
    y = normed(g("Conv", x, g.weights(4, 2, 3, 3), group=2, pads=[1] * 4))
    y = g("Clip", g("Add", y, x), g.constant(0), g.constant(6))
    y = g("Gemm", g("Flatten", g("GlobalAveragePool", y)), g.weights(5, 4), g.weights(5), transB=1)
    path, image = g.save(tmp_path / "net.onnx", y), normal(2, 3, 9, 11)
    lowered = lower(load_onnx(path, {}).module)
    assert_allclose(run(lowered, image), onnx_runtime(path, image=image), atol=1e-5)
    # With the image's transpose, and the dense layer.
    assert calls(lowered) == 6


def test_an_encoder_has_no_kernel_that_only_copies(tmp_path):
    path = encoder(tmp_path / "encoder.onnx")
    lowered = lower(load_onnx(path, {"batch": [1], "tokens": [6]}).module)
    ids, mask = np.array([[[3, 49, -2, 0, 7, 7]], [[1, 1, 1, 1, 0, 0]]])
    assert_allclose(run(lowered, ids, mask), onnx_runtime(path, ids=ids, mask=mask), atol=1e-5)
    # The mask, the indices, the gather, the attention, the GELU, the norm; and Q, K and V.
    assert sorted(kernel.calls for kernel in kernels_of(lowered, {})) == [1] * 6 + [3]


def convolved(x):
    return op.nn.conv2d(x, relax.const(normal(4, 4, 3, 3)), padding=1)


def batch_norm(x, **options):
    statistics = [relax.const(np.abs(normal(4))) for _ in range(4)]
    return relax.TupleGetItem(op.nn.batch_norm(x, *statistics, **{"axis": 1, "training": False} | options), 0)


def twice(x, use):
    """As one variable."""
    return use(relax.BlockBuilder.current().emit(x))


BODIES = {
    "a convolution that a batch norm shares": lambda x: twice(convolved(x), lambda y: batch_norm(y) + y),
    "a product of transposes": lambda x: op.permute_dims(
        op.matmul(op.permute_dims(x, [1, 0, -1, 2]), op.permute_dims(x, [1, 0, 2, 3])), [2, 0, 1, 3]
    ),
    "a batch norm that is training": lambda x: batch_norm(convolved(x), training=True),
    "a batch norm along another axis": lambda x: batch_norm(convolved(x), axis=2),
    "a product that broadcasts": lambda x: op.matmul(
        op.permute_dims(x, [0, 1, 3, 2]), relax.const(normal(1, 4, 4))
    ),
    "a vector along the width": lambda x: convolved(x) * relax.const(normal(4)),
    "reductions of a convolution": lambda x: twice(
        convolved(x), lambda y: relax.Tuple([op.max(y, -1), op.sum(y, [1, -1], True), op.mean(y, [3, 2])])
    ),
    "a concatenation and pools": lambda x: op.nn.adaptive_avg_pool2d(
        op.nn.avg_pool2d(op.concat([convolved(x), x], -1), 3, padding=1), (2, 1)
    ),
    "a bias after a reshape": lambda x: op.nn.relu(op.reshape(op.exp(x), [16, 8]) + relax.const(normal(8))),
    "a residual after a reshape": lambda x: op.reshape(op.exp(op.reshape(x, [32, 4])), [2, 4, 4, 4]) - x,
    "a scan": lambda x: op.cumsum(op.exp(x), 1),
}


@pytest.mark.every(4)
@pytest.mark.parametrize("body", BODIES)
def test_lowering_keeps_the_numbers(body):
    mod, x = relax_module(BODIES[body], x=[2, 4, 4, 4]), normal(2, 4, 4, 4)
    for got, expected in zip(run(lower(mod), x), run(mod, x), strict=True):
        assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_negative_indices_and_a_transposed_product_over_a_symbolic_size():
    def body(x, picks):
        last, picked = op.take(x, relax.const(-1, "int64"), 0), op.take(x, picks, 1)
        return relax.Tuple([last, picked, op.matmul(op.permute_dims(x), x)])

    n, x, picks = tirx.Var("n", "int64"), normal(5, 3), np.array([-1, 0, -3, 2])
    lowered = lower(relax_module(body, x=[n, 3], picks=relax.TensorType([4], "int64")))
    wanted = [x[-1], x[:, picks], x.T @ x]
    for got, expected in zip(run(lowered, x, picks), wanted, strict=True):
        assert_allclose(got, expected, atol=1e-5, strict=True)


def test_kernels_that_differ_only_in_attributes_are_one_and_it_is_tuned_for_its_largest_call():
    def doubled(x, mark):
        emit = relax.BlockBuilder.current().emit_te
        return emit(lambda x: te.compute(x.shape, lambda i: x[i] * 2), x, primfunc_attrs={"mark": mark})

    named = relax_module(lambda x: relax.Tuple([doubled(x, "a"), doubled(x, "b")]), x=[9])
    (kernel,) = kernels_of(lower(named), {})
    assert (kernel.calls, len(kernel.functions)) == (2, 2)

    m, n = tirx.Var("m", "int64"), tirx.Var("n", "int64")
    sized = relax_module(lambda x, y: relax.Tuple([op.exp(x), op.exp(y)]), x=[m], y=[n])
    (kernel,) = kernels_of(lower(sized), {"m": 4, "n": 9})
    assert (kernel.calls, *kernel.shape.values()) == (2, 9)


@pytest.mark.thorough
def test_a_slice_whose_bounds_are_data(tmp_path):
    g = OnnxGraph(x=("float32", [6, 3]), start=("int64", [1]), stop=("int64", [1]))
    path = g.save(
        tmp_path / "m.onnx",
        g("Slice", g("Exp", "x"), "start", "stop", *[g.constant([n], "int64") for n in (0, 1)]),
    )
    inputs = {"x": normal(6, 3), "start": np.array([1]), "stop": np.array([5])}
    assert_allclose(
        run(lower(load_onnx(path, {}).module), *inputs.values()), onnx_runtime(path, **inputs), rtol=1e-5
    )


def test_a_model_that_the_first_release_tuned_asks_for_the_same_kernels(tmp_path):
    """That release wrote the file. It fused no attention, and its `take` wrapped an index out of range."""
    lines = Path(__file__).with_name("released_keys.txt").read_text().splitlines()
    source = load_onnx(encoder(tmp_path / "m.onnx"), {"batch": [2], "tokens": [24]})
    released = {line.split()[0] for line in lines}

    def look_up(tally):
        tally.results = {k: None for k in tally.kernels if read(prepare(k.script), {})[0].key in released}

    tally = CheckedModel(source, None, None, look_up).tally
    assert len(tally.results) == len(released) - 1
    assert [kernel.name for kernel in tally.kernels if kernel not in tally.results] == ["take"]
