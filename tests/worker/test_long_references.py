"""What makes a long reference faster changes no value and no bound."""

import numpy as np
import pytest
from tvm import te, topi

from tests.support.samples import CPU, analysis_of, paths, sample
from tunery_core.ir import symbols
from tunery_core.script.parse import parse
from tunery_worker.calls import Case
from tunery_worker.verify import verifier
from tunery_worker.verify.lanes import with_full_lanes

ONE_THREAD = CPU.model_copy(update={"threads": 1})


def analysed(compute, *shapes):
    inputs = [te.placeholder(shape, "float32") for shape in shapes]
    return analysis_of(te.create_prim_func([*inputs, compute(*inputs)]).script())


def assert_unchanged(analysis, monkeypatch, kinds):
    monkeypatch.setattr(verifier, "reference_threads", lambda: 2)
    judges = []
    for iterations in (np.inf, 0):
        monkeypatch.setattr(verifier, "_LONG_ITERATIONS", iterations)
        judges.append(verifier.Verifier(analysis, ONE_THREAD))
    for kind in kinds:
        case = Case(kind=kind, sizes=tuple(analysis.sizes.values()))
        plain, fast = (judge.answer(case).outputs for judge in judges)
        for position, own in plain.items():
            np.testing.assert_array_equal(fast[position].values.astype(float), own.values.astype(float))
            if own.bound is None:
                assert fast[position].bound is None
            else:
                # LLVM may fuse another multiply and add of the bound's own arithmetic.
                np.testing.assert_allclose(fast[position].bound, own.bound, rtol=1e-5)


@pytest.mark.parametrize(
    "convolution",
    [
        lambda x, w: topi.nn.conv2d_nchw(x, w, 2, 1, 1),
        lambda x, w: topi.nn.relu(topi.nn.conv2d_nchw(x, w, 1, 0, 1)),
    ],
    ids=["into an output", "into an intermediate"],
)
def test_a_convolution_with_short_rows_runs_along_its_channels(convolution, monkeypatch):
    analysis = analysed(convolution, (2, 3, 13, 13), (32, 3, 3, 3))
    (totals,) = (block.stores[0] for block in with_full_lanes(analysis).blocks if block.reduced)
    assert totals.shape[-1] == 32
    assert_unchanged(analysis, monkeypatch, ("random", "integers", "nan"))


def test_long_rows_stay_as_they_are():
    analysis = analysed(lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1), (1, 3, 64, 64), (32, 3, 3, 3))
    assert with_full_lanes(analysis) is analysis


@pytest.mark.every(8, rest=2)
@pytest.mark.parametrize("name", [path.stem for path in paths("check", "edge")])
def test_each_sample_expects_the_same(name, monkeypatch):
    analysis = analysis_of(sample(name), **{symbol.name: 37 for symbol in symbols(parse(sample(name)))})
    assert_unchanged(analysis, monkeypatch, ["random"])
