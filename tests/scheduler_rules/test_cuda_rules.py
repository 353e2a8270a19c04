"""The CUDA rules that use no tensor cores: their hints, and how their kernels use memory."""

import numpy as np
import pytest
from tvm import topi

from tests.scheduler_rules.test_cuda_properties import RULES
from tests.support.emulated import analysis_of, compiled, lowered, run_emulated, run_lowered, top_hint
from tests.support.gpu import H100
from tests.support.oracles import ORACLES, softmax
from tests.support.samples import ROOT, arguments_for, assert_close, sample, script_of, widened
from tunery_rules import planning, registry
from tunery_rules.hints import InvalidHint

REDUCTION = {"rule": "cuda_reduction", "thread": 2, "reduce_thread": 32}
ELEMENTWISE = {"rule": "cuda_elementwise"}
TRANSPOSE = {"rule": "cuda_transpose"}
CONTRACTION = {"rule": "cuda_contraction"}
GENERAL = {"rule": "cuda_general"}
CHANGES = [
    ("sum_rows", REDUCTION, "thread", 4),
    ("sum_rows", REDUCTION, "reduce_thread", 128),
    ("sum_rows", REDUCTION, "step", 3),
    ("sum_rows", REDUCTION, "vectorize", 4),
    ("sum_rows", REDUCTION, "unroll", 5),
    ("sum_rows", REDUCTION, "split_k", 4),
    ("add_relu", ELEMENTWISE, "thread", 64),
    ("add_relu", ELEMENTWISE, "vectorize", 2),
    ("add_relu", ELEMENTWISE, "unroll", 3),
    ("transpose", TRANSPOSE, "block", [64, 16]),
    ("transpose", TRANSPOSE, "thread", 64),
    ("transpose", TRANSPOSE, "vectorize", 2),
    ("matmul_f32", CONTRACTION, "block", [32, 64]),
    ("matmul_f32", CONTRACTION, "step", [2, 8]),
    ("matmul_f32", CONTRACTION, "rstep", 8),
    ("matmul_f32", CONTRACTION, "vectorize", 4),
    ("sum_columns", GENERAL, "thread", 32),
]
BENCHMARKS = sorted((ROOT / "benchmarks/workloads").glob("*.py"))


def benchmark(name):
    return (ROOT / f"benchmarks/workloads/{name}.py").read_text()


def checked(script, hint, oracle):
    """The kernel, its arguments and its report, once it has given the right result."""
    kernel, arguments = lowered(script, H100, hint), arguments_for(analysis_of(script).func)
    expected = oracle(*widened(arguments))
    report = run_lowered(kernel, H100, arguments)
    assert_close(arguments[-1], expected)
    return kernel, arguments, report


@pytest.mark.parametrize(
    ("name", "hint", "field", "value"), CHANGES, ids=[f"{c[1]['rule']}-{c[2]}" for c in CHANGES]
)
@pytest.mark.every(2)
def test_each_field_changes_the_code_and_keeps_the_result(name, hint, field, value):
    changed, *_ = checked(sample(name), hint | {field: value}, ORACLES[name])
    assert changed.source != lowered(sample(name), H100, hint).source


def test_a_hint_is_followed_after_many_other_functions():
    before = lowered(sample("sum_rows"), H100, REDUCTION).source
    for length in range(2, 8):
        planning.schedule(analysis_of(script_of(topi.exp, (length,))), H100, ELEMENTWISE)
    assert lowered(sample("sum_rows"), H100, REDUCTION).source == before


def test_no_field_is_left_out_of_that():
    fields = {
        (rule.name, f)
        for rule in registry.rules().values()
        if rule.name in RULES
        for f in rule.hint.model_fields
    }
    assert {(hint["rule"], field) for _, hint, field, _ in CHANGES} == fields


@pytest.mark.parametrize(
    ("name", "hint", "cause"),
    [
        ("sum_rows", REDUCTION | {"reduce_thread": 4}, "whole warps"),
        ("sum_rows", REDUCTION | {"thread": 64}, "needs 2048 threads"),
        ("max_rows_prime", REDUCTION | {"vectorize": 4}, "not a multiple of 4"),
        ("sum_rows", ELEMENTWISE, "is a reduction"),
        ("add_relu", TRANSPOSE, "no plain read across"),
        ("transpose", TRANSPOSE | {"block": [128, 128]}, "shared memory"),
        ("gemv_nt", CONTRACTION, "as in a GEMV"),
        ("matmul_f32", CONTRACTION | {"step": [16, 16]}, "registers"),
    ],
)
def test_a_hint_that_does_not_fit_is_invalid_with_a_reason(name, hint, cause):
    with pytest.raises(InvalidHint, match=cause):
        planning.schedule(analysis_of(sample(name)), H100, hint)


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "rms_norm"])
def test_a_chain_is_one_kernel_that_reads_its_row_once_in_16_bytes(name):
    kernel, arguments, report = checked(sample(name), top_hint(sample(name), H100), ORACLES[name])
    program, written = kernel.program(arguments), len(arguments) - 1
    assert len(program.launches) == 1 and not program.workspaces
    assert report.loads[0].bytes == arguments[0].nbytes and list(report.stores) == [written]
    assert report.loads[0].widths == report.stores[written].widths == {16}


