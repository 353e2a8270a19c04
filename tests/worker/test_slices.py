"""However the reference is cut up, it expects the same values within the same bounds."""

import numpy as np
import pytest
from tvm import te, topi

from tests.support.samples import CPU, analysis_of, buffer, function, paths, sample, script_of
from tunery_core.evaluate import shape_of
from tunery_core.gpus import catalogue_device
from tunery_core.ir import buffers, symbols
from tunery_core.script.parse import parse
from tunery_rules import planning
from tunery_rules.hints import InvalidHint
from tunery_worker.calls import Case
from tunery_worker.verify.chunks import with_chunked_reductions
from tunery_worker.verify.compare import compare
from tunery_worker.verify.covering import covering, ends_and_others
from tunery_worker.verify.emulator import EmulatorRunner
from tunery_worker.verify.judge import Judge
from tunery_worker.verify.verifier import Verifier, _written_bytes, checks_for

A100 = catalogue_device("a100", emulated=True)
NAMES = [path.stem for path in paths("check", "edge")]


def analysed(name):
    return analysis_of(sample(name), **{symbol.name: 37 for symbol in symbols(parse(sample(name)))})


def expected(judge, analysis, kind="random"):
    return judge.answer(Case(kind=kind, sizes=tuple(analysis.sizes.values()))).outputs


def as_on_a_card(analysis, **options):
    checklist, module = checks_for(analysis, A100, EmulatorRunner.register_scope, **options)
    return Judge(checklist, module, EmulatorRunner(A100.gpu.arch)), module


def assert_alike(found, whole, slack=1e-3):
    assert found.keys() == whole.keys()
    for position, own in found.items():
        compare("output", own.values, whole[position], np.zeros_like(own.values))
        if whole[position].bound is None:
            assert own.bound is None
        else:
            np.testing.assert_allclose(own.bound, whole[position].bound, rtol=slack)


@pytest.mark.every(4, rest=3)
@pytest.mark.parametrize("name", NAMES)
def test_slices_give_the_whole(name):
    analysis = analysed(name)
    sliced = Verifier(analysis, CPU, most_bytes=_written_bytes(analysis) / 5)
    assert sliced.checklist.slices
    assert_alike(expected(sliced, analysis), expected(Verifier(analysis, CPU), analysis))


@pytest.mark.every(3)
@pytest.mark.parametrize("name", ["attention", "softmax", "matmul_int8_ragged"])
def test_slices_give_the_whole_on_a_gpu(name):
    analysis = analysed(name)
    judge, _ = as_on_a_card(analysis, most_bytes=_written_bytes(analysis) / 3)
    assert len(judge.checklist.slices[0][1]) > 2
    assert_alike(expected(judge, analysis), expected(Verifier(analysis, CPU), analysis), slack=0.5)


@pytest.mark.parametrize("reduce", [topi.sum, topi.max, topi.argmax])
def test_a_gpu_reduces_everything_on_many_threads(reduce):
    analysis = analysis_of(script_of(lambda x: reduce(x, axis=1), (1, 50_003)))
    judge, module = as_on_a_card(analysis)
    recipe = judge.checklist.recipes[0][1]
    for kind in ("random", "tied", "integers"):
        found, whole = expected(judge, analysis, kind), expected(Verifier(analysis, CPU), analysis, kind)
        compare("output", found[1].values, whole[1], np.zeros_like(found[1].values))
        if whole[1].bound is not None:
            assert found[1].bound <= 2 * whole[1].bound
    arrays = [
        np.zeros(p.shape, wide)
        for p, wide in zip(recipe.parameters, judge.checklist.signature.dtypes, strict=False)
    ]
    bounds = [np.zeros(1, "float32") for _ in judge.checklist.signature.bounded]
    launches = module.program([*arrays, *bounds]).launches
    assert max(np.prod(launch.grid) * np.prod(launch.block) for launch in launches) >= 128


@pytest.mark.seeds
def test_boxes_cover_each_marked_element_once(seed):
    rng = np.random.default_rng(seed)
    marks = np.kron(rng.random((9, 4, 11)) < 0.1, np.ones((5, 3, 7), bool))[:-2, :, :-3]
    marks[-1, -1, -1] = True
    found, covered = list(covering(marks)), np.zeros(marks.shape, int)
    ends, others = ends_and_others(found, marks.shape)
    for box in (*ends, *others):
        covered[tuple(slice(*span) for span in box)] += 1
    assert covered.max() == 1 and covered[marks].all() and covered.sum() < 4 * marks.sum()
    assert marks.shape in [tuple(stop for _, stop in box) for box in ends]


def test_a_schedule_that_stores_what_the_limits_excused_is_invalid():
    analysis = analysis_of(script_of(lambda x: topi.sum(topi.exp(x * topi.transpose(x)), 1), (1 << 17, 1)))
    assert planning.plan(analysis, CPU).candidates
    with pytest.raises(InvalidHint, match=r"it stores too much: .* 8 GiB in all"):
        planning.schedule(analysis, CPU, {"rule": "cpu_general"})


def test_chunks_cover_a_reduction_of_over_2_to_the_31_terms():
    def distances(x):
        i, j = te.reduce_axis((0, 70_000)), te.reduce_axis((0, 70_000))
        return te.compute((1,), lambda _: te.sum(te.abs(x[i] - x[j]), [i, j]))

    analysis = analysis_of(script_of(distances, (70_000,)))
    func, lengths = with_chunked_reductions(analysis)
    ((name, length),) = lengths.items()
    (partials,) = (buffer for buffer in buffers(func) if buffer.name == name)
    assert shape_of(partials, {})[-1] == -(-(70_000**2) // length)
    assert "int64_t" in as_on_a_card(analysis)[1].source


@pytest.mark.parametrize(
    "index", ["i * 40 + j", "i * 41 + j + 3", "i * 20 + j", "1199 - i * 40 - j", "j * 30 + i"]
)
def test_slices_of_a_flat_output_give_the_whole(index):
    body = f"for i, j in T.grid(30, 40):\n    y[{index}] = y[{index}] * T.float32(0.5) + x[i, j]"
    analysis = analysis_of(function(f"{buffer('x', (30, 40))}, {buffer('y', (1300,))}", body))
    sliced = Verifier(analysis, CPU, most_bytes=500)
    assert_alike(expected(sliced, analysis), expected(Verifier(analysis, CPU), analysis))
