"""Each function and cast, in the reference and on each back end, beside a value that owes nothing to TVM."""

import re

import ml_dtypes
import numpy as np
import pytest

from tests.support.emulated import lowered, run_lowered
from tests.support.gpu import H100
from tests.support.samples import CPU, analysis_of, buffer, call, compiled, function
from tests.support.truth import all_over, cast_value, function_value
from tunery_backends.cpu.runner import CpuRunner
from tunery_backends.cuda.compiler import compile_lowered
from tunery_core.gpus import catalogue_device
from tunery_core.ir import numpy_dtype
from tunery_core.script.allowlist import DTYPES, MATH
from tunery_worker.verify.expected import CompiledReference
from tunery_worker.verify.recipes import recipe_for
from tunery_worker.verify.verifier import compiled_reference

COUNT = 2048
FLOATS = [dtype for dtype in DTYPES if "float" in dtype]
NAMES = [name for name in MATH if name not in ("popcount", "clz", "if_then_else")]
NAMES += ["abs", "isinf", "isfinite", "truncmod", "max", "min"]
OPERANDS = dict.fromkeys(("pow", "atan2", "hypot", "copysign", "truncmod", "max", "min"), "xy") | {
    "fma": "xyx"
}
# TVM's parser refuses these, so no script holds them.
NOT_FOR_BFLOAT16 = ("pow", "isnan", "isinf", "isfinite")


def on_cpu(**fields):
    def run(script, arrays):
        hint = {"rule": "cpu_elementwise", "vectorize": 8, "block": [1, COUNT], **fields}
        call(compiled(analysis_of(script), hint), arrays)

    return run


def on_gpu(device):
    def run(script, arrays):
        kernel = lowered(script, device, {"rule": "cuda_elementwise", "thread": 32, "vectorize": 2})
        assert compile_lowered(kernel, device.target).binary.resources
        run_lowered(kernel, device, arrays)

    return run


def by_reference(script, arrays):
    analysis, runner = analysis_of(script), CpuRunner()
    reference = CompiledReference(
        *compiled_reference(analysis, analysis, CPU, runner.register_scope, {}), runner
    )
    for position, expected in reference.whole(recipe_for(analysis), arrays).items():
        arrays[position][...] = expected.values


BACK_ENDS = {
    "reference": by_reference,
    "cpu": on_cpu(),
    "inlined": on_cpu(inline_exp=True),
    "t4": on_gpu(catalogue_device("t4", emulated=True)),
    "h100": on_gpu(H100),
}


