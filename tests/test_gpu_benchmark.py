"""The GPU benchmark, packed and rehearsed where there is no TVM; and its arithmetic."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
import venv
import zipapp
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from benchmarks.gpu import calls, entries, pack, run
from benchmarks.gpu.calls import Machine
from benchmarks.gpu.candidates import Candidates, ablated
from benchmarks.gpu.lane import Pace
from benchmarks.gpu.manifest import Contestant, Manifest, Stored
from benchmarks.gpu.results import Attempt, Results, Row
from benchmarks.gpu.summary import summary
from benchmarks.gpu.workbench import peer_verdict
from tests.support import standin
from tests.support.oracles import ORACLES
from tests.support.samples import arguments_for, sample, widened
from tests.support.standin.handwritten import kernel, launch
from tunery_core.cuda.nvrtc import compile_source
from tunery_core.cuda.program import CudaModule, Program
from tunery_core.errors import WrongResult
from tunery_core.gpus import catalogue_device
from tunery_core.sandbox.parent import Sandbox
from tunery_core.script.parse import parse
from tunery_rules.analysis.function import analyze
from tunery_worker.verify.compare import Expected
from tunery_worker.verify.judge import Answer

VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
SCALING = """m = TypeVar("m")

@T.prim_func(s_tir=True)
def main(x: T.Buffer((m,), "float32"), factor: T.float32, y: T.Buffer((m,), "float32")):
    for i in range(m):
        with T.sblock("y"):
            v = T.axis.spatial(m, i)
            y[v] = x[v] * factor
"""
MATMUL = """@T.prim_func(s_tir=True)
def main(a: T.Buffer((32, 128), "float16"), b: T.Buffer((32, 128), "float16"), c: T.Buffer((32, 32))):
    for i, j, k in T.grid(32, 32, 128):
        with T.sblock("c"):
            m, n, r = T.axis.remap("SSR", [i, j, k])
            with T.init():
                c[m, n] = T.float32(0)
            c[m, n] += T.Cast("float32", a[m, r]) * T.Cast("float32", b[n, r])
"""
PLANTED = {
    "timeout": "while (x[0] == x[0]) {}",
    "wrong_result": "y[i] = x[i];",
    "crashed": "y[i + (1 << 20)] = 0;",
}


def bare_python(folder):
    """With NumPy and nothing else."""
    venv.create(folder, symlinks=True)
    for package in Path(np.__file__).parents[1].glob("numpy*"):
        (folder / f"lib/python{VERSION}/site-packages" / package.name).symlink_to(package)
    return folder / "bin/python"


def with_faulty_leaders(bundle, folder):
    zipfile.ZipFile(bundle).extractall(folder)
    manifest, program = Manifest.read(folder), Program(launches=(launch("k", 0, 2),))
    entry = manifest.entries[0]
    for body in reversed(PLANTED.values()):
        source = kernel("k", "float* x, float* y", body)
        stored = Stored.save(folder, CudaModule(source, compile_source(source, "sm_90"), None), [])
        programs = dict.fromkeys(entry.contestants[0].module.programs, program)
        entry.contestants.insert(
            0, Contestant(side="tunery", module=stored.model_copy(update={"programs": programs}))
        )
    manifest.write(folder)
    zipapp.create_archive(folder, bundle)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Beside it lies the folder `unpacked`."""
    folder = tmp_path_factory.mktemp("bundle")
    (folder / "scaling.py").write_text(SCALING)
    (folder / "square.py").write_text(MATMUL)
    options = ["--workloads", folder, "--output", folder / "b.pyz", "--top", 1, "--sizes", 32]
    options += ["--python", VERSION, "--machine", os.uname().machine]
    with pytest.MonkeyPatch.context() as patch:
        # dlight's rule for matmuls imports all of TVM's intrinsics, which takes half a minute.
        patch.setattr(entries, "RULE_LISTS", [("Fallback",), ("Absent",)])
        patch.setattr(sys, "argv", ["pack", *map(str, options)])
        pack.main()
    assert (folder / "b.pyz").stat().st_size < 40e6
    with_faulty_leaders(folder / "b.pyz", folder / "unpacked")
    return folder / "b.pyz"


def run_unpacked(bundle, folder, *arguments, **variables):
    shutil.copytree(bundle.parent / "unpacked", folder / "copy", ignore=shutil.ignore_patterns("wheels"))
    argv = ["run", *arguments, f"--output={folder / 'results.json'}"]
    with mock.patch.dict(os.environ, variables), mock.patch.object(sys, "argv", argv):
        return run.main(folder / "copy", time.monotonic())


