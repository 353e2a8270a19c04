import re

import numpy as np
import pytest
import tvm
from tvm import topi

from tests.support.samples import (
    CPU,
    buffer,
    call,
    compile_script,
    function,
    paths,
    sample,
    script_of,
    workload,
)
from tunery_core.errors import BadInput
from tunery_core.script.read import read
from tunery_core.script.source import prepare

SAMPLES = [path.stem for path in paths("check", "edge")]


def key_of(script):
    return read(prepare(script), {"m": 16, "n0": 16, "rows": 16}, spare_names=True)[0].key


def test_stored_keys_stay_valid():
    assert key_of(sample("sum_rows"))[:16] == "dc3b3fa12e61c785"
    assert key_of(sample("matmul_f16_dynamic"))[:16] == "aae293993f8b34f4"
    assert key_of(sample("argmax_rows"))[:16] == "5fbdd6ad9a5bbfb5"


def test_different_functions_have_different_keys():
    assert len({key_of(sample(name)) for name in SAMPLES}) == len(SAMPLES)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.every(9, rest=2)
def test_the_key_survives_other_spellings(name):
    script = sample(name)
    canonical = read(prepare(script), {"m": 16}, spare_names=True)[0].script
    older = script.replace("sblock_alloc_buffer", "alloc_buffer").replace("sblock", "block")
    older = re.sub(r": T\.let\[T\.\w+\]", "", older.replace("(s_tir=True)", "").replace("tirx.", "tir."))
    renamed = re.sub(r"\bm\b", "rows", re.sub(r"\bv_", "it_", script)).replace("def main", "def f")
    wide = re.sub(r"(range|spatial|reduce)\((\d+)", r"\1(T.int64(\2)", canonical)
    spellings = [canonical, older, renamed, tvm.script.from_source(script).script()]
    assert {key_of(text) for text in spellings + [wide] * (name != "argmax_rows")} == {key_of(script)}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("300", "301"),
        ('(24, 300), "float32"', '(25, 300), "float32"'),
        ("float32", "float16"),
        ("T.float32(0.0)", "T.float32(1e-30)"),
        ("T.float32(0.0)", "T.float32(-0.0)"),
        ("+ A[v_i, v_k] * alpha", "- A[v_i, v_k] * alpha"),
        ("out[v_i] + A[v_i, v_k] * alpha", "(out[v_i] + A[v_i, v_k]) * alpha"),
        ("A[v_i, v_k] * alpha", "A[v_i, 299 - v_k] * alpha"),
    ],
)
def test_a_change_of_meaning_changes_the_key(before, after):
    script = sample("scalar_parameter")
    assert key_of(script.replace(before, after)) != key_of(script)


def test_a_constant_is_what_its_dtype_makes_of_it():
    def key(constant, dtype):
        return key_of(function(buffer("A", (1,), dtype), f"A[0] = T.{dtype}({constant})"))

    assert key("0.1", "float32") == key("0.10000000149011612", "float32")
    assert key("0.1", "float64") != key("0.10000000149011612", "float64")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("i * T.int64(3_000_000_000)", lambda i: i * 3_000_000_000),
        ("i * i * T.int64(2_000_000) % T.int64(977)", lambda i: i * i * 2_000_000 % 977),
        ("A[i * T.int64(1_103_515_245) % T.int64(100)]", lambda i: i * 1_103_515_245 % 100),
        ("i - (T.int64(7) - i) * (i + T.int64(1))", lambda i: i - (7 - i) * (i + 1)),
        ("(i & T.int64(6) | T.int64(1)) << (i % T.int64(3))", lambda i: (i & 6 | 1) << (i % 3)),
        ("T.truncdiv(i - T.int64(50), T.int64(7))", lambda i: np.trunc((i - 50) / 7)),
        (
            "T.Select(not (i < 9 or i > 20) and i != 11, i, -i)",
            lambda i: np.where((i > 8) & (i < 21) & (i != 11), i, -i),
        ),
    ],
)
def test_narrower_indices_compute_the_same_values(value, expected):
    parameters = f"{buffer('A', (100,), 'int64')}, {buffer('B', (100,), 'int64')}"
    script = workload(function(parameters, f"for i in range(T.int64(100)):\n    B[i] = {value}")).script
    out = np.zeros(100, np.int64)
    call(compile_script(script, CPU.target), [np.arange(100), out])
    np.testing.assert_array_equal(out, expected(np.arange(100)))


@pytest.mark.parametrize(
    ("dtype", "index", "value", "expected"),
    [
        ("int64", "(i * T.int64(7) + s) % T.int64(60)", 1_700_000_000_000, lambda i, s: (i * 7 + s) % 60),
        ("uint8", 'T.Cast("int32", s + T.Cast("uint8", i))', 250, lambda i, s: (i + s) % 256),
        ("bool", "T.Select(s, 255 - i, i)", True, lambda i, s: 255 - i),
    ],
)
def test_a_scalar_in_an_index_keeps_its_dtype(dtype, index, value, expected):
    parameters = f"{buffer('A', (256,), 'int64')}, s: T.{dtype}, {buffer('B', (256,), 'int64')}"
    script = function(parameters, f"for i in range(256):\n    B[i] = A[{index}]")
    canonical, out = read(prepare(script), {"s": 0}, spare_names=True)[0].script, np.zeros(256, np.int64)
    call(compile_script(canonical, CPU.target), [np.arange(256), value, out])
    np.testing.assert_array_equal(out, expected(np.arange(256), value))


def test_the_lowest_bfloat16_is_not_minus_infinity():
    starts = ('T.min_value("bfloat16")', 'T.bfloat16("-inf")')
    assert len({key_of(function(buffer("A", (1,), "bfloat16"), f"A[0] = {start}")) for start in starts}) == 2


def test_a_named_value_is_not_moved_past_a_store():
    body = "for i in range(4):\n    old = A[i]\n    A[i] = B[i]\n    B[i] = old"
    script = workload(function(f"{buffer('A', (4,))}, {buffer('B', (4,))}", body)).script
    a, b = np.zeros(4, np.float32), np.ones(4, np.float32)
    call(compile_script(script, CPU.target), [a, b])
    assert (a.tolist(), b.tolist()) == ([1] * 4, [0] * 4)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [({}, "such as m=16"), ({"m": 16, "k": 2}, "shape names k"), ({"m": 2**30}, "too large")],
)
def test_a_shape_must_fit_the_symbols(shape, cause):
    with pytest.raises(BadInput, match=cause):
        workload(sample("matmul_f16_dynamic"), **shape)


def test_an_intermediate_counts_only_as_far_as_one_output_needs_it():
    def outer(*reduced):
        return script_of(lambda x: topi.sum(topi.exp(x * topi.transpose(x)), reduced), (1 << 17, 1))

    assert workload(outer(1)).key
    with pytest.raises(BadInput, match="too large"):
        workload(outer(0, 1))
