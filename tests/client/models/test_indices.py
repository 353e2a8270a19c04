"""A model raises on an index that is out of range, and what TVM writes for it has a tuned kernel's mends."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import relax
from tvm.relax import op

import tunery
from tests.support.models import OnnxGraph, checked, onnx_runtime, relax_module, run
from tunery_models.onnx.file import load_onnx

TABLE = np.arange(12, dtype="float32").reshape(3, 4)


def looked_up(mod):
    return tunery.apply_best("cpu", report=lambda _: None)(mod)


def with_indices(body):
    return relax_module(body, x=[3, 4], picks=relax.TensorType([2], "int64"))


def updated(picks, rows=slice(None), add=False):
    table = TABLE.copy()
    np.add.at(table, (rows, picks), 7) if add else table.__setitem__((rows, picks), 7)
    return table


def sevens(*shape):
    return relax.const(np.full(shape, 7, "float32"))


ROWS = relax.const([1, 1], "int64")
# Each indexes the last axis, where one that is too large would land in the next row.
OPERATORS = {
    "take": (lambda x, i: op.take(x, i, 1), lambda i: TABLE[:, i]),
    "index_tensor": (lambda x, i: op.index_tensor(x, [ROWS, i]), lambda i: TABLE[1, i]),
    "scatter_elements": (
        lambda x, i: op.scatter_elements(x, op.broadcast_to(i, [3, 2]), sevens(3, 2), 1),
        updated,
    ),
    "scatter_nd": (lambda x, i: op.scatter_nd(x, op.stack([ROWS, i], 1), sevens(2)), lambda i: updated(i, 1)),
    "index_put": (lambda x, i: op.index_put(x, [ROWS, i], sevens(), True), lambda i: updated(i, 1, add=True)),
}


@pytest.mark.every(3)
@pytest.mark.parametrize("name", OPERATORS)
def test_a_negative_index_counts_from_the_end_and_one_out_of_range_raises(name):
    body, expected = OPERATORS[name]
    model = checked(with_indices(body)).unscheduled
    for picks in ([0, 3], [-1, -4], [2, 2]):
        assert_array_equal(model.run("main", [TABLE, np.array(picks)])[0], expected(picks))
    for bad in (4, -5, 2**32, -(2**62)):
        with pytest.raises(IndexError, match=f"the index {bad}, which is out of bounds"):
            model.run("main", [TABLE, np.array([1, bad])])


@pytest.mark.every(3)
@pytest.mark.parametrize("operator", ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_an_onnx_model_raises_where_onnx_runtime_does(operator, tmp_path):
    is_nd = operator.endswith("ND")
    g = OnnxGraph(x=("float32", [3, 4]), i=("int64", [1, 2] if is_nd else [3, 1]))
    updates = [g.constant(np.full([1] if is_nd else [3, 1], 7))] * operator.startswith("Scatter")
    path = g.save(tmp_path / "m.onnx", g(operator, "x", "i", *updates, **{} if is_nd else {"axis": 1}))
    model = checked(load_onnx(path, {})).unscheduled
    for last in (3, -4, 4, -5):
        i = np.array([[1, last]] if is_nd else [[0], [last], [1]])
        if -4 <= last < 4:
            assert_array_equal(model.run("main", [TABLE, i]), onnx_runtime(path, x=TABLE, i=i))
        else:
            with pytest.raises(IndexError, match="out of bounds"):
                model.run("main", [TABLE, i])


def test_a_tuned_take_raises_too_unless_it_asks_to_wrap_or_clip():
    mod = with_indices(lambda x, i: op.take(x, i, 0))
    tuned = tunery.tune_module(mod, "cpu", trials=1, report=lambda report: None)
    assert tuned["take"].attrs["tirx.is_scheduled"]
    assert_array_equal(run(tuned, TABLE, np.array([-1, 0]))[0], TABLE[[-1, 0]])
    with pytest.raises(IndexError, match="the index 3"):
        run(tuned, TABLE, np.array([3, 0]))
    lenient = with_indices(lambda x, i: relax.Tuple([op.take(x, i, 0, mode) for mode in ("wrap", "clip")]))
    assert_array_equal(run(looked_up(lenient), TABLE, np.array([4, -7])), [TABLE[[1, 2]], TABLE[[2, 0]]])


def test_a_constant_index_out_of_range_is_refused():
    mod = relax_module(lambda x: x + op.take(relax.const(TABLE), relax.const(2**40, "int64"), 0), x=[4])
    with pytest.raises(tunery.BadInput, match=r"out of bounds.*take"):
        looked_up(mod)


def test_folded_constants_and_kernels_with_no_result_have_true_values():
    small, gap = np.array([[1e-8, -3e-6, 2e-4], [1, np.nan, 2]], "float32")

    def body(x, y):
        pairs = ((x, y), (relax.const(small), relax.const(gap)))
        return relax.Tuple([op.concat([op.tanh(a), op.max(b, keepdims=True)]) for a, b in pairs])

    got = run(looked_up(relax_module(body, x=[3], y=[3])), small, gap)
    assert_allclose(got, [[*small, np.nan]] * 2, rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "target"), [("scatter_elements", "cpu"), ("index_put", "cpu"), ("scatter_nd", "a100")]
)
def test_a_scatter_is_tuned_and_keeps_the_order_of_its_duplicates(name, target):
    body, expected = OPERATORS[name]
    options, reports = {"trials": 1, "emulate": target != "cpu"}, []
    tuned = tunery.tune_module(with_indices(body), target, report=reports.append, **options)
    (scatter,) = (func for own, func in tuned.functions_items() if own.name_hint.startswith("scatter"))
    assert scatter.attrs["tirx.is_scheduled"] and not reports[0].misses
    if target == "cpu":
        for picks in ([0, 3], [-1, -4], [2, 2]):
            assert_array_equal(run(tuned, TABLE, np.array(picks))[0], expected(picks))