@pytest.mark.thorough
def test_a_bundle_rehearses_without_tvm_and_a_bad_kernel_spoils_no_other(bundle, tmp_path):
    command = [bare_python(tmp_path / "env"), bundle, "--rehearse", "--kernel-seconds=3", "--lanes=2"]
    variables = {"PATH": os.environ["PATH"]}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:9]) == (1, "REHEARSAL"), done.stderr
    results = Results.model_validate_json((tmp_path / "rehearsal.json").read_bytes())
    assert results.rehearsal and results.finished
    outcomes = [[(a.side, a.status, a.raced) for a in row.attempts] for row in results.rows]
    peers = [("dlight", "ok", True), ("dlight", "build_error", False)]
    peers += [("eager", "skipped", False), ("compile", "skipped", False)]
    planted = [("tunery", status, False) for status in PLANTED]
    assert outcomes[0] == [*planted, ("tunery", "ok", True), *peers, ("copy", "ok", True)]
    ablations = [("no_swizzle", "ok", True), ("no_async", "ok", True)]
    assert outcomes[1][-8:] == [*ablations, *peers, ("triton", "skipped", False), ("copy", "ok", True)]
    assert {outcomes[1][a.control] for a in results.rows[1].attempts[-8:-6]} == {("tunery", "ok", True)}
    ran = {
        (a.hint["rule"], a.hint.get("use_tma"))
        for a in results.rows[1].attempts
        if a.status == "ok" and a.side == "tunery"
    }
    assert ran >= {("cuda_wgmma", True), ("cuda_wgmma", False), ("cuda_mma", None)}
    assert [sum(a.passed_final_checks for a in row.attempts) for row in results.rows] == [1, 1]
    figures = []
    json.loads((tmp_path / "rehearsal.json").read_text(), parse_float=figures.append)
    assert not figures and "µs" not in done.stdout


@pytest.mark.thorough
def test_a_run_keeps_its_deadline_through_a_hang_and_writes_what_it_has(bundle, tmp_path):
    folder, output = bundle.parent / "unpacked", tmp_path / "results.json"
    manifest = Manifest.read(folder)
    results = measured([Row.of(manifest.entries[0])])
    with mock.patch.dict(os.environ):
        sandbox = Sandbox(
            "benchmarks.gpu.child", 1 << 40, run._child_variables(folder, manifest, True), trusted=True
        )
        with contextlib.closing(sandbox):
            # With the reference worked out beforehand, the time goes on the kernel that hangs.
            sandbox.call(calls.CASES, calls.Subject(entry=0), 120)
            start = time.monotonic()
            run.Run(results, output, [sandbox], Pace(600, 1, 1)).until(start + 3)
            assert time.monotonic() - start < 4
    (written,) = Results.model_validate_json(output.read_bytes()).rows
    assert (written.attempts[0].status, written.error) == ("skipped", "time ran out in the step `check`")


def test_the_deadline_holds_while_the_child_starts(bundle, tmp_path):
    with pytest.raises(SystemExit, match="time ran out"):
        run_unpacked(bundle, tmp_path, "--seconds=1")


