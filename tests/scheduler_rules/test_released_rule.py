"""The rule that the manual of 0.1.0 showed keeps working."""

from tests.support.oracles import ORACLES
from tests.support.samples import (
    CPU,
    analysis_of,
    arguments_for,
    assert_close,
    call,
    compiled,
    sample,
    widened,
)
from tunery_core.devices import Device
from tunery_rules import planning, registry
from tunery_rules.analysis.function import Analysis
from tunery_rules.hints import Extent, Hint, InvalidHint, NotApplicable, Rule


class UnrollHint(Hint):
    step: Extent


def propose(analysis: Analysis, device: Device):
    if analysis.no_normal_form or len(analysis.blocks) != 1:
        raise NotApplicable("the function is not one block")
    yield from (UnrollHint(step=step) for step in (2, 4, 8))


def estimate(analysis, device, hint):
    if (extent := analysis.blocks[0].iterators[-1].extent) < hint.step:
        raise InvalidHint(f"step is {hint.step}, but the loop has {extent} iterations")
    return analysis.blocks[0].count * (1 + 1 / hint.step) * 1e-9


def schedule(analysis, device, hint):
    sch = analysis.normal_form()
    loop = sch.get_loops(sch.get_sblock(analysis.blocks[0].name))[-1]
    sch.unroll(sch.split(loop, [None, hint.step])[1])
    return sch


def test_it_plans_and_computes(monkeypatch):
    rule = Rule("cpu_unroll", "cpu", UnrollHint, propose, estimate, schedule)
    monkeypatch.setitem(registry.rules(), rule.name, rule)
    analysis = analysis_of(sample("sum_rows"))
    arguments = arguments_for(analysis.func)
    hints = [c.hint for c in planning.plan(analysis, CPU).candidates if c.hint["rule"] == rule.name]
    call(compiled(analysis, hints[0]), arguments)
    assert_close(arguments[-1], ORACLES["sum_rows"](*widened(arguments)))