def computed(back_end, formulas, inputs, dtypes):
    outputs = {f"out{n}": np.zeros(COUNT, numpy_dtype(dtype)) for n, dtype in enumerate(dtypes)}
    lines = [f"for i in range({COUNT}):", "  with T.sblock():", f"    v = T.axis.spatial({COUNT}, i)"]
    for name, formula, dtype in zip(outputs, formulas, dtypes, strict=True):
        lines.append(f'    {name}[v] = T.Cast("{dtype}", ' + re.sub(r"\b([xy])\b", r"\1[v]", formula) + ")")
    arrays = inputs | outputs
    parameters = ", ".join(buffer(name, array.shape, array.dtype.name) for name, array in arrays.items())
    BACK_ENDS[back_end](function(parameters, "\n".join(lines)), list(arrays.values()))
    return list(outputs.values())


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.every(4, rest=2)
def test_every_function_is_true_over_its_whole_range(dtype, back_end):
    rng, limits = np.random.default_rng(0), ml_dtypes.finfo(numpy_dtype(dtype))
    inputs = {"x": all_over(dtype, COUNT, rng), "y": rng.permutation(all_over(dtype, COUNT, rng))}
    names = [name for name in NAMES if dtype != "bfloat16" or name not in NOT_FOR_BFLOAT16]
    formulas = [f"T.{name}({', '.join(OPERANDS.get(name, 'x'))})" for name in names]
    # What underflows may be lost, but for float16, where that begins at 0.00006.
    least = float(limits.smallest_subnormal if dtype == "float16" else limits.smallest_normal)
    faults = []
    for name, got in zip(names, computed(back_end, formulas, inputs, [dtype] * len(names)), strict=True):
        operands = [inputs[operand] for operand in OPERANDS.get(name, "x")]
        with np.errstate(all="ignore"):
            true = function_value(name, *operands).astype(got.dtype).astype("float64")
            right = np.isclose(got.astype("float64"), true, 2 * float(limits.eps), least, equal_nan=True)
        faults += [
            f"{name}{tuple(float(x[at]) for x in operands)} is {got[at]}, not {true[at]}"
            for at in np.flatnonzero(~right)[:1]
        ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("back_end", [name for name in BACK_ENDS if name != "inlined"])
@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.every(8, rest=3)
def test_every_cast_rounds_once_whether_it_is_stored_or_used(source, back_end):
    x = all_over(source, COUNT, np.random.default_rng(0))
    formulas = ["x"] * len(DTYPES) + [f'T.Cast("{dtype}", x)' for dtype in FLOATS]
    outputs = computed(back_end, formulas, {"x": x}, [*DTYPES, *["float64"] * len(FLOATS)])
    faults = []
    for dtype, got in zip([*DTYPES, *FLOATS], outputs, strict=True):
        true, defined = cast_value(x, dtype)
        with np.errstate(all="ignore"):
            right = (got == true.astype(got.dtype)) | ((got != got) & (true != true))
        faults += [
            f"{x[at]!r} as {dtype}, kept as {got.dtype}, is {got[at]!r}, not {true[at]!r}"
            for at in np.flatnonzero(defined & ~right)[:1]
        ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("back_end", ["reference", "cpu", "h100"])
@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
@pytest.mark.every(2)
def test_unsigned_arithmetic_wraps_around(dtype, back_end):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 256, COUNT, "uint8"), all_over(dtype, COUNT, rng)
    wide, small = x.astype(dtype), f'T.Cast("{dtype}", x)'
    true = {
        f"{small} - T.{dtype}(77)": wide - np.array(77, dtype),
        f"y * T.{dtype}(2654435761) >> T.{dtype}(7)": y * np.array(2654435761, dtype) >> 7,
        f"y + {small} < y": y + wide < y,
        f"(y + y) // T.{dtype}(2)": (y + y) // 2,
    }
    for formula, got in zip(true, computed(back_end, true, {"x": x, "y": y}, ["uint64"] * 4), strict=True):
        np.testing.assert_array_equal(got, true[formula], formula)


@pytest.mark.parametrize("back_end", ["reference", "cpu", "h100"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.every(4)
def test_a_nan_is_unequal_to_everything_and_neither_less_nor_greater(dtype, back_end):
    x, y = np.random.default_rng(0).choice([0, 1, np.nan], (2, COUNT)).astype(numpy_dtype(dtype))
    with np.errstate(all="ignore"):
        true = {"x != y": x != y, "x != x": x != x, "x == x": x == x, "not x == y": x != y, "x >= y": x >= y}
        true |= {"not x < y": ~(x < y), "not (x < y or y == x)": ~((x < y) | (y == x))}
    for formula, got in zip(
        true, computed(back_end, true, {"x": x, "y": y}, ["int8"] * len(true)), strict=True
    ):
        np.testing.assert_array_equal(got, true[formula], formula)


@pytest.mark.parametrize("back_end", ["reference", "cpu", "h100"])
def test_a_cast_to_bfloat16_has_its_bits(back_end):
    x = np.random.default_rng(0).standard_normal(COUNT, "float32")
    (got,) = computed(back_end, ['T.reinterpret("uint16", T.Cast("bfloat16", x))'], {"x": x}, ["uint16"])
    np.testing.assert_array_equal(got, x.astype(ml_dtypes.bfloat16).view("uint16"))


@pytest.mark.parametrize("back_end", ["reference", "cpu", "h100"])
def test_a_bfloat16_constant_is_a_bfloat16(back_end):
    x = np.full(COUNT, 0.1, ml_dtypes.bfloat16)
    assert computed(back_end, ["x == T.bfloat16(0.1)"], {"x": x}, ["bool"])[0].all()


@pytest.mark.parametrize("back_end", ["cpu", "h100"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nested_maxima_keep_a_nan_and_stay_small(dtype, back_end):
    rng = np.random.default_rng(0)
    x, y = (rng.choice([-1, 1, np.nan], COUNT, p=[0.48, 0.48, 0.04]).astype(numpy_dtype(dtype)) for _ in "xy")
    formula, true = "x", x
    for _ in range(12):
        formula = f"T.min(T.max(T.{dtype}(-0.5), {formula} * y), x)"
        true = np.minimum(np.maximum(-0.5, true.astype("float64") * y.astype("float64")), x.astype("float64"))
    got, both = computed(
        back_end, [formula, f"T.max({formula}, {formula} * y)"], {"x": x, "y": y}, ["float64"] * 2
    )
    np.testing.assert_array_equal(got, true)
    np.testing.assert_array_equal(both, np.maximum(true, true * y.astype("float64")))
