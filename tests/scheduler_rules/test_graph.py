"""Shared values stay shared, and what has no rule yet still has its place in the graph."""

import numpy as np
import pytest
from tvm import ir, topi

from tests.support.emulated import run_emulated
from tests.support.samples import (
    CPU,
    analysis_of,
    arguments_for,
    assert_close,
    buffer,
    call,
    compiled,
    function,
    script_of,
)
from tunery_core.gpus import catalogue_device
from tunery_core.ir import find
from tunery_rules import planning
from tunery_rules.analysis.patterns import pattern_of

A100 = catalogue_device("a100")


def gated(x, gates):
    for _ in range(gates):
        x = x * topi.tanh(topi.log(topi.exp(x) + 1))
    return x


def check_on_both(script, oracle):
    analysis = analysis_of(script)
    for device in (CPU, A100):
        hint, arguments = planning.plan(analysis, device).candidates[0].hint, arguments_for(analysis.func)
        expected = oracle(*(argument.astype("float64") for argument in arguments[:-1]))
        call(compiled(analysis, hint), arguments) if device is CPU else run_emulated(
            script, device, hint, arguments
        )
        assert_close(arguments[-1], expected)


@pytest.mark.thorough
def test_a_chain_of_gates_is_one_group_and_grows_by_no_copy():
    script = script_of(lambda a, b: gated(topi.matmul(a, b), 10), (48, 8), (8, 40))
    analysis = analysis_of(script)
    assert sum(len(block.functions) for block in analysis.blocks) == 30
    for device, rule in ((CPU, "cpu_panels"), (A100, "cuda_contraction")):
        plan = planning.plan(analysis, device)
        hint = next(candidate.hint for candidate in plan.candidates if candidate.hint["rule"] == rule)
        assert (
            not plan.groups
            and len(find(planning.schedule(analysis, device, hint).mod["main"], ir.Expr)) < 20_000
        )

    def oracle(a, b):
        x = a @ b
        for _ in range(10):
            x = x * np.tanh(np.log1p(np.exp(x)))
        return x

    check_on_both(script, oracle)


@pytest.mark.thorough
def test_names_that_each_use_the_last_twice_compile():
    names = "".join(
        f"        x{n + 1} = T.sin(x{n}) * T.float32(0.5) + x{n} * T.float32(0.25)\n" for n in range(60)
    )
    head = 'for i in range(16):\n    with T.sblock():\n        v = T.axis.remap("S", [i])\n'
    body = f"{head}        x0 = A[v]\n{names}        B[v] = x60 + x3"

    def oracle(a):
        values = [a]
        for _ in range(60):
            values.append(np.sin(values[-1]) / 2 + values[-1] / 4)
        return values[60] + values[3]

    check_on_both(function(f"{buffer('A', (16,))}, {buffer('B', (16,))}", body), oracle)


ROWS = 'for i in range(8):\n    with T.sblock():\n        r = T.axis.remap("S", [i])\n        '
GRID = 'for i, j in T.grid(8, 8):\n    with T.sblock():\n        r, c = T.axis.remap("SS", [i, j])\n        '
NESTED = """for j, k in T.grid(8, 8):
            with T.sblock():
                c, t = T.axis.remap("SR", [j, k])
                with T.init():
                    B[r, c] = T.float32(0)
                B[r, c] += A[0, t] * W[at[r], c, t]"""


@pytest.mark.parametrize(
    ("body", "patterns", "extents", "guarded"),
    [
        (
            ROWS
            + "B[r, 0] = A[r, 0]\n        for j in range(1, 8):\n            B[r, j] = B[r, j - 1] + A[r, j]",
            ["elementwise", "scan"],
            [8, 7],
            [False],
        ),
        (GRID + "B[at[r], c] = A[r, c]", ["scatter"], [8, 8], [False]),
        (ROWS + NESTED, ["gemv"], [8, 8, 8], [False]),
        (
            ROWS + "x = B[r, 0]\n        B[r, 0] = B[r, 1]\n        B[r, 1] = x",
            ["injective"],
            [8],
            [False, False],
        ),
        (
            GRID
            + "if c < 4:\n            B[r, c] = A[r, c]\n        else:\n            W[0, r, c - 4] = A[r, c]",
            ["injective"],
            [8, 8],
            [True, True],
        ),
    ],
    ids=["scan", "scatter", "nested blocks", "in place", "guarded stores"],
)
def test_what_has_no_rule_of_its_own_fits_the_graph(body, patterns, extents, guarded):
    parameters = [
        buffer("A", (8, 8)),
        buffer("W", (4, 8, 8)),
        buffer("at", (8,), "int32"),
        buffer("B", (8, 8)),
    ]
    blocks = analysis_of(function(", ".join(parameters), body)).blocks
    assert list(map(pattern_of, blocks)) == patterns
    assert [axis.extent for axis in blocks[-1].iterators] == extents
    assert [bool(write.guards) for write in blocks[-1].writes] == guarded
