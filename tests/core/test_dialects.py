"""Functions as TVM's releases print them and as tutorials write them, each beside today's spelling."""

import re

import pytest

from tests.support.samples import buffer, function, paths, sample
from tunery_core.errors import BadInput
from tunery_core.script.read import read
from tunery_core.script.source import prepare

VECTORS = f"{buffer('A', (8,))}, {buffer('B', (8,))}"
HANDLES = "a: T.handle, b: T.handle"
LOOPS = "for i, j in T.grid(m, n):\n    B[i, j] = A[i, j]"
COPY = f"A = T.match_buffer(a, (m, n))\nB = T.match_buffer(b, (m, n))\n{LOOPS}"


def key_of(script):
    return read(prepare(script), {"m": 16, "n": 8}, spare_names=True)[0].key


def older(script):
    """As TVM 0.12 to 0.20 print it."""
    script = script.replace("sblock_alloc_buffer", "alloc_buffer").replace("sblock", "block")
    script = script.replace("(s_tir=True)", "(private=True)").replace("tirx", "tir")
    script = re.sub(r": T\.let\[(T\.\w+)\]", r": \1", script).replace('": True', '": T.bool(True)')
    return re.sub(r"(float\d+\(-?\d+)\.0\)", r"\1)", script)


def oldest(script):
    """As TVM 0.8 to 0.11 print it."""
    script = older(script).replace("(private=True)", "").replace("T.bool(True)", "True")
    script = re.sub(r'T\.Buffer\((\([^()]*\)), ("\w+")\)', r"T.Buffer[\1, \2]", script)
    script = re.sub(r"T\.(int\d\d)\(\)", r'T.var("\1")', script).replace(" range(", " T.serial(")
    script = re.sub(r'alloc_buffer\(\(([^()]*)\), ("\w+")', r"alloc_buffer([\1], dtype=\2", script)
    script = re.sub(r'T\.Cast\(("\w+"), (\w+\[[^\]]*\])\)', r"T.cast(\2, \1)", script)
    return re.sub(r"(def .*\)):", r"\1 -> None:", script)


@pytest.mark.parametrize("name", [path.stem for path in paths("check")])
@pytest.mark.parametrize("respell", [oldest, pytest.param(older, marks=pytest.mark.thorough)])
def test_every_sample_keeps_its_key_in_the_older_dialects(name, respell):
    script = sample(name)
    assert "T.block(" in respell(script) and key_of(respell(script)) == key_of(script)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("with T.LetStmt(A[0]) as x:\n    B[0] = x", "B[0] = A[0]"),
        ('x = T.var("float32")\nwith T.let(x, A[0]):\n    B[0] = x', "B[0] = A[0]"),
        ('B[0] = T.exp(A[0], dtype="float32")', "B[0] = T.exp(A[0])"),
        ('B[0] = T.power(A[0], A[1], dtype="float32")', "B[0] = T.pow(A[0], A[1])"),
        (
            'B[0] = T.reinterpret(T.cast(A[0], "uint32"), dtype="float32")',
            'B[0] = T.reinterpret("float32", T.Cast("uint32", A[0]))',
        ),
        (
            'for i in T.serial(0, 8):\n    B[i] = T.if_then_else(1 <= i < 7, A[i - 1], 0.0, dtype="float32")',
            "for i in range(8):\n    B[i] = T.if_then_else(1 <= i and i < 7, A[i - 1], T.float32(0))",
        ),
        (
            'with T.block("root"):\n    T.reads([])\n    T.writes([])\n'
            "    C = T.alloc_buffer([1], elem_offset=0, align=128, offset_factor=1)\n"
            "    C[0] = A[0]\n    B[0] = C[0]",
            "C = T.sblock_alloc_buffer((1,))\nC[0] = A[0]\nB[0] = C[0]",
        ),
        (
            'for (i,) in T.grid(8):\n    with T.block():\n        (v,) = T.axis.remap("S", [i])\n'
            '        T.block_attr({"meta_schedule.tiling_structure": "SSRSRS"})\n        B[v] = A[v]',
            'for i in range(8):\n    with T.sblock("b"):\n        v = T.axis.S(8, i)\n        B[v] = A[v]',
        ),
    ],
)
def test_older_statements_mean_the_same(old, new):
    assert key_of(function(VECTORS, old)) == key_of(function(VECTORS, new))


@pytest.mark.parametrize(
    "script",
    [
        function(HANDLES, f'm = T.var("int32")\nn = T.var("int32")\n{COPY}'),
        function(HANDLES, f'm = T.SizeVar("rows", "int64")\nn = T.Var("n", dtype="int32")\n{COPY}'),
        function(HANDLES, f"m, n = T.int64(), T.int64(is_size_var=True)\n{COPY}"),
        'm, n = 1, 2\nm = tvm.tir.Var("m", "int64")\nn = te.var("n")\n' + function(HANDLES, COPY),
        function(
            'A: T.Buffer(("m", "n"), "float32"), B: T.Buffer(("m", "n"), "float32")',
            f"m, n = T.int64(), T.int64()\n{LOOPS}",
        ),
    ],
)
def test_every_way_to_declare_a_symbol_is_one_workload(script):
    assert key_of(script) == key_of(function(HANDLES, f"m = T.int32()\nn = T.int32()\n{COPY}"))


def test_chained_comparisons_in_one_another_are_bounded():
    with pytest.raises(BadInput, match="syntax nodes"):
        prepare(function(VECTORS, "B[0] = " + "(0 < " * 40 + "A[0]" + " < 1)" * 40))


@pytest.mark.parametrize(
    ("script", "advice", "line"),
    [
        (
            function(VECTORS, "B[0:4] = A[0:4]\nfor i in T.unroll(8):\n    B[i] = A[i]"),
            "plain serial loops",
            4,
        ),
        (function(VECTORS, 'T.tvm_storage_sync("shared")\nB[0] = A[0]'), "barrier.*before dlight", 3),
        (
            function(VECTORS, 'c = T.allocate([8], "float32", "global")'),
            "already lowered.*create_prim_func",
            3,
        ),
        (function(VECTORS, 'with T.block([8], "B") as [i]:\n    B[i] = A[i]'), "T.axis.remap", 3),
        ("@tvm.script.tir\ndef f(a: ty.handle) -> None:\n    pass", "before TVM 0.8", None),
        ("@main = primfn(A_1: handle) -> ()\n  attr = {} {\n}", r"func\.script\(\)", 1),
        ("B = te.compute((8,), lambda i: A[i] + 1)", "te.create_prim_func", None),
        ("class Model:\n    @R.function\n    def main(x):\n        return x", "tune_module", None),
        ('{"cells": [], "nbformat": 4}', "notebook", None),
    ],
)
def test_what_cannot_be_tuned_is_told_what_to_send_instead(script, advice, line):
    with pytest.raises(BadInput, match=advice) as refusal:
        prepare(script)
    assert refusal.value.line == line
