import textwrap

import pytest

from tests.support.samples import ROOT, buffer, function, paths, sample, workload
from tunery_core import limits
from tunery_core.errors import BadInput, TooLarge
from tunery_core.script.source import decode, prepare

SUM_ROWS = sample("sum_rows")
VECTORS = f"{buffer('A', (8,))}, {buffer('B', (8,))}"

PASTED = {
    "crlf": SUM_ROWS.replace("\n", "\r\n"),
    "cr": SUM_ROWS.replace("\n", "\r"),
    "byte order mark": "\ufeff" + SUM_ROWS,
    "no final newline": SUM_ROWS.rstrip(),
    "trailing spaces": SUM_ROWS.replace("\n", "  \n"),
    "indented": textwrap.indent(SUM_ROWS, "      "),
    "indented, but not its comment": "# a note\n" + textwrap.indent(SUM_ROWS, "\t"),
    "no-break spaces": SUM_ROWS.replace("    ", "\u00a0" * 4),
    "fenced amid prose": f"It's this one:\n\n```python\n{SUM_ROWS}```\n\nRun it with:\n```sh\n$ go\n```\n",
    "a fence in a docstring": f'"""\n```python\n@T.prim_func\n```\n"""\n{SUM_ROWS}',
    "a notebook's cell": f"!pip install tvm\n%load_ext autoreload\n{SUM_ROWS}",
    "an interactive session": ">>> "
    + SUM_ROWS.strip().replace("\n", "\n... ")
    + "\n...\n>>> main\n<a PrimFunc>",
    "in colour": SUM_ROWS.replace("def", "\x1b[38;5;28;01mdef\x1b[39;00m"),
    "another alias": SUM_ROWS.replace("T.", "tir."),
    "stale regions": SUM_ROWS.replace("T.reads(A[v_ax0, v_k1])", "T.reads(A[0, 0:3])"),
    "unpacked constants": "M, N = 2**6, 1 << 10\n" + SUM_ROWS.replace("(64, 1024)", "(M, N)"),
    "a shape as a constant": "S = (64, 1024)\n" + SUM_ROWS.replace("Buffer((64, 1024)", "Buffer(S"),
    "a constant inside": SUM_ROWS.replace(
        "    for ax0, k1 in T.grid(64,", "    n = 64\n    for ax0, k1 in T.grid(n,"
    ),
    "brackets for the type": SUM_ROWS.replace('T.Buffer((64,), "float32")', 'T.Buffer[(64,), "float32"]'),
    "a named term": SUM_ROWS.replace(
        "A_red[v_ax0] = A_red[v_ax0] + A[v_ax0, v_k1]", "x = A[v_ax0, v_k1]\n            A_red[v_ax0] += x"
    ),
}


@pytest.mark.parametrize("path", paths("spellings"), ids=lambda path: path.stem)
def test_saved_spellings_are_one_workload(path):
    assert workload(decode(path.read_bytes())).key == workload(SUM_ROWS).key


@pytest.mark.parametrize("how", PASTED)
def test_pasted_spellings_are_one_workload(how):
    assert workload(PASTED[how]).key == workload(SUM_ROWS).key


