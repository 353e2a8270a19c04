import threading
from unittest.mock import Mock

from tests.support.samples import CPU, sample, workload
from tunery_backends.cuda import compiler as compiling
from tunery_core.cuda.nvrtc import compile_source
from tunery_core.gpus import catalogue_device
from tunery_worker import workbench
from tunery_worker.calls import Subject
from tunery_worker.workbench import Workbench


def bench(name, *sizes, emulated=True):
    script = workload(sample(name), **dict(zip("m", sizes, strict=False))).script
    return Workbench(Subject(script=script, sizes=sizes, device=catalogue_device("h100", emulated)))


def test_a_batch_is_compiled_side_by_side_and_each_code_once(monkeypatch):
    both, sources = threading.Barrier(2, timeout=20), []

    def compile_together(source, arch):
        both.wait()
        sources.append(source)
        return compile_source(source, arch)

    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(compiling, "compile_source", compile_together)
    softmax = bench("softmax", emulated=False)
    first, last = softmax.plan.candidates[0].hint, softmax.plan.candidates[-1].hint
    softmax.compile_ahead([first, first, {"rule": "none"}, last])
    assert len(sources) == len(set(sources)) == 2 and not both.broken


def test_a_symbolic_size_decides_whether_the_checks_take_a_sample():
    verifier = bench("matmul_f16_dynamic", 16).verifier
    assert not verifier.is_sampled((16,)) and verifier.is_sampled((4096,))


def test_a_cpus_batch_is_compiled_ahead_and_only_the_final_parses_its_script(monkeypatch):
    rows = Workbench(Subject(script=workload(sample("sum_rows")).script, sizes=(), device=CPU))
    hints = [candidate.hint for candidate in rows.plan.candidates[:2]]
    parsed = []
    monkeypatch.setattr(workbench, "parse", parsed.append)
    rows.compile_ahead([*hints, {"rule": "none"}])
    cases = rows.verifier.cases()
    monkeypatch.setattr(rows.compiler, "lowered", lambda *_: Mock)
    kernels = [rows.schedule(hint)[1].kernel for hint in hints]
    for kernel in kernels:
        rows.verifier.check(rows.module(kernel.model_copy(update={"draft": True})), cases.for_all[0])
    rows.module(kernels[0])
    assert parsed == [kernels[0].script]


def test_a_text_that_parses_to_its_draft_is_not_compiled_again_and_any_other_is(monkeypatch):
    rows = Workbench(Subject(script=workload(sample("sum_rows")).script, sizes=(), device=CPU))
    kernel = rows.schedule(rows.plan.candidates[0].hint)[1].kernel
    draft = rows.module(kernel.as_draft(CPU))
    monkeypatch.setattr(rows.compiler, "lowered", lambda *_: Mock)
    assert rows._lowered(kernel)() is draft
    misread = workbench.parse(kernel.script.replace("T.float32(0.0)", "T.float32(-0.0)"))
    monkeypatch.setattr(workbench, "parse", lambda _: misread)
    assert rows._lowered(kernel)() is not draft
