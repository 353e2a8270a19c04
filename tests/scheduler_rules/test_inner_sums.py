"""Sums inside a recurrence, kept in the lanes of a vector."""

import pytest

from tests.support.recurrences import damped
from tests.support.samples import CPU, analysis_of, arguments_for, assert_close, call, compiled, widened
from tunery_rules import planning


@pytest.mark.parametrize(("terms", "start", "lanes"), [(16, 0, 64), (37, 3, 8), (64, 0, 16), (19, 0, 1)])
@pytest.mark.every(2)
def test_any_number_of_terms_is_summed_and_the_other_stores_stay(terms, start, lanes):
    script, oracle = damped(terms, start)
    analysis = analysis_of(script)
    arguments = arguments_for(analysis.func)
    call(compiled(analysis, {"rule": "cpu_inner_sums", "vectorize": lanes, "parallel": True}), arguments)
    assert_close(arguments[-1], oracle(*widened(arguments)))


def test_it_leads_unless_the_loop_reads_its_running_sum():
    script, _ = damped()
    assert planning.plan(analysis_of(script), CPU).candidates[0].hint["rule"] == "cpu_inner_sums"
    reading = planning.plan(analysis_of(script.replace("(0.5) + term", "(0.5) + total[0]")), CPU)
    assert "no innermost loop sums" in reading.not_applicable["cpu_inner_sums"]
