"""Random attentions and hints, against NumPy. `--cases 600` tries 300 of each."""

import numpy as np
import pytest

from tests.support import emulated
from tests.support.attention import random_case
from tests.support.samples import CPU, call, compiled
from tests.support.standin.handwritten import card_or_skip
from tunery_backends.cuda.runner import CudaRunner
from tunery_core.cuda.lowering import lower
from tunery_core.errors import BadInput
from tunery_core.gpus import card_device, catalogue_device
from tunery_core.script.parse import parse, scheduled_script
from tunery_rules import planning
from tunery_rules.hints import InvalidHint, NotApplicable
from tunery_rules.registry import rules

HALVES = "float16", "float16", "float16", "bfloat16", "bfloat16", "float32"
GPU_RULES = ["cuda_attention_wgmma", "cuda_attention_mma", "cuda_attention"]
VARIED = {"split_k": (1, 1, 1, 2, 5), "pipeline_stage": (2, 3, 4), "persistent": (False, True)}


def fitting_hint(rng, case, device, names, varied):
    """A proposed one of the first of these rules that has any, with some fields changed if that fits."""
    analysis = emulated.analysis_of(case.script, **case.shape)
    assert analysis.pattern == "attention"
    for rule in (rules()[name] for name in names):
        try:
            proposed = [planning.hint_data(rule, hint) for hint in rule.propose(analysis, device)]
        except NotApplicable:
            continue
        for hint in rng.permutation(sorted(proposed, key=str)):
            changes = {field: rng.choice(values).item() for field, values in varied.items() if field in hint}
            for tried in (hint | changes, hint):
                try:
                    planning.estimate(analysis, device, tried)
                    return tried
                except (InvalidHint, BadInput):
                    pass
    raise AssertionError(f"no hint fits {case}")


@pytest.mark.seeds(one_in=2)
def test_on_a_cpu(seed):
    rng = np.random.default_rng(seed)
    case = random_case(rng, ("float32", "float32", "float16", "bfloat16"))
    hint, given = (
        fitting_hint(rng, case, CPU, ["cpu_attention"], {"vectorize": (2, 4, 8, 16)}),
        case.arguments(rng),
    )
    print(case, hint)
    call(compiled(emulated.analysis_of(case.script, **case.shape), hint), list(given.values()))
    case.check(given)


@pytest.mark.seeds(one_in=2)
def test_on_a_gpu(seed):
    rng = np.random.default_rng(seed)
    case = random_case(rng, HALVES)
    device = catalogue_device(rng.choice(["h100", "h100", "h100", "a100", "a100", "t4"]))
    hint, given = fitting_hint(rng, case, device, GPU_RULES, VARIED), case.arguments(rng)
    print(case, device.name, hint)
    func = planning.schedule(emulated.analysis_of(case.script, **case.shape), device, hint).mod["main"]
    kernel = lower(parse(script := scheduled_script(func)), device.target, {})
    emulated.run_lowered(kernel, device, list(given.values()))
    case.check(given)
    # TVM may drop one. One that it had to add would keep the kernel from being saved.
    assert kernel.source.count("__syncthreads") <= script.count("tvm_storage_sync")


@pytest.mark.thorough
def test_a_split_of_as_many_tiles_for_every_query_compiles():
    test_on_a_gpu(4265032456)


@pytest.mark.seeds(one_in=2)
def test_on_a_card(seed):
    device, rng = card_device(card_or_skip().gpu), np.random.default_rng(seed)
    case = random_case(rng, HALVES)
    hint, given = (
        fitting_hint(rng, case, device, GPU_RULES[int(rng.random() < 0.2) :], VARIED),
        case.arguments(rng),
    )
    print(case, hint)
    after = CudaRunner().run(emulated.compiled(case.script, device, hint, **case.shape), list(given.values()))
    case.check(given | {"out": after[-1]})