def test_the_stand_in_driver_never_gives_a_results_file_with_timings(bundle, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(SystemExit, match="only with --rehearse"):
        run_unpacked(bundle, tmp_path, **standin.environment(tmp_path / "driver"))
    assert not (tmp_path / "results.json").exists()


@pytest.mark.thorough
def test_each_ablation_turns_one_thing_off_in_the_best_mma_hint_that_allows_it(tmp_path):
    analysis = analyze(parse((pack.ROOT / "benchmarks/workloads/matmul_f16_nt.py").read_text()), ())
    ours = Candidates(analysis, catalogue_device("h100"), lambda module: Stored.save(tmp_path, module, []))
    # With no leader asked for, only controls are candidates.
    found = ours.contestants(top=0)
    top = found[0]
    assert top.hint["rule"] == "cuda_mma"
    assert [c.side for c in found if c.control == 0] == ["no_swizzle", "no_async"]
    plain, synchronous = (c for c in found if c.control is not None and c.module)
    control = found[synchronous.control]
    assert dict(changes(top.hint, plain.hint)) == {"permuted_layout": False}
    assert dict(changes(control.hint, synchronous.hint)) == {"use_async": False, "pipeline_stage": 2}
    assert ["cp.async" in c.module.load(tmp_path).source for c in (control, synchronous)] == [True, False]
    assert top.estimated_ms < plain.estimated_ms and control.estimated_ms < synchronous.estimated_ms

    padded = top.hint | {"permuted_layout": False, "strides": {"a": 8, "b": 8, "out": 8}}
    assert ablated(padded)["no_swizzle"] == plain.hint


def changes(before, after):
    return ((field, value) for field, value in after.items() if value != before[field])


def row(name, pattern, ours, checked=True, **peers):
    attempts = [Attempt(side="tunery", hint={"rule": "r"}, passed_final_checks=checked, final_ms=[ours])]
    attempts += [Attempt(side=side, final_ms=[0, ms, 99]) for side, each in peers.items() for ms in each]
    return Row(name=name, shape={}, pattern=pattern, flops=1, bytes=2 * 10**8, attempts=attempts)


def measured(rows):
    machine = Machine(model="M", versions={}, memory_gb=1, large_copy_gbs=2000, empty_ms=0.002)
    return Results(
        rehearsal=False, machine=machine, planned_for="h100", packed_with={}, left_out={}, rows=rows
    ).publishable()


def test_ratios_are_to_the_best_of_each_peer_and_only_for_a_fully_checked_winner():
    rows = [
        row("near_copy", "reduction", 0.11, dlight=[0.5, 0.44], eager=[0.1], copy=[0.12]),
        row("ahead", "gemv", 0.2, dlight=[0.2], eager=[0.3], copy=[0.08]),
        row("behind", "chained_reduction", 0.2, dlight=[0.4], eager=[0.1]),
        row("unchecked", "reduction", 0.1, checked=False, dlight=[9]),
        row("matmul", "gemm", 1, dlight=[16]),
    ]
    results = measured(rows)
    near_copy, ahead, _, unchecked, _ = (r.comparison for r in results.rows)
    assert near_copy.speed_to == pytest.approx({"dlight": 4, "eager": 1 / 1.1})
    assert (near_copy.copy_share, ahead.copy_share, unchecked) == (
        pytest.approx(1 / 1.1),
        pytest.approx(0.4),
        None,
    )
    text = summary(results)
    assert "| large reductions | 0.57 (3 of 4) | 2.00 (3 of 4) | 0.88 (3 of 4) | - |" in text
    assert "| all | - | 3.36 (4 of 5) |" in text
    assert "2 of 4 large reductions" in text and "these do not: behind, unchecked." in text


def test_ablations_are_compared_with_their_own_hint_and_never_win():
    rows = [
        row("near", "gemm", 1, dlight=[3], eager=[0.7], triton=[0.5]),
        row("far", "gemm", 1, dlight=[0.9], eager=[2], compile=[0.5]),
        row("alone", "convolution", 1),
    ]
    rows[0].attempts += [
        Attempt(side="tunery", estimated_ms=1.5, final_ms=[2]),
        Attempt(side="no_swizzle", control=0, final_ms=[2.5]),
        Attempt(side="no_async", control=0, status="invalid"),
        Attempt(side="no_async", control=4, final_ms=[0.5]),
    ]
    for hopper in rows[:2]:
        hopper.attempts[0].hint = {"rule": "cuda_wgmma"}
    results = measured([r.model_copy(update={"for_tensor_cores": True, "flops": 10**11}) for r in rows])
    near, far, _ = results.rows
    assert (near.comparison.latency_ms, near.comparison.speed_to["triton"]) == (1, 0.5)
    assert (near.slowdowns, far.slowdowns) == ({"no_swizzle": 2.5, "no_async": 0.25}, {})
    assert near.attempts[4].estimated_ms == 1.5
    text = summary(results)
    assert "1 of 2 tensor-core workloads on which dlight ran are ahead of it; these do not: far." in text
    assert "1 of 3 large tensor-core" in text and "these do not: far, alone." in text
    assert "1 of 2 large products with wgmma candidates reach 0.85" in text and "do not: near." in text
    assert "| near | 2.50 | 0.25 |" in text


@pytest.mark.thorough
def test_pytorchs_fused_4_bit_kernel_computes_the_workload():
    from benchmarks.gpu.pytorch import Peer, as_array

    arguments = arguments_for(parse(sample("matmul_int4")))
    right = ORACLES["matmul_int4"](*widened(arguments))
    call = Peer("matmul_int4", arguments[:-1], "cpu").eager()
    assert "int4pack_mm" in call.func.__name__
    answer = Answer(arguments, {3: Expected(right.astype(np.float16), np.zeros(right.shape))}, 0)
    assert "less exact" in peer_verdict({3: as_array(call())}, answer).message


@pytest.mark.thorough
def test_pytorchs_scaled_product_computes_the_fp8_workload():
    from benchmarks.gpu.pytorch import Peer, as_array

    arguments = arguments_for(parse((pack.ROOT / "tests/workloads/check/llm/matmul_fp8.py").read_text()))
    x, weight, rows, columns, _ = widened(arguments)
    got = as_array(Peer("matmul_fp8", arguments[:-1], "cpu").eager()())
    np.testing.assert_allclose(got.astype(float), x @ weight.T * rows[:, None] * columns, 2**-7, 1e-4)


def test_a_peer_may_round_more_than_tunery_but_not_compute_something_else():
    right = np.arange(1, 9, dtype=np.float32)
    answer = Answer([np.zeros_like(right)], {0: Expected(right, np.full(8, 1e-6))}, 0)
    assert peer_verdict({0: right}, answer).message is None
    assert "less exact" in peer_verdict({0: right * 1.001}, answer).message
    for wrong in (right * 1.02, right * np.nan, right[::-1].copy(), right.astype(np.float16), right[:4]):
        with pytest.raises(WrongResult):
            peer_verdict({0: wrong}, answer)