def test_a_row_that_does_not_fit_is_held_in_part():
    script, held = script_of(topi.nn.softmax, (3, 1000)), 32 * 4 * 2
    hint = REDUCTION | {"vectorize": 4, "unroll": 2}
    kernel, arguments, report = checked(script, hint, lambda x, _: softmax(x))
    assert len(kernel.program(arguments).launches) == 1
    assert report.loads[0].bytes == 3 * 4 * (held + 3 * (1000 - held))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.every(2)
def test_both_forms_read_whole_sectors_with_16_byte_loads(axis, dtype):
    script = script_of(lambda x: topi.max(x, axis), ((256, 512), dtype))
    _, arguments, report = checked(script, top_hint(script, H100), lambda x, _: x.max(axis))
    read = report.loads[0]
    assert (read.bytes, read.widths, read.coalescing) == (arguments[0].nbytes, {16}, 1)


def test_a_4_bit_gemv_loads_each_word_once():
    script = sample("gemv_int4")
    _, arguments, report = checked(script, top_hint(script, H100), ORACLES["gemv_int4"])
    assert (report.loads[1].bytes, report.loads[1].coalescing) == (arguments[1].nbytes, 1)


def test_a_transpose_coalesces_on_both_sides_without_bank_conflicts():
    script = script_of(topi.transpose, (72, 200))
    *_, report = checked(script, TRANSPOSE | {"vectorize": 4}, lambda x, _: x.T)
    assert (report.loads[0].coalescing, report.stores[1].coalescing, report.worst_conflict) == (1, 1, 1)


@pytest.mark.parametrize("rstep", [8, 16, 32])
def test_a_product_turns_its_tiles_without_bank_conflicts(rstep):
    script = script_of(lambda a, b: topi.nn.matmul(a, b, transpose_b=True), (64, 96), (64, 96))
    *_, report = checked(script, CONTRACTION | {"rstep": rstep, "vectorize": 4}, lambda a, b, _: a @ b.T)
    assert report.worst_conflict == 1


@pytest.mark.parametrize("split", [1, 4])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_result_of_one_element_is_stored(shape, split):
    script = script_of(lambda x: topi.sum(x, keepdims=bool(shape)), (20,) * max(1, len(shape)))
    checked(script, REDUCTION | {"split_k": split}, lambda x, _: x.sum())


@pytest.mark.parametrize("last", [False, True])
def test_an_argmax_breaks_ties_across_threads_and_blocks(last):
    script = script_of(lambda x: topi.argmax(x, 1, select_last_index=last), (4, 1500))
    x, out = np.zeros((4, 1500), "float32"), np.zeros(4, "int32")
    x[0, [700, 701]] = x[1, [40, 1290]] = x[2, [300, 515]] = 1
    run_emulated(script, H100, REDUCTION | {"vectorize": 4, "unroll": 2, "split_k": 2}, [x, out])
    assert out.tolist() == ([701, 1290, 515, 1499] if last else [700, 40, 300, 0])


@pytest.mark.parametrize(("name", "itemsize"), [("sum_columns", 4), ("gemv_nn", 2)])
def test_the_column_form_reads_runs_of_256_bytes(name, itemsize):
    hint = top_hint(benchmark(name), H100)
    assert hint["vectorize"] * itemsize == 16 and hint["thread"] * 16 >= 256


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(256, 256, 256), (128, 384, 1536), (32, 4096, 4096)])
def test_tiles_lead_for_a_matrix_product(m, n, k, transposed):
    script = script_of(
        lambda a, b: topi.nn.matmul(a, b, transpose_b=transposed), (m, k), (n, k)[:: 2 * transposed - 1]
    )
    assert top_hint(script, H100)["rule"] == "cuda_contraction"


@pytest.mark.parametrize("path", BENCHMARKS, ids=lambda path: path.stem)
@pytest.mark.every(7, rest=2)
def test_the_top_pick_compiles_without_spills(path):
    script = path.read_text()
    shape = {"m": 512} if "TypeVar" in script else {}
    hint = top_hint(script, H100, **shape)
    assert hint["rule"] != "cuda_general"
    resources = compiled(script, H100, hint, **shape).binary.resources.values()
    assert {(kernel.spill_bytes, kernel.local_bytes) for kernel in resources} == {(0, 0)}
