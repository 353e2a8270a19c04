import pytest
from tvm import te, topi

from tests.support.emulated import lowered, run_lowered
from tests.support.samples import (
    CPU,
    analysis_of,
    arguments_for,
    assert_close,
    call,
    compiled,
    script_of,
    widened,
)
from tunery_core.cost import counts_of
from tunery_core.errors import BadInput
from tunery_core.gpus import catalogue_device
from tunery_core.packing import packs_of
from tunery_rules import planning
from tunery_rules.hints import InvalidHint

A100 = catalogue_device("a100")
CHAIN = script_of(
    lambda x, u, v: topi.matmul(topi.nn.relu(topi.matmul(x, u)), v), (40, 200), (200, 96), (96, 24)
)
PANELS = {"rule": "cpu_panels", "block": [32, 32], "step": [2, 8], "rstep": 32, "vectorize": 4}
OTHERS = {"cpu": [PANELS, {"rule": "cpu_reduction", "vectorize": 4}, {"rule": "cpu_general"}]}
OTHERS["cuda"] = [{"rule": "cuda_contraction", "block": [32, 16]}, {"rule": "cuda_general"}]


@pytest.mark.parametrize("device", [CPU, A100], ids=lambda device: device.kind)
def test_each_group_takes_a_hint_of_its_own(device):
    analysis = analysis_of(CHAIN)
    plan = planning.plan(analysis, device)
    first, second = plan.groups
    assert (first.name, plan.main, second.name) == ("b0", "b0", "b2")
    flat = next(candidate for candidate in plan.candidates if candidate.group == "b0")
    assert 1e3 * planning.estimate(analysis, device, flat.hint) == pytest.approx(flat.estimated_ms)
    assert len(counts_of(planning.estimate(analysis, device, flat.hint))) == 2

    def code(groups):
        arguments = arguments_for(analysis.func)
        x, u, v, _ = widened(arguments)
        hint = flat.hint | {"groups": groups}
        call(compiled(analysis, hint), arguments) if device is CPU else run_lowered(
            lowered(CHAIN, device, hint), device, arguments
        )
        assert_close(arguments[-1], (x @ u).clip(0) @ v)
        return planning.schedule(analysis, device, hint).mod.script()

    assert code({}) == code({"b2": second.default.hint})
    assert len({code({}), *(code({"b2": hint}) for hint in OTHERS[device.kind])}) == 1 + len(
        OTHERS[device.kind]
    )


def test_on_a_cpu_a_product_of_the_main_ones_shape_gets_its_hint():
    twins = script_of(lambda x, u, y, v: topi.matmul(x, u) * topi.matmul(y, v), *[(40, 64), (64, 96)] * 2)
    analysis = analysis_of(twins)
    plan = planning.plan(analysis, CPU)
    (other,) = (group for group in plan.groups if group.name != plan.main)
    flat, same, usual = (
        planning.schedule(analysis, CPU, PANELS | {"groups": groups}).mod.script()
        for groups in ({}, {other.name: PANELS}, {other.name: other.default.hint})
    )
    assert flat == same != usual


def test_a_rule_that_takes_the_whole_function_leaves_a_named_group_to_its_own_hint():
    analysis, whole = analysis_of(CHAIN), PANELS | {"rule": "cpu_contraction"}
    arguments = arguments_for(analysis.func)
    x, u, v, _ = widened(arguments)
    call(compiled(analysis, mixed := whole | {"groups": {"b2": PANELS}}), arguments)
    assert_close(arguments[-1], (x @ u).clip(0) @ v)
    ours, panels = (
        counts_of(planning.estimate(analysis, CPU, hint)) for hint in (mixed, mixed | {"rule": "cpu_panels"})
    )
    assert ours[0] != panels[0] and ours[1] == panels[1]


@pytest.mark.parametrize(
    ("hint", "kind", "cause"),
    [
        (PANELS | {"groups": {"b9": PANELS}}, InvalidHint, "no group b9; its groups are b0, b2"),
        (PANELS | {"groups": {"b2": PANELS | {"step": [3, 8]}}}, InvalidHint, "for group b2: block .* must"),
        (PANELS | {"groups": {"b0": PANELS, "b2": PANELS}}, InvalidHint, "leaves no group"),
        (PANELS | {"groups": {"b2": {"rule": "cuda_general"}}}, InvalidHint, "is a rule for cuda"),
        (PANELS | {"groups": [PANELS]}, BadInput, "must map the names of groups"),
        (PANELS | {"groups": {"b2": PANELS | {"groups": {}}}}, BadInput, "flat hints"),
    ],
)
def test_groups_that_do_not_fit_are_refused_with_a_reason(hint, kind, cause):
    with pytest.raises(kind, match=cause):
        planning.schedule(analysis_of(CHAIN), CPU, hint)


def test_every_groups_packer_comes_first():
    x, u, v = (te.placeholder(shape, "float16") for shape in ((32, 128), (128, 64), (64, 32)))
    func = te.create_prim_func([x, u, v, topi.matmul(topi.matmul(x, u), v)]).with_attr(
        "layout_free_buffers", [1, 2]
    )
    analysis, packing = analysis_of(func.script()), {"rule": "cuda_mma", "weight_transform": 1}
    scheduled = planning.schedule(analysis, A100, packing | {"groups": {"b1": packing}}).mod["main"]
    assert [pack.position for pack in packs_of(scheduled)] == [1, 2]