@pytest.mark.parametrize(
    ("wrap", "line"),
    [
        (lambda script: "\n\n# note\n" + script, 15),
        (lambda script: textwrap.indent(script, "  "), 12),
        (lambda script: f"Look:\n```py\n{script}```\n", 14),
    ],
)
@pytest.mark.parametrize("fault", ["A[v_ax0, v_k1 + 1]", "A[v_ax0]", "A[v_ax0, v_k1", "Z[0]"])
def test_an_error_points_at_the_senders_own_line(wrap, line, fault):
    script = sample("reads_past_the_end").replace("A[v_ax0, v_k1 + 1]", fault)
    with pytest.raises(BadInput) as refusal:
        workload(wrap(script))
    assert refusal.value.line == line


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("import os", "import os"),
        ("B[0] = T.float32(__import__('os').getpid())", "not allowed"),
        ("B[0] = A.__class__", "A.__class__"),
        ("B[0] = T.tvm.x", "T.tvm.x"),
        ("B[0] = (lambda: 1)()", "not allowed"),
        ("B[0] = [x for x in range(9)][0]", "comprehension"),
        ("T.evaluate(T.call_packed('f'))", "T.call_packed"),
        ("while A[0] > 0:\n    B[0] = A[0]", "while loop"),
        ("B[0] = 9 ** 9 ** 9", r"\*\*"),
        ("B[0] = T.float32('op' + 'en')", "'op'"),
        ("C = T.alloc_buffer(('len(A)',), 'float32')", "not a dtype or a dimension"),
        ("for i in T.parallel(8):\n    B[i] = A[i]", "already scheduled"),
        ("B[0] = exit", "exit is not defined"),
    ],
)
def test_the_allow_list_refuses(statement, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        prepare(function(VECTORS, statement))
    assert refusal.value.line == 3


def test_code_around_the_function_is_never_run(tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    script = SUM_ROWS.replace("(s_tir=True)", f"(s_tir={trap})").replace(
        '"tirx.noalias": True', f'"a": {trap}'
    )
    script = script.replace('T.sblock("A_red")', f"T.sblock({trap})")
    assert workload(f"x = {trap}\n{script}\n{trap}\n").key == workload(SUM_ROWS).key
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "later",
    [
        "N = int(input())",
        "if fast:\n    N = 8",
        "from config import N",
        "from config import *",
        "def f(): global N",
        "globals()['N'] = 8",
    ],
)
def test_a_constant_that_code_may_change_is_refused(later):
    with pytest.raises(BadInput, match="N is computed on line 2"):
        prepare(f"N = 64\n{later}\n" + SUM_ROWS.replace("64", "N"))


@pytest.mark.parametrize(
    "expression",
    ["(" * 5000 + "A[0]" + ")" * 5000, "A[0]" + " + A[0]" * 500, "1" + "+1" * 100_000, "-" * 90_000 + "1"],
    ids=["brackets", "sum", "long sum", "signs"],
)
def test_deep_nesting_is_refused(expression):
    with pytest.raises(BadInput, match="nested too deeply") as refusal:
        prepare(function(VECTORS, f"B[0] = {expression}"))
    assert refusal.value.line == 3


def test_a_long_stencil_is_within_the_limits():
    assert workload(function(VECTORS, "B[0] = A[0]" + " + A[1]" * 120)).script.count("p0[1]") == 120


def test_a_script_past_the_size_limit_is_refused():
    with pytest.raises(TooLarge, match="256 KiB"):
        prepare(SUM_ROWS + "#" * limits.SCRIPT_BYTES)


@pytest.mark.parametrize("data", [SUM_ROWS.encode("utf-16"), SUM_ROWS.encode("utf-16-le"), b"\x80\x81" * 9])
def test_other_encodings_are_refused_by_name(data):
    with pytest.raises(BadInput, match="UTF-8"):
        prepare(decode(data))


@pytest.mark.parametrize(
    ("before", "statement", "plain"),
    [
        ("LOW = float('-inf')", "B[0] = T.max(A[0], LOW)", "B[0] = T.max(A[0], T.float32('-inf'))"),
        ("import math", "B[0] = A[0] / math.sqrt(16)", "B[0] = A[0] / T.float32(4)"),
        ("", "x: T.float16 = A[0]\nB[0] = x", "B[0] = T.Cast('float16', A[0])"),
        ("", "x: T.float32 = A[0]\nB[0] = x", "B[0] = A[0]"),
    ],
)
def test_named_values_mean_what_they_say(before, statement, plain):
    assert workload(f"{before}\n{function(VECTORS, statement)}").key == workload(function(VECTORS, plain)).key


def test_a_job_is_for_one_function():
    with pytest.raises(BadInput, match=r"2 functions \(main, other\).*`tunery tune`"):
        prepare(SUM_ROWS + SUM_ROWS.replace("def main", "def other"))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('(K, N), "float32"', '(K, N), "flaot32"'),
        ('(N,), "float32"', '(N,), dtype="float23"'),
        ('buffer((M, N), "float32"', 'buffer((M, N), "fp32"'),
        ("x[vi, vk] *", 'x[vi, vk].astype("Float32") *'),
    ],
)
def test_a_misspelled_dtype_is_blamed_on_its_own_line(right, wrong):
    script = (ROOT / "examples/workloads/dense_relu.py").read_text()
    with pytest.raises(BadInput, match="is not supported; use one of") as refused:
        prepare(script.replace(right, wrong))
    assert right in script.split("\n")[refused.value.line - 1]
