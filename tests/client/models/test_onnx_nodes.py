"""ONNX's own node tests: none is wrong in silence, and only those in `refused_nodes.txt` are refused."""

import re
from collections import Counter
from pathlib import Path

import pytest

from benchmarks import onnx_nodes
from benchmarks.onnx_nodes import FAMILIES, REFUSED, RIGHT, WITH_INPUTS

SHARES = 96
LISTED = [
    line for line in Path(__file__).with_name("refused_nodes.txt").read_text().splitlines() if line[0] != "#"
]


@pytest.fixture(scope="module")
def tests():
    """ONNX makes them anew, which would slow every collection by seconds."""
    return onnx_nodes.node_tests()


def may_be_refused(test):
    return any(re.fullmatch(pattern, test.name) or pattern == test.operator for pattern in LISTED)


def is_named(test, cause):
    """By an operator, or by an input that has no place in a tensor."""
    operators = {test.operator, *(node.op_type for node in test.model.graph.node)}
    return any(f"{operator} (" in cause for operator in operators) or bool(
        re.match(r"its input \w+ is text|TVM can't give its output|when it runs", cause)
    )


@pytest.mark.every(24, rest=5)
@pytest.mark.parametrize("share", range(SHARES))
def test_each_is_right_or_refused_by_name(tests, share, tmp_path):
    def is_fine(test, outcome, cause):
        if outcome == WITH_INPUTS:
            return "--inputs" in cause or "--shape" in cause
        return outcome == RIGHT or (outcome == REFUSED and may_be_refused(test) and is_named(test, cause))

    outcomes = {test: onnx_nodes.outcome(test, tmp_path) for test in tests[share::SHARES]}
    assert outcomes and not {
        test.name: found for test, found in outcomes.items() if not is_fine(test, *found)
    }


def test_four_in_five_must_be_right_of_each_operator_that_real_models_use(tests):
    all_, excused = (Counter(test.family for test in some) for some in (tests, filter(may_be_refused, tests)))
    assert all(all_[family] and excused[family] <= all_[family] / 5 for family in FAMILIES)
