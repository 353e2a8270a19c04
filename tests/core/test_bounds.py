import pytest

from tests.support.samples import buffer, function, workload
from tunery_core.errors import BadInput
from tunery_core.script.bounds import index_ranges
from tunery_core.script.parse import parse

PARAMETERS = ", ".join([buffer("A", (100,)), buffer("I", (100,), "int32"), buffer("B", (100,))])


def looped(statement):
    return function(PARAMETERS, f"for i in range(100):\n    {statement}")


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("B[i] = A[i - 1]", "A is read out of bounds: index -1"),
        ("B[i + 1] = A[i]", "B is written out of bounds: index 100"),
        ("B[i] = T.if_then_else(i < 99, A[i + 2], A[0])", "index 100"),
        ("B[i] = T.if_then_else(i < 99, A[0], A[i + 1])", "index 100"),
        ("B[i] = T.Select(i < 99, A[i + 2], A[0])", "index 100"),
        ("B[i] = T.Select(A[i + 1] > 0, A[i + 1], A[0])", "index 100"),
        ("B[i] = A[T.if_then_else(i == 57, 1000, i)]", "index 1000"),
        ("B[i] = A[I[i] + 100]", "A is read out of bounds"),
        ("B[i] = T.if_then_else(A[i] > 0, A[i + 1], A[0])", "index 100"),
        ("for j in range(i + 2):\n        B[i] += A[j]", "index 100"),
        ("j = i * 2\n    B[i] = A[j]", "index 100"),
    ],
)
def test_an_access_out_of_bounds_is_refused(statement, cause):
    with pytest.raises(BadInput, match=cause):
        workload(looped(statement))


@pytest.mark.parametrize(
    ("statement", "limits"),
    [
        ("B[i] = T.if_then_else(1 <= i and i < 99, A[i - 1] + A[i + 1], A[0])", {}),
        ("if i % 2 == 0:\n        B[i] = A[i + 1]", {}),
        ("for j in range(i + 1):\n        B[i] += A[i - j]", {}),
        ("B[i] = A[I[i] - 1]", {"p1": range(1, 101)}),
        ("B[i] = A[I[i]]", {"p1": range(100)}),
        ("B[i] = A[I[i] * 3 + 2]", {"p1": range(33)}),
        ("for j in range(I[i]):\n        B[i] += A[j + 10]", {"p1": range(91)}),
    ],
)
def test_guards_count_and_index_inputs_get_a_range(statement, limits):
    func = parse(workload(looped(statement)).script)
    assert {indices.name: limit for indices, limit in index_ranges(func, {}).items()} == limits


def large(index, guard="i >= 0"):
    arrays = f"{buffer('A', (1 << 22,))}, {buffer('B', (1 << 22, 64))}"
    return function(
        arrays, f"for i, j in T.grid({1 << 22}, 64):\n    if {guard}:\n        B[i, j] = A[{index}]"
    )


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ("T.if_then_else(i == 2_345_677, -5, i)", "index -5"),
        ("i + T.Select(i % 1_000_003 == 777, 1 << 21, 0)", "index 5097938"),
        ("T.if_then_else(i == 2_345_677 and j == 31, -5, i)", "can't be proved"),
        ("i * 1024 // 1024 + i * 1021 // 1021 - i", "overflows int32"),
        ("T.min(T.max(7 // (i - 2_345_677), 0), 9)", "divides by zero"),
    ],
)
def test_one_stray_point_among_millions_is_found(index, cause):
    with pytest.raises(BadInput, match=cause):
        workload(large(index))


@pytest.mark.parametrize(
    ("index", "guard"),
    [
        ("i + j - 63", "63 <= i + j and i + j < 1 << 22"),
        ("i + 1", "(i + 2 * j) % 2 == 0"),
        ("i ^ 5", "i >= 0"),
    ],
)
def test_what_stays_inside_at_millions_of_points_is_accepted(index, guard):
    assert workload(large(index, guard)).key


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("B[0] = A[0.5]", "line 3: an index of A is not an integer"),
        ("B[0] = T.Cast('float32', T.popcount(A[0]))", "T.popcount can't take float32"),
        ("T.evaluate(0)", "writes none of its parameters"),
        ("C = T.alloc_buffer((4,))\nB[0] = C[0]", "C is read but never written"),
        ("for i, j in T.grid(2_000_000_000, 2_000_000_000):\n    B[0] += A[0]", "iterations"),
        ("C = T.alloc_buffer((0,))\nB[0] = A[0]", "empty"),
    ],
)
def test_a_function_that_cannot_be_tuned_is_refused(body, cause):
    with pytest.raises(BadInput, match=cause):
        workload(function(PARAMETERS, body))
