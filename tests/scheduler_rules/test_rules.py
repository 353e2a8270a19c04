import json

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from tvm import te, topi

from tests.scheduler_rules import scans, test_updates, top_ks
from tests.support.oracles import ORACLES, softmax
from tests.support.recurrences import damped
from tests.support.samples import (
    CPU,
    analysis_of,
    arguments_for,
    assert_close,
    buffer,
    call,
    compiled,
    function,
    paths,
    sample,
    script_of,
    widened,
)
from tunery_backends.cpu.runner import CpuRunner
from tunery_core.devices import cpu_device
from tunery_core.errors import BadInput
from tunery_rules import planning
from tunery_rules.analysis.normal_form import is_factorable
from tunery_rules.hints import InvalidHint
from tunery_rules.registry import rules

CPU_RULES = [rule for rule in rules().values() if rule.device_kind == "cpu" and rule.name != "cpu_imported"]
CONTRACTION = {"rule": "cpu_contraction", "block": [32, 32], "step": [2, 8], "rstep": 32, "vectorize": 4}
REDUCTION = {"rule": "cpu_reduction", "vectorize": 4}
ELEMENTWISE = {"rule": "cpu_elementwise", "vectorize": 4, "block": [16, 16]}
PANELS = CONTRACTION | {"rule": "cpu_panels"}
PLANES = {"rule": "cpu_planes", "block": [4, 4], "step": [2, 8], "vectorize": 4}
GENERAL = {"rule": "cpu_general"}
ATTENTION = {"rule": "cpu_attention", "block": [16, 32]}
QUANTIZED = {"rule": "cpu_quantized", "block": [8, 64], "step": [2, 16], "vectorize": CPU.vector_bytes // 4}
SCAN = {"rule": "cpu_scan"}
TOP_K = {"rule": "cpu_top_k"}
CHANGES = [
    ("recurrence", {"rule": "cpu_inner_sums"}, "vectorize", 4),
    ("recurrence", {"rule": "cpu_inner_sums"}, "parallel", True),
    ("scan", SCAN, "vectorize", 8),
    ("scan", SCAN, "rows", 2),
    ("scan", SCAN, "parallel", True),
    ("top_k", TOP_K, "step", 8),
    ("top_k", TOP_K, "vectorize", 2),
    ("top_k", TOP_K, "parallel", True),
    ("quantized", QUANTIZED, "block", [4, 32]),
    ("quantized", QUANTIZED, "step", [4, 16]),
    ("quantized", QUANTIZED, "parallel", True),
    ("quantized", QUANTIZED, "inline_exp", True),
    ("quantized", QUANTIZED, "weight_transform", 1),
    ("quantized", QUANTIZED | {"weight_transform": 1}, "prefetch", 512),
    ("quantized", PANELS, "weight_transform", 1),
    ("matmul_f32", CONTRACTION, "block", [64, 32]),
    ("matmul_f32", CONTRACTION, "step", [4, 8]),
    ("matmul_f32", CONTRACTION, "rstep", 48),
    ("matmul_f32", CONTRACTION, "vectorize", 8),
    ("matmul_f32", CONTRACTION, "cached_tensors", ["b"]),
    ("matmul_f32", CONTRACTION, "parallel", True),
    ("matmul_f16_bias_silu", CONTRACTION, "inline_exp", True),
    ("matmul_f32", PANELS, "block", [64, 32]),
    ("matmul_f32", PANELS, "step", [4, 8]),
    ("matmul_f32", PANELS, "rstep", 48),
    ("matmul_f32", PANELS, "vectorize", 8),
    ("matmul_f32", PANELS, "cached_tensors", ["a"]),
    ("matmul_f32", PANELS, "prefetch", "a"),
    ("matmul_f32", PANELS, "parallel", True),
    ("matmul_f16_bias_silu", PANELS, "inline_exp", True),
    ("attention", ATTENTION, "along", "keys"),
    ("attention", ATTENTION, "block", [16, 16]),
    ("attention", ATTENTION, "step", [2, 8]),
    ("attention", ATTENTION, "vectorize", 8),
    ("attention", ATTENTION | {"along": "keys"}, "prefetch", True),
    ("attention", ATTENTION, "parallel", True),
    ("convolution", PLANES, "block", [8, 3]),
    ("convolution", PLANES, "step", [4, 8]),
    ("convolution", PLANES, "vectorize", 8),
    ("convolution", PLANES, "parallel", True),
    ("convolution", PLANES, "inline_exp", True),
    ("sum_rows", REDUCTION, "prefetch", 256),
    ("add_relu", ELEMENTWISE, "prefetch", 256),
    ("sum_rows", REDUCTION, "vectorize", 8),
    ("sum_rows", REDUCTION, "step", 4),
    ("sum_rows", REDUCTION, "parallel", True),
    ("sum_columns", REDUCTION, "block", 32),
    ("sum_all", REDUCTION, "split_k", 2),
    ("softmax", REDUCTION, "inline_exp", True),
    ("argmax_rows", REDUCTION, "ordered_ties", True),
    ("transpose", ELEMENTWISE, "vectorize", 8),
    ("transpose", ELEMENTWISE, "block", [32, 16]),
    ("add_relu", ELEMENTWISE, "parallel", True),
    ("sum_columns", GENERAL, "step", 8),
    ("sum_columns", GENERAL, "parallel", True),
]


def squashed_convolution():
    def oracle(x, w, _):
        return np.tanh(np.einsum("ncyxij,fcij->nfyx", sliding_window_view(x, (3, 3), (2, 3)), w))

    inputs = (1, 2, 11, 12), (8, 2, 3, 3)
    return script_of(lambda x, w: topi.tanh(topi.nn.conv2d_nchw(x, w, 1, 0, 1)), *inputs), oracle


def squashed_bytes():
    def oracle(x, w, _):
        return np.tanh(x @ w / 1024)

    x, w, k = (
        te.placeholder((12, 40), "int8", "x"),
        te.placeholder((40, 80), "int8", "w"),
        te.reduce_axis((0, 40)),
    )
    total = te.compute((12, 80), lambda i, j: te.sum(x[i, k].astype("int32") * w[k, j].astype("int32"), k))
    out = topi.tanh(total.astype("float32") / 1024)
    return te.create_prim_func([x, w, out]).with_attr("layout_free_buffers", [1]).script(), oracle


def check(analysis, hint, oracle):
    arguments = arguments_for(analysis.func, analysis.sizes)
    expected = oracle(*widened(arguments))
    module = compiled(analysis, hint)
    assert_close(CpuRunner().run(module, arguments)[-1], expected)
    return (module.main if hint.get("weight_transform") else module).inspect_source("ll")


@pytest.mark.parametrize("path", paths("check"), ids=lambda path: path.stem)
@pytest.mark.parametrize("isa", ["avx2", "avx512"])
@pytest.mark.every(3)
def test_a_specialised_rule_leads_and_every_other_says_why_not(path, isa):
    analysis = analysis_of(path.read_text(), **({"m": 16} if "TypeVar" in path.read_text() else {}))
    plan = planning.plan(analysis, cpu_device("Test", isa, 4))
    proposing = {candidate.hint["rule"] for candidate in plan.candidates}
    assert plan.candidates[0].hint["rule"] != "cpu_general" and "cpu_general" in proposing
    assert proposing | plan.not_applicable.keys() == {rule.name for rule in CPU_RULES}
    assert not any("TVM refuses" in reason for reason in plan.not_applicable.values())


@pytest.mark.parametrize(
    ("name", "hint", "field", "value"), CHANGES, ids=[f"{c[1]['rule']}-{c[2]}" for c in CHANGES]
)
@pytest.mark.every(3, rest=2)
def test_each_field_changes_the_code_and_keeps_the_result(name, hint, field, value):
    made = {"convolution": squashed_convolution, "quantized": squashed_bytes}
    made |= {
        "recurrence": damped,
        "scan": lambda: (scans.accumulator(scans.Case()), lambda x, _: 1 + x.cumsum(1)),
        "top_k": lambda: (top_ks.shifting(top_ks.Case()), lambda x, *_: np.argsort(-x)[:, :4]),
    }
    script, oracle = made[name]() if name in made else (sample(name), ORACLES[name])
    analysis = analysis_of(script)
    assert check(analysis, hint, oracle) != check(analysis, hint | {field: value}, oracle)


def test_no_field_is_left_out_of_that():
    changed = {(hint["rule"], field) for _, hint, field, _ in CHANGES} | {("cpu_elementwise", "inline_exp")}
    # It has one right value on a device.
    changed.add(("cpu_quantized", "vectorize"))
    changed |= {("cpu_update", field) for _, field, _ in test_updates.CHANGES}
    assert changed == {(rule.name, field) for rule in CPU_RULES for field in rule.hint.model_fields}


def test_hints_are_hashable_and_survive_json():
    candidates = planning.plan(analysis_of(sample("attention")), CPU).candidates
    assert candidates
    for candidate in candidates:
        rule, hint = planning.parse_hint(json.loads(json.dumps(candidate.hint)))
        assert planning.hint_data(rule, hint) == candidate.hint
        assert hash(hint) == hash(planning.parse_hint(candidate.hint)[1])


@pytest.mark.parametrize(
    ("hint", "cause"),
    [
        ({}, "needs a `rule`"),
        ({"rule": ["x"]}, "needs a `rule`"),
        (REDUCTION | {"warp": 2}, "warp: Extra inputs.*the fields are parallel, "),
        (REDUCTION | {"vectorize": 3}, "vectorize"),
        (CONTRACTION | {"rstep": 0}, "rstep"),
    ],
)
def test_a_malformed_hint_is_bad_input(hint, cause):
    with pytest.raises(BadInput, match=cause):
        planning.parse_hint(hint)


@pytest.mark.parametrize(
    ("name", "hint", "cause"),
    [
        ("matmul_f32", CONTRACTION | {"step": [16, 32]}, "needs .* vector registers"),
        ("matmul_f32", CONTRACTION | {"step": [3, 8]}, "whole steps"),
        ("matmul_f32", CONTRACTION | {"block": [1 << 20, 1 << 20]}, "of cache"),
        ("matmul_f16_nt", CONTRACTION | {"cached_tensors": []}, "not contiguous"),
        ("matmul_f32", PANELS | {"step": [16, 32]}, "needs .* vector registers"),
        ("matmul_f32", PANELS | {"block": [1 << 20, 1 << 20]}, "of cache"),
        ("matmul_f16_nt", PANELS | {"cached_tensors": []}, "not contiguous"),
        ("sum_rows", REDUCTION | {"ordered_ties": True}, "needs an argmax"),
        ("matmul_f16_nt", PANELS | {"prefetch": "b"}, "not one run of memory"),
        ("matmul_f32", PLANES, "no window"),
        ("matmul_f32", ELEMENTWISE, "doesn't apply: block b0 is a reduction"),
        ("gemv_nt", CONTRACTION, "as in a GEMV"),
        ("sum_rows", REDUCTION | {"split_k": 4096}, "reduces only 1024"),
    ],
)
def test_a_hint_that_does_not_fit_is_invalid_with_a_reason(name, hint, cause):
    with pytest.raises(InvalidHint, match=cause):
        planning.schedule(analysis_of(sample(name)), CPU, hint)


def test_the_policy_fits_the_instruction_set():
    analysis = analysis_of(sample("matmul_f32"))
    for isa, lanes, registers in (("avx2", 8, 16), ("avx512", 16, 32)):
        top = planning.plan(analysis, cpu_device("Test", isa, 1)).candidates[0].hint
        assert top["vectorize"] == lanes and not top["parallel"]
        assert registers / 2 <= top["step"][0] * top["step"][1] / lanes < registers


@pytest.mark.parametrize("start", ['T.float32("-inf")', "T.float32(0.25)"])
def test_a_maximum_keeps_the_value_that_it_starts_from(start):
    script = sample("max_rows_prime").replace("T.float32(-340282346638528859811704183484516925440.0)", start)
    analysis = analysis_of(script)
    values, out = np.full((37, 1009), -np.inf, np.float32), np.zeros(37, np.float32)
    values[3, -1] = 2
    call(compiled(analysis, REDUCTION | {"step": 4}), [values, out])
    assert is_factorable(analysis.blocks[0])
    np.testing.assert_array_equal(out, values.max(1, initial=-np.inf if "inf" in start else 0.25))


def test_a_softmax_of_one_row():
    analysis = analysis_of(script_of(topi.nn.softmax, (1, 1000)))
    check(analysis, REDUCTION | {"step": 4}, lambda x, _: softmax(x))


BLOCK = 'with T.sblock():\n        v, r = T.axis.remap("{kinds}", [i, k])\n        {statement}'
IRREGULAR = {
    "no block": (
        "for i, k in T.grid(64, 64):\n    B[i, 0] += A[i, k]",
        lambda a, b: b + np.outer(a.sum(1), np.eye(64)[0]),
    ),
    "no init, reduction outermost": (
        "for k, i in T.grid(64, 64):\n    " + BLOCK.format(kinds="SR", statement="B[v, 0] += A[r, v]"),
        lambda a, b: b + np.outer(a.sum(0), np.eye(64)[0]),
    ),
    "a reduction called spatial": (
        "for i, k in T.grid(64, 64):\n    " + BLOCK.format(kinds="SS", statement="B[0, r] += A[v, r]"),
        lambda a, b: b + np.outer(np.eye(64)[0], a.sum(0)),
    ),
    "a scan called spatial": (
        "for i, k in T.grid(64, 64):\n    "
        + BLOCK.format(kinds="SS", statement="B[v, r] = T.if_then_else(v > 0, B[v - 1, r], 0.0) + A[v, r]"),
        lambda a, b: a.cumsum(0),
    ),
    "a triangle": (
        "for i in range(64):\n  for k in range(i + 1):\n    with T.sblock():\n"
        "      v = T.axis.spatial(64, i)\n      r = T.axis.spatial(64, k)\n      B[v, r] = A[v, r]",
        lambda a, b: np.tril(a) + np.triu(b, 1),
    ),
    "overlapping windows": (
        "for t, i in T.grid(32, 32):\n    B[0, t + i] += A[t, i]",
        lambda a, b: b + np.outer(np.eye(64)[0], sum(np.pad(a[t, :32], (t, 32 - t)) for t in range(32))),
    ),
    "a scalar accumulator": (
        "for i in range(64):\n    s = T.float32(0)\n    for k in range(64):\n"
        "        s = s + A[i, k]\n        B[i, k] = s",
        lambda a, b: a.cumsum(1),
    ),
}


@pytest.mark.parametrize("name", IRREGULAR)
def test_the_general_rule_is_right_whatever_the_script_claims(name):
    body, oracle = IRREGULAR[name]
    analysis = analysis_of(function(f"{buffer('A', (64, 64))}, {buffer('B', (64, 64))}", body))
    candidates = planning.plan(analysis, CPU).candidates
    general = [candidate.hint for candidate in candidates if candidate.hint["rule"] == "cpu_general"]
    assert general
    for hint in (candidates[0].hint, *general):
        check(analysis, hint, oracle)
