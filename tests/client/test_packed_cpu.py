"""Packed weights on a CPU, from a job to a built and a saved kernel."""

import numpy as np
import pytest

import tunery
from tests.scheduler_rules.quantized_products import arguments_of, grouped
from tests.scheduler_rules.test_cpu_quantized import hint_for
from tests.support.results import loaded
from tests.support.samples import CPU, analysis_of, assert_close, widened
from tunery_core.devices import INSTRUCTION_SETS, requirements_of


@pytest.mark.thorough
def test_every_way_to_call_it_is_right(tmp_path):
    script, oracle = grouped(5, 40, 96, zero="packed", form="two sums", free=(1, 2, 3))
    result = tunery.tune(script, "cpu", hints=[hint_for(CPU, weight_transform=1)])
    assert sorted(result.packing) == [1, 2, 3]
    if CPU.dot_product:
        assert INSTRUCTION_SETS[CPU.isa].dot.flag in requirements_of(result.target)[1]
    arguments, kernel = arguments_of(analysis_of(script)), result.build(packed=True)
    packed = [kernel.pack(position, array) for position, array in enumerate(arguments)]
    assert packed[0] is arguments[0] and packed[1].ctypes.data % 64 == 0
    calls = (result.build(), arguments), (loaded(result.save(tmp_path)), arguments), (kernel, packed)
    for call, given in calls:
        call(*given[:-1], out := np.zeros_like(arguments[-1]))
        assert_close(out, oracle(*widened(arguments)))
    with pytest.raises(tunery.BadInput, match="as this kernel packs it"):
        kernel(*arguments)
