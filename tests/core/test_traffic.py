import pytest

from tests.support.samples import analysis_of, buffer, function, paths
from tunery_core.traffic import touched_bytes

PARAMETERS = ", ".join([buffer("A", (1000, 64)), buffer("rows", (3,), "int32"), buffer("B", (1000, 64))])


@pytest.mark.parametrize(
    ("body", "elements"),
    [
        ("for j in range(64):\n    B[0, j] = A[7, j]", 2 * 64),
        ("for i, j in T.grid(3, 64):\n    B[i, j] = A[rows[i], j]", 2 * 3 * 64 + 3),
        ("for j in range(62):\n    B[0, j] = A[0, j] + A[0, j + 1] + A[0, j + 2]", 64 + 62),
        ("for i, j in T.grid(1000, 32):\n    B[i, j] = A[i, 2 * j] * A[i, 2 * j + 1]", 1000 * 96),
        ("for i in range(64):\n    B[0, i] = A[i, i]", 2 * 64),
        ("for i, j in T.grid(1000, 64):\n    if i < 10:\n        B[i, j] = A[i // 2, j]", 15 * 64),
        ("for j in range(64):\n    B[5, j] = B[5, j] + A[1, j] + A[2, j]", 4 * 64),
    ],
    ids=["a row", "a gather", "a stencil", "pairs", "a diagonal", "under a condition", "in place"],
)
def test_only_the_elements_that_are_touched_count(body, elements):
    analysis = analysis_of(function(PARAMETERS, body))
    assert touched_bytes(analysis.func, analysis.sizes) == 4 * elements


@pytest.mark.parametrize(
    ("body", "elements"),
    [
        ("for i, k in T.grid(4096, 64):\n    B[i] = A[i + k] + A[i + k + 1]", 4096 + 4160),
        ("for i in range(100000):\n    B[i] = A[i % 16]", 100000 + 16),
        ("for i in range(10000000):\n    if i < 10:\n        B[i] = A[i]", 20),
        ("for i in range(8):\n    for j in range(i + 1):\n        B[i] = A[j]", 16),
    ],
    ids=["a window", "a cycle", "under a condition", "a triangle"],
)
def test_an_index_that_cant_be_listed_still_keeps_to_its_bounds(body, elements):
    analysis = analysis_of(function(", ".join(buffer(name, (10**7,)) for name in "AB"), body))
    assert touched_bytes(analysis.func, analysis.sizes) == 4 * elements


def test_a_function_that_touches_all_of_its_parameters_is_charged_them_whole():
    for path in paths("check"):
        analysis = analysis_of(script := path.read_text(), **{"m": 10} if "dynamic" in path.name else {})
        assert touched_bytes(analysis.func, analysis.sizes) == analysis.bytes, script
