"""8-bit floats as operands, casts and outputs, beside ml_dtypes."""

import io

import ml_dtypes
import numpy as np
import pytest

from tests.scheduler_rules.test_true_arithmetic import COUNT, computed
from tests.support.samples import CPU, analysis_of, buffer, compiled, function, workload
from tests.support.truth import all_over, cast_value
from tunery_core.errors import BadInput
from tunery_core.given import arrays_in, as_file
from tunery_core.script.allowlist import FLOAT8

BACK_ENDS = ["reference", "cpu", "t4", "h100"]


def every_value(dtype):
    return np.resize(np.arange(256, dtype=np.uint8), COUNT).view(dtype)


def around_every_tie():
    """Every value of both formats, the middle between neighbours and the floats beside it, and overflows."""
    parts = [np.float32([np.inf, np.nan, 1e30, 1e-30, 1e-45, 480, 65536])]
    for dtype in FLOAT8:
        limits = ml_dtypes.finfo(dtype)
        values = np.unique(np.abs(every_value(dtype).astype("float32")))
        values = values[np.isfinite(values)]
        steps = np.append(values, 2 * float(limits.max) - values[-2]).astype("float32")
        ties = (steps[1:] + steps[:-1]) / 2
        parts += [values, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))]
    sizes = np.concatenate(parts)
    assert 2 * len(sizes) <= COUNT
    return np.resize(np.concatenate([sizes, -sizes]), COUNT)


def assert_same(got, expected):
    with np.errstate(invalid="ignore"):
        got, expected = got.astype("float64"), expected.astype("float64")
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.every(4)
def test_every_value_widens_exactly_and_every_tie_goes_to_even(back_end):
    x = around_every_tie()
    for dtype in FLOAT8:
        y, targets = every_value(dtype), ["float32", "float16", "bfloat16", "float64", *FLOAT8]
        formulas = ["y"] * len(targets) + ["x", f'T.Cast("{dtype}", x)']
        *widened, stored, used = computed(back_end, formulas, {"x": x, "y": y}, [*targets, dtype, "float32"])
        for got, target in zip(widened, targets, strict=True):
            assert_same(got, y.astype("float32").astype(target))
        assert_same(stored, x.astype(dtype))
        assert_same(used, x.astype(dtype))


@pytest.mark.parametrize("back_end", ["reference", "cpu", "h100"])
@pytest.mark.parametrize("source", ["bool", "uint8", "int64", "bfloat16", "float64"])
@pytest.mark.every(8)
def test_a_cast_from_another_dtype_rounds_once(source, back_end):
    x = all_over(source, COUNT, np.random.default_rng(0))
    if source == "float64":
        x[100:104] = np.array([1.0625, 1.1875, 1.125, 1.375]) + np.array([1, -1, 1, -1]) * 1e-12
    for got, dtype in zip(computed(back_end, ["x", "x"], {"x": x}, FLOAT8), FLOAT8, strict=True):
        np.testing.assert_array_equal(got.astype("float32"), cast_value(x, dtype)[0].astype("float32"))


@pytest.mark.parametrize("back_end", ["reference", "cpu", "h100"])
@pytest.mark.every(3)
def test_they_can_be_chosen_between_and_taken_for_their_bits(back_end):
    dtype, x = FLOAT8[0], around_every_tie()
    y, half = every_value(dtype), f"T.{dtype}(-0.5)"
    formulas = [f"T.{choice}(x > T.float32(1), y, {half})" for choice in ("Select", "if_then_else")]
    formulas += ['T.reinterpret("uint8", y)', f'T.reinterpret("{dtype}", T.reinterpret("int8", y))']
    formulas += [f'T.Cast("bfloat16", T.Cast("{dtype}", T.Cast("bfloat16", x) * T.bfloat16(2)))']
    dtypes = [dtype, "float32", "uint8", "float32", "float32"]
    *chosen, bits, again, nested = computed(back_end, formulas, {"x": x, "y": y}, dtypes)
    for got in chosen:
        assert_same(got, np.where(x > 1, y.astype("float32"), -0.5))
    np.testing.assert_array_equal(bits, y.view(np.uint8))
    assert_same(again, y)
    assert_same(nested, (x.astype("bfloat16").astype("float32") * 2).astype(dtype))


@pytest.mark.parametrize("back_end", ["reference", "cpu", "h100"])
@pytest.mark.every(3)
def test_a_chain_of_round_trips_compiles_and_rounds_at_each_link(back_end):
    formula, x = "x", around_every_tie()
    expected = x
    for dtype in FLOAT8 * 3:
        formula = f'T.Cast("bfloat16", T.Cast("float32", T.Cast("{dtype}", {formula})) * T.float32(0.75))'
        expected = (expected.astype("float32").astype(dtype).astype("float32") * 0.75).astype("bfloat16")
    assert_same(computed(back_end, [formula], {"x": x}, ["float32"])[0], expected)


def elementwise(formula, x, y, more=""):
    body = f"for i in range(1024):\n  with T.sblock():\n    v = T.axis.spatial(1024, i)\n    y[v] = {formula}"
    return function(f"{buffer('x', (1024,), x)}, {buffer('y', (1024,), y)}{more}", body)


@pytest.mark.parametrize("dtypes", [("float8_e4m3fn", "float32"), ("float32", "float8_e5m2")])
def test_a_cpu_converts_whole_vectors(dtypes):
    formula = f'T.Cast("{dtypes[1]}", T.Cast("float32", x[v]) * T.float32(3))'
    analysis = analysis_of(elementwise(formula, *dtypes))
    module = compiled(analysis, {"rule": "cpu_elementwise", "vectorize": 8, "block": [1, 1024]}, CPU)
    code = module.inspect_source("ll")
    assert "fmul <8 x float>" in code and "fmul float" not in code and "fadd float" not in code


@pytest.mark.parametrize("formula", ["x[v] + x[v]", "T.max(x[v], x[0])", "T.Select(x[v] < x[0], x[v], x[0])"])
def test_arithmetic_is_refused_with_the_way_out(formula):
    with pytest.raises(BadInput, match="float8_e5m2 has no arithmetic; cast it to a wider float"):
        workload(elementwise(formula, "float8_e5m2", "float8_e5m2"))


def test_a_scalar_parameter_is_refused():
    with pytest.raises(BadInput, match="only an array"):
        workload(elementwise("s", "float8_e5m2", "float8_e5m2", ", s: T.float8_e5m2"))


def test_a_callers_own_arrays_keep_their_format_in_a_file():
    arrays, saved = {dtype: every_value(dtype) for dtype in FLOAT8}, io.BytesIO()
    np.savez(saved, **arrays)
    for file in (saved.getvalue(), as_file(arrays)):
        read = arrays_in(io.BytesIO(file))
        assert {name: (x.dtype.name, x.tobytes()) for name, x in read.items()} == {
            name: (name, x.tobytes()) for name, x in arrays.items()
        }
